#include <tensordict/core/support/message.h>
#include <tensordict/nn/graph/graph.h>
#include <tensordict/nn/lower/lower.h>
#include <tensordict/nn/plan/planner.h>

#include <ATen/ScalarOps.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/strides.h>

#include <algorithm>

namespace tensordict::detail {
namespace {

constexpr std::string_view kTruth = "truth";

at::Tensor tensor_at(void* address, const Operand& operand, const Stretch& stretch) {
  at::Tensor tensor =
      at::from_blob(address, stretch.sizes(operand.sizes), operand.strides, at::TensorOptions(operand.dtype));
  if (operand.is_number) tensor.unsafeGetTensorImpl()->set_wrapped_number(true);
  return tensor;
}

/// The addresses are those of the arguments' tensors, and then of the results.
void call_aten(const Operation& operation, Addresses at) {
  // Some kernels keep for their derivative only what grad mode asks for.
  const at::AutoGradMode grad_mode(operation.grad_mode);
  const c10::impl::ExcludeDispatchKeyGuard plain(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                                 c10::autocast_dispatch_keyset);
  std::size_t place = 0;
  const auto next = [&](const Operand& operand) {
    void* const address = at.get<void>(place++);
    return operand ? tensor_at(address, operand, at.stretch()) : at::Tensor();
  };
  torch::jit::Stack stack;
  stack.reserve(operation.arguments.size());
  for (const auto& [literal, tensors, is_written] : operation.arguments) {
    if (tensors.empty()) {
      stack.push_back(at.stretch().literal(literal));
    } else if (!literal.isList()) {
      stack.emplace_back(next(tensors[0]));
    } else {
      c10::impl::GenericList list(literal.toList().elementType());
      for (const Operand& operand : tensors) {
        const at::Tensor part = next(operand);
        list.push_back(operand ? c10::IValue(part) : c10::IValue());
      }
      stack.emplace_back(std::move(list));
    }
  }
  call_in(*operation.where, operation.op, stack);
  const std::vector<at::Tensor> made = tensors_in(stack);
  for (std::size_t i = 0; i < operation.results.size(); ++i) {
    const Operand& result = operation.results[i];
    void* const address = at.get<void>(place++);
    if (!result) continue;
    if (i >= made.size() || made[i].sizes() != at::IntArrayRef(at.stretch().sizes(result.sizes))) {
      fail<ShapeError>(*operation.where, operation.name(), " gives other sizes than when it was recorded");
    }
    if (made[i].is_contiguous() && result.is_contiguous() && made[i].numel() < (1 << 16)) {
      if (result.numel() > 0) std::memcpy(address, made[i].const_data_ptr(), made[i].nbytes());
    } else {
      tensor_at(address, result, at.stretch()).copy_(made[i]);
    }
  }
}

}  // namespace

Use whole(const Operand& operand, bool writes) {
  if (!operand) return {};
  return {operand.buffer, operand.offset * operand.element_bytes(), operand.span_bytes(), 0, writes};
}

Use by_rows(const Operand& operand, bool writes) {
  if (!operand) return {};
  Use use = whole(operand.narrowed(0, 0, 1), writes);
  use.row = operand.strides[0] * operand.element_bytes();
  return use;
}

Plan make_plan(const Tape& tape, std::size_t begin, std::size_t end, std::vector<bool> is_bound, const Packer& packer) {
  // The planner's own tensors are no part of what a caller may be recording.
  const c10::impl::ForceDispatchKeyGuard plain(c10::default_included_set, c10::default_excluded_set);
  return Planner(tape, begin, end, std::move(is_bound), packer).plan();
}

PortableSteps make_portable_steps(const Tape& tape, std::vector<bool> is_bound) {
  return Planner(tape, 0, tape.operations.size(), std::move(is_bound), {}).portable_steps();
}

Planner::Planner(const Tape& tape, std::size_t begin, std::size_t end, std::vector<bool> is_bound, const Packer& packer)
    : buffers_(tape.buffers),
      operations_(tape.operations.begin() + static_cast<int64_t>(begin),
                  tape.operations.begin() + static_cast<int64_t>(end)),
      is_bound_(std::move(is_bound)),
      packer_(packer),
      stretch_{tape.recorded_rows, tape.recorded_rows},
      is_done_(operations_.size()),
      touching_(buffers_.size()) {
  is_bound_.resize(buffers_.size());
  choose_layouts(operations_, buffers_, is_bound_);
  if (stretch_) find_rows();
  for (std::size_t i = 0; i < operations_.size(); ++i) {
    operations_[i].for_each_operand([&](const Operand& operand) {
      if (!operand) return;
      std::vector<std::size_t>& list = touching_[operand.buffer];
      if (list.empty() || list.back() != i) list.push_back(i);
    });
  }
}

std::optional<int> Planner::find(std::string_view argument) const {
  return operation().op.schema().argumentIndexWithName(argument);
}

Operand Planner::tensor(std::size_t argument) const {
  const Operation::Argument& given = operation().arguments[argument];
  return given.tensors.empty() || given.literal.isList() ? Operand() : given.tensors[0];
}

bool Planner::is_all_floats() const {
  const auto holds_floats = [](const Operand& operand) { return !operand || operand.dtype == at::kFloat; };
  return std::ranges::all_of(operation().results, holds_floats) &&
         std::ranges::all_of(operation().arguments,
                             [&](const auto& argument) { return std::ranges::all_of(argument.tensors, holds_floats); });
}

Operand Planner::scratch(at::ScalarType dtype, at::IntArrayRef sizes) {
  Operand made{static_cast<BufferId>(buffers_.size()), 0, dtype, at::DimVector(sizes), c10::contiguous_strides(sizes)};
  buffers_.push_back({.bytes = made.span_bytes(), .has_rows = stretch_.has_rows(made)});
  is_bound_.push_back(false);
  return made;
}

Operand Planner::scratch_like(const Operand& like, at::ScalarType dtype) {
  const at::DimVector order = like.memory_order();
  at::DimVector back(order.size());
  for (int64_t i = 0; i < like.dim(); ++i) back[order[i]] = i;
  return scratch(dtype, like.permuted(order).sizes).permuted(back);
}

Operand Planner::constant(const at::Tensor& contiguous) {
  Operand made = scratch(contiguous.scalar_type(), contiguous.sizes());
  buffers_.back().constant = contiguous;
  return made;
}

Operand Planner::constant(const at::Scalar& value, at::ScalarType dtype) {
  // By way of the widest type, so that a number beyond float32 becomes infinite, as in ATen's arithmetic.
  const at::Scalar held = dtype == at::kFloat ? at::Scalar(static_cast<float>(value.toDouble())) : value;
  return constant(at::detail::scalar_tensor_static(held, dtype, at::kCPU));
}

Operand Planner::packed_constant(const Operand& matrix) {
  const at::Tensor memory = buffers_[matrix.buffer].constant;
  const at::Tensor packed = packer_ && memory.defined() ? packer_(memory, matrix) : at::Tensor();
  return packed.defined() ? constant(packed) : Operand();
}

Operand Planner::recall(std::string_view way, const Operand& source) const {
  for (auto [entry, end] = remembered_.equal_range(source.buffer); entry != end; ++entry) {
    if (entry->second.way == way && (way == kTruth || entry->second.source == source)) return entry->second.made;
  }
  return {};
}

Operand Planner::remember(std::string_view way, const Operand& source, Operand made) {
  remembered_.emplace(source.buffer, Remembered{way, source, made});
  return made;
}

void Planner::note_truth(const Operand& bools, const Operand& floats) {
  if (bools.is_dense() && bools.span_bytes() == buffers_[bools.buffer].bytes && floats.offset == 0) {
    remember(kTruth, bools, floats);
  }
}

Operand Planner::truth_as_floats(const Operand& bools) const {
  const Operand floats = recall(kTruth, bools);
  return floats ? Operand{floats.buffer, bools.offset, at::kFloat, bools.sizes, bools.strides} : floats;
}

void Planner::add(PlanStep step) {
  for (const Use& use : step.uses) {
    if (use.writes) remembered_.erase(use.buffer);
  }
  step.where = operation().where;
  steps_.push_back(std::move(step));
}

void Planner::describe(Form::What what) {
  if (is_portable_) steps_.back().form = std::make_shared<const Form>(Form{std::move(what)});
}

bool Planner::is_touched(BufferId buffer, std::size_t after, std::size_t before) const {
  const auto next = std::ranges::upper_bound(touching_[buffer], after);
  return next != touching_[buffer].end() && *next < before;
}

std::optional<std::size_t> Planner::sole_reader() const {
  const Operand made = result();
  const std::vector<std::size_t>& list = touching_[made.buffer];
  if (list.size() < 2 || list[0] != now_ || operation().touches(made.buffer) || !made.is_contiguous()) {
    return std::nullopt;
  }
  const Operation& reader = operations_[list[1]];
  const bool is_in_place = reader.arguments[0].is_written && reader.arguments[0].tensors[0].buffer == made.buffer;
  if (!is_in_place && (list.size() > 2 || is_bound_[made.buffer])) return std::nullopt;
  const auto is_alike = [&](const Operand& other) {
    const Operand& out = reader.results[0];
    return other.dtype == made.dtype && other.numel() == made.numel() && other.is_dense() && other.sizes == out.sizes &&
           other.permuted(out.memory_order()).is_contiguous();
  };
  const bool fits =
      reader.results.size() == 1 && is_alike(reader.results[0]) && !reader.op.schema().arguments().back().is_out() &&
      std::ranges::all_of(reader.arguments,
                          [&](const auto& given) { return std::ranges::all_of(given.tensors, is_alike); });
  return fits ? std::optional(list[1]) : std::nullopt;
}

Operand Planner::fuse_relu() {
  const std::optional<std::size_t> reader = sole_reader();
  if (!reader || operations_[*reader].name() != "relu") return {};
  is_done_[*reader] = true;
  Operand out = result();
  out.buffer = operations_[*reader].results[0].buffer;
  return out;
}

Operand Planner::fuse_sum() {
  const std::optional<std::size_t> reader = sole_reader();
  if (!reader) return {};
  const Operation& add = operations_[*reader];
  if (add.name() != "add" || add.arguments[1].tensors.empty() || add.arguments[2].literal.toScalar().toDouble() != 1) {
    return {};
  }
  Operand out = result();
  const Operand sum = add.arguments[add.arguments[0].tensors[0].buffer == out.buffer ? 1 : 0].tensors[0];
  const BufferId target = add.results[0].buffer;
  if (sum.buffer == out.buffer || operation().touches(sum.buffer) || is_touched(sum.buffer, now_, *reader)) return {};
  if (target != sum.buffer) {
    // The new sum takes over the memory of the old one, if that has had its last use.
    const bool is_free = !is_bound_[sum.buffer] && !buffers_[sum.buffer].constant.defined() &&
                         touching_[sum.buffer].back() == *reader && sum.offset == 0;
    if (!is_free || is_bound_[target]) return {};
    for (const std::size_t later : touching_[target]) {
      if (later <= *reader) continue;
      touching_[sum.buffer].push_back(later);
      operations_[later].for_each_operand([&](Operand& operand) {
        if (operand.buffer == target) operand.buffer = sum.buffer;
      });
    }
  }
  is_done_[*reader] = true;
  out.buffer = sum.buffer;
  out.offset = sum.offset;
  return out;
}

void Planner::fall_back() {
  Operation call = operation();
  // What returns nothing is there for its effect.
  PlanStep step{.name = std::string(name()), .is_ordered = call.is_random || call.results.empty(), .is_fallback = true};
  for (const Operation::Argument& argument : call.arguments) {
    for (const Operand& operand : argument.tensors) step.uses.push_back(whole(operand, argument.is_written));
  }
  for (Operand& result : call.results) {
    if (result && call.touches(result.buffer)) result = {};
    step.uses.push_back(whole(result, kWrites));
  }
  step.run = [call = std::move(call)](Addresses at, int64_t /*rows*/) { call_aten(call, at); };
  add(std::move(step));
}

void Planner::lower_all() {
  for (now_ = 0; now_ < operations_.size(); ++now_) {
    if (is_done_[now_]) continue;
    // No kernel needs to think of empty tensors, but for the results that some leave so.
    bool has_empty = !operation().results.empty() && result() && result().numel() == 0;
    for (const Operation::Argument& argument : operation().arguments) {
      for (const Operand& operand : argument.tensors) has_empty = has_empty || (operand && operand.numel() == 0);
    }
    const std::size_t first_step = steps_.size();
    const bool is_lowered = (!has_empty || name().starts_with("native_batch_norm")) && lower(*this);
    if (!keep_if_stretching(first_step) || !is_lowered) fall_back();
  }
}

Plan Planner::plan() {
  lower_all();
  return {std::move(steps_), buffers_, is_bound_, stretch_.recorded};
}

PortableSteps Planner::portable_steps() {
  is_portable_ = true;
  lower_all();
  return {std::move(steps_), std::move(buffers_)};
}

}  // namespace tensordict::detail
