#pragma once

// The steps of a continuous actor on either side of its sampler.

#include <tensordict/nn/module.h>

namespace tensordict::detail {

/// Splits its input into a location and a positive scale.
class LocScale final : public TensorDictModule {
 public:
  LocScale(const Key& loc, const Key& scale, double min_scale)
      : TensorDictModule(Keys{loc}, Keys{loc, scale}), min_scale_(min_scale) {}

  double min_scale() const { return min_scale_; }
  bool pure() const override { return true; }

 private:
  void compute(TensorDict& td) override;

  double min_scale_;
};

/// Gives every row of `loc` the same scale: the exponential of its weight `log_scale`.
class SharedScale final : public TensorDictModule {
 public:
  SharedScale(const Key& loc, const Key& scale, int64_t width, double initial);
  bool pure() const override { return true; }

 private:
  void compute(TensorDict& td) override;

  at::Tensor log_scale_;
};

/// Keeps an action from `low` to `high`, which have one number or one for each element.
class ActionBounds final : public TensorDictModule {
 public:
  /// Each bound is one number for all of the elements, or one for each. With `stretches`, the action comes from -1
  /// to 1.
  ActionBounds(const Key& action, const std::vector<double>& low, const std::vector<double>& high, bool stretches);

  const at::Tensor& low() const { return low_; }
  const at::Tensor& high() const { return high_; }
  bool stretches() const { return stretches_; }
  bool pure() const override { return true; }

 private:
  void compute(TensorDict& td) override;

  at::Tensor low_;  // not buffers, since they are the config's and no part of the weights
  at::Tensor high_;
  bool stretches_;
};

}  // namespace tensordict::detail
