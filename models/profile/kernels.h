#pragma once

#include <tensordict/models/profile.h>
#include <tensordict/nn/accelerate.h>

#include <algorithm>

namespace tensordict::detail {

/// The means over `count` steps or runs, the costliest first.
inline std::vector<Profile::Kernel> mean_kernels(const PlanProfile& plans, int64_t count) {
  const auto runs = static_cast<double>(count);
  std::vector<Profile::Kernel> kernels;
  for (const PlanProfile::Kernel& kernel : plans.kernels()) {
    std::string where = kernel.where;
    where.erase(where.find_last_not_of(": ") + 1);
    kernels.push_back({kernel.name, where, static_cast<double>(kernel.calls) / runs, 1e6 * kernel.seconds / runs,
                       kernel.flops / runs, kernel.bytes / runs});
  }
  std::ranges::stable_sort(kernels, std::greater(), &Profile::Kernel::mean_us);
  return kernels;
}

}  // namespace tensordict::detail
