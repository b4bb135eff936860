#pragma once

#include <tensordict/nn/graph/graph.h>
#include <tensordict/nn/module.h>

#include <mutex>

namespace tensordict::detail {

/// A recording is tried at a few sizes and weights only. This keeps the module's code at hand, to ask it about others:
/// in a copy that shares the weights if the module can be copied, since its owner may be using it meanwhile.
class Witness {
 public:
  explicit Witness(TensorDictModule& module);

  /// Throws Error unless the module does to `inputs` what the graph does at `sizes`. Any thread may call it.
  void confirm(const Graph& graph, const TensorDict& inputs, c10::ArrayRef<int64_t> sizes);

 private:
  ModulePtr module_;
  std::optional<std::weak_ptr<const void>> borrowed_;       // if it can be neither copied nor shared
  std::vector<std::pair<at::Tensor, at::Tensor>> weights_;  // the copy's, and the original's
  std::mutex mutex_;
};

}  // namespace tensordict::detail
