// Elementwise operations and their derivatives, as formulas.

#include <tensordict/core/support/dtype.h>
#include <tensordict/nn/lower/lower.h>

#include <limits>

namespace tensordict::detail {
namespace {

using enum Formula;
using Input = Algebra::Factor;
using Outcome = std::optional<Algebra::Term>;

constexpr double kUnbounded = std::numeric_limits<double>::infinity();

/// An operation's arguments, as the inputs of formulas.
struct Site : Algebra {
  Site(Planner& planner, at::ScalarType dtype) : Algebra(planner, dtype), planner(planner), dtype(dtype) {}

  Input operator[](std::size_t argument) const {
    return planner.tensor(argument) ? Input(planner.tensor(argument)) : Input(planner.literal(argument).toScalar());
  }
  bool has(std::size_t argument) const {
    return argument < planner.count() && !planner.operation().arguments[argument].is_written &&
           (planner.tensor(argument) || planner.literal(argument).isScalar() || planner.literal(argument).isString());
  }
  double number(std::size_t argument) const { return planner.number(argument); }
  double alpha() const { return planner.find("alpha") ? number(*planner.find("alpha")) : 1; }
  Input truth(std::size_t argument) const {
    const Operand given = planner.tensor(argument);
    return given && given.dtype == at::kBool ? Input(given) : Input(of(Unequal, (*this)[argument], 0));
  }

  Planner& planner;
  at::ScalarType dtype;
};

using Rule = std::function<Outcome(const Site&)>;

/// What a rule may compute in.
enum class Needs : std::uint8_t {
  Vectors,   ///< every formula
  Numbers,   ///< plain arithmetic, in the result's dtype
  Compared,  ///< plain arithmetic, in the dtype to which ATen promotes its two operands
  Bools,     ///< tensors of bools only
};

std::optional<at::ScalarType> compared_dtype(const Planner& planner) {
  // As in ATen, a tensor with dimensions outranks one without, and that a number, among floats.
  int rank = -1;
  at::ScalarType dtype = at::kLong;
  bool has_integers = false;
  for (std::size_t i = 0; i < std::min<std::size_t>(planner.count(), 2); ++i) {
    const Operand given = planner.tensor(i);
    const bool is_number = !given || given.is_number;
    if (given ? !at::isFloatingType(given.dtype) : !planner.literal(i).isDouble()) {
      has_integers = has_integers || (given && given.dtype != at::kBool);
      continue;
    }
    const int own = is_number ? 0 : given.dim() == 0 ? 1 : 2;
    const at::ScalarType held = is_number ? at::kFloat : given.dtype;
    if (own >= rank) dtype = own > rank ? held : at::promoteTypes(dtype, held);
    rank = std::max(rank, own);
  }
  if (rank >= 0) return dtype;
  // Narrow integers wrap what they are compared with.
  const Operand first = planner.tensor(0), second = planner.count() > 1 ? planner.tensor(1) : first;
  const bool is_plain = first.dtype == at::kLong || first.dtype == at::kBool ||
                        (second ? second.dtype == first.dtype
                                : planner.literal(1).isInt() && can_hold(first.dtype, planner.literal(1).toInt()));
  if (!is_plain || (second && second.dtype != at::kLong && second.dtype != at::kBool && second.dtype != first.dtype)) {
    return std::nullopt;
  }
  return has_integers ? at::kLong : at::kFloat;
}

Lowering by_rule(Needs needs, Rule rule) {
  return [needs, rule = std::move(rule)](Planner& planner) {
    if (planner.operation().results.size() != 1 || planner.find("dim")) return false;
    const Operand out = planner.result();
    const std::optional<at::ScalarType> wanted = needs == Needs::Compared ? compared_dtype(planner) : out.dtype;
    const std::optional<at::ScalarType> dtype = wanted ? working_dtype(planner, *wanted, out.numel()) : wanted;
    if (!dtype || !can_copy(*dtype, out.dtype)) return false;
    if ((out.dtype == at::kBool) != (needs == Needs::Compared || needs == Needs::Bools)) return false;
    // With `out`, ATen computes in the inputs' dtype.
    const bool has_out = planner.operation().op.schema().arguments().back().is_out();
    for (const Operation::Argument& argument : planner.operation().arguments) {
      for (const Operand& operand : argument.tensors) {
        if (!can_copy(operand.dtype, *dtype) || (needs == Needs::Bools && operand.dtype != at::kBool)) return false;
        if (has_out && operand.dtype != out.dtype && !operand.is_number) return false;
      }
      if (argument.literal.isComplexDouble() || (*dtype == at::kLong && argument.literal.isDouble())) return false;
    }
    const Site site(planner, *dtype);
    const Outcome term = needs != Needs::Vectors || site.is_complete() ? rule(site) : std::nullopt;
    if (term) term->into(out);
    return term.has_value();
  };
}

Outcome power(const Site& s) {
  if (s.planner.tensor(1) || !s.planner.tensor(0)) return std::nullopt;
  const double exponent = s.number(1);
  if (exponent == 1) return s.of(Copy, s[0]);
  if (exponent == 2) return s.mul(s[0], s[0]);
  if (exponent == 3) return s.mul(s.mul(s[0], s[0]), s[0]);
  if (exponent == 0.5) return s.of(Sqrt, s[0]);
  if (exponent == -0.5) return s.rsqrt(s[0]);
  if (exponent == -1.5) return s.div(1, s.mul(s.of(Sqrt, s[0]), s[0]));
  if (exponent == -1) return s.div(1, s[0]);
  if (exponent == -2) return s.div(1, s.mul(s[0], s[0]));
  return std::nullopt;
}

Outcome clamped(const Site& s) {
  if (s.has(1) && s.has(2)) return s.of(Clamp, s[0], s[1], s[2]);
  return s.has(1) ? s.of(Maximum, s[0], s[1]) : s.of(Minimum, s[0], s[2]);
}

/// The arguments are the gradient, alpha, two scales, whether the last is the result, and the input or the result.
Outcome elu_backward(const Site& s) {
  if (s.number(3) != 1) return std::nullopt;
  const double scale = s.number(2), least = s.number(1) * scale;
  const Input slope = s.planner.literal(4).toBool() ? s.add(s[5], least) : s.mul(s.of(Exp, s[5]), least);
  return s.where(s.of(LessOrEqual, s[5], 0), s.mul(s[0], slope), scale == 1 ? s[0] : Input(s.mul(s[0], scale)));
}

/// With a scale, it is `selu`.
Outcome elu(const Site& s) {
  if (s.number(3) != 1) return std::nullopt;
  const Algebra::Term plain = s.of(Elu, s[0], {}, {}, s.number(1));
  return s.number(2) == 1 ? plain : s.mul(plain, s[2]);
}

Algebra::Term hard_gate(const Site& s) { return s.of(Clamp, s.mul_add(s[0], 1.0 / 6, 0.5), 0, 1); }

Outcome hardswish_backward(const Site& s) {
  const Input rising = s.where(s.less(s[1], 3), s.mul(s[0], s.mul_add(s[1], 1.0 / 3, 0.5)), s[0]);
  return s.of(ThresholdBack, rising, s[1], {}, -3);
}

Outcome mish_backward(const Site& s) {
  const Input gate = s.of(Tanh, s.of(Softplus, s[1]));
  return s.mul(s[0], s.add(gate, s.of(TanhBack, s.of(Silu, s[1]), gate)));
}

Outcome interpolated(const Site& s) {
  const Input apart = s.sub(s[1], s[0]);
  return s.where(s.less(s.of(Abs, s[2]), 0.5), s.mul_add(s[2], apart, s[0]), s.mul_add(s.sub(s[2], 1), apart, s[1]));
}

bool has_default_softplus(const Site& s, std::size_t beta) { return s.number(beta) == 1 && s.number(beta + 1) == 20; }
bool is_tanh(const Site& s, std::size_t argument) { return s.planner.literal(argument).toStringRef() == "tanh"; }

void add_activations(Lowerings& table) {
  const auto add = [&](const char* name, const Rule& rule) { table[name] = by_rule(Needs::Vectors, rule); };
  for (const auto& [name, formula] : {std::pair("relu", Relu),
                                      {"silu", Silu},
                                      {"tanh", Tanh},
                                      {"sigmoid", Sigmoid},
                                      {"exp", Exp},
                                      {"log", Log},
                                      {"log1p", Log1p},
                                      {"sin", Sin},
                                      {"cos", Cos},
                                      {"sign", Sign},
                                      {"sgn", Sign},
                                      {"floor", Floor}}) {
    add(name, [formula](const Site& s) { return s.of(formula, s[0]); });
  }
  for (const auto& [name, formula] :
       {std::pair("tanh_backward", TanhBack), {"sigmoid_backward", SigmoidBack}, {"silu_backward", SiluBack}}) {
    add(name, [formula](const Site& s) { return s.of(formula, s[0], s[1]); });
  }
  add("round", [](const Site& s) { return s.has(1) ? Outcome() : s.of(Round, s[0]); });
  add("atanh", [](const Site& s) { return s.mul(s.sub(s.of(Log1p, s[0]), s.of(Log1p, s.mul(s[0], -1))), 0.5); });
  add("gelu", [](const Site& s) { return s.of(is_tanh(s, 1) ? GeluTanh : Gelu, s[0]); });
  add("gelu_backward", [](const Site& s) { return s.of(is_tanh(s, 2) ? GeluTanhBack : GeluBack, s[0], s[1]); });
  add("threshold_backward", [](const Site& s) { return s.of(ThresholdBack, s[0], s[1], {}, s.number(2)); });
  add("leaky_relu", [](const Site& s) { return s.of(LeakyRelu, s[0], {}, {}, s.number(1)); });
  add("leaky_relu_backward", [](const Site& s) { return s.where(s.less(0, s[1]), s[0], s.mul(s[0], s[2])); });
  add("elu", elu);
  add("elu_backward", elu_backward);
  add("softplus", [](const Site& s) { return has_default_softplus(s, 1) ? s.of(Softplus, s[0]) : Outcome(); });
  add("softplus_backward",
      [](const Site& s) { return has_default_softplus(s, 2) ? s.of(SoftplusBack, s[0], s[1]) : Outcome(); });
  add("hardtanh_backward",
      [](const Site& s) { return s.where(s.mul(s.less(s[2], s[1]), s.less(s[1], s[3])), s[0], 0); });
  add("hardsigmoid", hard_gate);
  add("hardsigmoid_backward",
      [](const Site& s) { return s.where(s.less(s.of(Abs, s[1]), 3), s.mul(s[0], 1.0 / 6), 0); });
  add("hardswish", [](const Site& s) { return s.mul(s[0], hard_gate(s)); });
  add("hardswish_backward", hardswish_backward);
  add("mish", [](const Site& s) { return s.mul(s[0], s.of(Tanh, s.of(Softplus, s[0]))); });
  add("mish_backward", mish_backward);
  add("lerp", interpolated);
  add("nan_to_num", [](const Site& s) {
    constexpr double kLargest = std::numeric_limits<float>::max();
    const auto replaced = [&](double special, std::size_t argument, double usual, const Input& others) {
      return s.where(s.of(Equal, s[0], special), s.has(argument) ? s[argument] : Input(usual), others);
    };
    const Input finite = replaced(kUnbounded, 2, kLargest, replaced(-kUnbounded, 3, -kLargest, s[0]));
    return s.where(s.of(Equal, s[0], s[0]), finite, s.has(1) ? s[1] : Input(0));
  });
}

void add_plain_arithmetic(Lowerings& table) {
  const auto add = [&](const char* name, const Rule& rule) { table[name] = by_rule(Needs::Numbers, rule); };
  const auto add_fraction = [&](const char* name, const Rule& rule) {
    add(name, [rule](const Site& s) { return s.dtype != at::kLong ? rule(s) : std::nullopt; });
  };
  add("add", [](const Site& s) { return s.add(s[0], s[1], s.alpha()); });
  add("sub", [](const Site& s) { return s.add(s[0], s[1], -s.alpha()); });
  add("rsub", [](const Site& s) { return s.add(s[1], s[0], -s.alpha()); });
  add("mul", [](const Site& s) { return s.mul(s[0], s[1]); });
  add("neg", [](const Site& s) { return s.mul(s[0], -1); });
  add("abs", [](const Site& s) { return s.of(Abs, s[0]); });
  for (const char* name : {"minimum", "clamp_max"}) add(name, [](const Site& s) { return s.of(Minimum, s[0], s[1]); });
  for (const char* name : {"maximum", "clamp_min"}) add(name, [](const Site& s) { return s.of(Maximum, s[0], s[1]); });
  for (const char* name : {"clamp", "hardtanh"}) add(name, clamped);
  add("where", [](const Site& s) { return s.where(s[0], s[1], s[2]); });
  add("masked_fill", [](const Site& s) { return s.where(s[1], s[2], s[0]); });
  add("addcmul", [](const Site& s) { return s.mul_add(s.mul(s[3], s[1]), s[2], s[0]); });
  add_fraction("addcdiv", [](const Site& s) { return s.add(s[0], s.div(s.mul(s[3], s[1]), s[2])); });
  add_fraction("div", [](const Site& s) { return s.has(2) ? Outcome() : s.div(s[0], s[1]); });
  add_fraction("reciprocal", [](const Site& s) { return s.div(1, s[0]); });
  add_fraction("sqrt", [](const Site& s) { return s.of(Sqrt, s[0]); });
  add_fraction("rsqrt", [](const Site& s) { return s.rsqrt(s[0]); });
  add_fraction("pow", power);
}

void add_logic(Lowerings& table) {
  const auto compare = [&](const char* name, const Rule& rule) { table[name] = by_rule(Needs::Compared, rule); };
  for (const auto& [name, formula] : {std::pair("lt", Less), {"le", LessOrEqual}, {"eq", Equal}, {"ne", Unequal}}) {
    compare(name, [formula](const Site& s) { return s.of(formula, s[0], s[1]); });
  }
  compare("gt", [](const Site& s) { return s.of(Less, s[1], s[0]); });
  compare("ge", [](const Site& s) { return s.of(LessOrEqual, s[1], s[0]); });
  compare("isnan", [](const Site& s) { return s.of(Unequal, s[0], s[0]); });
  const auto is = [](double special, bool either) -> Rule {
    return [=](const Site& s) {
      return s.dtype == at::kLong ? Outcome() : s.of(Equal, either ? Input(s.of(Abs, s[0])) : s[0], special);
    };
  };
  compare("isinf", is(kUnbounded, true));
  compare("isposinf", is(kUnbounded, false));
  compare("isneginf", is(-kUnbounded, false));

  const auto connective = [](Formula formula) {
    return by_rule(Needs::Bools, [formula](const Site& s) { return s.of(formula, s.truth(0), s.truth(1)); });
  };
  table["logical_and"] = table["bitwise_and"] = connective(Multiply);
  table["logical_or"] = table["bitwise_or"] = connective(Maximum);
  table["logical_xor"] = table["bitwise_xor"] = connective(Unequal);
  table["logical_not"] = table["bitwise_not"] =
      by_rule(Needs::Bools, [](const Site& s) { return s.of(Equal, s[0], 0); });
  table["mul"] = [numbers = table["mul"], bools = connective(Multiply)](Planner& planner) {
    return numbers(planner) || bools(planner);
  };
}

}  // namespace

void add_arithmetic(Lowerings& table) {
  add_activations(table);
  add_plain_arithmetic(table);
  add_logic(table);
}

}  // namespace tensordict::detail
