// Sums, extremes, moments and sorting along dimensions.

#include <tensordict/nn/onnx/site.h>

namespace tensordict::detail::onnx {
namespace {

/// None means all.
Axes reduced_axes(const Site& site) { return site.rank() == 0 ? Axes() : site.integers("dim"); }

Value reduce_as_asked(const Site& site, const char* type, const Value& x) {
  return reduce(type, x, reduced_axes(site), site.flag("keepdim"));
}

Value position_of(const Site& site, const char* type) {
  const Value x = widened(site[0]);
  const bool keep = site.flag("keepdim");
  if (!reduced_axes(site).empty()) return op(type, {x}, {{"axis", site.axis("dim")}, {"keepdims", keep}});
  const Value position = op(type, {reshape(x, x.ints(-1))}, {{"keepdims", 0}});
  return unsqueeze(position, axes_between(0, site.result().dim()));
}

/// Of two tensors, of all elements, or along a dimension with the positions.
Values extreme(const Site& site, const std::string& which) {
  if (site.has("other")) return {op(which, {site.promoted(0), site.promoted(1)})};
  Values results{reduce_as_asked(site, ("Reduce" + which).c_str(), site.promoted(0))};
  if (site.has("dim")) results.push_back(position_of(site, ("Arg" + which).c_str()));
  return results;
}

Value variance(const Site& site) {
  const Value x = site.promoted(0);
  const Axes axes = reduced_axes(site);
  const Value shape = axes.empty() ? shape_of(x) : gather(shape_of(x), 0, x.ints(axes));
  const double correction = site.has("unbiased") ? site.real("unbiased") : site.real("correction", 1);
  const Value count = reduce("ReduceProd", shape, {}, false).to(x.dtype) + -correction;
  return reduce_as_asked(site, "ReduceSumSquare", x - reduce("ReduceMean", x, axes, true)) / count;
}

Value vector_norm(const Site& site) {
  const Value x = site.promoted(0);
  const double order = site.real(1, 2);
  if (order == 1 || order == 2) return reduce_as_asked(site, order == 1 ? "ReduceL1" : "ReduceL2", x);
  const Value size = op("Abs", {x});
  if (std::isinf(order)) return reduce_as_asked(site, order > 0 ? "ReduceMax" : "ReduceMin", size);
  if (order == 0) return reduce_as_asked(site, "ReduceSum", op("Sign", {size}));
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
  return multiple_op("TopK", 2, {widened(site[0]), count}, {{"axis", site.axis("dim")}, {"largest", largest}});
}

Values sorted(const Site& site) {
  const int64_t axis = site.axis("dim");
  return top(site, shape_of(site[0], axis, axis + 1), site.flag("descending"));
}

}  // namespace

void add_reductions(Table& table) {
  table.add_each({{"sum", "ReduceSum"},
                  {"mean", "ReduceMean"},
                  {"prod", "ReduceProd"},
                  {"amax", "ReduceMax"},
                  {"amin", "ReduceMin"},
                  {"logsumexp", "ReduceLogSumExp"}},
                 [](const Site& site, const char* type) { return reduce_as_asked(site, type, site.promoted(0)); });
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
