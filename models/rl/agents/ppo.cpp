// Proximal policy optimisation, with the clipped objective and generalised advantage estimation.

#include <tensordict/core/index/row_kernel.h>
#include <tensordict/models/config/support/raw.h>
#include <tensordict/models/rl/agents/agent.h>
#include <tensordict/models/rl/agents/unrolled.h>
#include <tensordict/models/rl/gae.h>
#include <tensordict/nn/support/scopes.h>

#include <ATen/record_function.h>

#include <bit>
#include <cmath>
#include <numeric>
#include <ranges>

namespace tensordict {
namespace detail {
namespace {

/// Shifts and scales them to a mean of 0 and a spread of 1. One alone stays as it is.
void standardize_advantages(std::span<float> advantages) {
  if (advantages.size() < 2) return;
  const auto count = static_cast<double>(advantages.size());
  const double mean = std::reduce(advantages.begin(), advantages.end(), 0.0) / count;
  const double squares =
      std::transform_reduce(advantages.begin(), advantages.end(), 0.0, std::plus(),
                            [&](float advantage) { return (advantage - mean) * (advantage - mean); });
  const double factor = 1 / (std::sqrt(squares / (count - 1)) + 1e-8);
  for (float& advantage : advantages) advantage = static_cast<float>((advantage - mean) * factor);
}

/// Likewise, among those of a batch's rows that are `active`.
void standardize_active_advantages(const TensorDict& batch) {
  const std::span<float> all = floats_in(batch.get("advantage"));
  const auto* const active = batch.get("active").const_data_ptr<bool>();
  std::vector<float> counted;
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (active[i]) counted.push_back(all[i]);
  }
  standardize_advantages(counted);
  for (std::size_t i = 0, next = 0; i < all.size(); ++i) all[i] = active[i] ? counted[next++] : 0;
}

Keys sample_keys(const PolicyLayout& policy) {
  Keys keys;
  for (const PolicyPart& part : policy.parts()) keys.push_back(sample_key(part.leaf));
  return keys;
}

/// What `make_likelihood` reads of the model's outputs.
Keys distribution_keys(const PolicyLayout& policy) {
  Keys keys;
  for (const PolicyPart& part : policy.parts()) {
    keys.insert(keys.end(), part.parameters.begin(), part.parameters.end());
    std::ranges::copy_if(part.masks, std::back_inserter(keys),
                         [&](const Key& key) { return std::ranges::count(keys, key) == 0; });
  }
  return keys;
}

/// The log-probability of what was taken for that part, and the entropy.
///
/// A continuous action is the normal sample itself, from before any tanh. A ratio of two likelihoods is then exact, as
/// the tanh's slope would cancel. The entropy is that of the normal distribution too.
std::pair<at::Tensor, at::Tensor> likelihood_of(const PolicyPart& part, const TensorDict& td) {
  const at::Tensor first = masked(td.get(part.parameters[0]), td, part.masks);
  const at::Tensor taken = td.get(sample_key(part.leaf));
  const auto score = [&](const Distribution& choice) { return std::pair{choice.log_prob(taken), choice.entropy()}; };
  const rl::ActionSpace& space = part.leaf.space;
  if (space.choices > 0) return score(Categorical(first, {}, /*validate=*/false));
  if (space.is_discrete()) return score(MultiCategorical(first, space.several, {}, /*validate=*/false));
  const Normal normal(first, td.get(part.parameters[1]), /*validate=*/false);
  return {normal.log_prob(taken).sum(-1), normal.entropy().sum(-1)};
}

/// Writes their sums over the parts, as `log_prob` and `entropy`.
ModulePtr make_likelihood(const PolicyLayout& policy) {
  Keys read = distribution_keys(policy);
  std::ranges::move(sample_keys(policy), std::back_inserter(read));
  const auto score = [parts = policy.parts()](TensorDict& td) {
    auto [log_prob, entropy] = likelihood_of(parts[0], td);
    for (std::size_t k = 1; k < parts.size(); ++k) {
      const auto more = likelihood_of(parts[k], td);
      log_prob = log_prob + more.first;
      entropy = entropy + more.second;
    }
    td.set("log_prob", log_prob).set("entropy", entropy);
  };
  return pure_step("Likelihood", read, Keys{Key("log_prob"), Key("entropy")}, score);
}

ModulePtr default_ppo_loss(const rl::PpoOptions& options) {
  const rl::PpoLossOptions own{options.clip, options.value_weight, options.entropy_weight};
  if (options.loss != nullptr && own != rl::PpoLossOptions()) {
    throw OptionError(kAlgorithmSection, "loss",
                      "it replaces the one that clip, value_weight and entropy_weight are for; give them to it");
  }
  return std::make_shared<rl::PpoLoss>(own);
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
        length_(policy_.state().empty() ? 1 : std::min(options.sequence_length, options.rollout)),
        batch_size_(train.batch_size),
        critic_(make_critic(), accelerated_),
        scorer_(chained({along_sequences(scored_keys()), make_likelihood(policy_)}, {Key("log_prob"), Key("value")}),
                accelerated_),
        objective_(make_objective(adopt_loss("loss", options.loss, default_ppo_loss(options)))) {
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
  struct Source {
    std::vector<rl::internal::Column> columns;
    std::map<int64_t, TensorDict> batches;  // by their sizes
  };

  /// What a batch has besides the model's inputs.
  Keys recorded_keys() const {
    Keys keys = sample_keys(policy_);
    keys.insert(keys.end(), {"old_log_prob", "old_value", "advantage", "return"});
    return keys;
  }

  Keys scored_keys() const {
    Keys keys = distribution_keys(policy_);
    keys.emplace_back("value");
    return keys;
  }

  /// The part of the model that writes what it can of `wanted`, for the rows that `place` lists.
  ModulePtr along_sequences(Keys wanted) const {
    std::erase_if(wanted, [&](const Key& key) { return !writes(*model(), key); });
    return part_for(policy_.state().empty() ? model() : make_unrolled(model(), wanted, policy_.state(), length_),
                    wanted, recorded_keys());
  }

  /// Lists the rows of those sequences, which are one step long unless the policy is recurrent.
  void place(const auto& sequences) {
    places_.clear();
    for (int64_t time = 0; time < length_; ++time) {
      for (const int64_t sequence : sequences) places_.push_back(sequence * length_ + time);
    }
  }

  ModulePtr make_critic() const {
    check_writes("for PPO, the model", model(), "value", 1, policy_.example());
    return chained({part_for(model(), {"value"}, {})}, {"value"});
  }

  Objective make_objective(const ModulePtr& loss) const {
    Keys given = recorded_keys();
    Keys provided = given;
    provided.insert(provided.end(), {Key("log_prob"), Key("entropy")});
    Objective::Options options{
        .minimized = loss->out_keys()[0], .logged = {{"entropy", "entropy"}}, .accelerated = accelerated_};
    if (is_team_) options.mask = "active";
    if (options_.loss != nullptr) options.logged.emplace("loss", options.minimized);
    const ModuleList steps{along_sequences(with_keys_of(*loss, provided, scored_keys())), make_likelihood(policy_),
                           loss};
    std::ranges::move(policy_.input_keys(), std::back_inserter(given));
    return {steps, *loss, given, options};
  }

  /// The steps of all instances, one after another. They share the collected steps, which are the same tensors each
  /// time.
  void lay_out(const TensorDict& steps) {
    const TensorDict flat = steps.flatten();
    rows_ = policy_.inputs(flat);
    const Keys samples = sample_keys(policy_);
    for (const Key& key : recorded_keys()) {
      rows_.set(key, std::ranges::count(samples, key) > 0 ? flat.get(key) : at::zeros(flat.batch_size(), at::kFloat));
    }
    now_.columns = rl::internal::columns_of(rows_);
    next_.columns = rl::internal::columns_of(policy_.next_inputs(flat));
  }

  /// The rows that `places_` lists, in tensors that the next call for as many overwrites.
  TensorDict pick(Source& from) const {
    const auto count = std::ssize(places_);
    if (!from.batches.contains(count)) from.batches.emplace(count, zeros_like_columns(from.columns, count));
    const TensorDict& batch = from.batches.at(count);
    for (const rl::internal::Column& column : from.columns) {
      gather_rows(column.target_in("PPO", batch), column.data, column.width, {places_.data(), count});
    }
    return batch.copy();
  }

  Metrics learn(TrainStep& step) override {
    const TensorDict& steps = collect();
    RECORD_USER_SCOPE("updates");
    // The statistics stay as they were while acting until the updates are done, unless there were none.
    if (!is_fitted()) observe();
    if (rows_.is_empty()) lay_out(steps);
    assess(steps);
    // The loss is a mean over the rows that count, of all ranks.
    const double counted = is_team_ ? step.ranks().sum(steps.get("active").sum(at::kDouble)).item<double>() : 0;
    const double weight = is_team_ ? static_cast<double>(steps.numel()) / counted : 1.0 / step.ranks().size();

    // A ratio must measure the change of the weights alone, and not that of a mode.
    const Evaluating as_when_acting(*model());
    objective_.take_means();
    double norms = 0;
    for (int64_t epoch = 0; epoch < options_.epochs; ++epoch) {
      const at::Tensor order = at::randperm(steps.numel() / length_, at::kLong);
      for (std::span left(order.const_data_ptr<int64_t>(), order.numel()); !left.empty();) {
        const auto batch = left.first(std::clamp<int64_t>(batch_size_ / length_, 1, std::ssize(left)));
        norms += update(step, batch, weight) * static_cast<double>(batch.size()) / static_cast<double>(order.numel());
        left = left.subspan(batch.size());
      }
    }
    return report(step, norms / static_cast<double>(options_.epochs));
  }

  /// Finds what the policy made of each step before learning from it, and how much better that step turned out.
  void assess(const TensorDict& steps) {
    constexpr int64_t kChunk = 256;  // whose activations stay in the cache
    const at::Tensor value = rows_.get("old_value");
    const auto put = [&](const TensorDict& outputs, const Key& key, const at::Tensor& all) {
      const at::Tensor found = readable(outputs.get(key), at::kFloat);
      const std::span<float> to = floats_in(all);
      const auto* from = found.const_data_ptr<float>();
      for (const int64_t place : places_) to[place] = *from++;
    };
    constexpr int64_t kLeastSequences = 64;
    const int64_t chunk = std::max(kChunk / length_, kLeastSequences);
    for (int64_t first = 0, end = steps.numel() / length_; first < end; first += chunk) {
      place(std::views::iota(first, std::min(first + chunk, end)));
      const TensorDict outputs = scorer_.predict(pick(now_));
      put(outputs, "log_prob", rows_.get("old_log_prob"));
      put(outputs, "value", value);
    }

    // The next value is that of the next step, except where an episode or the rollout is cut short.
    const at::Tensor next_value = value.roll(-1);
    const auto* const done = steps.get({"next", "done"}).const_data_ptr<bool>();
    const auto* const terminated = steps.get({"next", "terminated"}).const_data_ptr<bool>();
    for (int64_t row = 0, rows = steps.numel(); row < rows;) {
      for (places_.clear(); row < rows && std::ssize(places_) < kChunk; ++row) {
        if (!terminated[row] && (done[row] || (row + 1) % options_.rollout == 0)) places_.push_back(row);
      }
      if (places_.empty()) break;
      // Each size is planned anew, so there are few.
      places_.resize(std::bit_ceil(places_.size()), places_.front());
      put(critic_.predict(pick(next_)), "value", next_value);
    }

    TensorDict scored = steps.copy();
    normalize(scored.get({"next", "reward"}));
    scored.set("value", value.view(steps.batch_size())).set({"next", "value"}, next_value.view(steps.batch_size()));
    rl::gae(scored, {options_.gamma, options_.lambda});
    for (const char* key : {"advantage", "return"}) rows_.get(key).copy_(scored.get(key).flatten());
  }

  /// One step of the optimizer on those sequences. Returns the gradients' norm.
  double update(const TrainStep& step, std::span<const int64_t> sequences, double weight) {
    place(sequences);
    const TensorDict batch = pick(now_);
    if (options_.normalize_advantage) {
      is_team_ ? standardize_active_advantages(batch) : standardize_advantages(floats_in(batch.get("advantage")));
    }
    optimizer().zero_grad();
    objective_.backward(batch, weight);
    ++updates_;
    return optimizer().update(step);
  }

  Metrics report(const TrainStep& step, double grad_norm) {
    const auto variance = [&](const Key& key) {
      const at::Tensor all = rows_.get(key);
      return (is_team_ ? all.masked_select(rows_.get("active")) : all).var(/*unbiased=*/false).item<double>();
    };
    const double to_explain = variance("return");
    Metrics metrics = objective_.take_means();
    metrics["grad_norm"] = grad_norm;
    metrics["explained_variance"] = to_explain > 0 ? 1 - variance("advantage") / to_explain : 0;
    for (auto& [name, value] : metrics) {
      value = step.ranks().sum(at::scalar_tensor(value, at::kDouble)).item<double>() / step.ranks().size();
    }
    metrics["lr"] = optimizer().rate(step.index(), step.steps());
    return metrics;
  }

  std::vector<std::vector<std::string>> fallbacks() const override {
    return {critic_.fallbacks(), scorer_.fallbacks(), objective_.fallbacks()};
  }

  rl::PpoOptions options_;
  int64_t length_;  // of a sequence
  int64_t batch_size_;
  AgentPass critic_;
  AgentPass scorer_;
  Objective objective_;
  TensorDict rows_{{}, {}};
  Source now_;
  Source next_;                  // the inputs after each step
  std::vector<int64_t> places_;  // of the present batch's rows
};

}  // namespace
}  // namespace detail

std::shared_ptr<Algorithm> rl::make_ppo(ModulePtr model, const EnvironmentFactory& make_environment,
                                        const PpoOptions& options, const TrainOptions& train) {
  check_fields(detail::kAlgorithmSection, detail::ppo_fields, options);
  return std::make_shared<detail::Ppo>(std::move(model), make_environment, options, train);
}

}  // namespace tensordict
