#pragma once

// Python tensordict's description of a safetensors file, and the nearest tensordicts to its own, which allow more.

#include <tensordict/core/io/json.h>
#include <tensordict/core/storage/dim_names.h>
#include <tensordict/core/tensordict.h>

#include <map>

namespace tensordict::detail {

/// The string of a file's metadata in which `to_safetensors` describes the tensordict.
constexpr const char* kPythonLayoutField = "tensordict";

/// The description of a Plain tensordict, whose leaves are stored under the `names` of their keys. Texts that have no
/// name there stand in the description.
std::string write_python_layout(const TensorDict& td, const std::map<Key, std::string>& names);

/// The tensordict that `text` describes, which must use each of `tensors` once. Entries that no tensordict here can
/// hold are left out, and added to `skipped`.
TensorDict read_python_layout(std::string_view text, std::map<std::string, at::Tensor> tensors,
                              std::vector<std::string>& skipped);

/// Dimension names as Python lists them, with null for a dimension that has none; or null if none has one.
Json write_dim_names(const DimNames& names);
/// The names in the member `field` of `level`, if that is a list.
DimNames read_dim_names(const Json& level, const char* field, at::IntArrayRef batch);

/// A level of `items`, whose keys are single names. A child with too few batch dimensions gets those of its parent.
/// A Plain level cannot hold a lazy stack whose members differ. If that is stacked along one of the dimensions of
/// `batch`, the level becomes a lazy stack along it too; if not, the members become its children "0", "1" and so on.
/// Without `names`, it takes those of its first child that has some.
TensorDict make_level(std::vector<Item> items, at::IntArrayRef batch, DimNames names = {});

/// A lazy stack. Where the batch sizes of its members differ, the dimensions from there on become features.
TensorDict make_stack(std::vector<TensorDict> members, int64_t dim, const std::string& dim_name);

/// The rows or the view of `source` that the meta.json of one of Python's lazy classes describes.
TensorDict make_view(const TensorDict& source, const Json& meta);

}  // namespace tensordict::detail
