#pragma once

#include <tensordict/models/config/node.h>
#include <tensordict/models/inferred.h>

#include <set>

namespace tensordict::detail {

/// The fields that an algorithm knows, and which sections have taken them.
class FieldInference {
 public:
  explicit FieldInference(const InferredFields& fields = {});

  /// As `inferring`.
  Config section_with(const Config& section, const std::string& field);
  /// A copy of `node` in which those sections have the fields.
  ConfigNode filled_in(const ConfigNode& node) const;

 private:
  Config known_;
  std::map<const ConfigNode*, std::set<std::string>> taken_;
};

}  // namespace tensordict::detail
