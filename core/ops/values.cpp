// Operations that compute on, copy, move or compare the leaves.

#include <tensordict/core/ops.h>
#include <tensordict/core/storage/uneven.h>
#include <tensordict/core/support/device.h>
#include <tensordict/core/support/dtype.h>

namespace tensordict {

using namespace detail;

namespace {

/// Checks what a user's function returned, and drops a device that the results have left.
void check_results(Context& context, PlainStorage& level, std::optional<at::Device>& device) {
  for (const auto& [name, value] : level.entries()) {
    check_fits(context, name, value, level.batch());
    if (PlainStorage* child = plain_child(value)) {
      const Context::Descent descent(context, name);
      check_results(context, *child, device);
    } else if (device && !value.is_texts() && !is_on(value.tensor().device(), *device)) {
      device.reset();
    }
  }
  if (!device) level.set_device(std::nullopt);
}

using LeafCall = c10::function_ref<at::Tensor(const Context&, const std::string& name, at::TensorList)>;

TensorDict apply_at_keys(std::string_view op, const std::vector<TensorDict>& inputs, at::IntArrayRef batch,
                         LeafCall function) {
  check_batch_size(op, batch);
  if (!all_even(inputs) &&
      std::ranges::all_of(inputs, [&](const TensorDict& td) { return td.batch_size() == batch; })) {
    return map_parts(inputs, [&](c10::ArrayRef<TensorDict> parts) {
      return apply_at_keys(op, parts.vec(), parts[0].batch_size(), function);
    });
  }
  // The function may change the inputs' structure, so it runs over snapshots.
  std::vector<TensorDict> sources;
  sources.reserve(inputs.size());
  for (const TensorDict& input : inputs) sources.push_back(input.copy());
  Context context(op);
  PlainPtr result = zip_leaves(context, sources, batch, [&](const std::string& name, at::TensorList leaves) {
    const auto texts = std::ranges::count_if(leaves, is_text);
    if (texts == 0) return function(context, name, leaves);
    if (texts < std::ssize(leaves)) fail<TypeError>(context.at(name), " holds texts in only some of the tensordicts");
    return clone_leaf(leaves[0]);
  });
  std::optional<at::Device> device = result->device();
  check_results(context, *result, device);
  return wrap(std::move(result));
}

TensorDict apply_all(std::string_view op, const std::vector<TensorDict>& inputs, at::IntArrayRef batch,
                     const TensorDict::NaryFunction& function) {
  return apply_at_keys(op, inputs, batch,
                       [&](const Context&, const std::string&, at::TensorList leaves) { return function(leaves); });
}

std::vector<TensorDict> prepend(const TensorDict& first, c10::ArrayRef<TensorDict> others) {
  std::vector<TensorDict> all{first};
  all.insert(all.end(), others.begin(), others.end());
  return all;
}

TensorDict::NaryFunction on_list(const TensorDict::UnaryFunction& function) {
  return [&function](at::TensorList leaves) { return function(leaves[0]); };
}

TensorDict::NaryFunction on_list(const TensorDict::BinaryFunction& function) {
  return [&function](at::TensorList leaves) { return function(leaves[0], leaves[1]); };
}

void set_devices(PlainStorage& level, at::Device device) {
  level.set_device(device);
  for (const auto& entry : level.entries()) {
    if (PlainStorage* child = plain_child(entry.value)) set_devices(*child, device);
  }
}

/// Takes them out of a result that nobody else holds.
TensorDict without_texts(const TensorDict& td) {
  for_each_part(td, [](c10::ArrayRef<TensorDict> parts) {
    TensorDict part = parts[0];
    for (const Key& key : text_keys(storage_of(part))) part.erase(key);
  });
  return td;
}

/// `function` of each tensor, which keeps its shape.
TensorDict map_values(const TensorDict& td, LeafFunction function) {
  if (!is_even(td)) return map_parts(td, [&](const TensorDict& part) { return map_values(part, function); });
  return wrap(map_leaves(storage_of(td), td.batch_size(),
                         [&](const at::Tensor& leaf) { return is_text(leaf) ? leaf : function(leaf); }));
}

using Comparison = c10::function_ref<bool(const at::Tensor&, const at::Tensor&)>;

bool compare(const Storage& a, const Storage& b, Comparison same_values) {
  if (a.batch() != b.batch()) return false;
  if (!is_even(a) || !is_even(b)) {
    bool same = true;
    for_each_part({wrap(borrow(a)).copy(), wrap(borrow(b)).copy()}, [&](c10::ArrayRef<TensorDict> pair) {
      same = same && compare(storage_of(pair[0]), storage_of(pair[1]), same_values);
    });
    return same;
  }
  const std::vector<std::string> names = a.names();
  if (names.size() != b.names().size()) return false;
  return std::ranges::all_of(names, [&](const std::string& name) {
    if (const StoragePtr child = a.child(name)) {
      const StoragePtr other = b.child(name);
      return other && compare(*child, *other, same_values);
    }
    const at::Tensor x = a.read(name);
    const at::Tensor y = b.read(name);
    if (!y.defined() || x.scalar_type() != y.scalar_type() || x.sizes() != y.sizes()) return false;
    if (is_text(x)) return read_texts(x) == read_texts(y);
    if (x.is_meta() || y.is_meta())
      fail<TypeError>(quote(name), " is on the meta device, and has no values to compare");
    return same_values(x, y.to(x.device()));
  });
}

}  // namespace

TensorDict TensorDict::apply(const UnaryFunction& function) const { return apply(function, batch_size()); }

TensorDict TensorDict::apply(const UnaryFunction& function, at::IntArrayRef batch_size) const {
  return apply_all("apply", {*this}, batch_size, on_list(function));
}

TensorDict TensorDict::apply(const TensorDict& other, const BinaryFunction& function) const {
  return apply(c10::ArrayRef(other), on_list(function));
}

TensorDict TensorDict::apply(c10::ArrayRef<TensorDict> others, const NaryFunction& function) const {
  return apply_all("apply", prepend(*this, others), batch_size(), function);
}

TensorDict TensorDict::named_apply(const NamedFunction& function) const {
  return apply_at_keys("named_apply", {*this}, batch_size(),
                       [&](const Context& context, const std::string& name, at::TensorList leaves) {
                         return function(context.key(name), leaves[0]);
                       });
}

TensorDict zeros_like(const TensorDict& td) {
  return td.apply([](const at::Tensor& leaf) { return blank_leaf(leaf, leaf.sizes()); });
}

at::Tensor expand_as_right(const at::Tensor& tensor, const at::Tensor& like) {
  if (tensor.dim() > like.dim() || !broadcasts_to(tensor.sizes(), like.sizes().slice(0, tensor.dim()))) {
    fail<ShapeError>("expand_as_right: shape ", tensor.sizes(), " is not the start of ", like.sizes());
  }
  return tensor.view(concat(tensor.sizes(), Shape(like.dim() - tensor.dim(), 1))).expand(like.sizes());
}

TensorDict& TensorDict::apply_(const UnaryFunction& function) {
  return apply_(c10::ArrayRef<TensorDict>(), on_list(function));
}

TensorDict& TensorDict::apply_(const TensorDict& other, const BinaryFunction& function) {
  return apply_(c10::ArrayRef(other), on_list(function));
}

TensorDict& TensorDict::apply_(c10::ArrayRef<TensorDict> others, const NaryFunction& function) {
  const TensorDict results = without_texts(apply_all("apply_", prepend(*this, others), batch_size(), function));
  Transaction tx("apply_", *storage_);
  const BatchIndex all(batch_size());
  write_rows(tx, *storage_, all, storage_of(results), false);
  tx.commit();
  return *this;
}

TensorDict TensorDict::clone() const { return wrap(storage_->clone()); }

TensorDict TensorDict::to_tensordict() const {
  return wrap(map_leaves(*storage_, batch_size(), [](const at::Tensor& leaf) {
    return is_text(leaf) ? clone_leaf(leaf) : leaf.clone(at::MemoryFormat::Contiguous);
  }));
}

TensorDict TensorDict::contiguous() const {
  return wrap(map_leaves(*storage_, batch_size(), [](const at::Tensor& leaf) {
    return is_text(leaf) && !leaf.is_contiguous() ? clone_leaf(leaf) : leaf.contiguous();
  }));
}

TensorDict TensorDict::detach() const {
  return map_values(*this, [](const at::Tensor& leaf) { return leaf.detach(); });
}

TensorDict TensorDict::to(at::Device device, bool non_blocking) const {
  check_available("to", device);
  if (!is_even(*this)) return map_parts(*this, [&](const TensorDict& part) { return part.to(device, non_blocking); });
  Context context("to");
  PlainPtr result = zip_leaves(context, {*this}, batch_size(), [&](const std::string& name, at::TensorList leaf) {
    return move_leaf(context, name, leaf[0], device, non_blocking);
  });
  set_devices(*result, device);
  return wrap(std::move(result));
}

TensorDict TensorDict::to(at::ScalarType dtype) const {
  if (!at::isFloatingType(dtype)) {
    fail<TypeError>("to: only floating-point leaves are cast, and ", dtype_name(dtype),
                    " is not a floating-point dtype; use apply");
  }
  return map_values(*this, [&](const at::Tensor& leaf) { return leaf.is_floating_point() ? leaf.to(dtype) : leaf; });
}

TensorDict TensorDict::pin_memory() const {
  check_available("pin_memory", at::kCUDA);
  return map_values(*this, [](const at::Tensor& leaf) { return leaf.pin_memory(); });
}

bool equal(const TensorDict& a, const TensorDict& b) {
  return compare(storage_of(a), storage_of(b), [](const at::Tensor& x, const at::Tensor& y) { return x.equal(y); });
}

bool allclose(const TensorDict& a, const TensorDict& b, double rtol, double atol, bool equal_nan) {
  return compare(storage_of(a), storage_of(b), [&](const at::Tensor& x, const at::Tensor& y) {
    return x.is_floating_point() || x.is_complex() ? x.allclose(y, rtol, atol, equal_nan) : x.equal(y);
  });
}

}  // namespace tensordict
