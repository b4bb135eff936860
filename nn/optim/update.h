#pragma once

// The parts of an optimizer's step, over lists of parameters. Those without a gradient are passed over.

#include <tensordict/nn/adamw.h>

#include <ATen/core/Tensor.h>

namespace tensordict::detail {

/// The joint norm of the gradients, each taken in float32 at least. Waits for an accelerator once.
/// Throws ShapeError if a gradient has not the shape of its parameter.
double gradient_norm(at::TensorList parameters);

/// What gradients of the joint `norm` are divided by, if it is above 1, to clip them. A `max_norm` of 0 never clips.
double clip_divisor(double norm, double max_norm);

/// One step of AdamW, with the gradients divided by `divisor` if that is above 1, which may overwrite them. Only
/// parameters of two or more dimensions decay. Never waits for an accelerator. The options are the caller's to check.
/// Throws, and changes nothing, if a parameter does not fit its gradient or its `moments`.
void adamw_update(at::TensorList parameters, c10::ArrayRef<Moments> moments, const AdamWOptions& options,
                  double divisor);

}  // namespace tensordict::detail
