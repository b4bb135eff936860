#pragma once

#include <tensordict/core/tensordict.h>

#include <cstdint>
#include <iterator>
#include <string>
#include <vector>

namespace tensordict::detail {

struct Entry {
  std::string name;
  Value value;
};

/// Entries in the order they were added, each found, added and removed in constant time.
/// Removing one leaves a hole, so the others keep their places until `compact`.
class EntryTable {
 public:
  static constexpr std::size_t kMissing = SIZE_MAX;

  class Iterator {
   public:
    using value_type = Entry;
    using difference_type = std::ptrdiff_t;

    Iterator(const Entry* at, const Entry* end) : at_(at), end_(end) { skip_holes(); }
    const Entry& operator*() const { return *at_; }
    Iterator& operator++() {
      ++at_;
      skip_holes();
      return *this;
    }
    void operator++(int) { ++*this; }
    bool operator==(std::default_sentinel_t /*end*/) const { return at_ == end_; }

   private:
    void skip_holes() {
      while (at_ != end_ && at_->name.empty()) ++at_;
    }

    const Entry* at_;
    const Entry* end_;
  };

  Iterator begin() const { return {slots_.data(), slots_.data() + slots_.size()}; }
  static std::default_sentinel_t end() { return {}; }
  std::size_t size() const { return slots_.size() - holes_; }

  std::size_t place_of(const std::string& name) const {
    if (!index_.empty()) return look_up(name);
    for (const Entry& entry : slots_) {
      if (is_named(entry, name)) return place_of(entry);
    }
    return kMissing;
  }
  std::size_t place_of(const Entry& own) const { return &own - slots_.data(); }
  /// Tries `guess` first, since tensordicts that are joined usually have their keys in one order.
  std::size_t place_of(const std::string& name, std::size_t guess) const {
    return guess < slots_.size() && is_named(slots_[guess], name) ? guess : place_of(name);
  }

  Value& operator[](std::size_t place) { return slots_[place].value; }
  const Value& operator[](std::size_t place) const { return slots_[place].value; }

  void reserve(std::size_t count) {
    slots_.reserve(count);
    if (count > kScanned) build_index(count);
  }
  /// `name` is not taken. Returns its place.
  std::size_t append(std::string name, Value value) {
    slots_.push_back({std::move(name), std::move(value)});
    if (slots_.size() > kScanned || !index_.empty()) enter(slots_.size() - 1);
    return slots_.size() - 1;
  }
  /// Fills an empty table with the names of `source` and `function` of each of its values, without hashing them again.
  template <class Function>
  void fill_like(const EntryTable& source, const Function& function) {
    slots_.reserve(source.size());
    for (const Entry& entry : source) slots_.push_back({entry.name, function(entry.value)});
    if (size() <= kScanned) return;
    if (source.holes_ > 0) return build_index(size());
    index_ = source.index_;
    indexed_ = source.indexed_;
  }
  /// Undoes the latest `append`.
  void pop_back() { slots_.pop_back(); }

  Entry take(std::size_t place);
  /// Undoes `take`.
  void restore(std::size_t place, Entry entry);
  /// `name` is not taken.
  void rename(std::size_t place, std::string name);

  bool is_mostly_holes() const { return holes_ > size(); }
  void compact() noexcept;

 private:
  /// Up to this many names are quicker to compare than to hash.
  static constexpr std::size_t kScanned = 16;
  static constexpr std::uint32_t kUnused = UINT32_MAX;

  // Most names that differ do so in length or at one end, which saves a call to memcmp.
  static bool is_named(const Entry& entry, const std::string& name) {
    return entry.name.size() == name.size() && entry.name[0] == name[0] && entry.name.back() == name.back() &&
           entry.name == name;
  }

  std::size_t look_up(const std::string& name) const;
  void enter(std::size_t place);
  void build_index(std::size_t room);
  void fill_index();
  void insert(std::size_t place);

  std::vector<Entry> slots_;  // A hole has no name.
  // Places by the hash of their name, with linear probing; at most half full. A place that is now a hole, or holds
  // another name, is passed over like any collision.
  std::vector<std::uint32_t> index_;
  std::uint32_t indexed_ = 0;
  std::uint32_t holes_ = 0;
};

}  // namespace tensordict::detail
