#pragma once

// A loss or a metric is a module that writes one number for each row of the batch. These write the mean over the row's
// positions. A target never broadcasts, though a last dimension of 1 may be missing on either side.

#include <tensordict/nn/probabilistic.h>
#include <tensordict/nn/sequential.h>

#include <optional>

namespace tensordict {

struct LossOptions {
  /// True at the positions that count. The others have no effect, whatever they hold, and a row without any gives 0.
  std::optional<Key> mask{};
  Key out_key = "loss";
};

/// The base of losses that work position by position. A subclass is a constructor and `losses`.
class MaskedLoss : public TensorDictModule {
 protected:
  /// The in keys are `inputs`, and then the mask.
  MaskedLoss(Keys inputs, const LossOptions& options);

  /// The loss at each position. `mask` is undefined if all count; it may be replaced by one that fits the result.
  virtual at::Tensor losses(const TensorDict& td, at::Tensor& mask) const = 0;
  const LossOptions& options() const { return options_; }

 private:
  void compute(TensorDict& td) final;

  LossOptions options_;
};

/// The mean of an entry, which makes a loss of any term that a model computes itself.
class MeanLoss : public MaskedLoss {
 public:
  explicit MeanLoss(const Key& key, const LossOptions& options = {}) : MaskedLoss(Keys{key}, options) {}
  bool pure() const override { return typeid(*this) == typeid(MeanLoss); }

 protected:
  at::Tensor losses(const TensorDict& td, at::Tensor& mask) const override;
  ModulePtr rebuild(Cloner& cloner) const override;
};

/// The mean squared error.
class MseLoss : public MaskedLoss {
 public:
  MseLoss(const Key& prediction, const Key& target, const LossOptions& options = {})
      : MaskedLoss(Keys{prediction, target}, options) {}
  bool pure() const override { return typeid(*this) == typeid(MseLoss); }

 protected:
  at::Tensor losses(const TensorDict& td, at::Tensor& mask) const override;
  ModulePtr rebuild(Cloner& cloner) const override;
};

/// The mean absolute error.
class MaeLoss : public MaskedLoss {
 public:
  MaeLoss(const Key& prediction, const Key& target, const LossOptions& options = {})
      : MaskedLoss(Keys{prediction, target}, options) {}
  bool pure() const override { return typeid(*this) == typeid(MaeLoss); }

 protected:
  at::Tensor losses(const TensorDict& td, at::Tensor& mask) const override;
  ModulePtr rebuild(Cloner& cloner) const override;
};

struct CrossEntropyOptions {
  /// As in LossOptions; or, in the shape of the logits, which classes are allowed.
  std::optional<Key> mask{};
  Key out_key = "loss";
  double label_smoothing = 0;  ///< The share of the target that is spread evenly over the classes.
  bool normalize = true;       ///< False if the scores are log-probabilities already.
  /// [classes], shared: each class's terms are multiplied by its weight. The mean is still over the positions.
  at::Tensor class_weights{};
};

/// Of `logits` [..., classes] against integer labels [...] or probabilities [..., classes].
/// Throws IndexError for a label that is out of range.
class CrossEntropyLoss : public MaskedLoss {
 public:
  CrossEntropyLoss(const Key& logits, const Key& target, CrossEntropyOptions options = {});
  bool pure() const override { return typeid(*this) == typeid(CrossEntropyLoss); }

 protected:
  at::Tensor losses(const TensorDict& td, at::Tensor& mask) const override;
  ModulePtr rebuild(Cloner& cloner) const override;

 private:
  CrossEntropyOptions options_;
};

/// The negative log-likelihood of a target under a Normal or a TanhNormal, summed over the last dimension.
/// Unless it has bounds, training gives it those of the actor that draws from `loc`.
class NllLoss : public MaskedLoss {
 public:
  NllLoss(const Key& loc, const Key& scale, const Key& target,
          const ProbabilisticOptions& distribution = {.family = Family::Normal}, const LossOptions& options = {});
  bool pure() const override { return typeid(*this) == typeid(NllLoss); }

  Family family() const { return family_->options().family; }
  /// Of a TanhNormal: one number, or one for each element.
  const std::vector<double>& low() const { return low_; }
  const std::vector<double>& high() const { return high_; }
  /// Whether they are others than -1 and 1.
  bool has_bounds() const { return low_ != std::vector{-1.0} || high_ != std::vector{1.0}; }
  /// Throws ConfigError unless there are as many of each, and each `low` is below its `high`.
  void set_bounds(std::vector<double> low, std::vector<double> high);

 protected:
  at::Tensor losses(const TensorDict& td, at::Tensor& mask) const override;
  ModulePtr rebuild(Cloner& cloner) const override;

 private:
  std::shared_ptr<ProbabilisticModule> family_;
  std::vector<double> low_{-1};
  std::vector<double> high_{1};
  at::Tensor middle_;  // these two only where each element has its own bounds
  at::Tensor radius_;
};

/// A metric: the share of positions at which `prediction` (labels, or scores over the last dimension) is the label.
class Accuracy : public MaskedLoss {
 public:
  Accuracy(const Key& prediction, const Key& label, const LossOptions& options = {.out_key = "accuracy"})
      : MaskedLoss(Keys{prediction, label}, options) {}
  bool pure() const override { return typeid(*this) == typeid(Accuracy); }

 protected:
  at::Tensor losses(const TensorDict& td, at::Tensor& mask) const override;
  ModulePtr rebuild(Cloner& cloner) const override;
};

/// Adds up losses. It also writes each term, without its weight, at {"loss_terms", name}, where training logs it.
class WeightedSumLoss : public TensorDictModule {
 public:
  struct Term {
    std::string name;
    ModulePtr loss;
    double weight = 1;
  };

  /// Throws ConfigError unless there is a term, and each has a loss and a name of its own.
  explicit WeightedSumLoss(const std::vector<Term>& terms, const Key& out_key = "loss");
  bool pure() const override { return typeid(*this) == typeid(WeightedSumLoss) && steps_->pure(); }

 protected:
  void compute(TensorDict& td) override;
  ModulePtr rebuild(Cloner& cloner) const override;

 private:
  WeightedSumLoss(std::vector<Term> terms, const Key& out_key, const std::shared_ptr<SequentialTensorDict>& steps);

  std::vector<Term> terms_;
  std::shared_ptr<SequentialTensorDict> steps_;
};

}  // namespace tensordict
