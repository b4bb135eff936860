#include <tensordict/models/registry.h>
#include <tensordict/models/transformer.h>

#include "support/errors.h"
#include "support/files.h"

namespace tensordict::transformer_types_test {
namespace {

ModulePtr build(const std::string& model) {
  const testing::TempDir dir;
  return load_pipeline(dir.write("config.yaml", R"(inputs:
  tokens: {shape: [6], dtype: int64, classes: 11}
  ids: {shape: [6], dtype: int64}
  source: {shape: [4, 3]}
  source_mask: {shape: [4], dtype: bool}
  x: {shape: [5, 8]}
model: )" + model));
}

TEST_CASE("the transformer type infers its keys and sizes") {
  const ModulePtr model = build("{type: transformer, width: 8, heads: 2, encoder_layers: 1, decoder_layers: 1}");
  CHECK(model->in_keys() == Keys{"source", "source_mask", "tokens"});
  CHECK(model->out_keys() == Keys{"logits"});
  const Transformer stated({.width = 8,
                            .heads = 2,
                            .encoder_layers = 1,
                            .decoder_layers = 1,
                            .vocab_size = 11,
                            .context = 6,
                            .source_features = 3,
                            .source_context = 4});
  REQUIRE(model->named_parameters().keys() == stated.named_parameters().keys());
  for (const auto& parameter : stated.named_parameters()) {
    CHECK(model->named_parameters()[parameter.key()].sizes() == parameter.value().sizes());
  }
}

TEST_CASE("wiring mistakes in the Transformer's types are config errors") {
  CHECK_ERROR(ConfigError, "vocab_size must be given", build("{type: transformer, in_keys: [ids]}"));
  CHECK_ERROR(ConfigError, "needs 11", build("{type: transformer, vocab_size: 5}"));
  CHECK_ERROR(ConfigError, "needs 6", build("{type: transformer, context: 5}"));
  CHECK_ERROR(ConfigError, "must divide", build("{type: transformer, heads: 3}"));
  CHECK_ERROR(ConfigError, "2 sequences", build("{type: transformer, encoder_layers: 1, in_keys: [tokens]}"));
  CHECK_ERROR(ConfigError, "must follow", build("{type: attention, in_keys: [source_mask, x], out_keys: [y]}"));
  CHECK_ERROR(ConfigError, "must be floats", build("{type: encoder_block, in_keys: [tokens], out_keys: [y]}"));
  CHECK_ERROR(ConfigError, "causal", build("{type: attention, in_keys: [x, source], out_keys: [y], causal: true}"));
}

TEST_CASE("attention to a second sequence of another width ignores its padding") {
  at::manual_seed(0);
  const ModulePtr model = build("{type: attention, in_keys: [x, source, source_mask], out_keys: [y], init_std: 1}");
  const TensorDict td({{"x", at::randn({5, 8})}, {"source", at::randn({4, 3})}, {"source_mask", at::arange(4) < 3}},
                      {});
  const at::Tensor before = model->forward(td).get("y");
  td.get("source")[3].add_(5);
  CHECK(model->deep_copy()->forward(td).get("y").equal(before));
  td.get("source")[2].add_(5);
  CHECK(!at::allclose(model->forward(td).get("y"), before));
}

TEST_CASE("the block-by-block config computes what the Transformer does, and every weight gets a gradient") {
  at::manual_seed(0);
  const ModulePtr blocks = load_pipeline("configs/transformer_blocks.yaml");
  Transformer whole({.width = 32,
                     .heads = 2,
                     .encoder_layers = 6,
                     .decoder_layers = 6,
                     .features = 6,
                     .context = 10,
                     .source_features = 5,
                     .source_context = 3,
                     .out_features = 6},
                    {.source_mask = std::nullopt, .tokens = "target"});
  const std::vector<at::Tensor> parameters = blocks->parameters();
  const std::vector<at::Tensor> counterparts = whole.parameters();
  REQUIRE(parameters.size() == counterparts.size());
  for (std::size_t i = 0; i < parameters.size(); ++i) counterparts[i].detach().copy_(parameters[i].detach());

  const TensorDict td({{"source", at::randn({8, 3, 5})}, {"target", at::randn({8, 10, 6})}}, {8});
  const at::Tensor prediction = blocks->forward(td).get("prediction");
  CHECK(prediction.sizes().equals({8, 10, 6}));
  CHECK(at::allclose(prediction, whole.forward(td).get("logits"), 0, 1e-6));
  prediction.square().sum().backward();
  for (const at::Tensor& parameter : parameters) CHECK(parameter.grad().abs().sum().item<double>() > 0);
}

}  // namespace
}  // namespace tensordict::transformer_types_test
