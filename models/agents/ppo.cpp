// Proximal policy optimisation, with the clipped objective and generalised advantage estimation.

#include <tensordict/models/agents/agent.h>
#include <tensordict/models/agents/likelihoods.h>
#include <tensordict/models/agents/unrolled.h>
#include <tensordict/models/rl/gae.h>
#include <tensordict/models/support/raw.h>
#include <tensordict/models/train/options.h>
#include <tensordict/nn/support/scopes.h>

#include <cmath>
#include <numeric>

namespace tensordict {
namespace detail {
namespace {

/// Shifts and scales them to a mean of 0 and a spread of 1. One alone stays as it is.
void standardize_advantages(std::vector<float>& advantages) {
  if (advantages.size() < 2) return;
  const auto count = static_cast<double>(advantages.size());
  const double mean = std::accumulate(advantages.begin(), advantages.end(), 0.0) / count;
  double squares = 0;
  for (const float advantage : advantages) squares += (advantage - mean) * (advantage - mean);
  const double factor = 1 / (std::sqrt(squares / (count - 1)) + 1e-8);
  for (float& advantage : advantages) advantage = static_cast<float>((advantage - mean) * factor);
}

class Ppo final : public Agent {
 public:
  Ppo(ModulePtr model, const rl::EnvironmentFactory& make, const rl::PpoOptions& options, const TrainOptions& train)
      : Agent(std::move(model), Environments(make),
              {.rollout = options.rollout,
               .gamma = options.gamma,
               .normalize_reward = options.normalize_reward,
               .eval_episodes = options.eval_episodes,
               .samples = true,
               .on_policy = true},
              train),
        options_(options),
        length_(is_recurrent() ? std::min(options.sequence_length, options.rollout) : 1),
        batch_size_(train.batch_size),
        outputs_(outputs()),
        scorer_(this->model(), outputs_, {.fuse = options.fuse}),
        learner_(is_recurrent() ? make_unrolled(this->model(), outputs_, policy_.state()) : this->model(), outputs_,
                 {.fuse = options.fuse}) {
    optimize(this->model()->named_parameters());
    if (options.rollout % length_ != 0) {
      throw OptionError(kAlgorithmSection, "sequence_length",
                        c10::str("it must divide the rollout, ", options.rollout));
    }
  }

  AlgorithmTraits traits() const override {
    AlgorithmTraits traits = Agent::traits();
    traits.supports_ranks = true;
    return traits;
  }

 private:
  /// The steps of all instances, one after another.
  struct Rollout {
    TensorDict inputs;  // [rows], or [sequences, length] if the policy is recurrent
    Likelihoods likelihoods;
    std::vector<float> log_prob{};  // when the action was taken
    at::Tensor advantage{};
    at::Tensor target{};  // of the value
  };
  /// Sums over the rows of a step's updates.
  struct Sums {
    double rows = 0, policy_loss = 0, value_loss = 0, entropy = 0, approx_kl = 0, clipped = 0, grad_norm = 0;
  };

  bool is_recurrent() const { return !policy_.state().empty(); }
  std::size_t value_place() const { return outputs_.size() - 1; }

  Keys outputs() const {
    check_writes("for PPO, the model", model(), "value", 1, policy_.example());
    Keys keys = policy_.parameters();
    keys.emplace_back("value");
    return keys;
  }

  Metrics learn(TrainStep& step) override {
    const TensorDict steps = collect();
    // The statistics stay as they were while acting until the updates are done, unless there were none.
    if (!is_fitted()) observe();
    Rollout rollout = assess(steps);

    // A ratio must measure the change of the weights alone, and not that of a mode.
    const Evaluating as_when_acting(*model());
    const at::AutoGradMode with_grad(true);
    Sums sums;
    for (int64_t epoch = 0; epoch < options_.epochs; ++epoch) {
      const at::Tensor order = at::randperm(rollout.inputs.size(0), at::kLong);
      for (const at::Tensor& batch : order.split(std::max<int64_t>(batch_size_ / length_, 1))) {
        update(step, rollout, batch, sums);
      }
    }
    return report(step, rollout, sums);
  }

  /// Finds what the policy made of each step before learning from it, and how much better that step turned out.
  Rollout assess(const TensorDict& steps) {
    constexpr int64_t kChunk = 256;  // whose activations stay in the cache
    const TensorDict rows = steps.flatten();
    const TensorDict inputs = policy_.inputs(rows);
    Rollout rollout{is_recurrent() ? inputs.reshape({-1, length_}) : inputs,
                    {rows.get(policy_.actions().is_discrete() ? "action" : "raw_action"), policy_.mask(inputs)}};
    const at::Tensor value = at::empty(steps.batch_size(), at::kFloat);
    for (const TensorDict& chunk : inputs.split(kChunk)) {
      const auto first = std::ssize(rollout.log_prob);
      rows_.resize(chunk.size(0));
      std::iota(rows_.begin(), rows_.end(), first);
      scorer_.predict(chunk);
      rollout.likelihoods.measure(scorer_, rows_);
      std::ranges::copy(rollout.likelihoods.log_prob, std::back_inserter(rollout.log_prob));
      std::ranges::copy(scorer_.output(value_place()), value.data_ptr<float>() + first);
    }

    // The next value is that of the next step, except where an episode or the rollout is cut short.
    const at::Tensor next_value = value.roll(-1, 1).contiguous();
    const at::Tensor is_cut = steps.get({"next", "done"}).clone();
    is_cut.select(1, -1).fill_(true);
    const at::Tensor cuts = (is_cut & ~steps.get({"next", "terminated"})).flatten().nonzero().flatten();
    for (const at::Tensor& chunk : cuts.numel() > 0 ? cuts.split(kChunk) : std::vector<at::Tensor>()) {
      scorer_.predict(policy_.next_inputs(rows).index({chunk}));
      for (int64_t i = 0; i < chunk.numel(); ++i) {
        floats_in(next_value)[chunk.const_data_ptr<int64_t>()[i]] = scorer_.output(value_place())[i];
      }
    }

    TensorDict scored = steps.copy();
    normalize(scored.get({"next", "reward"}));
    rl::gae(scored.set("value", value).set({"next", "value"}, next_value), {options_.gamma, options_.lambda});
    rollout.advantage = readable(scored.get("advantage"), at::kFloat);
    rollout.target = readable(scored.get("return"), at::kFloat);
    return rollout;
  }

  /// One step of the optimizer on the rows, or the sequences, that `batch` lists.
  void update(const TrainStep& step, Rollout& rollout, const at::Tensor& batch, Sums& sums) {
    const std::span<const float> advantage = floats_in(rollout.advantage);
    const std::span<const float> target = floats_in(rollout.target);
    rows_.clear();
    advantages_.clear();
    for (const int64_t sequence : std::span(batch.const_data_ptr<int64_t>(), batch.numel())) {
      for (int64_t row = sequence * length_; row < (sequence + 1) * length_; ++row) {
        rows_.push_back(row);
        advantages_.push_back(advantage[row]);
      }
    }
    if (options_.normalize_advantage) standardize_advantages(advantages_);

    learner_.forward(rollout.inputs.index({batch}));
    Likelihoods& now = rollout.likelihoods;
    now.measure(learner_, rows_);
    const std::span<const float> value = learner_.output(value_place());
    const std::span<float> by_value = learner_.gradient(value_place());
    by_log_prob_.resize(rows_.size());
    // The loss is a mean over the rows of all ranks.
    const float share = 1 / static_cast<float>(rows_.size() * step.ranks().size());
    const auto clip = static_cast<float>(options_.clip);
    for (std::size_t i = 0; i < rows_.size(); ++i) {
      const float log_ratio = now.log_prob[i] - rollout.log_prob[rows_[i]];
      const float ratio = std::exp(log_ratio);
      const float gain = advantages_[i] * ratio;
      const float clipped_gain = advantages_[i] * std::clamp(ratio, 1 - clip, 1 + clip);
      by_log_prob_[i] = clipped_gain < gain ? 0 : -gain * share;
      const float error = value[i] - target[rows_[i]];
      by_value[i] = 2 * static_cast<float>(options_.value_weight) * error * share;

      sums.policy_loss -= std::min(gain, clipped_gain);
      sums.value_loss += error * error;
      sums.entropy += now.entropy[i];
      sums.approx_kl += ratio - 1 - log_ratio;
      sums.clipped += std::abs(ratio - 1) > clip ? 1 : 0;
    }
    now.differentiate(learner_, rows_, by_log_prob_, -static_cast<float>(options_.entropy_weight) * share);

    optimizer().zero_grad();
    learner_.backward();
    sums.grad_norm += optimizer().update(step) * static_cast<double>(rows_.size());
    sums.rows += static_cast<double>(rows_.size());
    ++updates_;
  }

  Metrics report(const TrainStep& step, const Rollout& rollout, const Sums& sums) const {
    const auto variance = [](const at::Tensor& values) { return values.var(/*unbiased=*/false).item<double>(); };
    const double to_explain = variance(rollout.target);
    Metrics metrics{{"policy_loss", sums.policy_loss / sums.rows},
                    {"value_loss", sums.value_loss / sums.rows},
                    {"entropy", sums.entropy / sums.rows},
                    {"approx_kl", sums.approx_kl / sums.rows},
                    {"clip_fraction", sums.clipped / sums.rows},
                    {"grad_norm", sums.grad_norm / sums.rows},
                    {"explained_variance", to_explain > 0 ? 1 - variance(rollout.advantage) / to_explain : 0}};
    for (auto& [name, value] : metrics) {
      value = step.ranks().sum(at::scalar_tensor(value, at::kDouble)).item<double>() / step.ranks().size();
    }
    metrics["lr"] = optimizer().rate(step.index(), step.steps());
    return metrics;
  }

  rl::PpoOptions options_;
  int64_t length_;  // of a sequence
  int64_t batch_size_;
  Keys outputs_;  // the action's parameters, and then the value
  Network scorer_;
  Network learner_;
  // Of the present batch.
  std::vector<int64_t> rows_;
  std::vector<float> advantages_;
  std::vector<float> by_log_prob_;
};

}  // namespace
}  // namespace detail

std::shared_ptr<Algorithm> rl::make_ppo(ModulePtr model, const EnvironmentFactory& make_environment,
                                        const PpoOptions& options, const TrainOptions& train) {
  const detail::Ranges check{detail::kAlgorithmSection};
  check.count("epochs", options.epochs, 1);
  check.within("lambda", options.lambda, 0, 1);
  check.positive("clip", options.clip);
  check.positive("value_weight", options.value_weight);
  check.positive("entropy_weight", options.entropy_weight);
  check.count("sequence_length", options.sequence_length, 1);
  return std::make_shared<detail::Ppo>(std::move(model), make_environment, options, train);
}

}  // namespace tensordict
