#pragma once

#include <tensordict/models/config/source.h>
#include <tensordict/nn/module.h>

namespace tensordict {

/// A module that measures the training rows before the first step, as `Standardize` does. A subclass keeps what it
/// finds in buffers, so that it is saved with the weights.
class FittedModule : public TensorDictModule {
 public:
  /// Whether it has observed anything, or has loaded weights that had.
  virtual bool is_fitted() const = 0;
  /// Adds a batch to what it knows. Call it without grad.
  virtual void observe(const TensorDict& batch) = 0;
  /// The entries that `observe` reads.
  virtual Keys observed_keys() const { return in_keys(); }

 protected:
  using TensorDictModule::TensorDictModule;

  /// In place of `compute`.
  virtual void transform(TensorDict& td) = 0;
  /// While it is, the module is not `pure`.
  bool is_observing() const { return observing_; }

 private:
  friend void fit(const std::vector<ModulePtr>& modules, DataSource& data, at::Device device);
  friend void observe(const ModulePtr& module, const TensorDict& batch);
  void compute(TensorDict& td) final;

  bool observing_ = false;
};

/// Has each FittedModule in `modules` that is not fitted yet observe the training rows, as they reach it when the
/// modules run one after another, on `device` and in evaluation mode. Those are all the rows of a FiniteSource, and
/// 16,384 samples of any other, the same each time. Supervised training calls it before its first step.
void fit(const std::vector<ModulePtr>& modules, DataSource& data, at::Device device = at::kCPU);

/// Has every FittedModule in `module`, fitted or not, observe `batch` as that reaches it in evaluation mode.
/// Agents call it with what they see while they act.
void observe(const ModulePtr& module, const TensorDict& batch);

}  // namespace tensordict
