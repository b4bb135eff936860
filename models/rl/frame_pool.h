#pragma once

#include <tensordict/models/rl/column.h>

#include <deque>

namespace tensordict::rl::internal {

/// How many rows or frames of `width` bytes, of `count` in all, a checkpoint saves as one part.
int64_t part_length(int64_t count, int64_t width);

/// Into how many frames a FramePool cuts an observation: those of its first dimension, if they are large enough, or
/// else one. It is 0 if the observation is too small to be worth a pool.
int64_t count_frames(const Spec& observation);

/// The frames of an observation and of the one that follows it, for rows that hold only their numbers.
///
/// Frames are numbered in the order in which they come, and never change. One is shared only where its bytes are the
/// same, so rows that do not overlap cost more memory and are still right.
class FramePool {
 public:
  /// For about `capacity` rows. `count_frames` of the observation is above 0.
  FramePool(const Spec& observation, int64_t capacity);
  /// From a `state`, whose full blocks it shares. Throws if that is damaged.
  explicit FramePool(const TensorDict& state);

  const Spec& observation() const { return observation_; }
  /// How many an observation has.
  int64_t frames() const { return frames_; }
  /// The number of the next new frame.
  int64_t end() const { return end_; }
  bool holds(int64_t number) const { return number >= first_ && number < end_; }
  /// What such a step is likely to add, in bytes.
  int64_t bytes_for(const std::byte* before, const std::byte* after) const;

  /// Stores an observation, and writes the numbers of its frames. `last` are those of what the step before led to,
  /// or null.
  void add_before(const std::byte* observation, const int64_t* last, int64_t* numbers);
  /// The same for the observation after the step that began with `before`. Its last frame is always new, so that
  /// no frame is needed for more steps than a stack has.
  void add_after(const std::byte* observation, const int64_t* before, int64_t* numbers);
  /// Copies out the observations of `slots`, whose numbers lie in `numbers`.
  void gather(std::byte* target, const Column& numbers, std::span<const int64_t> slots) const;

  /// Frees the blocks that lie wholly before this frame.
  void drop_before(int64_t number);
  /// Forgets the frames from this one on.
  void truncate(int64_t end);
  /// The frames from about `oldest` on, which it shares. Full blocks are parts that a checkpoint saves once.
  TensorDict state(int64_t oldest) const;

 private:
  struct Block {
    at::Tensor frames;  // uint8, [block_length_, width_]
    const std::byte* data;
    bool is_own;  // so that it may be written to
    mutable std::string name{};
  };

  const std::byte* frame(int64_t number) const;
  bool is_at(int64_t number, const std::byte* given) const;
  int64_t append(const std::byte* given);
  Block new_block() const;

  Spec observation_;
  int64_t frames_ = 1;
  int64_t width_ = 1;  // of a frame, in bytes
  int64_t block_length_ = 1;
  int64_t first_ = 0;  // the first frame of the first block
  int64_t end_ = 0;
  std::deque<Block> blocks_;
};

}  // namespace tensordict::rl::internal
