#include <tensordict/core/support/message.h>
#include <tensordict/nn/adamw.h>
#include <tensordict/nn/optim/quick.h>
#include <tensordict/nn/optim/state.h>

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
      detail::fail<ShapeError>("AdamW: parameter ", parameters_.size(), " is a strided view; clone it first");
    }
    moments_.push_back(
        {at::zeros_like(parameter), at::zeros_like(parameter), at::zeros({}, parameter.options().dtype(at::kFloat))});
    parameters_.push_back(std::move(parameter));
  }
}

void AdamW::set_lr(double lr) {
  check_not_negative("lr", lr);
  options_.lr = lr;
}

void AdamW::zero_grad() {
  for (const at::Tensor& parameter : parameters_) parameter.mutable_grad().reset();
}

double AdamW::step(double max_grad_norm) {
  const double norm = detail::quick_gradient_norm(parameters_);
  if (std::isfinite(norm)) update(detail::clip_divisor(norm, max_grad_norm));
  return norm;
}

void AdamW::update(double divisor) { detail::quick_adamw_update(parameters_, moments_, options_, divisor); }

TensorDict AdamW::state() const {
  TensorDict state({}, {});
  for (std::size_t i = 0; i < moments_.size(); ++i) {
    const std::string name = std::to_string(i);
    state.set({name, "exp_avg"}, moments_[i].exp_avg);
    state.set({name, "exp_avg_sq"}, moments_[i].exp_avg_sq);
    state.set({name, "step"}, moments_[i].step);
  }
  return state;
}

void AdamW::load_state(const TensorDict& state) { detail::load_optimizer_state("AdamW", this->state(), state); }

}  // namespace tensordict
