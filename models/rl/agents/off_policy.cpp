#include <tensordict/models/rl/agents/off_policy.h>
#include <tensordict/models/rl/column.h>
#include <tensordict/models/train/seeding.h>

#include <ATen/record_function.h>

namespace tensordict::detail {
namespace {

/// Checks the sizes, and returns how many rounds a step has.
int64_t checked_rounds(const rl::OffPolicyOptions& options, const rl::Environment& environment, int64_t batch_size) {
  const int64_t instances = environment.count();
  constexpr int64_t kFrames = 250;  // enough that logging a step costs nothing beside it
  if (options.capacity < instances) {
    throw OptionError(kAlgorithmSection, "capacity",
                      c10::str("must be at least ", instances, ", which is env.count, got ", options.capacity));
  }
  check_frames_fit(kAlgorithmSection, "capacity", environment, static_cast<double>(options.capacity),
                   c10::str("a replay buffer of ", options.capacity, " rows"), /*in_replay=*/true);
  check_frames_fit("train", "batch_size", environment, static_cast<double>(batch_size),
                   c10::str("a batch of ", batch_size, " rows"));
  return options.rounds > 0 ? options.rounds : std::max<int64_t>(kFrames / instances / options.rollout, 1);
}

}  // namespace

OffPolicyAgent::OffPolicyAgent(ModulePtr model, const Environments& environments, bool samples,
                               const rl::OffPolicyOptions& options, const TrainOptions& train)
    : Agent(std::move(model), environments,
            {.rollout = options.rollout,
             .rollouts_per_step = checked_rounds(options, *environments.training, train.batch_size),
             .gamma = options.gamma,
             .normalize_reward = options.normalize_reward,
             .eval_episodes = options.eval_episodes,
             .samples = samples},
            train),
      options_(options),
      rounds_(checked_rounds(options, *environments.training, train.batch_size)),
      batch_size_(train.batch_size) {
  buffer_.emplace(rl::ReplayOptions{.capacity = options.capacity,
                                    .seed = seed_of(train.seed, -1, kDataStream),
                                    .alpha = options.priority_alpha,
                                    .beta = options.priority_beta,
                                    .gamma = options.gamma,
                                    .n_step = options.n_step});
}

Metrics OffPolicyAgent::learn(TrainStep& step) {
  take_means(step);
  const int64_t before = updates_;
  for (int64_t round = 0; round < rounds_; ++round) {
    const double steps_done =
        static_cast<double>(step.index()) + static_cast<double>(round) / static_cast<double>(rounds_);
    const double done = std::min(steps_done / static_cast<double>(step.steps()), 1.0);
    collector_.set_epsilon(collector_.frames() < options_.warmup ? 1 : epsilon(done));
    const TensorDict& steps = collect();
    if (!stored_) stored_ = steps.exclude(Keys{rl::internal::instance_key()[0]});
    buffer_->extend(*stored_);
    // New statistics cost as much as an update, so within a step they wait until they may have moved.
    if (unobserved_frames() * 8 >= collector_.frames()) observe();
    if (collector_.frames() <= options_.warmup) continue;

    RECORD_USER_SCOPE("updates");
    buffer_->set_beta(std::lerp(options_.priority_beta, 1.0, done));
    // Not earlier, since the weights may have been loaded since the targets were made.
    if (updates_ == 0) move_targets(1);
    for (int64_t i = 0; i < options_.updates; ++i) {
      const TensorDict outputs = update(step, replay());
      if (options_.priority_alpha > 0) buffer_->update_priorities(sample_->get("index"), outputs.get("priority"));
      if (++updates_ % options_.target_every == 0) move_targets(options_.tau);
    }
  }
  if (updates_ == before) return {};
  Metrics metrics = take_means(step);
  metrics["lr"] = optimizer().rate(step.index(), step.steps());
  return metrics;
}

const OffPolicyAgent::Replayed& OffPolicyAgent::replay() {
  if (sample_) {
    buffer_->sample_out(*sample_);
  } else {
    const TensorDict& rows = sample_.emplace(buffer_->sample(batch_size_));
    batch_ = {.now = policy_.inputs(rows).set("action", rows.get("action")),
              .next = policy_.next_inputs(rows)
                          .set("reward", rows.get({"next", "reward"}))
                          .set("discount", rows.get("discount"))};
    if (options_.priority_alpha > 0) batch_->now.set("weight", rows.get("weight"));
  }
  normalize(batch_->next.get("reward"));
  return *batch_;
}

Objective OffPolicyAgent::make_value_objective(ModuleList steps, const Key& estimates, const ModulePtr& loss,
                                               std::map<std::string, Key> logged) const {
  Objective::Options options{
      .minimized = loss->out_keys()[0], .logged = std::move(logged), .accelerated = accelerated_};
  Keys given = policy_.input_keys();
  given.insert(given.end(), {Key("action"), Key("q_target")});
  steps.push_back(loss);
  if (options_.priority_alpha > 0) {
    const Key key = options.minimized;
    steps.push_back(pure_step(
        "Priorities", {key, estimates, "q_target", "weight"}, Keys{key, Key("priority")}, [=](TensorDict& td) {
          const at::Tensor errors =
              td.get(estimates).detach().reshape({td.size(0), -1}) - td.get("q_target").unsqueeze(-1);
          td.set("priority", errors.abs().amax(-1)).set(key, td.get(key).reshape({td.size(0)}) * td.get("weight"));
        }));
    given.emplace_back("weight");
    options.outputs = {"priority"};
  }
  options.logged.emplace("value_loss", options.minimized);
  return {steps, *loss, given, options};
}

at::Tensor bootstrapped(const TensorDict& next, const at::Tensor& worth) {
  const at::Tensor discount = next.get("discount");
  return next.get("reward") + at::where(discount > 0, discount * worth, discount);
}

}  // namespace tensordict::detail
