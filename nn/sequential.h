#pragma once

#include <tensordict/nn/module.h>

#include <concepts>
#include <string>
#include <utility>
#include <vector>

namespace tensordict {

/// Runs modules one after another on one tensordict. Its `in_keys` are the keys that are read before they are
/// written, and its `out_keys` all that are written. One module may serve in several steps.
class SequentialTensorDict : public TensorDictModule {
 public:
  struct Step {
    /// A step without a name is named by its position.
    template <std::derived_from<TensorDictModule> M>
    Step(std::shared_ptr<M> module) : module(std::move(module)) {}
    Step(std::string name, ModulePtr module) : name(std::move(name)), module(std::move(module)) {}

    std::string name;  ///< The prefix of the module's weights.
    ModulePtr module;
  };

  /// The steps keep their modes; the sequence starts in evaluation mode if they all are in it.
  /// Throws KeyError if a name is repeated or contains a dot.
  explicit SequentialTensorDict(std::vector<Step> steps);
  template <std::derived_from<TensorDictModule>... M>
  explicit SequentialTensorDict(std::shared_ptr<M>... modules)
      : SequentialTensorDict(std::vector<Step>{Step(std::move(modules))...}) {}

  const std::vector<Step>& steps() const { return steps_; }

  /// Whether all of the steps are.
  bool pure() const override;

  /// The steps that `out_keys` depend on, also inside nested sequences. They keep their names and share their
  /// weights with this sequence, and the result has its mode. Throws KeyError if no step writes one of the keys.
  std::shared_ptr<SequentialTensorDict> select_subsequence(const Keys& out_keys) const;

 protected:
  void compute(TensorDict& td) final;
  ModulePtr rebuild(Cloner& cloner) const override;

 private:
  struct Flow;
  struct Selection;
  SequentialTensorDict(const Flow& flow, std::vector<Step>&& steps, bool training);

  std::vector<Step> steps_;
};

}  // namespace tensordict
