// Calls along the last dimension of floats: norms, softmax and reductions.

#include <tensordict/nn/compile/planner.h>

#include <c10/util/accumulate.h>

#include <cmath>
#include <limits>
#include <numeric>
#include <span>

namespace tensordict::detail {
namespace {

std::optional<Address> optional_floats(Planner& planner, std::size_t argument) {
  if (!planner.is_tensor(argument)) return std::nullopt;
  return as_contiguous(planner, planner.tensor(argument), at::kFloat).place;
}

bool plan_norm(Planner& planner, bool centre) {
  const c10::IValue eps = planner.literal(centre ? 4 : 3);
  const RowNorm shape{.width = c10::multiply_integers(planner.literal(1).toIntVector()),
                      .eps = eps.isNone() ? std::numeric_limits<float>::epsilon() : static_cast<float>(eps.toDouble()),
                      .centre = centre};
  const Operand in = as_contiguous(planner, planner.tensor(0), at::kFloat);
  const std::optional<Address> weight = optional_floats(planner, 2);
  const std::optional<Address> bias = centre ? optional_floats(planner, 3) : std::nullopt;
  planner.add([normalize = dense_kernels()->normalize, shape, weight, bias, in = in.place, out = planner.result().place,
               rows = in.numel() / shape.width](const Execution& execution) {
    RowNorm norm = shape;
    if (weight) norm.weight = weight->in<float>(execution);
    if (bias) norm.bias = bias->in<float>(execution);
    normalize(norm, in.in<float>(execution), out.in<float>(execution), rows);
  });
  return true;
}

/// The arguments are the input, the weight, the bias, the mean, the variance, whether it trains, momentum and eps.
bool plan_batch_norm(Planner& planner) {
  if (planner.literal(5).toBool()) return false;
  const Operand out = planner.result();
  const auto by_channel = [&](Operand vector) {
    vector.sizes.resize(out.dim() - 1, 1);
    vector.strides.resize(out.dim() - 1, 0);
    return vector;
  };
  const Operand spread = planner.scratch(at::kFloat, planner.tensor(4).sizes);
  add_binary(planner, Binary::Add, planner.tensor(4), planner.constant(planner.literal(7).toDouble(), at::kFloat),
             spread);
  add_unary(planner, {Unary::Kind::Sqrt}, spread, spread);
  add_binary(planner, Binary::Subtract, planner.tensor(0), by_channel(planner.tensor(3)), out);
  add_binary(planner, Binary::Divide, out, by_channel(spread), out);
  if (planner.is_tensor(1)) add_binary(planner, Binary::Multiply, out, by_channel(planner.tensor(1)), out);
  if (planner.is_tensor(2)) add_binary(planner, Binary::Add, out, by_channel(planner.tensor(2)), out);
  return true;
}

/// As in ATen, the first of the largest, and a NaN counts as larger than all.
int64_t place_of_largest(std::span<const float> row) {
  std::size_t best = 0;
  for (std::size_t i = 1; i < row.size() && !std::isnan(row[best]); ++i) best = row[i] <= row[best] ? best : i;
  return static_cast<int64_t>(best);
}

double total(std::span<const float> row) { return std::accumulate(row.begin(), row.end(), 0.0); }

template <class Reduce>
bool add_reduction(Planner& planner, Reduce reduce) {
  using Result = std::invoke_result_t<Reduce, std::span<const float>>;
  if (planner.described().dtype != c10::CppTypeToScalarType<Result>::value) return false;
  const Operand in = as_contiguous(planner, planner.tensor(0), at::kFloat);
  planner.add([reduce, in = in.place, out = planner.result().place, width = in.sizes.back(),
               rows = in.numel() / in.sizes.back()](const Execution& execution) {
    for (int64_t row = 0; row < rows; ++row) {
      out.in<Result>(execution)[row] = reduce(std::span<const float>(in.in<float>(execution) + row * width, width));
    }
  });
  return true;
}

bool plan_softmax(Planner& planner, bool logarithm) {
  const Operand in = as_contiguous(planner, planner.tensor(0), at::kFloat);
  planner.add([softmax = dense_kernels()->softmax, in = in.place, out = planner.result().place, width = in.sizes.back(),
               rows = in.numel() / in.sizes.back(), logarithm](const Execution& execution) {
    softmax(in.in<float>(execution), out.in<float>(execution), rows, width, logarithm);
  });
  return true;
}

bool acts_on_last_dim(Planner& planner) {
  const Argument* dim = planner.call().find("dim");
  if (dim == nullptr || dim->ints.size() != 1) return false;
  const int64_t along = dim->ints[0].at(planner.sizes());
  return along == -1 || along == planner.tensor(0).dim() - 1;
}

}  // namespace

bool plan_rows(Planner& planner) {
  const Call& call = planner.call();
  const auto holds_floats = [&](ValueId value) { return planner.operand(value).dtype == at::kFloat; };
  if (call.results.size() != 1 || call.arguments.empty() || !planner.is_tensor(0) || planner.tensor(0).dim() == 0 ||
      !std::ranges::all_of(call.operands(), holds_floats)) {
    return false;
  }
  const std::string_view name = call.name();
  const bool has_kernels = dense_kernels() != nullptr && planner.described().dtype == at::kFloat;
  if (is_among(name, {"layer_norm", "rms_norm"})) return has_kernels && plan_norm(planner, name == "layer_norm");
  if (name == "batch_norm") return has_kernels && plan_batch_norm(planner);
  if (!acts_on_last_dim(planner)) return false;
  if (is_among(name, {"softmax", "log_softmax"})) return has_kernels && plan_softmax(planner, name == "log_softmax");
  using Row = std::span<const float>;
  if (name == "argmax") return add_reduction(planner, [](Row row) { return place_of_largest(row); });
  if (name == "amax") return add_reduction(planner, [](Row row) { return row[place_of_largest(row)]; });
  if (name == "sum") return add_reduction(planner, [](Row row) { return static_cast<float>(total(row)); });
  return name == "mean" && add_reduction(planner, [](Row row) {
           return static_cast<float>(total(row) / static_cast<double>(row.size()));
         });
}

}  // namespace tensordict::detail
