// Calls that move values: casts, reshapes that are no views, concatenation and look-ups.

#include <tensordict/core/support/message.h>
#include <tensordict/nn/compile/planner.h>

#include <c10/util/TypeCast.h>

#include <bit>
#include <cstring>

namespace tensordict::detail {
namespace {

using CopyRun = void (*)(const std::byte* from, int64_t from_step, std::byte* to, int64_t to_step, int64_t count);

template <std::size_t kBytes>
void move_run(const std::byte* from, int64_t from_step, std::byte* to, int64_t to_step, int64_t count) {
  if (from_step == 1 && to_step == 1) {
    std::memcpy(to, from, count * kBytes);
    return;
  }
  for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * to_step * kBytes, from + i * from_step * kBytes, kBytes);
}

template <class From, class To>
void convert_run(const std::byte* from, int64_t from_step, std::byte* to, int64_t to_step, int64_t count) {
  const auto* in = reinterpret_cast<const From*>(from);
  auto* out = reinterpret_cast<To*>(to);
  for (int64_t i = 0; i < count; ++i) out[i * to_step] = c10::convert<To>(in[i * from_step]);
}

template <class To, class... From>
CopyRun converter_among(at::ScalarType from) {
  CopyRun found = nullptr;
  ((found = from == c10::CppTypeToScalarType<From>::value ? convert_run<From, To> : found), ...);
  return found;
}

template <class To>
CopyRun converter_to(at::ScalarType from) {
  return converter_among<To, float, double, int64_t, int32_t, int16_t, int8_t, uint8_t, bool>(from);
}

CopyRun find_copy(at::ScalarType from, at::ScalarType to) {
  if (from == to) {
    constexpr std::array<CopyRun, 5> kByWidth{move_run<1>, move_run<2>, move_run<4>, move_run<8>, move_run<16>};
    return kByWidth[std::countr_zero(c10::elementSize(from))];
  }
  if (to == at::kFloat) return converter_to<float>(from);
  if (to == at::kLong) return converter_to<int64_t>(from);
  return to == at::kBool ? converter_to<bool>(from) : nullptr;
}

bool plan_join(Planner& planner, bool stacks) {
  const std::vector<ValueId>& parts = planner.call().arguments[0].values;
  const at::ScalarType dtype = planner.described().dtype;
  if (!std::ranges::all_of(parts, [&](ValueId part) { return can_copy(planner.operand(part).dtype, dtype); }))
    return false;
  const Operand out = planner.result();
  const int64_t dim = c10::maybe_wrap_dim(planner.literal(1).toInt(), out.dim());
  int64_t start = 0;
  for (const ValueId value : parts) {
    Operand part = planner.operand(value);
    if (stacks) {
      part.sizes.insert(part.sizes.begin() + dim, 1);
      part.strides.insert(part.strides.begin() + dim, 0);
    }
    add_copy(planner, part, out.narrowed(dim, start, part.sizes[dim]));
    start += part.sizes[dim];
  }
  return true;
}

void check_index(const Call& call, int64_t index, int64_t size) {
  if (index < 0 || index >= size)
    fail<IndexError>(call.where, call.name(), ": index ", index, " is outside 0 to ", size - 1);
}

bool plan_embedding(Planner& planner) {
  const Operand table = planner.tensor(0);
  if (table.dim() != 2) return false;
  const Operand indices = as_contiguous(planner, planner.tensor(1), at::kLong);
  planner.add([call = &planner.call(), table, indices = indices.place, count = indices.numel(),
               out = planner.result().place, run = find_copy(table.dtype, table.dtype),
               bytes = static_cast<int64_t>(c10::elementSize(table.dtype))](const Execution& execution) {
    for (int64_t i = 0; i < count; ++i) {
      const int64_t row = indices.in<int64_t>(execution)[i];
      check_index(*call, row, table.sizes[0]);
      run(table.place.in<std::byte>(execution) + row * table.strides[0] * bytes, table.strides[1],
          out.in<std::byte>(execution) + i * table.sizes[1] * bytes, 1, table.sizes[1]);
    }
  });
  return true;
}

bool plan_gather(Planner& planner) {
  Operand source = planner.tensor(0);
  const Operand indices = planner.tensor(2);
  if (source.dtype != at::kFloat || indices.dtype != at::kLong || source.dim() == 0 || indices.dim() == 0) return false;
  const int64_t dim = c10::maybe_wrap_dim(planner.literal(1).toInt(), source.dim());
  const int64_t size = source.sizes[dim];
  const int64_t stride = std::exchange(source.strides[dim], 0);
  const Operand out = planner.result();
  planner.add([call = &planner.call(), loop = Loop<3>({out, indices, source}), out = out.place, indices = indices.place,
               source = source.place, size, stride](const Execution& execution) {
    const Loop<3>::Offsets& step = loop.steps();
    loop.for_each_run([&](const Loop<3>::Offsets& at) {
      for (int64_t i = 0; i < loop.count(); ++i) {
        const int64_t index = indices.in<int64_t>(execution)[at[1] + i * step[1]];
        check_index(*call, index, size);
        out.in<float>(execution)[at[0] + i * step[0]] =
            source.in<float>(execution)[at[2] + i * step[2] + index * stride];
      }
    });
  });
  return true;
}

}  // namespace

bool can_copy(at::ScalarType from, at::ScalarType to) { return find_copy(from, to) != nullptr; }

void add_copy(Planner& planner, const Operand& from, const Operand& to) {
  if (to.numel() == 0) return;
  planner.add([run = find_copy(from.dtype, to.dtype), loop = Loop<2>({from.expanded(to.sizes), to}), in = from.place,
               out = to.place, in_bytes = static_cast<int64_t>(c10::elementSize(from.dtype)),
               out_bytes = static_cast<int64_t>(c10::elementSize(to.dtype))](const Execution& execution) {
    loop.for_each_run([&](const Loop<2>::Offsets& at) {
      run(in.in<std::byte>(execution) + at[0] * in_bytes, loop.steps()[0],
          out.in<std::byte>(execution) + at[1] * out_bytes, loop.steps()[1], loop.count());
    });
  });
}

Operand as_contiguous(Planner& planner, const Operand& from, at::ScalarType dtype) {
  if (from.dtype == dtype && from.is_contiguous()) return from;
  Operand copy = planner.scratch(dtype, from.sizes);
  add_copy(planner, from, copy);
  return copy;
}

std::optional<Operand> argument_as(Planner& planner, std::size_t argument, at::ScalarType dtype) {
  if (planner.is_tensor(argument)) {
    const Operand given = planner.tensor(argument);
    if (!can_copy(given.dtype, dtype)) return std::nullopt;
    return given.dtype == dtype ? given : as_contiguous(planner, given, dtype);
  }
  const c10::IValue number = planner.literal(argument);
  if (!number.isScalar() || number.isComplexDouble()) return std::nullopt;
  return planner.constant(number.toScalar(), dtype);
}

bool plan_copy(Planner& planner) {
  const std::string_view name = planner.call().name();
  if (is_among(name, {"cat", "concat", "concatenate", "stack"})) return plan_join(planner, name == "stack");
  if (name == "embedding") return plan_embedding(planner);
  if (name == "gather") return plan_gather(planner);
  const bool broadcasts = name == "copy";
  if (!broadcasts &&
      !is_among(name, {"to", "_to_copy", "type_as", "clone", "contiguous", "reshape", "reshape_as", "flatten"})) {
    return false;
  }
  const Operand from = planner.tensor(broadcasts ? 1 : 0);
  if (!can_copy(from.dtype, planner.described().dtype)) return false;
  const Operand out = planner.result();
  add_copy(planner, from, broadcasts ? out : Operand::contiguous(out.place, out.dtype, from.sizes));
  return true;
}

}  // namespace tensordict::detail
