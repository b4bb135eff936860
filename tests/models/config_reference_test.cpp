// Keeps docs/configs.md in step with the registry.

#include <tensordict/core/io.h>
#include <tensordict/core/ops.h>
#include <tensordict/models/config/document.h>
#include <tensordict/models/config/node.h>
#include <tensordict/models/config/pipeline/builder.h>
#include <tensordict/models/games.h>
#include <tensordict/models/recipe.h>
#include <tensordict/models/recipe/assembler.h>
#include <tensordict/models/rl/environment.h>
#include <tensordict/nn/state.h>

#include <ATen/CPUGeneratorImpl.h>

#include <regex>
#include <set>
#include <sstream>

#include "support/errors.h"
#include "support/files.h"

namespace tensordict {

using Names = std::set<std::string>;

namespace {

/// The text from one heading to the next.
struct Section {
  std::string chapter;
  Names types{};
  Names fields{};
  std::vector<std::string> examples{};
  std::vector<std::pair<std::string, std::string>> defaults{};  // those that are one plain value
};

/// The words in backticks.
Names code_words(const std::string& text) {
  Names words;
  std::istringstream stream(text);
  for (std::string word; std::getline(stream, word, '`') && std::getline(stream, word, '`');) words.insert(word);
  return words;
}

/// From a row of a table whose first columns are the fields and their defaults.
void read_defaults(const std::string& row, Section& section) {
  const std::regex columns(
      R"(\| (`[^|]*) \| ((`[^`]*`|[-0-9][-0-9.,e]*)(, (`[^`]*`|[-0-9][-0-9.e]*))*)(, for [^|]*)? \|.*)");
  std::smatch cells;
  if (!std::regex_match(row, cells, columns)) return;
  const auto words = [](const std::string& cell) {
    const std::regex word("`([^`]*)`|([-0-9]([-0-9.e]|,[0-9])*)");
    std::vector<std::string> found;
    for (std::sregex_iterator at(cell.begin(), cell.end(), word), end; at != end; ++at) {
      found.push_back((*at)[1].matched ? at->str(1) : std::regex_replace(at->str(2), std::regex(","), ""));
    }
    return found;
  };
  const std::vector<std::string> fields = words(cells[1]);
  const std::vector<std::string> values = words(cells[2]);
  for (std::size_t i = 0; i < fields.size() && (values.size() == 1 || values.size() == fields.size()); ++i) {
    const std::string& value = values[i % values.size()];
    // Some are another field's value.
    if (!section.fields.contains(value)) section.defaults.emplace_back(fields[i], value);
  }
}

std::vector<Section> read_reference() {
  std::vector<Section> sections(1);
  std::istringstream page(testing::read_text("docs/configs.md"));
  for (std::string line; std::getline(page, line);) {
    if (line.starts_with("## ")) {
      sections.push_back({line.substr(3)});
    } else if (line.starts_with("### ")) {
      sections.push_back({sections.back().chapter, code_words(line)});
    } else if (line.starts_with("| `")) {
      sections.back().fields.merge(code_words(line.substr(0, line.find('|', 1))));
      read_defaults(line, sections.back());
    } else if (line == "```yaml") {
      std::string& example = sections.back().examples.emplace_back();
      while (std::getline(page, line) && line != "```") example += line + "\n";
    }
  }
  return sections;
}

void check_listed(const std::string& chapter, const std::vector<std::string>& registered) {
  Names listed;
  for (const Section& section : read_reference()) {
    if (section.chapter == chapter) listed.insert(section.types.begin(), section.types.end());
  }
  CHECK(listed == Names(registered.begin(), registered.end()));
}

void collect_asked(const detail::ConfigNode& node, const Names& types, Names& asked) {
  const detail::ConfigNode* type = node.find("type");
  if (type != nullptr && types.contains(type->text)) asked.insert(node.asked.begin(), node.asked.end());
  for (const detail::ConfigNode& child : node.children) collect_asked(child, types, asked);
}

Names without_common(Names fields) {
  for (const char* common : {"type", "name", "repeat", "in_keys", "out_keys"}) fields.erase(common);
  return fields;
}

/// The files that examples may name.
void write_example_files(const testing::TempDir& folder) {
  std::string text;
  for (int line = 0; line < 500; ++line) text += "To be, or not to be, that is the question.\n";
  folder.write("input.txt", text);
  std::string table = "temperature,pressure,site,status\n";
  for (int row = 0; row < 600; ++row) table += "20.5,101325,north,ok\n";
  folder.write("readings.csv", table);
  save(TensorDict({{"obs", at::rand({100, 4})}, {"action", at::arange(100) % 3}}, {100}), folder / "data.safetensors");
}

/// Overrides that each write out one default which `node`, or one below it, leaves out.
void collect_defaults(const detail::ConfigNode& node, const std::vector<Section>& reference, Names& overrides) {
  const detail::ConfigNode* type = node.find("type");
  for (const Section& section : reference) {
    const bool is_settings = section.chapter == "Training" && section.types.empty();
    if (is_settings ? node.path() != "optimizer" && node.path() != "train"
                    : type == nullptr || !section.types.contains(type->text)) {
      continue;
    }
    for (const auto& [field, value] : section.defaults) {
      if (node.find(field) == nullptr) overrides.insert(c10::str(node.path(), ".", field, "=", value));
    }
  }
  for (const detail::ConfigNode& child : node.children) collect_defaults(child, reference, overrides);
}

/// Returns how many fields were tried. Those of another type in the same table are unknown, and are passed over.
int64_t check_defaults(const Config& root, const std::function<TensorDict(const std::vector<std::string>&)>& outcome,
                       Names overrides = {}) {
  static const std::vector<Section> kReference = read_reference();
  collect_defaults(detail::ConfigAccess::node(root), kReference, overrides);
  const TensorDict expected = outcome({});
  int64_t tried = 0;
  for (const std::string& written : overrides) {
    INFO(written);
    try {
      const TensorDict found = outcome({written});
      CHECK(equal(found, expected));
      ++tried;
    } catch (const ConfigError& error) {
      CHECK_THAT(error.what(), Catch::Matchers::ContainsSubstring("unknown field"));
    }
  }
  return tried;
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

TEST_CASE("the reference has a section for every type, and for no other") {
  const Registry registry = Registry::builtin();
  check_listed("Modules",
               detail::RegistryAccess::types(registry, detail::RegistryAccess::kind_of(detail::Role::Module)));
  check_listed("Losses", detail::RegistryAccess::types(registry, detail::RegistryAccess::kind_of(detail::Role::Loss)));
  check_listed("Data", detail::RegistryAccess::types(registry, typeid(DataSource)));
  check_listed("Games", detail::RegistryAccess::types(registry, typeid(TurnBasedGame)));
  check_listed("Environments", detail::RegistryAccess::types(registry, typeid(rl::Environment)));
}

TEST_CASE("every example of the reference builds, and a type's table has the fields that it reads") {
  const testing::TempDir folder;
  write_example_files(folder);
  const Registry registry = Registry::builtin();
  for (const Section& section : read_reference()) {
    if (section.chapter == "Training") continue;
    INFO(section.chapter << ": " << (section.types.empty() ? "" : *section.types.begin()));
    Names asked;
    for (const std::string& example : section.examples) {
      const Config root = detail::parse_config(example, folder / "example.yaml");
      if (root.has("model")) {
        detail::Assembler assembler(root, registry);
        if (root.has("data")) CHECK_NOTHROW(assembler.data());
        CHECK_NOTHROW(root.has("loss") ? assembler.loss() : assembler.model());
      } else if (root.has("env")) {
        CHECK_NOTHROW(registry.make<rl::Environment>(root.child("env")));
      } else {
        CHECK_NOTHROW(registry.make<DataSource>({root.child("data")}));
        CHECK_NOTHROW(detail::check_all_read(root));
      }
      collect_asked(detail::ConfigAccess::node(root), section.types, asked);
    }
    // The hopper has no example, since it needs a model file.
    if (section.types.empty() || section.types.contains("hopper")) continue;
    CHECK(asked.contains("type"));  // An example uses it.
    CHECK(without_common(section.fields) == without_common(asked));
  }
}

TEST_CASE("a field of a module, a loss or data that is written out at its default changes nothing") {
  const testing::TempDir folder;
  write_example_files(folder);
  int64_t tried = 0;
  for (const Section& section : read_reference()) {
    if (section.chapter != "Modules" && section.chapter != "Losses" && section.chapter != "Data") continue;
    for (const std::string& example : section.examples) {
      // Self-play has no rows until it is trained.
      if (example.find("self_play") != std::string::npos) continue;
      INFO(example);
      const auto parse = [&](const std::vector<std::string>& overrides) {
        return detail::parse_config(example, folder / "example.yaml", overrides);
      };
      tried += check_defaults(parse({}), [&](const auto& overrides) { return what_is_built(parse(overrides)); });
    }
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

}  // namespace tensordict
