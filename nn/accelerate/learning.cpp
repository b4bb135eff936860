// Adding a call that has not been seen at this place.

#include <tensordict/core/support/message.h>
#include <tensordict/nn/accelerate/sketch.h>
#include <tensordict/nn/graph/graph.h>
#include <tensordict/nn/support/listening.h>
#include <tensordict/nn/support/module_access.h>

#include <ATen/ScalarOps.h>

namespace tensordict::detail {
namespace {

using ArgumentKind = ScriptCall::Argument::Kind;

constexpr int64_t kMostCopiedBytes = 64 << 10;
constexpr std::size_t kMostBranches = 12;
constexpr const char* kBorrowsMemory = "it uses memory that no tensor owns, as from from_blob";

int64_t span_of(const at::Tensor& tensor) {
  return Operand{0, 0, tensor.scalar_type(), at::DimVector(tensor.sizes()), at::DimVector(tensor.strides())}
      .span_bytes();
}

bool is_number(const c10::IValue& value) { return value.isDouble() || value.isInt(); }

void refuse_what_cannot_wait(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  const std::string& name = op.schema().name();
  if (!returns_only_tensors(op.schema())) fail<Unrecordable>("it reads a value");
  if (op.hasTag(at::Tag::inplace_view) || name == "aten::as_strided")
    fail<Unrecordable>(name, " sets a tensor's strides");
  // This is how a derivative starts, and autograd's engine would find no history behind a placeholder.
  if (name == "aten::ones_like" && arguments[0].toTensor().requires_grad()) {
    fail<Unrecordable>("it calls ones_like on a tensor that requires a gradient, as to differentiate it");
  }
  for (const c10::IValue& argument : arguments) {
    if (argument.isDevice() && !argument.toDevice().is_cpu()) fail<Unrecordable>("it uses another device than the CPU");
  }
}

}  // namespace

/// Whether the module may change or free the tensor's memory, unseen, before the plan would read it.
bool Sketch::is_loose(const at::Tensor& tensor) const {
  if (Placeholder::in(tensor) != nullptr || !suits_plans(tensor) || tensor.requires_grad() ||
      repertoire_.parameters.contains(tensor.unsafeGetTensorImpl()) ||
      std::ranges::any_of(externals_, [&](const at::Tensor& other) { return shares_memory(other, tensor); })) {
    return false;
  }
  if (state_ == State::LearningPure) return !tensor.storage().resizable();
  return std::ranges::none_of(td_->values(Scope::Tensors),
                              [&](const Value& input) { return input.tensor().is_same(tensor); });
}

bool Sketch::may_run_at_once(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) const {
  if (reads_no_values(op.schema())) return true;
  std::vector<at::Tensor> tensors = tensors_in(arguments);
  std::erase_if(tensors, [](const at::Tensor& tensor) { return !tensor.defined(); });
  if (state_ == State::LearningPure || tensors.empty() || draws(op, arguments)) return false;
  const auto is_final = [&](const at::Tensor& tensor) {
    return Placeholder::in(tensor) == nullptr &&
           std::ranges::none_of(written_, [&](int place) { return shares_memory(externals_[place], tensor); });
  };
  // `set_data` asks about the types just before it changes a tensor.
  const bool only_reads =
      !returns_only_tensors(op.schema()) && !op.schema().is_mutable() &&
      (op.schema().name() != "aten::_has_compatible_shallow_copy_type" ||
       std::ranges::none_of(externals_, [&](const at::Tensor& used) { return used.is_same(tensors[0]); }));
  return only_reads ? std::ranges::all_of(tensors, is_final)
                    : std::ranges::all_of(tensors, [&](const at::Tensor& tensor) { return is_loose(tensor); });
}

Ref Sketch::write_tensor(ScriptCall& call, const at::Tensor& tensor, bool is_written) {
  if (!tensor.defined()) return kNoRef;
  const Placeholder* const placeholder = Placeholder::in(tensor);
  if (placeholder != nullptr && placeholder->is_touched()) {
    fail<Unrecordable>("it has a custom autograd function or a hook, or differentiates");
  }
  if (placeholder == nullptr && !suits_plans(tensor))
    fail<Unrecordable>("it has a tensor that is not dense on the CPU");
  const bool loose = is_loose(tensor);
  const std::size_t known = externals_.size();
  const Ref ref = ref_of(tensor);
  if (externals_.size() == known) {
    if (is_external(ref) && tensor.requires_grad() != needed_grad(external(ref))) {
      fail<Unrecordable>("it changes whether a tensor requires a gradient");
    }
    return ref;
  }
  const bool owns_memory = tensor.storage().resizable();
  const bool is_copied = loose && !is_written && span_of(tensor) <= kMostCopiedBytes;
  if (loose && !is_copied && !owns_memory) fail<Unrecordable>(kBorrowsMemory);
  const TensorLayout layout = intake_layout(tensor);
  has_rows_[known] = tensor.dim() > 0 && stretch_.grows(layout.sizes[0]) ? 1 : 0;
  call.intakes.push_back({layout, owns_memory, is_copied});
  return ref;
}

std::shared_ptr<ScriptCall> Sketch::write_call(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments,
                                               bool grad_mode) {
  // A step may run other modules.
  if (std::string inner = ModuleAccess::running(); !inner.empty() && inner != *where_) {
    where_ = std::make_shared<const std::string>(std::move(inner));
  }
  const auto call =
      std::make_shared<ScriptCall>(ScriptCall{.op = op, .played = op, .where = where_, .grad_mode = grad_mode});
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const c10::IValue& value = arguments[i];
    const bool is_written = writes_to(op.schema(), arguments, i);
    if (value.isTensor() && value.toTensor().defined()) {
      call->arguments.push_back({ArgumentKind::Tensor, {}, {write_tensor(*call, value.toTensor(), is_written)}});
    } else if (value.isTensorList() || value.isOptionalTensorList()) {
      ScriptCall::Argument list{ArgumentKind::Tensors, c10::impl::GenericList(value.toList().elementType())};
      for (const c10::IValue& part : value.toListRef()) {
        list.refs.push_back(part.isTensor() ? write_tensor(*call, part.toTensor(), is_written) : kNoRef);
      }
      call->arguments.push_back(std::move(list));
    } else {
      call->arguments.push_back({ArgumentKind::Literal, value});
    }
  }
  if (draws(op, arguments)) call->generator = generator_among(arguments);
  return call;
}

/// Compares the call with the one that was made here before, or at the same place of a path that has left this one.
void Sketch::find_changing_numbers(ScriptCall& call, c10::ArrayRef<c10::IValue> arguments) {
  const auto is_alike = [&](const std::unique_ptr<Passage>& other) {
    const ScriptCall& known = *other->calls[0];
    return known.op == call.op &&
           std::ranges::equal(known.arguments, arguments, [](const ScriptCall::Argument& a, const c10::IValue& b) {
             const bool is_plain = a.kind == ArgumentKind::Literal && !(is_number(a.literal) && is_number(b));
             return !is_plain || same_literal(a.literal, b);
           });
  };
  const std::vector<std::unique_ptr<Passage>>& others = (twin_ != nullptr ? *twin_ : last()).next_calls;
  const auto other = std::ranges::find_if(others, is_alike);
  twin_ = other != others.end() ? other->get() : nullptr;
  if (twin_ == nullptr) return;
  const std::vector<c10::Argument>& formal = call.op.schema().arguments();
  const bool is_factory = tensors_in(arguments).empty() && !call.generator.defined();
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const ScriptCall::Argument& known = twin_->calls[0]->arguments[i];
    if (!is_number(arguments[i]) || (known.kind == ArgumentKind::Literal && same_literal(known.literal, arguments[i])))
      continue;
    call.runs_at_once = is_factory;
    if (const auto overload = is_factory ? std::nullopt : tensor_overload(call.op, i)) call.played = *overload;
  }
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const bool is_widened = *formal[i].type() != *call.played.schema().arguments()[i].type() && !arguments[i].isNone();
    if (!is_widened && !(call.runs_at_once && is_number(arguments[i]))) continue;
    if (!is_number(arguments[i])) fail<Unrecordable>("a number that is no integer or float changes from call to call");
    call.arguments[i].kind = ArgumentKind::Number;
    if (call.runs_at_once) continue;
    call.arguments[i].refs = {external(static_cast<int>(externals_.size()))};
    add_external(at::native::wrapped_scalar_tensor(arguments[i].toScalar()));
  }
}

/// Fills in what the call returns and does.
void Sketch::try_out(ScriptCall& call, Passage& passage) {
  rehearse();
  Cast& cast = rehearsal_->cast;
  // What the module has let go of need not take memory. A pure step's inputs may be read again by later ones.
  std::erase_if(rehearsed_, [&](Ref ref) {
    const bool is_needed = is_held(ref) || (state_ == State::LearningPure && ref < passage.first_result);
    if (!is_needed) cast[ref].reset();
    return !is_needed;
  });
  const std::size_t operations = rehearsal_->recorder.tape.operations.size();
  std::vector<std::pair<Ref, TensorLayout>> given;
  for (const ScriptCall::Argument& argument : call.arguments) {
    for (const Ref ref : argument.refs) {
      if (ref != kNoRef) given.emplace_back(ref, TensorLayout(cast[ref]));
    }
  }
  const torch::jit::Stack returned = rehearsal_->try_out(call);
  if (stretch_) check_for_any_rows(call, tensors_in(returned));

  for (const auto& [ref, layout] : given) {
    if (cast[ref].sizes() != at::IntArrayRef(layout.sizes) || cast[ref].strides() != at::IntArrayRef(layout.strides)) {
      fail<Unrecordable>(call.op.schema().name(), " resizes a tensor");
    }
  }
  const std::vector<int> written = rehearsal_->written_externals(operations);
  for (const int place : written) {
    if (cast.externals[place].grad_fn()) fail<Unrecordable>("it gives a history to a tensor that outlives the call");
  }
  cast.results.resize(passage.first_result + passage.made.size());
  for (const c10::IValue& value : returned)
    call.lengths.push_back(value.isList() ? static_cast<int>(value.toListRef().size()) : -1);
  for (const at::Tensor& tensor : tensors_in(returned)) {
    if (tensor.defined() && !has_plain_keys(tensor)) fail<Unrecordable>("it has a tensor that is not dense on the CPU");
  }
  for (const at::Tensor& tensor : tensors_in(returned)) {
    const auto same =
        std::ranges::find_if(given, [&](const auto& argument) { return cast[argument.first].is_same(tensor); });
    const Ref ref = !tensor.defined()     ? kNoRef
                    : same != given.end() ? same->first
                                          : static_cast<Ref>(cast.results.size());
    call.results.push_back({ref, tensor.defined() ? static_cast<std::uint32_t>(tensor._version()) : 0});
    if (ref != std::ssize(cast.results)) continue;
    cast.results.push_back(tensor);
    passage.made.push_back({TensorLayout(tensor)});
    rehearsed_.push_back(ref);
  }
  passage.written.insert(passage.written.end(), written.begin(), written.end());
  if (!call.op.schema().is_mutable()) return;
  for (const Ref ref : rehearsed_) {
    Placeholder* const placeholder = ref < std::ssize(held_) ? held_[ref].placeholder : nullptr;
    if (placeholder == nullptr || placeholder->requires_grad() || !cast[ref].requires_grad()) continue;
    if (ref < passage.first_result) {
      passage.gains.push_back(ref);
    } else {
      passage.made[ref - passage.first_result].layout.requires_grad = true;
    }
    placeholder->set_has_history(true);
  }
}

const ScriptCall& Sketch::learn(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments, bool grad_mode) {
  if (refusal_) throw Unrecordable(*refusal_);
  refuse_what_cannot_wait(op, arguments);
  if (!repertoire_.has_room()) fail<Unrecordable>("it has been planned for as many sizes as are kept");
  if (last().next_calls.size() >= kMostBranches)
    fail<Unrecordable>("what it asks of ", op.schema().name(), " keeps changing");
  if (draws(op, arguments) && has_generator_moved()) fail<Unrecordable>("it sets a generator after drawing from it");
  taken_from_ = externals_.size();
  const std::shared_ptr<ScriptCall> call = write_call(op, arguments, grad_mode);
  ++repertoire_.calls;
  if (state_ == State::LearningPure) {
    Passage& draft = last();
    const std::size_t writes = draft.written.size();
    copy_intakes(*call);
    try_out(*call, draft);
    draft.calls.push_back(call);
    ++calls_;
    held_.resize(draft.first_result + draft.made.size());
    written_.insert(written_.end(), draft.written.begin() + static_cast<int64_t>(writes), draft.written.end());
    return *call;
  }
  find_changing_numbers(*call, arguments);
  if (stretch_) write_for_any_rows(*call);
  auto passage = std::make_unique<Passage>();
  passage->first_result = static_cast<Ref>(held_.size());
  const std::vector<at::Tensor> taken(externals_.begin() + static_cast<int64_t>(taken_from_), externals_.end());
  copy_intakes(*call);
  if (!call->runs_at_once) try_out(*call, *passage);
  if (call->generator.defined()) skip_draw(*call);
  // A view must be of the tensor itself.
  for (std::size_t i = 0; i < call->intakes.size(); ++i) {
    const auto is_view = [&](const ScriptCall::Result& result) {
      return result.ref >= 0 &&
             shares_memory(rehearsal_->cast[result.ref], rehearsal_->cast.externals[taken_from_ + i]);
    };
    if (!call->intakes[i].is_copied || std::ranges::none_of(call->results, is_view)) continue;
    if (!call->intakes[i].owns_memory) fail<Unrecordable>(kBorrowsMemory);
    call->intakes[i].is_copied = false;
    externals_[taken_from_ + i] = taken[i];
  }
  passage->calls.push_back(call);
  std::vector<std::unique_ptr<Passage>>& next = last().next_calls;
  enter(**next.insert(next.begin(), std::move(passage)));
  return *call;
}

}  // namespace tensordict::detail
