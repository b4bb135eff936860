// Operations that rearrange or cut the batch.

#include <tensordict/core/storage/derived.h>
#include <tensordict/core/storage/uneven.h>

#include <c10/util/accumulate.h>

#include <numeric>

namespace tensordict {

using namespace detail;

namespace {

/// `wanted` with its -1 resolved, so that it has as many elements as `batch`.
Shape infer_shape(std::string_view op, at::IntArrayRef batch, at::IntArrayRef wanted) {
  Shape shape(wanted);
  auto* const free = std::ranges::find(shape, -1);
  if (free != shape.end()) *free = 1;
  check_batch_size(op, shape);
  const int64_t total = c10::multiply_integers(batch);
  const int64_t known = c10::multiply_integers(shape);
  if (free == shape.end() ? known != total : known == 0 || total % known != 0) {
    fail<ShapeError>(op, ": batch size ", batch, " cannot become ", wanted);
  }
  if (free != shape.end()) *free = total / known;
  return shape;
}

/// `batch` with the dimensions from `first` to `last` replaced by `sizes`.
Shape splice(at::IntArrayRef batch, int64_t first, int64_t last, at::IntArrayRef sizes) {
  return concat(batch.slice(0, first), replace_prefix(batch, last + 1, sizes));
}

/// Only a batch that keeps its shape keeps its names.
Origins reshaped_origins(at::IntArrayRef from, at::IntArrayRef to) {
  return from == to ? spliced_origins(from.size(), 0, 0, 0) : Origins(to.size(), kNewDim);
}

TensorDict reshape_to(const Storage& source, at::IntArrayRef batch, FindOrigins origins) {
  const auto reshape = [&](const at::Tensor& leaf) {
    const Shape sizes = replace_prefix(leaf.sizes(), source.batch().size(), batch);
    return leaf.is_contiguous() ? leaf.view(sizes) : reshape_leaf(leaf, sizes);  // One dispatch fewer.
  };
  return wrap(map_batch(source, batch, reshape, origins));
}

/// A View without those dimensions of length 1 that are from `first` to `last`.
TensorDict squeeze_range(const TensorDict& td, int64_t first, int64_t last) {
  const at::IntArrayRef old = td.batch_size();
  Shape batch;
  Origins origins;
  for (int64_t dim = 0; dim < std::ssize(old); ++dim) {
    if (old[dim] == 1 && first <= dim && dim <= last) continue;
    batch.push_back(old[dim]);
    origins.push_back(dim);
  }
  return wrap(make_reshaped(Access::storage(td), batch, std::move(origins)));
}

/// As with a tensor, a batch without dimensions accepts 0 and -1.
int64_t wrap_dim_or_scalar(std::string_view op, int64_t dim, at::IntArrayRef batch) {
  return wrap_dim(op, dim, batch, std::max<int64_t>(std::ssize(batch), 1));
}

/// A Sub or a View may copy a whole leaf at each read, so it is read once. The other kinds index for themselves.
StoragePtr for_many_reads(const StoragePtr& storage) {
  return storage->kind() == Kind::Sub || storage->kind() == Kind::View ? Access::storage(wrap(storage).copy())
                                                                       : storage;
}

}  // namespace

TensorDict TensorDict::view(at::IntArrayRef batch_size) const {
  const Shape batch = infer_shape("view", this->batch_size(), batch_size);
  StoragePtr result = make_reshaped(storage_, batch, reshaped_origins(storage_->batch(), batch));
  if (result->shares_memory()) snapshot(*result);  // Reading every leaf checks its strides.
  return wrap(std::move(result));
}

TensorDict TensorDict::permute(at::IntArrayRef dims) const {
  const at::IntArrayRef batch = batch_size();
  Shape order;
  for (const int64_t dim : dims) order.push_back(wrap_dim("permute", dim, batch));
  Shape sorted = order;
  std::ranges::sort(sorted);
  if (sorted.size() != batch.size() || std::ranges::adjacent_find(sorted) != sorted.end()) {
    fail<IndexError>("permute: ", dims, " does not name each dimension of batch size ", batch, " once");
  }
  return wrap(make_permuted(storage_, order));
}

TensorDict TensorDict::transpose(int64_t dim0, int64_t dim1) const {
  const at::IntArrayRef batch = batch_size();
  dim0 = wrap_dim_or_scalar("transpose", dim0, batch);
  dim1 = wrap_dim_or_scalar("transpose", dim1, batch);
  Shape order(batch.size());
  std::iota(order.begin(), order.end(), 0);
  if (dim0 != dim1) std::swap(order[dim0], order[dim1]);
  return wrap(make_permuted(storage_, order));
}

TensorDict TensorDict::squeeze() const { return squeeze_range(*this, 0, dim() - 1); }

TensorDict TensorDict::squeeze(int64_t dim) const {
  dim = wrap_dim_or_scalar("squeeze", dim, batch_size());
  return squeeze_range(*this, dim, dim);
}

TensorDict TensorDict::unsqueeze(int64_t dim) const {
  const at::IntArrayRef batch = batch_size();
  dim = wrap_dim("unsqueeze", dim, batch, std::ssize(batch) + 1);
  return wrap(make_reshaped(storage_, splice(batch, dim, dim - 1, {1}), spliced_origins(batch.size(), dim, 0, 1)));
}

TensorDict TensorDict::reshape(at::IntArrayRef batch_size) const {
  const at::IntArrayRef old = this->batch_size();
  const Shape batch = infer_shape("reshape", old, batch_size);
  return reshape_to(*storage_, batch, [&] { return reshaped_origins(old, batch); });
}

TensorDict TensorDict::flatten(int64_t start_dim, int64_t end_dim) const {
  const at::IntArrayRef batch = batch_size();
  const int64_t first = wrap_dim_or_scalar("flatten", start_dim, batch);
  const int64_t last = wrap_dim_or_scalar("flatten", end_dim, batch);
  if (first > last) fail<IndexError>("flatten: dimension ", start_dim, " comes after dimension ", end_dim);
  if (batch.empty()) return reshape({1});
  const at::IntArrayRef joined = batch.slice(first, last - first + 1);
  return reshape_to(*storage_, splice(batch, first, last, {c10::multiply_integers(joined)}),
                    [&] { return spliced_origins(batch.size(), first, joined.size(), 1); });
}

TensorDict TensorDict::unflatten(int64_t dim, at::IntArrayRef sizes) const {
  const at::IntArrayRef batch = batch_size();
  dim = wrap_dim("unflatten", dim, batch);
  if (sizes.empty()) fail<ShapeError>("unflatten: at least one size is needed");
  const Shape result = splice(batch, dim, dim, infer_shape("unflatten", batch.slice(dim, 1), sizes));
  check_batch_size("unflatten", result);
  // As in Python, the name goes to the last of the new dimensions.
  return reshape_to(*storage_, result, [&] { return spliced_origins(batch.size(), dim, 0, sizes.size() - 1); });
}

TensorDict TensorDict::expand(at::IntArrayRef batch_size) const {
  const at::IntArrayRef old = this->batch_size();
  Shape batch(batch_size);
  for (std::size_t i = 1; i <= std::min(old.size(), batch.size()); ++i) {
    if (batch[batch.size() - i] == -1) batch[batch.size() - i] = old[old.size() - i];
  }
  check_batch_size("expand", batch);
  if (!broadcasts_to(old, batch)) fail<ShapeError>("expand: batch size ", old, " cannot become ", batch_size);
  return wrap(map_batch(
      *storage_, batch,
      [&](const at::Tensor& leaf) { return leaf.expand(replace_prefix(leaf.sizes(), old.size(), batch)); },
      [&] { return spliced_origins(old.size(), 0, 0, batch.size() - old.size()); }));
}

std::vector<TensorDict> TensorDict::unbind(int64_t dim) const {
  const at::IntArrayRef batch = batch_size();
  dim = wrap_dim("unbind", dim, batch);
  const StoragePtr source = for_many_reads(storage_);
  std::vector<TensorDict> pieces;
  pieces.reserve(batch[dim]);
  for (int64_t i = 0; i < batch[dim]; ++i) {
    pieces.push_back(wrap(source->index(BatchIndex::along(batch, dim, BatchIndex::Step::select(i)))));
  }
  return pieces;
}

std::vector<TensorDict> TensorDict::split(at::IntArrayRef sizes, int64_t dim) const {
  const at::IntArrayRef batch = batch_size();
  dim = wrap_dim("split", dim, batch);
  if (std::ranges::any_of(sizes, [&](int64_t size) { return size < 0 || size > batch[dim]; }) ||
      c10::sum_integers(sizes) != batch[dim]) {
    fail<ShapeError>("split: the sizes ", sizes, " do not add up to dimension ", dim, " of batch size ", batch);
  }
  const StoragePtr source = for_many_reads(storage_);
  std::vector<TensorDict> pieces;
  pieces.reserve(sizes.size());
  int64_t start = 0;
  for (const int64_t size : sizes) {
    pieces.push_back(wrap(source->index(BatchIndex::along(batch, dim, BatchIndex::Step::slice(start, size)))));
    start += size;
  }
  return pieces;
}

std::vector<TensorDict> TensorDict::split(int64_t size, int64_t dim) const {
  const int64_t length = batch_size()[wrap_dim("split", dim, batch_size())];
  if (size < 0 || (size == 0 && length > 0)) fail<ShapeError>("split: the size must be positive, not ", size);
  if (length == 0) return split(at::IntArrayRef(length), dim);
  std::vector<int64_t> sizes(length / size, size);
  if (length % size != 0) sizes.push_back(length % size);
  return split(sizes, dim);
}

std::vector<TensorDict> TensorDict::chunk(int64_t chunks, int64_t dim) const {
  const int64_t length = batch_size()[wrap_dim("chunk", dim, batch_size())];
  if (chunks <= 0) fail<ShapeError>("chunk: the number of chunks must be positive, not ", chunks);
  if (length == 0) return split(std::vector<int64_t>(chunks, 0), dim);
  return split((length - 1) / chunks + 1, dim);
}

}  // namespace tensordict
