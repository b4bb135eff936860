#include <tensordict/nn/compile/planner.h>
#include <tensordict/nn/support/scopes.h>

#include <ATen/ops/scalar_tensor.h>

#include <algorithm>
#include <list>

namespace tensordict::detail {
namespace {

Operand at_address(const at::Tensor& tensor) {
  return {{static_cast<std::byte*>(tensor.data_ptr())},
          tensor.scalar_type(),
          at::DimVector(tensor.sizes()),
          at::DimVector(tensor.strides())};
}

int64_t bytes_in(const Operand& operand) {
  return operand.numel() * static_cast<int64_t>(c10::elementSize(operand.dtype));
}

/// Whether a call reads nothing of its tensors but their shapes.
bool reads_shapes_only(const Call& call) {
  return is_among(call.name(), {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "zero"}) ||
         (call.name() == "fill" && call.operands().size() == 1);
}

}  // namespace

Plan make_plan(const Graph& graph, Snapshot& snapshot, const std::vector<at::Tensor>& inputs,
               c10::ArrayRef<int64_t> sizes) {
  std::list<KeepRandomState> random_states;
  for (const at::Generator& generator : graph.generators()) random_states.emplace_back(generator);
  const c10::InferenceMode inference;
  return Planner(graph, snapshot, sizes).plan(inputs);
}

Planner::Planner(const Graph& graph, Snapshot& snapshot, c10::ArrayRef<int64_t> sizes)
    : graph_(graph),
      snapshot_(snapshot),
      sizes_(sizes.vec()),
      layouts_(graph.is_constant.size()),
      last_use_(last_uses(graph)),
      readers_(layouts_.size()),
      pending_(graph.calls.size()) {}

// The tensors here have the layouts that the plan's will have, so ATen itself tells which calls are views.
void Planner::find_layouts(const std::vector<at::Tensor>& inputs) {
  std::vector<at::Tensor> tensors = snapshot_.tensors();
  for (std::size_t value = 0; value < tensors.size(); ++value) {
    if (tensors[value].defined()) layouts_[value].operand = at_address(tensors[value]);
  }
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const ValueId value = graph_.inputs[i].value;
    tensors[value] = inputs[i].clone(at::MemoryFormat::Contiguous);
    layouts_[value] = {Operand::contiguous({}, inputs[i].scalar_type(), inputs[i].sizes()), value};
  }
  for (std::size_t i = 0; i < graph_.calls.size(); ++i) {
    const Call& call = graph_.calls[i];
    if (graph_.is_constant_call(call)) {
      // What follows from no weight stays the same after a refresh.
      const bool is_fixed =
          std::ranges::all_of(call.operands(), [&](ValueId value) { return layouts_[value].is_table; });
      for (const ValueId value : call.results) layouts_[value].is_table = is_fixed;
      continue;
    }
    evaluate(call, tensors, sizes_);
    pending_[i] = lay_out_results(call, tensors);
    for (const ValueId value : call.operands()) {
      ++readers_[value];
      if (last_use_[value] == i) tensors[value].reset();
    }
  }
  for (std::size_t value = 0; value < layouts_.size(); ++value) {
    const ValueId root = layouts_[value].root;
    if (root != kNoValue) last_use_[root] = std::max(last_use_[root], last_use_[value]);
  }
  for (const Graph::Input& input : graph_.inputs) last_use_[input.value] = graph_.calls.size();
}

/// Returns whether the call has anything to do when the plan runs.
bool Planner::lay_out_results(const Call& call, std::vector<at::Tensor>& tensors) {
  const bool is_table = !call.is_random &&
                        (reads_shapes_only(call) ||
                         std::ranges::all_of(call.operands(), [&](ValueId value) { return layouts_[value].is_table; }));
  bool pending = call.results.empty() && !is_table;
  for (const ValueId value : call.results) {
    at::Tensor& tensor = tensors[value];
    Layout& layout = layouts_[value];
    if (!tensor.defined()) continue;
    if (const std::optional<ValueId> viewed = viewed_operand(tensor, call, tensors)) {
      layout = {at_address(tensor), layouts_[*viewed].root, layouts_[*viewed].is_table};
      if (layout.root != kNoValue) layout.operand.place = {.offset = tensor.storage_offset() * tensor.element_size()};
      continue;
    }
    if (!tensor.is_contiguous() || tensor.storage_offset() != 0 || call.results.size() > 1) {
      tensor = tensor.clone(at::MemoryFormat::Contiguous);
    }
    if (is_table) {
      layout = {at_address(plan_.tables.emplace_back(tensor)), kNoValue, true};
    } else {
      layout = {Operand::contiguous({}, tensor.scalar_type(), tensor.sizes()), value};
      pending = true;
    }
  }
  return pending;
}

int64_t Planner::allocate(int64_t bytes, std::size_t last_use) {
  constexpr int64_t kAlignment = 64;
  bytes = (bytes / kAlignment + (bytes % kAlignment != 0 || bytes == 0 ? 1 : 0)) * kAlignment;
  std::erase_if(taken_, [&](const auto& entry) { return entry.second.last_use < now_; });
  int64_t start = 0;
  for (const auto& [offset, taken] : taken_) {
    if (offset - start >= bytes) break;
    start = offset + taken.bytes;
  }
  taken_[start] = {bytes, last_use};
  plan_.arena_bytes = std::max(plan_.arena_bytes, start + bytes);
  return start;
}

Operand Planner::operand(ValueId value) {
  auto [operand, root, is_table] = layouts_[value];
  if (root == kNoValue) return operand;
  if (!starts_.contains(root)) starts_[root] = allocate(bytes_in(layouts_[root].operand), last_use_[root]);
  operand.place.offset += starts_[root];
  return operand;
}

Operand Planner::scratch(at::ScalarType dtype, at::IntArrayRef sizes) {
  Operand made = Operand::contiguous({}, dtype, sizes);
  made.place.offset = allocate(bytes_in(made), now_);
  return made;
}

Operand Planner::constant(const at::Scalar& value, at::ScalarType dtype) {
  // By way of the widest type, so that a number beyond float32 becomes infinite, as in ATen's arithmetic.
  const at::Tensor wide = at::scalar_tensor(value, value.isFloatingPoint() ? at::kDouble : at::kLong);
  return at_address(plan_.tables.emplace_back(wide.to(dtype)));
}

const float* Planner::packed(ValueId matrix, bool transposed) {
  return graph_.is_constant[matrix] ? snapshot_.packed(matrix, transposed) : nullptr;
}

std::pair<Unary, Operand> Planner::fuse_activation() {
  const ValueId made = call().results[0];
  const std::size_t reader = last_use_[made];
  if (readers_[made] == 1 && reader < graph_.calls.size() && pending_[reader]) {
    const Call& next = graph_.calls[reader];
    const std::optional<Unary> function = as_unary(next, sizes_);
    if (function && next.arguments[0].values[0] == made) {
      pending_[reader] = false;
      return {*function, operand(next.results[0])};
    }
  }
  return {{}, result()};
}

void Planner::fall_back() {
  using Operands = std::vector<std::pair<ValueId, Operand>>;
  // The call's values get small numbers of their own, so that a step costs the same in a graph of any size.
  Call local = call();
  Operands arguments, results;
  for (Argument& argument : local.arguments) {
    for (ValueId& value : argument.values) {
      if (value != kNoValue) value = arguments.emplace_back(arguments.size(), operand(value)).first;
    }
  }
  const std::size_t count = arguments.size() + local.results.size();
  auto next = static_cast<ValueId>(arguments.size());
  for (ValueId& value : local.results) {
    if (layouts_[value].root == value) results.emplace_back(next, operand(value));
    value = next++;
  }
  add([local, arguments, results, count, sizes = sizes_](const Execution& execution) {
    const c10::InferenceMode inference;
    std::vector<at::Tensor> tensors(count);
    for (const auto& [value, operand] : arguments) tensors[value] = operand.tensor(execution);
    evaluate(local, tensors, sizes);
    for (const auto& [value, operand] : results) operand.tensor(execution).copy_(tensors[value]);
  });
  const std::string name = c10::str(call().where, call().name());
  if (std::ranges::count(plan_.fallbacks, name) == 0) plan_.fallbacks.push_back(name);
}

void Planner::plan_call() {
  const auto is_empty = [&](ValueId value) { return layouts_[value].operand.numel() == 0; };
  // No kernel needs to think of empty tensors.
  if (std::ranges::none_of(call().operands(), is_empty) && std::ranges::none_of(call().results, is_empty)) {
    for (const auto family : {plan_product, plan_arithmetic, plan_copy, plan_logic, plan_rows}) {
      if (family(*this)) return;
    }
  }
  fall_back();
}

Plan Planner::plan(const std::vector<at::Tensor>& inputs) {
  find_layouts(inputs);
  for (const Graph::Input& input : graph_.inputs) plan_.inputs.push_back(operand(input.value));
  for (now_ = 0; now_ < graph_.calls.size(); ++now_) {
    if (pending_[now_]) plan_call();
  }
  for (const Graph::Output& output : graph_.outputs) {
    const Operand found = operand(output.value);
    const ValueId root = layouts_[output.value].root;
    const bool is_input = std::ranges::count(graph_.inputs, root, &Graph::Input::value) > 0;
    const bool in_place = root != kNoValue && !is_input && found.is_contiguous();
    plan_.outputs.push_back(in_place ? found : scratch(found.dtype, found.sizes));
    if (!in_place) add_copy(*this, found, plan_.outputs.back());
  }
  return std::move(plan_);
}

}  // namespace tensordict::detail
