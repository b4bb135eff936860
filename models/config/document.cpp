// From text to a finished tree: overrides first, then references.

#include <tensordict/core/support/message.h>
#include <tensordict/models/config/document.h>
#include <tensordict/models/config/node.h>
#include <tensordict/models/config/support/encoding.h>

#include <algorithm>
#include <optional>

namespace tensordict::detail {
namespace {

using Sort = ConfigNode::Sort;

/// What a path calls an element of a list: its position, and its `name` if it has one.
std::vector<std::string> names_of(const ConfigNode& holder, std::size_t position) {
  const ConfigNode& child = holder.children[position];
  if (holder.sort == Sort::Mapping) return {child.name};
  if (const ConfigNode* name = child.find("name")) return {std::to_string(position), name->text};
  return {std::to_string(position)};
}

/// The child that `path` starts with, which is then taken off `path`; null if there is none.
ConfigNode* descend(ConfigNode& holder, std::string_view& path) {
  ConfigNode* found = nullptr;
  std::size_t length = 0;  // A name may itself hold dots, as an input's does. The longest wins.
  for (std::size_t i = 0; i < holder.children.size(); ++i) {
    for (const std::string& name : names_of(holder, i)) {
      if (name.size() > length && path.starts_with(name) && (path.size() == name.size() || path[name.size()] == '.')) {
        found = &holder.children[i];
        length = name.size();
      }
    }
  }
  if (found != nullptr) path.remove_prefix(std::min(length + 1, path.size()));
  return found;
}

std::string explain_missing(const ConfigNode& holder, std::string_view whole, std::string_view rest) {
  const std::string_view name = rest.substr(0, rest.find('.'));
  const std::string where = whole == rest ? "the config" : quote(whole.substr(0, whole.size() - rest.size() - 1));
  if (holder.sort == Sort::Scalar) return c10::str(where, " is a single value, with no ", quote(name), " inside");
  std::vector<std::string> known;
  for (std::size_t i = 0; i < holder.children.size(); ++i) std::ranges::copy(names_of(holder, i), back_inserter(known));
  const bool is_position = name.find_first_not_of("0123456789") == std::string::npos;
  return c10::str(where, " has no ", quote(name), is_position ? "; it has " + list_names(known) : suggest(name, known));
}

bool is_path(std::string_view path) {
  return !path.empty() && path.front() != '.' && path.back() != '.' && path.find("..") == std::string::npos;
}

void apply_override(ConfigNode& root, const std::string& text, ConfigBudget& budget) {
  const Place place{std::make_shared<ConfigSource>(ConfigSource{"override " + text, {}})};
  const std::size_t equals = text.find('=');
  const std::string path = text.substr(0, equals);
  if (equals == std::string::npos || !is_path(path)) place.fail("expected path=value, such as train.steps=100");

  // Anything else is taken as it stands, so that a file's name can hold "#" or ": ".
  const std::string given = text.substr(equals + 1);
  ConfigNode value{.place = place};
  if (given.find_first_of("[{\"'") == 0) {
    value = parse_yaml(given, place.source, false, budget);
  } else if (!given.empty() && given != "null") {
    value.sort = Sort::Scalar;
    value.text = given;
  }

  ConfigNode* node = &root;
  std::size_t depth = 0;
  for (std::string_view rest = path; !rest.empty(); ++depth) {
    budget.spend({}, depth, place);
    ConfigNode* next = descend(*node, rest);
    if (next == nullptr) {
      if (node->sort == Sort::Scalar || node->sort == Sort::List) place.fail(explain_missing(*node, path, rest));
      node->sort = Sort::Mapping;
      const std::string name(rest.substr(0, rest.find('.')));
      node->children.push_back({.place = place, .name = name, .name_place = place});
      next = descend(*node, rest);
    }
    node = next;
    node->definition = false;  // Aliases were copied already, so an override of their anchor alone would do nothing.
  }
  budget.spend(value, depth, place);
  value.name = node->name;
  value.name_place = place;
  *node = std::move(value);
}

struct Reference {
  std::size_t start;
  std::size_t end;
  std::string path;  // empty for the escape "$${"
};

std::optional<Reference> next_reference(const ConfigNode& node, std::size_t from) {
  const std::size_t start = node.text.find("${", from);
  if (start == std::string::npos) return std::nullopt;
  if (start > from && node.text[start - 1] == '$') return Reference{start - 1, start + 2, {}};
  const std::size_t close = node.text.find('}', start);
  const std::string path = node.text.substr(start + 2, close - start - 2);
  if (close == std::string::npos || !is_path(path))
    node.place.fail("a reference reads ${path}; write $${ for the text ${");
  return Reference{start, close + 1, path};
}

class Resolver {
 public:
  Resolver(ConfigNode& root, ConfigBudget& budget) : root_(&root), budget_(&budget) {}

  void resolve(ConfigNode& node, std::size_t depth) {
    if (node.resolved) return;
    if (std::ranges::find(active_, &node) != active_.end()) {
      active_.back()->place.fail("this reference leads back to itself, which makes a cycle");
    }
    if (active_.size() > 4 * kMaxConfigDepth) node.place.fail("too many references lead one to another");
    active_.push_back(&node);
    if (node.sort == Sort::Scalar) substitute(node, depth);
    for (ConfigNode& child : node.children) resolve(child, depth + 1);
    active_.pop_back();
    node.resolved = true;
  }

 private:
  const ConfigNode& follow(const std::string& path, const Place& place) {
    ConfigNode* node = root_;
    std::size_t depth = 0;
    for (std::string_view rest = path; !rest.empty(); ++depth) {
      if (node->sort == Sort::Scalar) resolve(*node, depth);
      ConfigNode* next = descend(*node, rest);
      if (next == nullptr) place.fail("${" + path + "}: " + explain_missing(*node, path, rest));
      node = next;
    }
    resolve(*node, depth);
    return *node;
  }

  void substitute(ConfigNode& node, std::size_t depth) {
    const Place place = node.place;
    std::string text;
    std::size_t done = 0;
    while (const std::optional<Reference> reference = next_reference(node, done)) {
      text += node.text.substr(done, reference->start - done);
      done = reference->end;
      if (reference->path.empty()) {
        text += "${";
        continue;
      }
      const ConfigNode& target = follow(reference->path, place);
      budget_->spend(target, depth, place);
      if (reference->start == 0 && done == node.text.size()) {
        ConfigNode copy = target;
        copy.name = node.name;
        copy.name_place = node.name_place;
        node = std::move(copy);
        return;
      }
      if (target.sort != Sort::Scalar)
        place.fail("${" + reference->path + "} is no single value, so it cannot be part of a text");
      // A path that starts with a reference is relative to whatever gave that start.
      if (reference->start == 0 && target.place.source != place.source) node.place = target.place;
      text += target.text;
    }
    node.text = text + node.text.substr(done);
  }

  ConfigNode* root_;
  ConfigBudget* budget_;
  std::vector<const ConfigNode*> active_;
};

void collect_references(const ConfigNode& node, std::vector<std::string>& paths) {
  for (auto found = next_reference(node, 0); found; found = next_reference(node, found->end)) {
    if (!found->path.empty()) paths.push_back(found->path);
  }
  for (const ConfigNode& child : node.children) collect_references(child, paths);
}

void clear_definitions(ConfigNode& node) {
  node.definition = false;
  for (ConfigNode& child : node.children) clear_definitions(child);
}

void mark_definitions(ConfigNode& root, const std::vector<std::string>& references) {
  for (std::string_view rest : references) {
    ConfigNode* node = &root;
    while (node != nullptr && !rest.empty()) node = descend(*node, rest);
    if (node != nullptr) node->definition = true;
  }
  for (ConfigNode& section : root.children) {
    if (std::ranges::count(config_sections(), section.name) > 0) clear_definitions(section);
  }
}

}  // namespace

Config load_config(const std::filesystem::path& file, const std::vector<std::string>& overrides) {
  std::string text;
  try {
    text = read_text_file(file, kMaxConfigBytes);
  } catch (const IoError& error) {
    throw ConfigError(error.what());
  }
  return parse_config(text, file, overrides);
}

Config parse_config(const std::string& text, const std::filesystem::path& file,
                    const std::vector<std::string>& overrides) {
  ConfigBudget budget;
  ConfigNode root =
      parse_yaml(text, std::make_shared<ConfigSource>(ConfigSource{file.string(), file.parent_path()}), true, budget);
  if (root.sort == Sort::Null) root.sort = Sort::Mapping;
  if (root.sort != Sort::Mapping) root.place.fail("a config is a mapping of sections, such as \"model:\"");

  // A definition stays one when an override replaces its last use.
  std::vector<std::string> references;
  collect_references(root, references);
  for (const std::string& one : overrides) apply_override(root, one, budget);
  if (!overrides.empty()) collect_references(root, references);
  Resolver(root, budget).resolve(root, 0);
  mark_definitions(root, references);
  return ConfigAccess::adopt(std::move(root));
}

}  // namespace tensordict::detail
