#pragma once

// What TensorDict::operator[] returns. Every member needs an rvalue, so a proxy that was kept cannot be used.

#include <tensordict/core/tensordict.h>

#include <utility>

namespace tensordict::detail {

// Lets argument-dependent lookup find tensor arithmetic in `td["a"] * 2`.
using at::operator+;
using at::operator-;
using at::operator*;
using at::operator/;

// NOLINTBEGIN(misc-unconventional-assign-operator, performance-noexcept-move-constructor): these assignments write
// into a tensordict, and may throw.
class EntryProxy {
 public:
  EntryProxy(TensorDict owner, Key key) : owner_(std::move(owner)), key_(std::move(key)) {}
  EntryProxy(const EntryProxy&) = delete;

  operator at::Tensor() && { return owner_.get(key_); }
  operator TensorDict() && { return owner_.get_tensordict(key_); }
  operator Value() &&;
  void operator=(const Value& value) && { owner_.set(key_, value); }
  void operator=(EntryProxy&& other) && { owner_.set(key_, std::move(other).operator Value()); }
  EntryProxy operator[](const Key& key) && { return {std::move(owner_), std::move(key_) / key}; }
  void operator[](int64_t) && = delete;

 private:
  TensorDict owner_;
  Key key_;
};

class RowsProxy : public TensorDictOperators {
 public:
  RowsProxy(TensorDict owner, at::indexing::TensorIndex rows) : owner_(std::move(owner)), rows_(std::move(rows)) {}
  RowsProxy(const RowsProxy&) = delete;

  operator TensorDict() && { return owner_.index(rows_); }
  operator Value() && { return owner_.index(rows_); }
  void operator=(const TensorDict& value) && { owner_.index_put_(rows_, value); }
  void operator=(RowsProxy&& other) && { owner_.index_put_(rows_, other.owner_.index(other.rows_)); }
  void operator+=(const Broadcastable& other) && { owner_.sub(rows_) += other; }
  void operator-=(const Broadcastable& other) && { owner_.sub(rows_) -= other; }
  void operator*=(const Broadcastable& other) && { owner_.sub(rows_) *= other; }
  void operator/=(const Broadcastable& other) && { owner_.sub(rows_) /= other; }
  EntryProxy operator[](Key key) && { return {owner_.sub(rows_), std::move(key)}; }
  RowsProxy operator[](int64_t row) && { return {owner_.sub(rows_), row}; }
  RowsProxy operator[](const at::indexing::Slice& rows) && { return {owner_.sub(rows_), rows}; }
  RowsProxy operator[](const at::Tensor& rows) && { return {owner_.sub(rows_), rows}; }

 private:
  TensorDict owner_;
  at::indexing::TensorIndex rows_;
};
// NOLINTEND(misc-unconventional-assign-operator, performance-noexcept-move-constructor)

}  // namespace tensordict::detail

namespace tensordict {

inline Broadcastable::Broadcastable(detail::EntryProxy&& entry) : value_(std::move(entry).operator Value()) {}
inline Broadcastable::Broadcastable(detail::RowsProxy&& rows) : value_(std::move(rows).operator Value()) {}

inline detail::EntryProxy TensorDict::operator[](Key key) const { return {*this, std::move(key)}; }
inline detail::RowsProxy TensorDict::operator[](int64_t row) const { return {*this, row}; }
inline detail::RowsProxy TensorDict::operator[](const at::indexing::Slice& rows) const { return {*this, rows}; }
inline detail::RowsProxy TensorDict::operator[](const at::Tensor& rows) const { return {*this, rows}; }

}  // namespace tensordict
