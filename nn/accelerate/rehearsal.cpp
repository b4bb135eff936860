#include <tensordict/nn/accelerate/rehearsal.h>
#include <tensordict/nn/plan/plan.h>

#include <ATen/EmptyTensor.h>
#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <cstring>
#include <span>

namespace tensordict::detail {

at::Tensor with_repeated_rows(const at::Tensor& tensor, int64_t count) {
  const c10::InferenceMode ordinary(false);
  Operand layout{0, 0, tensor.scalar_type(), at::DimVector(tensor.sizes()), at::DimVector(tensor.strides())};
  layout.sizes[0] = count;
  at::Tensor made = at::detail::empty_strided_cpu(layout.sizes, layout.strides, layout.dtype);
  const int64_t step = tensor.stride(0) * tensor.element_size(), bytes = layout.narrowed(0, 0, 1).span_bytes();
  for (int64_t row = 0; bytes > 0 && row < count; ++row) {
    std::memcpy(static_cast<std::byte*>(made.mutable_data_ptr()) + row * step,
                static_cast<const std::byte*>(tensor.const_data_ptr()) + row % tensor.size(0) * step, bytes);
  }
  // Numbers of rows, such as parents, must stay among those that are left.
  if (layout.dtype == at::kLong && tensor.size(0) > count && made.is_contiguous()) {
    for (int64_t& value : std::span(made.mutable_data_ptr<int64_t>(), made.numel())) {
      if (value < tensor.size(0)) value = std::min(value, count - 1);
    }
  }
  return made.set_requires_grad(tensor.requires_grad());
}

Rehearsal::Rehearsal(int64_t recorded_rows) {
  recorder.tape.recorded_rows = recorded_rows;
  release_arena();  // so that the two do not add up
  recorder.where = [this] { return where_; };
}

void Rehearsal::take(const std::vector<at::Tensor>& externals) {
  while (cast.externals.size() < externals.size()) {
    const at::Tensor& real = externals[cast.externals.size()];
    cast.externals.push_back(recorder.input(real));
    if (real.requires_grad()) cast.externals.back().set_requires_grad(true);
  }
}

void Rehearsal::invoke(const ScriptCall& call, torch::jit::Stack& stack) {
  if (where_ != call.where) nodes_[at::sequence_number::peek()] = where_ = call.where;
  // It reads the values only to check them.
  if (call.played.schema().name() == "aten::one_hot" && stack[1].toInt() > 0) {
    return recorder.record_whole(call.played, stack);
  }
  // Their derivatives read values, and these give the same.
  const std::string& name = call.played.schema().name();
  if ((name == "aten::max" || name == "aten::min") && stack.size() == 1) {
    stack[0] = name == "aten::max" ? stack[0].toTensor().amax() : stack[0].toTensor().amin();
    return;
  }
  call.played.callBoxed(stack);
}

void Rehearsal::play(const Script& script, const std::function<bool(Ref)>& is_kept) {
  recorder.record([&] { cast.play(script, {is_kept, [&](const auto& call, auto& stack) { invoke(call, stack); }}); });
}

torch::jit::Stack Rehearsal::try_out(const ScriptCall& call) {
  torch::jit::Stack stack = cast.arguments(call);
  recorder.record([&] {
    const at::AutoGradMode grad_mode(call.grad_mode);
    invoke(call, stack);
  });
  return stack;
}

std::vector<at::Tensor> Rehearsal::differentiate(const std::vector<Ref>& outputs,
                                                 const std::function<std::vector<at::Tensor>()>& grads,
                                                 const std::vector<int>& places) {
  for (auto& [first, where] : nodes_) where = std::make_shared<const std::string>("backward of " + *where);
  where_ = std::make_shared<const std::string>("backward: ");
  recorder.where = [this] {
    const auto node = torch::autograd::get_current_node();
    const auto after = node ? nodes_.upper_bound(node->sequence_nr()) : nodes_.begin();
    return after != nodes_.begin() ? std::prev(after)->second : where_;
  };
  std::vector<at::Tensor> roots, leaves, found;
  roots.reserve(outputs.size());
  leaves.reserve(places.size());
  for (const Ref ref : outputs) roots.push_back(cast[ref]);
  for (const int place : places) leaves.push_back(cast.externals[place]);
  recorder.record([&] {
    found = torch::autograd::grad(roots, leaves, grads(), /*retain_graph=*/false, /*create_graph=*/false,
                                  /*allow_unused=*/true);
  });
  return found;
}

std::vector<int> Rehearsal::written_externals(std::size_t first) const {
  std::vector<int> places;
  const Tape& tape = recorder.tape;
  for (std::size_t i = first; i < tape.operations.size(); ++i) {
    for (const Operation::Argument& argument : tape.operations[i].arguments) {
      for (const Operand& operand : argument.tensors) {
        const int place = argument.is_written && operand ? tape.buffers[operand.buffer].input : -1;
        if (place >= 0 && std::ranges::count(places, place) == 0) places.push_back(place);
      }
    }
  }
  return places;
}

}  // namespace tensordict::detail
