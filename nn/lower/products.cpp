// Matrix products, with their bias, their ReLU, or the sum that they join.

#include <tensordict/nn/lower/lower.h>
#include <tensordict/nn/simd/dense.h>

namespace tensordict::detail {
namespace {

// Rows that keep a product's tiles whole, and repay fetching b.
constexpr int64_t kProductRows = 24;
// A larger b is packed part by part as the product goes, since a whole copy would not stay in the cache.
constexpr int64_t kMostCached = 1 << 16;

bool has_contiguous_rows(const Operand& matrix) { return matrix.sizes.back() == 1 || matrix.strides.back() == 1; }

/// Weights are packed anew in each run, since a write through `data()` or a pointer leaves no trace.
Operand packed(Planner& planner, const Operand& b) {
  if (Operand made = planner.recall("packed", b)) return made;
  const DenseKernels& kernels = *dense_kernels();
  const Operand made = planner.scratch(at::kFloat, {kernels.packed_size(b.sizes[0], b.sizes[1])});
  planner.add({.name = step_name("pack", b.sizes),
               .uses = {whole(b), whole(made, kWrites)},
               .run = [pack = kernels.pack, b](Addresses at, int64_t /*rows*/) {
                 pack(at[0], b.strides[0], b.strides[1], b.sizes[0], b.sizes[1], at[1]);
               }});
  return planner.remember("packed", b, made);
}

bool is_read_in_place(const Operand& a, const Operand& b) {
  constexpr int64_t kShortestDot = 32;
  const bool is_dots =
      a.sizes[0] <= DenseProduct::kFewRows && a.strides[1] == 1 && b.strides[0] == 1 && b.sizes[0] >= kShortestDot;
  return has_contiguous_rows(b) || b.numel() > kMostCached || is_dots;
}

/// The share of the lanes that so many columns keep busy.
double lane_share(int64_t columns) {
  return static_cast<double>(columns) / static_cast<double>(dense_kernels()->packed_size(1, columns));
}

/// Whether the transposes of the factors, in the other order, make the result's transpose faster.
bool is_faster_swapped(const Operand& a, const Operand& b) {
  constexpr int64_t kDeep = 64;
  const int64_t rows = a.sizes[0], depth = a.sizes[1], columns = b.sizes[1];
  return a.strides[0] == 1 && depth >= kDeep && rows >= 16 && lane_share(rows) > 1.3 * lane_share(columns);
}

void add_product(Planner& planner, const Operand& a, const Operand& b, const Operand& packed_b, const Operand& out,
                 const ProductExtras& extras) {
  const DenseProduct shape{.depth = a.sizes[1],
                           .columns = b.sizes[1],
                           .a_row = a.strides[0],
                           .a_column = a.strides[1],
                           .b_row = packed_b ? DenseProduct::kPacked : b.strides[0],
                           .b_column = has_contiguous_rows(b) ? 1 : b.strides[1],
                           .c_row = out.strides[0],
                           .accumulate = extras.adds,
                           .relu = extras.relu};
  const int64_t height = a.sizes[0];
  PlanStep step{.name = step_name(extras.relu ? "product + relu" : "product", {height, shape.depth, shape.columns}),
                .rows = height,
                .uses = {by_rows(a), whole(packed_b ? packed_b : b), whole(extras.bias), by_rows(out, kWrites)},
                .flops = 2 * static_cast<double>(a.numel() * shape.columns),
                .least_rows = kProductRows};
  // Threads then read a part of b each, rather than all of it.
  const bool by_columns =
      !packed_b && b.numel() > kMostCached && shape.columns > height && !planner.stretch().grows(height);
  step.sums_rows = !packed_b && planner.stretch().grows(shape.depth);
  if (by_columns) {
    step.rows = step.least_rows = shape.columns;
    step.uses = {whole(a), by_rows(b.transposed()), by_rows(extras.bias), by_rows(out.transposed(), kWrites)};
  }
  step.run = [multiply = dense_kernels()->multiply, shape, height, by_columns](Addresses at, int64_t rows) {
    DenseProduct product = shape;
    product.depth = at.stretch()(shape.depth);
    std::tie(product.rows, product.a, product.b, product.bias, product.c) =
        std::tuple(rows, at[0], at[1], at[2], at[3]);
    if (by_columns) std::tie(product.rows, product.columns) = std::pair(height, rows);
    multiply(product);
  };
  planner.add(std::move(step));
  planner.describe(Form::Product{a, b, extras.bias, out, extras.adds, extras.relu});
}

/// `mm`, `mv`, `dot` and those that add to them. The arguments are the addend if there is one, the factors, and then
/// the addend's and the product's multipliers.
bool lower_product(Planner& planner) {
  if (!planner.is_all_floats()) return false;
  const bool has_addend = planner.name().starts_with("add");
  Operand a = planner.tensor(has_addend ? 1 : 0), b = planner.tensor(has_addend ? 2 : 1), out = planner.result();
  if (has_addend && (planner.number(3) != 1 || planner.number(4) != 1)) return false;
  const bool is_matrix = b.dim() == 2;
  if (a.dim() == 1) std::tie(a, out) = std::pair(a.unsqueezed(0), out.unsqueezed(0));
  if (!is_matrix) std::tie(b, out) = std::pair(b.unsqueezed(1), out.unsqueezed(1));
  const Operand result = out;
  if (!has_contiguous_rows(out)) out = planner.scratch(at::kFloat, out.sizes);
  ProductExtras extras;
  if (has_addend) {
    const Operand addend = planner.tensor(0).expanded(planner.result().sizes).viewed(out.sizes);
    extras.adds = addend.buffer == out.buffer || (addend.strides[0] != 0 && out.sizes[0] > 1);
    if (extras.adds) copy(planner, addend, out);
    if (!extras.adds) extras.bias = contiguous(planner, addend.selected(0, 0));
  }
  if (is_matrix && !extras.adds) {
    Operand fused = planner.fuse_relu();
    extras.relu = static_cast<bool>(fused);
    if (!fused) extras.adds = static_cast<bool>(fused = planner.fuse_sum());
    if (fused) out = fused;
  }
  multiply(planner, a, b, out, extras);
  if (!has_contiguous_rows(result)) copy(planner, out, result);
  return true;
}

bool lower_batched_product(Planner& planner) {
  const bool has_addend = planner.name() == "baddbmm";
  const Operand out = planner.result();
  if (!planner.is_all_floats() || !has_contiguous_rows(out)) return false;
  if (has_addend && (planner.number(3) != 1 || planner.number(4) != 1)) return false;
  const Operand a = planner.tensor(has_addend ? 1 : 0), given = planner.tensor(has_addend ? 2 : 1);
  const Operand b = has_contiguous_rows(given) ? given : contiguous(planner, given);
  if (has_addend) copy(planner, planner.tensor(0), out);
  const DenseProduct shape{.rows = a.sizes[1],
                           .depth = a.sizes[2],
                           .columns = b.sizes[2],
                           .a_row = a.strides[1],
                           .a_column = a.strides[2],
                           .b_row = b.strides[1],
                           .c_row = out.strides[1],
                           .accumulate = has_addend};
  planner.add(
      {.name = step_name("products", {a.sizes[0], shape.rows, shape.depth, shape.columns}),
       .rows = a.sizes[0],
       .uses = {by_rows(a), by_rows(b), by_rows(out, kWrites)},
       .run =
           [multiply = dense_kernels()->multiply, shape, loop = Loop<3>({a, b, out}, 1)](Addresses at, int64_t rows) {
             DenseProduct product = shape;
             loop(rows, [&](const auto& by) {
               std::tie(product.a, product.b, product.c) = std::tuple(at[0] + by[0], at[1] + by[1], at[2] + by[2]);
               multiply(product);
             });
           },
       .flops = 2 * static_cast<double>(a.numel() * shape.columns)});
  planner.describe(Form::Product{a, b.unsqueezed(1), {}, out, has_addend});
  return true;
}

}  // namespace

void multiply(Planner& planner, const Operand& a, const Operand& b, const Operand& out, const ProductExtras& extras) {
  if (planner.is_portable()) return add_product(planner, a, b, {}, out, extras);
  if (const Operand kept = planner.packed_constant(b)) return add_product(planner, a, b, kept, out, extras);
  if (!is_faster_swapped(a, b)) {
    const bool is_in_place = is_read_in_place(a, b) || planner.stretch().grows(b.sizes[0]);
    return add_product(planner, a, b, is_in_place ? Operand() : packed(planner, b), out, extras);
  }
  const Operand turned = planner.scratch(at::kFloat, {out.sizes[1], out.sizes[0]});
  add_product(planner, b.transposed(), a.transposed(), {}, turned, {});
  const Algebra algebra(planner);
  Operand sum = turned.transposed();
  if (extras.bias) sum = algebra.add(sum, extras.bias).value();
  algebra
      .of(extras.relu   ? Formula::Relu
          : extras.adds ? Formula::Add
                        : Formula::Copy,
          sum, extras.adds ? out : Operand(), {}, 1)
      .into(out);
}

void add_products(Lowerings& table) {
  for (const char* name : {"mm", "addmm", "mv", "addmv", "dot"}) table[name] = lower_product;
  table["bmm"] = table["baddbmm"] = lower_batched_product;
}

}  // namespace tensordict::detail
