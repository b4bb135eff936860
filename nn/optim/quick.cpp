#include <tensordict/core/support/raw_memory.h>
#include <tensordict/nn/kernels/tasks.h>
#include <tensordict/nn/optim/quick.h>
#include <tensordict/nn/simd/learning.h>

#include <algorithm>
#include <cmath>
#include <numeric>

namespace tensordict::detail {
namespace {

constexpr int64_t kManyWeights = 1 << 18;
constexpr int64_t kWeightsPerTask = 1 << 14;

/// Whether the kernels may take `weight`, side by side with `other`.
bool is_plain_pair(const at::Tensor& weight, const at::Tensor& other) {
  return is_plain_floats(weight) && is_plain_floats(other) && weight.sizes() == other.sizes() && !weight.is_inference();
}

bool have_plain_gradients(at::TensorList parameters) {
  return learning_kernels() != nullptr && std::ranges::all_of(parameters, [](const at::Tensor& weight) {
           return !weight.grad().defined() || is_plain_pair(weight, weight.grad());
         });
}

/// The memory of a tensor that is about to change, which autograd is told.
float* changing(const at::Tensor& tensor) {
  if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
  return static_cast<float*>(tensor.mutable_data_ptr());
}

}  // namespace

bool is_plain_floats(const at::Tensor& tensor) {
  return is_plain_memory(tensor) && tensor.is_cpu() && tensor.scalar_type() == at::kFloat && tensor.is_contiguous();
}

bool has_many_weights(at::TensorList parameters) {
  int64_t count = 0;
  for (const at::Tensor& weight : parameters) count += weight.numel();
  return count > kManyWeights;
}

double quick_gradient_norm(at::TensorList parameters) {
  if (!have_plain_gradients(parameters)) return gradient_norm(parameters);
  const bool many = has_many_weights(parameters);
  double squares = 0;
  std::vector<std::pair<const float*, int64_t>> pieces;
  for (const at::Tensor& weight : parameters) {
    if (!weight.grad().defined()) continue;
    const auto* gradient = weight.grad().const_data_ptr<float>();
    if (!many) squares += learning_kernels()->sum_of_squares(gradient, weight.numel());
    for (int64_t first = 0; many && first < weight.numel(); first += kWeightsPerTask)
      pieces.emplace_back(gradient + first, std::min(kWeightsPerTask, weight.numel() - first));
  }
  std::vector<float> sums(pieces.size());
  share_out(std::ssize(pieces),
            [&](int64_t i) { sums[i] = learning_kernels()->sum_of_squares(pieces[i].first, pieces[i].second); });
  return std::sqrt(std::accumulate(sums.begin(), sums.end(), squares));
}

void quick_adamw_update(at::TensorList parameters, c10::ArrayRef<Moments> moments, const AdamWOptions& options,
                        double divisor) {
  const auto fits = [](const at::Tensor& weight, const Moments& own) { return is_plain_pair(weight, own.exp_avg); };
  if (!have_plain_gradients(parameters) || !std::ranges::equal(parameters, moments, fits)) {
    return adamw_update(parameters, moments, options, divisor);
  }
  const bool many = has_many_weights(parameters);
  std::vector<AdamStep> pieces;
  double steps = 0;
  double correction = 0;
  double rate = 0;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const at::Tensor& weight = parameters[i];
    if (!weight.grad().defined()) continue;
    if (const double own = ++*changing(moments[i].step); std::exchange(steps, own) != own) {
      correction = std::sqrt(1 - std::pow(options.beta2, steps));
      rate = options.lr * correction / (1 - std::pow(options.beta1, steps));
    }
    const AdamStep whole{.count = weight.numel(),
                         .weights = changing(weight),
                         .gradient = weight.grad().const_data_ptr<float>(),
                         .exp_avg = changing(moments[i].exp_avg),
                         .exp_avg_sq = changing(moments[i].exp_avg_sq),
                         .gradient_factor = static_cast<float>(1 / std::max(divisor, 1.0)),
                         .kept = static_cast<float>(weight.dim() >= 2 ? 1 - options.lr * options.weight_decay : 1),
                         .new_share = static_cast<float>(1 - options.beta1),
                         .new_square_share = static_cast<float>(1 - options.beta2),
                         .rate = static_cast<float>(rate),
                         .eps = static_cast<float>(options.eps * correction)};
    if (!many) learning_kernels()->adam(whole);
    for (int64_t first = 0; many && first < whole.count; first += kWeightsPerTask) {
      AdamStep& piece = pieces.emplace_back(whole);
      piece.count = std::min(kWeightsPerTask, whole.count - first);
      piece.gradient += first;
      for (float** values : {&piece.weights, &piece.exp_avg, &piece.exp_avg_sq}) *values += first;
    }
  }
  share_out(std::ssize(pieces), [&](int64_t i) { learning_kernels()->adam(pieces[i]); });
}

bool quick_sgd_update(const at::Tensor& weight, const at::Tensor& velocity, const SgdStep& step) {
  if (weight.numel() > kManyWeights || !is_plain_pair(weight, weight.grad()) ||
      (velocity.defined() && !is_plain_pair(weight, velocity))) {
    return false;
  }
  const auto [lr, factor, decay, momentum, nesterov] = step;
  const int64_t count = weight.numel();
  const auto* const gradient = weight.grad().const_data_ptr<float>();
  float* const values = changing(weight);
  // Times 0, a weight that is infinite on purpose would become NaN.
  const auto change_of = [&](int64_t i) { return factor * gradient[i] + (decay > 0 ? decay * values[i] : 0); };
  if (!velocity.defined()) {
    for (int64_t i = 0; i < count; ++i) values[i] -= lr * change_of(i);
    return true;
  }
  float* const speeds = changing(velocity);
  for (int64_t i = 0; i < count; ++i) {
    const float change = change_of(i);
    speeds[i] = momentum * speeds[i] + change;
    values[i] -= lr * (nesterov ? change + momentum * speeds[i] : speeds[i]);
  }
  return true;
}

void quick_lerp(const at::Tensor& values, const at::Tensor& goal, double share) {
  if (share < 1 && learning_kernels() != nullptr && values.numel() <= kManyWeights && is_plain_pair(values, goal)) {
    return learning_kernels()->approach(changing(values), goal.const_data_ptr<float>(), static_cast<float>(share),
                                        values.numel());
  }
  const at::NoGradGuard no_grad;
  values.lerp_(goal, share);
}

}  // namespace tensordict::detail
