#pragma once

// Opening data of any type so that every row is held out.

#include <tensordict/models/dataset.h>

namespace tensordict::detail {

/// While one lives, the factory that its thread runs is to hold every row out.
class AllRows {
 public:
  AllRows() = default;
  AllRows(const AllRows&) = delete;
  AllRows& operator=(const AllRows&) = delete;
  ~AllRows() { current = outer_; }

  /// Whether that is asked for. Whoever calls it does so.
  static bool grant() { return current != nullptr && (current->is_granted_ = true); }
  bool is_granted() const { return is_granted_; }

 private:
  static inline thread_local AllRows* current = nullptr;
  AllRows* outer_ = std::exchange(current, this);
  bool is_granted_ = false;
};

/// What the factory of `section` makes. Under `all_held_out`, a source that passes over that is opened with
/// `validation: 1`, if it has that field, or has its training rows listed. Throws ConfigError if neither can be done.
std::shared_ptr<DataSource> open_source(const DataConfig& section, const Registry& registry);

}  // namespace tensordict::detail
