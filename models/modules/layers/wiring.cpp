// Types that reshape and join entries.

#include <tensordict/core/support/message.h>
#include <tensordict/models/modules/layers/features.h>
#include <tensordict/nn/support/module_access.h>

#include <algorithm>

namespace tensordict::detail {
namespace {

class Add : public TensorDictModule {
 public:
  Add(Keys in_keys, Keys out_keys) : TensorDictModule(std::move(in_keys), std::move(out_keys)) {}
  bool pure() const override { return true; }

 private:
  void compute(TensorDict& td) override {
    at::Tensor sum = td.get(in_keys()[0]);
    for (std::size_t i = 1; i < in_keys().size(); ++i) {
      at::Tensor term = td.get(in_keys()[i]);
      // Features broadcast against features, never against the batch.
      while (term.dim() < sum.dim()) term = term.unsqueeze(td.dim());
      while (sum.dim() < term.dim()) sum = sum.unsqueeze(td.dim());
      sum = sum + term;
    }
    td.set(out_keys()[0], sum);
  }
};

Keys with_first(const Key& first, Keys keys) {
  std::erase(keys, first);
  keys.insert(keys.begin(), first);
  return keys;
}

class Residual : public TensorDictModule {
 public:
  Residual(const UnaryKeys& keys, const ModulePtr& inner)
      : TensorDictModule(with_first(keys.in[0], inner->in_keys()), with_first(keys.out[0], inner->out_keys()),
                         inner->optional_keys()),
        inner_(register_module(inner_name_, inner)) {}
  bool pure() const override { return inner_->pure(); }

 private:
  void compute(TensorDict& td) override {
    const at::Tensor skip = td.get(in_keys()[0]);
    ModuleAccess::run(*inner_, td, &inner_name_);
    const at::Tensor branch = td.get(out_keys()[0]);
    if (branch.sizes() != skip.sizes()) {
      fail<ShapeError>("the module gave shape ", branch.sizes(), ", which cannot be added to its input's ",
                       skip.sizes());
    }
    td.set(out_keys()[0], skip + branch);
  }

  std::string inner_name_ = "module";
  ModulePtr inner_;
};

struct WiringOptions {
  int64_t start_dim = 0;
  int64_t end_dim = -1;
  int64_t dim = -1;
  at::ScalarType dtype = at::kFloat;
};

Fields flatten_fields(WiringOptions& o) {
  return {Field("start_dim", o.start_dim, "The first to merge, counted without the batch."),
          Field("end_dim", o.end_dim, "The last.")};
}
Fields concat_fields(WiringOptions& o) {
  return {Field("dim", o.dim, "The dimension to join along, counted without the batch.")};
}
Fields cast_fields(WiringOptions& o) { return {Field("dtype", o.dtype, "A PyTorch dtype's name.")}; }

/// A dimension of a feature shape of `rank`, counted from the end so that it holds for any batch.
int64_t from_end(const Config& config, const std::string& field, int64_t dim, int64_t rank) {
  if (dim < -rank || dim >= rank) {
    config.fail(field, c10::str(field, " is ", dim, ", but the input has ", rank, " feature dimensions"));
  }
  return dim < 0 ? dim : dim - rank;
}

Keys several_inputs(const ModuleConfig& config) {
  Keys keys = config.in_keys();
  if (keys.size() < 2) config.fail("in_keys", "in_keys must have two keys or more");
  return keys;
}

Keys one_output(const ModuleConfig& config) {
  return expect_keys(config, "out_keys", config.out_keys(), {1}, "[output]");
}

ModulePtr build_flatten(const ModuleConfig& config) {
  const UnaryKeys keys = unary_keys(config);
  if (is_nested(config, keys.in[0])) return make_features(config, keys.in, keys.out[0]);
  const int64_t rank = std::ssize(config.input_shape(0));
  if (rank == 0) return make_unary(keys, "flatten", [](const at::Tensor& x) { return x.unsqueeze(-1); });
  const WiringOptions o = read_fields(config, flatten_fields);
  const int64_t start = from_end(config, "start_dim", o.start_dim, rank);
  const int64_t end = from_end(config, "end_dim", o.end_dim, rank);
  if (start > end) config.fail("start_dim", "start_dim comes after end_dim");
  return make_unary(keys, "flatten", [start, end](const at::Tensor& x) { return x.flatten(start, end); });
}

ModulePtr build_residual(const ModuleConfig& config) {
  const UnaryKeys keys = unary_keys(config);
  const ModulePtr inner = config.build(config.child("module"));
  if (std::ranges::count(inner->out_keys(), keys.out[0]) == 0) {
    config.fail("module", c10::str("the module must write the residual's out key ", quote_key(keys.out[0]),
                                   ", but writes ", list_names(dotted_names(inner->out_keys()))));
  }
  return make_cloneable<Residual>(keys, inner);
}

ModulePtr build_cast(const ModuleConfig& config) {
  const at::ScalarType dtype = read_fields(config, cast_fields).dtype;
  return make_unary(unary_keys(config), "cast", [dtype](const at::Tensor& x) { return x.to(dtype); });
}

ModulePtr build_concat(const ModuleConfig& config) {
  const Keys in = several_inputs(config);
  const int64_t rank = std::max<int64_t>(std::ssize(config.input_shape(0)), 1);
  return make_cloneable<Concat>(in, one_output(config),
                                from_end(config, "dim", read_fields(config, concat_fields).dim, rank));
}

ModulePtr build_add(const ModuleConfig& config) {
  return make_cloneable<Add>(several_inputs(config), one_output(config));
}

}  // namespace

void Concat::compute(TensorDict& td) {
  std::vector<at::Tensor> parts;
  for (const Key& key : in_keys()) {
    const at::Tensor part = td.get(key);
    parts.push_back(part.dim() == td.dim() ? part.unsqueeze(-1) : part);
  }
  td.set(out_keys()[0], at::cat(parts, dim_));
}

void register_wiring(Registry& registry) {
  registry.add_module(
      "flatten", build_flatten,
      {"Merges feature dimensions, never the batch. One number becomes a vector of one, and a nested entry [one "
       "vector](configs.md#observations).",
       flatten_fields, "inputs: {board: {shape: [2, 3, 3]}}\nmodel: {type: flatten, in_keys: [board]}"});
  registry.add_module("cast", build_cast,
                      {"Converts an entry to another dtype.", cast_fields,
                       "inputs: {pixels: {shape: [3, 32, 32], dtype: uint8}}\nmodel: {type: cast, in_keys: [pixels]}"});
  registry.add_module(
      "residual", build_residual,
      {"Runs a module, and adds the in key's earlier value to what the module wrote at the out key.",
       {Field("module", "Writes the out key, in the input's shape. Its weights are under `module`.").required()},
       "inputs: {x: {shape: [8]}}\nmodel: {type: residual, in_keys: [x], module: {type: mlp, in_keys: [x], hidden: "
       "[32], out_features: 8}}"});
  registry.add_module("concat", build_concat,
                      {"Joins two or more entries into one, and takes shape `[]` as `[1]`.", concat_fields,
                       "inputs: {obs: {shape: [4]}, reward: {shape: []}}\nmodel: {type: concat, in_keys: [obs, "
                       "reward], out_keys: [features]}"});
  registry.add_module(
      "add", build_add,
      {"Sums two or more entries into one. Features broadcast against features.",
       {},
       "inputs: {obs: {shape: [4]}, goal: {shape: [4]}}\nmodel: {type: add, in_keys: [obs, goal], out_keys: [sum]}"});
}

}  // namespace tensordict::detail
