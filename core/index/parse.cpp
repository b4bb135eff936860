// Turns a user's index into checked steps.

#include <tensordict/core/index/batch_index.h>
#include <tensordict/core/index/row_kernel.h>
#include <tensordict/core/support/dtype.h>

#include <ATen/ops/zeros.h>

namespace tensordict::detail {
namespace {

using at::indexing::TensorIndex;
using Step = BatchIndex::Step;

int64_t dims_consumed(const TensorIndex& item) {
  if (item.is_tensor() && !item.tensor().defined()) fail<TypeError>("an index tensor is undefined");
  if (item.is_tensor()) return item.tensor().scalar_type() == at::kBool ? item.tensor().dim() : 1;
  return item.is_integer() || item.is_slice() ? 1 : 0;
}

class Parser {
 public:
  Parser(std::string_view op, at::IntArrayRef batch) : op_(op), batch_(batch) {}

  BatchIndex::Steps run(Index index) && {
    int64_t consumed = 0;
    for (const TensorIndex& item : index) consumed += dims_consumed(item);
    if (consumed > std::ssize(batch_)) {
      fail<IndexError>(op_, ": the index covers ", consumed, " dimensions, but the batch size is ", batch_,
                       "; feature dimensions are out of reach");
    }
    bool had_ellipsis = false;
    for (const TensorIndex& item : index) {
      if (item.is_integer()) {
        add(Step::select(wrap(item.integer().expect_int())));
      } else if (item.is_slice()) {
        add_slice(item.slice());
      } else if (item.is_none()) {
        add({Step::Type::NewAxis});
      } else if (item.is_boolean()) {
        add_flag(item.boolean());
      } else if (item.is_tensor()) {
        add_tensor(item.tensor());
      } else {
        if (std::exchange(had_ellipsis, true)) fail<IndexError>(op_, ": an index can have only one ellipsis");
        for (int64_t i = consumed; i < std::ssize(batch_); ++i) add(Step::slice(0, batch_[dim_]));
      }
    }
    return std::move(steps_);
  }

 private:
  void add(Step step) {
    if (step.consumes_dim()) ++dim_;
    steps_.push_back(std::move(step));
  }

  int64_t wrap(int64_t position) const {
    const int64_t size = batch_[dim_];
    if (position < -size || position >= size) {
      fail<IndexError>(op_, ": index ", position, " is out of range for dimension ", dim_, " of batch size ", batch_);
    }
    return position < 0 ? position + size : position;
  }

  void add_slice(const at::indexing::Slice& slice) {
    const int64_t size = batch_[dim_];
    const int64_t stride = slice.step().expect_int();
    if (stride <= 0) fail<IndexError>(op_, ": a slice's step must be positive, not ", stride);
    const auto clamp = [size](int64_t bound) { return std::clamp<int64_t>(bound < 0 ? bound + size : bound, 0, size); };
    const int64_t start = clamp(slice.start().expect_int());
    const int64_t stop = clamp(slice.stop().expect_int());
    const int64_t length = stop > start ? (stop - start - 1) / stride + 1 : 0;
    add({Step::Type::Slice, start, length, length > 1 ? stride : 1});
  }

  void add_flag(bool flag) { add({Step::Type::PickNewAxis, 0, 1, 1, at::zeros({flag ? 1 : 0}, at::kLong)}); }

  void add_mask(const at::Tensor& mask) {
    if (mask.dim() == 0) return add_flag(mask.item<bool>());
    if (!starts_with(batch_.slice(dim_), mask.sizes())) {
      fail<IndexError>(op_, ": a mask of shape ", mask.sizes(), " does not match batch size ", batch_,
                       " from dimension ", dim_);
    }
    for (const at::Tensor& positions : mask.nonzero().cpu().unbind(1)) {
      add({.type = Step::Type::Pick, .picks = positions.contiguous(), .is_mask = true});
    }
  }

  void add_tensor(const at::Tensor& tensor) {
    if (tensor.is_meta()) fail<TypeError>(op_, ": an index tensor on the meta device has no values");
    const at::ScalarType dtype = tensor.scalar_type();
    if (dtype == at::kBool) return add_mask(tensor);
    if (dtype != at::kLong && dtype != at::kInt) {
      fail<TypeError>(op_, ": an index tensor must be int64, int32 or bool, not ", dtype_name(dtype));
    }
    if (tensor.dim() == 0) return add(Step::select(wrap(tensor.item<int64_t>())));
    const at::Tensor given = as_raw(dtype == at::kLong ? tensor : tensor.to(at::kLong));
    const at::Tensor picks = allocate(given.sizes(), at::kLong);
    const auto* first = given.const_data_ptr<int64_t>();
    std::transform(first, first + given.numel(), picks.data_ptr<int64_t>(), [this](int64_t at) { return wrap(at); });
    add(Step::pick(picks));
  }

  std::string_view op_;
  at::IntArrayRef batch_;
  std::size_t dim_ = 0;
  BatchIndex::Steps steps_;
};

}  // namespace

BatchIndex BatchIndex::parse(std::string_view op, at::IntArrayRef batch, Index index) {
  return BatchIndex(batch, Parser(op, batch).run(index), op);
}

}  // namespace tensordict::detail
