// Layers that act on the last dimension.

#include <tensordict/core/support/memory.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/modules/layers/layers.h>
#include <tensordict/nn/linear.h>
#include <tensordict/nn/make_module.h>

namespace tensordict::detail {
namespace {

struct NormOptions {
  bool rms;
  int64_t width;
  double eps;
  bool bias;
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
  Embedding(const UnaryKeys& keys, int64_t count, int64_t width)
      : TensorDictModule(keys.in, keys.out), weight_(register_parameter("weight", torch::randn({count, width}))) {}
  bool pure() const override { return true; }

 private:
  void compute(TensorDict& td) override {
    td.set(out_keys()[0], at::embedding(weight_, td.get(in_keys()[0]).to(at::kLong)));
  }
  std::string label() const override { return "Embedding(" + c10::Join(", ", weight_.sizes()) + ")"; }

  at::Tensor weight_;
};

ModulePtr build_norm(const ModuleConfig& config, bool rms) {
  const UnaryKeys keys = unary_keys(config);
  return make_cloneable<Norm>(keys, NormOptions{.rms = rms,
                                                .width = float_width(config),
                                                .eps = config.get_within("eps", 1e-5, 0, 1),
                                                .bias = !rms && config.get<bool>("bias", true)});
}

ModulePtr build_embedding(const ModuleConfig& config) {
  const UnaryKeys keys = unary_keys(config);
  const Spec& input = config.input(0);
  if (!at::isIntegralType(input.dtype, /*includeBool=*/true)) {
    config.fail("in_keys", quote_key(keys.in[0]) + " must hold integers; list a table's column in data.categories");
  }
  if (!config.has("num_embeddings")) {
    constexpr const char* kRemedy = "; list a table's column of codes in data.categories";
    if (input.classes == 0) {
      config.fail(c10::str("missing field \"num_embeddings\", since ", quote_key(keys.in[0]),
                           " is not known to count from 0", kRemedy));
    }
    constexpr int64_t kMany = 1 << 20;
    const auto row_bytes = static_cast<double>(config.get_count("embedding_dim")) * sizeof(float);
    try {
      if (input.classes > kMany) check_memory(static_cast<double>(input.classes) * row_bytes);
    } catch (const ConfigError& error) {
      config.fail("in_keys", c10::str(quote_key(keys.in[0]), " has numbers up to ", input.classes - 1,
                                      ", and with a vector for each ", error.what(), kRemedy));
    }
  }
  const int64_t count = input.classes > 0 ? config.get_count("num_embeddings", input.classes, input.classes)
                                          : config.get_count("num_embeddings");
  return make_cloneable<Embedding>(keys, count, config.get_count("embedding_dim"));
}

}  // namespace

void register_dense(Registry& registry) {
  registry.add_module("linear", [](const ModuleConfig& config) {
    const UnaryKeys keys = unary_keys(config);
    const int64_t in_features = float_width(config);
    return make_module(
        std::make_shared<Linear>(in_features, config.get_count("out_features"), config.get<bool>("bias", true)),
        keys.in, keys.out);
  });
  registry.add_module("mlp", [](const ModuleConfig& config) {
    const UnaryKeys keys = unary_keys(config);
    return make_mlp(config, keys.in[0], keys.out[0], config.get_count("out_features"),
                    config.get<bool>("activate_last", false));
  });
  registry.add_module("layer_norm", [](const ModuleConfig& config) { return build_norm(config, /*rms=*/false); });
  registry.add_module("rms_norm", [](const ModuleConfig& config) { return build_norm(config, /*rms=*/true); });
  registry.add_module("dropout", [](const ModuleConfig& config) {
    return make_cloneable<Dropout>(unary_keys(config), config.get_within("p", 0.5, 0, 1));
  });
  registry.add_module("embedding", build_embedding);
}

}  // namespace tensordict::detail
