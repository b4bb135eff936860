#pragma once

// Reading and writing whole configs.

#include <tensordict/models/config/config.h>

#include <algorithm>
#include <map>

namespace tensordict::detail {

/// Reads a YAML file, applies `a.b=value` overrides and resolves `${path}` references.
Config load_config(const std::filesystem::path& file, const std::vector<std::string>& overrides = {});

/// The same for text, which stands for `file` in messages and relative paths.
Config parse_config(const std::string& text, const std::filesystem::path& file,
                    const std::vector<std::string>& overrides = {});

/// Throws for the first field, at any depth, that nothing has asked for, naming the nearest one that was.
void check_all_read(const Config& config);

/// The shortest text that reads back as `value`.
std::string spell_number(double value);

/// A text that a config reads back as `text`, though that has a `${`.
std::string escape_references(std::string text);

/// YAML that reads back as `config`: resolved, with every path that was read as one made absolute.
std::string to_yaml(const Config& config);

/// Every scalar under its dotted path, such as "model.modules.0.type", with paths made absolute as in `to_yaml`.
using FlatConfig = std::map<std::string, std::string>;
FlatConfig flatten_config(const Config& config);
/// The scalar at `path`, or "not set".
std::string value_at(const FlatConfig& config, const std::string& path);
/// The paths at which the configs are not all alike.
std::vector<std::string> differing_paths(const std::vector<FlatConfig>& configs);

/// The paths of the fields that the types which have been built let a resumed run change.
std::vector<std::string> changeable_paths(const Config& config);

/// Rethrows the current exception as a ConfigError at `where`, unless it names its own place.
[[noreturn]] void rethrow_at(const Config& where, const std::string& prefix = {});

}  // namespace tensordict::detail
