#include <tensordict/core/io/pages.h>
#include <tensordict/core/ops.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/config/support/memory_guard.h>
#include <tensordict/models/config/support/raw.h>
#include <tensordict/models/modules/batch_statistics.h>
#include <tensordict/models/rl/agents/agent.h>
#include <tensordict/models/rl/column.h>
#include <tensordict/models/rl/frame_pool.h>
#include <tensordict/models/rl/team.h>
#include <tensordict/models/train/options.h>
#include <tensordict/models/train/seeding.h>
#include <tensordict/models/train/wiring.h>
#include <tensordict/nn/state.h>
#include <tensordict/nn/support/scopes.h>

#include <c10/util/accumulate.h>

#include <cmath>

namespace tensordict::detail {
namespace {

/// The rows of every rank, in their order.
TensorDict rows_of_all(const TensorDict& own, const Ranks& ranks) {
  if (ranks.size() == 1) return own;
  std::vector<TensorDict> parts;
  parts.reserve(ranks.size());
  for (int rank = 0; rank < ranks.size(); ++rank) parts.push_back(ranks.broadcast(own, rank));
  return cat(parts);
}

void check_fits(const char* section, const char* field, double bytes, const std::string& subject) {
  try {
    rl::internal::check_room(bytes, subject);
  } catch (const ConfigError& error) {
    throw OptionError(section, field, error.what());
  }
}

/// Checks the options that every agent has, and moves the model to its device.
ModulePtr ready_to_act(ModulePtr model, const AgentSetup& setup, const rl::Environment& environment,
                       const TrainOptions& train) {
  constexpr int64_t kMostFrames = 1 << 30;
  const int64_t instances = rl::internal::rows_of(environment);
  check_options(train);
  if (environment.agents() > 0 && !setup.on_policy) {
    throw OptionError(kAlgorithmSection, "type", "the environment has several agents, which only ppo trains");
  }
  if (train.accumulate != 1) throw OptionError("train", "accumulate", "agents do not use it; raise batch_size");
  if (train.bfloat16) throw OptionError("train", "precision", "agents learn in float32");
  if (!train.metrics.empty()) throw OptionError("train", "metrics", "agents do not use them");
  check_fits(kAlgorithmSection, "eval_episodes", static_cast<double>(setup.eval_episodes) * sizeof(rl::Episode),
             "an evaluation of so many episodes");
  const std::string rollout = c10::str("a rollout of ", setup.rollout, " for an env.count of ", environment.count());
  if (setup.rollout > kMostFrames / instances / setup.rollouts_per_step) {
    throw OptionError(kAlgorithmSection, setup.rollout > kMostFrames / instances ? "rollout" : "rounds",
                      c10::str("a step has at most ", kMostFrames, " frames, and each of its rounds is ", rollout));
  }
  // Learning from a rollout takes about as much again.
  check_frames_fit(kAlgorithmSection, "rollout", environment, 2 * static_cast<double>(instances * setup.rollout),
                   rollout);
  if (model != nullptr && train.device) model->to(device_for(train));
  return model;
}

rl::Collector make_collector(const std::shared_ptr<rl::Environment>& environment, const ModulePtr& model,
                             const AgentSetup& setup, const TrainOptions& train) {
  const MemoryGuard guard(c10::str("acting for an env.count of ", environment->count()));
  return {environment,
          model,
          {.seed = seed_of(train.seed, -1, kFirstRankStream + static_cast<std::uint64_t>(train.ranks.rank())),
           .explore = setup.samples,
           .keys = setup.on_policy && !environment->actions().is_discrete() ? Keys{"raw_action"} : Keys{},
           .accelerate = train.accelerate}};
}

}  // namespace

void check_frames_fit(const char* section, const char* field, const rl::Environment& environment, double frames,
                      const std::string& subject, bool in_replay) {
  const auto bytes_of = [](const Spec& spec) {
    return static_cast<double>(c10::multiply_integers(spec.shape)) * static_cast<double>(at::elementSize(spec.dtype));
  };
  double bytes = 8;  // the reward and the flags
  for (const auto& entry : environment.actions().specs()) bytes += bytes_of(entry.second);
  for (const auto& [key, spec] : environment.specs()) {
    // A step adds one frame to a pool, and the numbers of those before and after it to its row.
    const auto pooled = static_cast<double>(in_replay ? rl::internal::count_frames(spec) : 0);
    bytes += pooled > 0 ? bytes_of(spec) / pooled + 2 * pooled * sizeof(int64_t) : 2 * bytes_of(spec);
  }
  check_fits(section, field, bytes * frames, subject);
}

RewardScale::RewardScale(int64_t instances, double gamma) : gamma_(gamma), sums_(at::zeros({instances}, at::kDouble)) {}

void RewardScale::observe(const TensorDict& steps, const Ranks& ranks) {
  const at::Tensor done = readable(steps.get({"next", "done"}), at::kBool);
  const at::Tensor seen = steps.get({"next", "reward"}).flatten().to(at::kDouble);
  auto* const each = seen.data_ptr<double>();
  const int64_t length = steps.size(-1);
  for (int64_t i = 0; i < seen.numel(); ++i) {
    double& sum = sums_.data_ptr<double>()[i / length];
    each[i] += gamma_ * sum;
    sum = done.const_data_ptr<bool>()[i] ? 0 : each[i];
  }
  // The moments leave out NaN.
  if (steps.dim() > 2) seen.masked_fill_(~steps.get("active").flatten(), NAN);
  moments_.observe(rows_of_all(TensorDict({{"sum", seen}}, seen.sizes()), ranks));
  refresh();
}

void RewardScale::refresh() { factor_ = 1 / moments_.mean_and_scale().second.item<float>(); }

void RewardScale::apply(const at::Tensor& rewards) const {
  constexpr float kLimit = 10;
  for (float& reward : floats_in(rewards)) reward = std::clamp(reward * factor_, -kLimit, kLimit);
}

TensorDict RewardScale::state() const { return TensorDict({{"sums", sums_}, {"moments", state_dict(moments_)}}, {}); }

void RewardScale::load_state(const TensorDict& state) {
  this->state().update_(state);
  refresh();
}

Agent::Environments::Environments(const rl::EnvironmentFactory& make) : training(make()), evaluation(make()) {
  if (!training || !evaluation || training == evaluation) {
    fail<ConfigError>("the environment's factory must return a new one at each call");
  }
}

Agent::Agent(ModulePtr model, const Environments& environments, const AgentSetup& setup, const TrainOptions& train)
    : Algorithm(ready_to_act(std::move(model), setup, *environments.training, train)),
      policy_(this->model(), *environments.training),
      collector_(make_collector(environments.training, this->model(), setup, train)),
      device_(device_for(train, this->model().get())),
      accelerated_(train.accelerate),
      is_team_(environments.training->agents() > 0),
      evaluation_(environments.evaluation),
      setup_(setup),
      instances_(rl::internal::rows_of(*environments.training)),
      ranks_(train.ranks),
      optimizer_options_(train.optimizer),
      warn_(ranks_.is_leader() ? train.warn : Warn()) {
  for (const auto& part : this->model()->modules()) {
    if (auto fitted = std::dynamic_pointer_cast<FittedModule>(part)) fitted_.push_back(std::move(fitted));
    if (setup.on_policy && is_batch_norm(*part)) batch_norms_.push_back(part);
  }
  for (const PolicyPart& part : policy_.parts()) {
    if (!setup.samples || part.sampler == nullptr || part.sampler->options().interaction != Interaction::Mode) continue;
    refusal_ = "this algorithm learns from samples, and the model's interaction is mode; leave that out";
  }
  if (setup.normalize_reward) reward_scale_.emplace(instances_, setup.gamma);
  for (const Key& key : this->model()->optional_keys()) {
    if (!train.warn || !ranks_.is_leader() || policy_.state().contains(key) || policy_.example().contains(key))
      continue;
    train.warn(c10::str("The model's optional input ", quote_key(key), " is never given. If it is a recurrent state, ",
                        "write the new one to ", quote_key(Key("next") / key), "."));
  }
}

ModulePtr Agent::adopt_loss(const std::string& name, const ModulePtr& given, ModulePtr fallback) {
  if (given == nullptr) return fallback;
  if (given->out_keys().empty())
    throw OptionError(kAlgorithmSection, name, "a loss must write one number for each row");
  given->to(device_);
  return losses_[name] = given;
}

void Agent::optimize(const Optimizer::Weights& weights) {
  weights_ = weights;
  for (const auto& [name, loss] : losses_) {
    for (const auto& item : loss->named_parameters()) weights_.insert(name + "." + item.key(), *item);
  }
  make_optimizer();
  examine(*model(), policy_.example());
}

void Agent::examine(TensorDictModule& module, const TensorDict& example) {
  if (refusal_.empty()) refusal_ = find_stray_weight(module, example.to(device_), weights_);
}

void Agent::make_optimizer() {
  OptimizerOptions options = optimizer_options_;
  if (!options.weight_decay && !has_first_format_) options.weight_decay = 0;
  optimizer_ = std::make_unique<Optimizer>(weights_, options);
}

TensorDict Agent::shared_state() const {
  TensorDict state = learnt().set("optimizer", optimizer_->state());
  for (const auto& [name, loss] : losses_) {
    if (const TensorDict weights = state_dict(*loss); !weights.is_empty()) state.set(name, weights);
  }
  return state;
}

Metrics Agent::step(TrainStep& step) {
  if (step.ranks().size() != ranks_.size())
    fail<ConfigError>("the algorithm and its Trainer were given different ranks");
  if (waiting_) take_up_experience();
  const TensorDict acting = acting_state();
  const int64_t updates = updates_;
  std::vector<at::Tensor> changing;
  const TensorDict state = shared_state().set("model", state_dict(*model()));
  for (const Value& leaf : state.values(Scope::Tensors)) changing.push_back(leaf.tensor());
  before_step_.take(changing);
  if (buffer_) buffer_->mark();
  try {
    return take_step(step);
  } catch (...) {
    before_step_.restore();
    if (buffer_) buffer_->rewind();
    unobserved_.clear();
    updates_ = updates;
    waiting_ = experience(acting);
    throw;
  }
}

Metrics Agent::take_step(TrainStep& step) {
  episodes_.clear();
  Metrics metrics = learn(step);
  observe();
  log_episodes(metrics);
  metrics["frames"] = static_cast<double>(collector_.frames() * ranks_.size());
  for (int rank = 1; rank < ranks_.size(); ++rank) {
    others_.set(std::to_string(rank), ranks_.broadcast(acting_state().set("memory", memory()), rank));
  }
  news_.tell(warn_, [&] {
    std::vector<std::string> all = collector_.fallbacks();
    for (const std::vector<std::string>& some : fallbacks()) all.insert(all.end(), some.begin(), some.end());
    return all;
  });
  return metrics;
}

const TensorDict& Agent::collect() {
  if (steps_) {
    if (!unobserved_.empty()) unobserved_.back() = unobserved_.back().clone();  // It shares the steps.
    collector_.collect_out(*steps_);
  } else {
    steps_ = collector_.collect(setup_.rollout);
  }
  episodes_.insert(episodes_.end(), collector_.episodes().begin(), collector_.episodes().end());
  if (reward_scale_) reward_scale_->observe(*steps_, ranks_);
  if (!fitted_.empty() || !batch_norms_.empty()) unobserved_.push_back(policy_.inputs(*steps_));
  return *steps_;
}

bool Agent::is_fitted() const { return std::ranges::all_of(fitted_, &FittedModule::is_fitted); }

void Agent::observe() {
  if (unobserved_.empty()) return;
  const TensorDict all = rows_of_all(cat(std::exchange(unobserved_, {})).flatten(), ranks_);
  const TensorDict rows = (is_team_ ? all.index({all.get("active")}) : all).to(device_);
  tensordict::observe(model(), rows);
  if (!batch_norms_.empty() && rows.size(0) > 1) track_batch_statistics(rows);
}

void Agent::track_batch_statistics(const TensorDict& rows) {
  constexpr int64_t kMostRows = 1024;
  const Evaluating evaluating(*model());
  for (const auto& part : batch_norms_) part->train();
  model()->forward(rows.index({at::indexing::Slice(0, rows.size(0), (rows.size(0) - 1) / kMostRows + 1)}).copy());
}

void Agent::normalize(const at::Tensor& rewards) const {
  if (reward_scale_) reward_scale_->apply(rewards);
}

void Agent::log_episodes(Metrics& metrics) {
  std::vector<double> sums{static_cast<double>(episodes_.size()), 0, 0};
  for (const rl::Episode& episode : episodes_) {
    sums[1] += episode.total_reward;
    sums[2] += static_cast<double>(episode.length);
  }
  const at::Tensor all = ranks_.sum(at::tensor(sums, at::kDouble));
  const auto* const total = all.const_data_ptr<double>();
  if (total[0] == 0) return;
  metrics["train_return"] = total[1] / total[0];
  metrics["train_episode_length"] = total[2] / total[0];
}

Metrics Agent::evaluate() { return rl::mean_results(rl::evaluate(*evaluation_, model(), evaluation_options())); }

TensorDict Agent::acting_state() const {
  TensorDict own({{"collector", collector_.state()}}, {});
  if (reward_scale_) own.set("reward_scale", reward_scale_->state().clone());
  return own;
}

TensorDict Agent::experience(TensorDict own) const {
  TensorDict all = others_.copy().set("ranks", at::scalar_tensor(ranks_.size(), at::kLong));
  return all.set(std::to_string(ranks_.rank()), own.set("memory", memory()));
}

TensorDict Agent::state() const {
  TensorDict state = shared_state();
  if (!has_first_format_) state.set("format", at::scalar_tensor(2, at::kLong));
  state.set("updates", at::scalar_tensor(updates_, at::kLong));
  return state.set("experience", waiting_ ? *waiting_ : experience(acting_state()));
}

void Agent::load_state(const TensorDict& state) {
  has_first_format_ = !state.contains("format");
  make_optimizer();
  optimizer_->load_state(state.get_tensordict("optimizer"));
  for (const auto& [name, loss] : losses_) {
    load_state_dict(*loss, state.contains(name) ? state.get_tensordict(name) : TensorDict({}, {}));
  }
  load_learnt(state);
  unobserved_.clear();
  updates_ = state.get("updates").item<int64_t>();
  // What lies in a file stays as it is, and may be most of the memory.
  waiting_ = state.get_tensordict("experience").apply([](const at::Tensor& leaf) {
    return is_private_mapping(leaf) ? leaf : leaf.clone();
  });
}

void Agent::take_up_experience() {
  if (const auto then = waiting_->get("ranks").item<int64_t>(); then != ranks_.size()) {
    fail<ConfigError>("the run acted on ", then, then == 1 ? " rank" : " ranks", ", so it cannot go on with ",
                      ranks_.size(), "; to start from its weights, use train.init");
  }
  // Before the first step, the leader knows only its own.
  if (const Key rank = std::to_string(ranks_.rank()); waiting_->contains(rank)) {
    const TensorDict own = waiting_->get_tensordict(rank);
    collector_.load_state(own.get_tensordict("collector"));
    if (buffer_) buffer_->load_state(own.get_tensordict("memory"));
    if (reward_scale_) reward_scale_->load_state(own.get_tensordict("reward_scale"));
  }
  others_ = waiting_->exclude({"0", "ranks"});
  waiting_.reset();
}

AlgorithmTraits Agent::traits() const {
  return {.saves_after_failed_step = true,
          .summary = {{"updates", static_cast<double>(updates_)}},
          .frames_per_step = instances_ * setup_.rollout * setup_.rollouts_per_step * ranks_.size(),
          .refusal = refusal_};
}

}  // namespace tensordict::detail
