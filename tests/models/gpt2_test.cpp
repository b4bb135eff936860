#include <tensordict/core/io.h>
#include <tensordict/models/data/tokenizer/builtin.h>
#include <tensordict/models/model.h>
#include <tensordict/models/model/weights/pretrained.h>
#include <tensordict/models/registry.h>
#include <tensordict/models/transformer/decode.h>
#include <tensordict/nn/state.h>

#include "support/errors.h"
#include "support/files.h"

namespace tensordict::gpt2_test {
namespace {

namespace fs = std::filesystem;

constexpr const char* kFolder = "tests/fixtures/transformer/gpt2";

TensorDict expected() {
  return load("tests/fixtures/transformer/gpt2_expected.safetensors").flatten_keys().unflatten_keys();
}

// Copies the fixture, with one change to one of its text files.
void copy_changed(const testing::TempDir& dir, const char* file, const std::string& from, const std::string& to) {
  fs::copy(kFolder, dir.path(), fs::copy_options::overwrite_existing | fs::copy_options::recursive);
  std::string text = testing::read_text(dir / file);
  dir.write(file, text.replace(text.find(from), from.size(), to));
}

TEST_CASE("a GPT-2 folder gives the logits and greedy tokens of transformers") {
  const ModulePtr model = open_model(kFolder).module;
  const TensorDict prompt({{"tokens", expected().get("tokens")}}, {2});
  CHECK(at::allclose(model->forward(prompt.copy()).get("logits"), expected().get("logits"), 0, 1e-5));
  CHECK(decode(*model, prompt, {.max_tokens = 20}).equal(expected().get("greedy")));
}

TEST_CASE("the tokenizer gives the ids of transformers, from either kind of file and from a checkpoint") {
  const TokenizerPtr first = pretrained_tokenizer(kFolder);
  for (const TokenizerPtr& tokenizer : {first, pretrained_tokenizer("tests/fixtures/transformer/gpt2_vocab"),
                                        detail::tokenizer_from_json(first->to_json(), Registry())}) {
    CHECK(tokenizer->end_token() == 0);
    const std::vector<Value> cases = expected().get_tensordict("texts").values();
    REQUIRE(cases.size() == 5);
    for (const Value& entry : cases) {
      const at::Tensor bytes = entry.tensordict().get("bytes");
      const std::string text(bytes.const_data_ptr<uint8_t>(), bytes.const_data_ptr<uint8_t>() + bytes.numel());
      const std::vector<int64_t> ids = tokenizer->encode(text);
      CAPTURE(text);
      CHECK(at::tensor(ids, at::kLong).equal(entry.tensordict().get("ids")));
      CHECK(tokenizer->decode(ids) == text);
    }
  }
}

TEST_CASE("the tokenizer takes very long words, refuses broken text and repairs a cut character") {
  const TokenizerPtr tokenizer = pretrained_tokenizer(kFolder);
  const std::string text = std::string(200'000, 'a') + std::string(200'000, ' ') + "b";
  CHECK(tokenizer->decode(tokenizer->encode(text)) == text);
  CHECK_THROWS_AS(tokenizer->encode("a\xFF"), Error);
  std::vector<int64_t> ids = tokenizer->encode("x\u20AC");
  ids.pop_back();
  CHECK(tokenizer->decode(ids) == "x\uFFFD");
}

TEST_CASE("a folder that is not quite GPT-2 is refused with the cause") {
  const testing::TempDir dir;
  copy_changed(dir, "config.json", "\"gpt2\"", "\"gptj\"");
  CHECK_ERROR(IoError, "gptj", detail::pretrained_model_yaml(dir.path()));
  copy_changed(dir, "config.json", "idx\": false", "idx\": true");
  CHECK_ERROR(IoError, "scale_attn_by_inverse_layer_idx", detail::pretrained_model_yaml(dir.path()));
  copy_changed(dir, "config.json", "\"n_layer\": 2", "\"n_layer\": 3");
  CHECK_ERROR(IoError, "lacks \"h.2.", detail::pretrained_weights(dir.path()));
  copy_changed(dir, "config.json", "\"n_layer\": 2", "\"n_layer\": 1");
  CHECK_ERROR(IoError, "holds \"h.1.", detail::pretrained_weights(dir.path()));
  fs::remove(dir / "model.safetensors");
  CHECK_ERROR(IoError, "no model.safetensors", detail::pretrained_weights(dir.path()));
  copy_changed(dir, "tokenizer.json", "\"ByteLevel\"", "\"Whitespace\"");
  CHECK_ERROR(IoError, "byte-level BPE", pretrained_tokenizer(dir.path()));
  fs::remove(dir / "tokenizer.json");
  CHECK_ERROR(IoError, "merges.txt", pretrained_tokenizer(dir.path()));
}

}  // namespace
}  // namespace tensordict::gpt2_test
