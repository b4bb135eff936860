#include <tensordict/core/support/message.h>
#include <tensordict/models/config/support/patterns.h>
#include <tensordict/models/train/groups.h>
#include <tensordict/models/train/options.h>

namespace tensordict::detail {
namespace {

bool names_outer_weight(const std::string& name) {
  return std::ranges::any_of(std::array{".tokens.weight", ".positions.weight", ".head.weight"},
                             [dotted = "." + name](const char* end) { return dotted.ends_with(end); });
}

}  // namespace

std::vector<GroupedWeight> assign_groups(const Optimizer::Weights& weights, const std::vector<ParameterGroup>& groups) {
  std::vector<GroupedWeight> assigned;
  std::unordered_map<const void*, std::size_t> places;
  std::vector<std::string> names;
  for (const auto& item : weights) {
    if (!item->defined() || !item->requires_grad()) continue;
    names.push_back(item.key());
    const auto fits = [&](const ParameterGroup& group) { return fits_pattern(item.key(), group.pattern); };
    const auto group = static_cast<std::size_t>(std::ranges::find_if(groups, fits) - groups.begin());
    const auto [place, is_new] = places.emplace(item->unsafeGetTensorImpl(), assigned.size());
    if (is_new) assigned.push_back({*item, group});
    assigned[place->second].group = std::min(assigned[place->second].group, group);
    assigned[place->second].is_outer |= names_outer_weight(item.key());
  }
  for (std::size_t group = 0; group < groups.size(); ++group) {
    if (std::ranges::count(assigned, group, &GroupedWeight::group) > 0) continue;
    const std::string& pattern = groups[group].pattern;
    const bool fits = std::ranges::any_of(names, [&](const std::string& name) { return fits_pattern(name, pattern); });
    throw OptionError("optimizer", "groups",
                      fits ? "earlier groups take every weight that " + quote(pattern) + " matches; put it first"
                           : "the pattern " + quote(pattern) + " matches no weight" + suggest(pattern, names));
  }
  return assigned;
}

Optimizer::Weights weights_of(const torch::nn::Module& model, const torch::nn::Module* loss) {
  Optimizer::Weights weights = model.named_parameters();
  if (loss == nullptr) return weights;
  for (const auto& item : loss->named_parameters()) {
    std::string name = "loss." + item.key();
    while (weights.contains(name)) name.insert(0, "loss.");  // A model may have a part of that name.
    weights.insert(name, *item);
  }
  return weights;
}

}  // namespace tensordict::detail
