// Reads the fields of a finished tree as typed values.

#include <tensordict/core/support/dtype.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/config/document.h>
#include <tensordict/models/config/fields.h>
#include <tensordict/models/config/node.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <limits>

namespace tensordict {
namespace {

using detail::ConfigNode;
using detail::Place;
using detail::quote;
using Sort = ConfigNode::Sort;

/// Every message reads "file:line:column: path: what is wrong".
[[noreturn]] void fail_at(const Place& place, const ConfigNode& node, const std::string& message) {
  place.fail(node.parent == nullptr ? message : node.path() + ": " + message);
}

constexpr const char* kMapping = "a mapping of fields";

/// For "steps:100" and "steps = 100", which YAML takes for one word.
std::string separator_advice(const std::string& text) {
  const bool lacks_separator =
      text.find_first_of(":=") != std::string::npos || text.find("\uFF1A") != std::string::npos;
  return lacks_separator ? "; a plain colon and a space part a field from its value" : "";
}

[[noreturn]] void fail_expected(const ConfigNode& node, const std::string& wanted, const std::string& advice = {}) {
  constexpr std::size_t kShown = 80;
  const std::array<std::string, 4> got{"nothing", (node.quoted ? "the text " : "") + quote(node.text.substr(0, kShown)),
                                       "a list", "a mapping"};
  fail_at(node.place, node,
          "expected " + wanted + ", got " + got[static_cast<std::size_t>(node.sort)] +
              (wanted == kMapping ? separator_advice(node.text) : advice));
}

/// Looks a field up, and notes that it is known.
const ConfigNode* ask(const ConfigNode& node, const std::string& field) {
  if (node.sort != Sort::Mapping && node.sort != Sort::Null) fail_expected(node, kMapping);
  if (!node.was_asked(field)) node.asked.push_back(field);
  return node.find(field);
}

[[noreturn]] void fail_unknown(const ConfigNode& field, const std::vector<std::string>& known) {
  const ConfigNode& holder = *field.parent;
  fail_at(
      field.name_place, holder,
      (holder.parent == nullptr ? "unknown section " : "unknown field ") + quote(field.name) +
          (separator_advice(field.name).empty() ? detail::suggest(field.name, known) : separator_advice(field.name)));
}

template <class T>
T parse_number(const ConfigNode& node, const std::string& wanted) {
  if (node.sort != Sort::Scalar || node.quoted) fail_expected(node, wanted);
  std::string_view text = node.text;
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  const std::string_view digits = text.substr(text.starts_with('-') ? 1 : 0);
  if (digits.size() > 1 && digits[0] == '0' && digits[1] >= '0' && digits[1] <= '9') {
    fail_expected(node, wanted, "; remove the leading zero, which some YAML readers take for octal");
  }
  T value{};
  const auto [end, error] = std::from_chars(std::to_address(text.begin()), std::to_address(text.end()), value);
  if (error == std::errc::result_out_of_range) fail_expected(node, wanted, ", which is out of range");
  if (error != std::errc() || end != std::to_address(text.end()) || !std::isfinite(value)) fail_expected(node, wanted);
  return value;
}

const std::string& text_of(const ConfigNode& node, const std::string& wanted) {
  if (node.sort != Sort::Scalar) fail_expected(node, wanted);
  return node.text;
}

template <class T>
T convert(const ConfigNode& node) {
  if constexpr (std::is_same_v<T, bool>) {
    const std::string text = node.quoted ? "" : node.text;
    if (text == "true" || text == "True" || text == "TRUE") return true;
    if (text == "false" || text == "False" || text == "FALSE") return false;
    fail_expected(node, "true or false");
  } else if constexpr (std::is_same_v<T, int64_t>) {
    return parse_number<T>(node, "a whole number in plain digits");
  } else if constexpr (std::is_same_v<T, double>) {
    return parse_number<T>(node, "a number such as 0.001 or 1e-3");
  } else if constexpr (std::is_same_v<T, std::string>) {
    return text_of(node, "a text");
  } else if constexpr (std::is_same_v<T, Key>) {
    try {
      return Key::from_dotted(text_of(node, "a key such as obs or next.obs"));
    } catch (const KeyError&) {
      fail_expected(node, "a key such as obs or next.obs");
    }
  } else if constexpr (std::is_same_v<T, at::ScalarType>) {
    if (const auto dtype = detail::parse_dtype(text_of(node, "a dtype"))) return *dtype;
    fail_at(node.place, node, "unknown dtype " + quote(node.text) + detail::suggest(node.text, detail::dtype_names()));
  } else if constexpr (std::is_same_v<T, std::filesystem::path>) {
    if (text_of(node, "a path").empty()) fail_expected(node, "a path");
    node.read_as_path = true;
    return detail::path_in(node);
  } else {
    if (node.sort != Sort::List) fail_expected(node, "a list in [ ]");
    T values;
    values.reserve(node.children.size());
    for (const ConfigNode& child : node.children) values.push_back(convert<typename T::value_type>(child));
    return values;
  }
}

/// Whether an error says that something is too large, in the words of `check_memory`, LibTorch or the standard library.
bool is_about_size(const std::exception& error) {
  const std::string_view message = error.what();
  const auto has = [&](const char* words) { return message.find(words) != std::string_view::npos; };
  return has(" of memory") || has("overflow") || has("can't allocate") || has("negative dimension") ||
         dynamic_cast<const std::bad_alloc*>(&error) != nullptr ||
         dynamic_cast<const std::length_error*>(&error) != nullptr;
}

/// The whole number that is greatest so far, and where it stands.
struct GreatestSize {
  int64_t value = 0;
  const ConfigNode* node = nullptr;

  void search(const ConfigNode* section) {
    if (section == nullptr || section->name == "seed" || section->name.ends_with("_limit")) return;
    for (const ConfigNode& child : section->children) search(&child);
    int64_t number = 0;
    const char* const end = section->text.data() + section->text.size();
    if (std::from_chars(section->text.data(), end, number).ptr == end && number > value) *this = {number, section};
  }
};

/// Fails at the size that is likely to have too many digits: the greatest above `harmless` of a section, or of the data
/// that it gets.
void blame_size(const ConfigNode& section, int64_t harmless, const std::string& message) {
  const ConfigNode* root = &section;
  while (root->parent != nullptr) root = root->parent;
  GreatestSize greatest{.value = harmless};
  greatest.search(&section);
  for (const char* given : {"inputs", "data"}) greatest.search(root->find(given));
  if (greatest.node != nullptr)
    fail_at(greatest.node->place, *greatest.node, c10::str(greatest.value, " is too large: ", message));
}

void check_below(const ConfigNode& node) {
  detail::check_fields_read(node);
  for (const ConfigNode& child : node.children) {
    if (!child.only_defines()) check_below(child);
  }
}

}  // namespace

bool Config::has(const std::string& field) const {
  const ConfigNode* found = ask(*node_, field);
  return found != nullptr && found->sort != Sort::Null;
}

int64_t Config::get_count(const std::string& field, int64_t fallback, int64_t least) const {
  if (!has(field)) return fallback;
  const auto value = get<int64_t>(field);
  if (value < least) fail(field, "must be at least " + std::to_string(least) + ", got " + std::to_string(value));
  return value;
}

int64_t Config::get_count(const std::string& field) const { return get_count(field, get<int64_t>(field)); }

double Config::get_within(const std::string& field, double fallback, double least, double most) const {
  if (!has(field)) return fallback;
  const auto value = get<double>(field);
  if (value < least || value > most) {
    const bool open = most >= std::numeric_limits<double>::max();
    fail(field, (open ? "must be at least " + detail::spell_number(least)
                      : "must be from " + detail::spell_number(least) + " to " + detail::spell_number(most)) +
                    ", got " + detail::spell_number(value));
  }
  return value;
}

std::string Config::get_choice(const std::string& field, const std::vector<std::string>& choices) const {
  auto value = get<std::string>(field, choices.at(0));
  if (std::ranges::count(choices, value) == 0) {
    fail(field, "unknown value " + quote(value) + detail::suggest(value, choices));
  }
  return value;
}

Config Config::child(const std::string& field) const {
  if (has(field)) return Config({node_, node_->find(field)});
  // A field that is left empty is there for an override to fill.
  if (const ConfigNode* empty = node_->find(field)) {
    detail::fail<detail::BlankFieldError>(empty->place.str(), ": ", empty->path(),
                                          " needs a value; write one here, or add ", empty->path(),
                                          "=VALUE to the command");
  }
  // Fields that are still to be read look unknown too. The first letter keeps in_features apart from out_features.
  for (const ConfigNode& other : node_->children) {
    const bool near = other.name[0] == field[0] && detail::suggest(other.name, {field}).ends_with('?');
    if (near && !node_->was_asked(other.name)) fail_unknown(other, {field});
  }
  fail(node_->parent == nullptr ? "the config has no " + quote(field) + " section" : "missing field " + quote(field));
}

Config Config::section(const std::string& field) const {
  if (has(field)) {
    const ConfigNode* found = node_->find(field);
    if (found->sort != Sort::Mapping) fail_expected(*found, kMapping);
    return Config({node_, found});
  }
  // The stand-in keeps the tree that it points into alive.
  const auto both = std::make_shared<std::pair<ConfigNode, std::shared_ptr<const ConfigNode>>>(
      ConfigNode{.sort = Sort::Mapping, .place = node_->place, .name = field, .parent = node_.get()}, node_);
  return Config({both, &both->first});
}

std::vector<std::string> Config::fields() const {
  if (node_->sort != Sort::Mapping) fail_expected(*node_, kMapping);
  std::vector<std::string> names;
  names.reserve(node_->children.size());
  for (const ConfigNode& field : node_->children) names.push_back(field.name);
  return names;
}

std::vector<Config> Config::elements() const {
  if (node_->sort != Sort::List) fail_expected(*node_, "a list");
  std::vector<Config> all;
  all.reserve(node_->children.size());
  for (const ConfigNode& element : node_->children) all.push_back(Config({node_, &element}));
  return all;
}

template <class T>
T Config::as() const {
  return convert<T>(*node_);
}

template bool Config::as() const;
template int64_t Config::as() const;
template double Config::as() const;
template std::string Config::as() const;
template Key Config::as() const;
template at::ScalarType Config::as() const;
template std::filesystem::path Config::as() const;
template std::vector<int64_t> Config::as() const;
template std::vector<double> Config::as() const;
template std::vector<std::string> Config::as() const;
template Keys Config::as() const;

void Config::fail(const std::string& message) const { fail_at(node_->place, *node_, message); }

void Config::fail(const std::string& field, const std::string& message) const {
  if (const ConfigNode* found = node_->find(field)) fail_at(found->place, *found, message);
  node_->place.fail((node_->parent == nullptr ? field : node_->path() + "." + field) + ": " + message);
}

std::filesystem::path detail::path_in(const ConfigNode& node) {
  // No shell expands the "~" of data.path=~/file.
  const char* home = node.text.starts_with("~/") ? std::getenv("HOME") : nullptr;
  return home != nullptr ? std::filesystem::path(home) / node.text.substr(2) : node.place.source->folder / node.text;
}

void detail::fail_blank(const Config& config, const std::string& field, const std::string& message) {
  try {
    config.fail(field, message);
  } catch (const PlacedError& error) {
    throw BlankFieldError(error.what());
  }
}

std::string detail::spell_number(double value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}

void detail::rethrow_at(const Config& where, const std::string& prefix) {
  try {
    throw;
  } catch (const PlacedError&) {
    throw;
  } catch (const OptionError& error) {
    const ConfigNode* root = &ConfigAccess::node(where);
    while (root->parent != nullptr) root = root->parent;
    if (error.section == "train" || error.section == "optimizer") {
      error.rethrow_in(ConfigAccess::beside(where, *root).section(error.section));
    }
    if (ConfigAccess::node(where).was_asked(error.field)) error.rethrow_in(where);
    where.fail(prefix + error.what());
  } catch (const std::exception& error) {
    // A product of sizes above this may wrap around in a user's module, and then fail in any way.
    constexpr int64_t kAbsurd = int64_t{1} << 56;
    constexpr int64_t kUsual = 1000;
    blame_size(ConfigAccess::node(where), is_about_size(error) ? kUsual : kAbsurd, prefix + plain_message(error));
    where.fail(prefix + plain_message(error));
  }
}

void detail::check_fields_read(const ConfigNode& mapping) {
  if (mapping.sort != Sort::Mapping) return;
  for (const ConfigNode& field : mapping.children) {
    if (mapping.was_asked(field.name) || field.only_defines()) continue;
    // Beside definitions that are in use, the stray one is the mistake and not the section that holds them all.
    std::vector<std::string> used;
    for (const ConfigNode& inner : field.children) {
      if (inner.only_defines()) used.push_back(inner.name);
    }
    if (used.empty()) fail_unknown(field, mapping.asked);
    const ConfigNode& stray = *std::ranges::find_if_not(field.children, &ConfigNode::only_defines);
    fail_at(stray.place, stray, "nothing refers to this definition" + suggest(stray.name, used));
  }
}

void detail::check_all_read(const Config& config) { check_below(ConfigAccess::node(config)); }

}  // namespace tensordict
