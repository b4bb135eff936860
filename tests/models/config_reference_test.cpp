// Keeps docs/reference.md in step with the registry, and the tables of fields in step with the factories.

#include <tensordict/core/io.h>
#include <tensordict/core/ops.h>
#include <tensordict/models/config/document.h>
#include <tensordict/models/config/field_access.h>
#include <tensordict/models/config/pipeline/builder.h>
#include <tensordict/models/recipe.h>
#include <tensordict/models/recipe/assembler.h>
#include <tensordict/models/rl/environment.h>
#include <tensordict/models/train/options.h>
#include <tensordict/nn/state.h>

#include <ATen/CPUGeneratorImpl.h>

#include <set>
#include <sstream>

#include "support/errors.h"
#include "support/files.h"

namespace tensordict::config_reference_test {

using Names = std::set<std::string>;

namespace {

/// The YAML blocks of a page.
std::vector<std::string> examples_in(const std::string& text) {
  std::vector<std::string> examples;
  std::istringstream page(text);
  for (std::string line; std::getline(page, line);) {
    if (line != "```yaml") continue;
    std::string& example = examples.emplace_back();
    while (std::getline(page, line) && line != "```") example += line + "\n";
  }
  return examples;
}

const Registry& builtin() {
  static const Registry kRegistry = Registry::builtin();
  return kRegistry;
}

/// Calls `visit` with each section at or below `node` that has a table.
void for_each_table(
    const detail::ConfigNode& node,
    const std::function<void(const detail::ConfigNode&, const std::string& type, const FieldList&)>& visit) {
  if (node.path() == "train") visit(node, "train", detail::train_field_list());
  if (node.path() == "optimizer") visit(node, "optimizer", detail::optimizer_field_list());
  for (const auto& entry : detail::RegistryAccess::entries(builtin())) {
    if (node.find("type") != nullptr && node.find("type")->text == entry.type && *entry.info.about != '\0')
      visit(node, entry.type, entry.info.fields);
  }
  for (const detail::ConfigNode& child : node.children) for_each_table(child, visit);
}

/// The files that examples may name.
void write_example_files(const testing::TempDir& folder) {
  std::string text;
  for (int line = 0; line < 500; ++line) text += "To be, or not to be, that is the question.\n";
  folder.write("input.txt", text);
  std::string table = "temperature,pressure,site,status\n";
  for (int row = 0; row < 600; ++row) table += "20.5,101325,north,ok\n";
  folder.write("readings.csv", table);
  folder.write("trees.txt", "(3 (2 A) (4 film))\n(1 (2 a) (0 bore))\n");
  save(TensorDict({{"parent", at::tensor({-1, 0, -1}, at::kLong)}}, {3}), folder / "forest.safetensors");
  save(TensorDict({{"obs", at::rand({100, 4})}, {"action", at::arange(100) % 3}}, {100}), folder / "data.safetensors");
}

/// Writes out each default that `root` leaves out, and returns how many there were.
int64_t check_defaults(const Config& root, const std::function<TensorDict(const std::vector<std::string>&)>& outcome,
                       Names overrides = {}) {
  for_each_table(detail::ConfigAccess::node(root), [&](const auto& node, const auto&, const FieldList& fields) {
    const std::vector<detail::FieldEntry> rows = detail::FieldAccess::entries(fields);
    for (const detail::FieldEntry& row : rows) {
      if (!row.fallback.starts_with('`') || row.fallback.find('`', 1) != row.fallback.size() - 1) continue;
      const std::string value = row.fallback.substr(1, row.fallback.size() - 2);
      // Some are the name of another field, or of a type.
      const bool is_name = std::ranges::count(rows, value, &detail::FieldEntry::name) > 0 || value.ends_with("_loss");
      if (!is_name && node.find(row.name) == nullptr)
        overrides.insert(c10::str(node.path(), ".", row.name, "=", value));
    }
  });
  const TensorDict expected = outcome({});
  for (const std::string& written : overrides) {
    INFO(written);
    CHECK(equal(outcome({written}), expected));
  }
  return std::ssize(overrides);
}

/// A sample of the data, or the weights of the model and what it and the loss give in either mode.
TensorDict what_is_built(const Config& root) {
  at::manual_seed(0);
  const Registry registry = Registry::builtin();
  if (!root.has("model")) {
    const auto source = registry.make<DataSource>({root.child("data")});
    detail::check_all_read(root);
    at::Generator generator = at::detail::createCPUGenerator(0);
    return TensorDict({{"sample", source->sample(20, generator)}, {"held_out", at::tensor(source->validation_size())}},
                      {});
  }
  detail::Assembler assembler(root, registry);
  const ModulePtr model = assembler.model();
  const ModulePtr loss = root.has("loss") ? assembler.loss() : nullptr;
  TensorDict inputs({}, {3});
  for (const auto& [key, spec] : assembler.inputs()) {
    std::vector<int64_t> shape{3};
    shape.insert(shape.end(), spec.shape.begin(), spec.shape.end());
    inputs.set(
        key, spec.classes > 0 ? at::randint(spec.classes, shape, spec.dtype) : (at::rand(shape) * 0.9).to(spec.dtype));
    if (spec.dtype == at::kBool) inputs.get(key).fill_(true);
    if (key == Key("parent")) inputs.set(key, at::arange(3) - 1);
  }
  TensorDict built({{"weights", state_dict(*model).clone()}}, {});
  for (const bool training : {true, false}) {
    model->train(training);
    const TensorDict outputs = model->forward(inputs.clone());
    built.set(training ? "training" : "evaluation", loss ? loss->forward(outputs) : outputs);
  }
  return built;
}

}  // namespace

TEST_CASE("the manual's reference is the one that the registry gives") {
  INFO("To rewrite it: tensordict reference > docs/reference.md");
  CHECK((testing::read_text("docs/reference.md") == config_reference(builtin())));
}

TEST_CASE("every built-in type is described") {
  for (const auto& entry : detail::RegistryAccess::entries(builtin())) {
    INFO(entry.type);
    CHECK(*entry.info.about != '\0');
  }
}

TEST_CASE("a type of one's own gets an entry from its table") {
  struct Gain {
    double gain = 2;
  };
  Fields (*const table)(Gain&) = [](Gain& o) { return Fields{Field("gain", o.gain, "In |x|.").above(0).may_change()}; };
  Registry registry;
  registry.add_module("quiet", nullptr, {"Scales."}).add_module("loud", nullptr, {"Scales.", table, "a: 1\n---\nb: 2"});
  registry.add<Gain>("bare", nullptr);
  CHECK(config_reference(registry, "loud") ==
        "### `quiet`, `loud`\n\nScales.\n\n| Field | Default | Values | Meaning |\n|---|---|---|---|\n"
        "| `gain` | `2` | above 0 | For `loud`. In \\|x\\|. May change on resuming. |\n"
        "\n```yaml\na: 1\n```\n\n```yaml\nb: 2\n```\n");
  CHECK_THAT(config_reference(registry), Catch::Matchers::ContainsSubstring("## Other kinds\n\n### `bare`\n"));
  CHECK_ERROR(ConfigError, "did you mean \"loud\"", config_reference(registry, "luod"));
}

TEST_CASE("every example of the manual builds, and a type's table has the fields that it reads") {
  const testing::TempDir folder;
  write_example_files(folder);
  std::map<std::string, Names> asked;
  std::map<std::string, Names> listed;
  for (const std::string& example : examples_in(config_reference(builtin()) + testing::read_text("docs/configs.md"))) {
    INFO(example);
    const Config root = detail::parse_config(example, folder / "example.yaml");
    if (root.has("train")) {
      CHECK_NOTHROW(detail::read_train_options(root));
      continue;
    }
    if (root.has("model")) {
      detail::Assembler assembler(root, builtin());
      if (root.has("data")) CHECK_NOTHROW(assembler.data());
      CHECK_NOTHROW(root.has("loss") ? assembler.loss() : assembler.model());
    } else if (root.has("env")) {
      CHECK_NOTHROW(builtin().make<rl::Environment>(root.child("env")));
    } else {
      CHECK_NOTHROW(builtin().make<DataSource>({root.child("data")}));
    }
    for_each_table(detail::ConfigAccess::node(root),
                   [&](const auto& node, const std::string& type, const auto& fields) {
                     asked[type].insert(node.asked.begin(), node.asked.end());
                     for (const detail::FieldEntry& row : detail::FieldAccess::entries(fields))
                       listed[type].insert(row.name);
                   });
  }
  for (auto& [type, fields] : asked) {
    INFO(type);
    for (const char* common : {"type", "name", "repeat", "in_keys", "out_keys", "weight", "frames"})
      fields.erase(common);
    CHECK(fields == listed[type]);
  }
}

TEST_CASE("a field of a module, a loss or data that is written out at its default changes nothing") {
  const testing::TempDir folder;
  write_example_files(folder);
  int64_t tried = 0;
  for (const std::string& example : examples_in(config_reference(builtin()))) {
    INFO(example);
    const auto parse = [&](const std::vector<std::string>& overrides) {
      return detail::parse_config(example, folder / "example.yaml", overrides);
    };
    // Self-play has no rows until it is trained.
    if (example.find("self_play") != std::string::npos || parse({}).has("env") || parse({}).has("train")) continue;
    tried += check_defaults(parse({}), [&](const auto& overrides) { return what_is_built(parse(overrides)); });
  }
  CHECK(tried > 100);
}

TEST_CASE("a field of any kind of training that is written out at its default changes nothing") {
  const std::vector<std::pair<std::string, Names>> kinds{
      {"ppo", {}},
      {"sac", {}},
      {"dqn", {}},
      {"self_play_games", {}},
      {"self_play_rounds",
       {"data.game.type=k_in_a_row", "data.game.k=3", "data.noise=0.25", "data.test_simulations=8"}},
      {"table", {}}};
  for (const auto& [name, more] : kinds) {
    INFO(name);
    const std::string config = "tests/fixtures/release_2/configs/" + name + ".yaml";
    const auto trained = [&](const std::vector<std::string>& overrides) {
      Trainer trainer = Recipe(config, {.overrides = overrides}).trainer({});
      for (int step = 0; step < 3; ++step) trainer.step();
      return state_dict(*trainer.model());
    };
    CHECK(check_defaults(detail::load_config(config), trained, more) > 15);
  }
}

}  // namespace tensordict::config_reference_test
