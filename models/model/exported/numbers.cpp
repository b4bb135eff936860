#include <tensordict/core/support/message.h>
#include <tensordict/models/model/exported/numbers.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>

namespace tensordict::detail::pt2 {
namespace {

using c10::IValue;
using Numbers = std::span<const IValue>;

int64_t whole(const IValue& x) { return x.isBool() ? static_cast<int64_t>(x.toBool()) : x.toInt(); }
double real(const IValue& x) { return x.isDouble() ? x.toDouble() : static_cast<double>(whole(x)); }
bool has_float(Numbers x) { return std::ranges::any_of(x, &IValue::isDouble); }

void check_fits(bool fits) {
  if (!fits) fail<Error>("a size does not fit 64 bits");
}

int64_t to_whole(double x) {
  check_fits(std::abs(x) < 0x1p63);
  return static_cast<int64_t>(x);
}

template <char kSign>
IValue combine(Numbers x) {
  if (has_float(x)) {
    return kSign == '+' ? real(x[0]) + real(x[1]) : kSign == '-' ? real(x[0]) - real(x[1]) : real(x[0]) * real(x[1]);
  }
  const int64_t a = whole(x[0]), b = whole(x[1]);
  int64_t result = 0;
  check_fits(!(kSign == '+'   ? __builtin_add_overflow(a, b, &result)
               : kSign == '-' ? __builtin_sub_overflow(a, b, &result)
                              : __builtin_mul_overflow(a, b, &result)));
  return result;
}

IValue times(const IValue& a, const IValue& b) { return combine<'*'>(std::array{a, b}); }

IValue floor_divide(Numbers x) {
  if (has_float(x)) return std::floor(real(x[0]) / real(x[1]));
  const int64_t a = whole(x[0]), b = whole(x[1]);
  if (b == 0) fail<Error>("a size is divided by zero");
  if (b == -1) return times(a, b);
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

IValue power(Numbers x) {
  if (has_float(x) || whole(x[1]) < 0) return std::pow(real(x[0]), real(x[1]));
  IValue result = 1, square = x[0];
  for (int64_t left = whole(x[1]); left > 0; left /= 2) {
    if (left % 2 == 1) result = times(result, square);
    if (left > 1) square = times(square, square);
  }
  return result;
}

IValue two_to(const IValue& x) { return power(std::array{IValue(2), x}); }

template <class Relation>
IValue compare(Numbers x) {
  return has_float(x) ? Relation()(real(x[0]), real(x[1])) : Relation()(whole(x[0]), whole(x[1]));
}

template <class Relation>
IValue extreme(Numbers x) {
  const IValue& chosen = x[compare<Relation>(x).toBool() ? 0 : 1];
  return has_float(x) ? IValue(real(chosen)) : chosen;
}

template <class Operation>
IValue bitwise(Numbers x) {
  const int64_t bits = Operation()(whole(x[0]), whole(x[1]));
  return x[0].isBool() && x[1].isBool() ? IValue(bits != 0) : IValue(bits);
}

IValue rounded(const IValue& x, double (*round)(double)) { return x.isDouble() ? to_whole(round(real(x))) : whole(x); }
IValue truncated(Numbers x) { return rounded(x[0], std::trunc); }

IValue expect(Numbers x) {
  if (!is_true(x[0])) fail<Error>(x[1].toStringRef());
  return {};
}

const std::map<std::string_view, NumberFunction>& number_functions() {
  static const std::map<std::string_view, NumberFunction> kTable{
      {"add", {2, combine<'+'>}},
      {"sub", {2, combine<'-'>}},
      {"mul", {2, combine<'*'>}},
      {"floordiv", {2, floor_divide}},
      {"mod", {2, [](Numbers x) { return combine<'-'>(std::array{x[0], times(floor_divide(x), x[1])}); }}},
      {"truediv", {2, [](Numbers x) { return IValue(real(x[0]) / real(x[1])); }}},
      {"pow", {2, power}},
      {"lshift", {2, [](Numbers x) { return times(x[0], two_to(x[1])); }}},
      {"rshift", {2, [](Numbers x) { return floor_divide(std::array{x[0], two_to(x[1])}); }}},
      {"neg", {1, [](Numbers x) { return times(x[0], -1); }}},
      {"pos", {1, [](Numbers x) { return times(x[0], 1); }}},
      {"abs", {1, [](Numbers x) { return times(x[0], real(x[0]) < 0 ? -1 : 1); }}},
      {"eq", {2, compare<std::equal_to<>>}},
      {"ne", {2, compare<std::not_equal_to<>>}},
      {"lt", {2, compare<std::less<>>}},
      {"le", {2, compare<std::less_equal<>>}},
      {"gt", {2, compare<std::greater<>>}},
      {"ge", {2, compare<std::greater_equal<>>}},
      {"max", {2, extreme<std::greater<>>}},
      {"min", {2, extreme<std::less<>>}},
      {"and_", {2, bitwise<std::bit_and<>>}},
      {"or_", {2, bitwise<std::bit_or<>>}},
      {"xor", {2, bitwise<std::bit_xor<>>}},
      {"not", {1, [](Numbers x) { return IValue(!is_true(x[0])); }}},
      {"ite", {3, [](Numbers x) { return x[is_true(x[0]) ? 1 : 2]; }}},
      {"int", {1, truncated}},
      {"trunc", {1, truncated}},
      {"floor", {1, [](Numbers x) { return rounded(x[0], std::floor); }}},
      {"ceil", {1, [](Numbers x) { return rounded(x[0], std::ceil); }}},
      {"round", {1, [](Numbers x) { return rounded(x[0], std::nearbyint); }}},
      {"float", {1, [](Numbers x) { return IValue(real(x[0])); }}},
      {"sqrt", {1, [](Numbers x) { return IValue(std::sqrt(real(x[0]))); }}},
      {"log2", {1, [](Numbers x) { return IValue(std::log2(real(x[0]))); }}},
      // The dispatcher has these too, but a recording would take them for reading a tensor's values.
      {"size.int", {2, [](Numbers x) { return IValue(x[0].toTensor().size(whole(x[1]))); }}},
      {"stride.int", {2, [](Numbers x) { return IValue(x[0].toTensor().stride(whole(x[1]))); }}},
      {"numel.default", {1, [](Numbers x) { return IValue(x[0].toTensor().numel()); }}},
      {"storage_offset.default", {1, [](Numbers x) { return IValue(x[0].toTensor().storage_offset()); }}},
      {"_assert_scalar.default", {2, expect}},
  };
  return kTable;
}

/// Reads a Python expression by the precedence of its operators.
class GuardParser {
 public:
  struct Unknown {};

  GuardParser(std::string_view code, const std::vector<Port>& inputs) : rest_(code), inputs_(inputs) {}

  std::vector<Guard::Term> parse() {
    expression(0);
    if (!rest_.empty()) throw Unknown();
    return std::move(terms_);
  }

 private:
  struct Infix {
    std::string_view sign;
    const char* function;
    int level;
  };
  static constexpr int kNot = 3, kSign = 7;
  // Longer signs come before their beginnings.
  static constexpr std::array<Infix, 15> kInfixes{{{"or ", "or_", 1},
                                                   {"and ", "and_", 2},
                                                   {"==", "eq", 4},
                                                   {"!=", "ne", 4},
                                                   {"<=", "le", 4},
                                                   {">=", "ge", 4},
                                                   {"<", "lt", 4},
                                                   {">", "gt", 4},
                                                   {"+", "add", 5},
                                                   {"-", "sub", 5},
                                                   {"**", "pow", 8},
                                                   {"*", "mul", 6},
                                                   {"//", "floordiv", 6},
                                                   {"/", "truediv", 6},
                                                   {"%", "mod", 6}}};

  bool sees(std::string_view word) {
    while (rest_.starts_with(' ')) rest_.remove_prefix(1);
    return rest_.starts_with(word);
  }
  bool takes(std::string_view word) {
    const bool found = sees(word);
    if (found) rest_.remove_prefix(word.size());
    return found;
  }
  void need(std::string_view word) {
    if (!takes(word)) throw Unknown();
  }
  void apply(const char* name) { terms_.push_back({&number_functions().at(name)}); }

  void expression(int level) {
    if (takes("not ")) {
      expression(kNot);
      apply("not");
    } else if (takes("-")) {
      expression(kSign);
      apply("neg");
    } else {
      atom();
    }
    for (;;) {
      const auto infix = std::ranges::find_if(kInfixes, [&](const Infix& one) { return sees(one.sign); });
      if (infix == kInfixes.end() || infix->level <= level) return;
      need(infix->sign);
      expression(infix->level);
      apply(infix->function);
    }
  }

  void atom() {
    if (takes("(")) {
      expression(0);
      need(")");
    } else if (sees("L[")) {
      size();
    } else if (!rest_.empty() && rest_[0] >= '0' && rest_[0] <= '9') {
      terms_.push_back({.number = number()});
    } else {
      call();
    }
  }

  IValue number() {
    int64_t integral = 0;
    double fractional = 0;
    const auto as_whole = std::from_chars(rest_.data(), rest_.data() + rest_.size(), integral);
    const auto as_real = std::from_chars(rest_.data(), rest_.data() + rest_.size(), fractional);
    if (as_whole.ec != std::errc()) throw Unknown();
    rest_.remove_prefix(as_real.ptr - rest_.data());
    return as_whole.ptr == as_real.ptr ? IValue(integral) : IValue(fractional);
  }

  void size() {
    const std::string_view source = rest_.substr(0, rest_.find(".size()["));
    const auto input = std::ranges::find(inputs_, source, &Port::source);
    need(source);
    need(".size()[");
    const IValue dim = number();
    need("]");
    if (input == inputs_.end() || !dim.isInt() || dim.toInt() < 0 || dim.toInt() >= std::ssize(input->sizes)) {
      throw Unknown();
    }
    terms_.push_back({.input = static_cast<int>(input - inputs_.begin()), .dim = static_cast<int>(dim.toInt())});
  }

  void call() {
    const std::string_view name = rest_.substr(0, rest_.find('('));
    const NumberFunction* const function = find_number_function(name);
    if (function == nullptr) throw Unknown();
    need(name);
    for (std::size_t i = 0; i < function->arity; ++i) {
      need(i == 0 ? "(" : ",");
      expression(0);
    }
    need(")");
    terms_.push_back({function});
  }

  std::string_view rest_;
  const std::vector<Port>& inputs_;
  std::vector<Guard::Term> terms_;
};

}  // namespace

const NumberFunction* find_number_function(std::string_view target) {
  for (const std::string_view prefix : {"_operator.", "builtins.", "math.", "torch.sym_", "torch._sym_",
                                        "torch.ops.aten.sym_", "torch.ops.aten.", ""}) {
    if (!target.starts_with(prefix)) continue;
    const auto found = number_functions().find(target.substr(prefix.size()));
    return found != number_functions().end() ? &found->second : nullptr;
  }
  return nullptr;
}

bool is_true(const IValue& number) { return number.isTensor() ? number.toTensor().is_nonzero() : real(number) != 0; }

std::optional<Guard> parse_guard(const std::string& code, const std::vector<Port>& inputs) {
  constexpr std::size_t kLongest = 2000;  // which also bounds the depth
  try {
    if (code.size() <= kLongest) return Guard{code, GuardParser(code, inputs).parse()};
  } catch (const GuardParser::Unknown&) {
    return std::nullopt;
  }
  return std::nullopt;
}

bool holds(const Guard& guard, const std::vector<at::Tensor>& inputs) {
  const bool is_equation = guard.terms.back().function == find_number_function("eq");
  std::vector<IValue> stack;
  for (const Guard::Term& term : guard.terms) {
    IValue value = term.number;
    if (term.function != nullptr) {
      value = term.function->apply(Numbers(stack).last(term.function->arity));
      stack.resize(stack.size() - term.function->arity);
    } else if (term.input >= 0) {
      value = inputs[term.input].size(term.dim);
      if (value.toInt() <= 1 && !is_equation) return true;
    }
    stack.push_back(std::move(value));
  }
  return is_true(stack.back());
}

}  // namespace tensordict::detail::pt2
