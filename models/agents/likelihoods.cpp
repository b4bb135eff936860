#include <tensordict/models/agents/likelihoods.h>
#include <tensordict/models/support/raw.h>

#include <cmath>

namespace tensordict::detail {

Likelihoods::Likelihoods(const at::Tensor& actions, at::Tensor mask)
    : is_discrete_(!actions.is_floating_point()),
      actions_(readable(actions, is_discrete_ ? at::kLong : at::kFloat)),
      mask_(std::move(mask)) {}

void Likelihoods::measure(const Network& network, std::span<const int64_t> rows) {
  const std::span<const float> first = network.output(0);
  const std::size_t width = first.size() / rows.size();
  log_prob.assign(rows.size(), 0);
  entropy.assign(rows.size(), 0);
  kept_.assign(first.begin(), first.end());
  if (!is_discrete_) {
    const std::span<const float> scale = network.output(1);
    const auto* const actions = actions_.const_data_ptr<float>();
    for (std::size_t i = 0; i < rows.size(); ++i) {
      for (std::size_t k = 0, at = i * width; k < width; ++k, ++at) {
        const float z = kept_[at] = (actions[rows[i] * width + k] - first[at]) / scale[at];
        const float log_scale = std::log(scale[at]) + kHalfLogTwoPi;
        log_prob[i] -= z * z / 2 + log_scale;
        entropy[i] += log_scale + 0.5F;
      }
    }
    return;
  }
  const auto* const actions = actions_.const_data_ptr<int64_t>();
  const bool* const allowed = mask_.defined() ? mask_.const_data_ptr<bool>() : nullptr;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const std::span<float> logits = std::span(kept_).subspan(i * width, width);
    for (std::size_t k = 0; allowed != nullptr && k < width; ++k) {
      if (!allowed[rows[i] * width + k]) logits[k] = -INFINITY;
    }
    const float most = std::ranges::max(logits);
    float sum = 0;
    for (float& logit : logits) {
      logit -= most;
      const float share = std::exp(logit);
      sum += share;
      if (share > 0) entropy[i] -= share * logit;
    }
    const float log_sum = std::log(sum);
    for (float& logit : logits) logit -= log_sum;
    entropy[i] = entropy[i] / sum + log_sum;
    log_prob[i] = logits[actions[rows[i]]];
  }
}

void Likelihoods::differentiate(Network& network, std::span<const int64_t> rows, std::span<const float> by_log_prob,
                                float by_entropy) const {
  const std::span<float> by_first = network.gradient(0);
  const std::size_t width = by_first.size() / rows.size();
  if (!is_discrete_) {
    const std::span<const float> scale = network.output(1);
    const std::span<float> by_scale = network.gradient(1);
    for (std::size_t i = 0; i < rows.size(); ++i) {
      for (std::size_t at = i * width; at < (i + 1) * width; ++at) {
        by_first[at] = by_log_prob[i] * kept_[at] / scale[at];
        by_scale[at] = (by_log_prob[i] * (kept_[at] * kept_[at] - 1) + by_entropy) / scale[at];
      }
    }
    return;
  }
  const auto* const actions = actions_.const_data_ptr<int64_t>();
  for (std::size_t i = 0; i < rows.size(); ++i) {
    for (std::size_t at = i * width; at < (i + 1) * width; ++at) {
      const float probability = std::exp(kept_[at]);
      if (probability != 0) by_first[at] = -probability * (by_log_prob[i] + by_entropy * (kept_[at] + entropy[i]));
    }
    by_first[i * width + actions[rows[i]]] += by_log_prob[i];
  }
}

}  // namespace tensordict::detail
