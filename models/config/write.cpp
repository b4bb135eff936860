#include <tensordict/models/config/document.h>
#include <tensordict/models/config/node.h>

#include <yaml-cpp/emitter.h>

#include <algorithm>

namespace tensordict::detail {
namespace {

bool fits_one_line(const ConfigNode& node) {
  return node.children.empty() ||
         (node.sort == ConfigNode::Sort::List && std::ranges::all_of(node.children, fits_one_line));
}

/// Takes out of a mapping the definitions that nothing reads in place, and puts in the fields that are settled.
/// Lists stay whole, since their items would move.
ConfigNode as_saved(ConfigNode node) {
  if (node.sort != ConfigNode::Sort::Mapping) return node;
  std::erase_if(node.children,
                [&](const ConfigNode& child) { return child.only_defines() && !node.was_asked(child.name); });
  for (ConfigNode& child : node.children) child = as_saved(std::move(child));
  for (const auto& entry : node.settled) {
    std::erase_if(node.children, [&](const ConfigNode& child) { return child.name == entry.first; });
    node.children.push_back({.sort = ConfigNode::Sort::Scalar, .text = entry.second, .name = entry.first});
  }
  return node;
}

void emit_text(YAML::Emitter& out, const std::string& text, bool quoted) {
  // Only numbers, booleans and words must stay bare; "<<" or a path must not be taken for syntax.
  constexpr std::string_view kBare = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_./+-";
  if (quoted || text.find_first_not_of(kBare) != std::string::npos) out << YAML::DoubleQuoted;
  out << text;
}

void emit(YAML::Emitter& out, const ConfigNode& node) {
  if (node.sort == ConfigNode::Sort::Null) {
    out << YAML::LowerNull << YAML::Null;
  } else if (node.sort == ConfigNode::Sort::Scalar) {
    emit_text(out, escape_references(written_value(node)), node.quoted);
  } else {
    const bool is_list = node.sort == ConfigNode::Sort::List;
    if (fits_one_line(node)) out << YAML::Flow;
    out << (is_list ? YAML::BeginSeq : YAML::BeginMap);
    for (const ConfigNode& child : node.children) {
      if (!is_list) emit_text(out, child.name, false);
      emit(out, child);
    }
    out << (is_list ? YAML::EndSeq : YAML::EndMap);
  }
}

void flatten(const ConfigNode& node, FlatConfig& out) {
  if (node.sort == ConfigNode::Sort::Scalar) out.emplace(node.path(), written_value(node));
  for (const ConfigNode& child : node.children) flatten(child, out);
}

}  // namespace

std::string written_value(const ConfigNode& node) {
  if (!node.read_as_path) return node.text;
  const std::filesystem::path path = std::filesystem::absolute(path_in(node));
  std::error_code error;
  const std::filesystem::path real = std::filesystem::weakly_canonical(path, error);
  return (error ? path : real).string();
}

std::string escape_references(std::string text) {
  for (auto at = text.find("${"); at != std::string::npos; at = text.find("${", at + 3)) text.insert(at, 1, '$');
  return text;
}

std::string write_yaml(const ConfigNode& root) {
  YAML::Emitter out;
  emit(out, as_saved(root));
  return std::string(out.c_str(), out.size()) + '\n';
}

std::string to_yaml(const Config& config) { return write_yaml(ConfigAccess::node(config)); }

FlatConfig flatten_config(const Config& config) {
  FlatConfig out;
  flatten(ConfigAccess::node(ConfigAccess::adopt(as_saved(ConfigAccess::node(config)))), out);
  return out;
}

std::string value_at(const FlatConfig& config, const std::string& path) {
  const auto found = config.find(path);
  return found == config.end() ? "not set" : found->second;
}

std::vector<std::string> differing_paths(const std::vector<FlatConfig>& configs) {
  FlatConfig all;
  for (const FlatConfig& config : configs) all.insert(config.begin(), config.end());
  std::vector<std::string> paths;
  for (const auto& entry : all) {
    const auto differs = [&](const FlatConfig& config) { return value_at(config, entry.first) != entry.second; };
    if (std::ranges::any_of(configs, differs)) paths.push_back(entry.first);
  }
  return paths;
}

std::vector<std::string> changeable_paths(const Config& config) {
  std::vector<std::string> paths;
  for (std::vector nodes{&ConfigAccess::node(config)}; !nodes.empty();) {
    const ConfigNode& node = *nodes.back();
    nodes.pop_back();
    for (const std::string& field : node.may_change) paths.push_back(node.path() + "." + field);
    for (const ConfigNode& child : node.children) nodes.push_back(&child);
  }
  return paths;
}

}  // namespace tensordict::detail
