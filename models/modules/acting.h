#pragma once

// How a model turns its outputs into actions, which a loss on those outputs must know.

#include <tensordict/nn/probabilistic.h>

namespace tensordict::detail {

struct Acting {
  Family family;
  /// What a TanhNormal is squashed into: one number, or one for each element. Otherwise -1 and 1.
  std::vector<double> low{-1};
  std::vector<double> high{1};
  std::vector<int64_t> several{};  ///< As in ProbabilisticOptions.

  /// Up to the rounding of float32.
  bool has_bounds(const std::vector<double>& other_low, const std::vector<double>& other_high) const;
};

/// `next` is the step after the sampler, or null.
Acting acting_of(const ProbabilisticModule& sampler, const TensorDictModule* next);

/// That of the last of `steps` that draws from the logits or the location at `key`, which no later one replaces.
std::optional<Acting> find_acting(const std::vector<ModulePtr>& steps, const Key& key);

/// One number stands for every place.
inline double at_or_only(const std::vector<double>& bound, std::size_t k) { return bound[bound.size() == 1 ? 0 : k]; }

/// As in configs.
const char* family_name(Family family);

}  // namespace tensordict::detail
