#pragma once

#include <tensordict/nn/module.h>

namespace tensordict::detail {

/// That of its first weight or buffer.
inline at::Device device_of(const TensorDictModule& module) {
  for (const auto& tensors : {module.parameters(), module.buffers()}) {
    if (!tensors.empty()) return tensors[0].device();
  }
  return at::kCPU;
}

/// `Evaluating` for a module that changes its mode often: it lists the parts only once, and leaves grad mode alone.
class Modes {
 public:
  explicit Modes(const ModulePtr& module) : parts_(module->modules()), training_(parts_.size()) {}

  struct Restore {
    void operator()(const Modes* modes) const {
      for (std::size_t i = 0; i < modes->parts_.size(); ++i) {
        if (modes->parts_[i]->is_training() != modes->training_[i]) modes->parts_[i]->train(modes->training_[i]);
      }
    }
  };
  using Held = std::unique_ptr<const Modes, Restore>;

  /// Evaluation mode until the result goes, and then each part's own again.
  [[nodiscard]] Held evaluating() {
    for (std::size_t i = 0; i < parts_.size(); ++i) training_[i] = parts_[i]->is_training();
    parts_[0]->eval();
    return Held(this);
  }

 private:
  std::vector<std::shared_ptr<torch::nn::Module>> parts_;  // parents first
  std::vector<bool> training_;
};

}  // namespace tensordict::detail
