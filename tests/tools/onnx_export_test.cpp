// The export command, and every built-in type in ONNX Runtime.

#include <tensordict/models/modules.h>
#include <tensordict/models/predictions.h>
#include <tensordict/nn/make_module.h>
#include <tensordict/nn/onnx.h>

#include "support/cli.h"
#include "support/files.h"
#include "support/onnx_runtime.h"
#include "tools/picture_layers.h"

namespace tensordict::testing::onnx_export_test {

namespace {

using Names = std::vector<std::string>;

/// Random inputs for `model`, with sequences of `shortened` fewer positions than their greatest number.
TensorDict random_inputs(const Model& model, int64_t rows, int64_t shortened = 0) {
  TensorDict td = example_inputs(model, rows);
  for (const auto& [key, value] : td.items(Scope::Leaves)) {
    at::Tensor x = value.tensor();
    if (x.dim() > 1) x = x.narrow(1, 0, x.size(1) - shortened);
    if (x.is_floating_point() && key != Key("scale")) x = at::randn_like(x);
    if (x.scalar_type() == at::kBool) {
      x = at::rand(x.sizes()) < 0.6;
      // A sequence may be all padding, whereas an actor must have a choice.
      key == Key("legal") ? x.select(1, 1).fill_(true) : x[0].fill_(rows == 1);
    }
    td.set(key, x);
  }
  return td;
}

void check_type(const std::string& yaml, const Specs& inputs, int64_t shortened = 0) {
  CAPTURE(yaml);
  at::manual_seed(0);
  const Model model{parse_module(yaml, inputs), inputs};
  for (const at::Tensor& weight : model.module->parameters()) weight.detach().normal_(0, 0.3);
  const TempDir dir;
  export_onnx(*model.module, example_inputs(model), dir / "model.onnx");
  OnnxModel onnx(dir / "model.onnx");
  onnx.check_agrees(*model.module, random_inputs(model, 1));
  onnx.check_agrees(*model.module, random_inputs(model, 5, shortened));
}

std::string sequence_of(const Names& modules) {
  return "{type: sequential, modules: [" + c10::Join(", ", modules) + "]}";
}

}  // namespace

TEST_CASE("every layer is exported") {
  const Specs inputs{{"x", {{6}}},
                     {"one", {{}}},
                     {"word", {{}, at::kLong, 7}},
                     {"line", {{2, 9}}},
                     {"pixels", {{3, 6, 7}, at::kByte, 256}},
                     {"volume", {{1, 4, 4, 4}}}};
  Names steps;
  for (const std::string type : {"relu", "leaky_relu", "elu", "gelu", "silu", "tanh", "sigmoid", "softplus", "identity",
                                 "softmax", "log_softmax", "clamp", "layer_norm", "rms_norm", "standardize", "dropout",
                                 "linear, out_features: 2", "mlp, hidden: [5], out_features: 2", "value_head"}) {
    steps.push_back(c10::str("{in_keys: [x], out_keys: [y", steps.size(), "], type: ", type, "}"));
  }
  check_type(sequence_of(steps), inputs);
  check_type(
      sequence_of({"{type: embedding, in_keys: [word], embedding_dim: 6}",
                   "{type: add, in_keys: [x, word, one], out_keys: [sum]}",
                   "{type: residual, in_keys: [sum], module: {type: mlp, name: net, in_keys: [sum], out_features: 6}}",
                   "{type: shared, module: net, in_keys: [x], out_keys: [again]}",
                   "{type: concat, in_keys: [sum, one], out_keys: [all]}"}),
      inputs);
  check_type(sequence_of({"{type: cast, in_keys: [pixels]}", "{type: log_softmax, in_keys: [pixels]}",
                          "{type: clamp, in_keys: [pixels]}",
                          "{type: convnet, in_keys: [pixels], channels: [2, 3], stride: 2, padding: 1}",
                          "{type: conv, in_keys: [line], out_channels: 3}",
                          "{type: conv, in_keys: [volume], out_channels: 2, bias: false}",
                          "{type: flatten, in_keys: [volume], start_dim: 1}"}),
             inputs);
}

TEST_CASE("the layers for boards and pictures are exported") {
  for (const PictureLayer& layer : picture_layers()) check_type(layer.yaml(), {{"x", layer.input}});
}

TEST_CASE("recurrent layers are exported as steps and over sequences, with their state") {
  for (const char* keys : {"gru, state_keys: [h], out_keys: [y, h]", "lstm, out_keys: [y]",
                           "lstm, state_keys: [h, c], out_keys: [y, next.h, next.c]"}) {
    const std::string yaml = c10::str("{in_keys: [x], hidden_size: 5, num_layers: 2, type: ", keys, "}");
    check_type(yaml, {{"x", {{3}}}});
    check_type(yaml, {{"x", {{4, 3}}}});
  }
  check_type("{type: gru, in_keys: [x], out_keys: [y], hidden_size: 5}", {{"x", {{7, 3}}}}, 3);
}

TEST_CASE("actors and losses are exported") {
  const Specs inputs{{"x", {{3}}},
                     {"target", {{3}}},
                     {"scale", {{3}}},
                     {"legal", {{3}, at::kBool}},
                     {"mask", {{}, at::kBool}},
                     {"label", {{}, at::kLong, 3}}};
  for (const char* yaml :
       {"{type: discrete_actor, in_keys: [x, legal], actions: 3}",
        "{type: continuous_actor, in_keys: [x], actions: 2, low: -2, high: 3}",
        "{type: probabilistic, in_keys: [x, scale], distribution: normal}",
        "{type: cross_entropy, in_keys: [x, label, mask], label_smoothing: 0.1, class_weights: [1, 2, 0]}",
        "{type: cross_entropy, in_keys: [x, scale, legal], label_smoothing: 0.1}",
        "{type: cross_entropy, in_keys: [x, label], class_weights: balanced}", "{type: accuracy, in_keys: [x, label]}",
        "{type: nll, in_keys: [x, scale, target, mask], distribution: tanh_normal}",
        ("{type: weighted_sum, terms: [{type: mse, in_keys: [x, target]}, {type: mae, in_keys: [x, target, legal]}, "
         "{type: mean, in_keys: [x], weight: 2}, {type: nll, in_keys: [x, label]}]}")}) {
    check_type(yaml, inputs);
  }
}

TEST_CASE("the Transformer is exported for any length") {
  const Specs inputs{{"source", {{7}, at::kLong, 11}},
                     {"source_mask", {{7}, at::kBool}},
                     {"tokens", {{6}, at::kLong, 9}},
                     {"mask", {{6}, at::kBool}},
                     {"series", {{6, 8}}},
                     {"memory", {{7, 5}}}};
  for (const char* fields :
       {"decoder_layers: 1, activation: gelu_tanh, positions: sinusoidal, pool: last",
        "encoder_layers: 1, decoder_layers: 1, in_keys: [source, source_mask, tokens, mask]",
        "encoder_layers: 1, decoder_layers: 0, pool: mean, pre_norm: false, bias: false, out_features: 2",
        "decoder_layers: 1, in_keys: [series, mask], pool: last, activation: silu",
        "decoder_layers: 1, kv_heads: 1, positions: rotary, norm: rms, gated: true, activation: silu, bias: false",
        ("decoder_layers: 1, in_keys: [tokens, mask], head_width: 6, positions: rotary, rotary_stretch: 4, "
         "qk_norm: true, embedding_norm: true, norm_weights: false, activation: squared_relu")}) {
    check_type(c10::str("{type: transformer, width: 8, heads: 2, ", fields, "}"), inputs, 3);
  }
  check_type(sequence_of({"{type: sequence_embedding, in_keys: [tokens], out_keys: [hidden], width: 8}",
                          "{type: encoder_block, in_keys: [hidden], out_keys: [hidden]}",
                          "{type: decoder_block, in_keys: [hidden, memory], out_keys: [hidden]}",
                          "{type: attention, in_keys: [hidden, memory, source_mask], out_keys: [summary]}"}),
             inputs, 4);
}

TEST_CASE("export writes a run's model, or the part that some keys need") {
  const TempDir dir;
  REQUIRE(cli({"train", "configs/actor_critic.yaml", "train.steps=2", "--out", dir / "run"}).status == 0);
  const Model model = open_model(dir / "run");
  REQUIRE(cli({"export", dir / "run", "--output", dir / "all.onnx"}).status == 0);
  OnnxModel(dir / "all.onnx").check_agrees(*model.module, random_inputs(model, 9));

  const CliResult result =
      cli({"export", dir / "run/checkpoint.safetensors", "--output", dir / "part.onnx", "--keys", "policy.action"});
  CHECK_THAT(result.out, Catch::Matchers::EndsWith("which reads obs and writes policy.action\n"));
  OnnxModel part(dir / "part.onnx");
  CHECK(part.outputs() == Names{"policy.action"});
  part.check_agrees(*select_outputs(model, {Key{"policy", "action"}}).module, random_inputs(model, 9));
  CHECK(read_text(dir / "all.onnx").find("critic.") != std::string::npos);
  CHECK(read_text(dir / "part.onnx").find("critic.") == std::string::npos);

  check_refused(cli({"export", dir / "run", "--output", dir / "model.pt"}), "ends in .onnx");
  check_refused(cli({"export", dir / "run", "--output", dir / "no.onnx", "--keys", "valeu"}), "did you mean");
  CHECK_FALSE(std::filesystem::exists(dir / "no.onnx"));
}

TEST_CASE("export takes a Hugging Face folder") {
  const TempDir dir;
  const Model model = open_model("tests/fixtures/transformer/gpt2");
  REQUIRE(cli({"export", "tests/fixtures/transformer/gpt2", "--output", dir / "gpt2.onnx"}).status == 0);
  OnnxModel onnx(dir / "gpt2.onnx");
  CHECK(onnx.input_shape(0) == "[batch, tokens_length]");
  onnx.check_agrees(*model.module, random_inputs(model, 2, 3));
}

TEST_CASE("Llama's options are exported, for any length") {
  const Specs inputs{{"tokens", {{7}, at::kLong, 11}}, {"real", {{7}, at::kBool}}};
  for (const char* fields :
       {"kv_heads: 2, head_width: 6, gated: true, activation: silu, rotary_stretch: 2, in_keys: [tokens, real]",
        "qk_norm: true, embedding_norm: true, norm_weights: false, activation: squared_relu, kv_heads: 1, "
        "rotary_stretch: 8, rotary_short_wave: 8, rotary_long_wave: 90"}) {
    check_type(
        c10::str("{type: transformer, width: 16, decoder_layers: 1, positions: rotary, norm: rms, ", fields, "}"),
        inputs, 3);
  }
}

TEST_CASE("export makes inputs of a recurrent state") {
  const TempDir dir;
  const auto config = dir.write("policy.yaml", R"(
inputs: {obs: {shape: [4]}}
model: {type: lstm, in_keys: [obs], state_keys: [h, c], out_keys: [y, next.h, next.c], hidden_size: 3}
)");
  const auto inputs_with = [&](Names arguments) {
    arguments.insert(arguments.begin(), {"export", config, "--output", dir / "policy.onnx"});
    REQUIRE(cli(arguments).status == 0);
    return OnnxModel(dir / "policy.onnx").inputs();
  };
  CHECK(inputs_with({"--keys", "y"}) == Names{"obs", "h", "c"});
  CHECK(inputs_with({"model.out_keys=[y]"}) == Names{"obs"});
  CHECK(inputs_with({"model.out_keys=[y]", "inputs.c.shape=[1, 3]"}) == Names{"obs", "c"});
}

TEST_CASE("export names a step that ONNX cannot hold, and --keys can leave it out") {
  Registry registry = Registry::builtin();
  registry.add_module("odd", [](const ModuleConfig& config) {
    return make_module([](const at::Tensor& x) { return x.lgamma(); }, config.in_keys(), config.out_keys());
  });
  const TempDir dir;
  const auto config = dir.write("model.yaml", R"(
inputs: {x: {shape: [4]}}
model:
  type: sequential
  modules: [{type: odd, name: shaper, in_keys: [x], out_keys: [y]}, {type: relu, in_keys: [x], out_keys: [z]}]
)");
  const CliResult result = cli({"export", config, "--output", dir / "model.onnx"}, registry);
  check_refused(result, R"(step "shaper")");
  check_refused(result, "aten::lgamma cannot be exported to ONNX");
  CHECK(std::distance(std::filesystem::directory_iterator(dir.path()), {}) == 1);
  CHECK(cli({"export", config, "--output", dir / "model.onnx", "--keys", "z"}, registry).status == 0);
}

}  // namespace tensordict::testing::onnx_export_test
