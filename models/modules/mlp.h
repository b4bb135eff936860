#pragma once

#include <tensordict/nn/linear.h>
#include <tensordict/nn/module.h>

#include <string>
#include <vector>

namespace tensordict {

struct MlpOptions {
  int64_t in_features = 0;
  std::vector<int64_t> hidden{};  ///< The widths of the hidden layers.
  int64_t out_features = 0;
  std::string activation = "relu";  ///< As in configs: "tanh", "gelu" and so on.
  bool activate_last = false;
};

/// Linear layers on the last dimension, with an activation between them. They are named as in a Python
/// `nn.Sequential`: `0.weight`, `2.weight`.
class Mlp : public TensorDictModule {
 public:
  /// Throws ConfigError for a width below 1 or an unknown activation.
  Mlp(const Key& in_key, const Key& out_key, MlpOptions options);

  const MlpOptions& options() const { return options_; }
  bool pure() const override { return typeid(*this) == typeid(Mlp); }

 protected:
  void compute(TensorDict& td) override;
  ModulePtr rebuild(Cloner& cloner) const override;
  std::string label() const override;

 private:
  MlpOptions options_;
  at::Tensor (*activation_)(const at::Tensor&);
  std::vector<std::shared_ptr<Linear>> layers_;
};

}  // namespace tensordict
