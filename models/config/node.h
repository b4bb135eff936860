#pragma once

// The tree behind Config. It is edited while a config is read, and from then on only its record of use changes.

#include <tensordict/models/config/config.h>

#include <cstddef>
#include <map>
#include <string_view>

namespace tensordict::detail {

constexpr std::size_t kMaxConfigBytes = 1U << 20U;
constexpr std::size_t kMaxConfigValues = 100'000;
constexpr std::size_t kMaxConfigDepth = 64;

/// A ConfigError that already says where.
struct PlacedError : ConfigError {
  using ConfigError::ConfigError;
};

/// A required field that the file leaves empty, for an override to fill.
struct BlankFieldError : PlacedError {
  using PlacedError::PlacedError;
};

/// A file or an override.
struct ConfigSource {
  std::string name;
  std::filesystem::path folder;  // what relative paths start from
};

struct Place {
  std::shared_ptr<const ConfigSource> source;
  int line = 0;  // from 1; 0 in an override
  int column = 0;

  /// "file:line:column"
  std::string str() const;
  [[noreturn]] void fail(const std::string& message) const;
};

struct ConfigNode {
  enum class Sort : std::uint8_t { Null, Scalar, List, Mapping };

  Sort sort = Sort::Null;
  Place place{};
  std::string text{};
  bool quoted = false;
  std::vector<ConfigNode> children{};

  std::string name{};  // in the mapping that holds it
  Place name_place{};
  const ConfigNode* parent = nullptr;  // set once the tree is finished
  bool resolved = false;               // no references are left at or below it
  bool definition = false;             // lies outside the sections, for references or aliases to use

  mutable std::vector<std::string> asked{};
  mutable std::vector<std::string> may_change{};  // the fields that its type lets a resumed run change
  mutable bool read_as_path = false;
  mutable std::map<std::string, std::string> settled{};  // fields that its type has worked out, to be saved so

  const ConfigNode* find(std::string_view field) const;
  bool was_asked(const std::string& field) const;
  /// Such as "model.modules.0".
  std::string path() const;
  /// Whether it is a definition, or a mapping of nothing else.
  bool only_defines() const;
};

/// Bounds what aliases and references expand to.
class ConfigBudget {
 public:
  /// Counts `node` and all below it, placed `depth` levels down, and fails at `place` beyond a limit.
  void spend(const ConfigNode& node, std::size_t depth, const Place& place);
  void spend_text(std::size_t bytes, const Place& place);

 private:
  std::size_t values_ = 0;
  std::size_t bytes_ = 0;
};

struct ConfigAccess {
  static const ConfigNode& node(const Config& config) { return *config.node_; }
  /// Another node of the same tree.
  static Config beside(const Config& config, const ConfigNode& node) { return Config({config.node_, &node}); }
  /// Finishes a tree.
  static Config adopt(ConfigNode root);
};

/// The top-level names that a config can have, besides its own definitions.
const std::vector<std::string>& config_sections();

/// One YAML document, with aliases and `<<` expanded. Without `has_lines`, places name only the source.
ConfigNode parse_yaml(const std::string& text, const std::shared_ptr<const ConfigSource>& source, bool has_lines,
                      ConfigBudget& budget);

/// The YAML of a mapping, without its definitions.
std::string write_yaml(const ConfigNode& root);

/// A scalar as `write_yaml` has it: a path is absolute.
std::string written_value(const ConfigNode& node);

/// A scalar as a path that holds from the working directory.
std::filesystem::path path_in(const ConfigNode& node);

/// Throws a BlankFieldError about `field`.
[[noreturn]] void fail_blank(const Config& config, const std::string& field, const std::string& message);

/// Throws for the first field of this mapping itself that nothing has asked for.
void check_fields_read(const ConfigNode& mapping);

}  // namespace tensordict::detail
