#include <tensordict/core/support/message.h>
#include <tensordict/models/rl/leaf_rules.h>

#include <algorithm>
#include <cmath>

namespace tensordict::rl::internal {

std::string place_of(int64_t i, const ActionLeaf& leaf) {
  return c10::str("instance ", i, leaf.key.size() > 1 ? ", " + detail::quote_key(leaf.key) : "", ": ");
}

LeafRules::LeafRules(ActionLeaf leaf, const std::vector<Column>& shown)
    : leaf_(std::move(leaf)), sizes_(leaf_.space.sizes()) {
  if (const Column* legal = find_column(shown, leaf_.under("legal"))) legal_ = *legal;
}

void LeafRules::enforce(const Column& action, int64_t i) const {
  const auto refuse = [&](const auto&... parts) { detail::fail<Error>(place_of(i, leaf_), parts...); };
  const ActionSpace& space = leaf_.space;
  for (std::size_t k = 0; k < space.low.size(); ++k) {
    float& x = action.row<float>(i)[k];
    if (std::isnan(x)) refuse("the policy gave an action that is NaN");
    x = std::clamp(x, space.low[k], space.high[k]);
  }
  int64_t first = 0;  // of this choice's place in the mask
  for (std::size_t k = 0; k < sizes_.size(); first += sizes_[k++]) {
    const int64_t choice = action.row<int64_t>(i)[k];
    if (choice < 0 || choice >= sizes_[k]) refuse("the action ", choice, " is none of the ", sizes_[k], " choices");
    if (!legal_ || legal_->row<bool>(i)[first + choice]) continue;
    refuse("the action ", choice, " is not allowed now; let the policy read ", detail::quote_key(legal_->key));
  }
}

void LeafRules::draw(const Column& action, int64_t i, Random& random) const {
  const ActionSpace& space = leaf_.space;
  for (std::size_t k = 0; k < space.low.size(); ++k) {
    action.row<float>(i)[k] = static_cast<float>(random.uniform(space.low[k], space.high[k]));
  }
  int64_t first = 0;
  for (std::size_t k = 0; k < sizes_.size(); first += sizes_[k++]) {
    const std::span<bool> mask = legal_ ? legal_->row<bool>(i).subspan(first, sizes_[k]) : std::span<bool>();
    const int64_t allowed = legal_ ? std::ranges::count(mask, true) : sizes_[k];
    if (allowed == 0) detail::fail<Error>(place_of(i, leaf_), "no choice is allowed");
    // The one that has so many allowed choices before it.
    int64_t choice = random.below(allowed);
    for (int64_t before = 0; legal_ && before <= choice; ++before) choice += mask[before] ? 0 : 1;
    action.row<int64_t>(i)[k] = choice;
  }
}

}  // namespace tensordict::rl::internal
