#pragma once

// Modules as passes over plain floats, forward and back.

#include <tensordict/models/agents/passes.h>

namespace tensordict::detail {

/// Floats that start a cache line, in memory that only ever grows.
class FloatRoom {
 public:
  /// Its contents last unless `count` is more than before.
  float* take(int64_t count);
  float* data() const { return data_; }

 private:
  at::Tensor memory_;
  float* data_ = nullptr;
  int64_t count_ = 0;
};

/// An entry of the batch, [rows, width], as one step leaves it.
struct FusedEntry {
  const float* values = nullptr;
  int64_t width = 0;
  FloatRoom room{};
  FloatRoom gradient{};
  bool follows_weights = false;
  bool follows_input = false;  // the one whose gradient is wanted

  /// For the step that writes it.
  float* fill(int64_t rows, int64_t new_width) {
    width = new_width;
    values = room.take(rows * width);
    return room.data();
  }
};

/// One way back.
struct WayBack {
  int64_t rows;
  bool to_weights;  // or else to the input

  bool passes(const FusedEntry& entry) const { return to_weights ? entry.follows_weights : entry.follows_input; }
};

class FusedStep {
 public:
  virtual ~FusedStep() = default;

  /// False if the inputs or the weights are not as it needs them.
  virtual bool forward(int64_t rows) = 0;
  /// Adds to the gradients of the weights, and of the inputs that `way` passes. May overwrite those of the outputs.
  virtual void backward(const WayBack& way) = 0;

  std::vector<FusedEntry*> in;
  std::vector<FusedEntry*> out;
};

/// Null if `module` has no fused form. Its entries are the caller's to set.
std::unique_ptr<FusedStep> fuse_step(const TensorDictModule& module, const NetworkPlan& plan);

}  // namespace tensordict::detail
