#include <tensordict/core/support/dtype.h>
#include <tensordict/core/support/message.h>
#include <tensordict/core/support/raw_memory.h>
#include <tensordict/nn/optim/update.h>

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

#include <cmath>
#include <map>
#include <unordered_set>

namespace tensordict::detail {
namespace {

// Parameters that one call of a fused kernel can take together.
struct Sort {
  bool decays;
  at::ScalarType dtype;
  at::DeviceType device_type;
  at::DeviceIndex device_index;

  // The norm is summed in this order, so its last bit, and a clipped run's loss curve, depend on it.
  auto operator<=>(const Sort&) const = default;
};

Sort sort_of(const at::Tensor& parameter) {
  return {parameter.dim() >= 2, parameter.scalar_type(), parameter.device().type(), parameter.device().index()};
}

// The fused kernel walks the memory of a parameter, its gradient and its moments side by side.
bool lies_as(const at::Tensor& parameter, const at::Tensor& tensor) {
  return is_plain_memory(tensor) && tensor.device() == parameter.device() && tensor.dtype() == parameter.dtype() &&
         tensor.sizes() == parameter.sizes() && tensor.strides() == parameter.strides();
}

at::Tensor aligned_grad(const at::Tensor& parameter) {
  const at::Tensor& grad = parameter.grad();
  if (lies_as(parameter, grad)) return grad;
  if (grad.sizes() != parameter.sizes()) {
    fail<ShapeError>("optimizer: a parameter of shape ", parameter.sizes(), " has a gradient of shape ", grad.sizes());
  }
  return at::empty_like(parameter).copy_(grad.layout() == at::kStrided ? grad : grad.to_dense());
}

void check_updatable(std::size_t index, const at::Tensor& parameter, const Moments& moments) {
  if (!parameter.is_floating_point()) {
    fail<TypeError>("AdamW: parameter ", index, " must be floating-point, not ", dtype_name(parameter.scalar_type()));
  }
  if (!is_plain_memory(parameter)) {
    fail<TypeError>("AdamW: parameter ", index, " is not plain memory (a lazily negated view, say); clone it first");
  }
  if (!lies_as(parameter, moments.exp_avg) || !lies_as(parameter, moments.exp_avg_sq)) {
    fail<TypeError>("AdamW: parameter ", index, " has changed its device, dtype or layout; make a new optimizer");
  }
}

// The fused kernel does not tell autograd what it writes.
void bump_versions(at::TensorList tensors) {
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
  }
}

}  // namespace

double gradient_norm(at::TensorList parameters) {
  const at::NoGradGuard no_grad;
  std::map<Sort, std::vector<at::Tensor>> groups;
  at::Device collector = at::kCPU;
  for (const at::Tensor& parameter : parameters) {
    if (!parameter.grad().defined()) continue;
    groups[sort_of(parameter)].push_back(aligned_grad(parameter));
    if (collector.is_cpu()) collector = parameter.device();
  }
  if (groups.empty()) return 0;

  std::vector<at::Tensor> norms;
  std::vector<int64_t> counts;
  for (const auto& [sort, grads] : groups) {
    const at::Tensor each = at::stack(at::_foreach_norm(grads, 2, at::promote_types(sort.dtype, at::kFloat)));
    norms.push_back(each.to(collector, each.scalar_type(), /*non_blocking=*/true));
    counts.push_back(each.size(0));
  }
  double squares = 0;
  for (const at::Tensor& group : at::cat(norms).cpu().to(at::kDouble).square().split_with_sizes(counts)) {
    squares += group.sum().item<double>();
  }
  return std::sqrt(squares);
}

// The margin is the one of torch::nn::utils::clip_grad_norm_.
double clip_divisor(double norm, double max_norm) { return max_norm > 0 ? (norm + 1e-6) / max_norm : 1; }

void adamw_update(at::TensorList parameters, c10::ArrayRef<Moments> moments, const AdamWOptions& options,
                  double divisor) {
  const at::NoGradGuard no_grad;
  const bool clips = divisor > 1;
  struct Group {
    std::vector<at::Tensor> parameters, grads, exp_avgs, exp_avg_sqs, steps;
  };
  std::map<Sort, Group> groups;
  std::unordered_set<const void*> clipped;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if (!parameters[i].grad().defined()) continue;
    check_updatable(i, parameters[i], moments[i]);
    at::Tensor grad = aligned_grad(parameters[i]);
    // The kernel divides in place, so a gradient that two parameters share would be divided twice.
    if (clips && !clipped.insert(grad.const_data_ptr()).second) grad = grad.clone();
    Group& group = groups[sort_of(parameters[i])];
    group.parameters.push_back(parameters[i]);
    group.grads.push_back(std::move(grad));
    group.exp_avgs.push_back(moments[i].exp_avg);
    group.exp_avg_sqs.push_back(moments[i].exp_avg_sq);
    group.steps.push_back(moments[i].step);
  }

  for (const auto& [sort, group] : groups) {
    std::optional<at::Tensor> scale;
    if (clips) scale = at::scalar_tensor(divisor, group.steps[0].options());
    at::_foreach_add_(group.steps, 1);
    at::_fused_adamw_(group.parameters, group.grads, group.exp_avgs, group.exp_avg_sqs, {}, group.steps, options.lr,
                      options.beta1, options.beta2, sort.decays ? options.weight_decay : 0, options.eps,
                      /*amsgrad=*/false, /*maximize=*/false, scale);
    bump_versions(group.parameters);
    bump_versions(group.exp_avgs);
    bump_versions(group.exp_avg_sqs);
    if (clips) bump_versions(group.grads);
  }
}

}  // namespace tensordict::detail
