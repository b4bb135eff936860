// Norms and softmax, forward and backward.

#include <tensordict/nn/lower/lower.h>
#include <tensordict/nn/simd/norm.h>

#include <c10/util/accumulate.h>

#include <cmath>

namespace tensordict::detail {
namespace {

Operand as_rows(Planner& planner, const Operand& operand, int64_t width) {
  return operand ? contiguous(planner, operand).viewed({operand.numel() / width, width}) : operand;
}

/// The arguments are the input, the normalised shape, the weight, the bias and eps.
bool lower_layer_norm(Planner& planner) {
  if (!planner.is_all_floats() || !planner.result().is_contiguous()) return false;
  const RowNorm shape{.width = c10::multiply_integers(planner.literal(1).toIntVector()),
                      .eps = static_cast<float>(planner.number(4))};
  const Operand in = as_rows(planner, planner.tensor(0), shape.width), out = planner.result().viewed(in.sizes);
  const Operand weight = as_rows(planner, planner.tensor(2), shape.width),
                bias = as_rows(planner, planner.tensor(3), shape.width);
  const Operand means = as_rows(planner, planner.result(1), 1), scales = as_rows(planner, planner.result(2), 1);
  planner.add({.name = step_name("layer_norm", in.sizes),
               .rows = in.sizes[0],
               .uses = {by_rows(in), whole(weight), whole(bias), by_rows(out, kWrites), by_rows(means, kWrites),
                        by_rows(scales, kWrites)},
               .run =
                   [normalize = dense_kernels()->normalize, shape](Addresses at, int64_t rows) {
                     normalize({shape.width, at[1], at[2], shape.eps, true, at[4], at[5]}, at[0], at[3], rows);
                   },
               .flops = 7 * static_cast<double>(in.numel())});
  planner.describe(Form::LayerNorm{shape.eps, in, weight, bias, out, means, scales});
  return true;
}

/// The arguments are the gradient, the input, the shape, the means, the scales and the weight.
bool lower_layer_norm_backward(Planner& planner) {
  if (!planner.is_all_floats() || (planner.result() && !planner.result().is_contiguous())) return false;
  const int64_t width = c10::multiply_integers(planner.literal(2).toIntVector());
  const Operand in = as_rows(planner, planner.tensor(1), width);
  const Operand out = planner.result() ? planner.result().viewed(in.sizes) : planner.scratch(at::kFloat, in.sizes);
  // Each part of the rows has sums of its own. With one part, they are the results, and the step's rows are the rows.
  const int64_t parts = parts_of_sum(in.sizes[0], width), each = parts > 1 ? in.sizes[0] / parts : 1;
  const auto by_part = [&](const Operand& x, bool writes = false) {
    return by_rows(x.viewed({in.sizes[0] / each, x.numel() / in.sizes[0] * each}), writes);
  };
  std::array<Operand, 2> sums;
  std::array<Use, 2> sum_uses;
  for (const std::size_t i : {0, 1}) {
    if (!planner.result(i + 1)) continue;
    sums[i] = parts > 1 ? planner.scratch(at::kFloat, {parts, width}) : planner.result(i + 1);
    sum_uses[i] = parts > 1 ? by_rows(sums[i], kWrites) : whole(sums[i], kWrites);
    copy(planner, planner.constant(0), sums[i]);
  }
  planner.add(
      {.name = step_name("layer_norm_back", in.sizes),
       .rows = in.sizes[0] / each,
       .uses = {by_part(in), by_part(as_rows(planner, planner.tensor(0), width)),
                whole(contiguous(planner, planner.tensor(5))), by_part(as_rows(planner, planner.tensor(3), 1)),
                by_part(as_rows(planner, planner.tensor(4), 1)), by_part(out, kWrites), sum_uses[0], sum_uses[1]},
       .run =
           [backward = norm_kernels()->normalize_backward, width, each](Addresses at, int64_t rows) {
             for (int64_t part = 0; part < (each > 1 ? rows : 1); ++part) {
               const auto sum = [&](std::size_t place) {
                 return at[place] != nullptr ? at[place] + part * width : nullptr;
               };
               const int64_t row = part * each, first = row * width;
               backward({width, at[2], nullptr, 0, true, at[3] + row, at[4] + row}, at[0] + first, at[1] + first,
                        at[5] + first, sum(6), sum(7), each > 1 ? each : rows);
             }
           },
       .flops = 12 * static_cast<double>(in.numel()),
       .is_serial = parts == 1 && (sums[0] || sums[1])});
  for (const std::size_t i : {0, 1}) {
    if (sums[i] && parts > 1) Algebra(planner).sum(sums[i], 0, planner.result(i + 1));
  }
  return true;
}

/// How a norm over channels sees its tensors: the input as [batch, groups, channels of a group, positions].
struct Channels {
  Planner& planner;
  at::DimVector shape;
  at::DimVector over;  ///< The dimensions of a statistic.

  Operand all(const Operand& x) const { return reshaped(planner, x, shape); }
  Operand by_channel(const Operand& x) const { return reshaped(planner, x, {1, shape[1], shape[2], 1}); }
  Operand statistic(const Operand& x) const {
    at::DimVector sizes = shape;
    for (const int64_t dim : over) sizes[dim] = 1;
    return reshaped(planner, x, sizes);
  }
  void store(const Algebra::Term& term, const Operand& out) const {
    out.can_view(shape) ? term.into(out.viewed(shape)) : copy(planner, reshaped(planner, term.value(), out.sizes), out);
  }

  void finish(const Operand& apart, const Operand& scale, const Operand& weight, const Operand& bias) const {
    const Algebra a(planner);
    const Operand factor = weight ? a.mul(scale, by_channel(weight)).value() : scale;
    store(bias ? a.mul_add(apart, factor, by_channel(bias)) : a.mul(apart, factor), planner.result());
  }

  /// With `follows_input`, the statistics are the input's own.
  void backward(const Operand& mean, const Operand& scale, const Operand& weight, bool follows_input) const {
    const Algebra a(planner);
    const Operand grad = all(planner.tensor(0));
    const Operand normal = a.mul(a.sub(all(planner.tensor(1)), mean), scale).value();
    if (planner.result(1)) a.sum(a.mul(grad, normal), {0, 3}, planner.result(1));
    if (planner.result(2)) a.sum(grad, {0, 3}, planner.result(2));
    if (!planner.result()) return;
    Operand pull = weight ? a.mul(grad, by_channel(weight)).value() : grad;
    if (follows_input) {
      pull = a.sub(pull, a.mul_add(normal, a.mean(a.mul(pull, normal), over), a.mean(pull, over))).value();
    }
    store(a.mul(pull, scale), planner.result());
  }
};

Channels batch_channels(Planner& planner) {
  const Operand in = planner.tensor(0);
  return {planner, {in.sizes[0], in.sizes[1], 1, in.numel() / in.sizes[0] / in.sizes[1]}, {0, 2, 3}};
}

Channels group_channels(Planner& planner) {
  const auto size = [&](const char* name) { return planner.literal(*planner.find(name)).toInt(); };
  return {planner, {size("N"), size("group"), size("C") / size("group"), size("HxW")}, {2, 3}};
}

/// The arguments are the input, the weight, the bias, the running mean and variance, whether it trains, the momentum
/// and eps.
bool lower_batch_norm(Planner& planner) {
  if (!planner.is_all_floats() || planner.tensor(0).numel() == 0) return false;
  const Algebra a(planner);
  const Channels channels = batch_channels(planner);
  const Operand in = channels.all(planner.tensor(0));
  const Operand running_mean = channels.statistic(planner.tensor(3)), running = channels.statistic(planner.tensor(4));
  const bool trains = planner.literal(5).toBool();
  const Operand mean = trains ? a.mean(in, channels.over, planner.result(1)) : running_mean;
  const Operand apart = a.sub(in, mean).value();
  const Operand variance = trains ? a.mean(a.mul(apart, apart), channels.over) : running;
  const Operand scale = a.rsqrt(a.add(variance, planner.number(7))).value();
  channels.finish(apart, scale, planner.tensor(1), planner.tensor(2));
  if (!trains) return true;
  copy(planner, scale, channels.statistic(planner.result(2)));
  const double momentum = planner.number(6), count = static_cast<double>(channels.shape[0] * channels.shape[3]);
  if (running_mean) a.add(a.mul(running_mean, 1 - momentum), mean, momentum).into(running_mean);
  if (running) a.add(a.mul(running, 1 - momentum), variance, momentum * count / (count - 1)).into(running);
  return true;
}

/// The arguments are the gradient, the input, the weight, the running mean and variance, the batch's mean and scale,
/// whether it trains, and eps.
bool lower_batch_norm_backward(Planner& planner) {
  if (!planner.is_all_floats() || planner.tensor(0).numel() == 0) return false;
  const Algebra a(planner);
  const Channels channels = batch_channels(planner);
  const bool trains = planner.literal(7).toBool();
  const Operand spread = channels.statistic(planner.tensor(trains ? 6 : 4));
  channels.backward(channels.statistic(planner.tensor(trains ? 5 : 3)),
                    trains ? spread : a.rsqrt(a.add(spread, planner.number(8))).value(), planner.tensor(2), trains);
  return true;
}

bool lower_group_norm(Planner& planner) {
  if (!planner.is_all_floats()) return false;
  const Algebra a(planner);
  const Channels channels = group_channels(planner);
  const Operand in = channels.all(planner.tensor(0)), scale = channels.statistic(planner.result(2));
  const Operand apart = a.sub(in, a.mean(in, channels.over, planner.result(1))).value();
  a.rsqrt(a.add(a.mean(a.mul(apart, apart), channels.over), planner.number(*planner.find("eps")))).into(scale);
  channels.finish(apart, scale, planner.tensor(1), planner.tensor(2));
  return true;
}

bool lower_group_norm_backward(Planner& planner) {
  if (!planner.is_all_floats() || !planner.tensor(0) || planner.find("grad_mean")) return false;
  const Channels channels = group_channels(planner);
  channels.backward(channels.statistic(planner.tensor(2)), channels.statistic(planner.tensor(3)), planner.tensor(4),
                    true);
  return true;
}

bool lower_softmax(Planner& planner) {
  const Operand in = planner.tensor(0), out = planner.result();
  if (!planner.is_all_floats() || in.dim() == 0) return false;
  const int64_t dim = c10::maybe_wrap_dim(planner.literal(1).toInt(), in.dim()), width = in.sizes[dim];
  const bool logarithm = planner.name() == "_log_softmax", is_safe = planner.name() == "_safe_softmax";
  if (dim + 1 == in.dim() && out.is_contiguous() && !is_safe) {
    const Operand rows = as_rows(planner, in, width);
    planner.add({.name = step_name(logarithm ? "log_softmax" : "softmax", rows.sizes),
                 .rows = rows.sizes[0],
                 .uses = {by_rows(rows), by_rows(out.viewed(rows.sizes), kWrites)},
                 .run = [softmax = dense_kernels()->softmax, width, logarithm](
                            Addresses at, int64_t count) { softmax(at[0], at[1], count, width, logarithm); },
                 .flops = 4 * static_cast<double>(in.numel())});
    planner.describe(Form::Softmax{logarithm, rows, out.viewed(rows.sizes)});
    return true;
  }
  const Algebra a(planner);
  const Operand best = a.reduce(Reduction::Largest, in, dim), behind = a.sub(in, best).value();
  const Operand weights = a.of(Formula::Exp, behind).value(), total = a.sum(weights, dim);
  const Algebra::Term result = logarithm ? a.sub(behind, a.of(Formula::Log, total)) : a.div(weights, total);
  is_safe ? a.where(a.of(Formula::Equal, best, -INFINITY), 0, result).into(out) : result.into(out);
  return true;
}

bool lower_softmax_backward(Planner& planner) {
  const Operand grad = planner.tensor(0), made = planner.tensor(1);
  if (!planner.is_all_floats() || grad.dim() == 0) return false;
  const Algebra a(planner);
  const int64_t dim = c10::maybe_wrap_dim(planner.literal(2).toInt(), grad.dim());
  if (planner.name().starts_with("_log")) {
    a.sub(grad, a.mul(a.of(Formula::Exp, made), a.sum(grad, dim))).into(planner.result());
  } else {
    a.mul(made, a.sub(grad, a.sum(a.mul(grad, made), dim))).into(planner.result());
  }
  return true;
}

}  // namespace

void add_rows(Lowerings& table) {
  table["native_layer_norm"] = lower_layer_norm;
  table["native_layer_norm_backward"] = lower_layer_norm_backward;
  table["native_batch_norm"] = lower_batch_norm;
  table["native_batch_norm_backward"] = lower_batch_norm_backward;
  table["native_group_norm"] = lower_group_norm;
  table["native_group_norm_backward"] = lower_group_norm_backward;
  table["_softmax"] = table["_log_softmax"] = table["_safe_softmax"] = lower_softmax;
  table["_softmax_backward_data"] = table["_log_softmax_backward_data"] = lower_softmax_backward;
}

}  // namespace tensordict::detail
