// Hugging Face folders whose config files are not the usual ones.

#include <tensordict/core/io/files.h>
#include <tensordict/models/inference.h>

#include "support/errors.h"
#include "tools/training.h"

namespace tensordict::testing::gpt2_folder_test {

using Catch::Matchers::ContainsSubstring;
using nlohmann::json;
namespace fs = std::filesystem;

namespace {

constexpr const char* kPrompt = "the tree, they<|endoftext|>there s";

/// The fixture, changed as tests/interop/gpt2_folders.py changes it.
fs::path write_folder(const TempDir& dir, const json& files) {
  fs::path folder = dir / "gpt2";
  tensordict::detail::remove_tree(folder);
  for (const char* source : {"gpt2", "gpt2_vocab"}) fs::copy(fs::path("tests/fixtures/transformer") / source, folder);
  for (const auto& [name, fields] : files.items()) {
    json all = fs::exists(folder / name) ? json::parse(read_text(folder / name)) : json::object();
    fs::remove(folder / name);
    if (fields.is_null()) continue;
    all.update(fields);
    dir.write(folder / name, all.dump());
  }
  return folder;
}

fs::path with_field(const TempDir& dir, const char* file, const char* field, const json& value) {
  json files;
  files[file][field] = value;
  return write_folder(dir, files);
}

CliResult fine_tune(const TempDir& dir, const fs::path& folder, const std::string& run = "run") {
  std::string text;
  for (int i = 0; i < 50; ++i) text += "To be, or not to be. ";
  return cli({"train", folder, "data.path=" + dir.write("text.txt", text).string(), "data.context=8", "train.steps=1",
              "optimizer.lr=0", "--out", dir / run});
}

json recorded_cases() { return json::parse(read_text("tests/fixtures/transformer/gpt2_folders.json")); }

}  // namespace

TEST_CASE("each honoured field gives the tokens, logits and text that transformers gave") {
  const TempDir dir;
  for (const json& recorded : recorded_cases()) {
    INFO(recorded["name"]);
    const Model model = open_model(write_folder(dir, recorded["files"]));
    const auto ids = recorded["ids"].get<std::vector<int64_t>>();
    CHECK(model.tokenizer->encode(kPrompt) == ids);
    const at::Tensor logits =
        model.module->forward(TensorDict({{"tokens", at::tensor(ids).unsqueeze(0)}}, {1})).get("logits");
    CHECK(
        at::allclose(logits[0][-1].slice(0, 0, 3), at::tensor(recorded["logits"].get<std::vector<float>>()), 0, 2e-4));
    GenerateOptions options;
    if (!recorded.contains("own_length")) options.max_tokens = 10;
    CHECK(generate(model, kPrompt, options) == recorded["text"].get<std::string>());
    CHECK(generate_each(model, {"a", kPrompt}, options)[1] == recorded["text"].get<std::string>());
  }
}

TEST_CASE("a fine-tuned run stops where its folder did, and so does a run that starts from it") {
  const TempDir dir;
  const json recorded = recorded_cases()[2];
  REQUIRE(recorded["name"] == "a list of stop tokens");
  const fs::path folder = write_folder(dir, recorded["files"]);
  REQUIRE(fine_tune(dir, folder).status == 0);
  REQUIRE(cli({"train", dir / "run", "train.init=" + (dir / "run").string(), "--out", dir / "next"}).status == 0);
  tensordict::detail::remove_tree(folder);
  for (const char* run : {"run", "next"}) {
    CHECK(cli({"generate", dir / run, "--prompt", kPrompt}).out ==
          kPrompt + recorded["text"].get<std::string>() + "\n");
  }
}

TEST_CASE("a generation field that is not supported stops only generating, and is named") {
  const TempDir dir;
  const json fields =
      json::parse(R"({"num_beams": 4, "bad_words_ids": [[5]], "suppress_tokens": [7], "stop_strings": ["x"],
                                      "forced_eos_token_id": 0, "repetition_penalty": "high"})");
  for (const auto& [field, value] : fields.items()) {
    const Model model = open_model(with_field(dir, "generation_config.json", field.c_str(), value));
    CHECK_ERROR(ConfigError, field, generate(model, "a"));
    CHECK_NOTHROW(generate(model, "a", {.max_tokens = 1, .plain = true}));
  }
  CHECK(fine_tune(dir, dir / "gpt2").status == 0);
  CHECK_THAT(cli({"generate", dir / "run", "--prompt", "a"}).err, ContainsSubstring("suppress_tokens"));

  const Model typical = open_model(with_field(dir, "generation_config.json", "typical_p", 0.5));
  CHECK_ERROR(ConfigError, "typical_p", generate(typical, "a", {.temperature = 1}));
  CHECK_ERROR(ConfigError, "eos_token_id",
              generate(open_model(with_field(dir, "config.json", "eos_token_id", "x")), "a"));
  dir.write("gpt2/generation_config.json", "{");
  CHECK_ERROR(ConfigError, "generation_config.json", generate(open_model(dir / "gpt2"), "a"));
}

TEST_CASE("a folder's sampling settings are the defaults, which the options replace") {
  const TempDir dir;
  const auto run = [](const fs::path& folder, const std::vector<std::string>& options) {
    std::vector<std::string> command{"generate", folder, "--prompt", "a", "--max-tokens", "20"};
    command.insert(command.end(), options.begin(), options.end());
    return cli(command).out;
  };
  const fs::path usual = "tests/fixtures/transformer/gpt2";
  const fs::path folder = write_folder(dir, json::parse(R"({"generation_config.json":
      {"do_sample": true, "temperature": 3.0, "eos_token_id": 0}})"));
  CHECK(run(folder, {}) == run(usual, {"--temperature", "3", "--top-k", "50"}));
  CHECK(run(folder, {}) != run(usual, {}));
  CHECK(run(folder, {"--temperature", "0"}) == run(usual, {}));
}

TEST_CASE("a field of the model or the tokenizer that is not supported is named") {
  const TempDir dir;
  CHECK_ERROR(IoError, "is_causal", open_model(with_field(dir, "config.json", "is_causal", false)));
  CHECK_ERROR(IoError, "quantization_config",
              open_model(with_field(dir, "config.json", "quantization_config", json::object())));
  CHECK_ERROR(IoError, "tokenizer_class",
              pretrained_tokenizer(with_field(dir, "tokenizer_config.json", "tokenizer_class", "BertTokenizer")));
  CHECK_ERROR(IoError, "post_processor",
              pretrained_tokenizer(with_field(dir, "tokenizer.json", "post_processor",
                                              json::parse(R"({"type": "RobertaProcessing"})"))));

  const TokenizerPtr splitting =
      pretrained_tokenizer(with_field(dir, "tokenizer_config.json", "split_special_tokens", true));
  CHECK_NOTHROW(splitting->encode("there"));
  CHECK_ERROR(ConfigError, "split_special_tokens", splitting->encode(kPrompt));
  const json mask = json::parse(R"({"content": "X", "lstrip": true})");
  CHECK_ERROR(ConfigError, "lstrip",
              pretrained_tokenizer(with_field(dir, "tokenizer_config.json", "mask_token", mask))->encode("a X"));
}

TEST_CASE("each of the three dropouts acts by itself") {
  const TempDir dir;
  const auto is_random = [&](const char* field) {
    json files = json::parse(R"({"config.json": {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}})");
    files["config.json"][field] = 0.5;
    const ModulePtr model = open_model(write_folder(dir, files)).module;
    const TensorDict input({{"tokens", at::arange(8).unsqueeze(0)}}, {1});
    const at::Tensor steady = model->forward(input.copy()).get("logits");
    model->train();
    at::manual_seed(0);
    return !at::allclose(model->forward(input.copy()).get("logits"), steady, 0, 1e-4);
  };
  for (const char* field : {"attn_pdrop", "embd_pdrop", "resid_pdrop"}) CHECK(is_random(field));
  CHECK_FALSE(is_random("summary_first_dropout"));
}

TEST_CASE("a head that differs from the embedding is used, though config.json calls it tied") {
  const TempDir dir;
  const fs::path folder = write_folder(dir, json::object());
  TensorDict weights = load(folder / "model.safetensors").clone().flatten_keys().unflatten_keys();
  weights.set({"lm_head", "weight"}, weights.get({"transformer", "wte", "weight"}) * 2);
  const auto logits = [&] {
    return open_model(folder).module->forward(TensorDict({{"tokens", at::arange(4).unsqueeze(0)}}, {1})).get("logits");
  };
  const at::Tensor tied = logits();
  save(weights, folder / "model.safetensors");
  CHECK(at::allclose(logits(), tied * 2, 0, 1e-5));
}

TEST_CASE("a usual folder's tokenizer is stored with only the fields that the first release hashed") {
  json stored = json::parse(pretrained_tokenizer("tests/fixtures/transformer/gpt2")->to_json());
  CHECK(stored.erase("vocab") + stored.erase("merges") == 2);
  CHECK(stored.dump() == R"({"added":["<|endoftext|>"],"prefix_space":false,"type":"bpe"})");
}

}  // namespace tensordict::testing::gpt2_folder_test
