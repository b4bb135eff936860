#include <tensordict/core/support/message.h>
#include <tensordict/models/rl/environment.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>

namespace tensordict::rl {
namespace {

void add_leaves(const Key& key, const ActionSpace& space, std::vector<ActionLeaf>& leaves) {
  if (space.parts.empty()) leaves.push_back({key, space});
  for (const ActionPart& part : space.parts) add_leaves(key / part.name, part.space, leaves);
}

void check_space(const Key& key, const ActionSpace& space) {
  const auto refuse = [&](const auto&... parts) {
    detail::fail<ConfigError>("Environment: ", key.size() > 1 ? "at " + detail::quote_key(key) + ", " : "", parts...);
  };
  const auto& [choices, low, high, several, parts] = space;
  const std::array given{choices > 0, !low.empty() || !high.empty(), !several.empty(), !parts.empty()};
  if (choices < 0 || std::ranges::count(given, true) != 1) {
    refuse("the actions need either a positive number of choices, or low and high, or several, or parts");
  }
  if (low.size() != high.size()) refuse("low has ", low.size(), " numbers, and high ", high.size());
  for (std::size_t i = 0; i < low.size(); ++i) {
    if (std::isfinite(high[i] - low[i]) && low[i] < high[i]) continue;
    refuse("the bounds must be finite, with low below high, not ", low[i], " and ", high[i]);
  }
  constexpr int64_t kMostChoices = std::numeric_limits<int32_t>::max();  // so that their sum cannot overflow
  for (const int64_t size : several) {
    if (size < 1 || size > kMostChoices) refuse("each of several needs 1 to ", kMostChoices, " choices, not ", size);
  }
  for (const ActionPart& part : parts) {
    if (part.name.empty() || part.name.find('.') != std::string::npos) {
      refuse("a part of an action needs a name without a dot, not ", detail::quote(part.name));
    }
    if (std::ranges::count(parts, part.name, &ActionPart::name) > 1) {
      refuse("two parts of the action are called ", detail::quote(part.name));
    }
    check_space(key / part.name, part.space);
  }
}

}  // namespace

bool ActionSpace::is_discrete() const {
  if (parts.empty()) return choices > 0 || !several.empty();
  return std::ranges::all_of(parts, [](const ActionPart& part) { return part.space.is_discrete(); });
}

std::vector<ActionLeaf> ActionSpace::leaves() const {
  std::vector<ActionLeaf> found;
  add_leaves("action", *this, found);
  return found;
}

Specs ActionSpace::specs() const {
  Specs found;
  for (const ActionLeaf& leaf : leaves()) found.emplace(leaf.key, leaf.space.spec());
  return found;
}

Specs ActionSpace::masks() const {
  Specs found;
  for (const ActionLeaf& leaf : leaves()) {
    if (leaf.space.is_discrete()) found.emplace(leaf.under("legal"), Spec{{leaf.space.width()}, at::kBool});
  }
  return found;
}

Spec ActionSpace::spec() const {
  if (!parts.empty()) detail::fail<TypeError>("ActionSpace::spec: an action with parts is no single tensor; use specs");
  if (!several.empty()) return {{std::ssize(several)}, at::kLong, std::ranges::max(several)};
  return choices > 0 ? Spec{.dtype = at::kLong, .classes = choices} : Spec{.shape = {std::ssize(low)}};
}

int64_t ActionSpace::width() const { return std::reduce(several.begin(), several.end(), choices + std::ssize(low)); }

bool ActionSpace::operator==(const ActionSpace& other) const = default;

Key ActionLeaf::under(Key root) const {
  for (std::size_t i = 1; i < key.size(); ++i) root = std::move(root) / key[i];
  return root;
}

Environment::Environment(int64_t count, Specs specs, ActionSpace actions, int64_t agents)
    : count_(count), agents_(agents), specs_(std::move(specs)), actions_(std::move(actions)) {
  const auto refuse = [](const auto&... parts) { detail::fail<ConfigError>("Environment: ", parts...); };
  if (count < 1) refuse("count must be at least 1, got ", count);
  if (specs_.empty()) refuse("it shows no observation");
  for (const char* taken : {"action", "reward", "terminated", "truncated", "done", "is_init", "next"}) {
    const auto is_taken = [&](const auto& entry) { return entry.first[0] == taken; };
    if (std::ranges::any_of(specs_, is_taken)) refuse("an observation cannot be called ", detail::quote(taken));
  }
  check_space("action", actions_);
  const Specs masks = actions_.masks();
  for (const auto& [key, spec] : specs_) {
    if (key[0] != "legal") continue;
    const auto mask = masks.find(key);
    if (mask == masks.end()) {
      refuse(detail::quote_key(key), " must be a bool for each of the choices of an action, but there is none for it");
    } else if (spec.dtype != at::kBool || spec.shape != mask->second.shape) {
      refuse(detail::quote_key(key), " must be a bool for each of the ", mask->second.shape[0], " choices");
    }
  }
}

}  // namespace tensordict::rl
