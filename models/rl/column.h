#pragma once

// Leaves as plain memory, since a step of a small task costs less than one call of ATen.

#include <tensordict/core/tensordict.h>
#include <tensordict/models/config/source.h>
#include <tensordict/models/rl/random.h>

#include <cstddef>
#include <span>
#include <string_view>

namespace tensordict::rl::internal {

/// A raw CPU tensor of rows, under a key. A copy shares the memory.
struct Column {
  /// Shares `values`, which is raw.
  Column(Key name, at::Tensor values);
  /// Zeros.
  Column(Key name, int64_t count, const Spec& spec);

  template <class T>
  std::span<T> all() const {
    return {reinterpret_cast<T*>(data), static_cast<std::size_t>(rows * width) / sizeof(T)};
  }
  template <class T>
  std::span<T> row(int64_t index) const {
    return {reinterpret_cast<T*>(data + index * width), static_cast<std::size_t>(width) / sizeof(T)};
  }
  Spec spec() const;

  /// The entry of `td` under `name`. Throws, in the words of `op`, unless it has the batch size `batch` followed by
  /// the shape of a row, and this dtype.
  at::Tensor entry_of(std::string_view op, const TensorDict& td, const Key& name, at::IntArrayRef batch) const;
  /// Copies such an entry, from any device, into all rows.
  void read(const at::Tensor& entry) const;
  void read(std::string_view op, const TensorDict& td, const Key& name) const;
  /// The memory of this column's entry in `out`, which must be that of a Plain tensordict, raw, and fit.
  std::byte* target_in(std::string_view op, const TensorDict& out) const;

  Key key;
  at::Tensor tensor;
  std::byte* data;
  int64_t rows;
  int64_t width;  // of a row, in bytes
};

/// Where collected steps say which instance took them.
const Key& instance_key();

/// Null if none has that key.
const Column* find_column(const std::vector<Column>& columns, const Key& key);
/// The tensors of `rows`, which are raw and shared.
std::vector<Column> columns_of(const TensorDict& rows);
/// A tensordict of batch size [count] that shares the columns.
TensorDict share_columns(const std::vector<Column>& columns, int64_t count);
/// Zeros with the columns' keys and rows, under another batch size.
TensorDict zeros_like_columns(const std::vector<Column>& columns, at::IntArrayRef batch);

/// `check_memory`, for sizes that are worth it.
void check_room(double bytes, std::string_view subject);

// A generator as an entry of a checkpoint.
at::Tensor save_random(const Random& random);
Random load_random(const at::Tensor& saved);

/// An entry of a checkpoint as a raw tensor. Throws unless it has this dtype and shape.
at::Tensor saved_entry(const TensorDict& state, const Key& key, at::ScalarType dtype, at::IntArrayRef shape);

/// The running episodes of a checkpoint: each instance's seed and length, and the actions of one after another's.
struct SavedEpisodes {
  SavedEpisodes(const TensorDict& state, int64_t count, at::ScalarType action_dtype, int64_t action_width);

  Column seeds;
  Column lengths;
  Column actions;
};

}  // namespace tensordict::rl::internal
