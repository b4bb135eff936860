// Reshaping, joining, splitting and padding. A size that the call does not give is read when the network runs.

#include <tensordict/nn/onnx/site.h>

#include <ATen/ATen.h>

#include <algorithm>
#include <array>

namespace tensordict::detail::onnx {
namespace {

Value permute(const Site& site) {
  if (site.rank() < 2) return site[0];
  // Each dimension's size is its number, so the sizes afterwards are the order.
  return transpose(site[0], site.applied_to(at::empty(axes_between(0, site.rank()))).sizes().vec());
}

Value flatten(const Site& site) {
  const Value x = site[0];
  if (site.rank() == 0) return unsqueeze(x, {0});
  const int64_t start = site.axis("start_dim");
  const int64_t end = site.axis("end_dim") + 1;
  if (start == 1 && end == site.rank()) return op("Flatten", {x});
  return reshape(x, shape_with(x, site.rank(), start, end, reduce("ReduceProd", shape_of(x, start, end), {}, true)));
}

Value squeeze_ones(const Site& site) {
  if (site.rank() == 0) return site[0];
  const at::Tensor example = site.example(0).toTensor();
  Axes axes = site.has("dim") ? site.integers("dim") : axes_between(0, site.rank());
  std::erase_if(axes, [&](int64_t axis) { return example.size(axis) != 1; });
  return squeeze(site[0], axes);
}

Value expand_to_sizes(const Site& site) {
  std::vector<SymbolicInt> sizes = site.ints("size");
  // A size that stays is -1 in ATen and 1 in ONNX.
  for (SymbolicInt& size : sizes) {
    if (size.symbols.empty() && size.offset == -1) size.offset = 1;
  }
  return expand(site[0], site.sizes(sizes));
}

Values broadcast_together(const Site& site) {
  Values tensors = site.list(0);
  Value frame = site.constant(at::zeros({}));
  for (const Value& tensor : tensors) frame = expand(frame, shape_of(tensor));
  for (Value& tensor : tensors) tensor = expand(tensor, shape_of(frame));
  return tensors;
}

Value tile(const Site& site) {
  std::vector<SymbolicInt> repeats = site.ints(1);
  const int64_t rank = site.result().dim();
  repeats.insert(repeats.begin(), rank - repeats.size(), {.offset = 1});
  return op("Tile", {unsqueeze(site.promoted(0), axes_between(0, rank - site.rank())), site.sizes(repeats)});
}

Value repeat_each(const Site& site) {
  const int64_t axis = site.axis("dim");
  const Value repeats = site.sizes("repeats");
  const Value positions = range(squeeze(shape_of(site[0], axis, axis + 1) * repeats, {0}));
  return gather(site[0], axis, positions / repeats);
}

Values parts_to_join(const Site& site) {
  Values parts = site.list(0);
  for (Value& part : parts) part = part.to(site.result().scalar_type());
  return parts;
}

Value join(const Site& site) {
  const std::vector<at::Tensor> examples = site.example(0).toTensorVector();
  Values parts = parts_to_join(site);
  // ATen passes over an empty vector among parts of any rank.
  for (auto i = std::ssize(parts) - 1; i >= 0; --i) {
    if (examples[i].dim() != site.result().dim()) parts.erase(parts.begin() + i);
  }
  return concat(parts, site.integer("dim"));
}

Value stack(const Site& site) {
  Values parts = parts_to_join(site);
  for (Value& part : parts) part = unsqueeze(part, site.integers("dim"));
  return concat(parts, site.integer("dim"));
}

Values chunk(const Site& site) {
  const std::size_t count = site.result_count();
  return multiple_op("Split", count, {site[0]}, {{"axis", site.axis("dim")}, {"num_outputs", count}});
}

Values split(const Site& site) {
  const Value x = site[0];
  const Value size = site.sizes(1);
  const int64_t axis = site.axis("dim");
  if (site.kind(1) == Argument::Kind::Ints) {
    return multiple_op("Split", site.result_count(), {x, size}, {{"axis", axis}});
  }
  Values parts;
  for (int64_t i = 0; std::cmp_less(i, site.result_count()); ++i) {
    parts.push_back(slice(x, axis, size * x.ints(i), size * x.ints(i + 1)));
  }
  return parts;
}

Values split_at(const Site& site) {
  if (site.kind(1) != Argument::Kind::Ints) site.refuse("into a number of parts");
  std::vector<SymbolicInt> cuts = site.ints(1);
  cuts.insert(cuts.begin(), {.offset = 0});
  cuts.push_back({.offset = kEnd});
  Values parts;
  for (std::size_t i = 1; i < cuts.size(); ++i) {
    parts.push_back(slice(site[0], site.axis("dim"), site.sizes({cuts[i - 1]}), site.sizes({cuts[i]})));
  }
  return parts;
}

Values unbind(const Site& site) {
  Values parts;
  for (int64_t i = 0; std::cmp_less(i, site.result_count()); ++i) {
    parts.push_back(gather(site[0], site.axis("dim"), site.constant(at::scalar_tensor(i, at::kLong))));
  }
  return parts;
}

Value shuffle_pixels(const Site& site) {
  if (site.rank() != 4) site.refuse("without one batch dimension");
  const Value x = site.promoted(0);
  const int64_t factor = site.integer(1);
  if (site.has("upscale_factor")) return op("DepthToSpace", {x}, {{"blocksize", factor}, {"mode", "CRD"}});
  // ONNX's SpaceToDepth has the channels in another order.
  const Value side = x.ints(factor), height = shape_of(x, 2, 3) / side, width = shape_of(x, 3) / side;
  const Value blocks = reshape(x, concat({shape_of(x, 0, 2), height, side, width, side}));
  return reshape(transpose(blocks, {0, 1, 3, 5, 2, 4}),
                 concat({shape_of(x, 0, 1), shape_of(x, 1, 2) * side * side, height, width}));
}

Value differences(const Site& site) {
  const int64_t axis = site.axis("dim");
  if (site.result().scalar_type() == at::kBool) site.refuse("for bool");
  Values parts{site.promoted(0)};
  if (site.has("prepend")) parts.insert(parts.begin(), site.promoted("prepend"));
  if (site.has("append")) parts.push_back(site.promoted("append"));
  Value x = concat(parts, axis);
  for (int64_t i = 0; i < site.integer("n"); ++i) {
    x = slice(x, axis, x.ints(1), x.ints(kEnd)) - slice(x, axis, x.ints(0), x.ints(-1));
  }
  return x;
}

/// Pads one dimension by reading each place from where `mode` says.
Value pad_by_places(const Value& x, int64_t axis, const Value& before, const Value& after, std::string_view mode) {
  const Value size = shape_of(x, axis, axis + 1);
  const Value last = size + -1;
  const Value place = range(squeeze(before + size + after, {0})) - before;
  if (mode == "circular") return gather(x, axis, op("Mod", {place, size}));
  if (mode == "reflect") return gather(x, axis, last - op("Abs", {last - op("Abs", {place})}));
  return gather(x, axis, op("Min", {op("Max", {place, place.number(0)}), last}));
}

Value pad_in_mode(const Site& site, const char* mode) {
  // ATen gives pairs from the last dimension back, and ONNX all the starts and then all the ends.
  const std::vector<SymbolicInt>& pairs = site.ints(1);
  const int64_t rank = site.rank();
  const std::string_view name = mode;
  const bool crops = std::ranges::any_of(site.example(1).toIntVector(), [](int64_t size) { return size < 0; });
  if (name == "circular" && crops) site.refuse("in circular mode with a negative size");
  // Opset 18 has no circular mode, and runtimes crop before they reflect.
  if (name == "circular" || (crops && name != "constant")) {
    Value x = site[0];
    for (int64_t i = 0; i < std::ssize(pairs); i += 2) {
      x = pad_by_places(x, rank - 1 - i / 2, site.sizes({pairs[i]}), site.sizes({pairs[i + 1]}), name);
    }
    return x;
  }
  std::vector<SymbolicInt> margins(2 * rank);
  for (int64_t i = 0; i < std::ssize(pairs); ++i) margins[i % 2 * rank + rank - 1 - i / 2] = pairs[i];
  return op("Pad", {site.promoted(0), site.sizes(margins), site.has("value") ? site.promoted("value") : Value()},
            {{"mode", name == "replicate" ? "edge" : name}});
}

/// What `torch::nn::functional::pad` calls.
Value pad_by_number(const Site& site) {
  constexpr std::array kModes{"reflect", "replicate", "circular", "constant"};  // as in at::padding_mode
  return pad_in_mode(site, kModes.at(site.integer("mode")));
}

}  // namespace

void add_shapes(Table& table) {
  table.add({"alias", "clone", "contiguous", "detach", "lift_fresh", "lift_fresh_copy", "to", "_to_copy", "type_as"},
            [](const Site& site) { return site[0]; });
  table.add({"reshape"}, [](const Site& site) { return reshape(site[0], site.sizes("shape")); });
  table.add({"reshape_as", "view_as"}, [](const Site& site) { return reshape(site[0], shape_of(site[1])); });
  table.add({"flatten"}, flatten);
  table.add({"unflatten"}, [](const Site& site) {
    const int64_t axis = site.axis("dim");
    return reshape(site[0], shape_with(site[0], site.rank(), axis, axis + 1, site.sizes("sizes")));
  });
  table.add({"squeeze"}, squeeze_ones);
  table.add({"unsqueeze"}, [](const Site& site) { return unsqueeze(site[0], site.integers("dim")); });
  table.add({"permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "t", "mT", "numpy_T"}, permute);
  table.add({"expand", "broadcast_to"}, expand_to_sizes);
  table.add({"expand_as"}, [](const Site& site) { return expand(site[0], shape_of(site[1])); });
  table.add({"broadcast_tensors"}, broadcast_together);
  table.add({"repeat", "tile"}, tile);
  table.add({"repeat_interleave"}, repeat_each);
  table.add({"cat", "concat", "concatenate"}, join);
  table.add({"stack"}, stack);
  table.add({"chunk", "unsafe_chunk"}, chunk);
  table.add({"split", "split_with_sizes"}, split);
  table.add({"tensor_split"}, split_at);
  table.add({"unbind"}, unbind);
  table.add({"pixel_shuffle", "pixel_unshuffle"}, shuffle_pixels);
  table.add({"diff"}, differences);
  table.add({"pad"}, [](const Site& site) { return pad_in_mode(site, site.text("mode").c_str()); });
  table.add({"_pad_enum"}, pad_by_number);
  table.add_each({{"constant_pad_nd", "constant"},
                  {"_pad_circular", "circular"},
                  {"reflection_pad1d", "reflect"},
                  {"reflection_pad2d", "reflect"},
                  {"reflection_pad3d", "reflect"},
                  {"replication_pad1d", "replicate"},
                  {"replication_pad2d", "replicate"},
                  {"replication_pad3d", "replicate"}},
                 pad_in_mode);
}

}  // namespace tensordict::detail::onnx
