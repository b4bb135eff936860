// The export command's C, for runs and for the built-in types.

#include <tensordict/models/modules.h>
#include <tensordict/models/predictions.h>
#include <tensordict/nn/export_c.h>

#include "support/c_program.h"
#include "support/cli.h"

namespace tensordict::testing::c_export_test {

using Catch::Matchers::ContainsSubstring;

namespace {

TensorDict varied_inputs(const Model& model) {
  return example_inputs(model, 6).apply([](const at::Tensor& x) {
    if (x.scalar_type() != at::kBool) return x.is_floating_point() ? x * 4 - 2 : x;
    const at::Tensor some = at::rand(x.sizes()) < 0.6;
    some.select(-1, 0).fill_(true);
    return some;
  });
}

}  // namespace

TEST_CASE("each agent's run leaves as a deterministic policy") {
  if (lacks_kernels()) SKIP();
  for (const char* sample : {"ppo_pendulum", "ppo_cart_pole", "sac_pendulum", "dqn_cart_pole"}) {
    CAPTURE(sample);
    const TempDir dir;
    REQUIRE(cli({"train", c10::str("configs/", sample, ".yaml"), "train.frames=200", "--out", dir / "run"}).status ==
            0);
    const Model model = open_model(dir / "run");
    REQUIRE(cli({"export", dir / "run", "--output", dir / "all.c"}).status == 0);
    CProgram(dir / "all.c").check_agrees(*model.module, varied_inputs(model));

    const CliResult result = cli({"export", dir / "run", "--output", dir / "policy.c", "--keys", "action"});
    CHECK_THAT(result.out, ContainsSubstring("bytes of weights") && ContainsSubstring("reads obs and writes action\n"));
    CProgram policy(dir / "policy.c");
    CHECK(policy.run(example_inputs(model)).keys() == Keys{"action"});
    policy.check_agrees(*model.module, varied_inputs(model));
  }
}

TEST_CASE("a policy that always samples is refused as C, with the remedy") {
  if (lacks_kernels()) SKIP();
  const TempDir dir;
  const auto config = dir.write("actor.yaml", R"(
inputs: {obs: {shape: [4]}}
model: {type: continuous_actor, in_keys: [obs], actions: 2, interaction: sample}
)");
  check_refused(cli({"export", config, "--output", dir / "policy.c"}), "whose interaction is mode");
  check_refused(cli({"export", config, "--output", dir / "policy.h"}), "ends in .onnx, .c");
  CHECK(std::distance(std::filesystem::directory_iterator(dir.path()), {}) == 1);
  CHECK(cli({"export", config, "model.interaction=mode", "--output", dir / "policy.c"}).status == 0);
}

TEST_CASE("a recurrent policy in C carries its state through an episode") {
  if (lacks_kernels()) SKIP();
  for (const char* cell :
       {"gru, state_keys: [h], out_keys: [y, next.h]", "lstm, state_keys: [h, c], out_keys: [y, next.h, next.c]"}) {
    const TempDir dir;
    const auto config = dir.write(
        "policy.yaml",
        c10::str("inputs: {obs: {shape: [4]}}\nmodel: {in_keys: [obs], hidden_size: 20, num_layers: 2, type: ", cell,
                 "}"));
    REQUIRE(cli({"export", config, "--output", dir / "policy.c", "--keys", "y"}).status == 0);
    CHECK_THAT(read_text(dir / "policy.h"), ContainsSubstring("float next_h[40];"));
    at::manual_seed(0);
    const Model model = open_model(config);
    CProgram policy(dir / "policy.c");
    TensorDict ours = example_inputs(model), theirs = ours.clone();
    for (int step = 0; step < 30; ++step) {
      const at::Tensor obs = at::randn({1, 4});
      const TensorDict found = policy.run(ours.set("obs", obs)),
                       wanted = model.module->forward(theirs.set("obs", obs).copy());
      CHECK(found.get("y").allclose(wanted.get("y")[0], 1e-4, 1e-5));
      for (const Key& state : model.module->optional_keys()) {
        ours.set(state, found.get(Key("next") / state).unsqueeze(0));
        theirs.set(state, wanted.get(Key("next") / state).detach());
      }
    }
  }
}

TEST_CASE("masked actors, pixels, sequences and Transformers give the same in C") {
  if (lacks_kernels()) SKIP();
  const Specs inputs{{"x", {{5}}},
                     {"legal", {{3}, at::kBool}},
                     {"pixels", {{3, 6, 7}, at::kByte, 256}},
                     {"source", {{7}, at::kLong, 11}},
                     {"source_mask", {{7}, at::kBool}},
                     {"tokens", {{40}, at::kLong, 9}},
                     {"mask", {{40}, at::kBool}},
                     {"series", {{6, 8}}}};
  for (const char* yaml : {"{type: discrete_actor, in_keys: [x, legal], actions: 3}",
                           "{type: gru, in_keys: [series], out_keys: [y], hidden_size: 5}",
                           "{type: sequential, modules: [{type: cast, in_keys: [pixels]}, {type: convnet, in_keys: "
                           "[pixels], channels: [2, 3], stride: 2, padding: 1}]}",
                           "{type: transformer, width: 16, heads: 2, encoder_layers: 1, decoder_layers: 1, in_keys: "
                           "[source, source_mask, tokens, mask]}",
                           "{type: transformer, width: 8, heads: 2, decoder_layers: 1, in_keys: [series], pool: last, "
                           "activation: gelu_tanh}",
                           "{type: transformer, width: 16, heads: 2, decoder_layers: 2, kv_heads: 1, positions: "
                           "rotary, norm: rms, gated: true, activation: silu, bias: false}"}) {
    DYNAMIC_SECTION(yaml) {
      at::manual_seed(0);
      const Model model{parse_module(yaml, inputs), inputs};
      for (const at::Tensor& weight : model.module->parameters()) weight.detach().normal_(0, 0.3);
      const TempDir dir;
      export_c(*model.module, example_inputs(model), dir / "model.c");
      CProgram(dir / "model.c").check_agrees(*model.module, varied_inputs(model));
    }
  }
}

}  // namespace tensordict::testing::c_export_test
