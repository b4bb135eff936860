#pragma once

#include <tensordict/core/key.h>

namespace tensordict::detail {

/// Whether an out key is "_", whose output is dropped.
inline bool discards(const Key& key) { return key.size() == 1 && std::string_view(key[0]) == "_"; }

inline Keys without_discards(Keys keys) {
  std::erase_if(keys, discards);
  return keys;
}

}  // namespace tensordict::detail
