#pragma once

#include <tensordict/core/tensordict.h>

#include <string>

namespace tensordict {

/// The processes that train together: this one alone, or after `join` those that mpiexec started.
/// Every rank makes the same calls of `sum`, `any` and `broadcast`, in the same order.
class Ranks {
 public:
  /// Starts MPI if a launcher started this process. Throws ConfigError if it did and this build has no MPI.
  static Ranks join();
  /// Ends MPI, once every rank has come to the same end. A rank that exits without it makes the launcher end the job.
  void leave() const;

  int rank() const { return rank_; }
  int size() const { return size_; }
  /// The rank among those on this machine.
  int local_rank() const { return local_rank_; }
  /// The leader is the one that evaluates and writes.
  bool is_leader() const { return rank_ == 0; }

  /// This rank's part of `total` rows: the first, and how many.
  std::pair<int64_t, int64_t> share(int64_t total) const {
    const int64_t first = total * rank_ / size_;
    return {first, total * (rank_ + 1) / size_ - first};
  }

  /// The sum of a floating-point tensor over all ranks, on the CPU unless there is one rank.
  at::Tensor sum(const at::Tensor& values) const;
  /// Replaces each gradient by its sum over all ranks, taken in float32 in one buffer.
  void sum_gradients(at::TensorList parameters) const;
  bool any(bool flag) const;

  /// The leader's value, or that of the rank `from`, on every rank.
  std::string broadcast(std::string text, int from = 0) const;
  std::vector<int64_t> broadcast(std::vector<int64_t> numbers, int from = 0) const;
  TensorDict broadcast(const TensorDict& td, int from = 0) const;

 private:
  int rank_ = 0;
  int size_ = 1;
  int local_rank_ = 0;
  bool started_mpi_ = false;
};

}  // namespace tensordict
