#include <tensordict/core/index/row_kernel.h>
#include <tensordict/models/rl/agents/row_picker.h>

namespace tensordict::detail {

RowPicker::RowPicker(const TensorDict& rows) {
  for (const auto& [key, value] : rows.items(Scope::Leaves)) columns_.emplace_back(key, value.tensor());
}

const TensorDict& RowPicker::pick(std::span<const int64_t> places) {
  const auto count = std::ssize(places);
  auto found = batches_.find(count);
  if (found == batches_.end()) {
    std::vector<rl::internal::Column> columns;
    columns.reserve(columns_.size());
    for (const rl::internal::Column& column : columns_) columns.emplace_back(column.key, count, column.spec());
    found = batches_.emplace(count, Batch{columns, rl::internal::share_columns(columns, count)}).first;
  }
  for (std::size_t k = 0; k < columns_.size(); ++k) {
    gather_rows(bytes_for_writing(found->second.columns[k].tensor), columns_[k].data, columns_[k].width,
                {places.data(), count});
  }
  return found->second.td;
}

}  // namespace tensordict::detail
