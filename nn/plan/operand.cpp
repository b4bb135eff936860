#include <tensordict/nn/plan/operand.h>

#include <ATen/ExpandUtils.h>
#include <ATen/TensorUtils.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <numeric>

namespace tensordict::detail {

int64_t Operand::numel() const { return c10::multiply_integers(sizes); }

int64_t Operand::span_bytes() const {
  int64_t last = 0;
  for (int64_t i = 0; i < dim(); ++i) last += (sizes[i] - 1) * strides[i];
  return numel() == 0 ? 0 : (last + 1) * element_bytes();
}

bool Operand::is_contiguous() const {
  int64_t expected = 1;
  for (int64_t i = dim() - 1; i >= 0; expected *= sizes[i--]) {
    if (sizes[i] != 1 && strides[i] != expected) return false;
  }
  return true;
}

at::DimVector Operand::memory_order() const {
  at::DimVector order(dim());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(),
            [&](int64_t a, int64_t b) { return std::pair(-strides[a], a) < std::pair(-strides[b], b); });
  return order;
}

Operand Operand::expanded(at::IntArrayRef to) const {
  if (to == at::IntArrayRef(sizes)) return *this;
  auto geometry = at::inferExpandGeometry_dimvector(sizes, strides, to);
  return {buffer, offset, dtype, std::move(geometry.sizes), std::move(geometry.strides)};
}

Operand Operand::narrowed(int64_t along, int64_t start, int64_t length) const {
  Operand part = *this;
  part.offset += start * strides[along];
  part.sizes[along] = length;
  return part;
}

Operand Operand::permuted(at::IntArrayRef order) const {
  Operand result = *this;
  for (int64_t i = 0; i < dim(); ++i) {
    result.sizes[i] = sizes[order[i]];
    result.strides[i] = strides[order[i]];
  }
  return result;
}

Operand Operand::transposed(int64_t a, int64_t b) const {
  Operand result = *this;
  std::swap(result.sizes[a], result.sizes[b]);
  std::swap(result.strides[a], result.strides[b]);
  return result;
}

Operand Operand::unsqueezed(int64_t at) const {
  Operand result = *this;
  result.sizes.insert(result.sizes.begin() + at, 1);
  result.strides.insert(result.strides.begin() + at, at < dim() ? sizes[at] * strides[at] : 1);
  return result;
}

Operand Operand::selected(int64_t along, int64_t index) const {
  Operand result = narrowed(along, index, 1);
  result.sizes.erase(result.sizes.begin() + along);
  result.strides.erase(result.strides.begin() + along);
  return result;
}

bool Operand::can_view(at::IntArrayRef shape) const {
  return at::detail::computeStride(sizes, strides, at::DimVector(shape)).has_value();
}

Operand Operand::viewed(at::IntArrayRef shape) const {
  return {buffer, offset, dtype, at::DimVector(shape),
          at::detail::computeStride(sizes, strides, at::DimVector(shape)).value()};
}

void collapse(const std::vector<Operand*>& operands) {
  const at::DimVector sizes = operands[0]->sizes;
  std::size_t kept = 0;
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] == 1) continue;
    const bool joins = kept > 0 && std::ranges::all_of(operands, [&](const Operand* operand) {
                         return operand->strides[kept - 1] == operand->strides[dim] * sizes[dim];
                       });
    kept += joins ? 0 : 1;
    for (Operand* operand : operands) {
      operand->sizes[kept - 1] = joins ? operand->sizes[kept - 1] * sizes[dim] : sizes[dim];
      operand->strides[kept - 1] = operand->strides[dim];
    }
  }
  for (Operand* operand : operands) {
    for (at::DimVector* numbers : {&operand->sizes, &operand->strides}) {
      numbers->resize(kept);
      if (kept == 0) numbers->push_back(1);
    }
  }
}

}  // namespace tensordict::detail
