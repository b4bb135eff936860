// Comparisons, masks and checks.

#include <tensordict/core/support/dtype.h>
#include <tensordict/core/support/message.h>
#include <tensordict/nn/compile/planner.h>

#include <cstring>

namespace tensordict::detail {
namespace {

template <class T, class Test>
void add_test(Planner& planner, const Operand& a, const Operand& b) {
  const Operand out = planner.result();
  planner.add([loop = Loop<3>({a.expanded(out.sizes), b.expanded(out.sizes), out}), a = a.place, b = b.place,
               out = out.place](const Execution& execution) {
    loop.for_each_run([&](const Loop<3>::Offsets& at) {
      const T* left = a.in<T>(execution) + at[0];
      const T* right = b.in<T>(execution) + at[1];
      bool* flags = out.in<bool>(execution) + at[2];
      const int64_t count = loop.count(), left_step = loop.steps()[0], right_step = loop.steps()[1];
      for (int64_t i = 0; i < count; ++i) flags[i] = Test()(left[i * left_step], right[i * right_step]);
    });
  });
}

template <class T>
void add_comparison(Planner& planner, std::string_view name, const Operand& a, const Operand& b) {
  if (name == "eq") add_test<T, std::equal_to<>>(planner, a, b);
  if (name == "ne") add_test<T, std::not_equal_to<>>(planner, a, b);
  if (name == "lt" || name == "gt") add_test<T, std::less<>>(planner, name == "lt" ? a : b, name == "lt" ? b : a);
  if (name == "le" || name == "ge") add_test<T, std::less_equal<>>(planner, name == "le" ? a : b, name == "le" ? b : a);
}

/// Only where ATen's promotion is plain: both sides of one dtype, or a number that the tensor's dtype holds.
bool plan_comparison(Planner& planner) {
  const at::ScalarType own = planner.tensor(0).dtype;
  if (own != at::kFloat && !at::isIntegralType(own, /*includeBool=*/true)) return false;
  if (planner.is_tensor(1)
          ? planner.tensor(1).dtype != own
          : own != at::kFloat && !(planner.literal(1).isInt() && can_hold(own, planner.literal(1).toInt()))) {
    return false;
  }
  const at::ScalarType dtype = own == at::kFloat ? at::kFloat : at::kLong;
  const std::optional<Operand> a = argument_as(planner, 0, dtype), b = argument_as(planner, 1, dtype);
  if (!a || !b) return false;
  (dtype == at::kFloat ? add_comparison<float> : add_comparison<int64_t>)(planner, planner.call().name(), *a, *b);
  return true;
}

bool plan_connective(Planner& planner) {
  const std::string_view name = planner.call().name();
  const std::optional<Operand> a = argument_as(planner, 0, at::kBool);
  const auto b = name.ends_with("not") ? planner.constant(true, at::kBool) : argument_as(planner, 1, at::kBool);
  if (!a || !b) return false;
  if (name.find("and") != std::string_view::npos) {
    add_test<bool, std::logical_and<>>(planner, *a, *b);
  } else if (name.ends_with("not") || name.ends_with("xor")) {
    add_test<bool, std::not_equal_to<>>(planner, *a, *b);
  } else {
    add_test<bool, std::logical_or<>>(planner, *a, *b);
  }
  return true;
}

/// The three are places among the call's arguments.
template <class T>
bool plan_choice(Planner& planner, std::size_t condition, std::size_t chosen, std::size_t other) {
  const at::ScalarType dtype = planner.described().dtype;
  const std::optional<Operand> flags = argument_as(planner, condition, at::kBool);
  const std::optional<Operand> a = argument_as(planner, chosen, dtype), b = argument_as(planner, other, dtype);
  if (!flags || !a || !b) return false;
  const Operand out = planner.result();
  planner.add([loop = Loop<4>({flags->expanded(out.sizes), a->expanded(out.sizes), b->expanded(out.sizes), out}),
               flags = flags->place, a = a->place, b = b->place, out = out.place](const Execution& execution) {
    loop.for_each_run([&](const Loop<4>::Offsets& at) {
      const Loop<4>::Offsets step = loop.steps();
      for (int64_t i = 0; i < loop.count(); ++i) {
        const std::array options{b.in<T>(execution)[at[2] + i * step[2]], a.in<T>(execution)[at[1] + i * step[1]]};
        out.in<T>(execution)[at[3] + i] = options[flags.in<bool>(execution)[at[0] + i * step[0]] ? 1 : 0];
      }
    });
  });
  return true;
}

bool plan_whole(Planner& planner, bool all) {
  if (!can_copy(planner.tensor(0).dtype, at::kBool)) return false;
  const Operand flags = as_contiguous(planner, planner.tensor(0), at::kBool);
  planner.add(
      [flags = flags.place, count = flags.numel(), out = planner.result().place, all](const Execution& execution) {
        *out.in<bool>(execution) = (std::memchr(flags.in<bool>(execution), all ? 0 : 1, count) == nullptr) == all;
      });
  return true;
}

bool plan_check(Planner& planner) {
  const Call& call = planner.call();
  if (planner.tensor(0).dtype != at::kBool) return false;
  const std::string message = call.arguments.size() > 1 ? planner.literal(1).toStringRef() : "a check failed";
  planner.add([flag = planner.tensor(0).place, message = call.where + message](const Execution& execution) {
    if (!*flag.in<bool>(execution)) fail<Error>(message);
  });
  return true;
}

}  // namespace

bool plan_logic(Planner& planner) {
  const Call& call = planner.call();
  const std::string_view name = call.name();
  if (name == "_assert_async") return plan_check(planner);
  if (call.results.size() != 1) return false;
  const at::ScalarType dtype = planner.described().dtype;
  if (is_among(name, {"where", "masked_fill"}) && call.arguments.size() == 3 &&
      (dtype == at::kFloat || dtype == at::kLong)) {
    const auto plan = dtype == at::kFloat ? plan_choice<float> : plan_choice<int64_t>;
    return name == "where" ? plan(planner, 0, 1, 2) : plan(planner, 1, 2, 0);
  }
  if (dtype != at::kBool) return false;
  if (is_among(name, {"eq", "ne", "lt", "le", "gt", "ge"})) return plan_comparison(planner);
  if (is_among(name, {"all", "any"}) && call.arguments.size() == 1) return plan_whole(planner, name == "all");
  return is_among(name, {"__and__", "bitwise_and", "logical_and", "__or__", "bitwise_or", "logical_or", "bitwise_xor",
                         "logical_xor", "bitwise_not", "logical_not"}) &&
         plan_connective(planner);
}

}  // namespace tensordict::detail
