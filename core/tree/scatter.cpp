// Writing into the nodes of a tree.

#include <tensordict/core/support/dtype.h>
#include <tensordict/core/tree/state.h>

#include <ATen/Dispatch.h>

namespace tensordict {

using namespace detail;

namespace {

bool has_kernel(at::ScalarType dtype) {
  return at::isIntegralType(dtype, false) ? !c10::isBarebonesUnsignedType(dtype)
                                          : dtype == at::kFloat || dtype == at::kDouble;
}

bool can_add(at::ScalarType dtype) {
  return has_kernel(dtype) || dtype == at::kHalf || dtype == at::kBFloat16 || dtype == at::kComplexFloat ||
         dtype == at::kComplexDouble;
}

template <class T>
void add_rows(const at::Tensor& field, const at::Tensor& addend, c10::ArrayRef<int64_t> rows) {
  const int64_t width = field.numel() / field.size(0);
  T* target = reinterpret_cast<T*>(bytes_for_writing(field));
  const T* from = addend.const_data_ptr<T>();
  for (const int64_t row : rows) {
    for (T* to = target + row * width; to != target + (row + 1) * width; ++to, ++from) {
      if constexpr (std::is_integral_v<T>) {
        __builtin_add_overflow(*to, *from, to);  // Wraps around, as tensors do.
      } else {
        *to += *from;
      }
    }
  }
}

struct Addition {
  at::Tensor field;
  at::Tensor addend;  // [*ids.shape, *field]
};

void plan_additions(Context& context, const PlainStorage& fields, const PlainStorage& values, at::IntArrayRef shape,
                    std::vector<Addition>& plan) {
  for (const auto& [name, value] : values.entries()) {
    const Value& field = *fields.find(name);
    if (!value.is_leaf()) {
      const Context::Descent descent(context, name);
      plan_additions(context, *plain_child(field), *plain_child(value), shape, plan);
      continue;
    }
    const at::Tensor& target = Access::tensor(field);
    if (!can_add(target.scalar_type())) {
      fail<TypeError>(context.at(name), " is ", dtype_name(target.scalar_type()), ", which cannot be added to");
    }
    const Shape sizes = replace_prefix(target.sizes(), 1, shape);
    at::Tensor addend = value.tensor().requires_grad() ? value.tensor().detach() : value.tensor();
    while (addend.dim() > std::ssize(sizes)) addend = addend.squeeze(0);
    if (addend.sizes() != at::IntArrayRef(sizes)) addend = addend.expand(sizes);
    plan.push_back({target, addend.contiguous()});
  }
}

/// Adding to one field would otherwise change what is then added to another.
void copy_addends_held_by_fields(std::vector<Addition>& plan) {
  c10::SmallVector<const void*, 8> fields;
  for (const Addition& addition : plan) fields.push_back(addition.field.storage().unsafeGetStorageImpl());
  std::ranges::sort(fields);
  for (Addition& addition : plan) {
    const void* memory = addition.addend.storage().unsafeGetStorageImpl();
    if (std::ranges::binary_search(fields, memory)) addition.addend = addition.addend.clone();
  }
}

}  // namespace

Tree& Tree::scatter_(const at::Tensor& ids, const TensorDict& values) {
  Transaction tx("scatter_");
  const BatchIndex index = Ids(tx.op(), ids, *state_).index(*state_);
  write_rows(tx, *state_->source, index, storage_of(values), false);
  tx.commit();
  return *this;
}

Tree& Tree::scatter_add_(const at::Tensor& ids, const TensorDict& values) {
  // A write that is never committed checks the keys, dtypes and shapes.
  Transaction trial("scatter_add_");
  const Ids nodes(trial.op(), ids, *state_);
  const BatchIndex index = nodes.index(*state_);
  const PlainPtr addends = as_plain_or_snapshot(values);
  write_rows(trial, *state_->source, index, *addends, false);

  std::vector<Addition> plan;
  plan_additions(trial, *state_->source, *addends, nodes.shape(), plan);
  copy_addends_held_by_fields(plan);
  const at::Tensor rows = nodes.row_tensor();
  const c10::ArrayRef<int64_t> row_list(rows.const_data_ptr<int64_t>(), nodes.list().size());
  for (const Addition& addition : plan) {
    const at::Tensor& field = addition.field;
    if (is_raw(field) && is_raw(addition.addend) && has_kernel(field.scalar_type())) {
      AT_DISPATCH_ALL_TYPES(field.scalar_type(), "scatter_add_",
                            [&] { add_rows<scalar_t>(field, addition.addend, row_list); });
    } else {
      const Shape sizes = replace_prefix(field.sizes(), 1, rows.sizes());
      field.index_add_(0, rows.to(field.device()), addition.addend.view(sizes).to(field.device()));
    }
  }
  return *this;
}

}  // namespace tensordict
