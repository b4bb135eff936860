#pragma once

#include <tensordict/models/fitted.h>

#include <optional>

namespace tensordict {

struct StandardizeOptions {
  /// The width of the last dimension, each place of which has statistics of its own; 0 for one set for all elements.
  int64_t features = 0;
  /// Works the other way: gives a standardized input the mean and the spread of this entry of the data.
  std::optional<Key> restore{};
};

/// Subtracts the mean and divides by the standard deviation of all that it has observed, leaving out NaN and infinity.
/// A constant feature is only shifted, and a value over 1,000 deviations from the mean is never magnified. Until it has
/// observed anything it changes no value. Integers become float32. Its buffers are `mean`, `variance` and `count`, in
/// float64.
class Standardize : public FittedModule {
 public:
  /// Throws ConfigError if `features` is negative.
  Standardize(const Key& in_key, const Key& out_key, StandardizeOptions options = {});

  bool pure() const override { return typeid(*this) == typeid(Standardize) && !is_observing(); }
  bool is_fitted() const override;
  /// May be called at any time. Throws ShapeError for an entry of another width.
  void observe(const TensorDict& batch) override;
  Keys observed_keys() const override;

  const StandardizeOptions& options() const { return options_; }
  /// What it subtracts at present, and what it divides all but such values by.
  std::pair<at::Tensor, at::Tensor> mean_and_scale(at::ScalarType dtype = at::kFloat) const;

 protected:
  void transform(TensorDict& td) override;
  ModulePtr rebuild(Cloner& cloner) const override;

 private:
  void check_width(const Key& key, const at::Tensor& x) const;

  StandardizeOptions options_;
  at::Tensor mean_;
  at::Tensor variance_;
  at::Tensor count_;
};

}  // namespace tensordict
