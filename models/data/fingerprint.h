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

/// The source's own; or else a hash of its files, or of its rows if it can list them.
std::string fingerprint_of(DataSource& data);

/// If `saved` is the fingerprint that a stored run has of this very data, but held out otherwise than a new run would,
/// gives `data` that run's split and returns true. No row that the run has trained on is then scored as held out.
bool migrate_split(DataSource& data, const std::string& saved);

}  // namespace tensordict::detail
