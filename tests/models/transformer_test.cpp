#include <tensordict/core/io.h>
#include <tensordict/core/ops.h>
#include <tensordict/models/transformer.h>
#include <tensordict/models/transformer/decode.h>
#include <tensordict/nn/make_module.h>
#include <tensordict/nn/sequential.h>
#include <tensordict/nn/state.h>

#include <ATen/CPUGeneratorImpl.h>

#include <cmath>
#include <limits>

#include "support/errors.h"

namespace tensordict::transformer_test {
namespace {

using Options = TransformerOptions;

// Large initial weights, so that every input has a visible effect.
Options small(int64_t encoder_layers, int64_t decoder_layers) {
  at::manual_seed(0);
  return {.width = 16,
          .heads = 2,
          .encoder_layers = encoder_layers,
          .decoder_layers = decoder_layers,
          .vocab_size = 13,
          .context = 8,
          .tie_head = false,
          .init_std = 0.4};
}

at::Tensor random_tokens(at::IntArrayRef sizes) { return at::randint(13, sizes, at::kLong); }
at::Tensor logits_of(TensorDictModule& model, const TensorDict& td) { return model.forward(td.copy()).get("logits"); }
bool close(const at::Tensor& a, const at::Tensor& b) {
  return a.sizes() == b.sizes() && at::allclose(a, b, 1e-4, 1e-4);
}

// Three rows whose sources have 5, 2 and 4 real tokens.
TensorDict translation_batch(int64_t length) {
  return TensorDict({{"source", random_tokens({3, 5})},
                     {"source_mask", at::arange(5) < at::tensor({5, 2, 4}).unsqueeze(1)},
                     {"tokens", random_tokens({3, length})}},
                    {3});
}

TEST_CASE("outputs and gradients match PyTorch's encoder and decoder on the same weights") {
  for (const bool pre_norm : {true, false}) {
    const std::string name = pre_norm ? "pre_norm" : "post_norm";
    const TensorDict fixture =
        load("tests/fixtures/transformer/" + name + ".safetensors").flatten_keys().unflatten_keys();
    Transformer model({.width = 8,
                       .heads = 2,
                       .encoder_layers = 2,
                       .decoder_layers = 2,
                       .hidden_width = 12,
                       .vocab_size = 11,
                       .context = 6,
                       .source_features = 3,
                       .source_context = 5,
                       .tie_head = pre_norm,
                       .pre_norm = pre_norm,
                       .activation = pre_norm ? Options::Activation::Gelu : Options::Activation::Relu});
    load_state_dict(model, fixture.get_tensordict("weights"));
    const at::Tensor logits = logits_of(model, TensorDict(fixture.get_tensordict("input").items(), {3}));
    CHECK(close(logits, fixture.get("logits")));
    logits.sin().sum().backward();
    for (const auto& parameter : model.named_parameters()) {
      CAPTURE(name, parameter.key());
      CHECK(close(parameter.value().grad(), fixture.get(Key::from_dotted("grads." + parameter.key()))));
    }
  }
}

TEST_CASE("at a size that takes the tuned kernels, gradients match those of ATen in float64") {
  at::manual_seed(0);
  Transformer model(
      {.width = 64, .heads = 2, .encoder_layers = 1, .decoder_layers = 1, .vocab_size = 13, .init_std = 0.1});
  const ModulePtr plain = model.deep_copy();
  plain->to(at::kDouble);
  const TensorDict batch = translation_batch(100);
  logits_of(model, batch).sin().mean().backward();
  logits_of(*plain, batch).sin().mean().backward();
  for (const auto& parameter : plain->named_parameters()) {
    CAPTURE(parameter.key());
    CHECK(at::allclose(model.named_parameters()[parameter.key()].grad().to(at::kDouble), parameter.value().grad(), 1e-4,
                       1e-6));
  }
}

TEST_CASE("the character GPT has nanoGPT's size and initial spread") {
  at::manual_seed(0);
  const Transformer model({.width = 128, .heads = 4, .vocab_size = 65, .context = 64, .bias = false});
  int64_t count = 0;
  for (const auto& parameter : model.named_parameters()) {
    count += parameter.value().numel();
    if (parameter.value().dim() == 1) continue;
    const bool residual = parameter.key().ends_with("out.weight") || parameter.key().ends_with("down.weight");
    CAPTURE(parameter.key());
    CHECK(std::abs(parameter.value().std().item<double>() / (residual ? 0.02 / std::sqrt(8) : 0.02) - 1) < 0.03);
  }
  CHECK(count == 804'096);
}

TEST_CASE("a position sees no later token, whatever the kind of positions") {
  for (const auto positions : {Options::Positions::Learned, Options::Positions::Sinusoidal, Options::Positions::None}) {
    Options options = small(0, 2);
    options.positions = positions;
    Transformer model(options);
    const at::Tensor tokens = random_tokens({2, 8});
    const at::Tensor whole = logits_of(model, TensorDict({{"tokens", tokens}}, {2}));
    CHECK(close(logits_of(model, TensorDict({{"tokens", tokens.narrow(1, 0, 3)}}, {2})), whole.narrow(1, 0, 3)));
    const at::Tensor same = logits_of(model, TensorDict({{"tokens", at::ones({2}, at::kLong)}}, {}));
    CHECK(close(same[0], same[1]) == (positions == Options::Positions::None));
  }
}

TEST_CASE("padding has no effect, whatever it holds") {
  Transformer model(small(2, 2), {.tokens_mask = "tokens_mask"});
  TensorDict batch = translation_batch(4);
  const at::Tensor real = at::tensor({0, 1, 0, 1}).to(at::kBool).expand({3, 4});
  batch.set("tokens_mask", real);
  const at::Tensor expected = logits_of(model, batch);

  batch.set("source", batch.get("source").masked_fill(~batch.get("source_mask"), -1));
  CHECK(logits_of(model, batch).equal(expected));
  TensorDict cut = batch.index({1});
  cut.set("source", cut.get("source").narrow(0, 0, 2)).set("source_mask", at::ones({2}, at::kBool));
  CHECK(close(logits_of(model, cut), expected[1]));

  // What a padded position adds before the mask acts is its position's vector.
  model.named_parameters()["decoder.embedding.positions.weight"].detach()[2].normal_();
  const at::Tensor changed = logits_of(model, batch);
  CHECK(close(changed.index({real}), expected.index({real})));
  CHECK(!close(changed, expected));
}

TEST_CASE("pooling reads the real positions, and a row of nothing but padding stays finite") {
  for (const auto pool : {Options::Pool::Last, Options::Pool::Mean}) {
    Options options = small(2, 0);
    options.source_features = 3;
    options.out_features = 9;
    Transformer each(options, {.source_mask = std::nullopt});
    options.pool = pool;
    Transformer pooled(options);
    load_state_dict(pooled, state_dict(each));

    const at::Tensor mask = at::arange(5) < at::tensor({3, 0}).unsqueeze(1);
    const at::Tensor source =
        at::randn({2, 5, 3}).masked_fill(~mask.unsqueeze(-1), std::numeric_limits<float>::quiet_NaN());
    const at::Tensor got = logits_of(pooled, TensorDict({{"source", source}, {"source_mask", mask}}, {2}));
    const at::Tensor alone = logits_of(each, TensorDict({{"source", source[0].narrow(0, 0, 3)}}, {}));
    CHECK(close(got[0], pool == Options::Pool::Last ? alone[2] : alone.mean(0)));
    got.sum().backward();
    for (const at::Tensor& parameter : pooled.parameters()) CHECK(parameter.grad().isfinite().all().item<bool>());
  }
}

TEST_CASE("a Transformer takes any batch shape, adds only its output, and clones") {
  Transformer model(small(1, 1));
  const TensorDict batch = translation_batch(4);
  const at::Tensor expected = logits_of(model, batch);
  CHECK(close(logits_of(model, batch.expand({2, 3})), expected.expand({2, 3, 4, 13})));
  CHECK(logits_of(model, batch.index({at::indexing::Slice(0, 0)})).sizes().equals({0, 4, 13}));
  CHECK(model.forward(batch.copy()).keys() == Keys{"source", "source_mask", "tokens", "logits"});
  const ModulePtr copy = model.deep_copy();
  model.parameters()[0].detach().zero_();
  CHECK(logits_of(*copy, batch).equal(expected));
}

TEST_CASE("dropout acts in training, and neither in evaluation nor in decoding") {
  Options options = small(1, 1);
  options.dropout = 0.3;
  Transformer model(options);
  const TensorDict batch = translation_batch(2);
  CHECK(!logits_of(model, batch).equal(logits_of(model, batch)));
  const at::Tensor decoded = decode(model, batch, {.max_tokens = 5});
  CHECK(model.is_training());
  model.eval();
  CHECK(logits_of(model, batch).equal(logits_of(model, batch)));
  CHECK(decode(model, batch, {.max_tokens = 5}).equal(decoded));
}

TEST_CASE("bad options and inputs are named") {
  CHECK_ERROR(ConfigError, "heads (3) must divide the width (16)", Transformer({.width = 16, .heads = 3}));
  CHECK_ERROR(ConfigError, "encoder_layers", Transformer({.decoder_layers = 0}));
  Transformer model(small(1, 1));
  const auto with = [&](const Key& key, const at::Tensor& value) {
    return model.forward(translation_batch(2).set(key, value));
  };
  CHECK_ERROR(ShapeError, "length 9", with("tokens", random_tokens({3, 9})));
  CHECK_ERROR(ShapeError, "[length]", with("tokens", random_tokens({3})));
  CHECK_ERROR(IndexError, "holds 13", with("tokens", at::full({3, 2}, 13, at::kLong)));
  CHECK_ERROR(TypeError, "integer tokens", with("tokens", at::ones({3, 2})));
  CHECK_ERROR(TypeError, "must be bool", with("source_mask", at::ones({3, 5})));
  CHECK_ERROR(ShapeError, "[3, 4]", with("source_mask", at::ones({3, 4}, at::kBool)));
  CHECK_ERROR(ShapeError, "at least one token", decode(model, translation_batch(0)));
  CHECK_ERROR(ConfigError, "temperature", decode(model, translation_batch(1), {.temperature = -1}));
}

TEST_CASE("decoding, cached or not, equals running the model on the latest window for each token") {
  for (const int64_t encoder_layers : {0, 2}) {
    for (const int64_t length : {1, 3, 11}) {
      CAPTURE(encoder_layers, length);
      Options options = small(encoder_layers, 2);
      options.pre_norm = length != 3;
      options.positions = length == 3 ? Options::Positions::Sinusoidal : Options::Positions::Learned;
      const auto model = std::make_shared<Transformer>(options);
      const TensorDict prompt = translation_batch(length);
      at::Tensor text = prompt.get("tokens");
      for (int i = 0; i < 12; ++i) {
        const at::Tensor logits = logits_of(*model, prompt.copy().set("tokens", text.slice(1, -8)));
        text = at::cat({text, logits.select(1, -1).argmax(-1, true)}, 1);
      }
      SequentialTensorDict longer(model,
                                  make_module([](const at::Tensor& x) { return x * 2; }, {"logits"}, {"logits"}));
      CHECK(decode(*model, prompt, {.max_tokens = 12}).equal(text.slice(1, length)));
      CHECK(decode(longer, prompt, {.max_tokens = 12}).equal(text.slice(1, length)));
    }
  }
}

TEST_CASE("the stop token ends a row and fills it") {
  const ModulePtr counter = make_module(
      [](const at::Tensor& tokens) { return at::one_hot(tokens + 1, 20).to(at::kFloat); }, {"tokens"}, {"logits"});
  const TensorDict prompt({{"tokens", at::tensor({1, 4}).view({2, 1})}}, {2});
  CHECK(decode(*counter, prompt, {.max_tokens = 9, .stop_token = 5})
            .equal(at::tensor({2, 3, 4, 5, 5, 5, 5, 5}, at::kLong).view({2, 4})));
}

TEST_CASE("sampling follows the tempered distribution of the top k, and repeats with its generator") {
  const ModulePtr fixed = make_module(
      [](const at::Tensor& tokens) {
        return at::tensor({0.1F, 0.4F, 0.2F, 0.3F}).log().expand({tokens.size(0), tokens.size(1), 4});
      },
      {"tokens"}, {"logits"});
  const TensorDict prompt({{"tokens", at::zeros({5000, 1}, at::kLong)}}, {5000});
  const auto sample = [&](double temperature) {
    return decode(
        *fixed, prompt,
        {.max_tokens = 2, .temperature = temperature, .top_k = 3, .generator = at::detail::createCPUGenerator(1)});
  };
  const at::Tensor shares = at::bincount(sample(0.5).flatten()) / 10000.;
  CHECK(at::allclose(shares, at::tensor({0.F, 16.F, 4.F, 9.F}) / 29, 0, 0.02));
  CHECK(sample(0.5).equal(sample(0.5)));
  CHECK(sample(1e-300).eq(1).all().item<bool>());
}

}  // namespace
}  // namespace tensordict::transformer_test
