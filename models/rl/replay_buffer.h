#pragma once

#include <tensordict/core/tensordict.h>

#include <cstdint>
#include <memory>
#include <optional>

namespace tensordict::rl {

struct ReplayOptions {
  /// In rows. Once it is full, each new row replaces the oldest.
  int64_t capacity = 0;
  std::uint64_t seed = 0;
  /// Above 0, a row is drawn in proportion to its priority to this power (Schaul et al., 2016), and samples have
  /// `index`, for `update_priorities`, and `weight`, which undoes the bias and is 1 at most.
  double alpha = 0;
  /// The power of those weights: 1 undoes all of the bias.
  double beta = 0.4;
  /// With it, samples have `discount`: the factor of the next observation's value, which is 0 at a termination.
  std::optional<double> gamma{};
  /// A sampled row spans up to this many steps: `next` is the last one's, but `next.reward` is their discounted sum.
  /// Above 1, it needs `gamma`.
  int64_t n_step = 1;
};

/// Rows of any keys in one tensordict on the CPU, which the first `extend` allocates.
///
/// An entry of 512 bytes or more that also has a `next` is kept as frames, along its first dimension. Those that
/// consecutive steps of a stream have in common are stored once. Samples are the same as without that.
///
/// Slices and n-step rows follow one stream of steps. They cross neither the newest row nor the end of an episode,
/// which is after a true `next.done` and before a true `is_init`. Nor do they go on to a row of another
/// `collector.instance`, or to one whose `obs` is not the `next.obs` before it.
class ReplayBuffer {
 public:
  /// Throws ConfigError for an option that is out of range.
  explicit ReplayBuffer(const ReplayOptions& options);
  ReplayBuffer(ReplayBuffer&&) noexcept;
  ReplayBuffer& operator=(ReplayBuffer&&) noexcept;
  ~ReplayBuffer();

  int64_t size() const;
  int64_t capacity() const;

  /// Copies in rows of batch size [steps], or [streams, steps] as a Collector gives them. Every call has the keys, the
  /// dtypes, the shapes and the streams of the first. New rows get the highest priority that there has been.
  void extend(const TensorDict& rows);

  /// `count` rows, drawn with replacement. Throws Error if the buffer is empty.
  TensorDict sample(int64_t count);
  /// As `sample`, into what an earlier `sample` returned. It allocates nothing.
  void sample_out(const TensorDict& out);
  /// Batch size [count, length]: consecutive steps as they were stored, drawn uniformly among all such slices.
  /// Throws Error if there is none.
  TensorDict sample_slices(int64_t count, int64_t length);

  /// Sets the priorities, which are finite and at least 0, of the rows that a sample's `index` names.
  /// A row that has been replaced since is passed over.
  void update_priorities(const at::Tensor& index, const at::Tensor& priorities);
  void set_beta(double beta);
  /// Starts the random draws anew.
  void seed(std::uint64_t seed);

  /// Remembers how the buffer is now, at the cost of keeping what is replaced until the next `mark`.
  void mark();
  /// Undoes all that has happened since the last `mark`. Throws Error if there has been none since `load_state`.
  void rewind();

  /// The rows held, in no particular order. It shares the buffer's memory, but copies what is kept as frames.
  TensorDict rows() const;
  /// The rows, which are shared, with their priorities and the generator; of batch size []. Where it is part of
  /// an Algorithm's state, a checkpoint writes only about the rows that are new.
  TensorDict state() const;
  /// Throws, and changes nothing, if `state` is not that of a buffer with these options. It shares the frames.
  void load_state(const TensorDict& state);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tensordict::rl
