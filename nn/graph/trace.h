#pragma once

#include <tensordict/nn/graph/graph.h>
#include <tensordict/nn/module.h>

#include <unordered_map>

namespace tensordict::detail {

/// One call of a module, at one size.
struct Trace {
  Graph graph{};                                     ///< With plain numbers only, and with calls that nothing needs.
  std::unordered_map<ValueId, at::Tensor> copies{};  ///< Of the weights that the module did not register.
  std::vector<at::Tensor> outputs{};
  int64_t elements = 0;  ///< In all of the tensors that it made.
  std::string fault{};   ///< The first thing that could not be recorded, with its module.
};

/// Runs `module`, as it is, on a copy of the Plain `inputs`. Every generator is put back. Passes on the module's
/// errors.
Trace trace(TensorDictModule& module, const TensorDict& inputs);

}  // namespace tensordict::detail
