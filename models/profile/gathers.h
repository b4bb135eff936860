#pragma once

#include <tensordict/models/profile/timing.h>

#include <ATen/CPUGeneratorImpl.h>

namespace tensordict::detail {

/// Gathers of random nodes from a tree.
class Gathers {
 public:
  explicit Gathers(const Tree& tree);

  at::Device device() const { return fields_.empty() ? at::kCPU : fields_[0].device(); }
  at::Tensor draw_ids(int64_t count);
  /// Times the tree's gather beside two baselines.
  Profile::Gather measure(Stopwatch& watch, const ProfileOptions& options);

 private:
  const Tree* tree_;
  at::Tensor nodes_;
  std::vector<at::Tensor> fields_;
  at::Generator generator_ = at::detail::createCPUGenerator();
};

}  // namespace tensordict::detail
