#include <tensordict/core/tree/state.h>
#include <tensordict/nn/accelerate/placeholder.h>
#include <tensordict/nn/fold/moves.h>
#include <tensordict/nn/simd/elements.h>

#include <ATen/ops/ones.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <cstring>
#include <limits>

namespace tensordict::detail {
namespace {

using torch::autograd::variable_list;

/// Taking rows and summing them are each other's derivatives.
class MoveBackward final : public torch::autograd::Node {
 public:
  MoveBackward(RowIndex index, std::optional<int64_t> taken_from) : index_(std::move(index)), taken_from_(taken_from) {}

  std::string name() const override { return taken_from_ ? "TakeRowsBackward" : "SumRowsBackward"; }

 private:
  variable_list apply(variable_list&& grads) override {
    if (!grads[0].defined()) return variable_list(1);
    return {taken_from_ ? index_.reduce(grads[0], *taken_from_) : index_.take(grads[0])};
  }

  RowIndex index_;
  std::optional<int64_t> taken_from_;  // so many rows
};

at::Tensor with_history(at::Tensor moved, const at::Tensor& source, const RowIndex& index,
                        std::optional<int64_t> taken_from) {
  if (!at::GradMode::is_enabled() || !source.requires_grad()) return moved;
  const auto node = make_node<MoveBackward>(index, taken_from);
  node->add_next_edge(torch::autograd::impl::gradient_edge(source));
  torch::autograd::set_history(moved, node);
  return moved;
}

at::DimVector with_rows(const at::Tensor& like, int64_t rows) {
  at::DimVector sizes(like.sizes());
  sizes[0] = rows;
  return sizes;
}

at::Tensor contiguous_values(const at::Tensor& tensor) {
  return tensor.is_contiguous() ? tensor : tensor.detach().contiguous();
}

}  // namespace

RowIndex::RowIndex(std::span<const int64_t> rows, bool uses_kernels)
    : all_(int64_tensor({rows.data(), rows.size()})), count_(std::ssize(rows)), uses_kernels_(uses_kernels) {}

RowIndex RowIndex::part(int64_t start, int64_t count) const {
  RowIndex some = *this;
  some.start_ += start;
  some.count_ = count;
  return some;
}

bool RowIndex::suits_kernels(const at::Tensor& source) const {
  return uses_kernels_ && source.scalar_type() == at::kFloat && suits_plans(source) && source.numel() > 0 &&
         count_ > 0 && element_kernels() != nullptr;
}

at::Tensor RowIndex::take(const at::Tensor& source) const {
  if (!suits_kernels(source)) return source.index_select(0, on(source.device()));
  const at::Tensor from = contiguous_values(source);
  at::Tensor out = allocate(with_rows(from, count_), at::kFloat);
  gather_rows(static_cast<std::byte*>(out.mutable_data_ptr()), bytes_of(from), row_bytes(from, 1),
              {all_.const_data_ptr<int64_t>() + start_, count_});
  return with_history(std::move(out), source, *this, source.size(0));
}

at::Tensor RowIndex::sum(const at::Tensor& source, int64_t count) const {
  if (!suits_kernels(source))
    return source.new_zeros(with_rows(source, count)).index_add(0, on(source.device()), source);
  const at::Tensor from = contiguous_values(source);
  at::Tensor out = allocate(with_rows(from, count), at::kFloat);
  const int64_t width = from.numel() / count_;
  const int64_t* const rows = all_.const_data_ptr<int64_t>() + start_;
  const float* next = from.const_data_ptr<float>();
  auto* const sums = out.mutable_data_ptr<float>();
  const auto apply = element_kernels()->apply;
  const ElementRows adding{Formula::Add, 1, width};
  std::vector<bool> is_begun(count);
  for (int64_t i = 0; i < count_; ++i, next += width) {
    float* const total = sums + rows[i] * width;
    is_begun[rows[i]] ? apply(adding, total, total, next, nullptr, 1)
                      : void(std::memcpy(total, next, width * sizeof(float)));
    is_begun[rows[i]] = true;
  }
  for (int64_t row = 0; row < count; ++row) {
    if (!is_begun[row]) std::fill_n(sums + row * width, width, 0.0F);
  }
  return with_history(std::move(out), source, *this, std::nullopt);
}

at::Tensor RowIndex::reduce(const at::Tensor& source, int64_t count, Reduce how) const {
  if (how == Reduce::Sum) return sum(source, count);
  at::DimVector column(source.dim(), 1);
  column[0] = count_;
  if (how == Reduce::Mean) {
    // Counted in integers, since a narrow dtype stops counting early.
    return sum(source, count) / sum(at::ones(column, source.options().dtype(at::kLong)), count);
  }
  // ATen's derivative gives the start a share wherever it equals the result, even if it is left out.
  const double start = source.is_floating_point() ? std::numeric_limits<double>::quiet_NaN() : 0;
  return source.new_full(with_rows(source, count), start)
      .scatter_reduce(0, on(source.device()).view(column).expand_as(source), source, "amax", /*include_self=*/false);
}

}  // namespace tensordict::detail
