// An accelerated module goes through its steps, and gathers as many as it can into one sketch.

#include <tensordict/core/storage/plain.h>
#include <tensordict/core/support/message.h>
#include <tensordict/core/support/raw_memory.h>
#include <tensordict/nn/accelerate.h>
#include <tensordict/nn/accelerate/sketch.h>
#include <tensordict/nn/fold.h>
#include <tensordict/nn/probabilistic.h>
#include <tensordict/nn/sequential.h>
#include <tensordict/nn/support/any_rows.h>
#include <tensordict/nn/support/eager.h>
#include <tensordict/nn/support/listening.h>
#include <tensordict/nn/support/module_access.h>
#include <tensordict/nn/support/scopes.h>
#include <tensordict/nn/support/stand_ins.h>
#include <tensordict/nn/support/watcher.h>

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

namespace tensordict {
namespace detail {
namespace {

bool overlaps(const Key& a, const Key& b) { return a[0] == b[0] && (a.starts_with(b) || b.starts_with(a)); }

/// Null if there is no such entry, and undefined if it is a nested tensordict.
const at::Tensor* entry_at(const TensorDict& td, const Key& key) {
  static const at::Tensor nested;
  const Value* const value = as_plain(*Access::storage(td))->find_nested(key);
  return value == nullptr ? nullptr : value->is_tensor() ? &value->tensor() : &nested;
}

void add_sizes(Signature& signature, at::IntArrayRef sizes) {
  signature.push_back(std::ssize(sizes));
  signature.append(sizes.begin(), sizes.end());
}

std::size_t hash_of(const Signature& signature) {
  std::size_t hash = 0;
  for (const int64_t number : signature) hash = hash * 1'000'003 + number;
  return hash;
}

/// A table may have a column "parent" too, but its values are seldom rows of the batch, with a root among them.
bool is_forest(const TensorDict& td) {
  const Value* const entry = as_plain(*Access::storage(td))->find("parent");
  if (entry == nullptr || !entry->is_tensor()) return false;
  const at::Tensor& parent = entry->tensor();
  if (parent.dim() != 1 || parent.scalar_type() != at::kLong || !parent.is_cpu() || !suits_plans(parent)) return false;
  const auto above = parent.accessor<const int64_t, 1>();
  bool has_root = false;
  for (int64_t row = 0; row < above.size(0); ++row) {
    if (above[row] < -1 || above[row] >= above.size(0)) return false;
    has_root = has_root || above[row] == -1;
  }
  return has_root;
}

/// A prime of which no weight's size is a multiple, and large enough that a plan for so many rows suits more.
int64_t rows_to_record(const TensorDictModule& module) {
  std::vector<int64_t> primes{223, 227, 229, 233, 239, 241, 251};
  for (const auto& tensors : {module.parameters(), module.buffers()}) {
    for (const at::Tensor& tensor : tensors) {
      std::erase_if(primes, [&](int64_t prime) { return tensor.numel() > 0 && tensor.numel() % prime == 0; });
    }
  }
  return primes.empty() ? 211 : primes.back();
}

thread_local bool weight_was_read = false;
void note_read_of_weight() { weight_was_read = true; }

}  // namespace

class Accelerator {
 public:
  explicit Accelerator(const ModulePtr& module)
      : repertoire_{AttentionShortcut(*module)}, recorded_rows_(rows_to_record(*module)) {
    add_steps(module, "");
    for (const at::Tensor& weight : module->parameters()) repertoire_.parameters.insert(weight.unsafeGetTensorImpl());
    repertoire_.is_pure =
        std::ranges::all_of(steps_, [](const Step& step) { return step.fold != nullptr || step.module->pure(); });
    roots_ = std::vector<Passage>(steps_.size() + 1);
  }

  static Accelerator& of(AcceleratedModule& module) { return *module.accelerator_; }
  void expect_any_rows() { do_rows_vary_ = true; }

  /// With a `loss`, says whether it has added the gradients.
  bool run(TensorDict& td, const Key* loss, double scale, Repetition* repetition = nullptr) {
    if (!enter(td)) {
      run_eagerly(td, 0, steps_.size());
      return false;
    }
    const auto at_exit = c10::make_scope_exit([&] { leave(); });
    std::size_t next = 0;
    if (at::autocast::is_autocast_enabled(at::kCPU)) {
      repertoire_.note("all of it runs eagerly, as autocast is on");
    } else if (is_elsewhere(td)) {
      repertoire_.note("all of it runs eagerly, as it is not on the CPU");
    } else {
      for (bool goes_on = true; goes_on && next < steps_.size(); ++next) goes_on = take_step(td, next);
    }
    if (next < steps_.size()) {
      run_eagerly(td, next, steps_.size());
      return false;
    }
    if (repetition != nullptr && first_step_ == 0 && is_all_pure_) {
      repetition->passage_ = &sketch_.last();
      for (std::size_t i = 0; i < sketch_.externals(); ++i) repetition->addresses_.push_back(sketch_.address_of(i));
      repetition->rerun_ = sketch_.settle_to_repeat(td, sketch_.last().effects);
      return false;
    }
    return settle(td, steps_.size(), loss != nullptr ? ref_at(td, *loss) : kNoRef, scale);
  }

  /// Whether a call on `td` would be the `earlier` one: the same plan, on the same memory. Nothing runs.
  bool would_repeat(const TensorDict& td, const Repetition& earlier) {
    if (at::autocast::is_autocast_enabled(at::kCPU) || !enter(td)) return false;
    const auto at_exit = c10::make_scope_exit([&] { leave(); });
    for (const Step& step : steps_) {
      Passage* const known = step.module->pure() && sign_pure(step, td) ? find(/*captures=*/true) : nullptr;
      if (known == nullptr || !known->refusal.empty() || known->needs_following) return false;
      sketch_.enter(*known);
    }
    bool is_same = &sketch_.last() == earlier.passage_ && sketch_.externals() == earlier.addresses_.size();
    for (std::size_t i = 0; is_same && i < sketch_.externals(); ++i) {
      is_same = sketch_.address_of(i) == earlier.addresses_[i];
    }
    return is_same;
  }

  std::vector<std::string> fallbacks() const {
    std::vector<std::string> all = repertoire_.fallbacks;
    for (const Step& step : steps_) {
      if (step.fold == nullptr) continue;
      for (const std::string& fallback : step.fold->fallbacks()) add_once(all, *step.where + fallback);
    }
    return all;
  }

 private:
  struct Step {
    ModulePtr module;
    std::string name;
    Where where;
    Keys read;
    std::vector<std::shared_ptr<torch::nn::Module>> parts;
    std::vector<const ProbabilisticModule*> samplers{};
    const ForestFold* fold = dynamic_cast<const ForestFold*>(module.get());
  };

  void add_steps(const ModulePtr& module, const std::string& name) {
    if (const auto* fast = dynamic_cast<const AcceleratedModule*>(module.get()))
      return add_steps(fast->original(), name);
    if (const auto* sequence = dynamic_cast<const SequentialTensorDict*>(module.get())) {
      for (const auto& step : sequence->steps())
        add_steps(step.module, name.empty() ? step.name : name + "." + step.name);
      return;
    }
    Step step{module, name, std::make_shared<const std::string>(ModuleAccess::where(*module, name)), module->in_keys(),
              module->modules(/*include_self=*/false)};
    step.parts.push_back(module);  // It may have no shared owner, which `modules` would ask for.
    step.read.insert(step.read.end(), module->optional_keys().begin(), module->optional_keys().end());
    for (const auto& part : step.parts) {
      if (const auto* sampler = dynamic_cast<const ProbabilisticModule*>(part.get())) step.samplers.push_back(sampler);
    }
    steps_.push_back(std::move(step));
  }

  /// Begins a call, unless it is to run eagerly.
  bool enter(const TensorDict& td) {
    // Inside another recording, or a profile by modules, the calls are to be seen as they are.
    const bool is_seen = is_recording || ModuleWatcher::current != nullptr || LenientDistributions::active();
    if (is_seen || StandIns::have_history() || is_busy_.exchange(true, std::memory_order_acquire)) return false;
    // One row broadcasts and squeezes as no other number does.
    const bool stretches = td.dim() == 1 && td.size(0) > 1 && (do_rows_vary_ || is_forest(td));
    stretch_ = stretches ? Stretch{recorded_rows_, td.size(0)} : Stretch();
    restart(0);
    return true;
  }

  void leave() {
    sketch_.clear();
    is_busy_.store(false, std::memory_order_release);
  }

  bool is_elsewhere(const TensorDict& td) const {
    const at::Tensor* const first =
        steps_.empty() || steps_[0].read.empty() ? nullptr : entry_at(td, steps_[0].read[0]);
    return first != nullptr && first->defined() && !first->is_cpu();
  }

  static void compute(const Step& step, TensorDict& td) {
    ModuleAccess::run(*step.module, td, step.name.empty() ? nullptr : &step.name);
  }

  void run_eagerly(TensorDict& td, std::size_t begin, std::size_t end) const {
    for (std::size_t i = begin; i < end; ++i) compute(steps_[i], td);
  }

  void restart(std::size_t step) {
    sketch_.start(roots_[step], stretch_);
    first_step_ = step;
    is_all_pure_ = true;
  }

  /// Of the result that a step has set at `key`, if one has.
  Ref ref_at(const TensorDict& td, const Key& key) {
    if (first_step_ == steps_.size()) return kNoRef;
    const std::vector<Passage::Effect>& effects = sketch_.last().effects;
    if (const auto found = std::ranges::find(effects, key, &Passage::Effect::key); found != effects.end()) {
      return std::max(found->ref, kNoRef);
    }
    const at::Tensor* const entry = entry_at(td, key);
    return entry != nullptr && Placeholder::in(*entry) != nullptr ? sketch_.ref_of(*entry) : kNoRef;
  }

  /// Carries out the steps before `end`.
  bool settle(TensorDict& td, std::size_t end, Ref loss = kNoRef, double scale = 1) {
    try {
      return sketch_.settle(td, sketch_.last().effects, loss, scale);
    } catch (const Error&) {
      // The modules' own checks say more than a plan's.
      if (is_all_pure_ && !sketch_.writes()) run_eagerly(td, first_step_, end);
      for (const Item& item : td.items(Scope::Tensors)) {
        if (Placeholder::in(item.value.tensor()) != nullptr) td.erase(item.key);
      }
      ModuleAccess::rethrow_as_named();
    }
  }

  /// Returns whether the steps after it may be planned.
  bool take_step(TensorDict& td, std::size_t place) {
    const Step& step = steps_[place];
    taken_ = sketch_.externals();
    if (step.fold != nullptr) {  // It plans its own cell.
      settle(td, place);
      compute(step, td);
      restart(place + 1);
      return true;
    }
    // A pure step may do something else at another size.
    if (!stretch_ && step.module->pure() && sign_pure(step, td)) {
      Passage* known = find(/*captures=*/true);
      if (known == nullptr) return learn_pure(td, place);
      if (!known->refusal.empty()) return run_refused(td, place, known->refusal, known->refuses_the_rest);
      if (!known->needs_following) {
        sketch_.enter(*known);
        return true;
      }
    }
    return follow(td, place);
  }

  void begin_signature(const TensorDict& td, bool is_pure) {
    signature_.assign({is_pure ? 1 : 0, at::GradMode::is_enabled() ? 1 : 0, c10::InferenceMode::is_enabled() ? 1 : 0,
                       static_cast<int64_t>(c10::get_default_dtype_as_scalartype())});
    stretch_ ? signature_.push_back(-1) : add_sizes(signature_, td.batch_size());
  }

  /// Sets the signature and `inputs_`. False if the step reads a whole nested tensordict.
  bool sign_pure(const Step& step, const TensorDict& td) {
    begin_signature(td, true);
    for (const auto& part : step.parts) signature_.push_back(part->is_training() ? 1 : 0);
    for (const ProbabilisticModule* sampler : step.samplers)
      signature_.push_back(static_cast<int64_t>(sampler->options().interaction));
    const std::vector<Passage::Effect>& effects = sketch_.last().effects;
    inputs_.clear();
    for (const Key& key : step.read) {
      const auto effect =
          std::ranges::find_if(effects, [&](const Passage::Effect& set) { return overlaps(set.key, key); });
      const at::Tensor* const entry = effect == effects.end() ? entry_at(td, key) : nullptr;
      if (effect != effects.end() ? effect->key.size() != key.size() : entry != nullptr && !entry->defined())
        return false;
      if (entry != nullptr && Placeholder::in(*entry) == nullptr && !suits_plans(*entry)) return false;
      inputs_.push_back(effect != effects.end() ? effect->ref : entry != nullptr ? sketch_.ref_of(*entry) : kNoRef);
      signature_.push_back(inputs_.back());
      if (entry == nullptr || !is_external(inputs_.back())) continue;
      const at::Tensor& input = *entry;
      signature_.append({static_cast<int64_t>(input.scalar_type()), input.requires_grad() ? 1 : 0});
      add_sizes(signature_, input.sizes());
      signature_.append(input.strides().begin(), input.strides().end());
    }
    return true;
  }

  Passage* find(bool captures) {
    Passage& last = sketch_.last();
    const auto fits = [&](const Passage& next) {
      return std::ranges::equal(next.signature, signature_) && (!captures || sketch_.capture(next));
    };
    if (last.usual_step != nullptr && fits(*last.usual_step)) return last.usual_step;
    for (auto [entry, end] = last.next_steps.equal_range(hash_of(signature_)); entry != end; ++entry) {
      if (fits(*entry->second)) return last.usual_step = entry->second.get();
    }
    return nullptr;
  }

  Passage& add(Passage& last, std::unique_ptr<Passage> next, const Signature& signature) {
    next->signature.assign(signature.begin(), signature.end());
    ++repertoire_.calls;
    return *last.next_steps.emplace(hash_of(signature), std::move(next))->second;
  }

  bool run_refused(TensorDict& td, std::size_t place, const std::string& reason, bool the_rest) {
    sketch_.keep_externals(taken_);
    settle(td, place);
    compute(steps_[place], td);
    return go_on_after(place, reason, the_rest);
  }

  bool go_on_after(std::size_t place, const std::string& reason, bool the_rest) {
    repertoire_.note(*steps_[place].where +
                     (the_rest ? "runs eagerly with all that follows, as " : "runs eagerly, as ") + reason);
    restart(place + 1);
    return !the_rest;
  }

  /// Runs the step on placeholders for its inputs alone. Gives nothing if its outputs are not just its out keys'
  /// tensors.
  std::vector<Ref> sketch_pure(const Step& step, const TensorDict& td, const Keys& present,
                               const std::vector<at::Tensor>& inputs) {
    TensorDict own = td.empty();
    for (std::size_t i = 0; i < present.size(); ++i) own.set(present[i], inputs[i]);
    WatchedMemory<note_read_of_weight> weights;
    for (const auto& tensors : {step.module->parameters(), step.module->buffers()}) {
      for (const at::Tensor& tensor : tensors) weights.add(tensor);
    }
    weight_was_read = false;
    compute(step, own);
    if (weight_was_read) sketch_.refuse("it reads a weight's memory");
    const Keys& written = step.module->out_keys();
    std::vector<Ref> outputs;
    for (const Key& key : written) {
      const at::Tensor& output = *entry_at(own, key);
      if (output.defined()) outputs.push_back(sketch_.ref_of(output));
    }
    const auto is_declared = [&](const Item& item) {
      const auto input = std::ranges::find(present, item.key);
      return std::ranges::count(written, item.key) > 0 ||
             (input != present.end() && item.value.is_tensor() &&
              inputs[input - present.begin()].is_same(item.value.tensor()));
    };
    if (outputs.size() != written.size() || !std::ranges::all_of(own.items(Scope::Leaves), is_declared) ||
        !std::ranges::all_of(present, [&](const Key& key) { return own.contains(key); })) {
      throw Undeclared();
    }
    return outputs;
  }
  struct Undeclared {};

  bool learn_pure(TensorDict& td, std::size_t place) {
    const Step& step = steps_[place];
    Passage& last = sketch_.last();
    const Signature signature = signature_;
    constexpr std::size_t kMostVariants = 16;
    if (!repertoire_.has_room() || last.next_steps.count(hash_of(signature)) >= kMostVariants) {
      return run_refused(td, place, "it has been planned for as many sizes as are kept", false);
    }
    Keys present;
    std::vector<Ref> inputs;
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      if (inputs_[i] == kNoRef) continue;
      present.push_back(step.read[i]);
      inputs.push_back(inputs_[i]);
    }
    auto draft = std::make_unique<Passage>();
    for (int tries = 1;; ++tries) {
      try {
        const std::vector<Ref> outputs = sketch_.learn_pure(
            *draft, step.where, inputs, [&](const auto& given) { return sketch_pure(step, td, present, given); });
        draft->effects = last.effects;
        for (std::size_t i = 0; i < outputs.size(); ++i) {
          const Key& key = step.module->out_keys()[i];
          std::erase_if(draft->effects,
                        [&](const Passage::Effect& set) { return set.key != key && set.key.starts_with(key); });
          const auto known = std::ranges::find(draft->effects, key, &Passage::Effect::key);
          known != draft->effects.end() ? void(known->ref = outputs[i]) : draft->effects.push_back({key, outputs[i]});
        }
        add(last, std::move(draft), signature);
        return true;
      } catch (const Undeclared&) {
        add(last, std::make_unique<Passage>(), signature).needs_following = true;
        return follow(td, place);
      } catch (const std::exception& error) {
        draft = std::make_unique<Passage>();
        // It may have filled a cache, which is then a tensor like any other.
        if (tries == 1 && dynamic_cast<const Sketch::Kept*>(&error) != nullptr) continue;
        draft->refusal = plain_message(error);
        draft->refuses_the_rest = sketch_.refuses_the_rest();
        break;
      }
    }
    // It is remembered only if it works eagerly, since otherwise the input is to blame.
    const bool goes_on = run_refused(td, place, draft->refusal, draft->refuses_the_rest);
    add(last, std::move(draft), signature);
    return goes_on;
  }

  bool follow(TensorDict& td, std::size_t place) {
    const Step& step = steps_[place];
    const std::vector<Passage::Effect>& effects = sketch_.last().effects;
    sketch_.keep_externals(taken_);
    begin_signature(td, false);
    for (const Key& key : step.read) {
      const at::Tensor* const entry = entry_at(td, key);
      if (entry != nullptr && entry->defined() && std::ranges::count(effects, key, &Passage::Effect::key) == 0) {
        add_sizes(signature_, entry->sizes().slice(stretch_ ? 1 : 0));
      }
    }
    Passage* start = find(/*captures=*/false);
    if (start == nullptr && !repertoire_.has_room()) {
      return run_refused(td, place, "it has been planned for as many sizes as are kept", false);
    }
    if (start == nullptr) start = &add(sketch_.last(), std::make_unique<Passage>(), signature_);
    if (start->rests > 0) {
      --start->rests;
      return run_refused(td, place, start->refusal, start->refuses_the_rest);
    }
    for (const auto& [key, ref] : effects) td.set(key, sketch_.tensor_of(ref));
    is_all_pure_ = false;
    const std::optional<std::string> refusal = sketch_.follow(*start, step.where, td, [&] { compute(step, td); });
    start->refusals = refusal ? start->refusals + 1 : 0;
    if (!refusal) return true;
    // A step that is refused again and again is tried more and more seldom.
    constexpr int kLongestRest = 6;
    start->rests = start->refusals > 2 ? 1 << std::min(start->refusals, kLongestRest) : 0;
    start->refusal = *refusal;
    start->refuses_the_rest = sketch_.refuses_the_rest();
    return go_on_after(place, *refusal, start->refuses_the_rest);
  }

  std::vector<Step> steps_;
  Repertoire repertoire_;
  int64_t recorded_rows_;  // for plans that take any number
  bool do_rows_vary_ = false;
  std::vector<Passage> roots_;  // for a sketch that starts at each step
  std::atomic<bool> is_busy_ = false;
  // For the call that is running.
  Sketch sketch_{repertoire_};
  Stretch stretch_;
  std::size_t first_step_ = 0;
  bool is_all_pure_ = true;
  std::size_t taken_ = 0;  // how many externals there were before the step
  Signature signature_;
  std::vector<Ref> inputs_;
};

const TensorDict& Repetition::forward(AcceleratedModule& module, const TensorDict& inputs) {
  const at::NoGradGuard no_grad;
  Accelerator& accelerator = Accelerator::of(module);
  if (rerun_ && accelerator.would_repeat(inputs, *this) && rerun(/*whole=*/true)) return *outputs_;
  rerun_ = nullptr;
  addresses_.clear();
  accelerator.run(outputs_.emplace(inputs.copy()), nullptr, 1, this);
  return *outputs_;
}

bool Repetition::rerun(bool whole) {
  try {
    if (rerun_) rerun_(whole);
  } catch (const Error&) {
    rerun_ = nullptr;
  }
  return rerun_ != nullptr;
}

std::shared_ptr<AcceleratedModule> accelerate_any_rows(ModulePtr module, std::string name) {
  auto fast = accelerate(std::make_shared<SequentialTensorDict>(
      std::vector<SequentialTensorDict::Step>{{std::move(name), std::move(module)}}));
  Accelerator::of(*fast).expect_any_rows();
  return fast;
}

void stay_eager(const char* reason, bool the_rest) {
  if (Sketch* const sketch = Sketch::current()) sketch->refuse(reason, the_rest);
}

bool is_sketching() { return Sketch::current() != nullptr && !c10::impl::tls_is_dispatch_key_excluded(kSketchKey); }

}  // namespace detail

AcceleratedModule::AcceleratedModule(ModulePtr original)
    : TensorDictModule(original->in_keys(), original->out_keys(), original->optional_keys()),
      original_(std::move(original)),
      accelerator_(std::make_unique<detail::Accelerator>(original_)) {
  for (const auto& item : original_->Module::named_parameters(/*recurse=*/false)) {
    register_parameter(item.key(), item.value(), item.value().requires_grad());
  }
  for (const auto& item : original_->named_buffers(/*recurse=*/false)) register_buffer(item.key(), item.value());
  for (const auto& item : original_->named_children()) register_module(item.key(), item.value());
}

AcceleratedModule::~AcceleratedModule() = default;

void AcceleratedModule::compute(TensorDict& td) { accelerator_->run(td, nullptr, 1); }

TensorDict AcceleratedModule::backward(TensorDict td, const Key& key, double scale) {
  const at::AutoGradMode with_grad(true);
  const auto is_there = [&](const Key& input) { return td.contains(input); };
  const bool is_direct = td.kind() == Kind::Plain && std::ranges::all_of(in_keys(), is_there);
  if (!is_direct) forward(td);
  if (!is_direct || !accelerator_->run(td, &key, scale)) {
    const at::Tensor loss = td.get(key);
    if (!loss.requires_grad()) {
      detail::fail<Error>("backward: ", detail::quote_key(key), " depends on nothing that requires a gradient");
    }
    (scale == 1 ? loss.mean() : loss.mean() * scale).backward();
    return td.update(td.select(out_keys()).detach());
  }
  // What an eager step made may have a history that the loss does not reach.
  for (const Key& output : out_keys()) {
    const at::Tensor* const entry = detail::entry_at(td, output);
    if (entry != nullptr && entry->defined() && entry->requires_grad()) td.set(output, entry->detach());
  }
  return td;
}

std::vector<std::string> AcceleratedModule::fallbacks() const { return accelerator_->fallbacks(); }

ModulePtr AcceleratedModule::rebuild(Cloner& cloner) const { return accelerate(cloner(original_)); }

std::string AcceleratedModule::label() const { return detail::ModuleAccess::label(*original_); }

std::shared_ptr<AcceleratedModule> accelerate(ModulePtr module) {
  if (!module) detail::fail<TypeError>("accelerate: the module is null");
  if (auto already = std::dynamic_pointer_cast<AcceleratedModule>(module)) return already;
  return std::shared_ptr<AcceleratedModule>(new AcceleratedModule(std::move(module)));
}

}  // namespace tensordict
