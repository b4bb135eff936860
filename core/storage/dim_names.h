#pragma once

// The names of batch dimensions, and how they follow their dimensions through an operation.

#include <tensordict/core/support/shape.h>

#include <c10/util/FunctionRef.h>

#include <string>
#include <vector>

namespace tensordict::detail {

class BatchIndex;

/// One name for each batch dimension, empty for one that has none. If none has one, the list is empty instead.
using DimNames = std::vector<std::string>;

/// For each dimension of a result, the dimension of the source that it stands for, or `kNewDim`.
using Origins = Shape;
constexpr int64_t kNewDim = -1;
/// Is called only where there are names to carry.
using FindOrigins = c10::function_ref<Origins()>;

/// The origins when, of `dims` dimensions, `removed` at `first` give way to `added` new ones.
Origins spliced_origins(std::size_t dims, int64_t first, std::size_t removed, std::size_t added);
/// A dimension that index tensors make stands for the one that they pick from, if that is only one.
Origins origins_of(const BatchIndex& index);

/// The names of a result whose first dimensions come from the first `dims` of a source with `names`.
DimNames carry_names(const DimNames& names, std::size_t dims, at::IntArrayRef origins);

inline std::string name_at(const DimNames& names, int64_t dim) { return names.empty() ? std::string() : names[dim]; }
/// The names of `dims` dimensions, cut from or padded to `names`.
DimNames resize_names(DimNames names, std::size_t dims);
/// The names of `dims` dimensions that start with `front`. A later one keeps its name unless `front` has taken it.
DimNames replace_front(DimNames names, std::size_t dims, const DimNames& front);

/// "[env, _, time]", for messages.
std::string show_names(const DimNames& names);

}  // namespace tensordict::detail
