#pragma once

// What the tensors of a pass take and hold: their memory, and the padding of its batches.

#include <tensordict/models/profile.h>

#include <map>
#include <unordered_map>

namespace tensordict::detail {

/// Counts the memory that operations return and were not given. LibTorch's own report of its allocator would write a
/// warning to stderr whenever an older tensor is freed.
class MemoryCensus {
 public:
  void note_input(const at::Tensor& tensor);
  /// The bytes that were allocated for it; 0 if it lies in memory that was seen before.
  int64_t note_output(const at::Tensor& tensor);
  int64_t peak_bytes() const { return peak_bytes_; }

 private:
  struct Block {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;  // which keeps its address from being used again
    int64_t bytes = 0;
  };

  std::unordered_map<const c10::StorageImpl*, Block> seen_;
  std::vector<Block> held_;
  int64_t peak_bytes_ = 0;
};

/// The entries of the first batch, and the padding in all.
class BatchCensus {
 public:
  /// A batch, in the pieces that run.
  void add(const std::vector<TensorDict>& pieces);
  std::vector<Profile::Entry> entries() const;
  int64_t bytes() const { return bytes_; }

 private:
  struct Mask {
    int64_t positions = 0;
    int64_t real = 0;
    bool has_holes = false;  // as a mask of actions does
  };

  std::vector<Profile::Entry> entries_;
  std::map<std::string, Mask> masks_;
  int64_t bytes_ = 0;
};

inline int64_t bytes_in(const at::Tensor& tensor) { return tensor.numel() * tensor.element_size(); }

}  // namespace tensordict::detail
