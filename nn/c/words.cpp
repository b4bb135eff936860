#include <tensordict/nn/c/words.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <limits>
#include <unordered_map>
#include <unordered_set>

namespace tensordict::detail::c {
namespace {

bool is_capital(char letter) { return letter >= 'A' && letter <= 'Z'; }
bool is_small(char letter) { return letter >= 'a' && letter <= 'z'; }
bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }

std::string hex_of(char letter) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  const auto byte = static_cast<unsigned char>(letter);
  return {kDigits[byte / 16], kDigits[byte % 16]};
}

bool is_claimed(const std::string& name) {
  // The keywords of C23 and C++23, the header's own types, and the macros in small letters that take no arguments.
  constexpr std::string_view kWords =
      " alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class"
      " co_await co_return co_yield compl concept const const_cast consteval constexpr constinit continue decltype"
      " default delete do double dynamic_cast else enum explicit export extern false float for friend goto if inline"
      " int long mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public register"
      " reinterpret_cast requires restrict return short signed sizeof static static_assert static_cast struct switch"
      " template this thread_local throw true try typedef typeid typename typeof typeof_unqual union unsigned using"
      " virtual void volatile wchar_t while xor xor_eq"
      " int8_t int16_t int32_t int64_t uint8_t"
      " I PI complex errno i386 imaginary linux math_errhandling noreturn stderr stdin stdout unix ";
  // Any header may define a word in capitals, as those here do NAN and INT8_MAX.
  const bool may_be_macro = name.starts_with("M_") || (name.size() > 2 && std::ranges::none_of(name, is_small));
  return may_be_macro || kWords.find(' ' + name + ' ') != std::string_view::npos;
}

template <class T>
std::string hexadecimal(T value, const char* suffix) {
  if (!std::isfinite(value))
    return std::string(std::signbit(value) ? "-" : "") + (std::isnan(value) ? "NAN" : "INFINITY");
  std::array<char, 32> digits{};
  char* const end =
      std::to_chars(digits.data(), digits.data() + digits.size(), std::abs(value), std::chars_format::hex).ptr;
  return std::string(std::signbit(value) ? "-0x" : "0x").append(digits.data(), end).append(suffix);
}

}  // namespace

std::string identifier(std::string_view text) {
  std::string name;
  for (const char letter : text) {
    if (is_capital(letter) || is_small(letter) || is_digit(letter)) {
      name += letter;
    } else if (static_cast<unsigned char>(letter) > 127) {
      name += 'x' + hex_of(letter);
    } else if (!name.ends_with('_')) {
      name += '_';
    }
  }
  if (name.starts_with('_')) return 'x' + name;
  return name.empty() || is_digit(name[0]) ? "x_" + name : name;
}

std::vector<std::string> field_names(const std::vector<std::string>& keys) {
  std::vector<std::string> names;
  names.reserve(keys.size());
  std::unordered_set<std::string> taken;
  for (const std::string& key : keys) {
    std::string& name = names.emplace_back(identifier(key));
    if (is_claimed(name) && !name.ends_with('_')) name += '_';
    if (name == key) taken.insert(name);  // A key that is a good name already keeps it.
  }
  std::unordered_map<std::string, int> repeats;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    if (names[i] == keys[i]) continue;
    const std::string stem = names[i].ends_with('_') ? names[i] : names[i] + '_';
    while (!taken.insert(names[i]).second) names[i] = stem + std::to_string(++repeats[stem] + 1);
  }
  return names;
}

std::string commented(std::string_view text) {
  std::string safe;
  for (const char letter : text) {
    const bool is_plain = letter >= ' ' && letter <= '~' && letter != '*' && letter != '?' && letter != '\\';
    safe += is_plain ? std::string(1, letter) : "\\x" + hex_of(letter);
  }
  return safe;
}

std::string_view type_name(at::ScalarType dtype) {
  static const std::unordered_map<at::ScalarType, std::string_view> kNames{
      {at::kFloat, "float"},   {at::kDouble, "double"}, {at::kLong, "int64_t"}, {at::kInt, "int32_t"},
      {at::kShort, "int16_t"}, {at::kChar, "int8_t"},   {at::kByte, "uint8_t"}, {at::kBool, "bool"}};
  const auto found = kNames.find(dtype);
  return found == kNames.end() ? "" : found->second;
}

std::string float_literal(double value, at::ScalarType dtype) {
  if (dtype == at::kFloat) return hexadecimal(static_cast<float>(value), "f");
  return (std::isfinite(value) ? "" : "(double)") + hexadecimal(value, "");
}

std::string integer_literal(int64_t value) {
  return value == std::numeric_limits<int64_t>::min() ? "INT64_MIN" : std::to_string(value);
}

std::string literal(const at::Tensor& values, int64_t index) {
  const void* data = values.const_data_ptr();
  switch (values.scalar_type()) {
    case at::kFloat:
      return float_literal(static_cast<const float*>(data)[index]);
    case at::kDouble:
      return float_literal(static_cast<const double*>(data)[index], at::kDouble);
    case at::kLong:
      return integer_literal(static_cast<const int64_t*>(data)[index]);
    case at::kInt:
      return integer_literal(static_cast<const int32_t*>(data)[index]);
    case at::kShort:
      return integer_literal(static_cast<const int16_t*>(data)[index]);
    case at::kChar:
      return integer_literal(static_cast<const int8_t*>(data)[index]);
    default:
      return integer_literal(static_cast<const uint8_t*>(data)[index]);
  }
}

}  // namespace tensordict::detail::c
