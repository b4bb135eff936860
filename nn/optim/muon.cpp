#include <tensordict/core/support/message.h>
#include <tensordict/nn/kernels/operands.h>
#include <tensordict/nn/kernels/pointwise.h>
#include <tensordict/nn/kernels/product.h>
#include <tensordict/nn/kernels/tasks.h>
#include <tensordict/nn/optim/muon.h>

#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <functional>

namespace tensordict::detail {
namespace {

at::ScalarType orthogonal_precision(const at::Tensor& matrix) {
  if (matrix.scalar_type() == at::kDouble) return at::kDouble;
  return matrix.is_cpu() && !onednn_supports(at::kBFloat16) ? at::kFloat : at::kBFloat16;
}

// In float32 at least.
at::Tensor wide_product(const Factor& a, const Factor& b) {
  if (a.tensor.is_cpu() && onednn_supports(a.tensor.scalar_type())) return matrix_product(a, b);
  const at::Tensor product = at::mm(a.transposed ? a.tensor.t() : a.tensor, b.transposed ? b.tensor.t() : b.tensor);
  return product.to(at::promote_types(product.scalar_type(), at::kFloat));
}

// A Newton-Schulz step takes each singular value s to a s + b s^3 + c s^5, by multiplying with this.
at::Tensor step_factor(const at::Tensor& gram, at::ScalarType precision) {
  constexpr double kA = 3.4445, kB = -4.775, kC = 2.0315;
  const at::Tensor narrow_gram = rounded(gram, precision);
  at::Tensor factor = wide_product({narrow_gram}, {narrow_gram}).mul_(kC).add_(gram, kB);
  factor.diagonal().add_(kA);
  return rounded(factor, precision);
}

// The product of several steps' factors, which follow from the first Gram matrix alone.
at::Tensor joint_factor(at::Tensor gram, int steps, at::ScalarType precision) {
  at::Tensor factor = step_factor(gram, precision);
  at::Tensor joint = factor;
  for (int step = 1; step < steps; ++step) {
    gram = wide_product({wide_product({factor}, {gram})}, {factor, true});
    factor = step_factor(gram, precision);
    joint = wide_product({factor}, {joint});
  }
  return joint;
}

// Keeps the singular vectors, and brings the singular values near 1, through the smaller of the two Gram matrices.
at::Tensor orthogonalized(const at::Tensor& matrix) {
  constexpr double kLeastNorm = 1e-7;
  constexpr int kSteps = 5;
  const at::ScalarType precision = orthogonal_precision(matrix);
  const bool tall = matrix.size(0) > matrix.size(1);
  const auto [shorter, longer] = std::minmax({matrix.size(0), matrix.size(1)});
  // Joining the steps saves products with an oblong matrix, but magnifies rounding more than bfloat16 can bear.
  const int at_once = precision != at::kBFloat16 && longer >= 2 * shorter ? kSteps : 1;
  at::Tensor x = matrix.to(at::promote_types(precision, at::kFloat)).contiguous();
  x = x * x.view(-1).dot(x.view(-1)).sqrt_().clamp_min_(kLeastNorm).reciprocal_();
  for (int step = 0; step < kSteps; step += at_once) {
    x = rounded(x, precision);
    const at::Tensor factor = joint_factor(wide_product({x, tall}, {x, !tall}), at_once, precision);
    x = tall ? wide_product({x}, {factor, true}) : wide_product({factor}, {x});
  }
  return x;
}

void update_matrix(const at::Tensor& weight, const at::Tensor& momentum, const MuonOptions& options, double divisor) {
  const at::NoGradGuard no_grad;
  const c10::impl::ExcludeDispatchKeyGuard own_precision(c10::autocast_dispatch_keyset);
  at::Tensor grad = weight.grad().layout() == at::kStrided ? weight.grad() : weight.grad().to_dense();
  if (divisor > 1) grad = grad / divisor;
  momentum.lerp_(grad, 1 - options.momentum);
  const at::Tensor change =
      orthogonalized((options.nesterov ? grad.lerp(momentum, options.momentum) : momentum).flatten(1));
  const double tallness = std::max(1.0, static_cast<double>(change.size(0)) / static_cast<double>(change.size(1)));
  if (options.weight_decay > 0) weight.mul_(1 - options.lr * options.weight_decay);
  weight.add_(change.view(weight.sizes()), -options.lr * std::sqrt(tallness));
}

}  // namespace

void muon_update(at::TensorList weights, at::TensorList momenta, const MuonOptions& options, double divisor) {
  std::vector<std::size_t> order;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    if (!weights[i].grad().defined() || weights[i].numel() == 0) continue;
    if (!weights[i].is_floating_point() || !weights[i].options().type_equal(momenta[i].options())) {
      fail<TypeError>("Muon: weight ", i, " is not floating-point, or has changed its device or dtype");
    }
    order.push_back(i);
  }
  // Small products share out badly, so each thread takes whole matrices if there are enough, the largest first.
  constexpr int64_t kSmall = int64_t{1} << 20;
  const auto small = [&](std::size_t i) { return weights[i].is_cpu() && weights[i].numel() <= kSmall; };
  std::ranges::stable_sort(order, std::greater(), [&](std::size_t i) { return weights[i].numel(); });
  const auto shared = std::ranges::stable_partition(order, std::not_fn(small));
  std::atomic<int64_t> next = 0;
  const auto take_turns = [&](int64_t /*worker*/) {
    for (int64_t turn = next++; turn < std::ssize(shared); turn = next++)
      update_matrix(weights[shared[turn]], momenta[shared[turn]], options, divisor);
  };
  for (auto i = order.begin(); i != shared.begin(); ++i) update_matrix(weights[*i], momenta[*i], options, divisor);
  if (std::ssize(shared) < 2 * worker_count()) return take_turns(0);
  on_each_thread(take_turns);
}

}  // namespace tensordict::detail
