#pragma once

#include <tensordict/models/network.h>

namespace tensordict::detail {

constexpr float kHalfLogTwoPi = 0.918938533F;

/// How likely some recorded actions are under a network whose first outputs are logits, or a location and a scale.
///
/// A continuous action is the normal sample itself, from before any tanh. A ratio of two likelihoods is then exact, as
/// the tanh's slope would cancel. The entropy is that of the normal distribution too.
class Likelihoods {
 public:
  /// `actions` are int64 [rows], with a `mask` as PolicyLayout's; or float32 [rows, width].
  Likelihoods(const at::Tensor& actions, at::Tensor mask);

  /// Sets `log_prob` and `entropy`, after the network has run on those `rows`.
  void measure(const Network& network, std::span<const int64_t> rows);
  /// Then sets the network's gradients, given the loss's by each log-probability and by any entropy.
  void differentiate(Network& network, std::span<const int64_t> rows, std::span<const float> by_log_prob,
                     float by_entropy) const;

  std::vector<float> log_prob;
  std::vector<float> entropy;

 private:
  bool is_discrete_;
  at::Tensor actions_;
  at::Tensor mask_;
  std::vector<float> kept_;  // the log-probability of each choice, or each element's distance in scales
};

}  // namespace tensordict::detail
