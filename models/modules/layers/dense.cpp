// Layers that act on the last dimension.

#include <tensordict/core/support/memory.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/modules/layers/features.h>
#include <tensordict/nn/linear.h>
#include <tensordict/nn/make_module.h>

#include <numbers>

namespace tensordict::detail {
namespace {

struct NormOptions {
  bool rms = false;
  int64_t width = 0;
  double eps = 1e-5;
  bool bias = !rms;
};

class Norm : public TensorDictModule {
 public:
  Norm(const UnaryKeys& keys, const NormOptions& options)
      : TensorDictModule(keys.in, keys.out),
        options_(options),
        weight_(register_parameter("weight", torch::ones({options.width}))),
        bias_(options.bias ? register_parameter("bias", torch::zeros({options.width})) : at::Tensor()) {}
  bool pure() const override { return true; }

 private:
  void compute(TensorDict& td) override {
    const at::Tensor x = td.get(in_keys()[0]);
    td.set(out_keys()[0], options_.rms ? at::rms_norm(x, {options_.width}, weight_, options_.eps)
                                       : at::layer_norm(x, {options_.width}, weight_, bias_, options_.eps));
  }
  std::string label() const override { return c10::str(options_.rms ? "RMSNorm(" : "LayerNorm(", options_.width, ")"); }

  NormOptions options_;
  at::Tensor weight_;
  at::Tensor bias_;
};

class Dropout : public TensorDictModule {
 public:
  Dropout(const UnaryKeys& keys, double rate) : TensorDictModule(keys.in, keys.out), rate_(rate) {}
  bool pure() const override { return true; }

 private:
  void compute(TensorDict& td) override {
    td.set(out_keys()[0], at::dropout(td.get(in_keys()[0]), rate_, is_training()));
  }

  double rate_;
};

class Embedding : public TensorDictModule {
 public:
  Embedding(const UnaryKeys& keys, int64_t count, int64_t width, double spread)
      : TensorDictModule(keys.in, keys.out),
        weight_(register_parameter("weight", torch::randn({count, width}).mul_(spread))) {}
  bool pure() const override { return true; }

 private:
  void compute(TensorDict& td) override {
    td.set(out_keys()[0], at::embedding(weight_, td.get(in_keys()[0]).to(at::kLong)));
  }
  std::string label() const override { return "Embedding(" + c10::Join(", ", weight_.sizes()) + ")"; }

  at::Tensor weight_;
};

struct LinearOptions {
  int64_t out_features = 0;
  bool bias = true;
};

Fields linear_fields(LinearOptions& o) {
  return {Field("out_features", o.out_features, "The output's width.").required().at_least(1), inferred_width(),
          Field("bias", o.bias, "")};
}

ModulePtr build_linear(const ModuleConfig& config) {
  const UnaryKeys keys = unary_keys(config);
  const VectorInput input(config, keys.out[0]);
  const auto [out_features, bias] = read_fields(config, linear_fields);
  return input.feeding(
      make_module(std::make_shared<Linear>(input.width(), out_features, bias), Keys{input.key()}, keys.out));
}

struct MlpTypeOptions {
  MlpOptions net{};
  std::string init = "uniform";
};

Fields mlp_type_fields(MlpTypeOptions& o) { return mlp_fields(o.net) + Fields{init_field(o.init)}; }

ModulePtr build_mlp(const ModuleConfig& config) {
  const UnaryKeys keys = unary_keys(config);
  const VectorInput input(config, keys.out[0]);
  const MlpTypeOptions o = read_fields(config, mlp_type_fields, {{input.width()}});
  const ModulePtr net = std::make_shared<Mlp>(input.key(), keys.out[0], o.net);
  initialize_layers(*net, o.init, o.net.activate_last ? std::numbers::sqrt2 : 1);
  return input.feeding(net);
}

Fields norm_fields(NormOptions& o) {
  const Fields fields{Field("eps", o.eps, "").within(0, 1), inferred_width()};
  return o.rms ? fields : fields + Fields{Field("bias", o.bias, "")};
}

template <bool kRms>
ModulePtr build_norm(const ModuleConfig& config) {
  const UnaryKeys keys = unary_keys(config);
  return make_cloneable<Norm>(keys, read_fields(config, norm_fields, {kRms, float_width(config)}));
}

struct DropoutOptions {
  double p = 0.5;
};

Fields dropout_fields(DropoutOptions& o) { return {Field("p", o.p, "The share that is zeroed.").within(0, 1)}; }

ModulePtr build_dropout(const ModuleConfig& config) {
  return make_cloneable<Dropout>(unary_keys(config), read_fields(config, dropout_fields).p);
}

struct EmbeddingOptions {
  int64_t count = 0;
  int64_t width = 0;
  double spread = 1;
};

Fields lookup_fields(EmbeddingOptions& o) {
  return {Field("embedding_dim", o.width, "The vectors' width.").required().at_least(1),
          Field("num_embeddings", o.count, "How many vectors there are.")
              .at_least(std::max(static_cast<double>(o.count), 1.0))
              .otherwise("the input's `classes`"),
          Field("init_std", o.spread, "The deviation of the vectors at the start.").at_least(0)};
}

ModulePtr build_embedding(const ModuleConfig& config) {
  const UnaryKeys keys = unary_keys(config);
  const Spec& input = config.input(0);
  if (!at::isIntegralType(input.dtype, /*includeBool=*/true)) {
    config.fail("in_keys", quote_key(keys.in[0]) + " must hold integers; list a table's column in data.categories");
  }
  const auto [count, width, spread] = read_fields(config, lookup_fields, {input.classes});
  if (!config.has("num_embeddings")) {
    constexpr const char* kRemedy = "; list a table's column of codes in data.categories";
    if (input.classes == 0) {
      config.fail(c10::str("missing field \"num_embeddings\", since ", quote_key(keys.in[0]),
                           " is not known to count from 0", kRemedy));
    }
    constexpr int64_t kMany = 1 << 20;
    const auto row_bytes = static_cast<double>(width) * sizeof(float);
    try {
      if (input.classes > kMany) check_memory(static_cast<double>(input.classes) * row_bytes);
    } catch (const ConfigError& error) {
      config.fail("in_keys", c10::str(quote_key(keys.in[0]), " has numbers up to ", input.classes - 1,
                                      ", and with a vector for each ", error.what(), kRemedy));
    }
  }
  return make_cloneable<Embedding>(keys, count, width, spread);
}

}  // namespace

void register_dense(Registry& registry) {
  registry.add_module(
      "linear", build_linear,
      {"`x @ weight.T + bias` on the last dimension.", linear_fields,
       "inputs: {obs: {shape: [4]}}\nmodel: {type: linear, in_keys: [obs], out_keys: [hidden], out_features: 8}"});
  registry.add_module("mlp", build_mlp,
                      {"Linear layers with an activation between them. They are named as in a Python `nn.Sequential`: "
                       "`0.weight`, `2.weight`.",
                       mlp_type_fields,
                       "inputs: {obs: {shape: [4]}}\nmodel: {type: mlp, in_keys: [obs], out_keys: [value], hidden: "
                       "[64, 64], out_features: 1}"});
  const char* const norm = "Normalise the last dimension, and scale it by a learnt `weight`.";
  registry.add_module(
      "layer_norm", build_norm<false>,
      {norm, norm_fields, "inputs: {hidden: {shape: [8]}}\nmodel: {type: layer_norm, in_keys: [hidden]}"});
  registry.add_module("rms_norm", build_norm<true>, {norm, {norm_fields, {.rms = true}}});
  registry.add_module("dropout", build_dropout,
                      {"Zeroes random elements in training.", dropout_fields,
                       "inputs: {hidden: {shape: [8]}}\nmodel: {type: dropout, in_keys: [hidden], p: 0.1}"});
  registry.add_module(
      "embedding", build_embedding,
      {"Replaces each integer by a learnt vector.", lookup_fields,
       "inputs: {tokens: {shape: [16], classes: 100}}\nmodel: {type: embedding, in_keys: [tokens], embedding_dim: 8}"});
}

}  // namespace tensordict::detail
