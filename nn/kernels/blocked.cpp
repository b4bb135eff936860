#include <tensordict/nn/kernels/blocked.h>
#include <tensordict/nn/kernels/mark.h>
#include <tensordict/nn/kernels/operands.h>
#include <tensordict/nn/kernels/tasks.h>
#include <tensordict/nn/simd/dense.h>
#include <tensordict/nn/simd/elements.h>
#include <tensordict/nn/simd/pointwise.h>

#include <ATen/Version.h>

#include <algorithm>

namespace tensordict::detail {
namespace {

constexpr int64_t kRowsAtOnce = 24;
constexpr int64_t kOutputsAtOnce = 48;  // of a weight's gradient
constexpr int64_t kColumnsAtOnce = 64;  // a whole number of panels in every instruction set
constexpr int64_t kWideRow = 256;       // beyond which the dense product copies a factor that is not packed

int64_t blocks_in(int64_t count, int64_t block) { return (count + block - 1) / block; }

// A tensor [..., columns] that is contiguous, or a matrix whose rows are.
struct FloatRows {
  explicit FloatRows(const at::Tensor& x)
      : data(static_cast<float*>(x.data_ptr())),
        columns(x.size(-1)),
        count(x.numel() / columns),
        stride(x.is_contiguous() ? columns : x.stride(0)) {}
  float* row(int64_t index) const { return data + index * stride; }

  float* data;
  int64_t columns;
  int64_t count;
  int64_t stride;
};

at::Tensor empty_rows(const at::Tensor& like, int64_t columns) {
  at::DimVector sizes(like.sizes());
  sizes.back() = columns;
  return at::empty(sizes, at::kFloat);
}

// Rows that lie an odd number of cache lines apart do not compete for the same few places in the cache.
at::Tensor empty_spaced_rows(int64_t count, int64_t columns) {
  constexpr int64_t kLine = 16;
  return at::empty_strided({count, columns}, {(blocks_in(columns, kLine) | 1) * kLine, 1}, at::kFloat);
}

// A weight as the right factor of products with blocks of rows.
class RightFactor {
 public:
  RightFactor(const LayerWeights& layer, bool transposed)
      : weight_(layer.weight.const_data_ptr<float>()),
        bias_(layer.bias.defined() ? layer.bias.const_data_ptr<float>() : nullptr),
        transposed_(transposed),
        depth_(layer.weight.size(transposed ? 1 : 0)),
        columns_(layer.weight.size(transposed ? 0 : 1)) {
    if (!transposed && columns_ <= kWideRow) return;
    storage_ = at::empty({dense_kernels()->packed_size(depth_, columns_)}, at::kFloat);
    packed_ = storage_.data_ptr<float>();
  }

  /// How many calls of `pack` must come before the first product.
  int64_t parts() const { return packed_ != nullptr ? blocks_in(columns_, kColumnsAtOnce) : 0; }

  void pack(int64_t part) const {
    const int64_t first = part * kColumnsAtOnce;
    const int64_t column_step = transposed_ ? depth_ : 1;
    dense_kernels()->pack(weight_ + first * column_step, transposed_ ? 1 : columns_, column_step, depth_,
                          std::min(kColumnsAtOnce, columns_ - first), packed_ + first * depth_);
  }

  void multiply(const FloatRows& from, const FloatRows& to, int64_t first, int64_t rows) const {
    dense_kernels()->multiply({.rows = rows,
                               .depth = depth_,
                               .columns = columns_,
                               .a = from.row(first),
                               .a_row = from.stride,
                               .b = packed_ != nullptr ? packed_ : weight_,
                               .b_row = packed_ != nullptr ? DenseProduct::kPacked : columns_,
                               .c = to.row(first),
                               .c_row = to.stride,
                               .bias = bias_});
  }

 private:
  const float* weight_;
  const float* bias_;
  bool transposed_;
  int64_t depth_;
  int64_t columns_;
  at::Tensor storage_;
  float* packed_ = nullptr;
};

// The weight's gradient, as the transpose of `grad` times `input`, in parts that each take all of the rows.
class WeightGradient {
 public:
  WeightGradient(const at::Tensor& grad, const at::Tensor& input, const at::Tensor& result)
      : grad_(grad),
        input_(input),
        result_(result),
        outputs_(input_.stride > kWideRow ? 128 : kOutputsAtOnce),
        inputs_(input_.stride > kWideRow ? kColumnsAtOnce : input_.columns) {}

  int64_t parts() const { return blocks_in(grad_.columns, outputs_) * blocks_in(input_.columns, inputs_); }

  void fill(int64_t part) const {
    const int64_t row = part % blocks_in(grad_.columns, outputs_) * outputs_;
    const int64_t column = part / blocks_in(grad_.columns, outputs_) * inputs_;
    dense_kernels()->multiply({.rows = std::min(outputs_, grad_.columns - row),
                               .depth = grad_.count,
                               .columns = std::min(inputs_, input_.columns - column),
                               .a = grad_.data + row,
                               .a_row = 1,
                               .a_column = grad_.stride,
                               .b = input_.data + column,
                               .b_row = input_.stride,
                               .c = result_.row(row) + column,
                               .c_row = result_.stride});
  }

 private:
  FloatRows grad_;
  FloatRows input_;
  FloatRows result_;
  int64_t outputs_;
  int64_t inputs_;
};

// Makes `work(first, rows)` a task for each block of `count` rows.
template <class Work>
auto by_blocks(int64_t count, Work work) {
  return [=](int64_t block) { work(block * kRowsAtOnce, std::min(kRowsAtOnce, count - block * kRowsAtOnce)); };
}

}  // namespace

bool blocks_suit(const at::Tensor& rows, const LayerWeights& layer) {
  constexpr int64_t kMostWeights = int64_t{1} << 17;
  static const bool has_wide_vectors = at::get_cpu_capability().starts_with("AVX");
  return has_wide_vectors && dense_kernels() != nullptr && kernel_may_read(rows, at::kFloat) &&
         kernel_may_read(layer.weight, at::kFloat) && layer.weight.numel() <= kMostWeights &&
         rows.numel() >= 4 * kRowsAtOnce * rows.size(-1) &&
         (!layer.bias.defined() ||
          (kernel_may_read(layer.bias, at::kFloat) && layer.bias.sizes().equals({layer.weight.size(0)})));
}

at::Tensor blocked_linear(const at::Tensor& input, const LayerWeights& layer) {
  const KernelMark mark("tensordict::matrix_product", 2 * input.numel() * layer.weight.size(0));
  at::Tensor output = empty_rows(input, layer.weight.size(0));
  const FloatRows from(input), to(output);
  const RightFactor factor(layer, true);
  share_out(factor.parts(), [&](int64_t part) { factor.pack(part); });
  share_out(blocks_in(from.count, kRowsAtOnce),
            by_blocks(from.count, [&](int64_t first, int64_t rows) { factor.multiply(from, to, first, rows); }));
  return output;
}

FeedForwardPass blocked_feed_forward(const at::Tensor& input, const LayerWeights& up, const LayerWeights& down,
                                     FusedActivation activation) {
  const FloatRows from(input);
  const int64_t width = up.weight.size(0);
  const KernelMark mark("tensordict::feed_forward", 2 * from.count * (up.weight.numel() + down.weight.numel()));
  FeedForwardPass pass{empty_rows(input, down.weight.size(0)), empty_spaced_rows(from.count, width),
                       empty_spaced_rows(from.count, width)};
  const FloatRows to(pass.output), active(pass.active), slope(pass.slope);
  const RightFactor first_factor(up, true), second_factor(down, true);
  share_out(first_factor.parts() + second_factor.parts(), [&](int64_t part) {
    part < first_factor.parts() ? first_factor.pack(part) : second_factor.pack(part - first_factor.parts());
  });
  const auto with_slope = pointwise_kernels()->with_slope;
  share_out(blocks_in(from.count, kRowsAtOnce), by_blocks(from.count, [&](int64_t first, int64_t rows) {
              first_factor.multiply(from, slope, first, rows);
              for (int64_t row = first; row < first + rows; ++row)
                with_slope(forward_pass(activation), slope.row(row), active.row(row), width);
              second_factor.multiply(active, to, first, rows);
            }));
  return pass;
}

LayerGradients blocked_linear_backward(const at::Tensor& grad, const at::Tensor& input, const at::Tensor& weight,
                                       const at::Tensor& slope) {
  if (!input.defined() && !weight.defined()) return {};
  const FloatRows from(grad);
  const int64_t width = (input.defined() ? input : weight).size(-1);
  const KernelMark mark("tensordict::matrix_product",
                        (input.defined() && weight.defined() ? 4 : 2) * grad.numel() * width);
  LayerGradients result;
  std::optional<WeightGradient> weight_gradient;
  std::optional<RightFactor> factor;
  if (input.defined()) {
    result.weight = at::empty({from.columns, width}, at::kFloat);
    weight_gradient.emplace(grad, input, result.weight);
  }
  if (weight.defined()) {
    result.input = slope.defined() ? empty_spaced_rows(from.count, width) : empty_rows(grad, width);
    factor.emplace(LayerWeights{weight}, false);
    share_out(factor->parts(), [&](int64_t part) { factor->pack(part); });
  }
  const FloatRows to(weight.defined() ? result.input : grad), slopes(slope.defined() ? slope : grad);
  const auto pass_back = by_blocks(from.count, [&](int64_t first, int64_t rows) {
    factor->multiply(from, to, first, rows);
    for (int64_t row = first; slope.defined() && row < first + rows; ++row)
      element_kernels()->apply({Formula::Multiply, 0, width}, to.row(row), to.row(row), slopes.row(row), nullptr, 1);
  });
  // The longer tasks go first, so that the threads end together.
  Tasks weight_tasks(weight_gradient ? weight_gradient->parts() : 0);
  Tasks row_tasks(factor ? blocks_in(from.count, kRowsAtOnce) : 0);
  on_each_thread([&](int64_t worker) {
    weight_tasks.take(worker, [&](int64_t part) { weight_gradient->fill(part); });
    row_tasks.take(worker, pass_back);
  });
  return result;
}

}  // namespace tensordict::detail
