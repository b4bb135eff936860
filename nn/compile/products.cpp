// Linear layers, with their bias and activation.

#include <tensordict/nn/compile/planner.h>

#include <ATen/Parallel.h>

namespace tensordict::detail {
namespace {

/// Where a call has its input, its matrix and its bias among its arguments.
struct ProductForm {
  std::size_t input;
  std::size_t matrix;
  bool transposed = false;
  std::optional<std::size_t> bias{};
};

std::optional<ProductForm> form_of(const Planner& planner) {
  const Call& call = planner.call();
  const std::string_view name = call.name();
  if (name == "linear")
    return ProductForm{0, 1, true, planner.is_tensor(2) ? std::optional<std::size_t>(2) : std::nullopt};
  if (is_among(name, {"matmul", "mm"}) && call.arguments.size() == 2) return ProductForm{0, 1};
  const auto is_one = [&](std::size_t argument) { return planner.literal(argument).toScalar().toDouble() == 1; };
  if (name == "addmm" && call.arguments.size() == 5 && is_one(3) && is_one(4)) return ProductForm{1, 2, false, 0};
  return std::nullopt;
}

void multiply_in_threads(const DenseProduct& whole, int64_t grain) {
  at::parallel_for(0, whole.rows, grain, [&](int64_t begin, int64_t end) {
    DenseProduct part = whole;
    part.rows = end - begin;
    part.a += begin * whole.a_row;
    part.c += begin * whole.c_row;
    dense_kernels()->multiply(part);
  });
}

}  // namespace

bool plan_product(Planner& planner) {
  const std::optional<ProductForm> form = form_of(planner);
  if (!form || dense_kernels() == nullptr || planner.described().dtype != at::kFloat) return false;
  Operand a = planner.tensor(form->input), b = planner.tensor(form->matrix);
  if (a.dim() == 0 || b.dim() != 2) return false;
  if (form->transposed) {
    std::ranges::reverse(b.sizes);
    std::ranges::reverse(b.strides);
  }
  std::optional<Address> bias;
  if (form->bias) {
    const Operand given = planner.tensor(*form->bias);
    if (given.dim() != 1 || given.sizes[0] != b.sizes[1] || given.dtype != at::kFloat) return false;
    bias = as_contiguous(planner, given, at::kFloat).place;
  }
  if (!a.row_stride()) a = as_contiguous(planner, a, at::kFloat);
  const float* packed = planner.packed(planner.value(form->matrix), form->transposed);
  if (packed == nullptr) b = as_contiguous(planner, b, at::kFloat);
  const auto [activation, out] = planner.fuse_activation();
  const DenseProduct shape{.rows = a.numel() / b.sizes[0],
                           .depth = b.sizes[0],
                           .columns = b.sizes[1],
                           .a_row = *a.row_stride(),
                           .a_column = a.strides.back(),
                           .b = packed,
                           .b_row = packed != nullptr ? DenseProduct::kPacked : b.sizes[1],
                           .c_row = b.sizes[1],
                           .activation = activation};
  constexpr int64_t kThreadWork = 1 << 22;  // multiply-adds that pay for waking a thread
  const int64_t grain = std::max<int64_t>(kThreadWork / (shape.depth * shape.columns), 16);
  planner.add([multiply = dense_kernels()->multiply, shape, a = a.place, b = b.place, bias, c = out.place,
               grain](const Execution& execution) {
    DenseProduct product = shape;
    product.a = a.in<float>(execution);
    if (product.b == nullptr) product.b = b.in<float>(execution);
    if (bias) product.bias = bias->in<float>(execution);
    product.c = c.in<float>(execution);
    execution.may_use_threads&& product.rows >= 2 * grain ? multiply_in_threads(product, grain) : multiply(product);
  });
  return true;
}

}  // namespace tensordict::detail
