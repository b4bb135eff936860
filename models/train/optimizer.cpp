#include <tensordict/models/train/groups.h>
#include <tensordict/models/train/options.h>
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

/// The parameters of one group, and what an update rule remembers of them.
class UpdateRule {
 public:
  virtual ~UpdateRule() = default;
  /// Takes a parameter on, and returns the tensors of its state.
  virtual std::vector<Item> add(const at::Tensor& parameter) = 0;
  /// The gradients are to be divided by `divisor` if that is above 1.
  virtual void update(double lr, double divisor) = 0;
};

}  // namespace detail

namespace {

using detail::UpdateRule;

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

class AdamWRule final : public UpdateRule {
 public:
  AdamWRule(const OptimizerOptions& options, const ParameterGroup& group)
      : options_{.beta1 = options.beta1, .beta2 = options.beta2, .eps = options.eps},
        decays_vectors_(group.weight_decay.value_or(0) > 0) {
    options_.weight_decay = group.weight_decay.value_or(options.weight_decay.value_or(options_.weight_decay));
  }

  std::vector<Item> add(const at::Tensor& parameter) override {
    parameters_.push_back(parameter);
    const auto& [exp_avg, exp_avg_sq, count] = moments_.emplace_back(detail::zero_moments(parameter));
    return {{"exp_avg", exp_avg}, {"exp_avg_sq", exp_avg_sq}, {"step", count}};
  }

  void update(double lr, double divisor) override {
    options_.lr = lr;
    for (const at::Tensor& parameter : decays_vectors_ ? at::TensorList(parameters_) : at::TensorList()) {
      if (parameter.dim() < 2 && parameter.grad().defined()) parameter.mul_(1 - lr * options_.weight_decay);
    }
    detail::quick_adamw_update(parameters_, moments_, options_, divisor);
  }

 private:
  AdamWOptions options_;
  bool decays_vectors_;  // which the fused update passes over
  std::vector<at::Tensor> parameters_;
  std::vector<detail::Moments> moments_;
};

class SgdRule final : public UpdateRule {
 public:
  SgdRule(const OptimizerOptions& options, const ParameterGroup& group)
      : momentum_(detail::momentum_of(options)),
        nesterov_(detail::is_nesterov(options)),
        weight_decay_(group.weight_decay.value_or(options.weight_decay.value_or(0))) {}

  std::vector<Item> add(const at::Tensor& parameter) override {
    slots_.emplace_back(parameter, momentum_ > 0 ? at::zeros_like(parameter) : at::Tensor());
    if (momentum_ == 0) return {};
    return {{"momentum_buffer", slots_.back().second}};
  }

  void update(double lr, double divisor) override {
    const detail::SgdStep step{static_cast<float>(lr), static_cast<float>(1 / std::max(divisor, 1.0)),
                               static_cast<float>(weight_decay_), static_cast<float>(momentum_), nesterov_};
    for (const auto& [parameter, velocity] : slots_) {
      if (!parameter.grad().defined() || detail::quick_sgd_update(parameter, velocity, step)) continue;
      at::Tensor change = parameter.grad();
      if (change.is_sparse()) change = change.to_dense();
      if (divisor > 1) change = change / divisor;
      if (weight_decay_ > 0) change = change.add(parameter, weight_decay_);
      if (momentum_ > 0) {
        velocity.mul_(momentum_).add_(change);
        change = nesterov_ ? change.add(velocity, momentum_) : velocity;
      }
      parameter.add_(change, -lr);
    }
  }

 private:
  double momentum_;
  bool nesterov_;
  double weight_decay_;
  std::vector<std::pair<at::Tensor, at::Tensor>> slots_;
};

class MuonRule final : public UpdateRule {
 public:
  MuonRule(const OptimizerOptions& options, const ParameterGroup& group)
      : options_{.momentum = detail::momentum_of(options), .nesterov = detail::is_nesterov(options)} {
    options_.weight_decay = group.weight_decay.value_or(options.weight_decay.value_or(options_.weight_decay));
  }

  std::vector<Item> add(const at::Tensor& parameter) override {
    parameters_.push_back(parameter);
    return {{"momentum_buffer", momenta_.emplace_back(at::zeros_like(parameter))}};
  }

  void update(double lr, double divisor) override {
    options_.lr = lr;
    detail::muon_update(parameters_, momenta_, options_, divisor);
  }

 private:
  detail::MuonOptions options_;
  std::vector<at::Tensor> parameters_;
  std::vector<at::Tensor> momenta_;
};

OptimizerType type_for(const OptimizerOptions& options, const detail::GroupedWeight& given) {
  if (options.type != OptimizerType::Muon) return options.type;
  if (given.weight.dim() < 2) return OptimizerType::AdamW;
  return options.groups[given.group].type.value_or(given.is_outer ? OptimizerType::AdamW : OptimizerType::Muon);
}

std::unique_ptr<UpdateRule> make_rule(OptimizerType type, const OptimizerOptions& options,
                                      const ParameterGroup& group) {
  if (type == OptimizerType::Sgd) return std::make_unique<SgdRule>(options, group);
  if (type == OptimizerType::Muon) return std::make_unique<MuonRule>(options, group);
  return std::make_unique<AdamWRule>(options, group);
}

}  // namespace

struct Optimizer::Impl {
  OptimizerOptions options;  // its last group holds the weights that fit no other
  std::map<std::pair<std::size_t, OptimizerType>, std::unique_ptr<UpdateRule>> rules{};  // by group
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
    for (const auto& [whose, rule] : rules) {
      std::optional<double> peak = options.groups[whose.first].lr;
      if (!peak && whose.second == OptimizerType::AdamW) peak = options.adamw_lr;
      rule->update(rate_of(options, peak, index, steps), detail::clip_divisor(norm, options.clip));
    }
    return norm;
  }
};

Optimizer::Optimizer(const Weights& weights, const OptimizerOptions& options)
    : impl_(std::make_unique<Impl>(Impl{options})) {
  detail::check_options(options);
  std::vector<ParameterGroup>& groups = impl_->options.groups;
  groups.emplace_back();
  // State goes by a weight's position among all of them, so groups do not move it.
  const std::vector<detail::GroupedWeight> assigned = detail::assign_groups(weights, options.groups);
  for (std::size_t position = 0; position < assigned.size(); ++position) {
    const auto& [weight, group, is_outer] = assigned[position];
    (groups[group].frozen ? impl_->frozen : impl_->trained).push_back(weight);
    if (groups[group].frozen) continue;
    const OptimizerType type = type_for(impl_->options, assigned[position]);
    std::unique_ptr<UpdateRule>& rule = impl_->rules[{group, type}];
    if (!rule) rule = make_rule(type, options, groups[group]);
    for (const Item& item : rule->add(weight)) {
      impl_->state.set(Key(std::to_string(position)) / item.key, item.value);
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
