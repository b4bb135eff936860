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

/// In the last two, an element's keys or its shapes depend on its sort, so a record of several sorts is a lazy stack.
enum class Layout : std::uint8_t { Flat, Nested, Strided, NoEntries, OwnKeys, OwnShapes };

inline bool is_uneven(Layout layout) { return layout == Layout::OwnKeys || layout == Layout::OwnShapes; }

/// An id's sort is the number of times that this goes into it.
constexpr int64_t kSort = 100;

/// The leaves that the ids stand for, computed with plain tensors. An id of 0 or 1 gives that number everywhere.
/// These are the leaves that all sorts have alike.
std::vector<std::pair<Key, at::Tensor>> leaves_for(const at::Tensor& ids, Layout layout);

/// A tensordict of those leaves, and those of each sort. It is Plain if there is one sort.
TensorDict record(const at::Tensor& ids, Layout layout = Layout::Nested);

/// How `td` differs from the record of `ids`; empty if it does not.
std::string difference(const TensorDict& td, const at::Tensor& ids, Layout layout = Layout::Nested);

/// The same for an uneven layout, element by element. Each element has the keys and shapes of the id in `like`.
std::string difference(const TensorDict& td, const at::Tensor& ids, Layout layout, const at::Tensor& like);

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

/// A safetensors file cannot hold an uneven layout.
inline bool can_hold(std::string_view variant, Layout layout) { return !is_uneven(layout) || variant != "saved file"; }

/// A lazy stack needs a member, so where the batch allows none, the result is Plain.
Subject make_subject(std::string_view variant, const at::Tensor& ids, Layout layout);

}  // namespace tensordict::testing
