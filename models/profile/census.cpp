#include <tensordict/core/support/dtype.h>
#include <tensordict/models/profile/census.h>

namespace tensordict::detail {

void MemoryCensus::note_input(const at::Tensor& tensor) {
  if (!tensor.has_storage()) return;
  const c10::Storage& storage = tensor.storage();
  seen_.emplace(storage.unsafeGetStorageImpl(),
                Block{storage.getWeakStorageImpl(), static_cast<int64_t>(storage.nbytes())});
}

int64_t MemoryCensus::note_output(const at::Tensor& tensor) {
  if (!tensor.has_storage()) return 0;
  const c10::Storage& storage = tensor.storage();
  const auto bytes = static_cast<int64_t>(storage.nbytes());
  Block& block = seen_.emplace(storage.unsafeGetStorageImpl(), Block{storage.getWeakStorageImpl()}).first->second;
  if (bytes <= block.bytes) return 0;
  held_.push_back({block.storage, bytes - block.bytes});
  block.bytes = bytes;
  std::erase_if(held_, [](const Block& held) { return held.storage.expired(); });
  int64_t total = 0;
  for (const Block& held : held_) total += held.bytes;
  peak_bytes_ = std::max(peak_bytes_, total);
  return bytes;
}

void BatchCensus::add(const std::vector<TensorDict>& pieces) {
  const bool is_first = entries_.empty();
  for (const TensorDict& piece : pieces) {
    for (const auto& [key, value] : piece.items(Scope::Tensors)) {
      const at::Tensor& tensor = value.tensor();
      if (is_first) bytes_ += bytes_in(tensor);
      if (is_first && &piece == &pieces.back()) {
        entries_.push_back({key.str(), tensor.sizes().vec(), dtype_name(tensor.scalar_type())});
      }
      if (tensor.scalar_type() != at::kBool || tensor.dim() < 2 || !key.str().ends_with("mask")) continue;
      Mask& mask = masks_[key.str()];
      mask.positions += tensor.numel();
      mask.real += tensor.sum().item<int64_t>();
      const at::Tensor changes = tensor.slice(-1, 1).ne(tensor.slice(-1, 0, -1)).sum(-1);
      mask.has_holes |= changes.gt(1).any().item<bool>();
    }
  }
}

std::vector<Profile::Entry> BatchCensus::entries() const {
  std::vector<Profile::Entry> entries = entries_;
  for (Profile::Entry& entry : entries) {
    const auto found = masks_.find(entry.name);
    if (found == masks_.end() || found->second.has_holes || found->second.positions == 0) continue;
    entry.padding = 1 - static_cast<double>(found->second.real) / static_cast<double>(found->second.positions);
  }
  return entries;
}

}  // namespace tensordict::detail
