#pragma once

#include <ATen/ops/zeros.h>

#include <utility>

namespace tensordict::detail {

/// While one lives, the matrices of the layers that this thread makes are zeros with no memory, and `fast_linear`
/// gives zeros. It is for a caller that follows shapes, and then replaces each matrix with `set_data`.
class BlankWeights {
 public:
  BlankWeights() = default;
  BlankWeights(const BlankWeights&) = delete;
  BlankWeights& operator=(const BlankWeights&) = delete;
  ~BlankWeights() { blank = before_; }

  static bool active() { return blank; }
  static at::Tensor matrix(int64_t rows, int64_t columns) { return at::zeros({}).expand({rows, columns}).detach(); }

 private:
  static inline thread_local bool blank = false;
  bool before_ = std::exchange(blank, true);
};

}  // namespace tensordict::detail
