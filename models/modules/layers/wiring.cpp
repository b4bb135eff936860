// Types that reshape and join entries.

#include <tensordict/core/support/message.h>
#include <tensordict/models/modules/layers/layers.h>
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

/// A dimension of a feature shape of `rank`, counted from the end so that it holds for any batch.
int64_t get_dim(const Config& config, const std::string& field, int64_t fallback, int64_t rank) {
  const auto dim = config.get<int64_t>(field, fallback);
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
  const int64_t rank = std::ssize(config.input_shape(0));
  if (rank == 0) return make_unary(keys, "flatten", [](const at::Tensor& x) { return x.unsqueeze(-1); });
  const int64_t start = get_dim(config, "start_dim", 0, rank);
  const int64_t end = get_dim(config, "end_dim", -1, rank);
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
  registry.add_module("flatten", build_flatten);
  registry.add_module("residual", build_residual);
  registry.add_module("cast", [](const ModuleConfig& config) {
    const auto dtype = config.get<at::ScalarType>("dtype", at::kFloat);
    return make_unary(unary_keys(config), "cast", [dtype](const at::Tensor& x) { return x.to(dtype); });
  });
  registry.add_module("concat", [](const ModuleConfig& config) {
    const Keys in = several_inputs(config);
    const int64_t rank = std::max<int64_t>(std::ssize(config.input_shape(0)), 1);
    return make_cloneable<Concat>(in, one_output(config), get_dim(config, "dim", -1, rank));
  });
  registry.add_module("add", [](const ModuleConfig& config) {
    return make_cloneable<Add>(several_inputs(config), one_output(config));
  });
}

}  // namespace tensordict::detail
