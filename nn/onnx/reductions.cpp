// Sums, extremes, moments and sorting along dimensions.

#include <tensordict/nn/onnx/site.h>

namespace tensordict::detail::onnx {
namespace {

/// None means all.
Axes reduced_axes(const Site& site) { return site.rank() == 0 ? Axes() : site.integers("dim"); }

Value reduce_as_asked(const Site& site, const char* type, const Value& x) {
  return reduce(type, x, reduced_axes(site), site.flag("keepdim"));
}

/// By its position, for the reason of `extreme_of_two`.
Value extreme_integer(const Site& site, const char* position, Value x) {
  const Axes given = reduced_axes(site);
  const Axes axes = given.empty() ? axes_between(0, site.rank()) : given;
  for (const int64_t axis : axes) x = op("GatherElements", {x, op(position, {x}, {{"axis", axis}})}, {{"axis", axis}});
  return site.flag("keepdim") ? x : squeeze(x, axes);
}

/// In ATen a NaN is the greatest and the least. ONNX leaves that open.
Value extreme_of(const Site& site, const char* type, const Value& x) {
  if (x.dtype == at::kLong)
    return extreme_integer(site, std::string_view(type) == "ReduceMax" ? "ArgMax" : "ArgMin", x);
  const Value result = reduce_as_asked(site, type, x);
  if (!x.is_floating()) return result;
  return where(any_along(is_nan(x), reduced_axes(site), site.flag("keepdim")), x.number(NAN), result);
}

Value position_of(const Site& site, const char* type) {
  const bool is_of_all = reduced_axes(site).empty();
  const Value x = is_of_all ? reshape(widened(site[0]), site[0].ints(-1)) : widened(site[0]);
  const int64_t axis = is_of_all ? 0 : site.axis("dim");
  const bool keep = !is_of_all && site.flag("keepdim");
  const Attributes along{{"axis", axis}, {"keepdims", keep}};
  Value position = op(type, {x}, along);
  if (x.is_floating()) {
    position = where(any_along(is_nan(x), {axis}, keep), op("ArgMax", {widened(is_nan(x))}, along), position);
  }
  return unsqueeze(position, axes_between(0, is_of_all ? site.result().dim() : 0));
}

/// Less the greatest, unless that is infinite.
Value log_sum_exp(const Site& site) {
  const Value x = site.promoted(0);
  const auto shift = [&](bool keep) {
    const Value greatest = reduce("ReduceMax", x, reduced_axes(site), keep);
    return where(is_finite(greatest), greatest, x.number(0));
  };
  return op("Log", {reduce_as_asked(site, "ReduceSum", op("Exp", {x - shift(true)}))}) + shift(site.flag("keepdim"));
}

/// Of two tensors, of all elements, or along a dimension with the positions.
Values extreme(const Site& site, const std::string& which) {
  if (site.has("other")) return {extreme_of_two(which, site.promoted(0), site.promoted(1))};
  Values results{extreme_of(site, ("Reduce" + which).c_str(), site.promoted(0))};
  if (site.has("dim")) results.push_back(position_of(site, ("Arg" + which).c_str()));
  return results;
}

Value variance(const Site& site) {
  const Value x = site.promoted(0);
  const Axes axes = reduced_axes(site);
  const Value shape = axes.empty() ? shape_of(x) : gather(shape_of(x), 0, x.ints(axes));
  const double correction = site.has("unbiased") ? site.real("unbiased") : site.real("correction", 1);
  const Value count = reduce("ReduceProd", shape, {}, false).to(x.dtype) + -correction;
  return reduce_as_asked(site, "ReduceSumSquare", x - reduce("ReduceMean", x, axes, true)) /
         op("Max", {count, x.number(0)});
}

Value vector_norm(const Site& site) {
  const Value x = site.promoted(0);
  const double order = site.real(1, 2);
  if (order == 1 || order == 2) return reduce_as_asked(site, order == 1 ? "ReduceL1" : "ReduceL2", x);
  const Value size = op("Abs", {x});
  if (std::isinf(order)) return extreme_of(site, order > 0 ? "ReduceMax" : "ReduceMin", size);
  if (order == 0) return reduce_as_asked(site, "ReduceSum", (!equals(x, 0)).to(x.dtype));
  return op("Pow", {reduce_as_asked(site, "ReduceSum", op("Pow", {size, x.number(order)})), x.number(1 / order)});
}

Value cosine_similarity(const Site& site) {
  const Axes axes = site.integers("dim");
  const Value shape = shape_of(site.promoted(0) + site.promoted(1));
  const auto unit = [&](int position) {
    const Value x = expand(site.promoted(position), shape);
    return x / op("Max", {reduce("ReduceL2", x, axes, true), site.promoted("eps")});
  };
  return reduce("ReduceSum", unit(0) * unit(1), axes, false);
}

Values top(const Site& site, const Value& count, bool largest) {
  const Value x = widened(site[0]);
  const Attributes order{{"axis", site.axis("dim")}, {"largest", largest}};
  if (!x.is_floating()) return multiple_op("TopK", 2, {x, count}, order);
  // In ATen a NaN comes after infinity. A float64 has room for both above any narrower number.
  constexpr double kGreatest = std::numeric_limits<double>::max();
  const Value wide = x.to(at::kDouble);
  const Value keys =
      where(is_nan(wide), wide.number(kInfinity), where(equals(wide, kInfinity), wide.number(kGreatest), wide));
  const Value places = multiple_op("TopK", 2, {keys, count}, order)[1];
  return {op("GatherElements", {x, places}, {{"axis", site.axis("dim")}}), places};
}

Values sorted(const Site& site) {
  const int64_t axis = site.axis("dim");
  return top(site, shape_of(site[0], axis, axis + 1), site.flag("descending"));
}

}  // namespace

void add_reductions(Table& table) {
  table.add_each({{"sum", "ReduceSum"}, {"mean", "ReduceMean"}, {"prod", "ReduceProd"}},
                 [](const Site& site, const char* type) { return reduce_as_asked(site, type, site.promoted(0)); });
  table.add_each({{"amax", "ReduceMax"}, {"amin", "ReduceMin"}},
                 [](const Site& site, const char* type) { return extreme_of(site, type, site.promoted(0)); });
  table.add({"logsumexp"}, log_sum_exp);
  table.add_each({{"any", "ReduceMax"}, {"all", "ReduceMin"}}, [](const Site& site, const char* type) {
    const Value truths = site.as(0, at::kBool);
    // Only for these does an empty list mean no dimension.
    return site.has("dim") && site.integers("dim").empty() ? truths : reduce_as_asked(site, type, widened(truths));
  });
  table.add_each({{"argmax", "ArgMax"}, {"argmin", "ArgMin"}}, position_of);
  table.add({"max"}, [](const Site& site) { return extreme(site, "Max"); });
  table.add({"min"}, [](const Site& site) { return extreme(site, "Min"); });
  table.add({"var"}, variance);
  table.add({"std"}, [](const Site& site) { return op("Sqrt", {variance(site)}); });
  table.add({"norm", "linalg_vector_norm"}, vector_norm);
  table.add({"cosine_similarity"}, cosine_similarity);
  table.add({"cumsum"}, [](const Site& site) { return op("CumSum", {site.promoted(0), site.as("dim", at::kLong)}); });
  table.add({"topk"}, [](const Site& site) { return top(site, site.sizes("k"), site.flag("largest")); });
  table.add({"sort"}, sorted);
  table.add({"argsort"}, [](const Site& site) { return sorted(site)[1]; });
}

}  // namespace tensordict::detail::onnx
