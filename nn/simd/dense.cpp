#include <tensordict/nn/simd/dense.h>

// Highway includes this file again for each instruction set, and the -inl.h headers with it.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tensordict/nn/simd/dense.cpp"
#include <hwy/foreach_target.h>
// These must follow it.
#include <tensordict/nn/simd/product-inl.h>
#include <tensordict/nn/simd/rows-inl.h>

HWY_BEFORE_NAMESPACE();
namespace tensordict::detail::HWY_NAMESPACE {

const DenseKernels* dense_table() {
  static constexpr DenseKernels kTable{multiply, packed_size, pack, normalize, softmax};
  return &kTable;
}

}  // namespace tensordict::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensordict::detail {

HWY_EXPORT(dense_table);
const DenseKernels* dense_kernels() { return HWY_DYNAMIC_DISPATCH(dense_table)(); }

}  // namespace tensordict::detail
#endif
