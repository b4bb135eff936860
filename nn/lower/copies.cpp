// Calls that move values: casts, fills, joins, padding and the derivatives of views.

#include <tensordict/nn/lower/lower.h>

#include <c10/util/TypeCast.h>

#include <bit>
#include <cstring>

namespace tensordict::detail {
namespace {

using CopyRun = void (*)(const std::byte* from, int64_t from_step, std::byte* to, int64_t to_step, int64_t count);

template <std::size_t kBytes>
void move_run(const std::byte* from, int64_t from_step, std::byte* to, int64_t to_step, int64_t count) {
  if (from_step == 1 && to_step == 1) {
    std::memmove(to, from, count * kBytes);
    return;
  }
  for (int64_t i = 0; i < count; ++i) std::memmove(to + i * to_step * kBytes, from + i * from_step * kBytes, kBytes);
}

template <class From, class To>
void convert_run(const std::byte* from, int64_t from_step, std::byte* to, int64_t to_step, int64_t count) {
  const auto* in = reinterpret_cast<const From*>(from);
  auto* out = reinterpret_cast<To*>(to);
  if (const ElementKernels* kernels = from_step == 1 && to_step == 1 && count > 8 ? element_kernels() : nullptr) {
    if constexpr (std::is_unsigned_v<From> && std::is_same_v<To, float>) {
      return kernels->widen(reinterpret_cast<const std::uint8_t*>(from), out, count);
    } else if constexpr (std::is_same_v<From, float> && std::is_same_v<To, bool>) {
      return kernels->narrow(in, reinterpret_cast<std::uint8_t*>(to), count);
    }
  }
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
  if (to == at::kDouble) return converter_to<double>(from);
  if (to == at::kLong) return converter_to<int64_t>(from);
  return to == at::kBool ? converter_to<bool>(from) : nullptr;
}

/// `in` is contiguous along its last dimension but one, and `out` along its last.
void add_transposition(Planner& planner, Operand in, Operand out) {
  if (in.dim() == 2) std::tie(in, out) = std::pair(in.unsqueezed(0), out.unsqueezed(0));
  const int64_t last = in.dim() - 1;
  planner.add({.name = step_name("transpose", out.sizes),
               .rows = out.sizes[0],
               .uses = {by_rows(in), by_rows(out, kWrites)},
               .run = [transpose = element_kernels()->transpose, loop = Loop<2>({in, out}, last - 1),
                       in_row = in.strides[last], out_row = out.strides[last - 1], height = in.sizes[last],
                       width = in.sizes[last - 1]](Addresses at, int64_t rows) {
                 loop(rows,
                      [&](const auto& by) { transpose(at[0] + by[0], in_row, at[1] + by[1], out_row, height, width); });
               }});
  planner.describe(Form::Elements{Formula::Copy, out, in});
}

bool lower_join(Planner& planner) {
  const Operand out = planner.result();
  const auto& parts = planner.operation().arguments[0].tensors;
  if (!std::ranges::all_of(parts, [&](const Operand& part) { return can_copy(part.dtype, out.dtype); })) return false;
  const int64_t dim = c10::maybe_wrap_dim(planner.literal(1).toInt(), out.dim());
  int64_t start = 0;
  for (const Operand& given : parts) {
    const Operand part = planner.name() == "stack" ? given.unsqueezed(dim) : given;
    copy(planner, part, out.narrowed(dim, start, part.sizes[dim]));
    start += part.sizes[dim];
  }
  return true;
}

Lowering copy_of(std::size_t argument) {
  return [argument](Planner& planner) {
    const Operand from = planner.tensor(argument);
    if (!can_copy(from.dtype, planner.result().dtype)) return false;
    copy(planner, from, planner.result());
    return true;
  };
}

bool fill(Planner& planner, const Operand& out, const at::Scalar& value) {
  if (!can_copy(at::kLong, out.dtype) || value.isComplex()) return false;
  copy(planner, planner.constant(value, out.dtype), out);
  return true;
}

bool lower_fill(Planner& planner) {
  const std::string_view name = planner.name();
  for (const char* argument : {"fill_value", "value", "s"}) {
    const std::optional<int> place = planner.find(argument);
    if (!place) continue;
    return planner.tensor(*place) ? copy_of(*place)(planner)
                                  : fill(planner, planner.result(), planner.literal(*place).toScalar());
  }
  return fill(planner, planner.result(), name.find("ones") != std::string_view::npos ? 1 : 0);
}

/// What follows from its numbers alone is worked out once.
bool lower_table(Planner& planner) {
  const Operation& operation = planner.operation();
  if (operation.op.schema().is_mutable()) return false;
  torch::jit::Stack stack;
  for (const Operation::Argument& argument : operation.arguments) {
    if (!argument.tensors.empty()) return false;
    stack.push_back(argument.literal);
  }
  operation.op.callBoxed(stack);
  copy(planner, planner.constant(stack[0].toTensor().contiguous()), planner.result());
  return true;
}

/// The arguments are the gradient, the input's sizes, the dimension, and the index or the start, the end and the step.
bool lower_view_backward(Planner& planner) {
  const Operand grad = planner.tensor(0), out = planner.result();
  if (!fill(planner, out, 0)) return false;
  const int64_t dim = c10::maybe_wrap_dim(planner.literal(2).toInt(), out.dim());
  int64_t start = planner.literal(3).toInt();
  start = std::max<int64_t>(start < 0 ? start + out.sizes[dim] : start, 0);
  if (planner.name() == "select_backward") {
    copy(planner, grad, out.selected(dim, start));
    return true;
  }
  Operand part = out.narrowed(dim, start, grad.sizes[dim]);
  if (grad.sizes[dim] > 1) part.strides[dim] *= planner.literal(5).toInt();
  copy(planner, grad, part);
  return true;
}

bool lower_padding(Planner& planner) {
  Operand from = planner.tensor(0), to = planner.result();
  if (!fill(planner, to, planner.literal(2).toScalar())) return false;
  const std::vector<int64_t> pads = planner.literal(1).toIntVector();
  for (int64_t i = 0; 2 * i < std::ssize(pads); ++i) {
    const int64_t dim = from.dim() - 1 - i, cut = std::max<int64_t>(-pads[2 * i], 0);
    const int64_t length = from.sizes[dim] - cut + std::min<int64_t>(pads[2 * i + 1], 0);
    if (length <= 0) return true;
    from = from.narrowed(dim, cut, length);
    to = to.narrowed(dim, std::max<int64_t>(pads[2 * i], 0), length);
  }
  copy(planner, from, to);
  return true;
}

bool lower_repeat(Planner& planner) {
  Operand from = planner.tensor(0);
  const Operand out = planner.result();
  while (from.dim() < out.dim()) from = from.unsqueezed(0);
  at::DimVector shape;
  for (int64_t dim = 0; dim < out.dim(); ++dim) {
    shape.append({out.sizes[dim] / from.sizes[2 * dim], from.sizes[2 * dim]});
    from = from.unsqueezed(2 * dim);
  }
  copy(planner, from, out.viewed(shape));
  return true;
}

}  // namespace

bool can_copy(at::ScalarType from, at::ScalarType to) { return find_copy(from, to) != nullptr; }

void copy(Planner& planner, const Operand& from, const Operand& to) {
  if (to.numel() == 0) return;
  if (const Operand floats =
          from.dtype == at::kBool && to.dtype == at::kFloat ? planner.truth_as_floats(from) : Operand()) {
    return copy(planner, floats, to);
  }
  const at::DimVector order = to.memory_order();
  Operand in = from.expanded(to.sizes).permuted(order), out = to.permuted(order);
  collapse({&in, &out});
  if (in == out) return;
  const int64_t last = out.dim() - 1;
  if (in.dtype == at::kFloat && out.dtype == at::kFloat && element_kernels() != nullptr && out.strides[last] == 1) {
    if (in.strides[last] <= 1) return Algebra(planner).of(Formula::Copy, in).into(out);
    const int64_t along = std::ranges::find(in.strides, 1) - in.strides.begin();
    constexpr int64_t kSmallestBlock = 32;
    if (along < last && in.sizes[along] * in.sizes[last] >= kSmallestBlock) {
      return add_transposition(planner, in.transposed(along, last - 1), out.transposed(along, last - 1));
    }
  }
  planner.add({.name = step_name(in.dtype == out.dtype ? "copy" : "cast", to.sizes),
               .rows = out.sizes[0],
               .uses = {by_rows(in), by_rows(out, kWrites)},
               .run = [run = find_copy(in.dtype, out.dtype), loop = Loop<2>({in, out}, last), width = out.sizes[last],
                       in_step = in.strides[last], out_step = out.strides[last], in_bytes = in.element_bytes(),
                       out_bytes = out.element_bytes()](Addresses at, int64_t rows) {
                 loop(rows, [&](const auto& by) {
                   run(at.get<std::byte>(0) + by[0] * in_bytes, in_step, at.get<std::byte>(1) + by[1] * out_bytes,
                       out_step, loop.empty() ? rows : width);
                 });
               }});
  planner.describe(Form::Elements{Formula::Copy, out, in});
}

Operand converted(Planner& planner, const Operand& from, at::ScalarType dtype) {
  if (!from || from.dtype == dtype) return from;
  if (Operand floats = from.dtype == at::kBool && dtype == at::kFloat ? planner.truth_as_floats(from) : Operand()) {
    return floats;
  }
  const std::string_view way = c10::toString(dtype);
  Operand distinct = from;
  for (int64_t dim = 0; dim < from.dim(); ++dim) distinct.sizes[dim] = from.strides[dim] == 0 ? 1 : from.sizes[dim];
  Operand made = planner.recall(way, distinct);
  if (!made) copy(planner, distinct, made = planner.remember(way, distinct, planner.scratch_like(distinct, dtype)));
  return made.expanded(from.sizes);
}

Operand contiguous(Planner& planner, const Operand& from) {
  if (!from || from.is_contiguous()) return from;
  Operand made = planner.recall("contiguous", from);
  if (!made) copy(planner, from, made = planner.remember("contiguous", from, planner.scratch(from.dtype, from.sizes)));
  return made;
}

Operand reshaped(Planner& planner, const Operand& from, at::IntArrayRef shape) {
  if (!from) return from;
  return (from.can_view(shape) ? from : contiguous(planner, from)).viewed(shape);
}

void fill_contiguous(Planner& planner, const Operand& out, const std::function<void(const Operand&)>& fill) {
  const Operand target = out.is_contiguous() ? out : planner.scratch(out.dtype, out.sizes);
  fill(target);
  copy(planner, target, out);
}

void add_copies(Lowerings& table) {
  table["cat"] = table["stack"] = lower_join;
  table["clone"] = table["_to_copy"] = table["lift_fresh_copy"] = copy_of(0);
  table["copy"] = copy_of(1);
  for (const char* name : {"fill", "zero", "zeros", "ones", "full", "zeros_like", "ones_like", "full_like", "new_zeros",
                           "new_ones", "new_full", "scalar_tensor"}) {
    table[name] = lower_fill;
  }
  table["arange"] = table["eye"] = table["linspace"] = lower_table;
  table["select_backward"] = table["slice_backward"] = lower_view_backward;
  table["constant_pad_nd"] = lower_padding;
  table["repeat"] = lower_repeat;
}

}  // namespace tensordict::detail
