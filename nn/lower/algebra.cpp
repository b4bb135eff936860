// Formulas and reductions as steps: on the vector kernels for float32, and on plain loops for int64 and float64.

#include <tensordict/nn/lower/lower.h>

#include <ATen/ExpandUtils.h>

#include <cmath>

namespace tensordict::detail {
namespace {

constexpr std::array kFormulaNames{
    "copy",      "relu",           "leaky_relu", "elu",           "gelu",    "gelu_tanh", "silu",        "tanh",
    "sigmoid",   "softplus",       "exp",        "log",           "log1p",   "sin",       "cos",         "sqrt",
    "abs",       "sign",           "floor",      "round",         "add",     "multiply",  "divide",      "minimum",
    "maximum",   "less",           "less_equal", "equal",         "unequal", "relu_back", "tanh_back",   "sigmoid_back",
    "gelu_back", "gelu_tanh_back", "silu_back",  "softplus_back", "where",   "clamp",     "multiply_add"};
static_assert(kFormulaNames.size() == static_cast<std::size_t>(Formula::MultiplyAdd) + 1);

template <class T>
T lesser(T x, T y) {
  return x < y || std::isnan(x) ? x : y;
}
template <class T>
T greater(T x, T y) {
  return x > y || std::isnan(x) ? x : y;
}

template <class T>
T plain_formula(Formula formula, T x, T y, T z, T a) {
  // Integers wrap round.
  using Number = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
  const auto multiply_add = [](Number p, Number q, Number r) { return static_cast<T>(p * q + r); };
  switch (formula) {
    case Formula::Abs:
      return std::signbit(x) ? static_cast<T>(-static_cast<Number>(x)) : x;
    case Formula::Sqrt:
      return static_cast<T>(std::sqrt(x));
    case Formula::Add:
      return multiply_add(y, a, x);
    case Formula::Multiply:
      return static_cast<T>(static_cast<Number>(x) * static_cast<Number>(y));
    case Formula::Divide:
      return x / y;
    case Formula::Minimum:
      return lesser(x, y);
    case Formula::Maximum:
      return greater(x, y);
    case Formula::Less:
      return x < y ? 1 : 0;
    case Formula::LessOrEqual:
      return x <= y ? 1 : 0;
    case Formula::Equal:
      return x == y ? 1 : 0;
    case Formula::Unequal:
      return x != y ? 1 : 0;
    case Formula::Choose:
      return x != 0 ? y : z;
    case Formula::Clamp:
      return lesser(greater(x, y), z);
    case Formula::MultiplyAdd:
      return multiply_add(x, y, z);
    default:
      TORCH_INTERNAL_ASSERT(formula == Formula::Copy);
      return x;
  }
}

template <class T>
void apply_plain(const ElementRows& how, T* out, const T* x, const T* y, const T* z, int64_t rows) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = 0; i < how.width; ++i) {
      const auto read = [&](const T* from, const ElementRows::Input& input) {
        return from != nullptr ? from[row * input.row + (input.repeats ? 0 : i)] : 0;
      };
      out[row * how.out_row + i] =
          plain_formula<T>(how.formula, read(x, how.x), read(y, how.y), read(z, how.z), static_cast<T>(how.a));
    }
  }
}

template <class T>
void reduce_plain(const Reducing& how, const T* in, T* out, int64_t blocks) {
  using Total = std::conditional_t<std::is_integral_v<T>, T, double>;
  const Formula join = how.kind == Reduction::Sum       ? Formula::Add
                       : how.kind == Reduction::Largest ? Formula::Maximum
                                                        : Formula::Minimum;
  for (int64_t block = 0; block < blocks; ++block, in += how.count * how.width) {
    for (int64_t i = 0; i < how.width; ++i) {
      Total total = in[i];
      for (int64_t k = 1; k < how.count; ++k) total = plain_formula<Total>(join, total, in[k * how.width + i], 0, 1);
      *out++ = static_cast<T>(how.scale == 1 ? total : static_cast<Total>(static_cast<double>(total) * how.scale));
    }
  }
}

/// `all` has the result and then the inputs, collapsed.
template <class T, class Apply>
decltype(PlanStep::run) formula_kernel(Apply apply, ElementRows how, const std::array<Operand, 4>& all) {
  const int64_t dims = all[0].dim();
  if (dims == 1) {
    return [apply, how](Addresses at, int64_t rows) {
      ElementRows part = how;
      part.width = rows;
      apply(part, at.get<T>(0), at.get<T>(1), at.get<T>(2), at.get<T>(3), 1);
    };
  }
  return [apply, how, loop = Loop<4>(all, dims - 2), height = all[0].sizes[dims - 2]](Addresses at, int64_t rows) {
    loop(rows, [&](const auto& by) {
      apply(how, at.get<T>(0) + by[0], at.get<T>(1) + by[1], at.get<T>(2) + by[2], at.get<T>(3) + by[3],
            loop.empty() ? rows : height);
    });
  };
}

template <class T, class Reduce>
decltype(PlanStep::run) reducing_kernel(Reduce reduce, const Reducing& how) {
  return [reduce, how](Addresses at, int64_t rows) {
    reduce({how.kind, at.stretch()(how.count), how.width, how.scale}, at.get<T>(0), at.get<T>(1), rows);
  };
}

/// From a contiguous [blocks, count, width] to [blocks, width].
void add_reduction(Planner& planner, const Reducing& how, const Operand& in, const Operand& out) {
  const int64_t blocks = out.numel() / how.width;
  if (const int64_t parts = blocks == 1 ? parts_of_sum(how.count, how.width) : 1; parts > 1) {
    const Operand partial = planner.scratch(in.dtype, {parts, how.width});
    add_reduction(planner, {how.kind, how.count / parts, how.width, 1}, in, partial);
    return add_reduction(planner, {how.kind, parts, how.width, how.scale}, partial, out);
  }
  const ElementKernels* kernels = element_kernels();
  const std::array names{"sum", "largest", "smallest"};
  planner.add(
      {.name = step_name(names[static_cast<int>(how.kind)], {blocks, how.count, how.width}),
       .rows = blocks,
       .uses = {by_rows(in.viewed({blocks, how.count * how.width})), by_rows(out.viewed({blocks, how.width}), kWrites)},
       .run = in.dtype == at::kLong ? reducing_kernel<int64_t>(reduce_plain<int64_t>, how)
              : in.dtype == at::kDouble
                  ? reducing_kernel<double>(reduce_plain<double>, how)
                  : reducing_kernel<float>(kernels != nullptr ? kernels->reduce : reduce_plain<float>, how),
       .flops = static_cast<double>(in.numel()),
       .sums_rows = blocks == 1 && how.scale == 1 && planner.stretch().grows(how.count)});
  planner.describe(
      Form::Reduce{how.kind, how.scale, in.viewed({blocks, how.count, how.width}), out.viewed({blocks, how.width})});
}

}  // namespace

int64_t parts_of_sum(int64_t rows, int64_t width) {
  constexpr int64_t kLargeSum = 1 << 18, kMostParts = 32, kFewestRows = 32;
  int64_t parts = rows * width < kLargeSum ? 1 : std::clamp<int64_t>(rows / kFewestRows, 1, kMostParts);
  while (rows % parts != 0) --parts;
  return parts;
}

std::optional<at::ScalarType> working_dtype(const Planner& planner, at::ScalarType dtype, int64_t numel) {
  if (dtype == at::kBool) dtype = at::kFloat;
  if (dtype == at::kFloat && element_kernels() != nullptr) return dtype;
  // Beyond this, ATen's vectors are faster than plain loops.
  constexpr int64_t kMostPlain = 1024;
  const bool is_known = dtype == at::kFloat || dtype == at::kDouble || dtype == at::kLong;
  return is_known && (numel <= kMostPlain || planner.is_portable()) ? std::optional(dtype) : std::nullopt;
}

Algebra::Factor::Factor(const Term& term) : Operand(term.value()) {}

Algebra::Term Algebra::of(Formula formula, const Factor& x, const Factor& y, const Factor& z, double a) const {
  const auto operand = [&](const Factor& factor) {
    return factor.number ? planner_.constant(*factor.number, dtype_) : converted(planner_, factor, dtype_);
  };
  return {planner_, formula, {operand(x), operand(y), operand(z)}, a};
}

Operand Algebra::Term::value() const {
  at::DimVector sizes;
  for (const Operand& input : inputs_) sizes = at::infer_size_dimvector(sizes, input.sizes);
  const auto* like = std::ranges::find_if(inputs_, [&](const Operand& input) {
    return input && input.sizes == sizes && std::ranges::count(input.strides, 0) == 0;
  });
  const at::ScalarType dtype = inputs_[0].dtype;
  Operand out = like != inputs_.end() ? planner_.scratch_like(*like, dtype) : planner_.scratch(dtype, sizes);
  into(out);
  return out;
}

void Algebra::Term::into(const Operand& out) const {
  const at::ScalarType dtype = inputs_[0].dtype;
  const at::DimVector order = out.memory_order();
  std::array<Operand, 4> all{out.permuted(order)};
  std::vector<Operand*> present{all.data()};
  int64_t inner = out.dim() - 1;
  while (inner >= 0 && all[0].sizes[inner] == 1) --inner;
  if (out.dtype != dtype || (inner >= 0 && all[0].strides[inner] != 1)) {
    const Operand made = planner_.scratch_like(out, dtype);
    into(made);
    copy(planner_, made, out);
    if (out.dtype == at::kBool && dtype == at::kFloat) planner_.note_truth(out, made);
    return;
  }
  for (std::size_t i = 0; i < inputs_.size() && inputs_[i]; ++i) {
    Operand& input = all[i + 1] = inputs_[i].expanded(out.sizes).permuted(order);
    if (inner >= 0 && input.strides[inner] > 1) {
      for (int64_t dim = 0; dim < input.dim(); ++dim) input.sizes[dim] = input.strides[dim] == 0 ? 1 : input.sizes[dim];
      input = contiguous(planner_, input).expanded(all[0].sizes);
    }
    present.push_back(&input);
  }
  collapse(present);
  const int64_t last = all[0].dim() - 1;
  // A call of the kernel takes two dimensions, so the second is the longest that there is.
  for (int64_t dim = 1; dim + 1 < last; ++dim) {
    if (all[0].sizes[dim] <= all[0].sizes[last - 1]) continue;
    for (Operand* operand : present) *operand = operand->transposed(dim, last - 1);
  }
  const auto row_of = [&](const Operand& operand) { return operand && last > 0 ? operand.strides[last - 1] : 0; };
  const auto input = [&](const Operand& operand) {
    return ElementRows::Input{row_of(operand), operand && operand.strides[last] == 0};
  };
  const ElementRows how{formula_, a_, all[0].sizes[last], row_of(all[0]), input(all[1]), input(all[2]), input(all[3])};
  const ElementKernels* kernels = element_kernels();
  planner_.add({.name = step_name(kFormulaNames[static_cast<int>(formula_)], out.sizes),
                .rows = all[0].sizes[0],
                .uses = {by_rows(all[0], kWrites), by_rows(all[1]), by_rows(all[2]), by_rows(all[3])},
                .run = dtype == at::kLong ? formula_kernel<int64_t>(apply_plain<int64_t>, how, all)
                       : dtype == at::kDouble
                           ? formula_kernel<double>(apply_plain<double>, how, all)
                           : formula_kernel<float>(kernels != nullptr ? kernels->apply : apply_plain<float>, how, all),
                .flops = formula_ == Formula::Copy ? 0 : static_cast<double>(out.numel())});
  planner_.describe(Form::Elements{formula_, all[0], all[1], all[2], all[3], a_});
}

Operand Algebra::reduce(Reduction kind, const Factor& x, at::IntArrayRef dims, double scale, const Operand& out) const {
  // In the order of its memory, each run of reduced dimensions takes one step.
  Operand in = converted(planner_, x, dtype_);
  const at::DimVector order = in.is_dense() ? in.memory_order() : contiguous(planner_, in).memory_order();
  if (!in.is_dense()) in = contiguous(planner_, in);
  const auto is_reduced = [&](int64_t place) { return std::ranges::count(dims, order[place]) > 0; };
  Operand kept = in;
  for (const int64_t dim : dims) kept.sizes[dim] = 1;
  const Operand target = out && out.can_view(kept.sizes) ? out.viewed(kept.sizes) : Operand();
  bool is_scaled = scale == 1;
  for (int64_t place = in.dim() - 1; place >= 0; --place) {
    if (!is_reduced(place) || in.sizes[order[place]] == 1) continue;
    Reducing how{kind, 1, 1, 1};
    for (int64_t inner = place + 1; inner < in.dim(); ++inner) how.width *= in.sizes[order[inner]];
    Operand less = in;
    for (; place >= 0 && (is_reduced(place) || in.sizes[order[place]] == 1); --place) {
      how.count *= std::exchange(less.sizes[order[place]], 1);
    }
    const bool is_last = less.sizes == kept.sizes;
    if (is_last && !std::exchange(is_scaled, true)) how.scale = scale;
    const bool is_direct = is_last && target && target.dtype == dtype_ && target.permuted(order).is_contiguous();
    less = is_direct ? target : planner_.scratch_like(less, dtype_);
    add_reduction(planner_, how, in.permuted(order), less.permuted(order));
    in = less;
  }
  if (!is_scaled) in = mul(in, scale).value();
  if (target) copy(planner_, in, target);
  if (out && !target) copy(planner_, reshaped(planner_, in, out.sizes), out);
  return in;
}

Operand Algebra::mean(const Factor& x, at::IntArrayRef dims, const Operand& out) const {
  double count = 1;
  for (const int64_t dim : dims) count *= static_cast<double>(x.sizes[dim]);
  return reduce(Reduction::Sum, x, dims, 1 / count, out);
}

}  // namespace tensordict::detail
