// Keeps docs/configs.md in step with the registry.

#include <tensordict/core/io.h>
#include <tensordict/models/config/document.h>
#include <tensordict/models/config/node.h>
#include <tensordict/models/games.h>
#include <tensordict/models/pipeline/assembler.h>
#include <tensordict/models/pipeline/builder.h>
#include <tensordict/models/rl/environment.h>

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
};

/// The words in backticks.
Names code_words(const std::string& text) {
  Names words;
  std::istringstream stream(text);
  for (std::string word; std::getline(stream, word, '`') && std::getline(stream, word, '`');) words.insert(word);
  return words;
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

}  // namespace

TEST_CASE("the reference has a section for every type, and for no other") {
  const Registry registry = Registry::builtin();
  check_listed("Modules", detail::type_names(detail::RegistryAccess::modules(registry)));
  check_listed("Losses", detail::type_names(detail::RegistryAccess::losses(registry)));
  check_listed("Data", detail::RegistryAccess::types(registry, typeid(Dataset)));
  check_listed("Games", detail::RegistryAccess::types(registry, typeid(TurnBasedGame)));
  check_listed("Environments", detail::RegistryAccess::types(registry, typeid(rl::Environment)));
}

TEST_CASE("every example of the reference builds, and a type's table has the fields that it reads") {
  // The files that examples may name.
  const testing::TempDir folder;
  std::string text;
  for (int line = 0; line < 500; ++line) text += "To be, or not to be, that is the question.\n";
  folder.write("input.txt", text);
  std::string table = "temperature,pressure,site,status\n";
  for (int row = 0; row < 600; ++row) table += "20.5,101325,north,ok\n";
  folder.write("readings.csv", table);
  save(TensorDict({{"obs", at::rand({100, 4})}, {"action", at::arange(100) % 3}}, {100}), folder / "data.safetensors");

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
        CHECK_NOTHROW(registry.make<Dataset>({root.child("data")}));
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

}  // namespace tensordict
