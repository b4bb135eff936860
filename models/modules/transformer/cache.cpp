#include <tensordict/models/modules/transformer/cache.h>

#include <c10/util/ScopeExit.h>

namespace tensordict::detail {

void AttentionCache::append(const at::Tensor& new_keys, const at::Tensor& new_values, const at::Tensor& new_mask) {
  constexpr int64_t kLeastRoom = 64;
  const int64_t end = length + new_keys.size(2);
  const auto write = [&](at::Tensor& kept, const at::Tensor& fresh) {
    if (!kept.defined() || kept.size(2) < end) {
      const at::Tensor larger =
          fresh.new_empty({fresh.size(0), fresh.size(1), end + std::max(end / 2, kLeastRoom), fresh.size(3)});
      if (length > 0) larger.slice(2, 0, length).copy_(kept.slice(2, 0, length));
      kept = larger;
    }
    kept.slice(2, length, end).copy_(fresh);
  };
  write(keys, new_keys);
  write(values, new_values);
  if (new_mask.defined()) mask = length > 0 ? at::cat({mask, new_mask}, -1) : new_mask;
  length = end;
}

void DecodingCache::run(TensorDictModule& model, TensorDict& td) {
  const int64_t count = td.get("tokens").size(1);
  // NOLINTNEXTLINE(bugprone-nondeterministic-pointer-iteration-order): each entry is handled by itself.
  for (auto& [module, uses] : uses_) uses.next = 0;
  const auto leave = c10::make_scope_exit([outer = std::exchange(running, this)] { running = outer; });
  model.forward(td);
  length_ += count;
}

void DecodingCache::restart() {
  length_ = 0;
  // NOLINTNEXTLINE(bugprone-nondeterministic-pointer-iteration-order): each entry is handled by itself.
  for (auto& [module, uses] : uses_) {
    for (BlockCache& cache : uses.caches) cache.self.length = 0;
  }
}

BlockCache* DecodingCache::of(const TensorDictModule& module) {
  if (running == nullptr) return nullptr;
  Uses& uses = running->uses_[&module];
  if (uses.next == uses.caches.size()) uses.caches.emplace_back();
  return &uses.caches[uses.next++];
}

}  // namespace tensordict::detail
