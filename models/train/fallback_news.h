#pragma once

#include <tensordict/models/model.h>

#include <bit>
#include <set>

namespace tensordict::detail {

/// Tells a run what `accelerate` has left eager, each thing once.
class FallbackNews {
 public:
  /// Call it after each step. Nearly all fallbacks show in the first few, so it calls `list` more and more seldom.
  void tell(const Warn& warn, const auto& list) {
    constexpr std::size_t kShown = 5;
    if (!std::has_single_bit(++calls_) || !warn) return;
    std::vector<std::string> fresh = list();
    std::erase_if(fresh, [&](const std::string& one) {
      // Such a module is no slower for it.
      return one.ends_with("has kernels of its own") || !told_.insert(one).second;
    });
    if (fresh.empty()) return;
    if (const std::size_t count = fresh.size(); count > kShown) {
      fresh.resize(kShown);
      fresh.push_back(c10::str("and ", count - kShown, " more, which `profile` lists"));
    }
    warn("Not accelerated:\n  " + c10::Join("\n  ", fresh));
  }

 private:
  std::uint64_t calls_ = 0;
  std::set<std::string> told_;
};

}  // namespace tensordict::detail
