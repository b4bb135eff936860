// Arithmetic, comparisons and logic, element by element.

#include <tensordict/nn/onnx/site.h>

#include <ATen/ATen.h>

#include <numbers>

namespace tensordict::detail::onnx {
namespace {

/// The argument times the call's `alpha`, or whatever its factor is called.
Value times(const Site& site, const Value& x, const char* factor) {
  return site.is_constant(factor) ? x * site.real(factor) : x * site.promoted(factor);
}

Value truncated(const Value& x) { return x.is_floating() ? op("Sign", {x}) * op("Floor", {op("Abs", {x})}) : x; }

Value floor_quotient(const Value& a, const Value& b) {
  return a.is_floating() ? op("Floor", {a / b}) : (a - op("Mod", {a, b})) / b;
}

Value divide(const Site& site) {
  const Value a = site.promoted(0);
  const Value b = site.promoted(1);
  const std::string rounding = site.text("rounding_mode");
  return rounding == "floor" ? floor_quotient(a, b) : rounding == "trunc" ? truncated(a / b) : a / b;
}

Value remainder(const Site& site) {
  const Value a = site.promoted(0);
  const Value b = site.promoted(1);
  return a.is_floating() ? a - floor_quotient(a, b) * b : op("Mod", {a, b});
}

Value arc_tangent(const Site& site) {
  const Value y = site.promoted(0);
  const Value x = site.promoted(1);
  const Value angle = op("Atan", {where(equals(y, 0), y, y / x)});
  const Value half_turn = where(below(y, 0), y.number(-std::numbers::pi), y.number(std::numbers::pi));
  return where(below(x, 0), angle + half_turn, angle);
}

Value clamp(const Site& site) {
  Value x = site.promoted(0);
  const bool has_low = site.has("min");
  const bool has_high = site.has("max");
  if (site.kind(has_low ? "min" : "max") != Argument::Kind::Tensor) {
    return op("Clip", {x, has_low ? site.promoted("min") : Value(), has_high ? site.promoted("max") : Value()});
  }
  if (has_low) x = op("Max", {x, site.promoted("min")});
  return has_high ? op("Min", {x, site.promoted("max")}) : x;
}

Value compare(const Site& site, const char* type) {
  const at::Tensor first = site.example(0).toTensor();
  const c10::IValue second = site.example(1);
  const at::ScalarType dtype = widened(second.isTensor() ? at::result_type(first, second.toTensor())
                                                         : at::result_type(first, second.toScalar()));
  return op(type, {site.as(0, dtype), site.as(1, dtype)});
}

Value logical(const Site& site, const char* type) {
  const Value first = site.as(0, at::kBool);
  return site.has(1) ? op(type, {first, site.as(1, at::kBool)}) : op(type, {first});
}

Value bitwise(const Site& site, const char* type) {
  if (site.result().scalar_type() == at::kBool) return logical(site, type);
  const Value first = site.promoted(0);
  return op(c10::str("Bitwise", type), site.has(1) ? Values{first, site.promoted(1)} : Values{first});
}

/// The first argument in a dtype that has NaN and infinities.
Value as_real(const Site& site) { return site[0].dtype == at::kDouble ? site[0] : site.as(0, at::kFloat); }

Value replace_special(const Site& site) {
  const Value x = site.promoted(0);
  if (!x.is_floating()) return x;
  const at::Tensor special = site.applied_to(at::tensor({NAN, INFINITY, -INFINITY}).to(site.result().scalar_type()));
  const auto stand_in = [&](int64_t i) { return x.number(special[i].item()); };
  const Value finite = where(equals(x, kInfinity), stand_in(1), where(equals(x, -kInfinity), stand_in(2), x));
  return where(op("IsNaN", {x}), stand_in(0), finite);
}

void add_unary(Table& table) {
  table.add_each({{"abs", "Abs"},
                  {"neg", "Neg"},
                  {"sign", "Sign"},
                  {"sgn", "Sign"},
                  {"reciprocal", "Reciprocal"},
                  {"exp", "Exp"},
                  {"log", "Log"},
                  {"sqrt", "Sqrt"},
                  {"erf", "Erf"},
                  {"sin", "Sin"},
                  {"tan", "Tan"},
                  {"asin", "Asin"},
                  {"acos", "Acos"},
                  {"atan", "Atan"},
                  {"sinh", "Sinh"},
                  {"asinh", "Asinh"},
                  {"acosh", "Acosh"},
                  {"atanh", "Atanh"},
                  {"cosh", "Cosh"}},
                 [](const Site& site, const char* type) { return op(type, {site.promoted(0)}); });
  table.add_each({{"floor", "Floor"}, {"ceil", "Ceil"}, {"round", "Round"}}, [](const Site& site, const char* type) {
    const double unit = std::pow(10, site.real("decimals", 0));
    return site[0].is_floating() ? op(type, {site.promoted(0) * unit}) / unit : site[0];
  });
  table.add({"cos"}, [](const Site& site) {
    // ONNX Runtime long had only the sine in float64.
    const Value x = site.promoted(0);
    return x.dtype == at::kDouble ? op("Sin", {x + std::numbers::pi / 2}) : op("Cos", {x});
  });
  table.add({"trunc"}, [](const Site& site) { return truncated(site.promoted(0)); });
  table.add({"square"}, [](const Site& site) { return site.promoted(0) * site.promoted(0); });
  table.add({"rsqrt"}, [](const Site& site) { return op("Reciprocal", {op("Sqrt", {site.promoted(0)})}); });
  table.add({"log1p"}, [](const Site& site) { return op("Log", {site.promoted(0) + 1}); });
  table.add({"log2"}, [](const Site& site) { return op("Log", {site.promoted(0)}) / std::numbers::ln2; });
  table.add({"log10"}, [](const Site& site) { return op("Log", {site.promoted(0)}) / std::numbers::ln10; });
  table.add({"expm1"}, [](const Site& site) { return op("Exp", {site.promoted(0)}) + -1; });
  table.add({"nan_to_num"}, replace_special);
}

void add_binary(Table& table) {
  table.add({"add"}, [](const Site& site) { return site.promoted(0) + times(site, site.promoted(1), "alpha"); });
  table.add({"sub", "subtract"},
            [](const Site& site) { return site.promoted(0) - times(site, site.promoted(1), "alpha"); });
  table.add({"rsub"}, [](const Site& site) { return site.promoted(1) - times(site, site.promoted(0), "alpha"); });
  table.add_each({{"mul", "Mul"}, {"multiply", "Mul"}, {"pow", "Pow"}, {"maximum", "Max"}, {"minimum", "Min"}},
                 [](const Site& site, const char* type) { return op(type, {site.promoted(0), site.promoted(1)}); });
  table.add({"div", "divide", "true_divide"}, divide);
  table.add({"floor_divide"}, [](const Site& site) { return floor_quotient(site.promoted(0), site.promoted(1)); });
  table.add({"remainder"}, remainder);
  table.add({"fmod"}, [](const Site& site) { return op("Mod", {site.promoted(0), site.promoted(1)}, {{"fmod", 1}}); });
  table.add({"atan2"}, arc_tangent);
  table.add({"clamp", "clip", "clamp_min", "clamp_max"}, clamp);
  table.add_each({{"addcmul", "Mul"}, {"addcdiv", "Div"}}, [](const Site& site, const char* type) {
    return site.promoted(0) + times(site, op(type, {site.promoted(1), site.promoted(2)}), "value");
  });
  table.add({"lerp"}, [](const Site& site) {
    return site.promoted(0) + site.promoted("weight") * (site.promoted("end") - site.promoted(0));
  });
}

void add_logic(Table& table) {
  table.add_each({{"eq", "Equal"}, {"lt", "Less"}, {"le", "LessOrEqual"}, {"gt", "Greater"}, {"ge", "GreaterOrEqual"}},
                 compare);
  table.add({"ne"}, [](const Site& site) { return op("Not", {compare(site, "Equal")}); });
  table.add_each({{"logical_and", "And"}, {"logical_or", "Or"}, {"logical_xor", "Xor"}, {"logical_not", "Not"}},
                 logical);
  table.add_each({{"bitwise_and", "And"}, {"bitwise_or", "Or"}, {"bitwise_xor", "Xor"}, {"bitwise_not", "Not"}},
                 bitwise);
  table.add({"isnan"}, [](const Site& site) { return op("IsNaN", {as_real(site)}); });
  table.add({"isposinf"}, [](const Site& site) { return equals(as_real(site), kInfinity); });
  table.add({"isneginf"}, [](const Site& site) { return equals(as_real(site), -kInfinity); });
  table.add({"isinf"}, [](const Site& site) { return equals(op("Abs", {as_real(site)}), kInfinity); });
  table.add({"isfinite"}, [](const Site& site) { return below(op("Abs", {as_real(site)}), kInfinity); });
  table.add({"where"},
            [](const Site& site) { return where(site.as(0, at::kBool), site.promoted(1), site.promoted(2)); });
  table.add({"masked_fill"},
            [](const Site& site) { return where(site["mask"], site.promoted("value"), site.promoted(0)); });
}

}  // namespace

void add_arithmetic(Table& table) {
  add_unary(table);
  add_binary(table);
  add_logic(table);
}

}  // namespace tensordict::detail::onnx
