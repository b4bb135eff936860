#include <tensordict/models/config/pipeline/steps.h>
#include <tensordict/models/data/stored_rows.h>

#include <limits>

namespace tensordict::detail {

StoredRows::StoredRows(TensorDict rows) : rows_(std::move(rows)), specs_(specs_of(rows_)) {}

TensorDict StoredRows::take(const at::Tensor& positions) const {
  // Indexing by a tensor copies, so a module that works in place cannot change the data.
  TensorDict batch = rows_.index({positions});
  if (!converts_) return batch;
  batch = batch.to_tensordict();
  for (const auto& [key, spec] : specs_) batch.set(key, batch.get(key).to(spec.dtype));
  return batch;
}

void StoredRows::convert_to(const Specs& wanted) {
  for (auto& [key, spec] : specs_) {
    const auto found = wanted.find(key);
    if (found == wanted.end() || !at::isFloatingType(spec.dtype) || !at::isFloatingType(found->second.dtype)) continue;
    converts_ |= std::exchange(spec.dtype, found->second.dtype) != found->second.dtype;
  }
}

Specs StoredRows::usual_specs(Specs specs) const {
  for (auto& [key, spec] : specs) {
    if (at::isFloatingType(spec.dtype)) spec.dtype = at::kFloat;
    if (!at::isIntegralType(spec.dtype, /*includeBool=*/false) || spec.classes > 0 || !specs_.contains(key)) continue;
    const at::Tensor values = rows_.get(key);
    if (values.numel() == 0 || values.is_floating_point()) continue;
    // ATen cannot compare its wider unsigned types.
    const auto [least, most] =
        (at::isBarebonesUnsignedType(values.scalar_type()) ? values.to(at::kLong) : values).aminmax();
    if (least.item<int64_t>() >= 0 && most.item<int64_t>() < std::numeric_limits<int64_t>::max()) {
      spec.classes = most.item<int64_t>() + 1;
    }
  }
  return specs;
}

}  // namespace tensordict::detail
