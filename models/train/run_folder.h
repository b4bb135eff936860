#pragma once

#include <tensordict/core/io/files.h>
#include <tensordict/models/train/checkpoint.h>
#include <tensordict/models/train/metrics.h>

namespace tensordict::detail {

/// The folder of a run, held against other trainers for as long as this lives.
class RunFolder {
 public:
  /// Throws IoError unless `path` is missing or empty or, with `resume`, holds a run. Writes nothing.
  static void check_usable(const std::filesystem::path& path, bool resume);

  /// Makes the folder if need be.
  RunFolder(const std::filesystem::path& path, bool resume);

  /// The metrics of the first `steps` steps.
  History history(int64_t steps) const;
  /// Writes the config, and keeps the metrics of only the first `steps` steps, which it returns.
  History begin(const std::string& config, int64_t steps);
  void log(const StepRecord& record);
  /// The metrics reach the disk first, so that they never lag behind a checkpoint.
  void save(const Checkpoint& checkpoint, const History& history);
  void finish(const std::string& summary);

 private:
  std::filesystem::path path_;
  Descriptor lock_;
  std::optional<Descriptor> metrics_;
};

/// Throws ConfigError, naming what differs, unless a run that saved `checkpoint` can go on with this config and data.
void check_resumable(const Checkpoint& checkpoint, const std::filesystem::path& folder, const std::string& config,
                     const std::string& fingerprint);

}  // namespace tensordict::detail
