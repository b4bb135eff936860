#include <tensordict/models/config/document.h>
#include <tensordict/models/config/node.h>

#include <algorithm>
#include <functional>

namespace tensordict::detail {
namespace {

using Sort = ConfigNode::Sort;

std::string value_of(const ConfigNode& node) {
  if (!node.read_as_path) return node.text;
  const std::filesystem::path path = std::filesystem::absolute(path_in(node));
  std::error_code error;
  const std::filesystem::path real = std::filesystem::weakly_canonical(path, error);
  return (error ? path : real).string();
}

std::string spell(const std::string& text, bool quoted) {
  constexpr std::string_view kPlain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_./+-";
  const bool special = text.empty() || text == "-" || text == "null" || text == "Null" || text == "NULL";
  if (!quoted && !special && text.find_first_not_of(kPlain) == std::string::npos) return text;
  std::string spelt = "\"";
  for (const char c : text) {
    const auto code = static_cast<unsigned char>(c);
    if (code < ' ') {
      constexpr std::string_view kDigits = "0123456789abcdef";
      spelt += {'\\', 'x', kDigits[code / 16], kDigits[code % 16]};
    } else {
      if (c == '"' || c == '\\') spelt += '\\';
      spelt += c;
    }
  }
  return spelt + '"';
}

bool fits_one_line(const ConfigNode& node) {
  return node.children.empty() || (node.sort == Sort::List && std::ranges::all_of(node.children, fits_one_line));
}

std::string one_line(const ConfigNode& node) {
  if (node.sort == Sort::Null) return "null";
  if (node.sort == Sort::Mapping) return "{}";
  if (node.sort == Sort::Scalar) {
    std::string text = value_of(node);
    for (auto at = text.find("${"); at != std::string::npos; at = text.find("${", at + 3)) text.insert(at, 1, '$');
    return spell(text, node.quoted);
  }
  std::string text;
  for (const ConfigNode& child : node.children) text.append(text.empty() ? "" : ", ").append(one_line(child));
  return "[" + text + "]";
}

/// Takes definitions out of a mapping. Lists stay whole, since their other items would move.
ConfigNode without_definitions(ConfigNode node) {
  if (node.sort != Sort::Mapping) return node;
  std::erase_if(node.children, std::mem_fn(&ConfigNode::only_defines));
  for (ConfigNode& child : node.children) child = without_definitions(std::move(child));
  return node;
}

/// Writes the children of `node`. With `continued`, the first goes on the line that is already begun.
void write_block(const ConfigNode& node, std::size_t indent, bool continued, std::string& out) {
  const bool is_list = node.sort == Sort::List;
  for (const ConfigNode& child : node.children) {
    if (!continued) out.append(indent, ' ');
    continued = false;
    out += is_list ? "-" : spell(child.name, false) + ":";
    if (fits_one_line(child)) {
      out.append(" ").append(one_line(child)).append("\n");
    } else {
      out += is_list ? " " : "\n";
      write_block(child, indent + 2, is_list, out);
    }
  }
}

void flatten(const ConfigNode& node, std::vector<std::pair<std::string, std::string>>& out) {
  if (node.sort == Sort::Scalar) out.emplace_back(node.path(), value_of(node));
  for (const ConfigNode& child : node.children) flatten(child, out);
}

}  // namespace

std::string write_yaml(const ConfigNode& root) {
  const ConfigNode kept = without_definitions(root);
  if (fits_one_line(kept)) return one_line(kept) + "\n";
  std::string out;
  write_block(kept, 0, false, out);
  return out;
}

std::string to_yaml(const Config& config) { return write_yaml(ConfigAccess::node(config)); }

std::vector<std::pair<std::string, std::string>> flatten_config(const Config& config) {
  std::vector<std::pair<std::string, std::string>> out;
  flatten(ConfigAccess::node(ConfigAccess::adopt(without_definitions(ConfigAccess::node(config)))), out);
  return out;
}

}  // namespace tensordict::detail
