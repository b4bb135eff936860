#include <tensordict/core/support/dtype.h>
#include <tensordict/core/support/message.h>
#include <tensordict/nn/c/memory.h>
#include <tensordict/nn/c/words.h>

#include <ATen/ops/from_blob.h>

namespace tensordict::detail::c {
namespace {

std::string array_name(at::ScalarType dtype) { return dtype_name(dtype) + "s"; }

}  // namespace

Memory::Memory(const PortableSteps& program, std::unordered_map<BufferId, std::string> named)
    : buffers_(program.buffers), last_steps_(buffers_.size()), named_(std::move(named)) {
  for (std::size_t step = 0; step < program.steps.size(); ++step) {
    for (const Use& use : program.steps[step].uses) {
      if (use.buffer != kNoBuffer) last_steps_[use.buffer] = step;
    }
  }
}

at::Tensor Memory::values(const Operand& operand) const {
  const at::Tensor& held = buffers_[operand.buffer].constant;
  if (!held.defined()) return {};
  auto* const first = static_cast<std::byte*>(held.data_ptr()) + operand.offset * operand.element_bytes();
  return at::from_blob(first, operand.sizes, operand.strides, [held](void*) {}, at::TensorOptions(operand.dtype));
}

Operand Memory::rearranged(const Operand& operand, at::IntArrayRef order) {
  Operand distinct = operand;
  for (int64_t dim = 0; dim < operand.dim(); ++dim)
    distinct.sizes[dim] = operand.strides[dim] == 0 ? 1 : operand.sizes[dim];
  const at::Tensor given = values(distinct);
  if (!given.defined()) return operand;
  const at::Tensor laid_out = given.permute(order).contiguous();
  distinct.buffer = static_cast<BufferId>(buffers_.size());
  distinct.offset = 0;
  for (int64_t place = 0; place < operand.dim(); ++place) distinct.strides[order[place]] = laid_out.stride(place);
  buffers_.push_back({distinct.span_bytes(), laid_out});
  return distinct.expanded(operand.sizes);
}

Memory::Place Memory::place(const Operand& operand, std::size_t now) {
  const at::ScalarType dtype = operand.dtype;
  if (const auto found = named_.find(operand.buffer); found != named_.end()) return {found->second, 0, dtype};
  Buffer& buffer = buffers_[operand.buffer];
  if (!buffer.constant.defined()) {
    const int64_t start = arenas_[dtype].take(buffer.bytes, now, last_steps_[operand.buffer]);
    return {array_name(dtype), start / operand.element_bytes(), dtype};
  }
  const at::Tensor all = values({operand.buffer, 0, dtype, {buffer.bytes / operand.element_bytes()}, {1}});
  const std::string_view bytes(static_cast<const char*>(all.const_data_ptr()), all.nbytes());
  const auto [found, is_new] = constants_by_bytes_[dtype].try_emplace(bytes, constants_.size());
  if (is_new) constants_.push_back(all);
  buffer.constant = constants_[found->second];  // which frees a second copy, as each step of a recurrence makes
  return {"weights_" + std::to_string(found->second), 0, dtype};
}

std::string Memory::address(const Operand& operand, std::size_t now) {
  if (type_name(operand.dtype).empty()) fail<TypeError>("C99 has no ", dtype_name(operand.dtype));
  auto found = places_.find(operand.buffer);
  if (found == places_.end()) found = places_.emplace(operand.buffer, place(operand, now)).first;
  const auto& [array, start, dtype] = found->second;
  if (dtype != operand.dtype) fail<TypeError>("it views ", dtype_name(dtype), " as ", dtype_name(operand.dtype));
  return start + operand.offset == 0 ? array : array + " + " + std::to_string(start + operand.offset);
}

std::string Memory::arrays() const {
  std::string text;
  for (const auto& [dtype, arena] : arenas_) {
    const int64_t count = arena.size() / static_cast<int64_t>(c10::elementSize(dtype));
    text += c10::str("  ", type_name(dtype), " ", array_name(dtype), "[", std::to_string(count), "] ALIGNED;\n");
  }
  return text;
}

int64_t Memory::array_bytes() const {
  int64_t bytes = 0;
  for (const auto& [dtype, arena] : arenas_) bytes += arena.size();
  return bytes;
}

}  // namespace tensordict::detail::c
