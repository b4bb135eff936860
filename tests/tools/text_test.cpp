// Texts as people have them: long lines, accents, new characters, and files of prompts.

#include <tensordict/models/config/document.h>
#include <tensordict/models/data/sources.h>
#include <tensordict/models/data/tokenizer/normalize.h>
#include <tensordict/models/inference.h>
#include <tensordict/nn/make_module.h>

#include <ATen/CPUGeneratorImpl.h>
#include <catch2/catch_approx.hpp>

#include <numeric>
#include <set>

#include "support/errors.h"
#include "tools/training.h"

namespace tensordict::testing::text_test {

using Catch::Approx;
using Catch::Matchers::ContainsSubstring;
namespace fs = std::filesystem;

namespace {

using Strings = std::vector<std::string>;

constexpr const char* kEarlierRuns = "tests/fixtures/release_1/text";

constexpr const char* kTextConfig = R"(
data: {type: text, context: 6}
model: {type: transformer, width: 8, heads: 2, decoder_layers: 1, init_std: 0.5, tie_head: false}
loss: {type: cross_entropy, in_keys: [logits, targets]}
train: {steps: 2, batch_size: 4, threads: 1}
)";

constexpr const char* kPairsConfig = R"(
data: {type: pairs}
model: {type: transformer, width: 8, heads: 2, encoder_layers: 1, decoder_layers: 1, init_std: 0.5}
loss: {type: cross_entropy, in_keys: [logits, targets, target_mask]}
train: {steps: 2, batch_size: 32, threads: 1}
)";

std::string repeated(const std::string& text, int times) {
  std::string all;
  for (int i = 0; i < times; ++i) all += text;
  return all;
}

std::string numbered_pairs(int count) {
  std::string lines;
  for (int i = 0; i < count; ++i) lines += std::to_string(i * 37) + "\t" + std::to_string(i) + "\n";
  return lines;
}

/// Trains on `data`, into the folder `name`.
fs::path train(const TempDir& dir, const std::string& name, const char* config, const std::string& data,
               const Strings& more = {}) {
  Strings command{"train", dir.write("config.yaml", config), "data.path=" + dir.write(name + ".txt", data).string(),
                  "--out", dir / name};
  command.insert(command.end(), more.begin(), more.end());
  const CliResult result = cli(command);
  INFO(result.err);
  REQUIRE(result.status == 0);
  return dir / name;
}

std::shared_ptr<DataSource> open_pairs(const std::string& lines, const std::string& fields,
                                       Strings* warnings = nullptr) {
  const TempDir dir;
  dir.write("pairs.tsv", lines);
  DataConfig config{tensordict::detail::parse_config("{path: pairs.tsv, " + fields + "}", dir / "c.yaml")};
  if (warnings != nullptr) config.warn = [=](const std::string& message) { warnings->push_back(message); };
  return tensordict::detail::make_pair_data(config);
}

std::string alphabet_of(const fs::path& run) {
  const TokenizerPtr tokenizer = open_model(run).tokenizer;
  std::vector<int64_t> tokens(tokenizer->size());
  std::iota(tokens.begin(), tokens.end(), 0);
  return tokenizer->decode(tokens);
}

void check_weights_kept(const fs::path& first, const fs::path& second) {
  const TensorDict grown = read_model(second);
  for (const auto& [key, value] : read_model(first).items(Scope::Leaves)) {
    CAPTURE(key.str());
    CHECK(grown.get(key).slice(0, 0, value.tensor().size(0)).equal(value.tensor()));
  }
}

fs::path copy_earlier_runs(const TempDir& dir) {
  fs::copy(kEarlierRuns, dir / "v1", fs::copy_options::recursive);
  return dir / "v1";
}

}  // namespace

TEST_CASE("lines that are too long are counted, and skipped or truncated on request") {
  const std::string lines = "a\tb\néééééX\tc\nd\te\nf\tggggggY\n";
  CHECK_ERROR(ConfigError, "2 of 4 lines", open_pairs(lines, "max_length: 5"));
  CHECK_ERROR(ConfigError, "the first is line 2", open_pairs(lines, "max_length: 5"));
  CHECK_ERROR(ConfigError, "data.too_long: skip or truncate", open_pairs(lines, "max_length: 5"));
  CHECK_ERROR(ConfigError, "leaves none", open_pairs("abc\td\n", "max_length: 2, too_long: skip"));

  const auto check_same = [&](const std::string& action, const std::string& clean) {
    Strings warnings;
    const auto given = open_pairs(lines, "max_length: 5, too_long: " + action, &warnings);
    const auto wanted = open_pairs(clean, "");
    CHECK(given->fingerprint() == wanted->fingerprint());
    CHECK((given->specs() == wanted->specs()));
    REQUIRE(warnings.size() == 1);
    CHECK_THAT(warnings[0], ContainsSubstring("2 of 4 lines"));
  };
  check_same("skip", "a\tb\nd\te\n");
  check_same("truncate", "a\tb\nééééé\tc\nd\te\nf\tggggg\n");
}

TEST_CASE("a long line is drawn as often as any other, and does not pad the short ones") {
  const auto data = open_pairs(numbered_pairs(99) + repeated("1", 400) + "\t" + repeated("2", 400), "validation: 0");
  at::Generator generator = at::detail::createCPUGenerator(0);
  int64_t long_rows = 0;
  for (int i = 0; i < 200; ++i) {
    int64_t rows = 0;
    for (const TensorDict& part : data->split_batch(data->sample(50, generator))) {
      rows += part.size(0);
      if (part.get("source").size(1) < 5 && part.get("targets").size(1) < 5) continue;
      REQUIRE(part.get("source_mask").all().item<bool>());
      long_rows += part.size(0);
    }
    REQUIRE(rows == 50);
  }
  CHECK(std::abs(long_rows - 100) < 35);  // The standard deviation is 10.
}

TEST_CASE("batches of the sample task stay whole") {
  const auto data = tensordict::detail::make_pair_data({tensordict::detail::parse_config("{sample: dates}", "c.yaml")});
  at::Generator generator = at::detail::createCPUGenerator(0);
  for (int i = 0; i < 300; ++i) {
    const TensorDict batch = data->sample(64, generator);
    REQUIRE(data->split_batch(batch).at(0).get("source").is_same(batch.get("source")));
  }
}

TEST_CASE("batches in parts give the losses and gradients of whole ones") {
  const TempDir dir;
  Registry registry = Registry::builtin();
  class Whole : public DataSource {
   public:
    explicit Whole(const DataConfig& config) : pairs_(tensordict::detail::make_pair_data(config)) {}
    Specs specs() const override { return pairs_->specs(); }
    TensorDict sample(int64_t count, at::Generator& generator) override { return pairs_->sample(count, generator); }

   private:
    std::shared_ptr<DataSource> pairs_;
  };
  registry.add<DataSource>("whole_pairs", [](const DataConfig& config) { return std::make_shared<Whole>(config); });
  const std::string lines = numbered_pairs(40) + repeated("12", 30) + "\t3\n4\t" + repeated("56", 40) + "\n";
  const fs::path parts = train(dir, "parts", kPairsConfig, lines, {"train.steps=5"});
  REQUIRE(cli({"train", parts, "data.type=whole_pairs", "--out", dir / "whole"}, registry).status == 0);
  const auto wanted = read_metrics(dir / "whole");
  const auto given = read_metrics(parts);
  for (std::size_t i = 0; i < 5; ++i) {
    for (const char* name : {"loss", "grad_norm"}) {
      CHECK(given[i][name].get<double>() == Approx(wanted[i][name].get<double>()).epsilon(1e-4));
    }
  }
}

TEST_CASE("a model that mixes rows trains on whole batches, and another on parts") {
  const TempDir dir;
  dir.write("pairs.tsv", numbered_pairs(35) + repeated(repeated("7", 200) + "\t1\n", 5));
  const fs::path config = dir.write("c.yaml", R"(
data: {type: pairs, path: pairs.tsv, validation: 0}
model:
  type: sequential
  modules:
    - {type: transformer, width: 8, heads: 2, encoder_layers: 1, decoder_layers: 1, init_std: 0.5, dropout: 0.1}
    - {type: centre, in_keys: [logits], out_keys: [logits]}
loss: {type: cross_entropy, in_keys: [logits, targets, target_mask]}
train: {steps: 2, batch_size: 32, threads: 1}
)");
  for (const bool mixes : {false, true}) {
    std::set<int64_t> sizes;
    Registry registry = Registry::builtin();
    registry.add_module("centre", [&](const ModuleConfig& section) {
      const auto centre = [&](const at::Tensor& x) {
        if (x.requires_grad()) sizes.insert(x.size(0));
        return x - x.mean(mixes ? 0 : -1, true);
      };
      return make_module(centre, section.in_keys(), section.out_keys());
    });
    const fs::path run = dir / c10::str("run", mixes);
    REQUIRE(cli({"train", config, "--out", run}, registry).status == 0);
    CHECK(sizes.contains(32) == mixes);
  }
}

TEST_CASE("a stored run with a long line, dropout and loose accents scores as it did, and trains on") {
  const TempDir dir;
  const fs::path runs = copy_earlier_runs(dir);
  const std::string data = "data.path=" + (runs / "pairs.tsv").string();
  constexpr double kStoredLoss = 2.4213;  // as release 2 gives it
  CHECK(nlohmann::json::parse(cli({"eval", runs / "pairs", data, "--json"}).out)["val_loss"].get<double>() ==
        Approx(kStoredLoss).epsilon(1e-4));
  REQUIRE(cli({"train", runs / "pairs", data, "--resume"}).status == 0);
  const auto last = read_metrics(runs / "pairs").back();
  CHECK(last["step"] == 40);
  CHECK(last["val_loss"].get<double>() < kStoredLoss);
}

TEST_CASE("a run of the first release keeps its tokens, and takes a prompt in either spelling") {
  const TempDir dir;
  const fs::path runs = copy_earlier_runs(dir);
  REQUIRE(cli({"train", runs / "text", "data.path=" + (runs / "text.txt").string(), "--extend", "1"}).status == 0);
  CHECK(alphabet_of(runs / "text") == "\n acefino\u00F1\u0301");
  if (!tensordict::detail::can_normalize()) return;
  const Model model = open_model(runs / "text");
  const GenerateOptions options{.max_tokens = 8, .warn = [](const std::string& message) { FAIL(message); }};
  CHECK(generate(model, "caf\u00E9", options) == generate(model, "cafe\u0301", options));
  CHECK(generate(model, "nin\u0303", options) == generate(model, "ni\u00F1", options));
}

TEST_CASE("fine-tuning inherits the vocabulary and grows it, from a run or its checkpoint") {
  const TempDir dir;
  const fs::path first = train(dir, "first", kTextConfig, repeated("bdf ", 40));
  for (const fs::path& init : {first, first / "checkpoint.safetensors"}) {
    const std::string name = init.stem().string();
    const Strings more{"train.init=" + init.string(), "optimizer.lr=0"};
    const fs::path fewer = train(dir, name + "_fewer", kTextConfig, repeated("df", 80), more);
    CHECK(alphabet_of(fewer) == "\n bdf");
    check_weights_kept(first, fewer);
    const fs::path other = train(dir, name + "_other", kTextConfig, repeated("caf ", 40), more);
    CHECK(alphabet_of(other) == "\n bdfac");
    check_weights_kept(first, other);
  }
}

TEST_CASE("a grown vocabulary resumes and is evaluated without the run that it came from") {
  const TempDir dir;
  const fs::path first = train(dir, "first", kTextConfig, repeated("bdf ", 40));
  const Strings init{"train.init=" + first.string()};
  const fs::path grown = train(dir, "grown", kTextConfig, repeated("caf ", 40), init);
  fs::rename(first, dir / "gone");

  train(dir, "grown", kTextConfig, repeated("caf ", 40), {init[0], "--extend", "1"});
  REQUIRE(cli({"train", grown, "--extend", "1"}).status == 0);
  CHECK(alphabet_of(grown) == "\n bdfac");
  const std::string data = "data.path=" + (dir / "grown.txt").string();
  for (const Strings& command :
       {Strings{"eval", grown, "--json"}, Strings{"eval", dir / "config.yaml", data, "--weights", grown, "--json"}}) {
    CHECK(nlohmann::json::parse(cli(command).out)["val_loss"].get<double>() ==
          Approx(read_summary(grown)["val_loss"].get<double>()));
  }
  CHECK(open_model(dir / "config.yaml", {.overrides = {data}, .weights = grown}).tokenizer->size() == 7);
}

TEST_CASE("fine-tuning on pairs takes longer and shorter texts too") {
  const TempDir dir;
  const fs::path first = train(dir, "first", kPairsConfig, numbered_pairs(40));
  const Strings more{"train.init=" + first.string(), "optimizer.lr=0"};
  check_weights_kept(first, train(dir, "shorter", kPairsConfig, "1\t2\n3\t4\n", more));
  CHECK(cli({"train", dir / "shorter", "--extend", "1"}).status == 0);

  // The run's own config records the sizes of the earlier data.
  const std::string data = "data.path=" + dir.write("longer.tsv", "one two\tuno dos\n1\t2\n").string();
  REQUIRE(cli({"train", first, data, more[0], more[1], "--out", dir / "longer"}).status == 0);
  CHECK(alphabet_of(dir / "longer") == "0123456789 denostuw");
  check_weights_kept(first, dir / "longer");
}

TEST_CASE("tokens that cannot be inherited, and weights of another width, are refused") {
  const TempDir dir;
  const fs::path first = train(dir, "first", kTextConfig, repeated("bdf ", 90));
  for (const fs::path& init : {first, first / "checkpoint.safetensors"}) {
    const auto refusal = [&](const std::string& change) {
      return cli({"train", dir / "config.yaml", "data.path=" + (dir / "first.txt").string(),
                  "train.init=" + init.string(), change, "--out", dir / "next"})
          .err;
    };
    CHECK_THAT(refusal("data.tokenizer=tests/fixtures/transformer/gpt2"), ContainsSubstring("its vocabulary differs"));
    CHECK_THAT(refusal("model.width=16"), ContainsSubstring("misshapen"));
  }
  CHECK_FALSE(fs::exists(dir / "next"));
}

TEST_CASE("composed and decomposed accents are the same text") {
  const TempDir dir;
  if (!tensordict::detail::can_normalize()) {
    CHECK_ERROR(ConfigError, "utf8proc", open_pairs("a\tb\n", "normalize: true"));
    return;
  }
  // Long enough to be read in several pieces.
  const std::string loose = repeated("e\u0301\u1112\u1161\u11AB x", 5000);
  const TokenizerPtr tokenizer = character_tokenizer(loose);
  CHECK(tokenizer->size() == 4);
  CHECK((tokenizer->decode(tokenizer->encode(loose)) == repeated("\u00E9\uD55C x", 5000)));
  CHECK(open_pairs("e\u0301\ta\n", "max_length: 1")->fingerprint() == open_pairs("\u00E9\ta\n", "")->fingerprint());
  CHECK(open_pairs("e\u0301\ta\n", "normalize: false")->tokenizer()->size() == 4);

  const Model model = open_model(train(dir, "run", kTextConfig, repeated("caf\u00E9 ", 30)));
  CHECK(model.tokenizer->encode("e\u0301") == model.tokenizer->encode("\u00E9"));
  CHECK(generate(model, "cafe\u0301", {.max_tokens = 9}) == generate(model, "caf\u00E9", {.max_tokens = 9}));
}

TEST_CASE("tokens keep their values at each width that they are stored in") {
  const TempDir dir;
  for (const int count : {255, 256, 33'000}) {
    std::string text;
    for (int code = 0x20000; code < 0x20000 + count; ++code) {
      for (const int byte : {0xF0, 0x80 | (code >> 12 & 63), 0x80 | (code >> 6 & 63), 0x80 | (code & 63)}) {
        text += static_cast<char>(byte);
      }
    }
    dir.write("text.txt", text);
    DataConfig config{tensordict::detail::parse_config("{path: text.txt, context: 1}", dir / "c.yaml"), true};
    const auto source = tensordict::detail::make_text_data(config);
    CHECK(source->validation(0, count).get("tokens").flatten().equal(at::arange(1, count + 1)));
  }
}

TEST_CASE("an unseen character in a prompt is refused, unless the caller asks to be warned") {
  const TempDir dir;
  const Model model = open_model(train(dir, "run", kTextConfig, repeated("bdf ", 40)));
  check_refused(cli({"generate", dir / "run", "--prompt", "b€d"}), "U+20AC");
  check_refused(cli({"generate", dir / "run", "--prompts", dir.write("prompts.txt", "bd\nb€d\n")}), "line 2");
  CHECK_ERROR(ConfigError, "U+20AC", generate(model, "b€d"));
  Strings warnings;
  const GenerateOptions options{.max_tokens = 9, .warn = [&](const std::string& text) { warnings.push_back(text); }};
  const std::string clean = generate(model, "bd", options);
  CHECK(generate(model, "b€d", options) == clean);
  CHECK(generate_each(model, {"bd", "Zbd", "Z"}, options) == Strings{clean, clean, ""});
  REQUIRE(warnings.size() == 2);
  CHECK_THAT(warnings[0], ContainsSubstring("\"€\" (U+20AC)"));
  CHECK_THAT(warnings[1], ContainsSubstring("lines 2, 3"));
  CHECK_ERROR(ConfigError, "U+005A", generate(model, "Z"));
}

TEST_CASE("prompts in batches give what they give one by one") {
  const TempDir dir;
  Strings prompts;
  for (int i = 0; i < 12; ++i) prompts.push_back(std::to_string(i * i * i * 7 + 1).substr(0, 1 + i % 4));
  const auto check_batches = [&](const fs::path& run) {
    const Model model = open_model(run);
    Strings alone;
    for (const std::string& prompt : prompts) alone.push_back(generate(model, prompt, {.max_tokens = 8}));
    CHECK(std::ranges::min(alone) != std::ranges::max(alone));
    CHECK(generate_each(model, prompts, {.max_tokens = 8}) == alone);
  };
  check_batches(train(dir, "pairs", kPairsConfig, numbered_pairs(120)));
  check_batches(train(dir, "unmasked", kPairsConfig, numbered_pairs(120), {"model.in_keys=[source, tokens]"}));
  prompts.emplace_back("98765432100123");  // longer than the context
  check_batches(train(dir, "text", kTextConfig, numbered_pairs(120)));
}

TEST_CASE("a file of prompts gives one line for each of its lines, or nothing") {
  const TempDir dir;
  const fs::path text =
      train(dir, "text", kTextConfig, repeated("a\\b\n", 40), {"train.steps=60", "optimizer.lr=0.03"});
  const fs::path prompts = dir.write("prompts.txt", "\uFEFFa\r\n\r\na\\b");
  CHECK(cli({"generate", text, "--prompts", prompts, "--max-tokens", "3"}).out == "a\\\\b\\n\n\na\\\\b\\na\\\\\n");
  CHECK(cli({"generate", text, "--prompts", prompts, "--prompt", "a"}).status == 2);
  CHECK(cli({"generate", text}).status == 2);

  const fs::path pairs = train(dir, "pairs", kPairsConfig, numbered_pairs(20));
  const CliResult result = cli({"generate", pairs, "--prompts", dir.write("long.txt", "1\n2\n123456\n")});
  CHECK(result.status == 2);
  CHECK(result.out.empty());
  CHECK_THAT(result.err, ContainsSubstring("line 3"));
}

}  // namespace tensordict::testing::text_test
