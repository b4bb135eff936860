#include <tensordict/core/support/message.h>
#include <tensordict/nn/adamw.h>

#include <ATen/ATen.h>

#include <cmath>
#include <map>
#include <tuple>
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

// The fused kernel walks memory in order, so the gradient must lie as its parameter does.
at::Tensor aligned_grad(const at::Tensor& parameter) {
  const at::Tensor grad = parameter.grad().is_sparse() ? parameter.grad().to_dense() : parameter.grad();
  return grad.strides() == parameter.strides() ? grad : at::empty_like(parameter).copy_(grad);
}

// What one call of the fused kernel can take together.
struct Group {
  std::vector<at::Tensor> parameters, grads, exp_avgs, exp_avg_sqs, steps;
};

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
    Slot slot{
        {}, at::zeros_like(parameter), at::zeros_like(parameter), at::zeros({}, parameter.options().dtype(at::kFloat))};
    slot.parameter = std::move(parameter);
    slots_.push_back(std::move(slot));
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
  const at::NoGradGuard no_grad;
  std::map<std::tuple<bool, at::ScalarType, at::DeviceType, at::DeviceIndex>, Group> groups;
  for (const auto& [parameter, exp_avg, exp_avg_sq, count] : slots_) {
    if (!parameter.grad().defined()) continue;
    if (parameter.device() != exp_avg.device() || parameter.dtype() != exp_avg.dtype() ||
        parameter.sizes() != exp_avg.sizes() || parameter.strides() != exp_avg.strides()) {
      detail::fail<TypeError>("AdamW: a parameter has changed its device, dtype or layout; make a new optimizer");
    }
    const at::Device device = parameter.device();
    Group& group = groups[{parameter.dim() >= 2, parameter.scalar_type(), device.type(), device.index()}];
    group.parameters.push_back(parameter);
    group.grads.push_back(aligned_grad(parameter));
    group.exp_avgs.push_back(exp_avg);
    group.exp_avg_sqs.push_back(exp_avg_sq);
    group.steps.push_back(count);
  }

  double squares = 0;
  for (const auto& [sort, group] : groups) {
    squares += at::stack(at::_foreach_norm(group.grads)).to(at::kCPU, at::kDouble).square().sum().item<double>();
  }
  const double norm = std::sqrt(squares);
  if (!std::isfinite(norm)) return norm;

  // The margin is the one of torch::nn::utils::clip_grad_norm_.
  const double divisor = max_grad_norm > 0 ? (norm + 1e-6) / max_grad_norm : 1;
  for (const auto& [sort, group] : groups) {
    std::optional<at::Tensor> scale;
    if (divisor > 1) scale = at::scalar_tensor(divisor, group.steps[0].options());
    at::_foreach_add_(group.steps, 1);
    at::_fused_adamw_(group.parameters, group.grads, group.exp_avgs, group.exp_avg_sqs, {}, group.steps, options_.lr,
                      options_.beta1, options_.beta2, std::get<0>(sort) ? options_.weight_decay : 0, options_.eps,
                      /*amsgrad=*/false, /*maximize=*/false, scale);
  }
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

void AdamW::load_state(const TensorDict& state) {
  const std::vector<Item> own = this->state().items(Scope::Leaves);
  if (const std::size_t count = state.keys(Scope::Leaves).size(); count != own.size()) {
    detail::fail<KeyError>("AdamW: the state has ", count, " tensors, but these parameters need ", own.size());
  }
  std::vector<at::Tensor> sources;
  for (const auto& [key, value] : own) {
    const at::Tensor& source = sources.emplace_back(state.get(key));
    if (source.sizes() != value.tensor().sizes()) {
      detail::fail<ShapeError>("AdamW: ", detail::quote_key(key), " has shape ", source.sizes(), ", not ",
                               value.tensor().sizes());
    }
  }
  const at::NoGradGuard no_grad;
  for (std::size_t i = 0; i < own.size(); ++i) own[i].value.tensor().copy_(sources[i]);
}

}  // namespace tensordict
