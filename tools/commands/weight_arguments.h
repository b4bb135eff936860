#pragma once

#include <tensordict/models/exported.h>
#include <tensordict/models/model.h>
#include <tensordict/tools/commands/command.h>
#include <tensordict/tools/progress.h>

#include <sstream>

namespace tensordict::detail {

/// The options of the commands that take weights from elsewhere.
struct WeightArguments {
  std::string path;
  std::vector<std::string> ignore;
  std::vector<std::string> rename;

  /// `others`, and then --ignore and --rename.
  std::vector<CommandArgument> with_edits(std::vector<CommandArgument> others) {
    others.push_back({.name = "--ignore",
                      .value = &ignore,
                      .help = "Leave out weights, such as log_std or 'critic.*'",
                      .repeated = true});
    others.push_back({.name = "--rename",
                      .value = &rename,
                      .help = "Replace the start of weights' names: OLD=NEW",
                      .repeated = true});
    return others;
  }
  /// The same with --weights.
  std::vector<CommandArgument> with_all(std::vector<CommandArgument> others) {
    others.push_back({"--weights", &path, "Other weights: a run folder, a checkpoint or a stored state dict"});
    return with_edits(std::move(others));
  }

  WeightEdits edits() const {
    WeightEdits made{ignore};
    for (const std::string& rule : rename) {
      const std::size_t equals = rule.find('=');
      if (equals == std::string::npos) throw ConfigError("--rename takes OLD=NEW, got " + rule);
      made.rename.emplace_back(rule.substr(0, equals), rule.substr(equals + 1));
    }
    return made;
  }
  OpenOptions open_options(const std::vector<std::string>& overrides) const {
    return {overrides, path, log_warning, edits()};
  }
  /// Warns if no weights were loaded.
  Model open(const std::filesystem::path& given, const std::vector<std::string>& overrides,
             const Registry& registry) const {
    Model model = open_model(given, open_options(overrides), registry);
    if (!model.trained && !model.module->parameters().empty() && whole_exported(*model.module) == nullptr) {
      log_warning("The weights are random; give --weights or a run folder to use trained ones.");
    }
    return model;
  }
};

/// Names may be parted by commas as well as by spaces.
inline Keys read_keys(const std::vector<std::string>& words) {
  Keys keys;
  for (const std::string& word : words) {
    std::istringstream names(word);
    for (std::string name; std::getline(names, name, ',');) keys.push_back(Key::from_dotted(name));
  }
  return keys;
}

}  // namespace tensordict::detail
