// Functions of one float or two, applied to every element.

#include <tensordict/nn/compile/planner.h>

#include <limits>

namespace tensordict::detail {
namespace {

constexpr float kUnbounded = std::numeric_limits<float>::infinity();

std::optional<Binary> find_binary(std::string_view name) {
  static const std::map<std::string_view, Binary> known{
      {"add", Binary::Add},           {"sub", Binary::Subtract},       {"subtract", Binary::Subtract},
      {"mul", Binary::Multiply},      {"multiply", Binary::Multiply},  {"div", Binary::Divide},
      {"divide", Binary::Divide},     {"true_divide", Binary::Divide}, {"minimum", Binary::Minimum},
      {"maximum", Binary::Maximum},   {"min", Binary::Minimum},        {"max", Binary::Maximum},
      {"clamp_min", Binary::Maximum}, {"clamp_max", Binary::Minimum}};
  const auto found = known.find(name);
  return found != known.end() ? std::optional(found->second) : std::nullopt;
}

bool plan_binary(Planner& planner) {
  const Call& call = planner.call();
  const std::optional<Binary> function = find_binary(call.name());
  // `min` and `max` also reduce.
  if (!function || call.arguments.size() < 2 || call.find("dim") != nullptr) return false;
  const bool scales = call.find("alpha") != nullptr;
  if (call.arguments.size() > 2 &&
      (scales ? planner.literal(2).toScalar().toDouble() != 1 : !planner.literal(2).isNone())) {
    return false;
  }
  const std::optional<Operand> a = argument_as(planner, 0, at::kFloat), b = argument_as(planner, 1, at::kFloat);
  if (a && b) add_binary(planner, *function, *a, *b, planner.result());
  return a && b;
}

}  // namespace

std::optional<Unary> as_unary(const Call& call, c10::ArrayRef<int64_t> sizes) {
  using enum Unary::Kind;
  static const std::map<std::string_view, Unary> plain{
      {"relu", {Relu}}, {"silu", {Silu}}, {"tanh", {Tanh}}, {"sigmoid", {Sigmoid}}, {"exp", {Exp}},
      {"log", {Log}},   {"sqrt", {Sqrt}}, {"abs", {Abs}},   {"square", {Square}},   {"relu6", {Clamp, 0, 6}}};
  if (call.arguments.empty() || call.arguments[0].kind != Argument::Kind::Tensor || call.operands().size() != 1) {
    return std::nullopt;
  }
  const std::string_view name = call.name();
  if (const auto found = plain.find(name); found != plain.end()) return found->second;
  const auto given = [&](std::size_t argument) { return detail::bind(call.arguments[argument], {}, sizes); };
  const auto number = [&](std::size_t argument, float absent = 0) {
    return given(argument).isNone() ? absent : static_cast<float>(given(argument).toScalar().toDouble());
  };
  if (name == "gelu") return Unary{given(1).toStringRef() == "tanh" ? GeluTanh : Gelu};
  if (name == "leaky_relu") return Unary{LeakyRelu, number(1)};
  if (name == "elu" && number(2) == 1 && number(3) == 1) return Unary{Elu, number(1)};
  if (name == "softplus" && number(1) == 1 && number(2) == 20) return Unary{Softplus};
  if (name == "pow" && number(1) == 2) return Unary{Square};
  if (is_among(name, {"clamp", "clip", "hardtanh"}) && number(1, -kUnbounded) <= number(2, kUnbounded)) {
    return Unary{Clamp, number(1, -kUnbounded), number(2, kUnbounded)};
  }
  return std::nullopt;
}

void add_unary(Planner& planner, const Unary& function, const Operand& in, const Operand& out) {
  const bool direct = in.dtype == at::kFloat && in.is_contiguous();
  if (!direct) add_copy(planner, in, out);
  planner.add([map = dense_kernels()->map, function, in = (direct ? in : out).place, out = out.place,
               count = out.numel()](const Execution& execution) {
    map(function, in.in<float>(execution), out.in<float>(execution), count);
  });
}

void add_binary(Planner& planner, Binary function, const Operand& a, const Operand& b, const Operand& out) {
  const auto readable = [&](const Operand& given) {
    const Operand wide = given.expanded(out.sizes);
    return Loop<1>({wide}).steps()[0] <= 1 ? wide : as_contiguous(planner, given, at::kFloat).expanded(out.sizes);
  };
  const Operand left = readable(a), right = readable(b);
  planner.add([combine = dense_kernels()->combine, function, loop = Loop<3>({left, right, out}), a = left.place,
               b = right.place, out = out.place](const Execution& execution) {
    loop.for_each_run([&](const Loop<3>::Offsets& at) {
      combine(function, a.in<float>(execution) + at[0], loop.steps()[0], b.in<float>(execution) + at[1],
              loop.steps()[1], out.in<float>(execution) + at[2], loop.count());
    });
  });
}

bool plan_arithmetic(Planner& planner) {
  const Call& call = planner.call();
  if (dense_kernels() == nullptr || call.results.size() != 1 || planner.described().dtype != at::kFloat) return false;
  if (plan_binary(planner)) return true;
  if (call.arguments.empty() || !planner.is_tensor(0) || !can_copy(planner.tensor(0).dtype, at::kFloat)) return false;
  if (const std::optional<Unary> function = as_unary(call, planner.sizes())) {
    add_unary(planner, *function, planner.tensor(0), planner.result());
    return true;
  }
  const std::string_view name = call.name();
  if (!is_among(name, {"neg", "reciprocal", "rsqrt"})) return false;
  const Operand out = planner.result();
  const Operand in = name == "rsqrt" ? out : *argument_as(planner, 0, at::kFloat);
  if (name == "rsqrt") add_unary(planner, {Unary::Kind::Sqrt}, planner.tensor(0), out);
  add_binary(planner, name == "neg" ? Binary::Multiply : Binary::Divide,
             planner.constant(name == "neg" ? -1 : 1, at::kFloat), in, out);
  return true;
}

}  // namespace tensordict::detail
