#include <tensordict/models/data/trees/split.h>

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>
#include <cmath>
#include <span>

namespace tensordict::detail {
namespace {

constexpr int64_t kFewestSubtrees = 16;

int64_t share_of(int64_t count, double share) {
  return static_cast<int64_t>(std::ceil(share * static_cast<double>(count)));
}

/// The nodes that make rows, depth first.
at::Tensor row_nodes(const Tree& tree, TreeRows::Sample sample) {
  const at::Tensor all = tree.nodes().contiguous();
  return sample == TreeRows::Sample::Children ? all.masked_select(at::isin(all, tree.leaves(), true, true)) : all;
}

/// The place of each node's parent among `ids`, which are depth first; -1 at the root.
std::vector<int64_t> parent_places(const Tree& tree, at::IntArrayRef ids) {
  std::vector<int64_t> parents;
  std::vector<int64_t> above;
  for (const NodeId id : ids) {
    while (!above.empty() && ids[above.back()] != tree.parent(id)) above.pop_back();
    const int64_t parent = above.empty() ? -1 : above.back();
    above.push_back(std::ssize(parents));
    parents.push_back(parent);
  }
  return parents;
}

std::vector<int64_t> subtree_sizes(const std::vector<int64_t>& parents) {
  std::vector<int64_t> sizes(parents.size(), 1);
  for (int64_t place = std::ssize(parents) - 1; place > 0; --place) sizes[parents[place]] += sizes[place];
  return sizes;
}

/// A mask of `wanted` nodes that has all below any of them. Without `tops`, siblings are taken together if they can be.
at::Tensor hold_out_subtrees(const std::vector<int64_t>& parents, int64_t wanted, bool tops, at::Generator& generator) {
  const int64_t count = std::ssize(parents);
  const std::vector<int64_t> sizes = subtree_sizes(parents);
  const at::Tensor mask = at::zeros({count}, at::kBool);
  bool* const held = mask.data_ptr<bool>();
  const at::Tensor shuffled = at::randperm(count, generator, at::kLong);
  const std::span order(shuffled.data_ptr<int64_t>(), static_cast<std::size_t>(count));

  const int64_t largest = std::max<int64_t>(wanted / kFewestSubtrees, 1);
  int64_t left = wanted;
  const auto take = [&](int64_t start, int64_t stop) {
    for (int64_t place = start; place < stop; ++place) left -= std::exchange(held[place], true) ? 0 : 1;
  };
  for (const int64_t top : order) {
    const int64_t start = tops ? top : top + 1;
    const int64_t stop = top + sizes[top];
    if (!held[top] && stop - start <= std::min(largest, left)) take(start, stop);
  }
  // A deep tree has too few small subtrees. In this order each node comes after those below it.
  if (left > 0) std::ranges::stable_sort(order, {}, [&](int64_t place) { return sizes[place]; });
  for (std::size_t i = 0; left > 0; ++i) take(order[i], order[i] + 1);
  return mask;
}

NodeSplit split_subtrees(const Tree& tree, double share, at::Generator& generator) {
  const at::Tensor ids = tree.nodes().contiguous();
  const int64_t count = ids.numel();
  const std::vector<int64_t> parents = parent_places(tree, at::IntArrayRef(ids.const_data_ptr<int64_t>(), count));
  const std::vector<int64_t> sizes = subtree_sizes(parents);
  const at::Tensor tops = at::zeros({count}, at::kBool), barred = at::zeros({count}, at::kBool);
  bool* const is_barred = barred.data_ptr<bool>();
  int64_t left = share_of(count, share);
  const int64_t largest = share == 1 ? count : std::max<int64_t>(left / kFewestSubtrees, 1);
  const at::Tensor shuffled = at::randperm(count, generator, at::kLong);
  for (const int64_t top : std::span(shuffled.const_data_ptr<int64_t>(), count)) {
    if (left <= 0) break;
    if (sizes[top] > largest || (top > 0 && sizes[parents[top]] <= largest)) continue;
    left -= sizes[top];
    tops.data_ptr<bool>()[top] = true;
    std::fill_n(is_barred + top, sizes[top], true);
    for (int64_t above = parents[top]; above >= 0 && !is_barred[above]; above = parents[above]) is_barred[above] = true;
  }
  // So that each subtree that is drawn has something to learn from.
  const at::Tensor running = at::constant_pad_nd(labelled_nodes(tree, ids).cumsum(0), {1, 0});
  const at::Tensor places = at::arange(count, at::kLong);
  const at::Tensor has_targets = running.take(places + at::tensor(sizes, at::kLong)) > running.take(places);
  return {NodePool(ids.masked_select(has_targets & ~barred)), ids.masked_select(has_targets & tops), true};
}

}  // namespace

NodePool::NodePool(const at::Tensor& ids, const at::Tensor& groups) {
  const auto [sorted, order] = (groups.defined() ? groups : at::zeros_like(ids)).sort(/*stable=*/true, 0, false);
  ids_ = ids.index_select(0, order);
  sizes_ = std::get<2>(at::unique_consecutive(sorted, false, /*return_counts=*/true));
  starts_ = sizes_.cumsum(0) - sizes_;
}

at::Tensor NodePool::draw(int64_t count, at::Generator& generator) const {
  return draw_from(at::randint(groups(), {count}, generator, at::kLong), generator);
}

at::Tensor NodePool::draw_from(const at::Tensor& groups, at::Generator& generator) const {
  const at::Tensor within = at::rand(groups.sizes(), generator, at::kDouble) * sizes_.index_select(0, groups);
  return ids_.index_select(0, starts_.index_select(0, groups) + within.to(at::kLong));
}

at::Tensor hold_out(int64_t count, double share, at::Generator& generator) {
  return at::randperm(count, generator, at::kLong) < share_of(count, share);
}

NodeSplit split_by_nodes(const Tree& tree, const TreeRows& rows) {
  at::Generator generator = at::detail::createCPUGenerator(rows.seed);
  const at::Tensor ids = row_nodes(tree, rows.sample);
  const at::Tensor held = hold_out(ids.numel(), rows.validation, generator);
  return {NodePool(ids.masked_select(~held)), ids.masked_select(held)};
}

NodeSplit split_by_rows(const Tree& tree, const TreeRows& rows) {
  const TreeRows::Sample sample = rows.sample;
  if (sample == TreeRows::Sample::Nodes) return split_by_nodes(tree, rows);
  at::Generator generator = at::detail::createCPUGenerator(rows.seed);
  if (sample == TreeRows::Sample::Subtrees) return split_subtrees(tree, rows.validation, generator);
  const at::Tensor ids = row_nodes(tree, rows.sample);
  const std::vector<int64_t> parents = parent_places(tree, at::IntArrayRef(ids.const_data_ptr<int64_t>(), ids.numel()));
  const bool is_paths = sample != TreeRows::Sample::Children;
  const at::Tensor held = hold_out_subtrees(parents, share_of(ids.numel(), rows.validation), is_paths, generator);
  const at::Tensor barred = held.clone();
  for (int64_t place = 1; !is_paths && place < ids.numel(); ++place) {
    if (held.const_data_ptr<bool>()[place]) barred.data_ptr<bool>()[parents[place]] = true;
  }
  const at::Tensor counts = sample == TreeRows::Sample::Ancestors ? labelled_nodes(tree, ids) : at::ones_like(held);
  return {NodePool(ids.masked_select(counts & ~barred)), ids.masked_select(counts & held)};
}

}  // namespace tensordict::detail
