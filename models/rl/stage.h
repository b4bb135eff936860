#pragma once

#include <tensordict/models/rl/column.h>
#include <tensordict/nn/compile.h>

namespace tensordict::rl::internal {

/// The columns that a part of a policy can read, by key: the newest of each.
using Visible = std::map<Key, Column>;

/// Some steps of a policy, which read columns and write columns of their own. They run compiled if they can.
class Stage {
 public:
  enum class Mode : std::uint8_t { Compiled, Evaluating, Training };

  /// Runs `module` once, and adds its outputs to `visible`.
  Stage(ModulePtr module, Mode mode, int64_t count, Visible& visible);

  /// `seed` is for whatever the module draws from LibTorch's generators.
  void run(std::uint64_t seed);
  void refresh();
  bool is_compiled() const { return compiled_ != nullptr; }

 private:
  struct Copy {
    void* to;
    const void* from;
    std::size_t bytes;
  };

  TensorDict forward(std::uint64_t seed, bool training) const;
  void try_compiling();

  ModulePtr module_;
  Mode mode_;
  int64_t count_;
  at::Device device_;
  std::vector<Column> inputs_;
  std::vector<Column> outputs_;
  std::shared_ptr<CompiledModule> compiled_;
  std::vector<Copy> copies_in_;
  std::vector<Copy> copies_out_;
};

}  // namespace tensordict::rl::internal
