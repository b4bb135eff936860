#include <tensordict/core/index/row_kernel.h>
#include <tensordict/core/io/pages.h>
#include <tensordict/core/ops.h>
#include <tensordict/core/storage/walk.h>
#include <tensordict/core/support/shape.h>
#include <tensordict/models/model/weights/parts.h>
#include <tensordict/models/rl/ring.h>

#include <c10/util/ScopeExit.h>

#include <cstring>
#include <numeric>
#include <ranges>

namespace tensordict::rl::internal {
namespace {

using detail::fail;

/// Without the allocations of `keys`.
std::size_t count_leaves(const detail::Storage& level) {
  std::size_t count = 0;
  level.for_each([&](const std::string& /*name*/, const Value& value) {
    count += value.is_leaf() ? 1 : count_leaves(*detail::Access::nested(value));
  });
  return count;
}

TensorDict allocate_like(const TensorDict& rows, at::IntArrayRef batch) {
  const auto allocate_leaf = [&](const at::Tensor& leaf) {
    const detail::Shape sizes = detail::replace_prefix(leaf.sizes(), rows.dim(), batch);
    return detail::is_text(leaf) ? detail::empty_texts(sizes) : detail::allocate(sizes, leaf.scalar_type());
  };
  const auto no_names = [&] { return detail::Origins(batch.size(), detail::kNewDim); };
  return detail::wrap(detail::map_leaves(detail::storage_of(rows), batch, allocate_leaf, no_names));
}

const bool* flags_at(const std::vector<Column>& columns, const Key& key) {
  const Column* column = find_column(columns, key);
  if (column == nullptr) return nullptr;
  if (column->tensor.scalar_type() != at::kBool || column->width != 1) {
    fail<TypeError>("ReplayBuffer: ", detail::quote_key(key), " must be one bool for each row");
  }
  return column->all<bool>().data();
}

/// Whether the entry lies in a level with further batch dimensions, which the numbers of its frames would lack.
bool has_own_batch(const TensorDict& rows, const Key& key) {
  return key.size() > 1 && rows.get_tensordict(std::vector(key.begin(), key.end() - 1)).dim() > rows.dim();
}

[[noreturn]] void refuse_rows() { fail<Error>("load_state: the replay buffer's rows are damaged"); }

/// `rows` with one batch dimension, which a file from elsewhere may not record.
TensorDict as_rows(const TensorDict& rows) {
  const std::vector<Value> leaves = rows.values(Scope::Tensors);
  if (leaves.empty() || leaves[0].tensor().dim() == 0) refuse_rows();
  return rows.copy().set_batch_size(leaves[0].tensor().size(0));
}

}  // namespace

void Ring::allocate(const TensorDict& steps, int64_t streams) {
  if (steps.keys(Scope::Tensors).empty()) fail<KeyError>("ReplayBuffer: the rows have no entries that are tensors");
  const TensorDict given = steps.device() ? steps.contiguous().cpu() : steps.contiguous();
  TensorDict rows = allocate_like(given, 0);
  const std::vector<Column> all = columns_of(rows);
  double bytes = 0;
  for (const Column& column : all) {
    const Column* next = column.key[0] != "next" ? find_column(all, Key("next") / column.key) : nullptr;
    if (next == nullptr || next->spec() != column.spec() || count_frames(column.spec()) == 0) continue;
    if (has_own_batch(rows, column.key) || has_own_batch(rows, next->key)) continue;
    pools_.push_back({FramePool(column.spec(), capacity_), column.key});
    const FramePool& pool = pools_.back().pool;
    bytes += static_cast<double>(pool.bytes_for(detail::bytes_of(detail::as_raw(given.get(column.key))),
                                                detail::bytes_of(detail::as_raw(given.get(next->key)))));
    for (const Key& key : {column.key, next->key}) rows.set(key, detail::allocate({0, pool.frames()}, at::kLong));
  }
  lay_out(rows, streams, bytes);
}

void Ring::lay_out(const TensorDict& rows, int64_t streams, double bytes) {
  for (const Value& leaf : rows.values(Scope::Leaves)) {
    const auto width = static_cast<double>(detail::row_bytes(detail::Access::tensor(leaf), 1));
    bytes += leaf.is_texts() ? detail::kBytesPerText * width : width;
  }
  check_room(bytes * static_cast<double>(capacity_), c10::str("a replay buffer of ", capacity_, " rows"));
  storage_ = allocate_like(rows, capacity_);
  shown_ = columns_ = columns_of(*storage_);
  text_keys_ = detail::text_keys(detail::storage_of(rows));
  for (Pooled& pooled : pools_) {
    const auto show = [&](const Key& key) {
      const Column* column = find_column(columns_, key);
      if (column == nullptr || column->spec() != Spec{.shape = {pooled.pool.frames()}, .dtype = at::kLong})
        refuse_rows();
      shown_[column - columns_.data()] = Column(key, 0, pooled.pool.observation());
      return static_cast<std::size_t>(column - columns_.data());
    };
    pooled.before = show(pooled.key);
    pooled.after = show(Key("next") / pooled.key);
  }
  for (const Column& column : columns_) detail::advise_huge_pages(column.tensor);
  streams_ = streams;
  done_ = flags_at(columns_, {"next", "done"});
  is_init_ = flags_at(columns_, "is_init");
  // Frames that equal those of the step before have their numbers, so the numbers can be compared in their place.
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
  for (const Column& column : shown_) {
    const at::Tensor given = detail::as_raw(column.entry_of("extend", steps, column.key, steps.batch_size()));
    const auto overlaps = [&](const Column& own) { return given.is_alias_of(own.tensor); };
    sources_.push_back(std::ranges::any_of(columns_, overlaps) ? given.clone() : given);
  }
  if (count_leaves(detail::storage_of(steps)) != columns_.size() + text_keys_.size()) {
    for (const Key& key : steps.keys(Scope::Leaves)) {
      // Rows that were stored without their instances are told apart by their observations.
      if (storage_->contains(key) || key == instance_key()) continue;
      fail<KeyError>("extend: the first rows had no ", detail::quote_key(key));
    }
  }

  const int64_t length = steps.size(-1);
  const int64_t count = streams * length;
  const std::optional<TensorDict> texts = checked_texts("extend", steps);
  if (!pools_.empty()) pool_frames(length);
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
    if (texts) texts_in(slot, std::ssize(source_rows_)).update_(texts->index({at::tensor(source_rows_)}));
  }
  written_ += count;
  for (Pooled& pooled : pools_) pooled.pool.drop_before(mark_ ? pooled.marked_oldest : oldest_frame(pooled));
}

TensorDict Ring::texts_in(int64_t slot, int64_t count) const {
  return storage_.value().select(text_keys_).index({at::indexing::Slice(slot, slot + count)});
}

std::optional<TensorDict> Ring::checked_texts(std::string_view op, const TensorDict& rows) const {
  if (text_keys_.empty()) return std::nullopt;
  try {
    return cat({texts_in(0, 0), rows.select(text_keys_).reshape({rows.numel()})});
  } catch (const Error& error) {
    fail<Error>(op, ": the texts differ from those of the first rows: ", error.what());
  }
}

void Ring::gather_texts(const TensorDict& out, std::span<const int64_t> slots,
                        std::span<const int64_t> next_slots) const {
  for (const Key& key : text_keys_) {
    const at::Tensor rows = at::tensor(at::IntArrayRef((key[0] == "next" ? next_slots : slots).data(), slots.size()));
    TensorDict(out).update_(storage_.value().select(Keys{key}).index({rows.view(out.batch_size())}));
  }
}

void Ring::pool_frames(int64_t length) {
  const int64_t count = streams_ * length;
  std::vector<int64_t> ends;
  ends.reserve(pools_.size());
  for (const Pooled& pooled : pools_) ends.push_back(pooled.pool.end());
  auto undo = c10::make_scope_exit([&] {
    for (std::size_t k = 0; k < pools_.size(); ++k) pools_[k].pool.truncate(ends[k]);
  });
  for (Pooled& pooled : pools_) {
    FramePool& pool = pooled.pool;
    const Column before(pooled.key, detail::allocate({count, pool.frames()}, at::kLong));
    const Column after(pooled.key, detail::allocate({count, pool.frames()}, at::kLong));
    for (int64_t i = std::max<int64_t>(count - capacity_, 0); i < count; ++i) {
      const int64_t row = i % streams_ * length + i / streams_;
      const int64_t* last = nullptr;  // of the step before, if that is still held afterwards
      if (const int64_t position = written_ + i - streams_;
          position >= std::max<int64_t>(written_ + count - capacity_, 0)) {
        last = (i >= streams_ ? after.row<int64_t>(row - 1) : columns_[pooled.after].row<int64_t>(position % capacity_))
                   .data();
      }
      const int64_t offset = row * shown_[pooled.before].width;
      int64_t* const numbers = before.row<int64_t>(row).data();
      pool.add_before(detail::bytes_of(sources_[pooled.before]) + offset, last, numbers);
      pool.add_after(detail::bytes_of(sources_[pooled.after]) + offset, numbers, after.row<int64_t>(row).data());
    }
    sources_[pooled.before] = before.tensor;
    sources_[pooled.after] = after.tensor;
  }
  undo.release();
}

// A row has new frames, or those of the step before. So the oldest row of each stream has that stream's lowest.
int64_t Ring::oldest_frame(const Pooled& pooled) const {
  int64_t oldest = pooled.pool.end();
  for (int64_t i = 0; i < std::min(streams_, size()); ++i) {
    oldest =
        std::min(oldest, std::ranges::min(columns_[pooled.before].row<int64_t>((written_ - size() + i) % capacity_)));
  }
  return oldest;
}

const FramePool* Ring::pool_of(std::size_t column) const {
  for (const Pooled& pooled : pools_) {
    if (pooled.before == column || pooled.after == column) return &pooled.pool;
  }
  return nullptr;
}

void Ring::gather(std::span<std::byte* const> targets, std::span<const int64_t> slots,
                  std::span<const int64_t> next_slots) const {
  const auto rows_for = [&](const Column& column) {
    return detail::Rows{(column.key[0] == "next" ? next_slots : slots).data(), std::ssize(slots)};
  };
  for (const Column& column : columns_) detail::prefetch_rows(column.data, column.width, rows_for(column));
  for (std::size_t k = 0; k < columns_.size(); ++k) {
    const Column& column = columns_[k];
    if (const FramePool* pool = pool_of(k)) {
      pool->gather(targets[k], column, {rows_for(column).numbers, slots.size()});
    } else {
      detail::gather_rows(targets[k], column.data, column.width, rows_for(column));
    }
  }
}

void Ring::mark() {
  for (Pooled& pooled : pools_) {
    pooled.marked_end = pooled.pool.end();
    pooled.marked_oldest = oldest_frame(pooled);
  }
  mark_ = written_;
  replaced_.clear();
  replaced_bytes_.clear();
  replaced_texts_.clear();
}

void Ring::keep_replaced(int64_t slot, int64_t count) {
  for (const Column& column : columns_) {
    const std::byte* first = column.data + slot * column.width;
    replaced_bytes_.insert(replaced_bytes_.end(), first, first + count * column.width);
  }
  if (!text_keys_.empty()) replaced_texts_.push_back(texts_in(slot, count).clone());
  replaced_.emplace_back(slot, count);
}

void Ring::rewind() {
  const std::byte* next = replaced_bytes_.data() + replaced_bytes_.size();
  for (const auto& [slot, count] : std::views::reverse(replaced_)) {
    for (const Column& column : std::views::reverse(columns_)) {
      next -= count * column.width;
      std::copy_n(next, count * column.width, column.data + slot * column.width);
    }
    if (text_keys_.empty()) continue;
    texts_in(slot, count).update_(replaced_texts_.back());
    replaced_texts_.pop_back();
  }
  written_ = mark_.value_or(written_);
  for (Pooled& pooled : pools_) pooled.pool.truncate(pooled.marked_end);
  part_names_.erase(part_names_.lower_bound(written_), part_names_.end());
  mark();
}

void Ring::save(TensorDict& state) const {
  int64_t width = 0;
  for (const Column& column : columns_) width += column.width;
  const int64_t length = part_length(capacity_, width);
  std::map<int64_t, std::string> names;
  for (int64_t first = 0; first < size(); first += length) {
    const int64_t end = std::min(first + length, size());
    const TensorDict rows = storage_->index({at::indexing::Slice(first, end)});
    if ((written_ - 1) % capacity_ / length == first / length) {
      state.set("rows", rows);
      continue;
    }
    const int64_t last = position_of(end - 1);
    const auto known = part_names_.find(last);
    names[last] = known != part_names_.end() ? known->second : detail::name_part(first, rows);
    detail::add_part(state, names[last], rows);
  }
  part_names_ = std::move(names);
  for (const Pooled& pooled : pools_) state.set(Key("frames") / pooled.key, pooled.pool.state(oldest_frame(pooled)));
}

void Ring::restore(const TensorDict& state, int64_t streams, int64_t written) {
  const TensorDict newest = as_rows(state.get_tensordict("rows"));
  for (const Key& key : newest.keys(Scope::Leaves)) {
    if (const Key pool = Key("frames") / key; state.contains(pool))
      pools_.push_back({FramePool(state.get_tensordict(pool)), key});
  }
  lay_out(newest, streams, 0);
  written_ = written;
  int64_t slot = 0;
  const auto take = [&](const TensorDict& rows) {
    if (rows.size(0) > size() - slot) refuse_rows();
    for (const Column& column : columns_) {
      column.tensor.narrow(0, slot, rows.size(0)).copy_(column.entry_of("load_state", rows, column.key, rows.size(0)));
    }
    if (const auto texts = checked_texts("load_state", rows)) texts_in(slot, rows.size(0)).update_(*texts);
    detail::page_out(rows.get(columns_[0].key));
    slot += rows.size(0);
  };
  // The newest rows fill the one gap that the parts leave.
  int gaps = 0;
  for (const detail::StatePart& part : detail::parts_of(state)) {
    if (part.number != slot && gaps++ == 0) take(newest);
    if (part.number != slot) refuse_rows();
    take(as_rows(part.contents));
  }
  if (gaps == 0) take(newest);
  if (slot != size()) refuse_rows();
  for (const Pooled& pooled : pools_) {
    const int64_t oldest = oldest_frame(pooled);
    const auto is_held = [&](int64_t number) { return number >= oldest && pooled.pool.holds(number); };
    for (const std::size_t k : {pooled.before, pooled.after}) {
      if (!std::ranges::all_of(columns_[k].all<int64_t>().first(size() * pooled.pool.frames()), is_held)) refuse_rows();
    }
  }
}

TensorDict Ring::held() const {
  if (!storage_) return TensorDict({}, {0});
  TensorDict rows = storage_->index({at::indexing::Slice(0, size())});
  std::vector<int64_t> slots(pools_.empty() ? 0 : size());
  std::iota(slots.begin(), slots.end(), 0);
  for (const Pooled& pooled : pools_) {
    for (const std::size_t k : {pooled.before, pooled.after}) {
      check_room(static_cast<double>(shown_[k].width) * static_cast<double>(size()),
                 "rows: a copy of all observations");
      const Column copy(shown_[k].key, size(), shown_[k].spec());
      pooled.pool.gather(copy.data, columns_[k], slots);
      rows.set(copy.key, copy.tensor);
    }
  }
  return rows;
}

TensorDict Ring::empty_rows(at::IntArrayRef batch) const {
  TensorDict rows = allocate_like(storage_.value(), batch);
  for (const Pooled& pooled : pools_) {
    const Spec& spec = pooled.pool.observation();
    for (const std::size_t k : {pooled.before, pooled.after}) {
      rows.set(shown_[k].key, detail::allocate(detail::concat(batch, spec.shape), spec.dtype));
    }
  }
  return rows;
}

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
