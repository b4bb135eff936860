#pragma once

// The steps of an actor on either side of its sampler.

#include <tensordict/nn/module.h>
#include <tensordict/nn/support/later_buffers.h>

namespace tensordict::detail {

/// Cuts the `output` of `net` along its last dimension, and writes the pieces in its place.
class NetInParts final : public TensorDictModule {
 public:
  NetInParts(const ModulePtr& net, const Key& output, const Keys& pieces, std::vector<int64_t> widths);
  bool pure() const override { return net_->pure(); }

 private:
  void compute(TensorDict& td) override;

  ModulePtr net_;
  Key output_;
  std::vector<int64_t> widths_;
};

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

/// Stretches a normal distribution that a network describes from -1 to 1 to the action's bounds, so that learning does
/// not depend on their units.
class ActionUnits final : public TensorDictModule, public LaterBuffers {
 public:
  /// Each bound has one number for each element.
  ActionUnits(const Key& loc, const Key& scale, const at::Tensor& low, const at::Tensor& high);

  TensorDict neutral_buffers() const override;
  bool pure() const override { return true; }

 private:
  void compute(TensorDict& td) override;

  at::Tensor centre_;
  at::Tensor radius_;
};

/// Passes the `mask` on, or writes one that allows all of the `logits` if there is none.
class MaskOrAll final : public TensorDictModule {
 public:
  MaskOrAll(const Key& logits, const Key& mask) : TensorDictModule(Keys{logits}, Keys{mask}, Keys{mask}) {}
  bool pure() const override { return true; }

 private:
  void compute(TensorDict& td) override;
};

/// Keeps an action from `low` to `high`.
class ActionBounds final : public TensorDictModule {
 public:
  /// Each bound is one number for all of the elements, or one for each. With `stretches`, the action comes from -1
  /// to 1.
  ActionBounds(const Key& action, const std::vector<double>& low, const std::vector<double>& high, bool stretches);

  const std::vector<double>& low() const { return low_; }
  const std::vector<double>& high() const { return high_; }
  bool stretches() const { return stretches_; }
  bool pure() const override { return true; }

 private:
  void compute(TensorDict& td) override;

  std::vector<double> low_;
  std::vector<double> high_;
  at::Tensor bounds_;  // both; no buffer, since they are the config's and no part of the weights
  bool stretches_;
};

}  // namespace tensordict::detail
