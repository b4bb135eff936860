#pragma once

#include <tensordict/models/rl/column.h>
#include <tensordict/nn/support/repetition.h>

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
  /// To be called whenever the weights or the modes may have changed.
  void begin();
  std::vector<std::string> fallbacks() const;

 private:
  void fill_inputs();
  bool repeat();

  ModulePtr module_;
  at::Device device_;
  bool is_pure_;
  bool draws_ = true;
  std::vector<Column> inputs_;
  std::vector<Column> copies_;  // of those, which the module is free to change
  std::vector<Column> outputs_;
  TensorDict td_;
  int64_t runs_ = 0;  // since `begin`
  detail::Repetition repetition_;
  std::vector<const std::byte*> repeated_;  // its outputs
};

}  // namespace tensordict::rl::internal
