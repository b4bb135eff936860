#pragma once

#include <tensordict/models/dataset.h>
#include <tensordict/nn/module.h>

namespace tensordict::detail {

/// The results of a loss and of metrics that are logged beside the loss itself.
class LoggedKeys {
 public:
  /// Throws OptionError for a metric whose name is taken. A loss's result with such a name gets a number after it.
  LoggedKeys(const TensorDictModule* loss, std::vector<ModulePtr> metrics, const Dataset& data);

  const std::vector<std::string>& names() const { return names_; }
  /// Runs the metrics on what the model and the loss wrote, and gives the mean of each result, in the order of `names`.
  std::vector<at::Tensor> means(const TensorDict& outputs) const;

 private:
  Keys of_loss_;
  std::vector<ModulePtr> metrics_;
  std::vector<std::string> names_;
};

}  // namespace tensordict::detail
