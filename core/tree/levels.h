#pragma once

// The shape of a forest: what every walk over one starts from.

#include <tensordict/core/tensordict.h>

#include <span>

namespace tensordict::detail {

/// A forest's `parent` on the CPU. Throws unless the batch size is [nodes] and each parent is one int64, and TreeError,
/// naming the row, for one that is neither a row nor -1.
std::vector<int64_t> read_parents(std::string_view op, const TensorDict& forest);

/// Rows in numbered groups.
struct RowGroups {
  /// Puts each of `rows` in the group `group_of[row]`, which is below `count`. They keep their order there.
  RowGroups(std::span<const int64_t> rows, std::span<const int64_t> group_of, int64_t count);
  /// The same for all rows, with as many groups as are named.
  explicit RowGroups(std::span<const int64_t> group_of);

  int64_t size() const { return std::ssize(starts) - 1; }
  std::span<const int64_t> operator[](int64_t group) const {
    return {rows.data() + starts[group], rows.data() + starts[group + 1]};
  }
  std::vector<int64_t> sizes() const;

  std::vector<int64_t> rows;    ///< Group after group.
  std::vector<int64_t> starts;  ///< Where each group starts among them, and then their number.
};

/// For each row of a forest. `RowGroups(depth)` are its levels from the roots, and `RowGroups(height)` from the leaves.
struct ForestLevels {
  /// Takes what `read_parents` gives. Throws TreeError, naming a row, if there is a cycle.
  ForestLevels(std::string_view op, std::vector<int64_t> parents);

  std::vector<int64_t> parent;
  std::vector<int64_t> depth;   ///< 0 at a root.
  std::vector<int64_t> height;  ///< 0 at a leaf, and otherwise one more than its highest child's.
};

}  // namespace tensordict::detail
