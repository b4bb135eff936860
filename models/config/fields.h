#pragma once

// One table for each struct of options. Reading YAML, checking ranges, resuming and the reference all go by it.
//
//     Fields noise_fields(NoiseOptions& o) {
//       return {Field("scale", o.scale, "Of the noise.").above(0),
//               Field("shape", o.shape, "").choices("normal uniform")};
//     }
//     const NoiseOptions options = read_fields(config, noise_fields);

#include <tensordict/models/config/config.h>

#include <c10/core/ScalarType.h>

#include <initializer_list>
#include <limits>
#include <optional>
#include <type_traits>

namespace tensordict {

/// A mistake in one option. Thrown inside a factory, it is reported at that field of the config.
struct OptionError : ConfigError {
  OptionError(const std::string& section, const std::string& field, const std::string& reason)
      : ConfigError(section + "." + field + ": " + reason), section(section), field(field), reason(reason) {}

  /// Throws again with the field's place in a config, where `holder` is the section.
  [[noreturn]] void rethrow_in(const Config& holder) const { holder.fail(field, reason); }

  std::string section;
  std::string field;
  std::string reason;
};

namespace detail {

struct FieldAccess;

/// What a member holds: nothing, one value or a list.
struct FieldValue {
  std::vector<std::string> texts{};
  std::vector<double> numbers{};
  bool is_list = false;
  std::optional<std::size_t> choice{};  // of an enumeration, in place of a text
};

/// For each type that `Config::as` gives.
template <class T>
FieldValue field_value(const T& member);

template <class T>
struct FieldType {
  static constexpr bool kIsChoice = std::is_enum_v<T> && !std::is_same_v<T, c10::ScalarType>;
  static T read(const Config& value, [[maybe_unused]] std::size_t choice) {
    if constexpr (kIsChoice) {
      return static_cast<T>(choice);
    } else {
      return value.as<T>();
    }
  }
  static FieldValue show(const T& member) {
    if constexpr (kIsChoice) {
      return {.choice = static_cast<std::size_t>(member)};
    } else {
      return field_value(member);
    }
  }
};

template <class T>
struct FieldType<std::optional<T>> : FieldType<T> {
  static FieldValue show(const std::optional<T>& member) { return member ? FieldType<T>::show(*member) : FieldValue(); }
};

}  // namespace detail

/// A row of a table. It keeps pointers to its member and to its texts, which are usually literals.
class Field {
 public:
  /// `member` is of a type that `Config::get` gives, an enumeration, or an optional of one. What it holds before it is
  /// read is the default. `about` is Markdown.
  template <class T>
  Field(const char* name, T& member, const char* about)
      : name_(name),
        about_(about),
        member_(&member),
        read_([](void* to, const Config& value, std::size_t choice) {
          *static_cast<T*>(to) = detail::FieldType<T>::read(value, choice);
        }),
        show_([](const void* from) { return detail::FieldType<T>::show(*static_cast<const T*>(from)); }) {}
  /// A field that the factory reads itself, such as an inner module.
  Field(const char* name, const char* about) : name_(name), about_(about) {}

  /// The range of a number, or of each one in a list. A number that has a range must also fit a float.
  Field& at_least(double least) { return least_ = least, *this; }
  Field& above(double bound) { return is_above_ = true, at_least(bound); }
  Field& at_most(double most) { return most_ = most, *this; }
  Field& below(double bound) { return is_below_ = true, at_most(bound); }
  Field& within(double least, double most) { return at_least(least).at_most(most); }
  /// The allowed words, parted by spaces. For an enumeration, they are in the order of its values from 0.
  Field& choices(const char* words) { return choices_ = words, *this; }
  Field& required() { return is_required_ = true, *this; }
  /// The default in words, where it is not the member's value: "`width` / `heads`". A 0 in the member of a field
  /// whose range leaves out 0 then stands for "not given".
  Field& otherwise(const char* words) { return otherwise_ = words, *this; }
  /// A run may be resumed with another value.
  Field& may_change() { return may_change_ = true, *this; }

 private:
  friend struct detail::FieldAccess;

  const char* name_;
  const char* about_;
  void* member_ = nullptr;
  void (*read_)(void*, const Config&, std::size_t) = nullptr;
  detail::FieldValue (*show_)(const void*) = nullptr;
  const char* choices_ = nullptr;
  const char* otherwise_ = nullptr;
  double least_ = -std::numeric_limits<double>::infinity();
  double most_ = std::numeric_limits<double>::infinity();
  bool is_above_ = false;
  bool is_below_ = false;
  bool is_required_ = false;
  bool may_change_ = false;
};

using Fields = std::vector<Field>;
Fields operator+(Fields first, const Fields& second);

/// Sets the members whose fields `section` gives. Throws ConfigError, with its place, for a value that does not fit.
void read_fields(const Config& section, const Fields& fields);
template <class Options>
Options read_fields(const Config& section, Fields (*table)(Options&), std::type_identity_t<Options> defaults = {}) {
  read_fields(section, table(defaults));
  return defaults;
}

/// The same checks for options that come from C++. Throws an OptionError that names the field as `section.field`.
void check_fields(const std::string& section, const Fields& fields);
template <class Options>  // NOLINTNEXTLINE(performance-unnecessary-value-param): the table needs a copy
void check_fields(const std::string& section, Fields (*table)(Options&), std::type_identity_t<Options> options) {
  check_fields(section, table(options));
}

/// A table with its defaults written out, which no longer needs its struct.
class FieldList {
 public:
  FieldList() = default;
  FieldList(const Fields& fields);
  FieldList(std::initializer_list<Field> fields) : FieldList(Fields(fields)) {}
  template <class Options>
  // NOLINTNEXTLINE(performance-unnecessary-value-param): the table takes it to write to
  FieldList(Fields (*table)(Options&), std::type_identity_t<Options> defaults = {}) : FieldList(table(defaults)) {}

 private:
  friend struct detail::FieldAccess;

  Fields fields_;
  std::vector<std::string> defaults_;
};

/// A type's entry in the reference. Types that are added in a row with the same `about` share one.
struct TypeInfo {
  const char* about = "";  ///< Markdown. Both texts are literals.
  FieldList fields{};
  const char* example = "";  ///< YAML that builds.
};

}  // namespace tensordict
