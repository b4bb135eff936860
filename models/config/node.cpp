#include <tensordict/core/support/message.h>
#include <tensordict/models/config/node.h>

#include <algorithm>

namespace tensordict::detail {
namespace {

void link_parents(ConfigNode& node) {
  for (ConfigNode& child : node.children) {
    child.parent = &node;
    link_parents(child);
  }
}

}  // namespace

std::string Place::str() const {
  return line == 0 ? source->name : source->name + ":" + std::to_string(line) + ":" + std::to_string(column);
}

void Place::fail(const std::string& message) const { throw PlacedError(str() + ": " + message); }

const ConfigNode* ConfigNode::find(std::string_view field) const {
  if (sort != Sort::Mapping) return nullptr;
  const auto found = std::ranges::find(children, field, &ConfigNode::name);
  return found == children.end() ? nullptr : &*found;
}

bool ConfigNode::was_asked(const std::string& field) const { return std::ranges::count(asked, field) > 0; }

std::string ConfigNode::path() const {
  if (parent == nullptr) return {};
  const std::string own = parent->sort == Sort::List ? std::to_string(this - parent->children.data()) : name;
  return parent->parent == nullptr ? own : parent->path() + "." + own;
}

bool ConfigNode::only_defines() const {
  return definition || (!children.empty() && std::ranges::all_of(children, &ConfigNode::only_defines));
}

void ConfigBudget::spend(const ConfigNode& node, std::size_t depth, const Place& place) {
  if (depth > kMaxConfigDepth) place.fail(c10::str("the config nests more than ", kMaxConfigDepth, " levels deep"));
  if (++values_ > kMaxConfigValues) {
    place.fail("the config expands to more than " + std::to_string(kMaxConfigValues) + " values");
  }
  spend_text(node.text.size() + node.name.size(), place);
  for (const ConfigNode& child : node.children) spend(child, depth + 1, place);
}

void ConfigBudget::spend_text(std::size_t bytes, const Place& place) {
  constexpr std::size_t kMaxExpansion = 16;
  bytes_ += bytes;
  if (bytes_ > kMaxExpansion * kMaxConfigBytes) {
    place.fail(c10::str("the config expands to more than ", kMaxExpansion, " MiB of text"));
  }
}

Config ConfigAccess::adopt(ConfigNode root) {
  auto shared = std::make_shared<ConfigNode>(std::move(root));
  link_parents(*shared);
  return Config(std::move(shared));
}

const std::vector<std::string>& config_sections() {
  static const std::vector<std::string> sections{"inputs", "model", "data", "loss", "optimizer", "train"};
  return sections;
}

}  // namespace tensordict::detail
