// A sketch's path and placeholders, and the running of a step against them.

#include <tensordict/core/support/message.h>
#include <tensordict/core/support/raw_memory.h>
#include <tensordict/nn/accelerate/sketch.h>
#include <tensordict/nn/support/listening.h>

#include <ATen/EmptyTensor.h>
#include <c10/util/ScopeExit.h>

#include <ranges>

namespace tensordict::detail {
namespace {

thread_local Sketch* listening_sketch = nullptr;

constexpr const char* kUsesHistory = "it has a custom autograd function or a hook, or differentiates";

at::Tensor as_tensor(Placeholder& placeholder) {
  return at::Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(&placeholder));
}

}  // namespace

// A long script is a deep tree.
Passage::~Passage() {
  std::vector<std::unique_ptr<Passage>> open;
  const auto take_next = [&](Passage& passage) {
    std::ranges::move(std::exchange(passage.next_calls, {}), std::back_inserter(open));
    for (auto& entry : passage.next_steps) open.push_back(std::move(entry.second));
    passage.next_steps.clear();
  };
  take_next(*this);
  while (!open.empty()) {
    const std::unique_ptr<Passage> passage = std::move(open.back());
    open.pop_back();
    take_next(*passage);
  }
}

void Repertoire::note(const std::string& fallback) {
  add_once(fallbacks, fallback);
  if (PlanProfile::State::current != nullptr) add_once(PlanProfile::State::current->fallbacks, fallback);
}

Sketch::Pause::Pause(const Sketch& sketch)
    : keys_(sketch.outer_keys_),
      modes_(c10::AutogradState::get_tls_state()),
      listening_(std::exchange(listening_sketch, nullptr)),
      was_recording_(std::exchange(is_recording, false)) {
  c10::AutogradState::set_tls_state(sketch.outer_modes_);
}

Sketch::Pause::~Pause() {
  c10::AutogradState::set_tls_state(modes_);
  const bool goes_on = listening_ != nullptr && listening_->state_ != State::Idle;
  listening_sketch = goes_on ? listening_ : nullptr;
  is_recording = goes_on && was_recording_;
}

Sketch* Sketch::current() {
  return listening_sketch != nullptr && listening_sketch->state_ != State::Idle ? listening_sketch : nullptr;
}

void Sketch::start(Passage& root, const Stretch& stretch) {
  clear();
  stretch_ = stretch;
  path_.push_back(&root);
  refuses_the_rest_ = false;
}

void Sketch::clear() {
  for (const Placeholder::Ptr& placeholder : std::exchange(touched_, {})) placeholder->finish();
  for (const Ref ref : issued_) {
    if (!is_held(ref)) continue;
    held_[ref].placeholder->set_owner(nullptr);
    held_[ref].passage->made[ref - held_[ref].passage->first_result].placeholder.reset();
  }
  seal_written(false);
  rewind_generators();
  path_.clear();
  externals_.clear();
  held_.clear();
  issued_.clear();
  written_.clear();
  results_.clear();
  rehearsal_.reset();
  calls_ = 0;
}

const at::Tensor& Sketch::add_external(at::Tensor tensor, bool has_rows) {
  if (needed_grad_.size() <= externals_.size()) {
    needed_grad_.resize(externals_.size() + 1);
    has_rows_.resize(externals_.size() + 1);
  }
  has_rows_[externals_.size()] = has_rows ? 1 : 0;
  needed_grad_[externals_.size()] = tensor.requires_grad() ? 1 : 0;
  return externals_.emplace_back(std::move(tensor));
}

Ref Sketch::ref_of(const at::Tensor& tensor) {
  if (const Placeholder* placeholder = Placeholder::in(tensor)) {
    const Ref ref = placeholder->ref();
    if (is_external(ref) ? state_ == State::LearningPure
                         : ref < std::ssize(held_) && held_[ref].placeholder == placeholder) {
      return ref;
    }
    fail<Error>("a tensor has no values, as the accelerated call that made it failed");
  }
  const auto known = std::ranges::find_if(externals_, [&](const at::Tensor& other) { return other.is_same(tensor); });
  const Ref ref = external(static_cast<int>(known - externals_.begin()));
  if (known == externals_.end()) {
    add_external(tensor);
  } else if (const std::size_t place = external(ref); state_ == State::LearningPure && place < mark_.externals) {
    last().shared.push_back({decltype(Passage::Shared::tensor)(tensor.getIntrusivePtr()), place});
  }
  return ref;
}

at::Tensor Sketch::issue(Ref ref, Passage& passage) {
  if (ref < 0) return ref == kNoRef ? at::Tensor() : externals_[external(ref)];
  Held& held = held_[ref];
  if (held.placeholder == nullptr) {
    Passage::Made& made = passage.made[ref - passage.first_result];
    const at::DimVector& sizes = made.layout.sizes;
    if (!made.placeholder || (stretch_ && !sizes.empty() && made.placeholder->size(0) != stretch_(sizes[0]))) {
      made.placeholder = c10::make_intrusive<Placeholder>(made.layout, ref, stretch_);
    }
    held = {made.placeholder.get(), &passage};
    held.placeholder->set_owner(this);
    held.placeholder->set_has_history(made.layout.requires_grad);
    issued_.push_back(ref);
  }
  return as_tensor(*held.placeholder);
}

Passage& Sketch::maker_of(Ref ref) const {
  return **std::ranges::find_if(path_.rbegin(), path_.rend(),
                                [&](const Passage* passage) { return passage->first_result <= std::max(ref, 0); });
}

at::Tensor Sketch::tensor_of(Ref ref) { return issue(ref, maker_of(ref)); }

bool Sketch::is_held(Ref ref) const {
  Placeholder* const placeholder = ref < std::ssize(held_) ? held_[ref].placeholder : nullptr;
  return placeholder != nullptr && (placeholder->holders() > 1 || placeholder->is_touched());
}

void Sketch::list_held(std::vector<Ref>& refs) const {
  refs.clear();
  std::ranges::copy_if(issued_, std::back_inserter(refs), [&](Ref ref) { return is_held(ref); });
}

at::Tensor Sketch::make_real(Ref ref, at::Tensor real) {
  if (!is_held(ref)) return real;
  const auto [placeholder, passage] = std::exchange(held_[ref], {});
  at::Tensor tensor = as_tensor(*placeholder);
  passage->made[ref - passage->first_result].placeholder.reset();
  if (placeholder->is_touched()) touched_.push_back(Placeholder::Ptr::reclaim_copy(placeholder));
  placeholder->become(std::move(real));
  return tensor;
}

bool Sketch::capture(const Passage& step) {
  for (const auto& [tensor, place] : step.shared) {
    if (tensor._unsafe_get_target() != externals_[place].unsafeGetTensorImpl()) return false;
  }
  const std::size_t known = externals_.size();
  for (const Passage::Captured& captured : step.captured) {
    const at::Tensor& tensor = add_external(at::Tensor(captured.tensor.lock()));
    if (tensor.defined() && captured.layout.matches(tensor)) continue;
    externals_.resize(known);
    return false;
  }
  return true;
}

void Sketch::enter(Passage& passage) {
  path_.push_back(&passage);
  calls_ += passage.calls.size();
  held_.resize(passage.first_result + passage.made.size());
  written_.insert(written_.end(), passage.written.begin(), passage.written.end());
  for (const Ref ref : passage.gains) {
    if (held_[ref].placeholder != nullptr) held_[ref].placeholder->set_has_history(true);
  }
  if (state_ == State::Following) seal_written(true);
  // A rehearsal that has missed a call starts again when it is next needed.
  if (state_ == State::Idle && !passage.calls.empty()) rehearsal_.reset();
}

void Sketch::seal_written(bool sealed) {
  constexpr const char* kAwaitsWrite =
      "accelerate cannot give the address of a tensor that the same call has changed in place; read it with item()";
  for (std::size_t i = sealed ? sealed_ : 0; i < (sealed ? written_.size() : sealed_); ++i) {
    seal(*externals_[written_[i]].storage().unsafeGetStorageImpl(), sealed ? kAwaitsWrite : nullptr);
  }
  sealed_ = sealed ? written_.size() : 0;
}

void Sketch::mark() {
  mark_.path = path_.size();
  mark_.externals = externals_.size();
  mark_.calls = calls_;
  mark_.results = held_.size();
  list_held(mark_.held);
  outer_keys_ = c10::impl::tls_local_dispatch_key_set();
  outer_modes_ = c10::AutogradState::get_tls_state();
  refusal_.reset();
  twin_ = nullptr;
}

void Sketch::listen(const std::function<void()>& compute) {
  [[maybe_unused]] static const auto registration = listen_at<&Sketch::hear>(kSketchKey);
  const Listening listening(kSketchKey);
  const Setting sketch(listening_sketch, this);
  const Setting recording(is_recording, true);
  compute();
}

void Sketch::check_history_and_draws() {
  const auto is_touched = [&](Ref ref) {
    return held_[ref].placeholder != nullptr && held_[ref].placeholder->is_touched();
  };
  if (std::ranges::any_of(issued_, is_touched)) return refuse(kUsesHistory);
  if (has_generator_moved()) refuse("it sets a generator after drawing from it");
}

std::optional<std::string> Sketch::follow(Passage& start, const Where& where, const TensorDict& td,
                                          const std::function<void()>& compute) {
  mark();
  where_ = where;
  td_ = &td;
  state_ = State::Following;
  is_proven_ = start.is_proven;
  const auto stop = c10::make_scope_exit([&] {
    state_ = State::Idle;
    used_.clear();
  });
  std::size_t first_pure = path_.size();
  while (first_pure > 0 && !path_[first_pure - 1]->effects.empty()) --first_pure;
  start.first_result = static_cast<Ref>(held_.size());
  enter(start);
  try {
    for (std::size_t i = first_pure; i < mark_.path; ++i) {
      for (const auto& call : path_[i]->calls) call->generator.defined() ? skip_draw(*call) : void();
    }
  } catch (const Unrecordable& error) {
    refuse(error.what());
  }
  try {
    listen(compute);
  } catch (...) {
    if (state_ == State::Following) surface();  // so that what the steps wrote before is there
    throw;
  }
  if (state_ == State::Following) check_history_and_draws();
  start.is_proven = !refusal_;
  return refusal_;
}

std::vector<Ref> Sketch::learn_pure(Passage& draft, const Where& where, const std::vector<Ref>& inputs,
                                    const PureStep& compute) {
  mark();
  where_ = where;
  std::vector<at::Tensor> given;
  // Inputs are placeholders too, so that no read of them goes unseen.
  std::vector<Placeholder::Ptr> wrappers;
  for (const Ref ref : inputs) {
    if (!is_external(ref)) {
      given.push_back(tensor_of(ref));
      continue;
    }
    const at::Tensor& real = externals_[external(ref)];
    if (!suits_plans(real)) fail<Unrecordable>("it has a tensor that is not dense on the CPU");
    Placeholder& wrapper = *wrappers.emplace_back(c10::make_intrusive<Placeholder>(TensorLayout(real), ref));
    wrapper.set_owner(this);
    wrapper.set_has_history(real.requires_grad());
    given.push_back(as_tensor(wrapper));
  }
  draft.first_result = static_cast<Ref>(held_.size());
  const std::size_t writes = written_.size();
  rehearse();
  enter(draft);
  state_ = State::LearningPure;
  std::vector<Ref> outputs;
  std::exception_ptr failure;
  try {
    listen([&] { outputs = compute(given); });
    check_history_and_draws();
    if (refusal_ || std::ranges::any_of(wrappers, &Placeholder::is_touched)) refuse(refusal_.value_or(kUsesHistory));
  } catch (...) {
    failure = refusal_ ? std::make_exception_ptr(Unrecordable(*refusal_)) : std::current_exception();
  }
  state_ = State::Idle;
  given.clear();

  if (failure) {
    // A custom function that was stopped while saving its result holds that, and is held by its history.
    for (const Placeholder::Ptr& wrapper : wrappers) wrapper->forget_history();
    for (Ref ref = draft.first_result; ref < std::ssize(held_); ++ref) {
      if (is_held(ref)) held_[ref].placeholder->forget_history();
    }
  }
  const auto keep = [&] { failure = failure ? failure : std::make_exception_ptr(Kept()); };
  for (const Placeholder::Ptr& wrapper : wrappers) {
    if (wrapper.use_count() == 1) continue;
    wrapper->become(externals_[external(wrapper->ref())].detach());
    keep();
  }
  for (Ref ref = draft.first_result; ref < std::ssize(held_); ++ref) {
    if (!is_held(ref)) continue;
    const at::Tensor& rehearsed = rehearsal_->cast[ref];
    seal(*rehearsed.storage().unsafeGetStorageImpl(), nullptr);
    make_real(ref, rehearsed.detach().clone());
    keep();
  }
  for (std::size_t place = mark_.externals; place < externals_.size(); ++place) {
    const at::Tensor& tensor = externals_[place];
    const bool is_made = tensor.use_count() == 1;
    draft.captured.push_back({decltype(Passage::Captured::tensor)(tensor.getIntrusivePtr()), TensorLayout(tensor),
                              is_made ? tensor : at::Tensor()});
    const Ref ref = external(static_cast<int>(place));
    if (is_made && !failure && (std::ranges::count(draft.written, place) > 0 || std::ranges::count(outputs, ref) > 0)) {
      failure = std::make_exception_ptr(Unrecordable("it changes or hands out a tensor that it filled outside ATen"));
    }
  }
  if (!failure) return outputs;
  std::erase_if(issued_, [&](Ref ref) { return ref >= draft.first_result; });
  path_.pop_back();
  externals_.resize(mark_.externals);
  held_.resize(mark_.results);
  written_.resize(writes);
  calls_ = mark_.calls;
  rehearsal_.reset();
  std::rethrow_exception(failure);
}

void Sketch::refuse(const std::string& reason, bool the_rest) {
  if (!refusal_) refusal_ = reason;
  refuses_the_rest_ = refuses_the_rest_ || the_rest;
  if (state_ == State::LearningPure) throw Unrecordable(*refusal_);
  surface();
}

void Sketch::refuse_write_by_hand() {
  if (Sketch* const sketch = current())
    sketch->refuse("it takes the address of a tensor that it has used, as to write to it");
}

void Sketch::provide(Placeholder& placeholder) {
  const std::scoped_lock lock(providing_);
  if (placeholder.is_real() || state_ == State::Idle) return;
  // Memory that has only been allocated needs nothing to be carried out.
  const Ref ref = placeholder.ref();
  for (auto passage = path_.rbegin(); ref >= 0 && passage != path_.rend(); ++passage) {
    for (const auto& call : std::views::reverse((*passage)->calls)) {
      const auto reads = [&](const ScriptCall::Argument& argument) {
        return std::ranges::count(argument.refs, ref) > 0;
      };
      if (std::ranges::any_of(call->arguments, reads)) return refuse("it reads a tensor's memory");
      if (call->results.empty() || call->results[0].ref != ref) continue;
      if (call->op.schema().name().find("empty") == std::string::npos) return refuse("it reads a tensor's memory");
      const Pause pause(*this);
      make_real(ref, at::detail::empty_strided_cpu(placeholder.sizes(), placeholder.strides(),
                                                   placeholder.dtype().toScalarType()));
      return;
    }
  }
  refuse("it reads a tensor's memory");
}

at::Tensor Sketch::detached(Placeholder& placeholder) {
  // What `data()` gives can be changed without autograd's knowing, which no call can stand for.
  if (current() != this || placeholder.is_touched() || placeholder.requires_grad()) {
    const std::scoped_lock lock(providing_);
    if (state_ != State::Idle)
      refuse(placeholder.is_touched() ? kUsesHistory : "it takes data() of a result; use detach()");
    return {};
  }
  // torch's factories ask this of what ATen's have just made, as it seems to them to be shared.
  const ScriptCall* const maker = last().calls.empty() ? nullptr : last().calls.back().get();
  const bool is_new = maker != nullptr && maker->results.size() == 1 && maker->results[0].ref == placeholder.ref() &&
                      placeholder.ref() >= 0 && placeholder.holders() == 2 &&
                      maker->op.schema().argumentIndexWithName("pin_memory");
  return is_new ? as_tensor(placeholder) : as_tensor(placeholder).detach();
}

}  // namespace tensordict::detail
