#include <tensordict/models/data/forests/trees.h>
#include <tensordict/models/data/trees/source.h>

#include <ATen/ATen.h>

#include <numeric>

namespace tensordict::detail {
namespace {

std::vector<int64_t> tree_numbers(std::string_view op, const TensorDict& forest) {
  const ForestLevels levels(op, read_parents(op, forest));
  std::vector<int64_t> numbers(levels.parent.size());
  int64_t count = 0;
  for (const RowGroups from_roots(levels.depth); const int64_t row : from_roots.rows) {
    numbers[row] = levels.parent[row] < 0 ? count++ : numbers[levels.parent[row]];
  }
  return numbers;
}

TensorDict rows_with_parents(const TensorDict& forest, const std::vector<int64_t>& rows,
                             const std::vector<int64_t>& parents) {
  return forest.index({at::tensor(rows, at::kLong)}).to_tensordict().set("parent", at::tensor(parents, at::kLong));
}

/// The paths down to `ends`, at which alone it is labelled.
TensorDict paths_to(const TensorDict& forest, const at::Tensor& ends) {
  const std::vector<int64_t> above = read_parents("", forest);
  std::vector<bool> is_kept(above.size());
  for (int64_t row : std::span(ends.const_data_ptr<int64_t>(), ends.numel())) {
    for (; row >= 0 && !is_kept[row]; row = above[row]) is_kept[row] = true;
  }
  std::vector<int64_t> rows, parents, places(above.size());
  for (int64_t row = 0; row < std::ssize(above); ++row) {
    places[row] = std::ssize(rows);
    if (is_kept[row]) rows.push_back(row);
  }
  parents.reserve(rows.size());
  for (const int64_t row : rows) parents.push_back(above[row] < 0 ? -1 : places[above[row]]);
  const at::Tensor labelled = at::zeros({forest.size(0)}, at::kBool).index_fill_(0, ends, true);
  return rows_with_parents(forest.copy().set("labelled", labelled), rows, parents);
}

}  // namespace

Trees::Trees(std::string_view op, TensorDict forest)
    : forest_(std::move(forest)), groups_(tree_numbers(op, forest_)), parents_(read_parents(op, forest_)) {
  std::vector<int64_t> places(parents_.size());
  for (int64_t tree = 0; tree < size(); ++tree) {
    for (int64_t place = 0; const int64_t row : rows(tree)) places[row] = place++;
  }
  for (int64_t& parent : parents_) parent = parent < 0 ? -1 : places[parent];
}

at::Tensor Trees::rows(int64_t begin, int64_t end) const {
  const int64_t* const all = groups_.rows.data();
  return at::tensor(at::IntArrayRef(all + groups_.starts[begin], all + groups_.starts[end]), at::kLong);
}

TensorDict Trees::take(std::span<const int64_t> trees) const {
  std::vector<int64_t> taken, parents;
  for (const int64_t tree : trees) {
    for (const int64_t first = std::ssize(taken); const int64_t row : rows(tree)) {
      taken.push_back(row);
      parents.push_back(parents_[row] < 0 ? -1 : first + parents_[row]);
    }
  }
  return rows_with_parents(forest_, taken, parents);
}

TensorDict Trees::take(int64_t begin, int64_t end) const {
  std::vector<int64_t> trees(end - begin);
  std::iota(trees.begin(), trees.end(), begin);
  return take(trees);
}

at::Tensor sibling_positions(std::span<const int64_t> parents) {
  std::vector<int64_t> counts(parents.size()), positions;
  positions.reserve(parents.size());
  for (const int64_t parent : parents) positions.push_back(parent < 0 ? 0 : counts[parent]++);
  return at::tensor(positions, at::kLong);
}

TensorDict forest_part(const DataSource& data, const TensorDict& batch, int64_t begin, int64_t end, int64_t total) {
  if (const auto* tree = dynamic_cast<const TreeSource*>(&data); tree != nullptr && tree->gives_ancestors()) {
    const at::Tensor ends = batch.get("labelled").nonzero().flatten();
    return paths_to(batch, ends.slice(0, ends.numel() * begin / total, ends.numel() * end / total));
  }
  const Trees trees("the data's batch", batch);
  return trees.take(trees.size() * begin / total, trees.size() * end / total);
}

}  // namespace tensordict::detail
