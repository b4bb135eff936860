// Random pipelines of the registry's types, compiled, against themselves.

#include <tensordict/models/config/pipeline/builder.h>
#include <tensordict/models/games.h>
#include <tensordict/models/modules.h>
#include <tensordict/nn/compile.h>
#include <tensordict/nn/simd/dense.h>

#include <random>
#include <set>

#include "support/errors.h"

namespace tensordict::compiled_pipelines_test {
namespace {

/// Steps that read and write `h`, a vector, or `s`, a sequence. Each N becomes a small number, the same within a step.
struct Piece {
  std::string yaml;
  bool has_kernels = true;
};

std::vector<Piece> pieces() {
  std::vector<Piece> all{
      {"{type: linear, in_keys: [h], out_features: N}"},
      {"{type: linear, in_keys: [s], out_features: 8, bias: false}"},
      {"{type: mlp, in_keys: [h], hidden: [N, 70], out_features: N, activation: gelu}"},
      {"{type: layer_norm, in_keys: [s]}"},
      {"{type: rms_norm, in_keys: [h]}"},
      {"{type: standardize, in_keys: [h]}"},
      {"{type: dropout, in_keys: [h]}"},
      {"{type: clamp, in_keys: [h], low: -0.5}"},
      {"{type: embedding, in_keys: [tokens], out_keys: [s], embedding_dim: 8}"},
      {"{type: cast, in_keys: [legal], out_keys: [c]}, {type: concat, in_keys: [h, c, legal], out_keys: [h]}"},
      {"{type: tanh, in_keys: [h], out_keys: [t]}, {type: add, in_keys: [h, t, t], out_keys: [h]}"},
      {"{type: flatten, in_keys: [image], out_keys: [h]}"},
      {"{type: residual, in_keys: [s], module: {type: mlp, in_keys: [s], hidden: [N], out_features: 8}}"},
      {"{type: sequential, repeat: 2, modules: [{type: linear, in_keys: [h], out_features: N}]}"},
      {"{type: linear, name: tied#, in_keys: [s], out_features: 8}, {type: shared, module: tied#, in_keys: [s], "
       "out_keys: [s]}"},
      {"{type: gru, in_keys: [h, memory], out_keys: [h, next.memory], hidden_size: 5, num_layers: 2}"},
      {"{type: lstm, in_keys: [h], state_keys: [memory, cell], out_keys: [h, memory, cell], hidden_size: 5, "
       "num_layers: 2}"},
      {"{type: lstm, in_keys: [h], out_keys: [h, a#, b#], hidden_size: N}"},
      {"{type: discrete_actor, in_keys: [h, legal], actions: 4}"},
      {"{type: continuous_actor, in_keys: [h], hidden: [N], actions: N, low: -2, high: 3}"},
      {"{type: continuous_actor, in_keys: [h], actions: 1, distribution: normal}"},
      {"{type: probabilistic, in_keys: [h], out_keys: [pick]}"},
      {"{type: value_head, in_keys: [h], hidden: [N]}"},
      {"{type: ensemble, copies: 3, modules: [{type: mlp, in_keys: [h], out_keys: [votes#], out_features: N}]}"},
      {"{type: actor_critic, trunk: {type: mlp, in_keys: [h], out_features: N}, critic: {type: value_head, in_keys: "
       "[h]},"
       " actor: {type: discrete_actor, in_keys: [h], actions: N}}"},
      {"{type: gru, in_keys: [s], out_keys: [s], hidden_size: 8}", false},
      {"{type: conv, in_keys: [image], out_channels: N, padding: 1}", false},
      {"{type: convnet, in_keys: [image], out_keys: [h], channels: [N], stride: 2, padding: 1}", false},
      {"{type: batch_norm, in_keys: [image]}"},
      {"{type: group_norm, in_keys: [image], groups: 1}"},
      {"{type: max_pool, in_keys: [image], out_keys: [pooled#], kernel_size: 1}"},
      {"{type: avg_pool, in_keys: [image], out_keys: [pooled#], kernel_size: 1}"},
      {"{type: reshape, in_keys: [image], out_keys: [h], shape: [-1]}"},
      {"{type: permute, in_keys: [image], dims: [0, 2, 1]}"},
      {"{type: scale, in_keys: [h], factor: 0.5}"},
      {"{type: sequence_embedding, in_keys: [tokens], out_keys: [s], width: 8, positions: sinusoidal}"},
      {"{type: encoder_block, in_keys: [s, mask], out_keys: [s], heads: 2}", false},
      {"{type: decoder_block, in_keys: [s, objects], out_keys: [s], heads: 2}", false},
      {"{type: attention, in_keys: [objects, s, mask], out_keys: [objects], heads: 2}", false},
      {"{type: transformer, in_keys: [s, mask], out_keys: [h], width: 32, heads: 2, encoder_layers: 1, decoder_layers: "
       "0,"
       " pool: last}",
       false},
      {"{type: transformer, in_keys: [objects, tokens], out_keys: [words], width: 8, heads: 1, encoder_layers: 1,"
       " decoder_layers: 1}",
       false}};
  for (const char* type : {"relu", "leaky_relu", "elu", "gelu", "silu", "tanh", "sigmoid", "softplus", "identity",
                           "softmax", "log_softmax"}) {
    all.push_back({c10::str("{type: ", type, ", in_keys: [h]}")});
  }
  return all;
}

TensorDict random_inputs(int64_t rows, int64_t length, int64_t objects) {
  at::Tensor legal = at::rand({rows, 4}).gt(0.5);
  legal.select(1, 2).fill_(true);
  return TensorDict({{"h", at::randn({rows, 7})},
                     {"s", at::randn({rows, length, 8})},
                     {"mask", at::rand({rows, length}).gt(0.3)},
                     {"tokens", at::randint(9, {rows, length}, at::kLong)},
                     {"objects", at::randn({rows, objects, 8})},
                     {"image", at::randn({rows, 2, 4, 4})},
                     {"legal", legal},
                     {"memory", at::randn({rows, 2, 5})},
                     {"cell", at::randn({rows, 2, 5})}},
                    {rows});
}

ModulePtr build(const std::string& steps) {
  Specs specs;
  for (const auto& [key, value] : random_inputs(1, 6, 5).items()) {
    specs[key] = {value.tensor().sizes().slice(1).vec(), value.tensor().scalar_type(), key == Key("tokens") ? 9 : 0};
  }
  const ModulePtr module = parse_module("{type: sequential, modules: [" + steps + "]}", specs);
  for (const at::Tensor& weight : module->parameters()) weight.detach().add_(at::randn_like(weight), 0.1);
  for (const at::Tensor& buffer : module->buffers()) {
    if (buffer.is_floating_point()) buffer.add_(at::rand_like(buffer));
  }
  module->eval();
  return module;
}

void check_agrees(TensorDictModule& compiled, TensorDictModule& original, const TensorDict& inputs) {
  const TensorDict found = compiled.forward(inputs.clone()), wanted = original.forward(inputs.clone());
  for (const Key& key : original.out_keys()) {
    INFO(key);
    REQUIRE(found.get(key).sizes() == wanted.get(key).sizes());
    CHECK(found.get(key).allclose(wanted.get(key), 1e-3, 1e-4));
  }
}

}  // namespace

TEST_CASE("random pipelines of every registered type agree with their compiled selves") {
  const std::vector<Piece> all = pieces();
  std::set<std::string> types;
  for (std::size_t seed = 0; seed < all.size(); ++seed) {
    at::manual_seed(seed);
    std::mt19937 random(seed);
    std::vector<std::string> steps;
    bool has_kernels = detail::dense_kernels() != nullptr;
    for (int i = 0; i < 4; ++i) {
      const Piece& piece = all[i == 2 ? seed : random() % all.size()];
      std::string& step = steps.emplace_back();
      const std::string number = std::to_string(1 + random() % 40);
      for (const char letter : piece.yaml)
        step += letter == 'N' ? number : letter == '#' ? std::to_string(i) : std::string{letter};
      has_kernels = has_kernels && piece.has_kernels;
    }
    const std::string yaml = c10::Join(", ", steps);
    INFO(yaml);
    const ModulePtr module = build(yaml);
    const auto compiled = compile(*module, random_inputs(1 + static_cast<int64_t>(seed % 3), 6, 3));
    INFO(c10::Join("; ", compiled->fallbacks()));
    if (has_kernels) CHECK(compiled->fallbacks().empty());
    check_agrees(*compiled, *module, random_inputs(1, 6, 3));
    check_agrees(*compiled, *module, random_inputs(19, 4, 5));
    for (std::size_t at = yaml.find("type: "); at != std::string::npos; at = yaml.find("type: ", at + 1)) {
      types.insert(yaml.substr(at + 6, yaml.find(',', at) - at - 6));
    }
  }
  // Folds do not compile, and exported_test.cpp has the files for the last.
  types.insert({"fold_up", "fold_down", "tree_lstm", "exported"});
  const std::vector<std::string> known =
      detail::RegistryAccess::types(Registry::builtin(), detail::RegistryAccess::kind_of(detail::Role::Module));
  CHECK(types == std::set(known.begin(), known.end()));
}

TEST_CASE("a state that the example lacked is refused, not ignored") {
  const ModulePtr module =
      build("{type: gru, in_keys: [h], state_keys: [memory], out_keys: [h], hidden_size: 5, num_layers: 2}");
  const TensorDict inputs = random_inputs(2, 6, 3);
  const auto compiled = compile(*module, inputs.exclude({"memory"}));
  check_agrees(*compiled, *module, inputs.exclude({"memory"}));
  CHECK_ERROR(KeyError, "\"memory\" was not in the example", compiled->forward(inputs.clone()));
}

TEST_CASE("search with a compiled network visits what it does with the original") {
  at::manual_seed(0);
  const auto game = make_k_in_a_row();
  const TensorDict roots = game->start(3);
  const ModulePtr network =
      parse_module(R"({type: sequential, modules: [
      {type: flatten, in_keys: [board], out_keys: [h]}, {type: cast, in_keys: [h]},
      {type: mlp, in_keys: [h], out_keys: [logits], hidden: [16], out_features: 9}, {type: value_head, in_keys: [h]}]})",
                   {{"board", {roots.get("board").sizes().slice(1).vec(), roots.get("board").scalar_type()}}});
  network->eval();
  CHECK(Search(game, roots)
            .run(*compile(*network, roots), 60)
            .visits.equal(Search(game, roots).run(*network, 60).visits));
}

}  // namespace tensordict::compiled_pipelines_test
