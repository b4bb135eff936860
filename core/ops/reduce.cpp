// Operations that reduce a batch dimension.

#include <tensordict/core/storage/uneven.h>

namespace tensordict {

using namespace detail;

namespace {

using LeafReduction = c10::function_ref<at::Tensor(const at::Tensor& leaf, int64_t dim)>;

/// A text stays where it is the same all along `dim`. Elsewhere the result is empty.
at::Tensor common_texts(const at::Tensor& leaf, int64_t dim, bool keepdim) {
  Shape sizes(leaf.sizes());
  const int64_t length = std::exchange(sizes[dim], 1);
  if (!keepdim) sizes.erase(sizes.begin() + dim);
  if (length == 0) return empty_texts(sizes);
  const std::vector<std::string> all = read_texts(leaf.movedim(dim, -1));
  std::vector<std::string> common;
  for (auto run = all.begin(); run != all.end(); run += length) {
    common.push_back(std::count(run, run + length, *run) == length ? *run : std::string());
  }
  return make_texts(to_cells(std::move(common)), sizes);
}

TensorDict reduce_dim(std::string_view op, const TensorDict& td, int64_t dim, bool keepdim, LeafReduction reduce) {
  Shape batch(td.batch_size());
  dim = wrap_dim(op, dim, batch);
  batch[dim] = 1;
  if (!keepdim) batch.erase(batch.begin() + dim);
  const auto origins = [&] { return spliced_origins(td.dim(), dim, keepdim ? 0 : 1, 0); };
  std::optional<int64_t> across = uneven_dim(td);
  // The members along `dim` may differ only within themselves.
  if (across == dim && td.dim() > 1) across = dim == 0 ? 1 : 0;
  if (across && *across != dim) {
    std::vector<TensorDict> members = td.unbind(*across);
    for (TensorDict& member : members) member = reduce_dim(op, member, dim > *across ? dim - 1 : dim, keepdim, reduce);
    return with_names(restack(members, dim < *across && !keepdim ? *across - 1 : *across), td, origins());
  }
  Context context(op);
  const auto reduce_leaf = [&](const std::string& name, at::TensorList leaf) {
    if (is_text(leaf[0])) return common_texts(leaf[0], dim, keepdim);
    return for_leaf(context, name, leaf[0], [&] { return reduce(leaf[0], dim); });
  };
  return wrap(zip_leaves(context, td, batch, reduce_leaf, origins));
}

void check_has_rows(std::string_view op, const TensorDict& td, int64_t dim) {
  if (td.batch_size()[wrap_dim(op, dim, td.batch_size())] == 0) {
    fail<ShapeError>(op, ": dimension ", dim, " of batch size ", td.batch_size(), " is empty");
  }
}

}  // namespace

TensorDict TensorDict::sum(int64_t dim, bool keepdim) const {
  return reduce_dim("sum", *this, dim, keepdim,
                    [&](const at::Tensor& leaf, int64_t along) { return leaf.sum(along, keepdim); });
}

TensorDict TensorDict::mean(int64_t dim, bool keepdim) const {
  return reduce_dim("mean", *this, dim, keepdim,
                    [&](const at::Tensor& leaf, int64_t along) { return leaf.mean(along, keepdim); });
}

TensorDict TensorDict::std(int64_t dim, bool unbiased, bool keepdim) const {
  return reduce_dim("std", *this, dim, keepdim,
                    [&](const at::Tensor& leaf, int64_t along) { return leaf.std(along, unbiased, keepdim); });
}

TensorDict TensorDict::amin(int64_t dim, bool keepdim) const {
  check_has_rows("amin", *this, dim);
  return reduce_dim("amin", *this, dim, keepdim,
                    [&](const at::Tensor& leaf, int64_t along) { return leaf.amin(along, keepdim); });
}

TensorDict TensorDict::amax(int64_t dim, bool keepdim) const {
  check_has_rows("amax", *this, dim);
  return reduce_dim("amax", *this, dim, keepdim,
                    [&](const at::Tensor& leaf, int64_t along) { return leaf.amax(along, keepdim); });
}

}  // namespace tensordict
