#include <tensordict/core/support/dtype.h>
#include <tensordict/core/texts.h>

#include <c10/util/Exception.h>

#include <algorithm>
#include <array>
#include <cmath>

namespace tensordict::detail {
namespace {

struct Names {
  at::ScalarType dtype;
  std::string_view torch;
  std::string_view safetensors;
};

constexpr auto kNames = std::to_array<Names>({
    {at::kFloat, "float32", "F32"},
    {at::kDouble, "float64", "F64"},
    {at::kHalf, "float16", "F16"},
    {at::kBFloat16, "bfloat16", "BF16"},
    {at::kLong, "int64", "I64"},
    {at::kInt, "int32", "I32"},
    {at::kShort, "int16", "I16"},
    {at::kChar, "int8", "I8"},
    {at::kUInt64, "uint64", "U64"},
    {at::kUInt32, "uint32", "U32"},
    {at::kUInt16, "uint16", "U16"},
    {at::kByte, "uint8", "U8"},
    {at::kBool, "bool", "BOOL"},
    {at::kComplexFloat, "complex64", "C64"},
    {at::kComplexDouble, "complex128", ""},
    {at::kFloat8_e4m3fn, "float8_e4m3fn", "F8_E4M3"},
    {at::kFloat8_e5m2, "float8_e5m2", "F8_E5M2"},
});

std::optional<at::ScalarType> parse(std::string_view name, std::string_view Names::* column) {
  const auto* found = std::ranges::find(kNames, name, column);
  return name.empty() || found == kNames.end() ? std::nullopt : std::optional(found->dtype);
}

}  // namespace

std::string dtype_name(at::ScalarType dtype) {
  if (dtype == kText) return "text";
  const auto* found = std::ranges::find(kNames, dtype, &Names::dtype);
  return std::string(found != kNames.end() ? found->torch : c10::toString(dtype));
}

std::optional<at::ScalarType> parse_dtype(std::string_view name) { return parse(name, &Names::torch); }

std::vector<std::string> dtype_names() {
  std::vector<std::string> names;
  names.reserve(kNames.size());
  for (const Names& row : kNames) names.emplace_back(row.torch);
  return names;
}

std::string_view safetensors_name(at::ScalarType dtype) {
  const auto* found = std::ranges::find(kNames, dtype, &Names::dtype);
  return found != kNames.end() ? found->safetensors : "";
}

std::optional<at::ScalarType> parse_safetensors_dtype(std::string_view name) {
  return parse(name, &Names::safetensors);
}

bool can_hold(at::ScalarType dtype, const at::Scalar& value) {
  if (dtype == kText) return false;
  if (at::isComplexType(dtype)) return true;
  if (value.isComplex()) return false;
  const double number = value.toDouble();
  if (at::isFloatingType(dtype)) {
    const double largest = dtype == at::kDouble        ? std::numeric_limits<double>::max()
                           : dtype == at::kFloat       ? std::numeric_limits<float>::max()
                           : dtype == at::kBFloat16    ? double{std::numeric_limits<at::BFloat16>::max()}
                           : dtype == at::kHalf        ? double{std::numeric_limits<at::Half>::max()}
                           : dtype == at::kFloat8_e5m2 ? double{std::numeric_limits<at::Float8_e5m2>::max()}
                                                       : double{std::numeric_limits<at::Float8_e4m3fn>::max()};
    return !std::isfinite(number) || std::abs(number) <= largest;
  }
  if (number != std::trunc(number)) return false;
  if (dtype == at::kBool) return number == 0 || number == 1;
  // A double cannot tell the largest int64 from the first number past it.
  if (dtype == at::kLong && value.type() == at::kLong) return true;
  const int bits = 8 * static_cast<int>(c10::elementSize(dtype));
  if (c10::isSignedType(dtype)) return number >= -std::ldexp(1.0, bits - 1) && number < std::ldexp(1.0, bits - 1);
  return number >= 0 && number < std::ldexp(1.0, bits);
}

}  // namespace tensordict::detail
