#include <tensordict/core/index/batch_index.h>
#include <tensordict/core/index/row_kernel.h>
#include <tensordict/core/index/text_leaf.h>

#include <ATen/ops/arange.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/tensor.h>

#include <cstring>
#include <numeric>
#include <unordered_set>

namespace tensordict::detail {
namespace {

using Type = BatchIndex::Step::Type;

Shape consecutive(int64_t first, std::size_t count) {
  Shape dims(count);
  std::iota(dims.begin(), dims.end(), first);
  return dims;
}

/// Moves `count` neighbouring dimensions from one place to another.
at::Tensor move_dims(const at::Tensor& tensor, int64_t from, int64_t to, std::size_t count) {
  return from == to ? tensor : tensor.movedim(consecutive(from, count), consecutive(to, count));
}

/// ATen's indexing lacks the wide unsigned dtypes, so their bits are moved as signed ones.
at::Tensor indexable(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kUInt16:
      return tensor.view(at::kShort);
    case at::kUInt32:
      return tensor.view(at::kInt);
    case at::kUInt64:
      return tensor.view(at::kLong);
    default:
      return tensor;
  }
}

Rows rows_of(const at::Tensor& rows) { return {rows.const_data_ptr<int64_t>(), rows.numel()}; }

/// The place of each row's last occurrence; undefined if no row repeats.
at::Tensor last_occurrences(Rows rows) {
  std::unordered_set<int64_t> seen;
  std::vector<int64_t> places;
  for (int64_t i = rows.count - 1; i >= 0; --i) {
    if (seen.insert(rows.numbers[i]).second) places.push_back(i);
  }
  return std::ssize(places) == rows.count ? at::Tensor() : at::tensor(places, at::kLong);
}

}  // namespace

BatchIndex::BatchIndex(at::IntArrayRef batch, Steps steps, std::string_view op)
    : source_(batch.begin(), batch.end()), steps_(std::move(steps)) {
  std::size_t dim = 0;
  std::size_t effective = 0;
  for (std::size_t i = 0; i < steps_.size(); ++i) {
    const Step& step = steps_[i];
    const int64_t size = step.consumes_dim() ? batch[dim++] : 1;
    if (step.picks.defined()) {
      picked_dims_.push_back(std::ssize(shape_));
      picked_sizes_.push_back(size);
    }
    if (step.type != Type::Select) shape_.push_back(step.type == Type::Slice ? step.length : size);
    if (step.type != Type::Slice || step.length != size) effective = i + 1;
  }
  shape_.append(batch.begin() + dim, batch.end());
  steps_.erase(steps_.begin() + effective, steps_.end());
  if (!is_basic()) merge_picks(op, Shape(shape_));
}

void BatchIndex::merge_picks(std::string_view op, const Shape& viewed) {
  std::size_t merged = 0;
  for (const Step& step : steps_) {
    if (!step.picks.defined()) continue;
    if (merged > 0 && !at::are_expandable(rows_.sizes(), step.picks.sizes())) {
      fail<IndexError>(op, ": index tensors of shapes ", rows_.sizes(), " and ", step.picks.sizes(),
                       " do not broadcast");
    }
    rows_ = merged == 0 ? step.picks : (rows_ * picked_sizes_[merged] + step.picks).contiguous();
    ++merged;
  }
  // As with tensors, neighbouring picks stay in their place and separated ones go to the front.
  const bool neighbours = picked_dims_.back() - picked_dims_.front() + 1 == std::ssize(picked_dims_);
  rows_at_ = neighbours ? picked_dims_.front() : 0;
  shape_.clear();
  for (int64_t dim = 0; dim < std::ssize(viewed); ++dim) {
    if (std::ranges::find(picked_dims_, dim) == picked_dims_.end()) shape_.push_back(viewed[dim]);
  }
  shape_.insert(shape_.begin() + rows_at_, rows_.sizes().begin(), rows_.sizes().end());
}

BatchIndex BatchIndex::along(at::IntArrayRef batch, int64_t dim, Step step) {
  Steps steps;
  for (int64_t before = 0; before < dim; ++before) steps.push_back(Step::slice(0, batch[before]));
  steps.push_back(std::move(step));
  return BatchIndex(batch, std::move(steps));
}

at::Tensor BatchIndex::view_of(const at::Tensor& leaf) const {
  at::Tensor view;
  int64_t dim = 0;
  for (const Step& step : steps_) {
    const at::Tensor& current = view.defined() ? view : leaf;
    if (step.type == Type::Select) {
      view = current.select(dim, step.start);
      continue;
    }
    if (!step.consumes_dim()) {
      view = current.unsqueeze(dim);
    } else if (step.type == Type::Slice && step.length != current.size(dim)) {
      const int64_t stop = step.length == 0 ? step.start : step.start + (step.length - 1) * step.stride + 1;
      view = current.slice(dim, step.start, stop, step.stride);
    }
    ++dim;
  }
  if (view.defined()) return view;
  return leaf;
}

at::Tensor BatchIndex::picked_first(const at::Tensor& leaf) const {
  if (picked_dims_.back() + 1 == std::ssize(picked_dims_)) return view_of(leaf);
  return view_of(leaf).movedim(picked_dims_, consecutive(0, picked_dims_.size()));
}

c10::List<std::optional<at::Tensor>> BatchIndex::unravel(const at::Tensor& rows) const {
  std::vector<at::Tensor> positions(picked_sizes_.size());
  at::Tensor rest = rows;
  for (std::size_t i = positions.size() - 1; i > 0; --i) {
    positions[i] = rest.remainder(picked_sizes_[i]);
    rest = rest.div(picked_sizes_[i], "floor");
  }
  positions[0] = rest;
  c10::List<std::optional<at::Tensor>> list;
  for (at::Tensor& position : positions) list.push_back(std::move(position));
  return list;
}

at::Tensor BatchIndex::read(const at::Tensor& leaf) const {
  if (is_basic()) return view_of(leaf);
  if (is_text(leaf)) return arrange_texts(leaf, [&](const at::Tensor& positions) { return read(positions); });
  const at::Tensor source = picked_first(leaf);
  const std::size_t picked = picked_dims_.size();
  const Shape sizes = replace_prefix(source.sizes(), picked, rows_.sizes());
  at::Tensor result;
  if (is_raw(source)) {
    result = allocate(sizes, source.scalar_type());
    gather_rows(bytes_for_writing(result), bytes_of(source), row_bytes(source, picked), rows_of(rows_));
  } else if (source.is_meta()) {
    result = source.new_empty(sizes);  // LibTorch has no index_select there.
  } else {
    const at::Tensor bits = indexable(source);
    result =
        picked == 1 ? bits.index_select(0, rows_.view(-1).to(bits.device())).view(sizes) : bits.index(unravel(rows_));
    if (!bits.is_same(source)) result = result.view(source.scalar_type());
  }
  return move_dims(result, 0, rows_at_, rows_.dim());
}

void BatchIndex::write(const at::Tensor& leaf, const at::Tensor& value) const {
  if (is_text(leaf)) return write_texts(leaf, [&](const at::Tensor& positions) { return read(positions); }, value);
  if (is_basic()) {
    const bool one_row = steps_.size() == 1 && steps_[0].type == Type::Select;
    if ((one_row || is_whole()) && value.numel() > 0 && is_raw(leaf) && is_raw(value)) {
      const std::size_t bytes = value.nbytes();
      std::memcpy(bytes_for_writing(leaf) + (one_row ? steps_[0].start * bytes : 0), bytes_of(value), bytes);
    } else {
      view_of(leaf).copy_(value);
    }
    return;
  }
  if (value.numel() == 0 || leaf.is_meta()) return;
  const at::Tensor target = picked_first(leaf);
  at::Tensor source = move_dims(value, rows_at_, 0, rows_.dim());
  if (is_raw(target) && is_raw(source)) {
    scatter_rows(bytes_for_writing(target), bytes_of(source), row_bytes(target, picked_dims_.size()), rows_of(rows_));
    return;
  }
  // ATen leaves open which of two writes to one place wins, and may decide differently for each element.
  at::Tensor rows = rows_.view(-1);
  source = indexable(source).flatten(0, rows_.dim() - 1).to(target.device());
  if (const at::Tensor last = last_occurrences(rows_of(rows)); last.defined()) {
    rows = rows.index_select(0, last);
    source = source.index_select(0, last.to(source.device()));
  }
  indexable(target).index_put_(unravel(rows), source);
}

void BatchIndex::fill(const at::Tensor& leaf, const at::Scalar& value) const {
  if (is_basic()) {
    view_of(leaf).fill_(value);
  } else if (rows_.numel() > 0 && !leaf.is_meta()) {
    indexable(picked_first(leaf)).index_put_(unravel(rows_), indexable(at::scalar_tensor(value, leaf.options())));
  }
}

std::vector<at::Tensor> coordinates_of(at::IntArrayRef batch) {
  std::vector<at::Tensor> coordinates;
  coordinates.reserve(batch.size());
  for (std::size_t dim = 0; dim < batch.size(); ++dim) {
    Shape line(batch.size(), 1);
    line[dim] = batch[dim];
    coordinates.push_back(at::arange(batch[dim], at::kLong).view(line).expand(batch));
  }
  return coordinates;
}

}  // namespace tensordict::detail
