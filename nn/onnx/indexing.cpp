// Reading and writing by position.

#include <tensordict/nn/onnx/site.h>

#include <algorithm>

namespace tensordict::detail::onnx {
namespace {

/// An index that ATen does not count from the end. ONNX would, so a negative one is put out of range.
Value from_start(const Site& site, Site::Place place) {
  const Value index = site.as(place, at::kLong);
  return site.is_constant(place) ? index
                                 : where(below(index, 0), index.number(std::numeric_limits<int32_t>::max()), index);
}

Value slice_with_step(const Site& site) {
  const Value x = site[0];
  const Value start = site.has("start") ? site.sizes("start") : x.ints(0);
  const Value end = site.has("end") ? site.sizes("end") : x.ints(kEnd);
  return op("Slice", {x, start, end, x.ints(site.axis("dim")), site.sizes("step")});
}

Value narrow(const Site& site) {
  const Value x = site[0];
  const int64_t axis = site.axis("dim");
  // In two steps, since a start from the end and the length may add up to 0.
  const bool from_first = site.is_constant("start") && site.ints("start")[0].offset == 0;
  return slice(from_first ? x : slice(x, axis, site.sizes("start"), x.ints(kEnd)), axis, x.ints(0),
               site.sizes("length"));
}

Value flip(const Site& site) {
  const Value x = site[0];
  const Axes axes = site.integers("dims");
  const Value back = x.ints(Axes(axes.size(), -1));
  return op("Slice", {x, back, x.ints(Axes(axes.size(), -kEnd)), x.ints(axes), back});
}

// ONNX Runtime has this for no other integers than int64.
Value triangle(const Site& site, int64_t upper) {
  const Value x = site.promoted(0);
  const Value wide = at::isFloatingType(x.dtype) ? x : x.to(at::kLong);
  return op("Trilu", {wide, site.as("diagonal", at::kLong)}, {{"upper", upper}}).to(x.dtype);
}

Value roll(const Site& site) {
  const Axes axes = site.integers("dims");
  if (axes.empty()) site.refuse("without dimensions");
  Value x = site[0];
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const Value size = gather(shape_of(x), 0, x.ints(axes[i]));
    x = gather(x, axes[i], op("Mod", {range(squeeze(size, {0})) - site.sizes({site.ints("shifts")[i]}), size}));
  }
  return x;
}

Value take_along(const Site& site) {
  const int64_t axis = site.axis("dim");
  const auto across = [&](const Value& x) { return shape_with(x, site.rank(), axis, axis + 1, x.ints(1)); };
  return op("GatherElements", {expand(site[0], across(site[1])), expand(site[1], across(site[0]))}, {{"axis", axis}});
}

Value scatter(const Site& site, const std::string& reduction) {
  const Value index = from_start(site, "index");
  const Value shape = shape_of(index);
  // The source may be larger than the index.
  const Value source = site.has("src")
                           ? op("Slice", {site.promoted("src"), index.ints(Axes(site.rank("index"), 0)), shape})
                           : expand(site.promoted("value"), shape);
  return op("ScatterElements", {site.promoted(0), index, source},
            {{"axis", site.axis("dim")}, {"reduction", reduction}});
}

/// The tensors of an advanced index.
struct Picks {
  explicit Picks(const Site& site) {
    const Values all = site.list("indices");
    for (int64_t axis = 0; axis < std::ssize(all); ++axis) {
      if (!all[axis].defined()) continue;
      axes.push_back(axis);
      tensors.push_back(all[axis]);
    }
    order = axes;
    for (const int64_t axis : axes_between(0, site.rank())) {
      if (std::ranges::count(axes, axis) == 0) order.push_back(axis);
    }
  }

  bool has_mask() const {
    return std::ranges::any_of(tensors, [](const Value& x) { return x.dtype == at::kBool || x.dtype == at::kByte; });
  }
  bool are_adjacent() const { return axes.back() - axes[0] + 1 == std::ssize(axes); }

  /// Broadcast together and stacked, as GatherND and ScatterND take them.
  Value coordinates() const {
    Value sum;
    for (const Value& x : tensors) sum = sum.defined() ? sum + x.to(at::kLong) : x.to(at::kLong);
    Values columns;
    for (const Value& x : tensors) columns.push_back(unsqueeze(expand(x.to(at::kLong), shape_of(sum)), {-1}));
    return concat(columns, -1);
  }

  Axes axes;
  Values tensors;
  Axes order;  // all dimensions, with the indexed ones first
};

Value index(const Site& site) {
  const Picks picks(site);
  if (picks.has_mask()) site.refuse("with a mask");
  if (picks.axes.size() == 1) return gather(site[0], picks.axes[0], picks.tensors[0]);
  const Value picked = op("GatherND", {transpose(site[0], picks.order), picks.coordinates()});
  if (!picks.are_adjacent()) return picked;
  // What adjacent indices give takes their place.
  const int64_t rank = site.result().dim();
  const int64_t made = rank - site.rank() + std::ssize(picks.axes);
  Axes order = axes_between(0, rank);
  std::rotate(order.begin(), order.begin() + made, order.begin() + made + picks.axes[0]);
  return transpose(picked, order);
}

Value index_put(const Site& site) {
  const Picks picks(site);
  const Value x = site.promoted(0);
  const Value values = site.promoted("values");
  const bool accumulate = site.flag("accumulate");
  if (!picks.are_adjacent() || picks.axes[0] != 0) site.refuse("unless its tensors index the first dimensions");
  if (picks.has_mask()) {
    if (picks.axes.size() > 1 || site.rank("values") > 0) site.refuse("with a mask, unless it sets one number");
    const int64_t covered = site.example("indices").toListRef()[0].toTensor().dim();
    const Value mask = unsqueeze(picks.tensors[0].to(at::kBool), axes_between(covered, site.rank()));
    return where(mask, accumulate ? x + values : values, x);
  }
  const Value coordinates = picks.coordinates();
  const Value updates = expand(values, shape_of(op("GatherND", {x, coordinates})));
  return op("ScatterND", {x, coordinates, updates}, {{"reduction", accumulate ? "add" : "none"}});
}

Value one_hot(const Site& site) {
  if (site.example("num_classes").toInt() < 0) site.refuse("without the number of classes");
  const Value classes = range(site.as("num_classes", at::kLong));
  // Looking each up refuses one that is out of range.
  return op("Equal", {unsqueeze(gather(classes, 0, from_start(site, 0)), {-1}), classes});
}

}  // namespace

void add_indexing(Table& table) {
  table.add({"slice"}, slice_with_step);
  table.add({"narrow"}, narrow);
  table.add({"select"},
            [](const Site& site) { return gather(site[0], site.axis("dim"), site.as("index", at::kLong)); });
  table.add({"index_select"}, [](const Site& site) {
    return gather(site[0], site.axis("dim"), unsqueeze(from_start(site, "index"), axes_between(site.rank("index"), 1)));
  });
  table.add({"embedding"}, [](const Site& site) { return gather(site["weight"], 0, from_start(site, "indices")); });
  table.add({"gather"}, [](const Site& site) {
    return op("GatherElements", {site[0], from_start(site, "index")}, {{"axis", site.axis("dim")}});
  });
  table.add({"take_along_dim"}, take_along);
  table.add({"scatter"}, [](const Site& site) {
    return scatter(site, !site.has("reduce") ? "none" : site.text("reduce") == "add" ? "add" : "mul");
  });
  table.add({"scatter_add"}, [](const Site& site) { return scatter(site, "add"); });
  table.add({"index"}, index);
  table.add({"index_put"}, index_put);
  table.add({"one_hot"}, one_hot);
  table.add({"flip"}, flip);
  table.add({"roll"}, roll);
  table.add({"tril"}, [](const Site& site) { return triangle(site, /*upper=*/0); });
  table.add({"triu"}, [](const Site& site) { return triangle(site, /*upper=*/1); });
}

}  // namespace tensordict::detail::onnx
