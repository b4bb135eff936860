// Operations that move the leaves into memory that other processes can see.

#include <tensordict/core/io.h>
#include <tensordict/core/io/files.h>
#include <tensordict/core/storage/lazy_stack.h>
#include <tensordict/core/storage/walk.h>

#include <set>

namespace tensordict {

using namespace detail;

namespace {

/// The Plain tensordicts that make up `storage`, in order.
void collect_plain(std::string_view op, const StoragePtr& storage, std::vector<PlainPtr>& parts) {
  if (storage->kind() == Kind::Plain) {
    parts.push_back(std::static_pointer_cast<PlainStorage>(storage));
  } else if (storage->kind() == Kind::LazyStack) {
    for (const StoragePtr& member : static_cast<LazyStackStorage&>(*storage).members())
      collect_plain(op, member, parts);
  } else {
    fail<TypeError>(op, ": a ", kind_name(storage->kind()),
                    " does not hold its leaves; call this on its source, or on to_tensordict()");
  }
}

std::vector<PlainPtr> movable_parts(std::string_view op, const TensorDict& td) {
  std::vector<PlainPtr> parts;
  collect_plain(op, Access::storage(td), parts);
  for (const PlainPtr& part : parts) {
    for (const auto& [key, value] : wrap(part).items(Scope::Tensors)) {
      if (!value.tensor().is_cpu()) fail<TypeError>(op, ": ", quote_key(key), " is not on the CPU; call cpu() first");
      if (value.tensor().requires_grad())
        fail<TypeError>(op, ": ", quote_key(key), " requires grad; call detach() first");
    }
  }
  return parts;
}

}  // namespace

TensorDict& TensorDict::memmap_(const std::filesystem::path& folder) {
  const std::vector<PlainPtr> parts = movable_parts("memmap_", *this);
  if (folder.extension() == ".safetensors") fail<IoError>("memmap_: ", folder, " names a file; give a folder");
  if (std::set(parts.begin(), parts.end()).size() != parts.size()) {
    fail<TypeError>("memmap_: a member is in this lazy stack twice, and can live in only one folder");
  }
  save(*this, folder);
  const std::vector<PlainPtr> moved = movable_parts("memmap_", load(folder, {.write_through = true}));
  for (std::size_t i = 0; i < parts.size(); ++i) parts[i]->take_leaves(*moved[i]);
  return lock_();
}

TensorDict& TensorDict::share_memory_() {
  const std::vector<PlainPtr> parts = movable_parts("share_memory_", *this);
  std::vector<PlainPtr> moved;
  moved.reserve(parts.size());
  for (const PlainPtr& part : parts) {
    moved.push_back(map_leaves(*part, part->batch(), [](const at::Tensor& leaf) {
      if (is_text(leaf)) {
        at::Tensor texts = clone_leaf(leaf);
        share_texts(texts);
        return texts;
      }
      // Moving a leaf again would cut it off from the processes that share it already.
      if (is_shared_mapping(leaf)) return leaf;
      at::Tensor shared = tensor_in(Mapping::shared_memory(leaf.nbytes()), 0, leaf.sizes(), leaf.scalar_type());
      return shared.copy_(leaf);
    }));
  }
  for (std::size_t i = 0; i < parts.size(); ++i) parts[i]->take_leaves(*moved[i]);
  return lock_();
}

}  // namespace tensordict
