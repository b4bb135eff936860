#include <tensordict/core/index/batch_index.h>
#include <tensordict/core/index/row_kernel.h>
#include <tensordict/core/storage/uneven.h>

#include <array>

namespace tensordict::detail {
namespace {

/// A few rows are too few for the gather kernel to fetch ahead, so the cache misses of all leaves are started at once.
void prefetch_rows(const PlainStorage& level, Rows rows) {
  constexpr int64_t kCacheLine = 64;
  constexpr int64_t kMostBytes = 4 * kCacheLine;
  for (const auto& [name, value] : level.entries()) {
    if (const PlainStorage* child = plain_child(value)) {
      prefetch_rows(*child, rows);
    } else if (const at::Tensor& leaf = Access::tensor(value); is_raw(leaf)) {
      const int64_t width = row_bytes(leaf, 1);
      const std::byte* data = bytes_of(leaf);
      for (int64_t offset = 0; offset < std::min(width, kMostBytes); offset += kCacheLine) {
        for (int64_t i = 0; i < rows.count; ++i) __builtin_prefetch(data + rows.numbers[i] * width + offset);
      }
    }
  }
}

}  // namespace

void Storage::for_each(Visitor visit) const {
  for (const std::string& name : names()) {
    const StoragePtr nested = child(name);
    visit(name, nested ? Value(wrap(nested)) : Value(read(name)));
  }
}

StoragePtr Storage::index(const BatchIndex& index) const {
  constexpr int64_t kFewRows = 32;
  if (kind_ == Kind::Plain && index.steps().size() == 1 && index.steps()[0].type == BatchIndex::Step::Type::Pick) {
    const at::Tensor& picks = index.steps()[0].picks;
    if (picks.numel() <= kFewRows) {
      prefetch_rows(static_cast<const PlainStorage&>(*this), {picks.const_data_ptr<int64_t>(), picks.numel()});
    }
  }
  return map_batch(
      *this, index.shape(), [&](const at::Tensor& leaf) { return index.read(leaf); },
      [&] { return origins_of(index); });
}

StoragePtr Storage::clone() const {
  return map_batch(
      *this, batch(), [](const at::Tensor& leaf) { return clone_leaf(leaf); },
      [&] { return spliced_origins(batch_.size(), 0, 0, 0); });
}

std::string_view kind_name(Kind kind) {
  constexpr std::array<std::string_view, 5> kNames{"Plain", "LazyStack", "Sub", "View", "Saved"};
  return kNames[static_cast<std::size_t>(kind)];
}

}  // namespace tensordict::detail
