#pragma once

#include <tensordict/models/rl/sampler.h>

namespace tensordict::detail {

/// The entries of a model that describe one leaf of its action.
///
/// Those are the inputs of the ProbabilisticModule behind the leaf. A model without one among its steps writes
/// `logits`, which the environment's `legal` masks, or `loc` and `scale`: each nested as the action is.
struct PolicyPart {
  rl::ActionLeaf leaf;
  Keys parameters{};                             ///< The logits, or the location and the scale.
  Keys masks{};                                  ///< That a choice must pass: the model's own, and the environment's.
  const ProbabilisticModule* sampler = nullptr;  ///< Null if the model picks in another way.
  std::vector<ModulePtr> tail{};                 ///< The steps that change the sampler's pick.
  /// The least and the greatest value of each element of a continuous action: the model's, or the environment's.
  std::vector<float> low{};
  std::vector<float> high{};
};

/// What an algorithm must know of a model that acts: which entries it reads, and which describe its action.
class PolicyLayout {
 public:
  /// Throws ConfigError if the model does not describe an action of `environment`.
  PolicyLayout(const ModulePtr& model, const rl::Environment& environment);

  const std::vector<PolicyPart>& parts() const { return parts_; }
  // Those of the only part, for an algorithm that has called `require_single`.
  int64_t width() const { return parts_[0].leaf.space.width(); }
  const Keys& parameters() const { return parts_[0].parameters; }
  const Keys& masks() const { return parts_[0].masks; }
  const ProbabilisticModule* sampler() const { return parts_[0].sampler; }
  const std::vector<ModulePtr>& tail() const { return parts_[0].tail; }
  const std::vector<float>& low() const { return parts_[0].low; }
  const std::vector<float>& high() const { return parts_[0].high; }

  /// As `rl::recurrent_state`.
  const std::map<Key, Key>& state() const { return state_; }

  /// What the model and critics may read at collected steps, and at the moments after them.
  TensorDict inputs(const TensorDict& steps) const;
  TensorDict next_inputs(const TensorDict& steps) const;
  /// One row of such inputs, all zero or true, and without a state.
  TensorDict example() const;
  /// The keys of `inputs`.
  Keys input_keys() const;

 private:
  Specs specs_;
  std::vector<PolicyPart> parts_;
  std::map<Key, Key> state_;
  Keys seen_;  // the observations and the state
};

/// Throws ConfigError unless the action is one choice or one vector.
void require_single(const char* algorithm, const rl::ActionSpace& actions);

/// Where collected steps have what was drawn for `leaf`: under `action` or, if it is continuous, `raw_action`.
Key sample_key(const rl::ActionLeaf& leaf);

bool writes(const TensorDictModule& module, const Key& key);

/// The part of `model` that writes what it can of the `wanted` keys, and leaves the others that are `given` alone.
/// It is an empty sequence if there is nothing to write.
ModulePtr part_for(const ModulePtr& model, Keys wanted, const Keys& given);

/// `keys`, and those that `module` reads but for the `provided` ones.
Keys with_keys_of(const TensorDictModule& module, const Keys& provided, Keys keys = {});

/// What `module` writes for made-up rows, in evaluation mode and without moving the random state.
TensorDict try_on(const ModulePtr& module, const TensorDict& example);

/// Throws ConfigError unless `module` writes `width` numbers at `key` for the one row of `example`.
void check_writes(const char* who, const ModulePtr& module, const Key& key, int64_t width, const TensorDict& example);

}  // namespace tensordict::detail
