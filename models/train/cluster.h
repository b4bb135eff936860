#pragma once

#include <ATen/core/Tensor.h>

#include <string>

namespace tensordict::detail {

/// The processes that train together: those that mpiexec started, or this one alone.
class Cluster {
 public:
  /// Starts MPI if a launcher started this process. Throws ConfigError if it did and this build has no MPI.
  static Cluster join();

  int rank() const { return rank_; }
  int size() const { return size_; }
  /// The leader is the one that writes and logs.
  bool is_leader() const { return rank_ == 0; }

  /// This rank's part of `total` rows: the first, and how many.
  std::pair<int64_t, int64_t> share(int64_t total) const {
    const int64_t first = total * rank_ / size_;
    return {first, total * (rank_ + 1) / size_ - first};
  }

  /// Replaces a contiguous float32 or float64 CPU tensor by its sum over all ranks.
  void sum(const at::Tensor& values) const;
  /// Gives every rank the leader's bytes.
  void broadcast(std::string& text) const;

  /// Ends MPI, once every rank has come to the same end. A rank that exits without it makes the launcher end the job.
  void leave() const;

 private:
  int rank_ = 0;
  int size_ = 1;
};

}  // namespace tensordict::detail
