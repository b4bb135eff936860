#include <tensordict/core/index/row_kernel.h>
#include <tensordict/core/storage/plain.h>
#include <tensordict/core/support/dtype.h>
#include <tensordict/core/support/memory.h>
#include <tensordict/core/support/shape.h>
#include <tensordict/models/config/support/raw.h>
#include <tensordict/models/rl/column.h>

#include <bit>
#include <cstring>

namespace tensordict::rl::internal {
namespace {

using detail::fail;
using RandomWords = std::array<int64_t, sizeof(Random) / sizeof(int64_t)>;

void check_entry(std::string_view op, const Key& key, const at::Tensor& entry, at::ScalarType dtype,
                 at::IntArrayRef batch, at::IntArrayRef row) {
  if (entry.scalar_type() != dtype) {
    fail<TypeError>(op, ": ", detail::quote_key(key), " is ", detail::dtype_name(entry.scalar_type()), ", expected ",
                    detail::dtype_name(dtype));
  }
  if (!detail::starts_with(entry.sizes(), batch) || entry.sizes().slice(batch.size()) != row) {
    fail<ShapeError>(op, ": ", detail::quote_key(key), " has shape ", entry.sizes(), ", expected ",
                     at::IntArrayRef(detail::concat(batch, row)));
  }
}

}  // namespace

Column::Column(Key name, at::Tensor values)
    : key(std::move(name)),
      tensor(std::move(values)),
      data(detail::bytes_for_writing(tensor)),
      rows(tensor.size(0)),
      width(detail::row_bytes(tensor, 1)) {}

Column::Column(Key name, int64_t count, const Spec& spec)
    : Column(std::move(name), at::zeros(detail::concat(count, spec.shape), spec.dtype)) {}

Spec Column::spec() const { return {.shape = tensor.sizes().slice(1).vec(), .dtype = tensor.scalar_type()}; }

at::Tensor Column::entry_of(std::string_view op, const TensorDict& td, const Key& name, at::IntArrayRef batch) const {
  at::Tensor entry = td.get(name, {});
  if (!entry.defined()) {
    fail<KeyError>(op, ": ", detail::quote_key(name), " is missing",
                   detail::suggest(name.str(), detail::dotted_names(td.keys(Scope::Tensors))));
  }
  check_entry(op, name, entry, tensor.scalar_type(), batch, tensor.sizes().slice(1));
  return entry;
}

void Column::read(const at::Tensor& entry) const {
  if (width == 0) return;
  const bool is_plain = entry.is_cpu() && detail::is_plain_memory(entry);
  if (is_plain && entry.is_contiguous()) {
    std::memmove(data, detail::bytes_of(entry), rows * width);
  } else if (is_plain && entry.dim() == 2 && entry.strides()[1] == 1) {  // as a part of a layer's output
    const int64_t stride = entry.strides()[0] * entry.element_size();
    const std::byte* const first = detail::bytes_of(entry);
    for (int64_t i = 0; i < rows; ++i) std::memmove(data + i * width, first + i * stride, width);
  } else {
    tensor.copy_(entry.detach());
  }
}

void Column::read(std::string_view op, const TensorDict& td, const Key& name) const {
  // An environment's step has several of these, so the usual case takes no handle.
  const detail::PlainStorage* const plain = detail::as_plain(detail::storage_of(td));
  const Value* const value = plain != nullptr ? plain->find_nested(name) : nullptr;
  const bool fits = value != nullptr && value->is_tensor() && value->tensor().dtype() == tensor.dtype() &&
                    value->tensor().sizes() == tensor.sizes();
  fits ? read(value->tensor()) : read(entry_of(op, td, name, rows));
}

std::byte* Column::target_in(std::string_view op, const TensorDict& out) const {
  const at::Tensor entry = entry_of(op, out, key, out.batch_size());
  if (out.kind() != Kind::Plain || !detail::is_raw(entry)) {
    fail<TypeError>(op, ": ", detail::quote_key(key), " must be contiguous, on the CPU, without gradient, and in a ",
                    "Plain tensordict");
  }
  return detail::bytes_for_writing(entry);
}

const Key& instance_key() {
  static const Key kKey{"collector", "instance"};
  return kKey;
}

const Column* find_column(const std::vector<Column>& columns, const Key& key) {
  const auto found = std::ranges::find(columns, key, &Column::key);
  return found == columns.end() ? nullptr : &*found;
}

std::vector<Column> columns_of(const TensorDict& rows) {
  std::vector<Column> columns;
  for (const auto& [key, value] : rows.items(Scope::Tensors)) columns.emplace_back(key, value.tensor());
  return columns;
}

TensorDict share_columns(const std::vector<Column>& columns, int64_t count) {
  TensorDict td({}, {count});
  for (const Column& column : columns) td.set(column.key, column.tensor);
  return td;
}

TensorDict zeros_like_columns(const std::vector<Column>& columns, at::IntArrayRef batch) {
  TensorDict td({}, batch);
  for (const Column& column : columns) {
    td.set(column.key, at::zeros(detail::replace_prefix(column.tensor.sizes(), 1, batch), column.tensor.options()));
  }
  return td;
}

void check_room(double bytes, std::string_view subject) {
  if (bytes >= detail::kBytesWorthChecking) detail::check_memory(bytes, subject);
}

at::Tensor save_random(const Random& random) {
  const auto words = std::bit_cast<RandomWords>(random);
  return at::tensor(at::IntArrayRef(words));
}

Random load_random(const at::Tensor& saved) {
  RandomWords words{};
  check_entry("load_state", "generator", saved, at::kLong, {}, std::ssize(words));
  std::ranges::copy_n(detail::readable(saved, at::kLong).const_data_ptr<int64_t>(), std::ssize(words), words.begin());
  return std::bit_cast<Random>(words);
}

at::Tensor saved_entry(const TensorDict& state, const Key& key, at::ScalarType dtype, at::IntArrayRef shape) {
  const at::Tensor entry = state.get(key);
  check_entry("load_state", key, entry, dtype, {}, shape);
  return detail::as_raw(entry);
}

namespace {

int64_t total_length(const at::Tensor& lengths) {
  if (lengths.min().item<int64_t>() < 0) detail::fail<Error>("load_state: an episode has a negative length");
  return lengths.sum().item<int64_t>();
}

}  // namespace

SavedEpisodes::SavedEpisodes(const TensorDict& state, int64_t count, at::ScalarType action_dtype, int64_t action_width)
    : seeds("seeds", saved_entry(state, "seeds", at::kLong, count)),
      lengths("lengths", saved_entry(state, "lengths", at::kLong, count)),
      actions("actions", saved_entry(state, "actions", action_dtype, {total_length(lengths.tensor), action_width})) {}

}  // namespace tensordict::rl::internal
