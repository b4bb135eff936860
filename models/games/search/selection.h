#pragma once

// How a search chooses an action in one node.

#include <tensordict/models/games/search/slots.h>
#include <tensordict/models/search.h>

#include <algorithm>
#include <cmath>

namespace tensordict::detail {

/// The values that have been met below a root.
struct ValueRange {
  float low = kInfinity;
  float high = -kInfinity;
  float largest = 0;  // in size; also of the network's values

  void add(float value) {
    low = std::min(low, value);
    high = std::max(high, value);
    add_size(value);
  }
  void add_size(float value) { largest = std::max(largest, std::abs(value)); }
};

/// Sequential halving (Karnin et al., 2013), as Gumbel search has it: the best of the actions that have had `level`
/// visits gets the next, until `considered` of them have had one more.
class Halving {
 public:
  Halving(int64_t considered, int64_t simulations);

  int32_t level() const { return level_; }
  /// Whether the next visit is the first since the actions were halved.
  bool has_just_halved() const { return has_just_halved_; }
  void advance();

 private:
  int64_t passes() const { return std::max<int64_t>(1, simulations_ / (phases_ * considered_)); }

  int64_t considered_, simulations_, phases_, passes_left_;
  int64_t position_ = 0;
  int32_t level_ = 0;
  bool has_just_halved_ = false;
};

class Selector {
 public:
  Selector(const Slots& slots, const SearchOptions& options);

  /// The action with the highest upper bound, the first of equals.
  int32_t by_puct(int32_t index, const float* priors, const ValueRange& range);
  /// The action whose visits fall furthest short of its share in the improved policy.
  int32_t by_improved_policy(int32_t index, const ValueRange& range);
  /// Of the actions with `level` in `counts`, the one with the highest sum of its score and its scaled Q.
  int32_t by_halving(int32_t index, const float* scores, const int32_t* counts, int32_t level, const ValueRange& range);
  /// An outcome that has had less than its share of the visits, by a `uniform` number from 0 to 1. So the first is a
  /// fair draw, and six visits see every face of a die.
  int32_t by_chance(int32_t index, double uniform);

  /// The softmax of the logits plus the scaled Q, [actions]. Valid until the next call.
  const float* improved_policy(int32_t index, const ValueRange& range);

 private:
  /// Selection sees `(Q - middle) / unit`. PUCT takes an action without visits to be worth `middle`.
  struct Scale {
    float middle = 0;
    float unit = 1;
  };

  Scale scale_of(const ValueRange& range) const;
  /// Gumbel's sigma of each Q, with the paper's mixed value for an action without visits.
  float* scaled_values(int32_t index, const ValueRange& range);
  /// The visits of each action, with those that are pending, in `counts_`; and their sum.
  int32_t count_visits(int32_t index);

  const Slots& slots_;
  float exploration_, c_visit_, c_scale_;
  std::optional<bool> normalize_;
  bool has_pending_;
  std::vector<float> numbers_;
  std::vector<int32_t> counts_;
};

}  // namespace tensordict::detail
