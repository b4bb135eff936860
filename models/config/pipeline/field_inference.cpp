#include <tensordict/models/config/document.h>
#include <tensordict/models/config/pipeline/builder.h>

namespace tensordict {
namespace detail {
namespace {

ConfigNode node_of(const InferredFields& fields) {
  const Place place{std::make_shared<ConfigSource>(ConfigSource{"inferred", {}})};
  ConfigNode mapping{.sort = ConfigNode::Sort::Mapping, .place = place};
  for (const auto& [name, numbers] : fields) {
    ConfigNode list{.sort = ConfigNode::Sort::List, .place = place};
    for (const double number : numbers) {
      list.children.push_back({.sort = ConfigNode::Sort::Scalar, .place = place, .text = spell_number(number)});
    }
    const bool is_one = !numbers.empty() && std::ranges::count(numbers, numbers[0]) == std::ssize(numbers);
    mapping.children.emplace_back(is_one ? list.children[0] : list).name = name;
  }
  return mapping;
}

}  // namespace

FieldInference::FieldInference(const InferredFields& fields) : known_(ConfigAccess::adopt(node_of(fields))) {}

Config FieldInference::section_with(const Config& section, const std::string& field) {
  if (section.has(field) || !known_.has(field)) return section;
  taken_[&ConfigAccess::node(section)].insert(field);
  return known_;
}

ConfigNode FieldInference::filled_in(const ConfigNode& node) const {
  ConfigNode copy = node;
  if (taken_.empty()) return copy;
  for (std::size_t i = 0; i < node.children.size(); ++i) copy.children[i] = filled_in(node.children[i]);
  if (!taken_.contains(&node)) return copy;
  for (const std::string& field : taken_.at(&node)) {
    std::erase_if(copy.children, [&](const ConfigNode& blank) { return blank.name == field; });
    copy.children.push_back(ConfigAccess::node(known_.child(field)));
  }
  return copy;
}

}  // namespace detail

Config inferring(const ModuleConfig& config, const std::string& field) {
  return detail::Builder::of(config).inference().section_with(config, field);
}

}  // namespace tensordict
