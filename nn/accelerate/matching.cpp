// Taking a module's calls one by one, and answering those that are known.

#include <tensordict/core/support/message.h>
#include <tensordict/nn/accelerate/sketch.h>
#include <tensordict/nn/graph/graph.h>
#include <tensordict/nn/support/listening.h>

#include <ATen/EmptyTensor.h>
#include <ATen/ScalarOps.h>

#include <cstring>

namespace tensordict::detail {

void Sketch::hear(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/, torch::jit::Stack* stack) {
  if (Sketch* const sketch = current(); sketch != nullptr && sketch->take_call(op, *stack)) return;
  // The keys are found again, as placeholders may have become real. What is inside the call is not the module's.
  const c10::impl::ExcludeDispatchKeyGuard unheard(kSketchKey);
  op.callBoxed(stack);
}

/// False if the call is to be made as it is.
bool Sketch::take_call(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const std::scoped_lock lock(providing_);
  if (state_ == State::Idle) return false;  // Another thread has just read a placeholder.
  const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(stack, op.schema().arguments().size());
  const c10::DispatchKeySet excluded = c10::impl::tls_local_dispatch_key_set().excluded_;
  const bool grad_mode = at::GradMode::is_enabled() && !excluded.has(c10::DispatchKey::AutogradFunctionality);
  if (!excluded.has(c10::DispatchKey::AutocastCPU)) {
    refuse("it turns autocast on");
    return false;
  }
  const ScriptCall* call = nullptr;
  for (const std::unique_ptr<Passage>& next : last().next_calls) {
    const ScriptCall& known = *next->calls[0];
    if ((known.generator.defined() && has_generator_moved()) || !matches(known, op, arguments, grad_mode)) continue;
    rehearsal_.reset();
    if (known.generator.defined()) skip_draw(known);
    copy_intakes(known);
    enter(*next);
    call = &known;
    break;
  }
  if (call == nullptr) {
    if (repertoire_.shortcut.is_asked(op, arguments)) {
      const bool is_same = arguments[0].toTensor().is_same(arguments[1].toTensor());
      torch::jit::drop(stack, arguments.size());
      stack.emplace_back(is_same);
      return true;
    }
    if (may_run_at_once(op, arguments)) return false;
    std::string reason;
    try {
      const Pause pause(*this);
      call = &learn(op, arguments, grad_mode);
    } catch (const Unrecordable& error) {
      reason = plain_message(error);
    } catch (const std::exception& error) {
      // It would speak of the recorded number of rows. If the call is at fault, it fails again when it is made.
      reason = stretch_ ? op.schema().name() + " depends on the number of rows, which varies" : plain_message(error);
    }
    if (call == nullptr) refuse(reason);
  }
  if (call == nullptr || call->runs_at_once) return false;
  for (std::size_t i = 0; state_ == State::Following && !is_proven_ && i < arguments.size(); ++i) {
    for (const Ref ref : call->arguments[i].refs) {
      if (is_external(ref)) used_.add(externals_[external(ref)]);
    }
  }
  answer(*call, last(), stack);
  return true;
}

bool Sketch::matches(Ref ref, const at::Tensor& tensor, const ScriptCall::Intake*& intake) {
  if (ref == kNoRef || !tensor.defined()) return ref == kNoRef && !tensor.defined();
  if (ref >= 0) return held_[ref].placeholder == tensor.unsafeGetTensorImpl() && !held_[ref].placeholder->is_touched();
  const std::size_t place = external(ref);
  if (place < externals_.size())
    return externals_[place].is_same(tensor) && tensor.requires_grad() == needed_grad(place);
  const ScriptCall::Intake& expected = *intake++;
  if (Placeholder::in(tensor) != nullptr || !expected.layout.matches(tensor, stretch_) ||
      expected.owns_memory != tensor.storage().resizable()) {
    return false;
  }
  // A copy would miss a write that waits.
  const auto is_target = [&](int target) { return shares_memory(externals_[target], tensor); };
  if (expected.is_copied && std::ranges::any_of(written_, is_target)) return false;
  add_external(tensor, tensor.dim() > 0 && stretch_.grows(expected.layout.sizes[0]));
  return true;
}

/// If it does, the call's new externals have been taken.
bool Sketch::matches(const ScriptCall& call, const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments,
                     bool grad_mode) {
  using Kind = ScriptCall::Argument::Kind;
  if (call.op != op || call.grad_mode != grad_mode) return false;
  const std::size_t known = externals_.size();
  const ScriptCall::Intake* intake = call.intakes.data();
  const auto same = [&](const ScriptCall::Argument& expected, const c10::IValue& given) {
    switch (expected.kind) {
      case Kind::Literal:
        return same_literal(expected.literal, given);
      case Kind::Sizes:
        return same_literal(stretch_.literal(expected.literal), given);
      case Kind::Tensor:
        return given.isTensor() && matches(expected.refs[0], given.toTensor(), intake);
      case Kind::Tensors:
        return given.isList() &&
               std::ranges::equal(expected.refs, given.toListRef(), [&](Ref ref, const c10::IValue& part) {
                 return part.isTensor() ? matches(ref, part.toTensor(), intake) : ref == kNoRef;
               });
      case Kind::Number:
        if (expected.literal.isDouble() ? !given.isDouble() : !given.isInt()) return false;
        if (!call.runs_at_once) add_external(at::native::wrapped_scalar_tensor(given.toScalar()));
        return true;
    }
    return false;
  };
  // The numbers come after the tensors among the externals.
  bool all = true;
  for (const bool numbers : {false, true}) {
    for (std::size_t i = 0; all && i < arguments.size(); ++i) {
      if ((call.arguments[i].kind == Kind::Number) == numbers) all = same(call.arguments[i], arguments[i]);
    }
    if (call.played == call.op && !call.runs_at_once) break;
  }
  if (!all) externals_.resize(known);
  taken_from_ = known;
  return all;
}

void Sketch::copy_intakes(const ScriptCall& call) {
  for (std::size_t i = 0; i < call.intakes.size(); ++i) {
    if (!call.intakes[i].is_copied) continue;
    at::Tensor& tensor = externals_[taken_from_ + i];
    const at::Tensor copy = at::detail::empty_strided_cpu(tensor.sizes(), tensor.strides(), tensor.scalar_type());
    if (copy.numel() > 0) std::memcpy(copy.mutable_data_ptr(), tensor.const_data_ptr(), copy.storage().nbytes());
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) copy.unsafeGetTensorImpl()->set_wrapped_number(true);
    tensor = copy;
  }
}

void Sketch::answer(const ScriptCall& call, Passage& passage, torch::jit::Stack& stack) {
  const auto first = stack.end() - static_cast<int64_t>(call.arguments.size());
  c10::SmallVector<c10::IValue, 2> returned;
  const ScriptCall::Result* result = call.results.data();
  const auto next = [&]() -> at::Tensor {
    const auto [ref, version] = *result++;
    // An argument is handed back as the module gave it.
    for (std::size_t i = 0; is_external(ref) && i < call.arguments.size(); ++i) {
      const ScriptCall::Argument& argument = call.arguments[i];
      if (argument.kind == ScriptCall::Argument::Kind::Tensor && argument.refs[0] == ref) return first[i].toTensor();
    }
    at::Tensor tensor = issue(ref, passage);
    if (ref >= 0) held_[ref].placeholder->set_version(version);
    return tensor;
  };
  for (const int length : call.lengths) {
    if (length < 0) {
      returned.emplace_back(next());
      continue;
    }
    c10::List<at::Tensor> list;
    list.reserve(length);
    for (int i = 0; i < length; ++i) list.push_back(next());
    returned.emplace_back(std::move(list));
  }
  stack.erase(first, stack.end());
  for (c10::IValue& value : returned) stack.push_back(std::move(value));
}

}  // namespace tensordict::detail
