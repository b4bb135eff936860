// Sums, extremes, spreads, losses and checks.

#include <tensordict/core/support/message.h>
#include <tensordict/nn/lower/lower.h>

#include <ATen/core/Reduction.h>

#include <cmath>
#include <numeric>

namespace tensordict::detail {
namespace {

at::DimVector all_dims(const Operand& operand) {
  at::DimVector dims(operand.dim());
  std::iota(dims.begin(), dims.end(), 0);
  return dims;
}

/// No dimension stands for all.
at::DimVector reduced_dims(const Planner& planner) {
  const Operand in = planner.tensor(0);
  const std::optional<int> place = planner.find("dim");
  const c10::IValue given = place && in.dim() > 0 ? planner.literal(*place) : c10::IValue();
  at::DimVector dims = given.isInt()    ? at::DimVector{given.toInt()}
                       : given.isNone() ? at::DimVector()
                                        : given.toDimVector();
  for (int64_t& dim : dims) dim = c10::maybe_wrap_dim(dim, in.dim());
  return dims.empty() ? all_dims(in) : dims;
}

/// As in ATen, the first of the extremes, and a NaN counts as beyond all.
void add_place_of_extreme(Planner& planner, bool largest, const Operand& places) {
  const at::DimVector dims = reduced_dims(planner);
  Operand in = planner.tensor(0);
  if (dims.size() == 1) {
    for (int64_t dim = dims[0]; dim + 1 < in.dim(); ++dim) in = in.transposed(dim, dim + 1);
  }
  const int64_t count = places.numel(), width = in.numel() / count;
  in = contiguous(planner, in).viewed({count, width});
  fill_contiguous(planner, places, [&](const Operand& out) {
    planner.add({.name = step_name(largest ? "argmax" : "argmin", in.sizes),
                 .rows = count,
                 .uses = {by_rows(in), by_rows(out.viewed({count}), kWrites)},
                 .run = [width, sign = largest ? 1.F : -1.F](Addresses at, int64_t rows) {
                   for (int64_t row = 0; row < rows; ++row) {
                     const float* values = at[0] + row * width;
                     int64_t best = 0;
                     for (int64_t i = 1; i < width && !std::isnan(values[best]); ++i) {
                       best = sign * values[i] <= sign * values[best] ? best : i;
                     }
                     at.get<int64_t>(1)[row] = best;
                   }
                 }});
    planner.describe(Form::PlaceOfExtreme{largest, in, out.viewed({count})});
  });
}

bool lower_place_of_extreme(Planner& planner) {
  if (planner.tensor(0).dtype != at::kFloat) return false;
  add_place_of_extreme(planner, planner.name() == "argmax", planner.result());
  return true;
}

Lowering reduction(Reduction kind) {
  return [kind](Planner& planner) {
    const Operand in = planner.tensor(0), out = planner.result();
    const std::string_view name = planner.name();
    // float32 counts so many exactly.
    const bool counts = in.dtype == at::kBool && in.numel() <= 1 << 24;
    const std::optional<at::ScalarType> dtype = working_dtype(planner, counts ? at::kFloat : out.dtype, in.numel());
    const bool has_places = planner.operation().results.size() > 1;
    const std::optional<int> dim = planner.find("dim");
    if (!dtype || !can_copy(in.dtype, *dtype) || !can_copy(*dtype, out.dtype) || planner.find("other") ||
        (out.dtype == at::kBool && (in.dtype != at::kBool || kind == Reduction::Sum)) ||
        (has_places && in.dtype != at::kFloat) || (name == "mean" && counts) ||
        ((name == "all" || name == "any") && dim && planner.literal(*dim).isIntList())) {
      return false;
    }
    const Algebra algebra(planner, *dtype);
    const at::DimVector dims = reduced_dims(planner);
    name == "mean" ? algebra.mean(in, dims, out) : algebra.reduce(kind, in, dims, 1, out);
    if (has_places) add_place_of_extreme(planner, kind == Reduction::Largest, planner.result(1));
    return true;
  };
}

/// `var`, `std`, `var_mean` and `std_mean`.
bool lower_spread(Planner& planner) {
  const Algebra a(planner);
  const std::optional<int> correction = planner.find("correction");
  if (!a.is_complete() || !planner.is_all_floats() || !correction) return false;
  const Operand in = planner.tensor(0), out = planner.result();
  const at::DimVector dims = reduced_dims(planner);
  const int64_t count = in.numel() / out.numel();
  const double freedom =
      static_cast<double>(count) - (planner.literal(*correction).isNone() ? 1 : planner.number(*correction));
  if (freedom <= 0) return false;
  const Operand mean = a.mean(in, dims, planner.name().ends_with("mean") ? planner.result(1) : Operand());
  // The second pass makes up for what the first mean rounded away.
  const Operand rough = a.sub(in, mean).value(), apart = a.sub(rough, a.mean(rough, dims)).value();
  const Operand variance = a.reduce(Reduction::Sum, a.mul(apart, apart), dims, 1 / freedom);
  a.of(planner.name().starts_with("std") ? Formula::Sqrt : Formula::Copy, reshaped(planner, variance, out.sizes))
      .into(out);
  return true;
}

bool lower_length(Planner& planner) {
  const Algebra a(planner);
  if (!a.is_complete() || !planner.is_all_floats() || planner.count() < 2 ||
      (!planner.literal(1).isNone() && planner.number(1) != 2))
    return false;
  const Operand in = planner.tensor(0), out = planner.result();
  a.of(Formula::Sqrt, reshaped(planner, a.sum(a.mul(in, in), reduced_dims(planner)), out.sizes)).into(out);
  return true;
}

bool lower_logsumexp(Planner& planner) {
  const Algebra a(planner);
  if (!a.is_complete() || !planner.is_all_floats()) return false;
  const Operand in = planner.tensor(0), out = planner.result();
  const at::DimVector dims = reduced_dims(planner);
  const Operand best = a.reduce(Reduction::Largest, in, dims);
  const Operand shift = a.where(a.of(Formula::Equal, a.of(Formula::Abs, best), INFINITY), 0, best).value();
  const Operand total = a.add(a.of(Formula::Log, a.sum(a.of(Formula::Exp, a.sub(in, shift)), dims)), shift).value();
  copy(planner, reshaped(planner, total, out.sizes), out);
  return true;
}

/// The squared, Huber and smooth L1 losses. The arguments are the gradient if it is a derivative, the input, the
/// target, the reduction, and where the square ends.
bool lower_distance_loss(Planner& planner) {
  const Algebra a(planner);
  if (!a.is_complete() || !planner.is_all_floats()) return false;
  const std::string_view name = planner.name();
  const std::size_t first = name.ends_with("backward") ? 1 : 0;
  const bool is_squared = name.starts_with("mse");
  const double edge = is_squared ? 1 : planner.number(first + 3);
  if (edge <= 0) return false;
  const Operand apart = a.sub(planner.tensor(first), planner.tensor(first + 1)).value();
  const int64_t reduction = planner.literal(first + 2).toInt();
  double scale = name.starts_with("smooth") ? 1 / edge : is_squared ? 2 : 1;
  if (reduction == at::Reduction::Mean) scale /= static_cast<double>((first == 1 ? planner.tensor(1) : apart).numel());
  const Operand slope = is_squared ? apart : a.of(Formula::Clamp, apart, -edge, edge).value();
  if (first == 1) {
    a.mul(slope, a.mul(planner.tensor(0), scale)).into(planner.result());
    return true;
  }
  const Algebra::Term each = is_squared ? a.mul(apart, apart) : a.mul(slope, a.add(apart, slope, -0.5));
  if (is_squared) scale /= 2;
  if (reduction == at::Reduction::None) {
    a.mul(each, scale).into(planner.result());
  } else {
    a.reduce(Reduction::Sum, each, all_dims(apart), scale, planner.result());
  }
  return true;
}

bool lower_check(Planner& planner) {
  const Operand flag = planner.tensor(0);
  if (flag.dtype != at::kBool) return false;
  const std::string message = planner.count() > 1 ? planner.literal(1).toStringRef() : "a check failed";
  planner.add({.name = "check",
               .uses = {whole(flag)},
               .run =
                   [message = *planner.operation().where + message](Addresses at, int64_t /*rows*/) {
                     if (!*at.get<bool>(0)) fail<Error>(message);
                   },
               .is_ordered = true});
  planner.describe(Form::Check{flag});
  return true;
}

}  // namespace

void add_reductions(Lowerings& table) {
  table["sum"] = table["mean"] = reduction(Reduction::Sum);
  table["amax"] = table["max"] = table["any"] = reduction(Reduction::Largest);
  table["amin"] = table["min"] = table["all"] = reduction(Reduction::Smallest);
  table["argmax"] = table["argmin"] = lower_place_of_extreme;
  table["var"] = table["std"] = table["var_mean"] = table["std_mean"] = lower_spread;
  table["linalg_vector_norm"] = table["norm"] = lower_length;
  table["logsumexp"] = lower_logsumexp;
  for (const char* name : {"mse_loss", "mse_loss_backward", "huber_loss", "huber_loss_backward", "smooth_l1_loss",
                           "smooth_l1_loss_backward"}) {
    table[name] = lower_distance_loss;
  }
  table["_assert_async"] = lower_check;
}

}  // namespace tensordict::detail
