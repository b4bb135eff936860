#pragma once

#include <tensordict/nn/accelerate/passage.h>
#include <tensordict/nn/module.h>
#include <tensordict/nn/support/attention_shortcut.h>
#include <tensordict/nn/support/watched_memory.h>

#include <ATen/CPUGeneratorImpl.h>
#include <c10/core/AutogradState.h>

#include <unordered_set>

namespace tensordict::detail {

/// What all calls of one accelerated module share.
struct Repertoire {
  /// Whether it may learn more. Beyond this, what is new runs eagerly.
  bool has_room() const { return programs < 1024 && calls < 200'000; }
  void note(const std::string& fallback);

  AttentionShortcut shortcut;
  bool is_pure = false;  ///< Whether all steps that are sketched are, so that none looks at a generator.
  std::unordered_set<const c10::TensorImpl*> parameters{};
  std::vector<std::string> fallbacks{};
  int64_t programs = 0;
  int64_t calls = 0;
};

/// The calls that some steps have made and that have not been carried out: a path among the passages, with the tensors
/// that it uses. While it listens, each ATen call is matched with a known one or learnt, and returns placeholders.
class Sketch final : Placeholder::Owner {
 public:
  explicit Sketch(Repertoire& repertoire) : repertoire_(repertoire) {}
  Sketch(const Sketch&) = delete;
  Sketch& operator=(const Sketch&) = delete;
  ~Sketch() = default;

  /// The one that is listening on this thread, if any.
  static Sketch* current();

  /// With a `stretch`, every step must be followed, and the passages from `root` serve any number of rows.
  void start(Passage& root, const Stretch& stretch);
  /// Lets go of all tensors. Placeholders that are still held are left without values.
  void clear();

  Passage& last() const { return *path_.back(); }
  bool writes() const { return !written_.empty(); }
  bool has_calls() const { return calls_ > 0; }

  std::size_t externals() const { return externals_.size(); }
  const void* address_of(std::size_t place) const { return externals_[place].const_data_ptr(); }
  void keep_externals(std::size_t count) { externals_.resize(count); }
  /// The Ref of a placeholder, or of a tensor that is then an external.
  Ref ref_of(const at::Tensor& tensor);
  /// The external, or the result's placeholder.
  at::Tensor tensor_of(Ref ref);
  /// Takes the pure step's captured tensors, unless one is gone or has changed its layout.
  bool capture(const Passage& step);
  void enter(Passage& passage);

  /// Fills `draft`, the start of a pure step that has been entered, by running `compute` on `inputs`. That gives the
  /// refs of its outputs. If this throws, nothing has happened and the draft has been left again.
  using PureStep = std::function<std::vector<Ref>(const std::vector<at::Tensor>& inputs)>;
  std::vector<Ref> learn_pure(Passage& draft, const Where& where, const std::vector<Ref>& inputs,
                              const PureStep& compute);
  /// Thrown by that if the step has kept a tensor, which now has its values.
  class Kept : public Unrecordable {
   public:
    Kept() : Unrecordable("it keeps a tensor from one call to the next") {}
  };

  /// Enters `start` and runs `compute` against the passages. If it departs from what can be planned, all is carried
  /// out, it goes on eagerly, and this gives the reason. `td` has its inputs.
  std::optional<std::string> follow(Passage& start, const Where& where, const TensorDict& td,
                                    const std::function<void()>& compute);
  /// Ends the planning of the step that is running. With `the_rest`, later steps are to run eagerly too.
  void refuse(const std::string& reason, bool the_rest = false);
  bool refuses_the_rest() const { return refuses_the_rest_; }

  /// Carries out the calls. Placeholders that are held become real, and the `effects` are set in `td`. With a `loss`,
  /// adds its gradients if that needs no autograd, and says whether it has.
  bool settle(TensorDict& td, const std::vector<Passage::Effect>& effects, Ref loss = kNoRef, double scale = 1);
  /// The same without a loss, for a caller that will change what `td` holds now, and nothing else.
  Rerun settle_to_repeat(TensorDict& td, const std::vector<Passage::Effect>& effects);

 private:
  struct Held {
    Placeholder* placeholder = nullptr;
    Passage* passage = nullptr;
  };
  /// How far the sketch had come when the running step began.
  struct Mark {
    std::size_t path = 0;
    std::size_t externals = 0;
    std::size_t calls = 0;
    std::size_t results = 0;
    std::vector<Ref> held{};
  };
  enum class State : std::uint8_t { Idle, Following, LearningPure };
  class Pause;

  // sketch.cpp
  static void refuse_write_by_hand();
  void provide(Placeholder& placeholder) override;
  at::Tensor detached(Placeholder& placeholder) override;
  const at::Tensor& add_external(at::Tensor tensor, bool has_rows = false);
  bool needed_grad(std::size_t place) const { return needed_grad_[place] != 0; }
  Passage& maker_of(Ref ref) const;
  at::Tensor issue(Ref ref, Passage& passage);
  bool is_held(Ref ref) const;
  void list_held(std::vector<Ref>& refs) const;
  at::Tensor make_real(Ref ref, at::Tensor real);
  void mark();
  void listen(const std::function<void()>& compute);
  void check_history_and_draws();
  void seal_written(bool sealed);

  // settling.cpp
  Script script(std::size_t begin, std::size_t end) const;
  Program* program_for(std::size_t passages, Ref loss);
  void play(std::size_t passages);
  bool carry_out(std::size_t passages, Ref loss, double scale);
  void surface();
  void rehearse();

  // matching.cpp
  static void hear(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack);
  bool take_call(const c10::OperatorHandle& op, torch::jit::Stack& stack);
  bool matches(const ScriptCall& call, const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments,
               bool grad_mode);
  bool matches(Ref ref, const at::Tensor& tensor, const ScriptCall::Intake*& intake);
  void answer(const ScriptCall& call, Passage& passage, torch::jit::Stack& stack);
  void copy_intakes(const ScriptCall& call);

  // any_rows.cpp
  TensorLayout intake_layout(const at::Tensor& tensor) const;
  bool has_rows(Ref ref) const;
  void write_for_any_rows(ScriptCall& call) const;
  void check_for_any_rows(const ScriptCall& call, const std::vector<at::Tensor>& results) const;
  void give_externals(Rehearsal& rehearsal) const;

  // draws.cpp
  int64_t draw_on_ones(const ScriptCall& call);
  void skip_draw(const ScriptCall& call);
  bool has_generator_moved() const;
  void rewind_generators();

  // learning.cpp
  bool is_loose(const at::Tensor& tensor) const;
  bool may_run_at_once(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) const;
  std::shared_ptr<ScriptCall> write_call(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments,
                                         bool grad_mode);
  Ref write_tensor(ScriptCall& call, const at::Tensor& tensor, bool is_written);
  void find_changing_numbers(ScriptCall& call, c10::ArrayRef<c10::IValue> arguments);
  void try_out(ScriptCall& call, Passage& passage);
  const ScriptCall& learn(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments, bool grad_mode);

  Repertoire& repertoire_;
  Stretch stretch_;
  std::vector<Passage*> path_;
  std::vector<at::Tensor> externals_;
  std::vector<std::uint8_t> needed_grad_;  // when each was taken
  std::vector<std::uint8_t> has_rows_;     // whether each grows with them
  std::size_t taken_from_ = 0;             // the first of those that the last call brought
  std::vector<Held> held_;                 // for each result
  std::vector<Ref> issued_;                // those that have a placeholder
  std::size_t calls_ = 0;
  std::vector<int> written_;
  std::size_t sealed_ = 0;  // how many of them
  std::unique_ptr<Rehearsal> rehearsal_;
  std::vector<Ref> rehearsed_;  // the results that it still has
  /// All that a generator's next numbers depend on.
  struct Place {
    explicit Place(const at::Generator& generator);
    void restore(const at::Generator& generator) const;

    at::mt19937 engine;
    std::optional<float> spare_float;
    std::optional<double> spare_double;
  };
  /// Where a generator was before the draws that wait, and where they will leave it.
  struct Drawn {
    at::Generator generator;
    Place before;
    Place after;
  };
  std::vector<Drawn> drawn_;
  std::vector<Placeholder::Ptr> touched_;  // those that have become real and are not finished
  std::function<void(Program&)> after_run_;
  std::vector<Ref> outputs_;
  std::vector<at::Tensor> results_;

  // The running step.
  State state_ = State::Idle;
  Mark mark_;
  bool is_proven_ = false;
  WatchedMemory<refuse_write_by_hand> used_;  // until then, what its waiting calls read
  Where where_;
  const TensorDict* td_ = nullptr;
  const Passage* twin_ = nullptr;  // where a path is that differed from this one in a number
  std::optional<std::string> refusal_;
  bool refuses_the_rest_ = false;
  c10::impl::LocalDispatchKeySet outer_keys_ = c10::impl::tls_local_dispatch_key_set();
  c10::AutogradState outer_modes_ = c10::AutogradState::get_tls_state();
  std::recursive_mutex providing_;
};

/// For the sketch's own work inside a step: the thread is as it was before the step, and nothing listens.
class Sketch::Pause {
 public:
  explicit Pause(const Sketch& sketch);
  Pause(const Pause&) = delete;
  Pause& operator=(const Pause&) = delete;
  ~Pause();

 private:
  c10::impl::ForceDispatchKeyGuard keys_;
  c10::AutogradState modes_;
  Sketch* listening_;
  bool was_recording_;
};

/// Above autograd and autocast. LibTorch leaves it to other libraries.
constexpr c10::DispatchKey kSketchKey = c10::DispatchKey::DeferredInit;

}  // namespace tensordict::detail
