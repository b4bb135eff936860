#include <tensordict/core/index/batch_index.h>
#include <tensordict/core/storage/walk.h>

#include <array>

namespace tensordict::detail {

void Storage::for_each(Visitor visit) const {
  for (const std::string& name : names()) {
    const StoragePtr nested = child(name);
    visit(name, nested ? Value(wrap(nested)) : Value(read(name)));
  }
}

StoragePtr Storage::index(const BatchIndex& index) const {
  return map_leaves(*this, index.shape(), [&](const at::Tensor& leaf) { return index.read(leaf); });
}

StoragePtr Storage::clone() const {
  return map_leaves(*this, batch(), [](const at::Tensor& leaf) { return leaf.clone(); });
}

std::string_view kind_name(Kind kind) {
  constexpr std::array<std::string_view, 5> kNames{"Plain", "LazyStack", "Sub", "View", "Saved"};
  return kNames[static_cast<std::size_t>(kind)];
}

}  // namespace tensordict::detail
