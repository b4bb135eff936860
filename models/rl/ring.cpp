#include <tensordict/core/index/row_kernel.h>
#include <tensordict/core/storage/plain.h>
#include <tensordict/core/support/shape.h>
#include <tensordict/models/rl/ring.h>

#include <c10/util/ScopeExit.h>

#include <cstring>
#include <ranges>

namespace tensordict::rl::internal {
namespace {

using detail::fail;

/// Without the allocations of `keys`.
std::size_t count_leaves(const detail::Storage& level) {
  std::size_t count = 0;
  level.for_each([&](const std::string& /*name*/, const Value& value) {
    count += value.is_tensor() ? 1 : count_leaves(*detail::Access::nested(value));
  });
  return count;
}

TensorDict allocate_like(const TensorDict& rows, at::IntArrayRef batch) {
  return rows.apply(
      [&](const at::Tensor& leaf) {
        return detail::allocate(detail::replace_prefix(leaf.sizes(), rows.dim(), batch), leaf.scalar_type());
      },
      batch);
}

const bool* flags_at(const std::vector<Column>& columns, const Key& key) {
  const Column* column = find_column(columns, key);
  if (column == nullptr) return nullptr;
  if (column->tensor.scalar_type() != at::kBool || column->width != 1) {
    fail<TypeError>("ReplayBuffer: ", detail::quote_key(key), " must be one bool for each row");
  }
  return column->all<bool>().data();
}

}  // namespace

void Ring::allocate(const TensorDict& steps, int64_t streams) {
  if (steps.is_empty()) fail<KeyError>("ReplayBuffer: the rows have no entries");
  const TensorDict rows = steps.device() ? steps.contiguous().cpu() : steps.contiguous();
  double bytes = 0;
  for (const Value& leaf : rows.values(Scope::Leaves)) {
    bytes += static_cast<double>(detail::row_bytes(leaf.tensor(), rows.dim()));
  }
  check_room(bytes * static_cast<double>(capacity_), c10::str("a replay buffer of ", capacity_, " rows"));
  storage_ = allocate_like(rows, capacity_);
  columns_ = columns_of(*storage_);
  for (const Column& column : columns_) detail::advise_huge_pages(column.tensor);
  streams_ = streams;
  done_ = flags_at(columns_, {"next", "done"});
  is_init_ = flags_at(columns_, "is_init");
  for (const Column& column : columns_) {
    if (column.key == instance_key() && column.width == sizeof(int)) instance_ = column.all<int>().data();
    const Column* next = column.key[0] == "obs" ? find_column(columns_, Key("next") / column.key) : nullptr;
    if (next != nullptr && next->spec() == column.spec()) observations_.emplace_back(column, *next);
  }
}

void Ring::write(const TensorDict& steps) {
  const int64_t streams = steps.dim() == 2 ? steps.size(0) : 1;
  if (streams != streams_) {
    fail<ShapeError>("extend: batch size ", steps.batch_size(), " has ", streams, " streams, and the first had ",
                     streams_);
  }
  const auto forget = c10::make_scope_exit([&] { sources_.clear(); });
  for (const Column& column : columns_) {
    const at::Tensor given = detail::as_raw(column.entry_of("extend", steps, column.key, steps.batch_size()));
    const auto overlaps = [&](const Column& own) { return given.is_alias_of(own.tensor); };
    sources_.push_back(std::ranges::any_of(columns_, overlaps) ? given.clone() : given);
  }
  if (count_leaves(detail::storage_of(steps)) != columns_.size()) {
    for (const Key& key : steps.keys(Scope::Leaves)) {
      // Rows that were stored without their instances are told apart by their observations.
      if (storage_->contains(key) || key == instance_key()) continue;
      fail<KeyError>("extend: the first rows had no ", detail::quote_key(key));
    }
  }

  const int64_t length = steps.size(-1);
  const int64_t count = streams * length;
  constexpr int64_t kRowsAtOnce = 1 << 14;
  for (int64_t first = std::max<int64_t>(count - capacity_, 0); first < count; first += std::ssize(source_rows_)) {
    const int64_t slot = (written_ + first) % capacity_;
    source_rows_.resize(std::min({count - first, capacity_ - slot, kRowsAtOnce}));
    for (int64_t i = 0; i < std::ssize(source_rows_); ++i) {
      source_rows_[i] = (first + i) % streams * length + (first + i) / streams;
    }
    if (mark_ && slot < *mark_) keep_replaced(slot, std::ssize(source_rows_));
    for (std::size_t k = 0; k < columns_.size(); ++k) {
      const Column& column = columns_[k];
      detail::gather_rows(detail::bytes_for_writing(column.tensor) + slot * column.width, detail::bytes_of(sources_[k]),
                          column.width, {source_rows_.data(), std::ssize(source_rows_)});
    }
  }
  written_ += count;
}

void Ring::mark() {
  mark_ = written_;
  replaced_.clear();
  replaced_bytes_.clear();
}

void Ring::keep_replaced(int64_t slot, int64_t count) {
  for (const Column& column : columns_) {
    const std::byte* first = column.data + slot * column.width;
    replaced_bytes_.insert(replaced_bytes_.end(), first, first + count * column.width);
  }
  replaced_.emplace_back(slot, count);
}

void Ring::rewind() {
  const std::byte* next = replaced_bytes_.data() + replaced_bytes_.size();
  for (const auto& [slot, count] : std::views::reverse(replaced_)) {
    for (const Column& column : std::views::reverse(columns_)) {
      next -= count * column.width;
      std::copy_n(next, count * column.width, column.data + slot * column.width);
    }
  }
  written_ = mark_.value_or(written_);
  mark();
}

void Ring::restore(const TensorDict& rows, int64_t written) {
  for (const Column& column : columns_) column.tensor.narrow(0, 0, rows.size(0)).copy_(rows.get(column.key));
  written_ = written;
}

TensorDict Ring::held() const {
  return storage_ ? storage_->index({at::indexing::Slice(0, size())}) : TensorDict({}, {0});
}

TensorDict Ring::empty_rows(at::IntArrayRef batch) const { return allocate_like(storage_.value(), batch); }

int64_t Ring::next_slot(int64_t slot) const {
  if ((done_ != nullptr && done_[slot]) || position_of(slot) + streams_ >= written_) return -1;
  const int64_t next = (slot + streams_) % capacity_;
  if ((is_init_ != nullptr && is_init_[next]) || (instance_ != nullptr && instance_[next] != instance_[slot]))
    return -1;
  for (const auto& [before, after] : observations_) {
    if (std::memcmp(after.data + slot * after.width, before.data + next * after.width, after.width) != 0) return -1;
  }
  return next;
}

}  // namespace tensordict::rl::internal
