#pragma once

#include <tensordict/models/model.h>
#include <tensordict/tools/commands/command.h>
#include <tensordict/tools/progress.h>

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
};

}  // namespace tensordict::detail
