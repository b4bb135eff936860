// Llama and Qwen2 folders, against what tests/interop/llama_folders.py recorded of transformers; and export.

#include <tensordict/core/io/files.h>
#include <tensordict/core/ops.h>
#include <tensordict/models/data/tokenizer/normalize.h>
#include <tensordict/models/inference.h>
#include <tensordict/models/modules.h>
#include <tensordict/models/recipe.h>
#include <tensordict/models/transformer/decode.h>

#include "support/errors.h"
#include "tools/training.h"

namespace tensordict::testing::llama_folder_test {

using Catch::Matchers::ContainsSubstring;
using nlohmann::json;
namespace fs = std::filesystem;

namespace {

const fs::path kFixtures = "tests/fixtures/transformer";
constexpr std::array kFolders{"llama2", "llama3", "smol", "qwen2"};

json read_json(const fs::path& file) { return json::parse(read_text(file)); }

/// A copy of a fixture, with `patch` merged into one of its files.
fs::path patched(const TempDir& dir, const char* name, const char* file, const std::string& patch) {
  fs::path folder = dir / "patched";
  tensordict::detail::remove_tree(folder);
  fs::copy(kFixtures / name, folder);
  json fields = read_json(folder / file);
  fields.merge_patch(json::parse(patch));
  dir.write(folder / file, fields.dump());
  return folder;
}

at::Tensor logits_of(const Model& model, const at::Tensor& tokens = at::arange(12) % 5) {
  return model.module->forward(TensorDict({{"tokens", tokens.unsqueeze(0)}}, {1})).get("logits")[0];
}

void check_as_recorded(const Model& model, const char* name) {
  const json recorded = read_json(kFixtures / name / "expected.json");
  REQUIRE(model.tokenizer != nullptr);
  for (const json& entry : recorded["texts"]) {
    const auto text = entry[0].get<std::string>();
    CAPTURE(text);
    if (!tensordict::detail::can_normalize() && name == std::string("qwen2") &&
        entry[0].dump(-1, ' ', true) != entry[0].dump())
      continue;
    CHECK(model.tokenizer->encode(text) == entry[1].get<std::vector<int64_t>>());
    CHECK(model.tokenizer->decode(entry[1].get<std::vector<int64_t>>()) == entry[2].get<std::string>());
  }
  const at::Tensor prompt = at::tensor(recorded["prompt"].get<std::vector<int64_t>>());
  const at::Tensor greedy = at::tensor(recorded["greedy"].get<std::vector<int64_t>>());
  const at::Tensor logits = logits_of(model, at::cat({prompt, greedy}))[-1].slice(0, 0, 16);
  CHECK(logits.allclose(at::tensor(recorded["logits"].get<std::vector<float>>()), 0, 1e-4));
  const TensorDict start({{"tokens", prompt.unsqueeze(0)}}, {1});
  CHECK(decode(*model.module, start, {.max_tokens = greedy.numel()})[0].equal(greedy));
}

std::string write_verses(const TempDir& dir) {
  std::string text;
  for (int i = 0; i < 60; ++i) text += "the tree, 20€ 🙂. ";
  return dir.write("text.txt", text).string();
}

Model with_random_weights(const std::string& fields) {
  at::manual_seed(0);
  const Specs inputs{{"tokens", {{12}, at::kLong, 5}}};
  const ModulePtr module = parse_module("{type: transformer, width: 8, decoder_layers: 2, " + fields + "}", inputs);
  for (const at::Tensor& weight : module->parameters()) weight.detach().add_(at::randn_like(weight), 0.3);
  return {module, inputs};
}

const std::string kLlamaFields = "positions: rotary, norm: rms, gated: true, ";

}  // namespace

TEST_CASE("Llama and Qwen2 folders give the tokens, logits and greedy text of transformers") {
  for (const char* name : kFolders) {
    for (const bool mapped : {false, true}) {
      CAPTURE(name, mapped);
      const Model model = open_model(kFixtures / name, {.map_weights = mapped});
      check_as_recorded(model, name);
      for (const at::Tensor& weight : model.module->parameters()) {
        CHECK(weight.element_size() == (mapped && weight.dim() == 2 ? 2 : 4));
        CHECK(weight.requires_grad());
      }
    }
  }
}

TEST_CASE("a GPT-2 folder of 16 bits computes in float32, mapped or not") {
  const TempDir dir;
  const fs::path folder = patched(dir, "gpt2", "config.json", "{}");
  save(load(folder / "model.safetensors").to(at::kHalf), folder / "model.safetensors");
  CHECK(logits_of(open_model(folder, {.map_weights = true})).allclose(logits_of(open_model(folder)), 0, 1e-5));
}

TEST_CASE("the rotation is also read as transformers 4 wrote it") {
  const TempDir dir;
  check_as_recorded(open_model(patched(dir, "llama3", "config.json", R"({"rope_parameters": null, "rope_theta": 50,
      "rope_scaling": {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
                       "original_max_position_embeddings": 32}})")),
                    "llama3");
  check_as_recorded(
      open_model(patched(dir, "llama2", "config.json",
                         R"({"rope_parameters": null, "rope_scaling": {"type": "linear", "factor": 2}})")),
      "llama2");
}

TEST_CASE("a rule of tokenizer.json holds although GPT-2's class would drop it") {
  const TempDir dir;
  check_as_recorded(open_model(patched(dir, "smol", "tokenizer_config.json",
                                       R"({"tokenizer_class": "GPT2Tokenizer", "unk_token": "<s>"})")),
                    "smol");
}

TEST_CASE("a field of a Llama or Qwen2 config that is not supported is named") {
  const TempDir dir;
  for (const auto& [cause, patch] : std::map<std::string, std::string>{
           {"\"yarn\"", R"({"rope_parameters": {"rope_type": "yarn", "factor": 4}})"},
           {"\"dynamic\"", R"({"rope_scaling": {"type": "dynamic", "factor": 4}})"},
           {"factor cannot be null", R"({"rope_scaling": {"type": "linear"}})"},
           {"partial_rotary_factor", R"({"partial_rotary_factor": 0.5})"},
           {"layer_types", R"({"layer_types": ["full_attention", "sliding_attention"]})"},
           {"use_sliding_window", R"({"layer_types": null, "use_sliding_window": true, "max_window_layers": 1})"},
           {"hidden_act", R"({"hidden_act": "mish"})"},
           {"quantization_config", R"({"quantization_config": {"bits": 4}})"},
           {"\"mistral\"", R"({"model_type": "mistral"})"},
           {"hidden_size cannot be", R"({"hidden_size": "16"})"},
           {"layers.0.self_attn.k_proj.weight", R"({"num_key_value_heads": 4})"},
           {"lacks \"layers.2.", R"({"num_hidden_layers": 3})"},
           {"_proj.bias\", which config.json does not call for", R"({"model_type": "llama"})"}}) {
    CHECK_ERROR(IoError, cause, open_model(patched(dir, "qwen2", "config.json", patch)));
  }
  CHECK_ERROR(ShapeError, "feed_forward.up", open_model(kFixtures / "smol", {.overrides = {"model.hidden_width=5"}}));
}

TEST_CASE("a rule of a tokenizer that is not supported is named") {
  const TempDir dir;
  const auto split = [](const std::string& fields) {
    return R"({"pre_tokenizer": {"type": "Split", )" + fields + "}}";
  };
  for (const auto& [cause, patch] : std::map<std::string, std::string>{
           {"normalizer Lowercase", R"({"normalizer": {"type": "Lowercase"}})"},
           {"pre_tokenizer Punctuation", R"({"pre_tokenizer": {"pretokenizers": [{"type": "Punctuation"}]}})"},
           {"MergedWithNext", split(R"("behavior": "MergedWithNext", "pattern": {"String": "a"})")},
           {"\"\\h\"", split(R"("behavior": "Isolated", "pattern": {"Regex": "\\h+"})")},
           {"empty text", split(R"("behavior": "Isolated", "pattern": {"Regex": "a*"})")},
           {"parenthesis", split(R"("behavior": "Isolated", "pattern": {"Regex": "(a"})")},
           {"decoder WordPiece", R"({"decoder": {"type": "WordPiece"}})"},
           {"Unigram", R"({"model": {"type": "Unigram"}})"},
           {"dropout", R"({"model": {"dropout": 0.1}})"}}) {
    CHECK_ERROR(IoError, cause, pretrained_tokenizer(patched(dir, "llama3", "tokenizer.json", patch)));
  }
}

TEST_CASE("a shard that is missing, or that is not in the folder, is named") {
  const TempDir dir;
  constexpr const char* kIndex = "model.safetensors.index.json";
  CHECK_ERROR(IoError, "not the name of a file",
              open_model(patched(dir, "llama3", kIndex, R"({"weight_map": {"lm_head.weight": "../head"}})")));
  const fs::path folder = patched(dir, "llama3", kIndex, "{}");
  const auto shard = read_json(folder / kIndex)["weight_map"]["model.norm.weight"].get<std::string>();
  fs::remove(folder / shard);
  CHECK_ERROR(IoError, shard, open_model(folder));
}

TEST_CASE("a Llama folder is checked, scored and fine-tuned, and its export is the same model") {
  const TempDir dir;
  const std::string data = "data.path=" + write_verses(dir);
  const fs::path folder = kFixtures / "llama3";
  CHECK(cli({"check", folder}).status == 0);
  const auto loss_of = [&](const fs::path& model) {
    return json::parse(cli({"eval", model, data, "data.context=16", "--json"}).out).at("val_loss").get<double>();
  };
  REQUIRE(cli({"train", folder, data, "data.context=16", "train.steps=60", "train.threads=1", "optimizer.lr=0.03",
               "--out", dir / "run"})
              .status == 0);
  CHECK(loss_of(dir / "run") < loss_of(folder) / 2);

  REQUIRE(cli({"export", dir / "run", "--output", dir / "tuned"}).status == 0);
  CHECK(logits_of(open_model(dir / "tuned")).allclose(logits_of(open_model(dir / "run")), 0, 1e-6));
  CHECK(read_json(dir / "tuned/tokenizer_config.json")["chat_template"] == read_text(folder / "chat_template.jinja"));
  check_refused(cli({"export", dir / "run", "--output", dir / "run"}), "would replace");
  check_refused(cli({"export", dir / "run", "--output", dir.write("taken/notes.md", "").parent_path()}),
                "is there already");
  CHECK(fs::exists(dir / "run/checkpoint.safetensors"));
}

TEST_CASE("an exported folder has the names and the values that transformers saved") {
  const TempDir dir;
  for (const char* name : kFolders) {
    CAPTURE(name);
    save_pretrained(open_model(kFixtures / name), dir / name);
    check_as_recorded(open_model(dir / name), name);
    CHECK(read_json(dir / name / "config.json")["model_type"] ==
          read_json(kFixtures / name / "config.json")["model_type"]);
    CHECK(read_json(dir / name / "tokenizer.json")["added_tokens"].size() ==
          read_json(kFixtures / name / "tokenizer.json")["added_tokens"].size());
  }
  save_pretrained(open_model(kFixtures / "gpt2"), dir / "gpt2");
  for (const char* name : {"llama2", "smol", "qwen2", "gpt2"}) {
    CAPTURE(name);
    const TensorDict theirs = load(kFixtures / name / "model.safetensors").to(at::kFloat).flatten_keys();
    CHECK(equal(load(dir / name / "model.safetensors").flatten_keys(), theirs));
  }
}

TEST_CASE("a model that lacks some weights of the layout is exported with neutral ones") {
  for (const std::string& fields :
       std::vector<std::string>{"bias: false, tie_head: false", "norm_weights: false, activation: squared_relu",
                                kLlamaFields + "norm_weights: false, qkv_bias: false, head_width: 6, kv_heads: 1",
                                kLlamaFields + "rotary_stretch: 3, rotary_short_wave: 4.5, rotary_long_wave: 70.5"}) {
    INFO(fields);
    const TempDir dir;
    const Model model = with_random_weights(fields);
    save_pretrained(model, dir.path());
    CHECK(logits_of(open_model(dir.path())).allclose(logits_of(model), 0, 1e-5));
  }
}

TEST_CASE("a vocabulary of characters is exported with its model") {
  const TempDir dir;
  for (const bool end_token : {false, true}) {
    Model model = with_random_weights("bias: false");
    model.tokenizer = character_tokenizer("a é\n", end_token);
    const fs::path folder = dir / std::to_string(static_cast<int>(end_token));
    save_pretrained(model, folder);
    const TokenizerPtr read = open_model(folder).tokenizer;
    CHECK(read->encode(" é\naa") == model.tokenizer->encode(" é\naa"));
    CHECK(read->decode(read->encode(" é\naa")) == " é\naa");
    CHECK(read->end_token() == model.tokenizer->end_token());
  }
  std::string said;
  const Warn warn = [&](const std::string& warning) { said += warning; };
  generate(open_model(dir / "0"), "a ж", {.max_tokens = 1, .warn = warn});
  CHECK_THAT(said, ContainsSubstring("the prompt, since the vocabulary lacks them: \"ж\""));
  dir.write("text.txt", std::string(100, 'a') + "ж" + std::string(100, ' '));
  Recipe(dir / "0", {.overrides = {"data.path=" + (dir / "text.txt").string(), "data.context=4"}, .warn = warn})
      .evaluate();
  CHECK_THAT(said, ContainsSubstring("the data, since the vocabulary lacks them: \"ж\""));
}

TEST_CASE("a model of another layout is refused by its option, and nothing is written") {
  const TempDir dir;
  for (const auto& [cause, fields] : std::map<std::string, std::string>{{"qk_norm", kLlamaFields + "qk_norm: true"},
                                                                        {"gated: true", "positions: rotary, norm: rms"},
                                                                        {"kv_heads", "kv_heads: 2"},
                                                                        {"positions", "positions: sinusoidal"},
                                                                        {"head has a bias", "tie_head: false"}}) {
    CHECK_ERROR(ConfigError, cause, save_pretrained(with_random_weights(fields), dir / "out"));
  }
  CHECK(fs::is_empty(dir.path()));
  check_refused(cli({"export", write_classifier(dir), "--output", dir / "out"}), ".onnx");
}

TEST_CASE("text comes in pieces of whole characters, which make up the result") {
  const TempDir dir;
  for (const char* name : {"llama2", "smol"}) {
    CAPTURE(name);
    REQUIRE(cli({"train", kFixtures / name, "data.path=" + write_verses(dir), "data.context=48", "train.steps=120",
                 "train.threads=1", "optimizer.lr=0.02", "--out", dir / name})
                .status == 0);
    const Model model = open_model(dir / name);
    std::vector<std::string> pieces;
    GenerateOptions options{.on_text = [&](const std::string& piece) { pieces.push_back(piece); }};
    // Some of these lengths end within a character.
    for (int64_t length = 1; length <= 16; ++length) {
      options.max_tokens = length;
      pieces.clear();
      const std::string whole = generate(model, "the tree,", options);
      CHECK(c10::Join("", pieces) == whole);
      CHECK(whole == generate(model, "the tree,", {.max_tokens = length}));
    }
    CHECK(c10::Join("", pieces).starts_with(" 20€ 🙂."));
    CHECK(std::ranges::count(pieces, "€") == 1);
    CHECK(std::ranges::count(pieces, "🙂") == 1);

    const std::vector<std::string> command{"generate", dir / name, "--prompt", "the tree,", "--stop", "."};
    CHECK(cli(command).out == "the tree, 20€ 🙂\n");
    CHECK(generate(model, "the tree,", {.temperature = 100, .top_p = 0, .stop = {"."}}) == " 20€ 🙂");
  }
  check_refused(cli({"generate", dir / "smol", "--prompt", "a", "--stop", "the end"}), "not one token");
  check_refused(cli({"generate", dir / "smol", "--prompt", "a", "--top-p", "2"}), "--top-p");
  CHECK(cli({"generate", kFixtures / "smol", "--prompt", "a", "--top-p", "0.9"}).out !=
        cli({"generate", kFixtures / "smol", "--prompt", "a"}).out);
}

}  // namespace tensordict::testing::llama_folder_test
