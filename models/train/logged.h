#pragma once

#include <tensordict/models/dataset.h>
#include <tensordict/models/train/ranks.h>
#include <tensordict/nn/module.h>

namespace tensordict::detail {

/// Weighted sums of the means of tensors. Those on a GPU are added there, so that nothing waits for it.
class MeanTotals {
 public:
  void reset(std::size_t count);
  void add(std::size_t position, const at::Tensor& values, double weight);
  /// Adds up those of all ranks, and starts the copy from a GPU, which must be waited for before `operator[]`.
  void gather(const Ranks& ranks = {}, bool waits = true);
  double operator[](std::size_t position) const;

 private:
  std::vector<double> here_;
  std::vector<at::Tensor> there_;
  at::Tensor gathered_;
};

/// The results of a loss and of metrics that are logged beside the loss itself.
class LoggedKeys {
 public:
  /// Throws OptionError for a metric whose name is taken. A loss's result with such a name gets a number after it.
  LoggedKeys(const TensorDictModule* loss, std::vector<ModulePtr> metrics, const DataSource* data);

  const std::vector<std::string>& names() const { return names_; }
  /// Runs the metrics on what the model and the loss wrote, and adds each result to `totals`, in the order of `names`
  /// from position 1 on.
  void add_means(const TensorDict& outputs, double weight, MeanTotals& totals) const;

 private:
  Keys of_loss_;
  std::vector<ModulePtr> metrics_;
  std::vector<std::string> names_;
};

}  // namespace tensordict::detail
