#pragma once

#include <tensordict/core/io/files.h>
#include <tensordict/models/config/kept.h>
#include <tensordict/models/model/weights/checkpoint.h>
#include <tensordict/models/train/run/history.h>

namespace tensordict::detail {

/// The folder of a run, held against other trainers. What is only there to be looked at, the plot and TensorBoard's
/// events, costs a warning if it cannot be written; anything else is an IoError.
class RunFolder {
 public:
  /// Throws IoError unless `path` is missing or empty or, with `resume`, holds a run. Writes nothing.
  static void check_usable(const std::filesystem::path& path, bool resume);
  static bool holds_run(const std::filesystem::path& folder);
  /// Whether a run writes a file of this name.
  static bool keeps_file(const std::string& name);

  /// Holds the folder if it exists. A new one is made only by `open`.
  RunFolder(std::filesystem::path path, bool resume, Warn warn);
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;
  ~RunFolder() { release(); }

  std::optional<Checkpoint> checkpoint() const;
  /// Of the first `steps` steps.
  History history(int64_t steps) const;
  /// Nothing unless the run has finished.
  std::optional<Metrics> summary() const;
  TensorDict best_weights() const;

  /// Writes the config, copies the `files`, and keeps the metrics of only the first `steps` steps. After `release`,
  /// throws IoError if another trainer has saved a checkpoint meanwhile, and always if a file is not the one that a
  /// checkpoint was made with.
  void open(const std::string& config, const KeptFiles& files, int64_t steps, bool tensorboard);
  bool is_open() const { return metrics_.has_value(); }
  /// The latest step may be logged again, with more metrics. If that fails, the file is as it was.
  void log(int64_t step, const Metrics& metrics);
  /// The metrics reach the disk first, so that they never lag behind a checkpoint.
  void save(const Checkpoint& checkpoint);
  /// Copies the checkpoint.
  void keep_as_best();
  void plot(const History& history);
  /// Writes the summary, and releases the folder.
  void finish(Metrics summary);
  void remove_summary();
  void release();
  /// Those of which the run has no copy yet. Throws IoError if one differs from its copy.
  KeptFiles files_to_copy(KeptFiles files) const;

 private:
  void lock();
  std::optional<FileStamp> checkpoint_stamp() const;
  void open_events(const History& history, int64_t steps);
  void add_event(const std::string& bytes);

  std::filesystem::path path_;
  bool resume_;
  Warn warn_;
  std::optional<Descriptor> lock_;
  std::optional<FileStamp> known_checkpoint_;

  std::optional<Descriptor> metrics_;
  std::size_t metrics_size_ = 0;
  std::string last_line_;
  int64_t last_step_ = 0;
  Metrics last_logged_;
  std::size_t plotted_points_ = 0;

  std::optional<Descriptor> events_;
  std::filesystem::path events_path_;
  std::size_t events_size_ = 0;
};

}  // namespace tensordict::detail
