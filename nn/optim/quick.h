#pragma once

// The parts of update.h for many steps on small weights, where ATen's set-up costs more than the arithmetic. They run
// on the calling thread and allocate nothing, unless `has_many_weights`, and their last bits differ. For weights that
// are not plain floats they are update.h's.

#include <tensordict/nn/optim/update.h>

namespace tensordict::detail {

struct SgdStep {
  float lr;
  float gradient_factor;
  float weight_decay;
  float momentum;
  bool nesterov;
};

/// Whether a kernel of nn/simd may take the tensor's memory as its values, in row-major order.
bool is_plain_floats(const at::Tensor& tensor);

/// Whether there are so many in all that threads pay. They then share out all tensors at once, and ATen each in turn.
bool has_many_weights(at::TensorList parameters);

double quick_gradient_norm(at::TensorList parameters);
void quick_adamw_update(at::TensorList parameters, c10::ArrayRef<Moments> moments, const AdamWOptions& options,
                        double divisor);
/// One step of SGD with `torch::optim`'s formula. `velocity` is undefined without momentum. False, and nothing is
/// done, unless all are plain floats.
bool quick_sgd_update(const at::Tensor& weight, const at::Tensor& velocity, const SgdStep& step);
/// `values.lerp_(goal, share)` without grad.
void quick_lerp(const at::Tensor& values, const at::Tensor& goal, double share);

}  // namespace tensordict::detail
