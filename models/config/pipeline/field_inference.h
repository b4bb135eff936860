#pragma once

#include <tensordict/models/config/node.h>
#include <tensordict/models/inferred.h>

#include <map>
#include <optional>

namespace tensordict::detail {

/// The fields that an algorithm knows, and which sections have taken them.
class FieldInference {
 public:
  explicit FieldInference(const InferredFields& fields = {});

  /// As `inferring`.
  Config section_with(const Config& section, const std::string& field);
  /// What is known at that path.
  std::optional<Config> find(const Key& path) const;
  /// The same, which `section` then gets at its own path `field`.
  std::optional<Config> take(const Key& path, const Config& section, const Key& field);
  /// A copy of `node` in which those sections have the fields.
  ConfigNode filled_in(const ConfigNode& node) const;

 private:
  Config known_;
  std::map<const ConfigNode*, std::map<Key, Config>> taken_;
};

}  // namespace tensordict::detail
