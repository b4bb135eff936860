#pragma once

#include <tensordict/models/config/source.h>

namespace tensordict::detail {

/// Entries [B, T, ...] that are padded at the end, and their mask: bool [B, T], true at real positions.
struct PaddedKeys {
  Key mask;
  Keys values;
};

/// What a cut must save, since each part costs a pass through the model: both a share and a number of the positions.
struct LeastSaving {
  double share = 1.0 / 3;
  int64_t positions = 256;
};

/// A source of padded sequences, whose batches are run in parts.
class PaddedSource : public DataSource {
 public:
  /// The rows of `batch`, in parts of similar length that have only the padding they need.
  std::vector<TensorDict> parts(const TensorDict& batch) const;

  // Parts round otherwise than a whole batch, and draw other dropout, so a run that began without them goes on so.
  TensorDict state() const override;
  void load_state(const TensorDict& state) override;

 protected:
  /// Without any `sequences`, batches stay whole.
  explicit PaddedSource(std::vector<PaddedKeys> sequences, const LeastSaving& least = {})
      : sequences_(std::move(sequences)), least_(least), splits_(!sequences_.empty()) {}

 private:
  std::vector<PaddedKeys> sequences_;
  LeastSaving least_;
  bool splits_;
};

}  // namespace tensordict::detail
