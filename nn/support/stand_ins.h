#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <memory>
#include <vector>

namespace tensordict::detail {

/// While it lives, each of some tensors has the values of another, for whoever holds it. A module holds its weights
/// where nothing else can reach the handles, so it is the tensors that change.
class StandIns {
 public:
  /// `given[i]` stands in for `own[i]`, whose shape, dtype and device it has. `with_history`, gradients reach it too.
  StandIns(at::TensorList own, at::TensorList given, bool with_history);
  StandIns(const StandIns&) = delete;
  StandIns& operator=(const StandIns&) = delete;
  ~StandIns();

  /// Whether this thread has any with history. No plan can take those.
  static bool have_history();

 private:
  struct Swap {
    at::Tensor own;
    at::Tensor given;
    c10::intrusive_ptr<c10::TensorImpl> values;  // this and the next are what `own` does not have at present
    std::unique_ptr<c10::AutogradMetaInterface> history{};
  };

  static void substitute(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack);
  static at::Tensor given_for(const at::Tensor& tensor);
  void swap();

  std::vector<Swap> swaps_;
  bool with_history_;
  const StandIns* outer_;
};

}  // namespace tensordict::detail
