#pragma once

#include <ATen/record_function.h>

#include <array>

namespace tensordict::detail {

/// Shows a kernel to profilers for as long as it lives, since they see nothing else but ATen's calls. It is a user
/// scope whose last input is its count of floating-point operations, which `profile` lists as one operation.
class KernelMark {
 public:
  /// `weight` tells whose layer the work is.
  explicit KernelMark(const char* name, int64_t flops = 0, const at::Tensor& weight = {}) {
    if (!record_.isActive()) return;
    const std::array<c10::IValue, 2> inputs{weight, static_cast<double>(flops)};
    record_.before(name, c10::ArrayRef<const c10::IValue>(inputs.data(), inputs.size()));
  }

 private:
  at::RecordFunction record_{at::RecordScope::USER_SCOPE};
};

}  // namespace tensordict::detail
