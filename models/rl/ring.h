#pragma once

#include <tensordict/models/rl/column.h>

namespace tensordict::rl::internal {

/// The rows of a replay buffer. Each has a position, which counts all rows ever written, and lies in the slot that
/// is its position modulo the capacity. The streams take turns, so the next step of a stream is `streams` further on.
class Ring {
 public:
  explicit Ring(int64_t capacity) : capacity_(capacity) {}

  int64_t size() const { return std::min(written_, capacity_); }
  int64_t written() const { return written_; }
  int64_t streams() const { return streams_; }
  const std::vector<Column>& columns() const { return columns_; }

  /// Allocates for rows like those of `steps`, which is a batch of any size. Only once.
  void allocate(const TensorDict& steps, int64_t streams);
  /// `steps` has batch size [streams, steps], or [steps] for one stream. Checks everything, then writes.
  void write(const TensorDict& steps);
  /// Takes `rows`, which `held` gave, as the result of writing `written` rows.
  void restore(const TensorDict& rows, int64_t written);

  /// From now on, `write` keeps the rows that it replaces, so that `rewind` can go back to here.
  void mark();
  void rewind();
  bool is_marked() const { return mark_.has_value(); }

  /// The slots in use, which it shares.
  TensorDict held() const;
  /// Uninitialised rows under another batch size.
  TensorDict empty_rows(at::IntArrayRef batch) const;

  int64_t position_of(int64_t slot) const { return slot + (written_ - 1 - slot) / capacity_ * capacity_; }
  bool holds(int64_t position) const { return position < written_ && position >= written_ - size(); }
  /// The slot of the next step of the same episode; -1 if there is none, or none yet.
  int64_t next_slot(int64_t slot) const;
  /// Whether the rows say where episodes end.
  bool knows_episodes() const { return done_ != nullptr || is_init_ != nullptr; }

 private:
  void keep_replaced(int64_t slot, int64_t count);

  int64_t capacity_;
  int64_t written_ = 0;
  int64_t streams_ = 1;
  std::optional<TensorDict> storage_;
  std::vector<Column> columns_;
  const bool* done_ = nullptr;
  const bool* is_init_ = nullptr;
  const int* instance_ = nullptr;
  std::vector<std::pair<Column, Column>> observations_;  // before and after a step
  std::optional<int64_t> mark_;                          // what had been written by then
  std::vector<std::pair<int64_t, int64_t>> replaced_;    // since then: the first slot and the count
  std::vector<std::byte> replaced_bytes_;
  std::vector<at::Tensor> sources_;  // these two only spare `write` an allocation
  std::vector<int64_t> source_rows_;
};

}  // namespace tensordict::rl::internal
