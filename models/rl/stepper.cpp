#include <tensordict/core/index/row_kernel.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/rl/stepper.h>

#include <cmath>

namespace tensordict::rl::internal {
namespace {

template <class T>
void check_finite_as(const Column& column, int64_t instance, const Key& name) {
  for (const T value : column.row<T>(instance)) {
    if (std::isfinite(value)) continue;
    detail::fail<Error>("instance ", instance, ": the environment gave ", value, " in ", detail::quote_key(name));
  }
}

void check_finite(const Column& column, int64_t instance, const Key& name) {
  if (column.tensor.scalar_type() == at::kFloat) check_finite_as<float>(column, instance, name);
  if (column.tensor.scalar_type() == at::kDouble) check_finite_as<double>(column, instance, name);
}

}  // namespace

Stepper::Stepper(Environment& environment, const ModulePtr& policy, const CollectorOptions& options,
                 std::span<const Start> starts)
    : environment_(&environment),
      is_init_("is_init", environment.count(), {.dtype = at::kBool}),
      reward_({"next", "reward"}, environment.count(), {}),
      terminated_({"next", "terminated"}, environment.count(), is_init_.spec()),
      truncated_({"next", "truncated"}, environment.count(), is_init_.spec()),
      done_({"next", "done"}, environment.count(), is_init_.spec()),
      running_(environment.count()),
      actor_(first_actor(policy, options, starts)),
      acted_({}, {}) {
  state_ = actor_.carried();
  for (const Actor::Carried& part : state_) inputs_.push_back(part.before);
  std::vector<Column> next;
  next.reserve(observations_.size() + state_.size());
  for (const Actor::Carried& part : observations_) next.push_back(part.after);
  for (const Actor::Carried& part : state_) next.push_back(part.after);
  next.insert(next.end(), {reward_, terminated_, truncated_, done_});

  columns_ = inputs_;
  for (const Column& output : actor_.outputs()) {
    // What happened has precedence over a policy's prediction of it.
    if (find_column(next, output.key) == nullptr) columns_.push_back(output);
  }
  acted_ = share_columns(columns_, environment.count());
  acted_.lock_();
  columns_.insert(columns_.end(), next.begin(), next.end());
  columns_.emplace_back(instance_key(), at::arange(environment.count(), at::kInt));
}

Actor Stepper::first_actor(const ModulePtr& policy, const CollectorOptions& options, std::span<const Start> starts) {
  const int64_t count = environment_->count();
  for (const auto& [key, spec] : environment_->specs()) {
    observations_.push_back({Column(key, count, spec), Column(Key("next") / key, count, spec)});
    inputs_.push_back(observations_.back().before);
  }
  inputs_.push_back(is_init_);
  begin(starts);
  return {policy, inputs_, environment_->actions(), options};
}

void Stepper::begin(std::span<const Start> starts) {
  const TensorDict shown = environment_->reset(starts);
  for (const auto& [now, next] : observations_) {
    const at::Tensor first =
        detail::as_raw(now.entry_of("the environment's reset", shown, now.key, environment_->count()));
    for (const Start& start : starts) {
      std::copy_n(detail::bytes_of(first) + start.instance * now.width, now.width,
                  now.row<std::byte>(start.instance).begin());
      check_finite(now, start.instance, now.key);
    }
  }
  for (const Start& start : starts) {
    is_init_.all<bool>()[start.instance] = true;
    running_[start.instance] = {};
    for (const Actor::Carried& part : state_) {
      std::ranges::fill(part.before.row<std::byte>(start.instance), std::byte{});
    }
  }
}

void Stepper::step(Random& random, double epsilon) {
  static const Key kReward("reward");
  static const Key kTerminated("terminated");
  static const Key kTruncated("truncated");
  constexpr std::string_view kOp = "the environment's step";

  actor_.act(random, epsilon);
  const TensorDict shown = environment_->step(acted_);
  for (const auto& [now, next] : observations_) next.read(kOp, shown, now.key);
  reward_.read(kOp, shown, kReward);
  terminated_.read(kOp, shown, kTerminated);
  truncated_.read(kOp, shown, kTruncated);
  for (int64_t i = 0; i < environment_->count(); ++i) {
    for (const auto& [now, next] : observations_) check_finite(next, i, now.key);
    check_finite(reward_, i, kReward);
    done_.all<bool>()[i] = terminated_.all<bool>()[i] || truncated_.all<bool>()[i];
    running_[i].total_reward += reward_.all<float>()[i];
    ++running_[i].length;
  }
}

void Stepper::advance(std::span<const Start> starts) {
  for (const auto* parts : {&observations_, &state_}) {
    for (const auto& [now, next] : *parts) std::copy_n(next.data, now.width * environment_->count(), now.data);
  }
  std::ranges::fill(is_init_.all<bool>(), false);
  if (!starts.empty()) begin(starts);
}

}  // namespace tensordict::rl::internal
