#include <tensordict/nn/compile/operand.h>

#include <ATen/ExpandUtils.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/accumulate.h>
#include <c10/util/strides.h>

namespace tensordict::detail {

Operand Operand::contiguous(Address place, at::ScalarType dtype, at::IntArrayRef sizes) {
  return {place, dtype, at::DimVector(sizes), c10::contiguous_strides(sizes)};
}

int64_t Operand::numel() const { return c10::multiply_integers(sizes); }

bool Operand::is_contiguous() const {
  const Loop<1> loop({*this});
  return loop.count() == numel() && (loop.count() <= 1 || loop.steps()[0] == 1);
}

std::optional<int64_t> Operand::row_stride() const {
  const Operand starts = narrowed(dim() - 1, 0, 1);
  const Loop<1> loop({starts});
  return loop.count() == starts.numel() ? std::optional(loop.steps()[0]) : std::nullopt;
}

Operand Operand::expanded(at::IntArrayRef to) const {
  auto geometry = at::inferExpandGeometry_dimvector(sizes, strides, to);
  return {place, dtype, std::move(geometry.sizes), std::move(geometry.strides)};
}

Operand Operand::narrowed(int64_t along, int64_t start, int64_t length) const {
  Operand part = *this;
  part.place.offset += start * strides[along] * static_cast<int64_t>(c10::elementSize(dtype));
  part.sizes[along] = length;
  return part;
}

at::Tensor Operand::tensor(const Execution& execution) const {
  return at::from_blob(place.in<std::byte>(execution), sizes, strides, at::TensorOptions(dtype));
}

}  // namespace tensordict::detail
