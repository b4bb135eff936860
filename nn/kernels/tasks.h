#pragma once

// Work in small tasks, for threads that do not run equally fast, as on a shared or a hybrid processor.

#include <ATen/Parallel.h>

#include <atomic>
#include <vector>

namespace tensordict::detail {

/// How many threads `on_each_thread` uses.
inline int64_t worker_count() { return at::in_parallel_region() ? 1 : at::get_num_threads(); }

/// Calls `work` with each number below `worker_count`, at the same time if it can.
template <class Work>
void on_each_thread(const Work& work) {
  at::parallel_for(0, worker_count(), 1, [&](int64_t begin, int64_t end) {
    for (int64_t worker = begin; worker < end; ++worker) work(worker);
  });
}

/// Each thread begins with the share that `at::parallel_for` would give it, whose data it is likely to have cached, and
/// then helps the others. No result may depend on who takes a task.
class Tasks {
 public:
  explicit Tasks(int64_t count) : shares_(worker_count()) {
    for (int64_t i = 0; i < std::ssize(shares_); ++i) {
      shares_[i].next = count * i / std::ssize(shares_);
      shares_[i].end = count * (i + 1) / std::ssize(shares_);
    }
  }

  /// Calls `work` with the number of one task after another, until none is left.
  template <class Work>
  void take(int64_t worker, const Work& work) {
    for (std::size_t i = 0; i < shares_.size(); ++i) {
      Share& share = shares_[(worker + i) % shares_.size()];
      while (share.next < share.end) {
        const int64_t task = share.next++;  // Another thread may just have taken the last one.
        if (task < share.end) work(task);
      }
    }
  }

 private:
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };
  std::vector<Share> shares_;
};

/// Calls `work` with each number below `count`.
template <class Work>
void share_out(int64_t count, const Work& work) {
  if (count == 0) return;
  if (count == 1) return work(0);
  Tasks tasks(count);
  on_each_thread([&](int64_t worker) { tasks.take(worker, work); });
}

}  // namespace tensordict::detail
