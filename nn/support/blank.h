#pragma once

#include <ATen/ops/empty.h>

#include <utility>

namespace tensordict::detail {

/// While one lives, the matrices of the layers that this thread makes have a shape but no memory, and nothing is drawn
/// for them. It is for a caller that replaces each with `set_data` before the layer runs.
class BlankWeights {
 public:
  BlankWeights() = default;
  BlankWeights(const BlankWeights&) = delete;
  BlankWeights& operator=(const BlankWeights&) = delete;
  ~BlankWeights() { blank = before_; }

  static bool active() { return blank; }
  static at::Tensor matrix(int64_t rows, int64_t columns) { return at::empty({}).expand({rows, columns}).detach(); }

 private:
  static inline thread_local bool blank = false;
  bool before_ = std::exchange(blank, true);
};

}  // namespace tensordict::detail
