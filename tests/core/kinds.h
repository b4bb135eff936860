#pragma once

// Tensordicts of every kind whose leaves all follow from one tensor of ids, which has the batch's shape.
// Whatever is done to such a tensordict can be done to the ids, so a plain tensor is the oracle.

#include <tensordict/core/ops.h>

#include <array>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "support/files.h"

namespace tensordict::testing {

enum class Layout : std::uint8_t { Flat, Nested, Strided, NoEntries };

/// The leaves that the ids stand for, computed with plain tensors. An id of 0 or 1 gives that number everywhere.
std::vector<std::pair<Key, at::Tensor>> leaves_for(const at::Tensor& ids, Layout layout);

/// A Plain tensordict of those leaves.
TensorDict record(const at::Tensor& ids, Layout layout = Layout::Nested);

/// How `td` differs from the record of `ids`; empty if it does not.
std::string difference(const TensorDict& td, const at::Tensor& ids, Layout layout = Layout::Nested);

/// Comparing a difference with this makes a failed check print it.
constexpr std::string_view kNothing;

/// Distinct ids, counting from `first`.
at::Tensor make_ids(at::IntArrayRef shape, int64_t first = 2);

/// The ways to hold a record: each kind, and kinds on top of one another.
constexpr auto kVariants = std::to_array<std::string_view>(
    {"plain", "lazy first", "lazy last", "sub by integer", "sub by tensor", "reshaped", "permuted", "lazy of lazy",
     "lazy of subs", "view of lazy", "sub of lazy", "view of sub", "saved file", "saved folder", "sub of saved"});

struct Subject {
  TensorDict td;
  /// The same values, read from whatever `td` writes to without going through `td`.
  std::function<TensorDict()> behind;
  std::shared_ptr<TempDir> folder{};
};

/// A lazy stack needs a member, so where the batch allows none, the result is Plain.
Subject make_subject(std::string_view variant, const at::Tensor& ids, Layout layout);

}  // namespace tensordict::testing
