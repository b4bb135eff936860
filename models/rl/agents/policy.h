#pragma once

#include <tensordict/models/rl/sampler.h>

namespace tensordict::detail {

/// What an algorithm must know of a model that acts: which entries it reads, and which describe its action.
///
/// Those are the inputs of the ProbabilisticModule behind `action`. A model without one among its steps writes
/// `logits`, which the environment's `legal` masks, or `loc` and `scale`.
class PolicyLayout {
 public:
  /// Throws ConfigError if the model does not describe an action of `environment`.
  PolicyLayout(const ModulePtr& model, const rl::Environment& environment);

  const rl::ActionSpace& actions() const { return actions_; }
  /// How many choices there are, or the elements of a vector.
  int64_t width() const { return actions_.is_discrete() ? actions_.choices : std::ssize(actions_.low); }
  /// The keys of the logits, or of the location and the scale.
  const Keys& parameters() const { return parameters_; }
  /// Null if the model picks its action in another way.
  const ProbabilisticModule* sampler() const { return sampler_; }
  /// The steps that change the sampler's pick.
  const std::vector<ModulePtr>& tail() const { return tail_; }
  /// The least and the greatest value of each element of a continuous action: the model's, or the environment's.
  const std::vector<float>& low() const { return low_; }
  const std::vector<float>& high() const { return high_; }
  /// As `rl::recurrent_state`.
  const std::map<Key, Key>& state() const { return state_; }

  /// What the model and critics may read at collected steps, and at the moments after them.
  TensorDict inputs(const TensorDict& steps) const;
  TensorDict next_inputs(const TensorDict& steps) const;
  /// One row of such inputs, all zero or true, and without a state.
  TensorDict example() const;
  /// The keys of `inputs`.
  Keys input_keys() const;
  /// The masks that a choice must pass: the model's own, and the environment's.
  const Keys& masks() const { return masks_; }

 private:
  void find_bounds();

  Specs specs_;
  rl::ActionSpace actions_;
  std::vector<float> low_;
  std::vector<float> high_;
  Keys parameters_;
  const ProbabilisticModule* sampler_ = nullptr;
  std::vector<ModulePtr> tail_;
  std::map<Key, Key> state_;
  Keys seen_;  // the observations and the state
  Keys masks_;
};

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
