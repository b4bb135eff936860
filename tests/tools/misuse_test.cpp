// Configs, files and command lines that could be taken for something else.

#include <tensordict/core/io.h>
#include <tensordict/models/inference.h>
#include <tensordict/models/recipe.h>
#include <tensordict/nn/make_module.h>
#include <tensordict/nn/state.h>

#include <sys/stat.h>

#include <random>

#include "tools/sheet.h"

namespace tensordict::testing::misuse_test {

using Catch::Matchers::ContainsSubstring;
using nlohmann::json;
namespace fs = std::filesystem;

namespace {

/// The contents of every file below `folder`.
std::map<fs::path, std::string> files_in(const fs::path& folder) {
  std::map<fs::path, std::string> files;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.is_regular_file()) files[entry.path()] = read_text(entry.path());
  }
  return files;
}

fs::path copy_gpt2(const TempDir& dir) {
  for (const char* part : {"gpt2", "gpt2_vocab"}) fs::copy(fs::path("tests/fixtures/transformer") / part, dir / "gpt2");
  return dir / "gpt2";
}

}  // namespace

TEST_CASE_METHOD(Sheet, "a workbook, a look-alike in YAML and labels from 1 are named with their remedy") {
  const std::string table =
      table_of("a,b,c", 20, [](int i) { return c10::str(i % 2, ",", 1 + i % 2, ",", 2 * (i % 2) - 1); });
  check_refused(train(table, "columns: {c: a, y: b}", scores("c", 2), kCrossEntropy), "data.categories");
  check_refused(train(table, "columns: {c: a, y: c}", scores("c", 2), kCrossEntropy), "data.categories");
  check_refused(train(table, "columns: {c: c, y: a}", scores("c", 2), kCrossEntropy), "data.categories");
  REQUIRE(train(table, "columns: {x: [a], y: [b]}").status == 0);

  const std::string book = dir.write("book.xlsx", std::string("PK\3\4\x14\0\6\0\x08\0", 10));
  for (const Arguments& command : {Arguments{"check", dir / "c.yaml", "data.path=" + book}, Arguments{"inspect", book},
                                   Arguments{"run", run, "--input", book, "--output", dir / "out.csv"}}) {
    check_refused(cli(command), "save the sheet as \"CSV UTF-8\"");
  }
  for (const char* name : {"out.xlsx", "out.ods", "out.parquet", "out.json"}) {
    check_refused(cli({"run", run, "--input", dir / "t.csv", "--output", dir / name}), "end the name in .csv");
    CHECK_FALSE(fs::exists(dir / name));
  }

  const auto check = [&](const std::string& text) {
    return cli({"check", dir.write("odd.yaml", "inputs: {x: {shape: [1]}}\nmodel:\n  type: tanh\n" + text)});
  };
  check_refused(check("\u00A0\u00A0in_keys: [x]\n"), "odd.yaml:4:1: this is a no-break space");
  check_refused(check("  in_keys:\u00A0[x]\n"), "odd.yaml:4:11: this is a no-break space");
  check_refused(check("  in_keys: [x]\u00A0\n"), "odd.yaml:4:15: this is a no-break space");
  check_refused(check("  in_keys: [x\u200B]\n"), "zero-width space");
  check_refused(check("  in_keys: [“x”]\n"), "curly quote");
  check_refused(check("  in_keys: [x]\ntrain: {steps:5}\n"), "a plain colon and a space");
  CHECK(check("  in_keys: [x]  # a\u00A0 “note”\n  out_keys: [a\u00A0b]\n").status == 0);
}

TEST_CASE_METHOD(Sheet, "a size that cannot be met is refused by its field") {
  const auto check = [&](const std::string& shape, const std::string& model) {
    return cli(
        {"check", dir.write("c.yaml", "inputs: {x: {shape: " + shape + "}}\nmodel: {in_keys: [x], " + model + "}")});
  };
  for (const std::string size : {"3000000000000", "4611686018427387904"}) {
    check_refused(check("[4]", "type: linear, out_features: " + size), "model.out_features: ");
    check_refused(check("[4]", "type: mlp, out_features: 2, hidden: [8, " + size + "]"), "model.hidden.1: ");
    for (const char* type : {"gru", "lstm"}) {
      check_refused(check("[4]", c10::str("type: ", type, ", out_keys: [y], hidden_size: ", size)),
                    "model.hidden_size: ");
    }
    check_refused(check("[1, 4]", "type: conv, out_channels: " + size), "model.out_channels: ");
    check_refused(check("[" + size + "]", "type: tanh"), "inputs.x.shape.0: ");
    check_refused(cli({"check", "configs/transformer.yaml", "model.width=" + size}), "model.width: ");
    check_refused(cli({"check", "configs/transformer.yaml", "model.head_width=" + size}), "model.head_width: ");
    check_refused(cli({"check", "configs/transformer.yaml", "model.head_width=2", "model.heads=" + size}),
                  "model.heads: ");
    check_refused(cli({"check", "configs/tree_transformer.yaml", "data.max_path=" + size}), "data.max_path: ");
  }
  check_refused(train("id,b\n3000000000000,1\n7,2\n", "columns: {c: id, y: [b]}", scores("c", 1)), "data.categories");
}

TEST_CASE_METHOD(Sheet, "under a limit on the size of files, a command fails with a message and leaves nothing") {
  REQUIRE(
      train(table_of("a,b", 300, [](int i) { return c10::str(i % 9, ",1"); }), "columns: {x: [a], y: [b]}").status ==
      0);
  save(TensorDict({{"x", at::zeros({1000, 1})}}, {1000}), dir / "x.safetensors");
  const Arguments capped{"/bin/sh", "-c", R"(ulimit -f 1 && exec "$@")", "sh", TENSORDICT_PROGRAM};
  for (const Arguments& command : {Arguments{"run", run, "--input", dir / "t.csv", "--output", dir / "out/p.csv"},
                                   Arguments{"convert", dir / "x.safetensors", dir / "out/folder"}}) {
    CHECK(Process(capped + command, dir / "log").end(0) == 2);
    CHECK_THAT(read_text(dir / "log"), ContainsSubstring("File too large"));
    CHECK(fs::is_empty(dir / "out"));
  }
}

TEST_CASE_METHOD(Sheet, "no command overwrites one of its inputs or a run's files, however the path is spelled") {
  const std::string table = table_of("a,b", 20, [](int i) { return c10::str(i % 9, ",1"); });
  REQUIRE(train(table, "columns: {x: [a], y: [b]}").status == 0);
  const fs::path other_run = dir / "other";
  fs::copy(run, other_run);
  const fs::path config = dir / "c.yaml";
  const fs::path input = dir.write("new.csv", table);
  const fs::path weights = dir / "w.safetensors";
  save(read_model(run), weights);
  const fs::path folder = dir / "memmap";
  save(TensorDict({{"x", at::zeros({4, 1})}, {{"next", "x"}, at::ones({4, 1})}}, {4}), folder);
  const fs::path gpt2 = copy_gpt2(dir);
  const fs::path robot = dir.write("robot.yaml", "env: {type: hopper, path: robot/main.xml}\nmodel: " + kLine);
  dir.write("robot/main.xml", "<mujoco><include file = 'parts/leg.xml'/></mujoco>");
  dir.write("robot/parts/leg.xml", "<mujoco/>");
  const fs::path game = dir / "game.yaml";
  fs::copy("configs/self_play.yaml", game);
  const fs::path data = dir / "t.csv";

  struct Case {
    Arguments command;  // The output follows.
    std::vector<fs::path> inputs;
    std::string ending{};
  };
  const std::vector<Case> cases{
      {{"run", run, "--input", input, "--output"}, {input, data, run}, ".csv"},
      {{"run", fs::path(run) / "checkpoint.safetensors", "--input", input, "--output"}, {data}},
      {{"run", config, "data.path=" + input.string(), "--weights", weights, "--input", folder, "--output"},
       {config, data, input, weights, folder, folder / "next", folder / "x.memmap"}},
      {{"convert", folder / "next"}, {folder, folder / "next"}},
      {{"convert", weights}, {weights}},
      {{"export", config, "--weights", weights, "--output"}, {config, data, weights}, ".onnx"},
      {{"export", gpt2, "--output"}, {gpt2, gpt2 / "model.safetensors", gpt2 / "merges.txt"}, ".onnx"},
      {{"profile", run, "--repeats", "1", "--trace"}, {data}},
      {{"profile", robot, "--trace"}, {robot, dir / "robot/main.xml", dir / "robot/parts/leg.xml"}},
      {{"compare", run, "--output"}, {data}, ".svg"},
      {{"play", game, "--seat", "9", "--dot"}, {game}},
      {{"train", config, "--out"}, {config, data, folder, run}}};
  const auto before = files_in(dir.path());
  const TempDir links;
  std::mt19937 random(22);
  int count = 0;
  for (Case one : cases) {
    for (const auto& entry : fs::directory_iterator(other_run)) one.inputs.push_back(entry.path());
    one.inputs.push_back(other_run / "best.safetensors");
    for (const fs::path& kept : one.inputs) {
      fs::path path = kept;
      for (auto steps = random() % 4; steps > 0; --steps) {
        const fs::path link = links / c10::str(++count, one.ending);
        switch (random() % 4) {
          case 0:
            path = fs::absolute(path).lexically_relative(fs::current_path());
            break;
          case 1:
            path = path.parent_path() / "." / path.filename();
            break;
          case 2:
            fs::create_directory_symlink(fs::absolute(path).parent_path(), link);
            path = link / path.filename();
            break;
          default:
            fs::create_symlink(fs::absolute(path), link);
            path = link;
        }
      }
      // Some commands take one ending only.
      if (!one.ending.empty() && path.extension() != one.ending) {
        fs::create_symlink(fs::absolute(path), links / c10::str(++count, one.ending));
        path = links / c10::str(count, one.ending);
      }
      const CliResult result = cli(one.command + Arguments{path});
      CAPTURE(one.command, kept, path);
      CHECK(result.status == 2);
      CHECK_THAT(result.err, ContainsSubstring("would replace") || ContainsSubstring("choose another folder") ||
                                 ContainsSubstring("are both") || ContainsSubstring("not saved as .json"));
      REQUIRE((files_in(dir.path()) == before));
    }
  }

  for (int again = 0; again < 2; ++again) {
    CHECK(cli({"run", run, "--input", input, "--output", fs::path(run) / "predictions.csv"}).status == 0);
  }
  REQUIRE(mkfifo((dir / "pipe.csv").c_str(), 0600) == 0);
  check_refused(cli({"run", run, "--input", input, "--output", dir / "pipe.csv"}), "a device or a pipe");
}

TEST_CASE("an exported tokenizer states what transformers 4 would assume otherwise") {
  const TempDir dir;
  const fs::path folder = copy_gpt2(dir);
  dir.write(folder / "tokenizer_config.json", R"({"add_prefix_space": true})");
  REQUIRE(cli({"export", folder, "--output", dir / "out"}).status == 0);
  json config = json::parse(read_text(dir / "out/tokenizer_config.json"));
  CHECK(config["model_input_names"] == json::array({"input_ids", "attention_mask"}));
  CHECK(config["add_prefix_space"] == true);
}

TEST_CASE("a tied model that stores only its head gives the same logits") {
  const TempDir dir;
  const auto logits = [](const fs::path& folder, bool mapped) {
    const TensorDict tokens({{"tokens", at::arange(5, at::kLong).unsqueeze(0)}}, {1});
    return open_model(folder, {.map_weights = mapped}).module->forward(tokens).get("logits");
  };
  const fs::path folder = copy_gpt2(dir);
  const at::Tensor wanted = logits(folder, false);
  TensorDict renamed({}, {});
  for (const auto& [key, value] : load(folder / "model.safetensors").items(Scope::Leaves)) {
    renamed.set(key.str().ends_with("wte.weight") ? Key{"lm_head", "weight"} : key, value.tensor());
  }
  save(renamed, folder / "model.safetensors");
  const at::NoGradGuard no_grad;
  for (const bool mapped : {false, true}) CHECK(logits(folder, mapped).allclose(wanted, 1e-4, 1e-5));
}

TEST_CASE("a run resumes with another value of a field only if its type's table allows that") {
  Registry registry = Registry::builtin();
  const auto make = [](const ModuleConfig& config) {
    config.has("label");
    config.has("gain");
    return make_module([](const at::Tensor& x) { return x; }, config.in_keys(), config.out_keys());
  };
  registry.add_module("tanh", make, {"", {Field("label", "").may_change(), Field("gain", "")}});
  const TempDir dir;
  const Arguments train{"train", write_classifier(dir), "--out", dir / "run", "--resume"};
  REQUIRE(cli(train, registry).status == 0);
  CHECK(cli(train + Arguments{"model.modules.1.label=b"}, registry).status == 0);
  check_refused(cli(train + Arguments{"model.modules.1.gain=2"}, registry), "model.modules.1.gain was not set");
}

}  // namespace tensordict::testing::misuse_test
