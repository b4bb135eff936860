// The whole of this folder in a build without Highway.

#include <tensordict/nn/simd/ancestors.h>
#include <tensordict/nn/simd/attention.h>
#include <tensordict/nn/simd/dense.h>
#include <tensordict/nn/simd/elements.h>
#include <tensordict/nn/simd/learning.h>
#include <tensordict/nn/simd/norm.h>
#include <tensordict/nn/simd/pointwise.h>
#include <tensordict/nn/simd/short_attention.h>
#include <tensordict/nn/simd/targets.h>
#include <tensordict/nn/simd/widening.h>
#include <tensordict/nn/simd/windows.h>

namespace tensordict::detail {

const AncestorKernels* ancestor_kernels() { return nullptr; }
const AttentionKernels* attention_kernels() { return nullptr; }
const DenseKernels* dense_kernels() { return nullptr; }
const ElementKernels* element_kernels() { return nullptr; }
const LearningKernels* learning_kernels() { return nullptr; }
const NormKernels* norm_kernels() { return nullptr; }
const PointwiseKernels* pointwise_kernels() { return nullptr; }
const ShortAttentionKernels* short_attention_kernels() { return nullptr; }
const WindowKernels* window_kernels() { return nullptr; }
void for_each_simd_target(const std::function<void(const char*)>&) {}
WideningKernel widening_kernel() { return nullptr; }

}  // namespace tensordict::detail
