#pragma once

// An update is a few calls of modules that hold all of its arithmetic, so that `accelerate` plans each as a whole.

#include <tensordict/models/rl/modes.h>
#include <tensordict/models/train/algorithm.h>
#include <tensordict/nn/accelerate.h>

namespace tensordict::detail {

using ModuleList = std::vector<ModulePtr>;

/// A step of an algorithm's own. `compute` keeps the promise of `pure`.
ModulePtr pure_step(const char* label, Keys in_keys, Keys out_keys, std::function<void(TensorDict&)> compute);

/// `chain` of all that the `modules` run.
ModulePtr chained(const ModuleList& modules, const Keys& outputs);

/// Calls of one module, on its device. Each may add the outputs to the batch that it is given, and returns them.
class AgentPass {
 public:
  AgentPass(const ModulePtr& module, bool accelerated);

  /// In evaluation mode, and without grad.
  TensorDict predict(const TensorDict& batch);
  /// As `AcceleratedModule`'s.
  TensorDict backward(const TensorDict& batch, const Key& key, double scale);
  std::vector<std::string> fallbacks() const;

 private:
  TensorDict placed(const TensorDict& batch) const;

  ModulePtr module_;
  std::shared_ptr<AcceleratedModule> accelerated_;  // or null
  Modes modes_;
  at::Device device_;
};

/// Steps that end in a loss, and the means of what they write.
class Objective {
 public:
  struct Options {
    Key minimized;
    std::map<std::string, Key> logged{};  // by name; the loss's further outputs are logged too
    Keys outputs{};                       // what else the caller reads
    bool accelerated = true;
    std::optional<Key> mask{};  // a bool of each batch: its other rows count as a loss of 0, and in no mean
  };

  /// `loss` is one of the `steps`. Throws ConfigError if they read a key that is not `given`.
  Objective(const ModuleList& steps, const TensorDictModule& loss, const Keys& given, const Options& options);

  /// Adds to the weights' gradients, and to the means.
  TensorDict backward(const TensorDict& batch, double scale = 1);
  /// Over the rows since the last call.
  Metrics take_means();
  std::vector<std::string> fallbacks() const { return pass_.fallbacks(); }

 private:
  struct Mean {
    std::string name;
    Key key;
    double sum = 0;
    int64_t count = 0;
  };

  Key minimized_;
  std::optional<Key> mask_;
  Keys unlisted_;  // outputs of the loss, whose leaves the first call shows
  AgentPass pass_;
  std::vector<Mean> means_;
};

}  // namespace tensordict::detail
