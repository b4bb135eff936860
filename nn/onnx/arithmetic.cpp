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

/// With the sign of `a`. Runtimes take that of integers in floating point, which rounds large ones.
Value truncated_remainder(const Value& a, const Value& b) {
  return a.is_floating() ? op("Mod", {a, b}, {{"fmod", 1}}) : a - a / b * b;
}

/// Whether the quotient that left `rest` was rounded up.
Value has_other_sign(const Value& rest, const Value& b) { return (!equals(rest, 0)) & (below(rest, 0) ^ below(b, 0)); }

/// As in Python, it goes by the exact remainder: 0.1 is a little over a tenth, so it fits into 1 nine times.
Value floor_quotient(const Value& a, const Value& b) {
  if (!a.is_floating()) return (a - op("Mod", {a, b})) / b;
  const Value rest = truncated_remainder(a, b);
  const Value quotient = (a - rest) / b - has_other_sign(rest, b).to(a.dtype);
  const Value floor = op("Floor", {quotient});
  return where(equals(b, 0), a / b, floor + above(quotient - floor, 0.5).to(a.dtype));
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
  if (!a.is_floating()) return op("Mod", {a, b});
  const Value rest = truncated_remainder(a, b);
  return where(has_other_sign(rest, b), rest + b, rest);
}

/// Also for -0.
Value has_minus(const Value& x) { return below(x, 0) | below(op("Reciprocal", {x}), 0); }

Value arc_tangent(const Site& site) {
  const Value y = site.promoted(0);
  const Value x = site.promoted(1);
  const Value rise = op("Abs", {y});
  const Value run = op("Abs", {x});
  // 0 / 0 is level, and infinity / infinity is the diagonal.
  const Value slope = where(op("Equal", {rise, run}), op("Sign", {rise}), rise / run);
  const Value acute = op("Atan", {slope});
  const Value angle = where(has_minus(x), x.number(std::numbers::pi) - acute, acute);
  return where(has_minus(y), -angle, angle);
}

/// Where exp(x) is near 1, dividing by its logarithm undoes its rounding.
Value exp_minus_one(const Site& site) {
  const Value x = site.promoted(0);
  const Value raised = op("Exp", {x});
  const Value near_zero = where(equals(raised, 1), x, (raised + -1) * (x / op("Log", {raised})));
  return where(below(op("Abs", {x}), 1), near_zero, raised + -1);
}

/// ATen takes a root for the number 0.5, which differs from the power at -0 and minus infinity.
Value power(const Site& site) {
  const bool is_number = site.kind(1) != Argument::Kind::Tensor && site.is_constant(1);
  if (!is_number || std::abs(site.real(1)) != 0.5) return op("Pow", {site.promoted(0), site.promoted(1)});
  const Value root = op("Sqrt", {site.promoted(0)});
  return site.real(1) > 0 ? root : op("Reciprocal", {root});
}

/// From the nearer end, so that a weight of 1 gives the end itself.
Value interpolate(const Site& site) {
  const Value start = site.promoted(0);
  const Value end = site.promoted("end");
  const Value weight = site.promoted("weight");
  const Value is_near_start = below(op("Abs", {weight}), 0.5);
  return where(is_near_start, start, end) + where(is_near_start, weight, weight + -1) * (end - start);
}

Value clamp(const Site& site) {
  Value x = site.promoted(0);
  const bool has_low = site.has("min");
  const bool has_high = site.has("max");
  if (x.is_floating() && site.kind(has_low ? "min" : "max") != Argument::Kind::Tensor) {
    // A bound that is left out would be the greatest finite number.
    return clip(x, has_low ? site.promoted("min") : x.number(-kInfinity),
                has_high ? site.promoted("max") : x.number(kInfinity));
  }
  if (has_low) x = extreme_of_two("Max", x, site.promoted("min"));
  return has_high ? extreme_of_two("Min", x, site.promoted("max")) : x;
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
                  {"reciprocal", "Reciprocal"},
                  {"exp", "Exp"},
                  {"log", "Log"},
                  {"sqrt", "Sqrt"},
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
    if (!site[0].is_floating()) return site[0];
    const double decimals = site.real("decimals", 0);
    const double unit = std::pow(10, std::abs(decimals));
    return decimals < 0 ? op(type, {site.promoted(0) / unit}) * unit : op(type, {site.promoted(0) * unit}) / unit;
  });
  table.add({"cos"}, [](const Site& site) {
    // ONNX Runtime long had only the sine in float64.
    const Value x = site.promoted(0);
    if (x.dtype != at::kDouble) return op("Cos", {x});
    const Value sine = op("Sin", {x / 2});
    return sine * sine * -2 + 1;
  });
  table.add({"sign", "sgn"}, [](const Site& site) {
    const Value x = site.promoted(0);
    return above(x, 0).to(x.dtype) - below(x, 0).to(x.dtype);
  });
  table.add({"erf"}, [](const Site& site) {
    const Value x = site.promoted(0);
    return where(is_nan(x), x, op("Erf", {x}));
  });
  table.add({"trunc"}, [](const Site& site) { return truncated(site.promoted(0)); });
  table.add({"square"}, [](const Site& site) { return site.promoted(0) * site.promoted(0); });
  table.add({"rsqrt"}, [](const Site& site) { return op("Reciprocal", {op("Sqrt", {site.promoted(0)})}); });
  table.add({"log1p"}, [](const Site& site) { return log_one_plus(site.promoted(0)); });
  table.add({"log2"}, [](const Site& site) { return op("Log", {site.promoted(0)}) / std::numbers::ln2; });
  table.add({"log10"}, [](const Site& site) { return op("Log", {site.promoted(0)}) / std::numbers::ln10; });
  table.add({"expm1"}, exp_minus_one);
  table.add({"nan_to_num"}, replace_special);
}

void add_binary(Table& table) {
  table.add({"add"}, [](const Site& site) { return site.promoted(0) + times(site, site.promoted(1), "alpha"); });
  table.add({"sub", "subtract"},
            [](const Site& site) { return site.promoted(0) - times(site, site.promoted(1), "alpha"); });
  table.add({"rsub"}, [](const Site& site) { return site.promoted(1) - times(site, site.promoted(0), "alpha"); });
  table.add_each({{"mul", "Mul"}, {"multiply", "Mul"}},
                 [](const Site& site, const char* type) { return op(type, {site.promoted(0), site.promoted(1)}); });
  table.add_each({{"maximum", "Max"}, {"minimum", "Min"}}, [](const Site& site, const char* which) {
    return extreme_of_two(which, site.promoted(0), site.promoted(1));
  });
  table.add({"pow"}, power);
  table.add({"div", "divide", "true_divide"}, divide);
  table.add({"floor_divide"}, [](const Site& site) { return floor_quotient(site.promoted(0), site.promoted(1)); });
  table.add({"remainder"}, remainder);
  table.add({"fmod"}, [](const Site& site) { return truncated_remainder(site.promoted(0), site.promoted(1)); });
  table.add({"atan2"}, arc_tangent);
  table.add({"clamp", "clip", "clamp_min", "clamp_max"}, clamp);
  table.add_each({{"addcmul", "Mul"}, {"addcdiv", "Div"}}, [](const Site& site, const char* type) {
    return site.promoted(0) + times(site, op(type, {site.promoted(1), site.promoted(2)}), "value");
  });
  table.add({"lerp"}, interpolate);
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
  table.add({"isfinite"}, [](const Site& site) { return is_finite(as_real(site)); });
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
