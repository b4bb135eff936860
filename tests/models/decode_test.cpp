// The key-value cache in pipelines, and the choice and delivery of tokens.

#include <tensordict/models/modules.h>
#include <tensordict/models/transformer/decode.h>
#include <tensordict/nn/make_module.h>
#include <tensordict/nn/sequential.h>

#include <ATen/CPUGeneratorImpl.h>

#include "support/errors.h"

namespace tensordict::decode_test {
namespace {

constexpr int64_t kNewTokens = 12;

/// `steps` read `tokens` and write `h`, from which the logits follow. `lengths` gets that of each pass.
ModulePtr pipeline(const std::string& steps, std::vector<int64_t>& lengths) {
  at::manual_seed(0);
  const ModulePtr body =
      parse_module("{type: sequential, modules: [" + steps +
                       ", {type: linear, in_keys: [h], out_keys: [logits], out_features: 13}]}",
                   {{"tokens", {{2}, at::kLong, 13}}, {"real", {{2}, at::kBool}}, {"source", {{4, 8}}}});
  for (const at::Tensor& weight : body->parameters()) weight.detach().add_(at::randn_like(weight), 0.5);
  const auto note = [&lengths](const at::Tensor& logits) {
    lengths.push_back(logits.size(1));
    return logits;
  };
  return std::make_shared<SequentialTensorDict>(body, make_module(note, {"logits"}, {"logits"}));
}

TensorDict three_prompts() {
  return TensorDict({{"tokens", at::randint(13, {3, 3}, at::kLong)},
                     {"real", at::arange(3) >= at::arange(3).unsqueeze(1)},
                     {"source", at::randn({3, 4, 8})}},
                    {3});
}

at::Tensor by_whole_passes(TensorDictModule& model, const TensorDict& prompt, int64_t context,
                           int64_t count = kNewTokens) {
  at::Tensor text = prompt.get("tokens");
  at::Tensor real = prompt.get("real");
  for (int64_t i = 0; i < count; ++i) {
    TensorDict td = prompt.copy();
    td.set("tokens", text.slice(1, -context)).set("real", real.slice(1, -context));
    text = at::cat({text, model.forward(td).get("logits").select(1, -1).argmax(-1, true)}, 1);
    real = at::cat({real, at::ones({3, 1}, at::kBool)}, 1);
  }
  return text.slice(1, 3);
}

const std::string kEmbedding = "{type: sequence_embedding, in_keys: [tokens], out_keys: [h], width: 8, context: 99}, ";
const std::string kBlock = "{type: decoder_block, name: block, in_keys: [h], out_keys: [h], heads: 2}";

TEST_CASE("a pipeline of blocks runs on one token at a time, and gives what whole passes give") {
  const std::vector<std::string> pipelines{
      kEmbedding + kBlock + ", {type: shared, module: block}, {type: layer_norm, in_keys: [h]}",
      ("{type: embedding, in_keys: [tokens], out_keys: [h], embedding_dim: 8}, {type: decoder_block, in_keys: [h], "
       "out_keys: [h], positions: rotary, kv_heads: 2, qk_norm: true, norm: rms, gated: true, repeat: 2}"),
      kEmbedding +
          "{type: residual, in_keys: [h], module: {type: attention, in_keys: [h], out_keys: [h], causal: true}}, "
          "{type: mlp, in_keys: [h], hidden: [9], out_features: 8}, "
          "{type: attention, in_keys: [h, source], out_keys: [h], kv_heads: 1}",
      kEmbedding + "{type: encoder_block, in_keys: [source], out_keys: [source]}, " +
          "{type: decoder_block, in_keys: [h, source], out_keys: [h]}",
      ("{type: sequence_embedding, in_keys: [tokens, real], out_keys: [h], width: 8, context: 99}, "
       "{type: decoder_block, in_keys: [h, real], out_keys: [h]}"),
      ("{type: transformer, in_keys: [source, tokens], out_keys: [h], width: 8, encoder_layers: 1, decoder_layers: 1, "
       "context: 99}")};
  for (const std::string& steps : pipelines) {
    INFO(steps);
    std::vector<int64_t> lengths;
    const ModulePtr model = pipeline(steps, lengths);
    const TensorDict prompt = three_prompts();
    const at::Tensor wanted = by_whole_passes(*model, prompt, 99);
    CHECK(decode(*model, prompt, {.max_tokens = kNewTokens}).equal(wanted));
    CHECK(std::count(lengths.end() - (kNewTokens - 1), lengths.end(), 1) == kNewTokens - 1);
  }
}

TEST_CASE("a pipeline with a step that looks at other positions gets no cache, and the right tokens") {
  for (const char* step :
       {"{type: gru, in_keys: [h], out_keys: [h], hidden_size: 8}",
        "{type: encoder_block, in_keys: [h], out_keys: [h]}", "{type: attention, in_keys: [h], out_keys: [h]}",
        "{type: tanh, in_keys: [h], out_keys: [m]}, {type: decoder_block, in_keys: [h, m], "
        "out_keys: [h]}"}) {
    INFO(step);
    std::vector<int64_t> lengths;
    const ModulePtr model = pipeline(c10::str(kEmbedding, kBlock, ", ", step), lengths);
    const TensorDict prompt = three_prompts();
    const at::Tensor wanted = by_whole_passes(*model, prompt, 99);
    CHECK(decode(*model, prompt, {.max_tokens = kNewTokens}).equal(wanted));
    CHECK(lengths.back() == 3 + kNewTokens - 1);
  }
}

TEST_CASE("a module that mixes positions only in a long text ends the use of the cache") {
  at::manual_seed(0);
  const ModulePtr body = parse_module(R"({type: sequential, modules: [
      {type: sequence_embedding, in_keys: [tokens], out_keys: [h], width: 8, context: 200},
      {type: decoder_block, in_keys: [h], out_keys: [h], heads: 2},
      {type: linear, in_keys: [h], out_keys: [logits], out_features: 13}]})",
                                      {{"tokens", {{2}, at::kLong, 13}}});
  const auto late = [](const at::Tensor& logits) { return logits.size(1) > 140 ? -logits : logits; };
  SequentialTensorDict model(body, make_module(late, {"logits"}, {"logits"}));
  const TensorDict prompt = three_prompts();
  CHECK(decode(model, prompt, {.max_tokens = 145}).equal(by_whole_passes(model, prompt, 200, 145)));
}

TEST_CASE("the cache grows with the text, and starts anew where the window slides") {
  constexpr int64_t kContext = 99;
  std::vector<int64_t> lengths;
  const ModulePtr model = pipeline(kEmbedding + kBlock, lengths);
  const TensorDict prompt = three_prompts();
  std::vector<at::Tensor> passes;
  const auto keep = [&](const at::Tensor& logits) {
    if (logits.size(0) == prompt.size(0)) passes.push_back(logits);  // A trial of the cache has one row.
    return logits;
  };
  SequentialTensorDict watched(model, make_module(keep, {"logits"}, {"logits"}));
  // Greedy decoding soon repeats one token, whatever came before it, so these are drawn and the logits are compared.
  const at::Tensor made = decode(watched, prompt, {.max_tokens = 105, .temperature = 10});
  const at::Tensor text = at::cat({prompt.get("tokens"), made}, 1);
  REQUIRE(passes.size() == 105);
  for (int64_t length = 3; const at::Tensor& logits : passes) {
    CAPTURE(length);
    CHECK(logits.size(1) == (length == 3 ? 3 : length <= kContext ? 1 : kContext));
    const TensorDict whole({{"tokens", text.slice(1, 0, length++).slice(1, -kContext)}}, {3});
    CHECK(logits.select(1, -1).allclose(model->forward(whole).get("logits").select(1, -1), 1e-3, 1e-3));
  }
}

TEST_CASE("top_p samples among the likeliest tokens that add up to it") {
  const ModulePtr fixed = make_module(
      [](const at::Tensor& tokens) {
        return at::tensor({0.1F, 0.4F, 0.2F, 0.3F}).log().expand({tokens.size(0), tokens.size(1), 4});
      },
      {"tokens"}, {"logits"});
  const TensorDict prompt({{"tokens", at::zeros({5000, 1}, at::kLong)}}, {5000});
  const auto shares = [&](double top_p) {
    const DecodeOptions options{
        .max_tokens = 2, .temperature = 1, .generator = at::detail::createCPUGenerator(1), .top_p = top_p};
    return at::bincount(decode(*fixed, prompt, options).flatten(), {}, 4) / 10000.;
  };
  CHECK(at::allclose(shares(0.6), at::tensor({0.F, 4.F, 0.F, 3.F}) / 7, 0, 0.02));
  CHECK(at::allclose(shares(0.75), at::tensor({0.F, 4.F, 2.F, 3.F}) / 9, 0, 0.02));
  CHECK(shares(0)[1].item<double>() == 1);
  CHECK_ERROR(ConfigError, "top_p", shares(1.5));
}

TEST_CASE("each token is handed over before the next is computed") {
  std::vector<int64_t> events;
  const ModulePtr counter = make_module(
      [&](const at::Tensor& tokens) {
        events.push_back(-1);
        return at::one_hot(tokens + 1, 20).to(at::kFloat);
      },
      {"tokens"}, {"logits"});
  decode(*counter, TensorDict({{"tokens", at::tensor({2, 4}).view({2, 1})}}, {2}),
         {.stop_token = 5, .on_token = [&](int64_t row, int64_t token) { events.push_back(100 * row + token); }});
  CHECK(events == std::vector<int64_t>{-1, 3, 105, -1, 4, -1, 5});
}

}  // namespace
}  // namespace tensordict::decode_test
