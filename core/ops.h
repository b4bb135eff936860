#pragma once

#include <tensordict/core/tensordict.h>

namespace tensordict {

/// Copies tensordicts with equal keys, dtypes and shapes into one, along a new batch dimension.
TensorDict stack(c10::ArrayRef<TensorDict> tensordicts, int64_t dim = 0);
/// Copies tensordicts with equal keys, dtypes and feature shapes into one, along a batch dimension.
TensorDict cat(c10::ArrayRef<TensorDict> tensordicts, int64_t dim = 0);

/// As `stack` and `cat`, into the existing leaves of `out`, whose batch size must be that of the result.
/// An `out` without entries takes the keys of the inputs.
TensorDict stack_out(TensorDict out, c10::ArrayRef<TensorDict> tensordicts, int64_t dim = 0);
TensorDict cat_out(TensorDict out, c10::ArrayRef<TensorDict> tensordicts, int64_t dim = 0);

/// Stacks without copying: reads stack on demand and writes reach the members, which need only share their batch
/// size and device. Its keys are those that every member has. If the members differ in keys or shapes, an operation
/// acts on each, and gives a lazy stack unless the results are alike.
TensorDict lazy_stack(c10::ArrayRef<TensorDict> members, int64_t dim = 0);

/// Pads the batch with `value`. `widths` is (before, after) for the first batch dimension, then the second, and so on.
TensorDict pad(const TensorDict& td, at::IntArrayRef widths, const at::Scalar& value = 0);

struct Padded {
  TensorDict values;  ///< Batch size [count, longest, ...].
  at::Tensor mask;    ///< bool [count, longest], true where there is no padding.
};

/// Stacks tensordicts whose first batch dimensions differ, padding each at its end with `value`.
Padded pad_sequence(c10::ArrayRef<TensorDict> sequences, const at::Scalar& value = 0);

/// A tensordict with the keys, shapes, dtypes and devices of `td`, and new leaves that are zero. Texts are copied.
TensorDict zeros_like(const TensorDict& td);

/// A view of `tensor` with the shape of `like`, whose first dimensions it has: a mask of the batch for a leaf, say.
at::Tensor expand_as_right(const at::Tensor& tensor, const at::Tensor& like);

/// Whether both have the same batch sizes, keys (in any order), dtypes, shapes and values. Names do not count.
bool equal(const TensorDict& a, const TensorDict& b);
/// As `equal`, but floating-point and complex leaves are compared by `at::allclose`.
bool allclose(const TensorDict& a, const TensorDict& b, double rtol = 1e-5, double atol = 1e-8, bool equal_nan = false);

}  // namespace tensordict
