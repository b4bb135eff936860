#include <tensordict/models/data/padding.h>

#include <ATen/ATen.h>

#include <algorithm>
#include <numeric>
#include <span>

namespace tensordict::detail {
namespace {

/// For each sequence, the length in each row.
using RowLengths = std::vector<std::span<const int64_t>>;

/// Element n is how many positions the first n of `rows` take when they are padded alike.
std::vector<int64_t> padded_sizes(const RowLengths& lengths, const std::vector<int64_t>& rows) {
  std::vector<int64_t> sizes(rows.size() + 1);
  for (const std::span<const int64_t> sequence : lengths) {
    int64_t longest = 0;
    for (int64_t n = 1; n <= std::ssize(rows); ++n) {
      longest = std::max(longest, sequence[rows[n - 1]]);
      sizes[n] += n * longest;
    }
  }
  return sizes;
}

/// Adds the parts of `rows`, which are sorted by length, to `parts`.
void cut_rows(const RowLengths& lengths, const std::vector<int64_t>& rows, const LeastSaving& least,
              std::vector<std::vector<int64_t>>& parts) {
  const std::vector<int64_t> heads = padded_sizes(lengths, rows);
  const std::vector<int64_t> tails = padded_sizes(lengths, {rows.rbegin(), rows.rend()});
  const auto saving = [&](int64_t cut) { return heads.back() - heads[cut] - tails[rows.size() - cut]; };
  int64_t best = 0;
  for (int64_t cut = 1; cut < std::ssize(rows); ++cut) {
    if (saving(cut) > saving(best)) best = cut;
  }
  if (saving(best) < std::max<int64_t>(least.positions, least.share * static_cast<double>(heads.back())))
    return parts.push_back(rows);
  cut_rows(lengths, {rows.begin(), rows.begin() + best}, least, parts);
  cut_rows(lengths, {rows.begin() + best, rows.end()}, least, parts);
}

}  // namespace

std::vector<TensorDict> split_by_length(const TensorDict& batch, const std::vector<PaddedKeys>& sequences,
                                        const LeastSaving& least) {
  std::vector<at::Tensor> counts;
  RowLengths lengths;
  std::vector<int64_t> totals(batch.size(0));
  for (const PaddedKeys& sequence : sequences) {
    const at::Tensor& count = counts.emplace_back(batch.get(sequence.mask).sum(1));
    std::ranges::transform(totals, lengths.emplace_back(count.const_data_ptr<int64_t>(), totals.size()), totals.begin(),
                           std::plus());
  }
  std::vector<int64_t> rows(totals.size());
  std::iota(rows.begin(), rows.end(), 0);
  std::ranges::stable_sort(rows, {}, [&](int64_t row) { return totals[row]; });
  std::vector<std::vector<int64_t>> groups;
  cut_rows(lengths, rows, least, groups);

  // A share of a batch, as a rank takes, may be padded for a row that is not in it.
  const int64_t needed = padded_sizes(lengths, rows).back();
  int64_t held = 0;
  for (const PaddedKeys& sequence : sequences) held += batch.get(sequence.mask).numel();
  if (groups.size() == 1 && static_cast<double>(held - needed) <= least.share * static_cast<double>(held))
    return {batch};

  std::vector<TensorDict> parts;
  for (const std::vector<int64_t>& group : groups) {
    const at::Tensor chosen = at::tensor(group, at::kLong);
    TensorDict& part = parts.emplace_back(batch.index({chosen}));
    for (std::size_t i = 0; i < sequences.size(); ++i) {
      const int64_t longest = std::max<int64_t>(counts[i].index({chosen}).max().item<int64_t>(), 1);
      const auto trim = [&](const Key& key) {
        const Value value = part[key];
        if (value.is_tensor()) {
          part.set(key, value.tensor().narrow(1, 0, longest).contiguous());
        } else {
          part.set(key,
                   value.tensordict().index({at::indexing::Slice(), at::indexing::Slice(0, longest)}).contiguous());
        }
      };
      trim(sequences[i].mask);
      std::ranges::for_each(sequences[i].values, trim);
    }
  }
  return parts;
}

}  // namespace tensordict::detail
