#pragma once

#include <tensordict/core/tree/levels.h>
#include <tensordict/nn/support/scopes.h>

#include <numeric>

namespace tensordict::detail {

/// The levels of the forest that a module is given. In a run on made-up values, which only finds shapes, a chain.
inline ForestLevels levels_of(const TensorDict& forest) {
  if (!LenientDistributions::active()) return {"", read_parents("", forest)};
  std::vector<int64_t> chain = read_parents("", forest.select({"parent"}).clone().fill_(-1));
  std::iota(chain.begin(), chain.end(), -1);
  return {"", std::move(chain)};
}

}  // namespace tensordict::detail
