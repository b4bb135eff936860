#include <tensordict/core/support/dtype.h>
#include <tensordict/core/support/message.h>
#include <tensordict/core/tree/levels.h>
#include <tensordict/core/tree/state.h>

#include <algorithm>
#include <numeric>
#include <ranges>

namespace tensordict::detail {
namespace {

std::vector<int64_t> rows_up_to(std::size_t count) {
  std::vector<int64_t> rows(count);
  std::iota(rows.begin(), rows.end(), 0);
  return rows;
}

/// An empty `op` is for a module, whose name comes before its errors anyway.
std::string opening(std::string_view op) { return op.empty() ? "" : c10::str(op, ": "); }

}  // namespace

std::vector<int64_t> read_parents(std::string_view op, const TensorDict& forest) {
  if (forest.dim() != 1) fail<ShapeError>(opening(op), "a forest has batch size [nodes], not ", forest.batch_size());
  if (!forest.contains("parent")) {
    fail<KeyError>(opening(op), "a forest needs \"parent\"",
                   suggest("parent", dotted_names(forest.keys(Scope::Leaves))));
  }
  const at::Tensor parent = forest.get("parent");
  if (parent.dim() != 1) {
    fail<ShapeError>(opening(op), "\"parent\" has shape ", parent.sizes(), ", expected ", forest.batch_size());
  }
  if (parent.scalar_type() != at::kLong) {
    fail<TypeError>(opening(op), "\"parent\" is ", dtype_name(parent.scalar_type()), ", not int64");
  }
  std::vector<int64_t> parents = Ids(op.empty() ? "forest" : op, parent, "parents").list().vec();
  const int64_t count = std::ssize(parents);
  for (int64_t row = 0; row < count; ++row) {
    if (parents[row] >= -1 && parents[row] < count) continue;
    fail<TreeError>(opening(op), "the parent of row ", row, " is ", parents[row], ", expected a row from 0 to ",
                    count - 1, ", or -1 for a root");
  }
  return parents;
}

RowGroups::RowGroups(std::span<const int64_t> rows, std::span<const int64_t> group_of, int64_t count)
    : rows(rows.size()), starts(count + 1) {
  for (const int64_t row : rows) ++starts[group_of[row] + 1];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  std::vector<int64_t> next = starts;
  for (const int64_t row : rows) this->rows[next[group_of[row]]++] = row;
}

RowGroups::RowGroups(std::span<const int64_t> group_of)
    : RowGroups(rows_up_to(group_of.size()), group_of, group_of.empty() ? 0 : std::ranges::max(group_of) + 1) {}

std::vector<int64_t> RowGroups::sizes() const {
  std::vector<int64_t> all(size());
  for (int64_t group = 0; group < size(); ++group) all[group] = starts[group + 1] - starts[group];
  return all;
}

ForestLevels::ForestLevels(std::string_view op, std::vector<int64_t> parents)
    : parent(std::move(parents)), depth(parent.size()), height(parent.size()) {
  std::vector<int64_t> waiting(parent.size());  // for so many children
  for (const int64_t above : parent) {
    if (above >= 0) ++waiting[above];
  }
  std::vector<int64_t> upwards = rows_up_to(parent.size());
  std::erase_if(upwards, [&](int64_t row) { return waiting[row] > 0; });
  for (std::size_t i = 0; i < upwards.size(); ++i) {
    const int64_t above = parent[upwards[i]];
    if (above < 0) continue;
    height[above] = std::max(height[above], height[upwards[i]] + 1);
    if (--waiting[above] == 0) upwards.push_back(above);
  }
  if (upwards.size() < parent.size()) {
    const auto row = std::ranges::find_if(waiting, [](int64_t children) { return children > 0; }) - waiting.begin();
    fail<TreeError>(opening(op), "\"parent\" has a cycle: row ", row, " is its own ancestor; a root's parent is -1");
  }
  for (const int64_t row : std::views::reverse(upwards)) depth[row] = parent[row] < 0 ? 0 : depth[parent[row]] + 1;
}

}  // namespace tensordict::detail
