// Reading an entry whose shape differs among the members of a lazy stack.

#include <tensordict/core/storage/lazy_stack.h>
#include <tensordict/core/storage/uneven.h>
#include <tensordict/core/support/dtype.h>

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/stack.h>

namespace tensordict {

using namespace detail;

std::vector<at::Tensor> TensorDict::get_list(const Key& key) const {
  if (!contains(key)) fail_missing("get_list", *storage_, key);
  if (dim() == 0) fail<ShapeError>("get_list: batch size [] has no rows");
  const LazyStackStorage* const stack = as_lazy_stack(*storage_);
  const int64_t along = stack != nullptr ? stack->stack_dim() : 0;
  if (stack == nullptr && is_even(*this)) return get(key).unbind(along);
  std::vector<at::Tensor> tensors;
  for (const TensorDict& member : unbind(along)) tensors.push_back(member.get(key));
  return tensors;
}

at::Tensor TensorDict::get_padded(const Key& key, const at::Scalar& value) const {
  if (!contains(key)) fail_missing("get_padded", *storage_, key);
  const std::optional<int64_t> across = uneven_dim(*this);
  if (!across) return get(key);
  std::vector<at::Tensor> tensors;
  for (const TensorDict& member : unbind(*across)) tensors.push_back(member.get_padded(key, value));
  const Context context("get_padded");
  Shape largest(tensors[0].sizes());
  for (const at::Tensor& tensor : tensors) {
    if (tensor.dim() != std::ssize(largest)) {
      fail<ShapeError>(context.at(key.str()), " has shape ", tensors[0].sizes(), " in one member and ", tensor.sizes(),
                       " in another, and padding adds no dimensions");
    }
    for (int64_t d = 0; d < tensor.dim(); ++d) largest[d] = std::max(largest[d], tensor.size(d));
  }
  check_holds(context, key.str(), tensors[0].scalar_type(), value);
  for (at::Tensor& tensor : tensors) {
    Shape widths;
    for (int64_t d = tensor.dim() - 1; d >= 0; --d) widths.append({0, largest[d] - tensor.size(d)});
    if (tensor.sizes() != at::IntArrayRef(largest)) tensor = at::constant_pad_nd(tensor, widths, value);
  }
  check_alike(context, key.str(), tensors, -1);
  return at::stack(tensors, *across);
}

}  // namespace tensordict
