#include <tensordict/core/support/message.h>
#include <tensordict/nn/adamw.h>
#include <tensordict/nn/optim/state.h>
#include <tensordict/nn/optim/update.h>

#include <ATen/ATen.h>

#include <cmath>
#include <unordered_set>

namespace tensordict {
namespace {

void check_not_negative(const char* name, double value) {
  if (!std::isfinite(value) || value < 0) detail::fail<ConfigError>("AdamW: ", name, " must be 0 or more, not ", value);
}

void check_beta(const char* name, double value) {
  check_not_negative(name, value);
  if (value >= 1) detail::fail<ConfigError>("AdamW: ", name, " must be below 1, not ", value);
}

}  // namespace

AdamW::AdamW(std::vector<at::Tensor> parameters, AdamWOptions options) : options_(options) {
  check_not_negative("lr", options.lr);
  check_not_negative("eps", options.eps);
  check_not_negative("weight_decay", options.weight_decay);
  check_beta("beta1", options.beta1);
  check_beta("beta2", options.beta2);
  std::unordered_set<const c10::TensorImpl*> seen;
  for (at::Tensor& parameter : parameters) {
    if (!parameter.defined() || !seen.insert(parameter.unsafeGetTensorImpl()).second) continue;
    if (!parameter.is_non_overlapping_and_dense()) {
      detail::fail<ShapeError>("AdamW: parameter ", slots_.size(), " is a strided view; clone it first");
    }
    const auto [exp_avg, exp_avg_sq, count] = detail::zero_moments(parameter);
    slots_.push_back({std::move(parameter), exp_avg, exp_avg_sq, count});
  }
}

void AdamW::set_lr(double lr) {
  check_not_negative("lr", lr);
  options_.lr = lr;
}

void AdamW::zero_grad() {
  for (const Slot& slot : slots_) slot.parameter.mutable_grad().reset();
}

double AdamW::step(double max_grad_norm) {
  std::vector<at::Tensor> parameters;
  std::vector<detail::Moments> moments;
  for (const auto& [parameter, exp_avg, exp_avg_sq, count] : slots_) {
    parameters.push_back(parameter);
    moments.push_back({exp_avg, exp_avg_sq, count});
  }
  const double norm = detail::gradient_norm(parameters);
  if (std::isfinite(norm))
    detail::adamw_update(parameters, moments, options_, detail::clip_divisor(norm, max_grad_norm));
  return norm;
}

TensorDict AdamW::state() const {
  TensorDict state({}, {});
  for (std::size_t i = 0; i < slots_.size(); ++i) {
    const std::string name = std::to_string(i);
    state.set({name, "exp_avg"}, slots_[i].exp_avg);
    state.set({name, "exp_avg_sq"}, slots_[i].exp_avg_sq);
    state.set({name, "step"}, slots_[i].step);
  }
  return state;
}

void AdamW::load_state(const TensorDict& state) { detail::load_optimizer_state("AdamW", this->state(), state); }

}  // namespace tensordict
