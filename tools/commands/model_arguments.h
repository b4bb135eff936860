#pragma once

#include <tensordict/models/exported.h>
#include <tensordict/models/recipe.h>
#include <tensordict/tools/commands/command.h>
#include <tensordict/tools/progress.h>

#include <sstream>

namespace tensordict::detail {

/// What the commands that open a model share.
struct ModelArguments {
  std::string model;
  std::vector<std::string> overrides;
  std::string weights;
  std::vector<std::string> ignore;
  std::vector<std::string> rename;

  std::filesystem::path path() const { return find_config(model); }

  /// The model, overrides such as `example`, and then `others`.
  std::vector<CommandArgument> with_model(const std::string& example, std::vector<CommandArgument> others) {
    others.insert(others.begin(),
                  {{"model", &model, kAnyModel, true}, {"overrides", &overrides, "Fields to set, such as " + example}});
    return others;
  }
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
  /// All of those, and --weights.
  std::vector<CommandArgument> with_all(const std::string& example, std::vector<CommandArgument> others) {
    others.push_back({"--weights", &weights, "Other weights: a run folder, a checkpoint or a stored state dict"});
    return with_edits(with_model(example, std::move(others)));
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
  OpenOptions open_options() const { return {overrides, weights, log_warning, edits()}; }
  Recipe recipe(const Registry& registry) const { return Recipe(path(), open_options(), registry); }
  /// Warns if no weights were loaded.
  Model open(const Registry& registry) const {
    Model opened = open_model(path(), open_options(), registry);
    if (!opened.trained && !opened.module->parameters().empty()) {
      log_warning("The weights are random; give --weights or a run folder to use trained ones.");
    }
    return opened;
  }
};

/// Trains to the end, and describes the result on the leading rank. Throws if a signal stops it, once that is saved.
std::string train_run(const Recipe& recipe, const Recipe::Run& run);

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
