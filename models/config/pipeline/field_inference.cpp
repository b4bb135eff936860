#include <tensordict/models/config/document.h>
#include <tensordict/models/config/pipeline/builder.h>

namespace tensordict {
namespace detail {
namespace {

/// Sets `value` at `path` below `mapping`, and makes the mappings on the way.
void put_at(ConfigNode& mapping, const Key& path, ConfigNode value) {
  ConfigNode* node = &mapping;
  for (const std::string& name : path) {
    node->sort = ConfigNode::Sort::Mapping;
    const auto found = std::ranges::find(node->children, name, &ConfigNode::name);
    node = found != node->children.end() ? &*found
                                         : &node->children.emplace_back(ConfigNode{.place = value.place, .name = name});
  }
  value.name = path.back();
  *node = std::move(value);
}

ConfigNode node_of(const InferredFields& fields) {
  const Place place{std::make_shared<ConfigSource>(ConfigSource{"inferred", {}})};
  ConfigNode mapping{.sort = ConfigNode::Sort::Mapping, .place = place};
  for (const auto& [name, numbers] : fields) {
    ConfigNode list{.sort = ConfigNode::Sort::List, .place = place};
    for (const double number : numbers) {
      list.children.push_back({.sort = ConfigNode::Sort::Scalar, .place = place, .text = spell_number(number)});
    }
    const bool is_one = !numbers.empty() && std::ranges::count(numbers, numbers[0]) == std::ssize(numbers);
    const bool is_list = name.ends_with("[]");
    put_at(mapping, Key::from_dotted(name.substr(0, name.size() - (is_list ? 2 : 0))),
           is_one && !is_list ? list.children[0] : list);
  }
  return mapping;
}

}  // namespace

FieldInference::FieldInference(const InferredFields& fields) : known_(ConfigAccess::adopt(node_of(fields))) {}

Config FieldInference::section_with(const Config& section, const std::string& field) {
  return !section.has(field) && take(field, section, field) ? known_ : section;
}

std::optional<Config> FieldInference::find(const Key& path) const {
  const ConfigNode* node = &ConfigAccess::node(known_);
  for (const std::string& name : path) {
    node = node->sort == ConfigNode::Sort::Mapping ? node->find(name) : nullptr;
    if (node == nullptr) return std::nullopt;
  }
  return ConfigAccess::beside(known_, *node);
}

std::optional<Config> FieldInference::take(const Key& path, const Config& section, const Key& field) {
  std::optional<Config> found = find(path);
  if (found) taken_[&ConfigAccess::node(section)].insert_or_assign(field, *found);
  return found;
}

ConfigNode FieldInference::filled_in(const ConfigNode& node) const {
  ConfigNode copy = node;
  if (taken_.empty()) return copy;
  for (std::size_t i = 0; i < node.children.size(); ++i) copy.children[i] = filled_in(node.children[i]);
  if (!taken_.contains(&node)) return copy;
  for (const auto& entry : taken_.at(&node)) {
    std::erase_if(copy.children, [&](const ConfigNode& blank) { return blank.name == entry.first[0]; });
  }
  for (const auto& [field, value] : taken_.at(&node)) put_at(copy, field, ConfigAccess::node(value));
  return copy;
}

}  // namespace detail

Config inferring(const ModuleConfig& config, const std::string& field) {
  return detail::Builder::of(config).inference().section_with(config, field);
}

}  // namespace tensordict
