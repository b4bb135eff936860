#include <tensordict/models/train/groups.h>
#include <tensordict/models/train/options.h>
#include <tensordict/nn/adamw.h>
#include <tensordict/nn/optim/gradients.h>
#include <tensordict/nn/optim/muon.h>
#include <tensordict/nn/optim/quick.h>
#include <tensordict/nn/optim/state.h>

#include <ATen/record_function.h>

#include <cmath>
#include <map>
#include <numbers>

namespace tensordict {
namespace detail {

/// Weights that one rule updates at one rate.
struct Cohort {
  std::vector<at::Tensor> weights{};
  std::vector<std::size_t> positions{};  // among all weights
  std::optional<double> peak{};          // in place of the options' lr
  /// The gradients are to be divided by `divisor` if that is above 1.
  std::function<void(double lr, double divisor)> update{};
};

}  // namespace detail

namespace {

using detail::Cohort;

/// The rate at step `index` of `steps`, for a schedule from `peak` to `last`.
double scheduled_rate(const OptimizerOptions& options, double peak, double last, int64_t index, int64_t steps) {
  if (index >= steps) {
    const double ended = scheduled_rate(options, peak, last, steps - 1, steps);
    return ended > 0 ? ended : peak / 100;
  }
  const int64_t warmup = options.warmup_steps;
  if (index < warmup) return peak * static_cast<double>(index + 1) / static_cast<double>(warmup);
  const double done =
      static_cast<double>(index - warmup) / static_cast<double>(std::max<int64_t>(steps - 1 - warmup, 1));
  if (options.schedule == OptimizerOptions::Schedule::Constant) return peak;
  if (options.schedule == OptimizerOptions::Schedule::Linear) return last + (peak - last) * (1 - done);
  return last + (peak - last) * (1 + std::cos(std::numbers::pi * done)) / 2;
}

/// `peak`, if given, stands in for the options' own.
double rate_of(const OptimizerOptions& options, std::optional<double> peak, int64_t index, int64_t steps) {
  const double last = options.final_lr.value_or(options.lr / 10);
  if (!peak) return scheduled_rate(options, options.lr, last, index, steps);
  return scheduled_rate(options, *peak, *peak * (options.lr > 0 ? last / options.lr : 0.1), index, steps);
}

/// Each rule sets the cohort's `update`, and returns its state, which is keyed by a weight's place in the cohort.
TensorDict use_adamw(Cohort& cohort, const OptimizerOptions& options, const ParameterGroup& group) {
  const double decay = group.weight_decay.value_or(options.weight_decay.value_or(AdamWOptions().weight_decay));
  AdamW adamw(cohort.weights,
              {.beta1 = options.beta1, .beta2 = options.beta2, .eps = options.eps, .weight_decay = decay});
  // A group's own decay applies to its vectors too, which AdamW passes over.
  std::vector<at::Tensor> vectors = cohort.weights;
  std::erase_if(vectors,
                [&](const at::Tensor& weight) { return weight.dim() >= 2 || group.weight_decay.value_or(0) == 0; });
  cohort.update = [adamw, vectors, decay](double lr, double divisor) mutable {
    for (const at::Tensor& weight : vectors) {
      if (weight.grad().defined()) weight.mul_(1 - lr * decay);
    }
    adamw.set_lr(lr);
    adamw.update(divisor);
  };
  return adamw.state();
}

/// Fills `momenta` with zeros for each weight, and returns them as a state.
TensorDict start_momenta(const Cohort& cohort, std::vector<at::Tensor>& momenta) {
  TensorDict state({}, {});
  for (const at::Tensor& weight : cohort.weights) {
    const std::string place = std::to_string(momenta.size());
    state.set({place, "momentum_buffer"}, momenta.emplace_back(at::zeros_like(weight)));
  }
  return state;
}

TensorDict use_sgd(Cohort& cohort, const OptimizerOptions& options, const ParameterGroup& group) {
  const double momentum = detail::momentum_of(options);
  const bool nesterov = detail::is_nesterov(options);
  const double decay = group.weight_decay.value_or(options.weight_decay.value_or(0));
  std::vector<at::Tensor> velocities;
  TensorDict state = momentum > 0 ? start_momenta(cohort, velocities) : TensorDict({}, {});
  velocities.resize(cohort.weights.size());
  cohort.update = [=, weights = cohort.weights](double lr, double divisor) {
    const detail::SgdStep step{static_cast<float>(lr), static_cast<float>(1 / std::max(divisor, 1.0)),
                               static_cast<float>(decay), static_cast<float>(momentum), nesterov};
    for (std::size_t i = 0; i < weights.size(); ++i) {
      if (!weights[i].grad().defined() || detail::quick_sgd_update(weights[i], velocities[i], step)) continue;
      at::Tensor change = weights[i].grad();
      if (change.is_sparse()) change = change.to_dense();
      if (divisor > 1) change = change / divisor;
      if (decay > 0) change = change.add(weights[i], decay);
      if (momentum > 0) {
        velocities[i].mul_(momentum).add_(change);
        change = nesterov ? change.add(velocities[i], momentum) : velocities[i];
      }
      weights[i].add_(change, -lr);
    }
  };
  return state;
}

TensorDict use_muon(Cohort& cohort, const OptimizerOptions& options, const ParameterGroup& group) {
  detail::MuonOptions muon{.momentum = detail::momentum_of(options), .nesterov = detail::is_nesterov(options)};
  muon.weight_decay = group.weight_decay.value_or(options.weight_decay.value_or(muon.weight_decay));
  std::vector<at::Tensor> momenta;
  TensorDict state = start_momenta(cohort, momenta);
  cohort.update = [muon, momenta, weights = cohort.weights](double lr, double divisor) mutable {
    muon.lr = lr;
    detail::muon_update(weights, momenta, muon, divisor);
  };
  return state;
}

OptimizerType type_for(const OptimizerOptions& options, const detail::GroupedWeight& given) {
  if (options.type != OptimizerType::Muon) return options.type;
  if (given.weight.dim() < 2) return OptimizerType::AdamW;
  return options.groups[given.group].type.value_or(given.is_outer ? OptimizerType::AdamW : OptimizerType::Muon);
}

}  // namespace

struct Optimizer::Impl {
  OptimizerOptions options;  // its last group holds the weights that fit no other
  std::map<std::pair<std::size_t, OptimizerType>, Cohort> cohorts{};  // by group
  std::vector<at::Tensor> trained{};
  std::vector<at::Tensor> frozen{};
  TensorDict state{{}, {}};
  detail::KeptGradients gradients{};

  /// Returns the norm of the gradients.
  double update(int64_t index, int64_t steps, const Ranks& ranks) {
    RECORD_USER_SCOPE("optimizer");
    const at::NoGradGuard no_grad;
    gradients.drop_unwritten(trained);
    ranks.sum_gradients(trained);
    const double norm = detail::quick_gradient_norm(trained);
    detail::check_finite(norm, "the gradient of the loss", index + 1);
    for (const auto& [whose, cohort] : cohorts) {
      cohort.update(rate_of(options, cohort.peak, index, steps), detail::clip_divisor(norm, options.clip));
    }
    return norm;
  }
};

Optimizer::Optimizer(const Weights& weights, const OptimizerOptions& options)
    : impl_(std::make_unique<Impl>(Impl{options})) {
  detail::check_options(options);
  std::vector<ParameterGroup>& groups = impl_->options.groups;
  groups.emplace_back();
  const std::vector<detail::GroupedWeight> assigned = detail::assign_groups(weights, options.groups);
  for (std::size_t position = 0; position < assigned.size(); ++position) {
    const auto& [weight, group, is_outer] = assigned[position];
    (groups[group].frozen ? impl_->frozen : impl_->trained).push_back(weight);
    if (groups[group].frozen) continue;
    Cohort& cohort = impl_->cohorts[{group, type_for(impl_->options, assigned[position])}];
    cohort.weights.push_back(weight);
    cohort.positions.push_back(position);
  }
  for (auto& [whose, cohort] : impl_->cohorts) {
    const auto [group, type] = whose;
    cohort.peak = groups[group].lr || type != OptimizerType::AdamW ? groups[group].lr : options.adamw_lr;
    const auto use = type == OptimizerType::AdamW ? use_adamw : type == OptimizerType::Sgd ? use_sgd : use_muon;
    // State goes by a weight's position among all of them, so groups do not move it.
    for (const auto& [place, own] : use(cohort, options, groups[group]).items()) {
      impl_->state.set(std::to_string(cohort.positions[std::stoul(place.str())]), own);
    }
  }
  if (assigned.empty()) {
    throw ConfigError(
        "the model has no parameters to train. A layer that a lambda captures is not registered: give it to "
        "make_module(layer, in_keys, out_keys) itself, or call register_module in a subclass.");
  }
  if (impl_->trained.empty()) throw OptionError("optimizer", "groups", "every weight is frozen");
}

Optimizer::Optimizer(Optimizer&&) noexcept = default;
Optimizer& Optimizer::operator=(Optimizer&&) noexcept = default;
Optimizer::~Optimizer() = default;

const std::vector<at::Tensor>& Optimizer::parameters() const { return impl_->trained; }

const std::vector<at::Tensor>& Optimizer::frozen() const { return impl_->frozen; }

double Optimizer::rate(int64_t index, int64_t steps) const {
  if (index < 0 || steps < 1) detail::fail<ConfigError>("Optimizer: there is no step ", index, " of ", steps);
  return rate_of(impl_->options, std::nullopt, index, steps);
}

void Optimizer::zero_grad() {
  impl_->gradients.clear(impl_->trained);
  for (const at::Tensor& weight : impl_->frozen) weight.mutable_grad().reset();
}

Metrics Optimizer::step(int64_t index, int64_t steps) {
  const double lr = rate(index, steps);
  return {{"lr", lr}, {"grad_norm", impl_->update(index, steps, {})}};
}

Metrics Optimizer::step(const TrainStep& step) {
  const double lr = rate(step.index(), step.steps());
  return {{"lr", lr}, {"grad_norm", update(step)}};
}

double Optimizer::update(const TrainStep& step) { return impl_->update(step.index(), step.steps(), step.ranks()); }

TensorDict Optimizer::state() const { return impl_->state.copy(); }

void Optimizer::load_state(const TensorDict& state) { detail::load_optimizer_state("Optimizer", impl_->state, state); }

}  // namespace tensordict
