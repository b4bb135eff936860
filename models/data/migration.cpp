// The one place that knows how stored runs of releases 1 and 2 hashed their data, and which rows they held out.

#include <tensordict/core/support/dtype.h>
#include <tensordict/models/config/support/raw.h>
#include <tensordict/models/data/fingerprint.h>
#include <tensordict/models/data/sources.h>
#include <tensordict/models/data/stored.h>
#include <tensordict/models/data/table/source.h>
#include <tensordict/models/data/trees/source.h>

namespace tensordict::detail {
namespace {

/// Of a leaf beyond 16 MiB, it covers 4,096 blocks.
std::string sampled_hash(const TensorDict& rows, const std::string& salt) {
  constexpr std::size_t kBlock = 4096;
  constexpr std::size_t kBlocks = 4096;
  Fingerprint fingerprint;
  fingerprint.add(salt);
  for (const auto& [key, value] : rows.items(Scope::Tensors)) {
    const at::Tensor leaf = readable(value.tensor(), value.tensor().scalar_type());
    fingerprint.add(c10::str(key, dtype_name(leaf.scalar_type()), leaf.sizes()));
    const std::string_view bytes(static_cast<const char*>(leaf.const_data_ptr()), leaf.nbytes());
    const std::size_t stride = std::max(kBlock, bytes.size() / kBlocks);
    for (std::size_t at = 0; at < bytes.size(); at += stride) fingerprint.add(bytes.substr(at, kBlock));
  }
  return fingerprint.str();
}

/// It covers the structure, and the values of 1,024 evenly spread nodes.
std::string sampled_hash(const Tree& tree) {
  constexpr int64_t kNodes = 1024;
  const at::Tensor ids = tree.nodes().contiguous();
  Fingerprint fingerprint;
  for (const NodeId id : at::IntArrayRef(ids.const_data_ptr<int64_t>(), ids.numel())) {
    fingerprint.add(std::to_string(id)).add("<").add(std::to_string(tree.parent(id))).add(",");
  }
  for (const Value& leaf : tree.gather(ids.slice(0, 0, {}, ids.numel() / kNodes + 1)).values(Scope::Tensors)) {
    const at::Tensor bytes = leaf.tensor().contiguous();
    fingerprint.add({static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()});
  }
  return fingerprint.str();
}

}  // namespace

bool migrate_split(DataSource& data, const std::string& saved) {
  // Every hash that is looked for here is a bare number.
  if (saved.empty() || saved.starts_with('h')) return false;
  if (auto* const table = dynamic_cast<TableSource*>(&data)) {
    if (!table->is_drawn_ || table->split_ != DataOptions::Split::Auto || saved != table->rows_.fingerprint())
      return false;
    table->rows_.hold_out_last();
    table->is_drawn_ = false;
    return true;
  }
  if (auto* const stored = dynamic_cast<StoredSource*>(&data)) {
    if (stored->options_.split == DataOptions::Split::Random || saved != sampled_hash(stored->rows_, stored->salt_))
      return false;
    stored->order_.reset();
    return true;
  }
  auto* const nodes = dynamic_cast<TreeSource*>(&data);
  if (nodes == nullptr || !nodes->fingerprint_.starts_with('h') || saved != sampled_hash(nodes->tree_)) return false;
  nodes->split_ = split_by_nodes(nodes->tree_, nodes->rows_);
  return true;
}

}  // namespace tensordict::detail
