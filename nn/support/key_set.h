#pragma once

#include <tensordict/core/key.h>

#include <map>

namespace tensordict::detail {

/// Keys in the order they were added, with quick answers on how another key lies to them.
class KeySet {
 public:
  KeySet() = default;
  explicit KeySet(const Keys& keys) {
    for (const Key& key : keys) add(key);
  }

  void add(const Key& key) { ranks_.try_emplace(key, added_++); }

  /// Removes `key` and all inside it.
  void remove(const Key& key) {
    auto at = ranks_.lower_bound(key);
    while (at != ranks_.end() && at->first.starts_with(key)) at = ranks_.erase(at);
  }

  /// Whether `key` is one of these, or lies inside one.
  bool covers(const Key& key) const {
    Key prefix = key[0];
    for (std::size_t i = 1; !ranks_.contains(prefix); ++i) {
      if (i == key.size()) return false;
      prefix = std::move(prefix) / key[i];
    }
    return true;
  }

  /// Whether it covers `key`, or one of these lies inside `key`.
  bool overlaps(const Key& key) const {
    const auto after = ranks_.lower_bound(key);
    return (after != ranks_.end() && after->first.starts_with(key)) || covers(key);
  }

  Keys list() const {
    std::vector<const Key*> by_rank(added_);
    for (const auto& [key, rank] : ranks_) by_rank[rank] = &key;
    Keys keys;
    keys.reserve(ranks_.size());
    for (const Key* key : by_rank) {
      if (key != nullptr) keys.push_back(*key);
    }
    return keys;
  }

 private:
  std::map<Key, std::size_t> ranks_;  // The keys inside one follow it directly.
  std::size_t added_ = 0;
};

}  // namespace tensordict::detail
