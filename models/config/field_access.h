#pragma once

// What the library does with tables of fields besides reading and checking.

#include <tensordict/models/config/fields.h>
#include <tensordict/models/config/node.h>

namespace tensordict::detail {

/// The most layers or copies of anything. More is taken for a slip, since it would fill the memory slowly.
constexpr int64_t kMaxDepth = 1000;

/// A row of the reference, in Markdown.
struct FieldEntry {
  std::string name;
  std::string fallback;
  std::string values;
  std::string about;
  bool may_change = false;

  bool operator==(const FieldEntry&) const = default;
};

struct FieldAccess {
  static void read(const Config& section, const Field& field);
  static FieldValue value(const Field& field);
  /// What is wrong with the member's value; empty if nothing is.
  static std::string fault(const Field& field);
  static void check(const std::string& section, const Field& field);
  static bool is_given(const Field& field);
  static std::string fallback(const Field& field);
  static std::string range(const Field& field);

  static std::vector<FieldEntry> entries(const FieldList& list);
  /// The names of the fields that a resumed run may change.
  static std::vector<std::string> changeable(const FieldList& list);
  /// A mapping of the members that are given.
  static ConfigNode mapping(const std::string& name, const Fields& fields);
};

}  // namespace tensordict::detail
