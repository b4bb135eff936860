#pragma once

// What tells batches that are forests from those whose rows stand alone.

#include <tensordict/models/config/source.h>

namespace tensordict::detail {

/// Whether these are the entries of forests: `parent`, and `labelled`, which marks the nodes that a loss is to see.
inline bool are_forests(const Specs& specs) {
  const auto has = [&](const char* key, at::ScalarType dtype) {
    const auto found = specs.find(key);
    return found != specs.end() && found->second.shape.empty() && found->second.dtype == dtype;
  };
  return has("parent", at::kLong) && has("labelled", at::kBool);
}

/// The labelled rows of a forest, which are no forest any more; the forest itself if that is all of them.
inline TensorDict labelled_rows(const TensorDict& forest) {
  const at::Tensor rows = forest.get("labelled").nonzero().squeeze(1);
  return rows.numel() == forest.size(0) ? forest : forest.index({rows});
}

}  // namespace tensordict::detail
