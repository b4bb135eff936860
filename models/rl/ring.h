#pragma once

#include <tensordict/models/rl/frame_pool.h>

#include <map>

namespace tensordict::rl::internal {

/// The rows of a replay buffer. Each has a position, which counts all rows ever written, and lies in the slot that
/// is its position modulo the capacity. The streams take turns, so the next step of a stream is `streams` further on.
///
/// A large entry K that has a `next.K` lies in a FramePool, and the rows hold the numbers of its frames.
class Ring {
 public:
  explicit Ring(int64_t capacity) : capacity_(capacity) {}

  int64_t size() const { return std::min(written_, capacity_); }
  int64_t written() const { return written_; }
  int64_t streams() const { return streams_; }
  /// As the rows were given. Those that lie in a pool have no rows here.
  const std::vector<Column>& columns() const { return shown_; }

  /// Allocates for rows like those of `steps`, which is a batch of any size. Only once.
  void allocate(const TensorDict& steps, int64_t streams);
  /// `steps` has batch size [streams, steps], or [steps] for one stream. Checks everything, then writes.
  void write(const TensorDict& steps);
  /// Copies the rows of `slots` to `targets`, one for each column, but what lies under `next` from `next_slots`.
  void gather(std::span<std::byte* const> targets, std::span<const int64_t> slots,
              std::span<const int64_t> next_slots) const;
  /// The same for the texts, which are no columns.
  void gather_texts(const TensorDict& out, std::span<const int64_t> slots, std::span<const int64_t> next_slots) const;

  /// Adds the rows to `state`, which shares them: `rows` are those around the newest, the others are parts that a
  /// checkpoint saves once, and `frames` has the pools. The ring is not empty.
  void save(TensorDict& state) const;
  /// In place of `allocate`, takes such a state as the result of writing `written` rows.
  void restore(const TensorDict& state, int64_t streams, int64_t written);

  /// From now on, `write` keeps the rows that it replaces, so that `rewind` can go back to here.
  void mark();
  void rewind();
  bool is_marked() const { return mark_.has_value(); }

  /// The slots in use, which it shares but for what lies in a pool.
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
  struct Pooled {
    FramePool pool;
    Key key;
    std::size_t before = 0;  // the columns of `key` and of `next.key`
    std::size_t after = 0;
    int64_t marked_end = 0;
    int64_t marked_oldest = 0;
  };

  /// `rows` are like those that are stored, and `bytes` is what each is likely to add to the pools.
  void lay_out(const TensorDict& rows, int64_t streams, double bytes);
  /// Moves the frames of `sources_` into the pools, and leaves their numbers. If it throws, the pools are as they were.
  void pool_frames(int64_t length);
  /// The lowest number that a row has.
  int64_t oldest_frame(const Pooled& pooled) const;
  /// Null if that column lies in none.
  const FramePool* pool_of(std::size_t column) const;
  void keep_replaced(int64_t slot, int64_t count);
  /// The texts of some slots, which it shares.
  TensorDict texts_in(int64_t slot, int64_t count) const;
  /// A copy of the texts of `rows`, with one batch dimension; nothing if the ring has none.
  std::optional<TensorDict> checked_texts(std::string_view op, const TensorDict& rows) const;

  int64_t capacity_;
  int64_t written_ = 0;
  int64_t streams_ = 1;
  std::optional<TensorDict> storage_;
  std::vector<Column> columns_;
  std::vector<Column> shown_;
  Keys text_keys_;
  std::vector<Pooled> pools_;
  mutable std::map<int64_t, std::string> part_names_;  // by the position of a part's last row
  const bool* done_ = nullptr;
  const bool* is_init_ = nullptr;
  const int* instance_ = nullptr;
  std::vector<std::pair<Column, Column>> observations_;  // before and after a step
  std::optional<int64_t> mark_;                          // what had been written by then
  std::vector<std::pair<int64_t, int64_t>> replaced_;    // since then: the first slot and the count
  std::vector<std::byte> replaced_bytes_;
  std::vector<TensorDict> replaced_texts_;
  std::vector<at::Tensor> sources_;  // these two only spare `write` an allocation
  std::vector<int64_t> source_rows_;
};

}  // namespace tensordict::rl::internal
