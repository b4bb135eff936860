#pragma once

#include <ATen/core/Tensor.h>

#include <mutex>
#include <vector>

namespace tensordict::detail {

inline std::mutex& watching_mutex() {
  static std::mutex mutex;
  return mutex;
}

/// Calls `kAsked` when a writable address in the memory of one of its tensors is first asked for, on the thread that
/// asks. It does nothing with a LibTorch that has no materializers.
template <void (*kAsked)()>
class WatchedMemory {
 public:
  WatchedMemory() = default;
  WatchedMemory(const WatchedMemory&) = delete;
  WatchedMemory& operator=(const WatchedMemory&) = delete;
  ~WatchedMemory() { clear(); }

  void add(const at::Tensor& tensor) {
    if (tensor.has_storage() && watch(*tensor.storage().unsafeGetStorageImpl())) watched_.push_back(tensor.storage());
  }

  void clear() {
    for (const c10::Storage& memory : watched_) stop_watching(*memory.unsafeGetStorageImpl());
    watched_.clear();
  }

 private:
  static bool watch(auto& memory) {
    if constexpr (requires { memory.has_materializer(); }) {
      const std::scoped_lock lock(watching_mutex());
      if (memory.has_materializer()) return false;
      memory.set_materializer([](c10::StorageImpl*) { kAsked(); });
      return true;
    }
    return false;
  }
  static void stop_watching(auto& memory) {
    if constexpr (requires { memory.clear_materializer(); }) memory.clear_materializer();
  }

  std::vector<c10::Storage> watched_;
};

}  // namespace tensordict::detail
