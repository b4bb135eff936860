#pragma once

#include <tensordict/models/registry.h>

namespace tensordict::detail {

/// A field that every type of a kind has, and for which `Registry::make` wraps what the factory gives.
/// A type that reads a field of that name itself is left alone.
struct KindWrapper {
  std::string field;
  /// Takes and gives an object of the kind.
  std::function<std::shared_ptr<void>(const std::shared_ptr<void>& made, const Config& section)> wrap;
};

void add_wrapper(Registry& registry, std::type_index kind, KindWrapper wrapper);

}  // namespace tensordict::detail
