#include <tensordict/core/support/dtype.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/config/document.h>
#include <tensordict/models/config/field_access.h>

#include <cmath>
#include <iterator>
#include <sstream>

namespace tensordict {
namespace detail {
namespace {

std::vector<std::string> choices_in(const char* words) {
  std::istringstream stream(words);
  return {std::istream_iterator<std::string>(stream), std::istream_iterator<std::string>()};
}

/// Whole numbers in plain digits, as a config must give them.
std::string spell_bound(double value) {
  constexpr double kMostDigits = 1e18;
  const bool is_whole = std::abs(value) < kMostDigits && value == std::floor(value);
  return is_whole ? std::to_string(static_cast<int64_t>(value)) : spell_number(value);
}

}  // namespace

template <class T>
FieldValue field_value(const T& member) {
  if constexpr (std::is_same_v<T, bool>) {
    return {{member ? "true" : "false"}};
  } else if constexpr (std::is_same_v<T, int64_t>) {
    return {{std::to_string(member)}, {static_cast<double>(member)}};
  } else if constexpr (std::is_same_v<T, double>) {
    return {{spell_number(member)}, {member}};
  } else if constexpr (std::is_same_v<T, Key>) {
    return {{member.str()}};
  } else if constexpr (std::is_same_v<T, at::ScalarType>) {
    return {{dtype_name(member)}};
  } else if constexpr (std::is_convertible_v<T, std::string>) {
    return member.empty() ? FieldValue() : FieldValue{{std::string(member)}};
  } else {
    FieldValue list{.is_list = true};
    for (const auto& element : member) {
      const FieldValue one = field_value(element);
      list.texts.push_back(one.texts.empty() ? "" : one.texts[0]);
      list.numbers.insert(list.numbers.end(), one.numbers.begin(), one.numbers.end());
    }
    return list;
  }
}

template FieldValue field_value(const bool&);
template FieldValue field_value(const int64_t&);
template FieldValue field_value(const double&);
template FieldValue field_value(const std::string&);
template FieldValue field_value(const Key&);
template FieldValue field_value(const at::ScalarType&);
template FieldValue field_value(const std::filesystem::path&);
template FieldValue field_value(const std::vector<int64_t>&);
template FieldValue field_value(const std::vector<double>&);
template FieldValue field_value(const std::vector<std::string>&);
template FieldValue field_value(const Keys&);

FieldValue FieldAccess::value(const Field& field) {
  FieldValue value = field.member_ != nullptr ? field.show_(field.member_) : FieldValue();
  if (value.choice) {
    const std::vector<std::string> words = choices_in(field.choices_ != nullptr ? field.choices_ : "");
    value.texts = {*value.choice < words.size() ? words[*value.choice] : std::to_string(*value.choice)};
  }
  return value;
}

std::string FieldAccess::range(const Field& field) {
  const std::string least = spell_bound(field.least_);
  const std::string most = spell_bound(field.most_);
  std::string lower = std::isinf(field.least_) ? "" : (field.is_above_ ? "above " : "at least ") + least;
  const std::string upper = std::isinf(field.most_) ? "" : (field.is_below_ ? "below " : "at most ") + most;
  if (lower.empty() || upper.empty()) return lower += upper;
  return field.is_above_ || field.is_below_ ? lower + " and " + upper : "from " + least + " to " + most;
}

std::string FieldAccess::fault(const Field& field) {
  const FieldValue value = FieldAccess::value(field);
  if (field.choices_ != nullptr) {
    const std::vector<std::string> words = choices_in(field.choices_);
    for (const std::string& text : value.texts) {
      if (std::ranges::count(words, text) == 0) return "unknown value " + quote(text) + suggest(text, words);
    }
  }
  if (std::isinf(field.least_) && std::isinf(field.most_)) return {};
  for (std::size_t i = 0; i < value.numbers.size(); ++i) {
    const double number = value.numbers[i];
    const bool is_within = (field.is_above_ ? number > field.least_ : number >= field.least_) &&
                           (field.is_below_ ? number < field.most_ : number <= field.most_);
    if (is_within && std::abs(number) <= std::numeric_limits<float>::max()) continue;
    return c10::str(value.is_list ? "every element " : "", "must ", is_within ? "fit a float" : "be " + range(field),
                    ", got ", value.texts[i]);
  }
  return {};
}

void FieldAccess::read(const Config& section, const Field& field) {
  if (field.member_ == nullptr || (!field.is_required_ && !section.has(field.name_))) return;
  const Config given = section.child(field.name_);
  std::size_t choice = 0;
  if (field.choices_ != nullptr && !value(field).is_list) {
    const std::vector<std::string> words = choices_in(field.choices_);
    choice = std::ranges::find(words, section.get_choice(field.name_, words)) - words.begin();
  }
  field.read_(field.member_, given, choice);
  if (const std::string wrong = fault(field); !wrong.empty()) given.fail(wrong);
}

bool FieldAccess::is_given(const Field& field) {
  const FieldValue held = value(field);
  if (held.is_list) return true;
  return !held.texts.empty() && !(field.otherwise_ != nullptr && held.texts[0] == "0" && !fault(field).empty());
}

void FieldAccess::check(const std::string& section, const Field& field) {
  const std::string wrong = fault(field);
  if (!wrong.empty() && is_given(field)) throw OptionError(section, field.name_, wrong);
}

std::string FieldAccess::fallback(const Field& field) {
  if (field.otherwise_ != nullptr) return field.otherwise_;
  if (field.is_required_) return "required";
  const FieldValue held = value(field);
  // In a list, YAML would take a text such as #N/A or NULL for something else.
  if (held.is_list && held.numbers.size() < held.texts.size()) return "`[\"" + c10::Join("\", \"", held.texts) + "\"]`";
  if (held.is_list) return "`[" + c10::Join(", ", held.texts) + "]`";
  return held.texts.empty() ? "none" : "`" + held.texts[0] + "`";
}

std::vector<FieldEntry> FieldAccess::entries(const FieldList& list) {
  std::vector<FieldEntry> entries;
  for (const Field& field : list.fields_) {
    entries.push_back(
        {field.name_, list.defaults_[entries.size()],
         field.choices_ != nullptr ? "`" + c10::Join("`, `", choices_in(field.choices_)) + "`" : range(field),
         field.about_, field.may_change_});
  }
  return entries;
}

std::vector<std::string> FieldAccess::changeable(const FieldList& list) {
  std::vector<std::string> names;
  for (const Field& field : list.fields_) {
    if (field.may_change_) names.emplace_back(field.name_);
  }
  return names;
}

ConfigNode FieldAccess::mapping(const std::string& name, const Fields& fields) {
  ConfigNode node{.sort = ConfigNode::Sort::Mapping, .name = name};
  for (const Field& field : fields) {
    if (!is_given(field)) continue;
    const FieldValue held = value(field);
    ConfigNode list{.sort = ConfigNode::Sort::List};
    for (const std::string& text : held.texts)
      list.children.push_back({.sort = ConfigNode::Sort::Scalar, .text = text});
    node.children.emplace_back(held.is_list ? list : list.children[0]).name = field.name_;
  }
  return node;
}

}  // namespace detail

Fields operator+(Fields first, const Fields& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

void read_fields(const Config& section, const Fields& fields) {
  for (const Field& field : fields) detail::FieldAccess::read(section, field);
}

void check_fields(const std::string& section, const Fields& fields) {
  for (const Field& field : fields) detail::FieldAccess::check(section, field);
}

FieldList::FieldList(const Fields& fields) : fields_(fields) {
  defaults_.reserve(fields.size());
  for (const Field& field : fields) defaults_.push_back(detail::FieldAccess::fallback(field));
}

}  // namespace tensordict
