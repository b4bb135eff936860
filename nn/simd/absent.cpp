// The whole of this folder in a build without Highway.

#include <tensordict/nn/simd/attention.h>
#include <tensordict/nn/simd/dense.h>
#include <tensordict/nn/simd/learning.h>
#include <tensordict/nn/simd/norm.h>
#include <tensordict/nn/simd/pointwise.h>
#include <tensordict/nn/simd/targets.h>
#include <tensordict/nn/simd/widening.h>

namespace tensordict::detail {

const AttentionKernels* attention_kernels() { return nullptr; }
const DenseKernels* dense_kernels() { return nullptr; }
const LearningKernels* learning_kernels() { return nullptr; }
const NormKernels* norm_kernels() { return nullptr; }
const PointwiseKernels* pointwise_kernels() { return nullptr; }
void for_each_simd_target(const std::function<void(const char*)>&) {}
WideningKernel widening_kernel() { return nullptr; }

}  // namespace tensordict::detail
