// Rotary positions, RMS norms, gates, grouped heads and the rest, against a reference that takes a head at a time.

#include <tensordict/models/modules.h>
#include <tensordict/nn/compile.h>

#include <cmath>
#include <numbers>
#include <random>

#include "support/errors.h"

namespace tensordict::transformer_options_test {
namespace {

using Options = TransformerOptions;

/// One sequence through a pre-norm model with an untied head, from its weights by name.
class PlainTransformer {
 public:
  PlainTransformer(const TensorDictModule& model, const Options& options)
      : weights_(model.named_parameters()), options_(options) {}

  at::Tensor logits(const at::Tensor& source, const at::Tensor& tokens) const {
    const at::Tensor memory = options_.encoder_layers > 0 ? stack("encoder", source, {}) : at::Tensor();
    return linear("head", stack("decoder", tokens, memory));
  }

 private:
  at::Tensor linear(const std::string& name, const at::Tensor& x) const {
    const at::Tensor product = x.matmul(weights_[name + ".weight"].t());
    return weights_.contains(name + ".bias") ? product + weights_[name + ".bias"] : product;
  }

  at::Tensor norm(const std::string& name, at::Tensor x) const {
    if (options_.norm == Options::Norm::Layer) x = x - x.mean(-1, true);
    x = x / ((x * x).mean(-1, true) + options_.norm_eps).sqrt();
    if (options_.norm_weights) x = x * weights_[name + ".weight"];
    return weights_.contains(name + ".bias") ? x + weights_[name + ".bias"] : x;
  }

  double rate(int64_t pair) const {
    const double plain = std::pow(options_.rotary_base, -2. * static_cast<double>(pair) / options_.head_width);
    const double wave = 2 * std::numbers::pi / plain;
    if (wave < options_.rotary_short_wave) return plain;
    if (wave > options_.rotary_long_wave) return plain / options_.rotary_stretch;
    const double share =
        (options_.rotary_long_wave / wave - 1) / (options_.rotary_long_wave / options_.rotary_short_wave - 1);
    return share * plain + (1 - share) * plain / options_.rotary_stretch;
  }

  /// Each pair is a complex number.
  at::Tensor turn(const at::Tensor& head) const {
    const int64_t half = options_.head_width / 2;
    std::vector<double> rates(half);
    for (int64_t pair = 0; pair < half; ++pair) rates[pair] = rate(pair);
    const at::Tensor angles = at::arange(head.size(0), at::kDouble).unsqueeze(1) * at::tensor(rates, at::kDouble);
    const at::Tensor turned =
        at::complex(head.slice(1, 0, half), head.slice(1, half)) * at::polar(at::ones_like(angles), angles);
    return at::cat({at::real(turned), at::imag(turned)}, 1);
  }

  at::Tensor attend(const std::string& name, const at::Tensor& x, const at::Tensor& memory, bool causal) const {
    const int64_t width = options_.head_width;
    const at::Tensor queries = linear(name + (memory.defined() ? ".query" : ".qkv"), x);
    const at::Tensor rest =
        memory.defined() ? linear(name + ".key_value", memory) : queries.slice(1, options_.heads * width);
    std::vector<at::Tensor> heads;
    for (int64_t head = 0; head < options_.heads; ++head) {
      const int64_t group = head * options_.kv_heads / options_.heads;
      at::Tensor query = queries.narrow(1, head * width, width);
      at::Tensor key = rest.narrow(1, group * width, width);
      if (options_.qk_norm) {
        query = norm(name + ".query_norm", query);
        key = norm(name + ".key_norm", key);
      }
      if (options_.positions == Options::Positions::Rotary && !memory.defined()) {
        query = turn(query);
        key = turn(key);
      }
      at::Tensor weights = (query.mm(key.t()) / std::sqrt(width)).exp();
      if (causal) weights = weights.tril();
      heads.push_back((weights / weights.sum(1, true)).mm(rest.narrow(1, (options_.kv_heads + group) * width, width)));
    }
    return linear(name + ".out", at::cat(heads, 1));
  }

  at::Tensor feed_forward(const std::string& name, const at::Tensor& x) const {
    const at::Tensor first = linear(name + (options_.gated ? ".gate" : ".up"), x);
    const at::Tensor active =
        options_.activation == Options::Activation::Silu ? first * first.sigmoid() : first * first * first.gt(0);
    return linear(name + ".down", options_.gated ? active * linear(name + ".up", x) : active);
  }

  at::Tensor stack(const std::string& name, const at::Tensor& tokens, const at::Tensor& memory) const {
    at::Tensor x = weights_[name + ".embedding.tokens.weight"].index({tokens});
    if (options_.embedding_norm) x = norm(name + ".embedding.norm", x);
    const bool decodes = name == "decoder";
    for (int64_t i = 0; i < (decodes ? options_.decoder_layers : options_.encoder_layers); ++i) {
      const std::string block = c10::str(name, '.', i, '.');
      x = x + attend(block + "attention", norm(block + "attention_norm", x), {}, decodes);
      if (memory.defined()) {
        x = x + attend(block + "cross_attention", norm(block + "cross_attention_norm", x), memory, false);
      }
      x = x + feed_forward(block + "feed_forward", norm(block + "feed_forward_norm", x));
    }
    return norm(name + ".norm", x);
  }

  torch::OrderedDict<std::string, at::Tensor> weights_;
  Options options_;
};

Options random_options(unsigned seed) {
  std::mt19937 random(seed);
  const auto flip = [&] { return random() % 2 == 0; };
  const auto up_to = [&](unsigned most) { return 1 + static_cast<int64_t>(random() % most); };
  Options options{.width = 10, .decoder_layers = 2, .hidden_width = 7, .vocab_size = 13, .tie_head = false};
  options.encoder_layers = flip() ? 1 : 0;
  options.kv_heads = up_to(2);
  options.heads = options.kv_heads * up_to(3);
  options.head_width = flip() ? 6 : 16;
  options.activation = flip() ? Options::Activation::Silu : Options::Activation::SquaredRelu;
  options.positions = seed % 4 != 0 ? Options::Positions::Rotary : Options::Positions::None;
  options.norm = flip() ? Options::Norm::Rms : Options::Norm::Layer;
  for (bool* option :
       {&options.bias, &options.gated, &options.norm_weights, &options.qk_norm, &options.embedding_norm}) {
    *option = flip();
  }
  options.rotary_base = 50;
  options.rotary_stretch = flip() ? 1 : 4;
  if (flip()) {
    options.rotary_short_wave = 10;
    options.rotary_long_wave = 40;
  }
  return options;
}

std::vector<std::string> names_ending(const TensorDictModule& model, const std::string& end) {
  std::vector<std::string> names = model.named_parameters().keys();
  std::erase_if(names, [&](const std::string& name) { return !name.ends_with(end); });
  return names;
}

TEST_CASE("any mix of the options gives the outputs and gradients of a plain reference") {
  for (unsigned seed = 0; seed < 24; ++seed) {
    CAPTURE(seed);
    at::manual_seed(seed);
    const Options options = random_options(seed);
    Transformer model(options, {.source_mask = std::nullopt});
    for (const at::Tensor& weight : model.parameters()) weight.detach().add_(at::randn_like(weight), 0.3);
    const ModulePtr exact = model.deep_copy();
    exact->to(at::kDouble);
    const TensorDict batch(
        {{"source", at::randint(13, {2, 5}, at::kLong)}, {"tokens", at::randint(13, {2, 9}, at::kLong)}}, {2});
    const at::Tensor wanted = PlainTransformer(*exact, options).logits(batch.get("source")[1], batch.get("tokens")[1]);
    const at::Tensor found = model.forward(batch.copy()).get("logits")[1];
    CHECK(found.to(at::kDouble).allclose(wanted, 1e-4, 1e-4));
    CHECK(exact->forward(batch.copy()).get("logits")[1].allclose(wanted, 1e-9, 1e-9));

    wanted.sin().mean().backward();
    found.sin().mean().backward();
    for (const auto& weight : exact->named_parameters()) {
      CAPTURE(weight.key());
      CHECK(model.named_parameters()[weight.key()].grad().to(at::kDouble).allclose(weight->grad(), 1e-3, 1e-4));
    }
    const at::NoGradGuard no_grad;
    CHECK(model.forward(batch.copy()).get("logits")[1].allclose(found, 1e-4, 1e-4));
  }
}

TEST_CASE("the options can be recorded for any batch and length") {
  for (const unsigned seed : {1U, 2U, 3U}) {
    at::manual_seed(seed);
    Options options = random_options(seed);
    options.encoder_layers = 0;
    options.decoder_layers = 1;
    options.init_std = 0.3;
    Transformer model(options);
    const auto compiled = compile(model, TensorDict({{"tokens", at::randint(13, {2, 6}, at::kLong)}}, {2}));
    const TensorDict other({{"tokens", at::randint(13, {3, 11}, at::kLong)}}, {3});
    CHECK(
        compiled->forward(other.copy()).get("logits").allclose(model.forward(other.copy()).get("logits"), 1e-4, 1e-4));
  }
}

TEST_CASE("each kind of layer can have a bias by itself") {
  const auto biases = [](const std::string& fields) {
    const std::string yaml = "{type: transformer, width: 8, decoder_layers: 1, gated: true, norm: rms, " + fields + "}";
    return c10::Join(" ", names_ending(*parse_module(yaml, {{"tokens", {{4}, at::kLong, 5}}}), "bias"));
  };
  CHECK(biases("bias: false, qkv_bias: true") == "decoder.0.attention.qkv.bias");
  CHECK(biases("qkv_bias: false, feed_forward_bias: false") == "decoder.0.attention.out.bias");
  CHECK(biases("bias: false, feed_forward_bias: true") ==
        "decoder.0.feed_forward.gate.bias decoder.0.feed_forward.up.bias decoder.0.feed_forward.down.bias");
}

TEST_CASE("zero_init zeroes the head and what writes to the residual stream, and nothing else") {
  at::manual_seed(0);
  const ModulePtr model = parse_module(
      "{type: transformer, width: 64, decoder_layers: 1, positions: rotary, norm: rms, norm_weights: false, qk_norm: "
      "true, embedding_norm: true, activation: squared_relu, bias: false, tie_head: false, zero_init: true, "
      "embedding_std: 1}",
      {{"tokens", {{4}, at::kLong, 65}}});
  REQUIRE(model->parameters().size() == 6);
  for (const auto& weight : model->named_parameters()) {
    const std::string& name = weight.key();
    CAPTURE(name);
    const bool zero = name == "head.weight" || name.ends_with("out.weight") || name.ends_with("down.weight");
    const double spread = zero ? 0 : name.ends_with("tokens.weight") ? 1 : 0.02;
    CHECK(std::abs(weight->square().mean().sqrt().item<double>() - spread) <= 0.05 * spread);
  }
}

TEST_CASE("blocks in YAML take the options, and compute what the Transformer does") {
  at::manual_seed(0);
  const Specs inputs{{"tokens", {{7}, at::kLong, 11}}};
  const std::string block =
      "heads: 6, kv_heads: 2, head_width: 4, positions: rotary, rotary_base: 30, rotary_stretch: 2, norm: rms, "
      "qk_norm: true, gated: true, activation: silu, bias: false, init_std: 0.3";
  const ModulePtr whole = parse_module(
      "{type: transformer, width: 8, decoder_layers: 2, tie_head: false, embedding_norm: true, " + block + "}", inputs);
  const ModulePtr parts = parse_module(
      "{type: sequential, modules: [{type: sequence_embedding, in_keys: [tokens], out_keys: [h], width: 8, positions: "
      "none, embedding_norm: true, norm: rms}, {type: decoder_block, in_keys: [h], out_keys: [h], repeat: 2, " +
          block +
          "}, {type: rms_norm, in_keys: [h]}, {type: linear, in_keys: [h], out_keys: [logits], out_features: 11, bias: "
          "false}]}",
      inputs);
  const std::vector<at::Tensor> weights = whole->parameters();
  REQUIRE(parts->parameters().size() == weights.size());
  for (std::size_t i = 0; i < weights.size(); ++i) parts->parameters()[i].detach().copy_(weights[i].detach());
  const TensorDict batch({{"tokens", at::randint(11, {2, 7}, at::kLong)}}, {2});
  CHECK(parts->forward(batch.copy()).get("logits").allclose(whole->forward(batch.copy()).get("logits"), 0, 1e-5));
}

TEST_CASE("options that do not fit together are named") {
  constexpr auto kRotary = Options::Positions::Rotary;
  CHECK_ERROR(ConfigError, "kv_heads (3) must divide heads (4)", Transformer({.kv_heads = 3}));
  CHECK_ERROR(ConfigError, "even head_width", Transformer({.positions = kRotary, .head_width = 5}));
  CHECK_ERROR(ConfigError, "rotary_short_wave", Transformer({.positions = kRotary, .rotary_long_wave = 9}));
  const Specs inputs{{"tokens", {{4}, at::kLong, 5}}, {"x", {{4, 8}}}, {"y", {{3, 8}}}};
  CHECK_ERROR(ConfigError, "kv_heads", parse_module("{type: transformer, kv_heads: 3}", inputs));
  CHECK_ERROR(ConfigError, "give them to the blocks",
              parse_module("{type: sequence_embedding, in_keys: [tokens], out_keys: [h], positions: rotary}", inputs));
  CHECK_ERROR(ConfigError, "second sequence",
              parse_module("{type: attention, in_keys: [x, y], out_keys: [h], positions: rotary}", inputs));
}

}  // namespace
}  // namespace tensordict::transformer_options_test
