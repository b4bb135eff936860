#include <tensordict/core/support/message.h>
#include <tensordict/models/config/pipeline/builder.h>
#include <tensordict/models/modules/action_fields.h>

#include <limits>
#include <numeric>

namespace tensordict::detail {
namespace {

bool is_of_sort(const Config& config, ConfigNode::Sort sort) { return ConfigAccess::node(config).sort == sort; }

/// Where the algorithm knows `field` of what is written at `action`. Any other key stands for the whole action.
Key known_path(const std::string& field, const Key& action) {
  return action[0] == "action" ? beside_action(field, action) : Key(field);
}

std::vector<int64_t> read_sizes(const Config& list) {
  constexpr int64_t kMost = std::numeric_limits<int32_t>::max();  // so that their sum cannot overflow
  auto sizes = list.as<std::vector<int64_t>>();
  if (sizes.empty() || std::ranges::min(sizes) < 1 || std::ranges::max(sizes) > kMost) {
    list.fail(c10::str("expected one size or more, each from 1 to ", kMost));
  }
  return sizes;
}

/// Adds what `field` of `section` describes, which lies at `path`.
void add_actor_parts(const Config& section, const std::string& field, std::vector<std::string> path,
                     std::vector<ActorPart>& parts) {
  if (section.has(field) && is_of_sort(section.child(field), ConfigNode::Sort::Mapping)) {
    const Config mapping = section.child(field);
    path.emplace_back();
    for (const std::string& name : mapping.fields()) {
      if (name.empty() || name.find('.') != std::string::npos) mapping.fail("a part needs a name without a dot");
      path.back() = name;
      add_actor_parts(mapping, name, path, parts);
    }
  } else if (section.has(field) && is_of_sort(section.child(field), ConfigNode::Sort::List)) {
    const std::vector<int64_t> sizes = read_sizes(section.child(field));
    parts.push_back({path, std::reduce(sizes.begin(), sizes.end()), sizes});
  } else {
    parts.push_back({path, section.get_count(field)});
  }
}

std::vector<ActorPart> inferred_parts(const ModuleConfig& config, const Key& action, bool continuous) {
  FieldInference& inference = Builder::of(config).inference();
  const Key path = known_path("actions", action);
  const std::optional<Config> known = inference.find(path);
  if (!known) config.fail("out_keys", "the environment's action has no part " + quote_key(action));
  std::vector<ActorPart> parts;
  add_actor_parts(ConfigAccess::beside(*known, *ConfigAccess::node(*known).parent), path.back(), {}, parts);
  std::ranges::sort(parts, {}, &ActorPart::path);  // as the saved config will list them
  std::erase_if(parts, [&](const ActorPart& part) {
    return !part.path.empty() && inference.find(part.under(known_path("low", action))).has_value() != continuous;
  });
  if (parts.empty()) {
    config.fail(c10::str("the environment's ", quote_key(action), " has no ", continuous ? "continuous" : "discrete",
                         " part; use a ", continuous ? "discrete_actor" : "continuous_actor"));
  }
  for (const ActorPart& part : parts) inference.take(part.under(path), config, part.under("actions"));
  return parts;
}

}  // namespace

Key beside_action(Key root, const Key& action) {
  for (std::size_t i = 1; i < action.size(); ++i) root = std::move(root) / action[i];
  return root;
}

std::vector<ActorPart> actor_parts(const ModuleConfig& config, const Key& action, bool continuous) {
  std::vector<ActorPart> parts;
  if (!config.has("actions") && Builder::of(config).inference().find("actions")) {
    parts = inferred_parts(config, action, continuous);
  } else {
    add_actor_parts(config, "actions", {}, parts);
  }
  if (parts.empty()) config.fail("actions", "expected one part or more");
  for (const ActorPart& part : parts) {
    if (!continuous || part.several.empty()) continue;
    config.fail("actions", quote_key(part.under(action)) + " is several choices; use a discrete_actor");
  }
  return parts;
}

std::vector<int64_t> several_of(const ModuleConfig& config, const Key& action) {
  if (config.has("actions")) return read_sizes(config.child("actions"));
  FieldInference& inference = Builder::of(config).inference();
  const Key path = known_path("actions", action);
  const std::optional<Config> known = action[0] == "action" ? inference.find(path) : std::nullopt;
  if (!known || !is_of_sort(*known, ConfigNode::Sort::List)) return {};
  inference.take(path, config, "actions");
  return read_sizes(*known);
}

std::vector<double> bound_of(const ModuleConfig& config, const std::string& field, const Key& action,
                             const ActorPart& part) {
  std::optional<Config> given;
  if (config.has(field)) {
    given = config.child(field);
    for (const std::string& name : part.path) {
      if (is_of_sort(*given, ConfigNode::Sort::Mapping)) given = given->child(name);
    }
  } else if (action[0] == "action") {
    given = Builder::of(config).inference().take(part.under(known_path(field, action)), config, part.under(field));
  }
  if (!given) return {};
  if (!is_of_sort(*given, ConfigNode::Sort::List)) return {given->as<double>()};
  auto bound = given->as<std::vector<double>>();
  if (std::ssize(bound) != part.width) {
    config.fail(field,
                c10::str(part.under(field).str(), " has ", bound.size(), " numbers, but the action has ", part.width));
  }
  return bound;
}

}  // namespace tensordict::detail
