#pragma once

#include <tensordict/nn/accelerate/script.h>

#include <map>

namespace tensordict::detail {

/// Plays a script on stand-ins for its externals, to learn its results' layouts and to write the tape of what it and
/// its derivatives do. Nothing outside changes. Any exception says why the script cannot be planned.
class Rehearsal {
 public:
  /// With `recorded_rows`, its tape is to stand for any number of rows.
  explicit Rehearsal(int64_t recorded_rows);

  /// Makes stand-ins for those that have none yet.
  void take(const std::vector<at::Tensor>& externals);
  void play(const Script& script, const std::function<bool(Ref)>& is_kept);
  /// Makes one call, and gives what it returns. `cast` is left to the caller.
  torch::jit::Stack try_out(const ScriptCall& call);

  /// The gradients of the externals at `places`, given those of the `outputs`; undefined where none arrives.
  std::vector<at::Tensor> differentiate(const std::vector<Ref>& outputs,
                                        const std::function<std::vector<at::Tensor>()>& grads,
                                        const std::vector<int>& places);

  /// The places of the externals that the operations from `first` on write to.
  std::vector<int> written_externals(std::size_t first) const;

  Cast cast;
  Recorder recorder;

 private:
  void invoke(const ScriptCall& call, torch::jit::Stack& stack);

  Where where_;
  std::map<std::uint64_t, Where> nodes_;  // the module of the autograd nodes from each number on
};

/// A copy of `tensor` with the same strides and `count` rows, which are values that its module takes.
at::Tensor with_repeated_rows(const at::Tensor& tensor, int64_t count);

}  // namespace tensordict::detail
