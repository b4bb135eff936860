#pragma once

#include <tensordict/models/config/source.h>
#include <tensordict/models/train/copies.h>
#include <tensordict/nn/module.h>

namespace tensordict::detail {

/// Takes back what a step that has failed did before its update: to the buffers of modules, and to a data source.
class StepUndo {
 public:
  /// `source` may be null.
  StepUndo(const std::vector<ModulePtr>& modules, std::shared_ptr<DataSource> source);

  /// Call it before each step.
  void begin();
  void restore() const;

 private:
  std::vector<at::Tensor> buffers_;
  TensorCopies of_buffers_;
  std::shared_ptr<DataSource> source_;
  std::optional<TensorDict> state_;  // for its keys, batch sizes and texts
  TensorCopies of_state_;
};

}  // namespace tensordict::detail
