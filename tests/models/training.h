#pragma once

// A small regression, for tests of training from C++.

#include <tensordict/core/ops.h>
#include <tensordict/models/modules.h>
#include <tensordict/models/train.h>
#include <tensordict/nn/make_module.h>
#include <tensordict/nn/state.h>

#include "support/errors.h"
#include "support/files.h"

namespace tensordict::testing {

struct Regression {
  static ModulePtr make_model() {
    at::manual_seed(0);
    return std::make_shared<SequentialTensorDict>(std::vector<SequentialTensorDict::Step>{
        {"trunk", std::make_shared<Mlp>("x", "h", MlpOptions{3, {}, 8, "tanh", true})},
        {"head", std::make_shared<Mlp>("h", "guess", MlpOptions{.in_features = 8, .out_features = 1})}});
  }

  static TensorDict make_rows() {
    at::manual_seed(2);
    const at::Tensor x = at::randn({100, 3});
    return TensorDict({{"x", x}, {"y", x.sum(1, true).sin()}}, {100});
  }

  Trainer trainer(const TrainOptions& options) const { return {make_model(), loss, make_data(rows), options}; }

  /// The weights at the end of a run.
  TensorDict trained(const TrainOptions& options) const {
    Trainer whole = trainer(options);
    whole.run();
    return state_dict(*whole.model());
  }

  TensorDict rows = make_rows();
  ModulePtr loss = std::make_shared<MseLoss>("guess", "y");
  TempDir dir;
};

inline Trainer::Callback until(int64_t last) {
  return [last](int64_t step, const Metrics&) { return step < last; };
}

}  // namespace tensordict::testing
