#pragma once

// What tells data from other data.

#include <tensordict/models/dataset.h>

#include <array>

namespace tensordict::detail {

/// A hash of every byte, which keeps up with the memory. It depends on how the bytes are cut into calls.
class BulkHash {
 public:
  BulkHash& add(std::string_view bytes);
  /// The keys, dtypes, shapes and values.
  BulkHash& add(const TensorDict& rows);
  /// Begins with a letter, unlike a Fingerprint.
  std::string str() const;

 private:
  std::array<std::uint64_t, 4> lanes_{1, 2, 3, 4};
};

inline bool is_bulk_hash(const std::string& fingerprint) { return fingerprint.starts_with('h'); }

/// The source's own; or else a hash of its files, or of its rows if it can list them.
std::string fingerprint_of(const Dataset& data);

}  // namespace tensordict::detail
