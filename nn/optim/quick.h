#pragma once

// The parts of update.h for many steps on small weights, where ATen's set-up costs more than the arithmetic. They run
// on the calling thread and allocate nothing, and their last bits differ. For any other weights they are update.h's.

#include <tensordict/nn/optim/update.h>

namespace tensordict::detail {

/// Whether a kernel of nn/simd may take the tensor's memory as its values, in row-major order.
bool is_plain_floats(const at::Tensor& tensor);

double quick_gradient_norm(at::TensorList parameters);
void quick_adamw_update(at::TensorList parameters, c10::ArrayRef<Moments> moments, const AdamWOptions& options,
                        double divisor);
/// `values.lerp_(goal, share)` without grad.
void quick_lerp(const at::Tensor& values, const at::Tensor& goal, double share);

}  // namespace tensordict::detail
