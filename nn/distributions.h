#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <vector>

namespace tensordict {

/// A batch of independent distributions. Samples come from the generator given, or else from LibTorch's default one.
/// Values that are refused throw on the CPU. On a GPU they fail an assertion there, so that no call waits for it.
/// One that is made with `validate` false looks at no value: what it would refuse then gives NaN, or any sample.
class Distribution {
 public:
  enum class Pick : std::uint8_t {
    Sample,           ///< No gradient flows through the value.
    Reparameterized,  ///< Gradients flow through the value where that is possible.
    Mode,
  };
  struct Draw {
    at::Tensor value;
    at::Tensor log_prob;
  };

  virtual ~Distribution() = default;

  /// A sample without gradient.
  at::Tensor sample(const std::optional<at::Generator>& generator = std::nullopt) const;
  /// A sample that is differentiable in the parameters. Throws TypeError for a discrete distribution.
  virtual at::Tensor rsample(const std::optional<at::Generator>& generator = std::nullopt) const;
  virtual at::Tensor mode() const = 0;
  /// One number for each distribution of the batch, as in PyTorch: nothing is summed.
  virtual at::Tensor log_prob(const at::Tensor& value) const = 0;
  /// Throws TypeError if it has no closed form.
  virtual at::Tensor entropy() const;
  /// A value with its log-probability, which stays accurate where the value has rounded to a bound.
  virtual Draw draw(Pick pick, const std::optional<at::Generator>& generator = std::nullopt) const = 0;
};

/// A choice along the last dimension. Values are int64.
class Categorical final : public Distribution {
 public:
  /// `logits` is [..., choices]. Where the bool `mask`, which broadcasts to it, is false, a choice has probability 0.
  /// Its logit has no effect. Throws Error if an allowed logit is NaN or +inf, or a row allows none that is above -inf.
  explicit Categorical(const at::Tensor& logits, const at::Tensor& mask = {}, bool validate = true);

  /// The normalised log-probabilities, [..., choices].
  const at::Tensor& logits() const { return logits_; }
  at::Tensor probs() const { return logits_.exp(); }
  /// The sample that `noise` gives, which is standard exponential and has the logits' shape.
  at::Tensor sample_from(const at::Tensor& noise) const;

  at::Tensor mode() const override;
  at::Tensor log_prob(const at::Tensor& value) const override;
  at::Tensor entropy() const override;
  Draw draw(Pick pick, const std::optional<at::Generator>& generator = std::nullopt) const override;

 private:
  at::Tensor given_;  // masked, and not normalised, which a pick does not need
  at::Tensor logits_;
  bool validates_;
};

/// Several independent choices at once, whose logits lie end to end. Values are int64, [..., sizes.size()].
/// The log-probability and the entropy are the sums of the choices'.
class MultiCategorical final : public Distribution {
 public:
  /// `sizes` says how many of the `logits`, and of the `mask`, belong to each choice. Refuses what Categorical does.
  MultiCategorical(const at::Tensor& logits, at::IntArrayRef sizes, const at::Tensor& mask = {}, bool validate = true);

  /// As Categorical's.
  at::Tensor sample_from(const at::Tensor& noise) const;

  at::Tensor mode() const override;
  at::Tensor log_prob(const at::Tensor& value) const override;
  at::Tensor entropy() const override;
  Draw draw(Pick pick, const std::optional<at::Generator>& generator = std::nullopt) const override;

 private:
  std::vector<at::Tensor> by_runs(const at::Tensor& flat) const;

  at::DimVector shape_;  // of the logits
  // Neighbours of one size are a batch, so a thousand switches take as few operations as one.
  std::vector<Categorical> runs_;
  std::vector<int64_t> counts_;  // of each run's choices,
  std::vector<int64_t> widths_;  // and of its logits
};

class Normal final : public Distribution {
 public:
  /// The two broadcast. Throws Error if either is NaN or infinite, or a scale is negative. A scale of 0 has a sample
  /// and a mode but no density: `log_prob`, `entropy` and `draw` throw Error.
  Normal(const at::Tensor& loc, const at::Tensor& scale, bool validate = true);

  /// The reparameterised sample that standard normal `noise` gives, alone and with its log-probability.
  at::Tensor sample_from(const at::Tensor& noise) const { return loc_.add(scale_.mul(noise)); }
  Draw draw_from(const at::Tensor& noise) const;

  at::Tensor rsample(const std::optional<at::Generator>& generator = std::nullopt) const override;
  at::Tensor mode() const override { return loc_; }
  at::Tensor log_prob(const at::Tensor& value) const override;
  at::Tensor entropy() const override;
  Draw draw(Pick pick, const std::optional<at::Generator>& generator = std::nullopt) const override;

 private:
  friend class TanhNormal;
  Normal(const char* family, const at::Tensor& loc, const at::Tensor& scale, bool validate);
  void check_has_density() const;

  const char* family_;  // what errors call this distribution
  at::Tensor loc_;
  at::Tensor scale_;
  bool validates_;
};

/// A Normal squashed by tanh into `[low, high]`. It has no closed-form entropy.
class TanhNormal final : public Distribution {
 public:
  /// Refuses what Normal does, and bounds that are not finite and in order.
  TanhNormal(const at::Tensor& loc, const at::Tensor& scale, double low = -1, double high = 1, bool validate = true);

  /// The distribution before the tanh.
  const Normal& base() const { return base_; }
  /// What becomes of a sample of `base()`, alone and with its log-probability.
  at::Tensor squash(const at::Tensor& raw) const;
  Draw squash(const Draw& raw) const { return {squash(raw.value), raw.log_prob.sub(log_slope(raw.value))}; }

  at::Tensor rsample(const std::optional<at::Generator>& generator = std::nullopt) const override;
  /// The squashed `loc`: the usual deterministic action, and strictly the median.
  at::Tensor mode() const override;
  /// Finite, with a finite gradient, at the bounds too. A value beyond a bound counts as on it. A sample that has
  /// rounded to a bound no longer says where it came from, so only `draw` gives its exact log-probability.
  at::Tensor log_prob(const at::Tensor& value) const override;
  Draw draw(Pick pick, const std::optional<at::Generator>& generator = std::nullopt) const override;

 private:
  at::Tensor log_slope(const at::Tensor& raw) const;

  Normal base_;
  double low_;
  double high_;
};

}  // namespace tensordict
