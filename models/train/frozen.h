#pragma once

#include <tensordict/models/train/copies.h>
#include <tensordict/models/train/optimizer.h>

#include <memory>

namespace tensordict {
class FittedModule;
}

namespace tensordict::detail {

/// The layers with buffers, such as batch norm, that lie in frozen groups. They run in evaluation mode, and their
/// buffers stay as they are.
class FrozenParts {
 public:
  /// The modules must outlive it. `loss` may be null.
  FrozenParts(torch::nn::Module& model, torch::nn::Module* loss, const std::vector<ParameterGroup>& groups);

  /// Puts them in evaluation mode, but not the layers inside them.
  void rest() const;

  struct Restore {
    void operator()(const TensorCopies* buffers) const { buffers->restore(); }
  };
  using Hold = std::unique_ptr<const TensorCopies, Restore>;
  /// Rests them, and undoes any change of their buffers when the result goes. A module that is not fitted yet is
  /// exempt.
  Hold hold();

 private:
  struct Part {
    torch::nn::Module* module;
    const FittedModule* fitted;  // the same, or null
  };

  void find(torch::nn::Module& module, const std::string& prefix, const std::vector<ParameterGroup>& groups);

  std::vector<Part> parts_;  // parents first
  TensorCopies buffers_;
};

}  // namespace tensordict::detail
