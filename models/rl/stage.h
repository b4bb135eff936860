#pragma once

#include <tensordict/models/rl/column.h>
#include <tensordict/nn/accelerate.h>

namespace tensordict::rl::internal {

/// The columns that a part of a policy can read, by key: the newest of each.
using Visible = std::map<Key, Column>;

/// Some steps of a policy, which read columns and write columns of their own, in whichever mode they are.
class Stage {
 public:
  /// Runs `module` once, and adds its outputs to `visible`.
  Stage(const ModulePtr& module, bool accelerated, int64_t count, Visible& visible);

  /// `seed` is for whatever the module draws from LibTorch's generators.
  void run(std::uint64_t seed);
  std::vector<std::string> fallbacks() const;

 private:
  void fill_inputs();

  ModulePtr module_;
  at::Device device_;
  bool reuses_inputs_;
  bool draws_ = true;
  std::vector<Column> inputs_;
  std::vector<Column> copies_;  // of those, which the module is free to change
  std::vector<Column> outputs_;
  TensorDict td_;
};

}  // namespace tensordict::rl::internal
