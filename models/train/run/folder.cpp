#include <tensordict/core/io/json.h>
#include <tensordict/models/config/document.h>
#include <tensordict/models/config/support/paths.h>
#include <tensordict/models/train/run/folder.h>
#include <tensordict/models/train/run/plot.h>
#include <tensordict/models/train/run/tensorboard.h>

#include <c10/util/ScopeExit.h>

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cmath>

namespace tensordict {
namespace detail {
namespace {

namespace fs = std::filesystem;

/// Tells a run's config.yaml from a user's own, which must never be overwritten.
constexpr std::string_view kConfigMark = "# The resolved config of this run.\n";
constexpr const char* kLockFile = ".lock";
constexpr std::size_t kAnySize = std::numeric_limits<std::size_t>::max();

int open_or_create(const fs::path& path) {
  const int descriptor = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (descriptor < 0) fail_on("write", path, errno);
  return descriptor;
}

/// After a short write, the next one tells why.
void write_at(const Descriptor& file, std::size_t offset, std::string_view bytes, const fs::path& shown) {
  while (!bytes.empty()) {
    const ssize_t written = pwrite(file.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) fail_on("write", shown, errno);
    bytes.remove_prefix(written);
    offset += written;
  }
}

bool has_file(const fs::path& folder, const std::function<bool(const std::string&)>& fits) {
  std::error_code error;
  const fs::directory_iterator entries(folder, error);
  if (error) fail_on("open", folder, error.value());
  return std::ranges::any_of(entries, [&](const fs::directory_entry& entry) { return fits(entry.path().filename()); });
}

ParsedLines read_lines(const fs::path& folder, int64_t steps) {
  return is_there(folder / kRunMetrics) ? parse_lines(read_file(folder / kRunMetrics, kAnySize), steps) : ParsedLines();
}

std::optional<Metrics> read_summary(const fs::path& folder) {
  if (!is_there(folder / kRunSummary)) return std::nullopt;
  return parse_metrics(read_file(folder / kRunSummary, kAnySize));
}

void tidy_parts(const fs::path& folder, const Warn& warn) {
  try {
    remove_unused_parts(folder);
  } catch (const IoError& error) {
    warn(c10::str("The old files in ", kRunParts, " stay: ", error.what()));
  }
}

}  // namespace

bool RunFolder::holds_run(const fs::path& folder) {
  return is_there(folder / kRunCheckpoint) ||
         (is_there(folder / kRunConfig) && read_file(folder / kRunConfig, kAnySize).starts_with(kConfigMark));
}

bool RunFolder::keeps_file(const std::string& name) {
  constexpr std::array kNames{kRunConfig, kRunCheckpoint, kRunBest,  kRunMetrics, kRunSummary,
                              kRunPlot,   kRunFiles,      kRunParts, kLockFile};
  return std::ranges::count(kNames, name) > 0 || name.starts_with(kEventFilePrefix);
}

void RunFolder::check_usable(const fs::path& path, bool resume) {
  if (!is_there(path)) return;
  if (!fs::is_directory(path)) fail<IoError>(path.string(), " is a file; choose another folder with --out");
  // A kill during the first write can leave these two.
  const std::string unfinished_config = c10::str('.', kRunConfig, '.');
  if (!has_file(path,
                [&](const std::string& name) { return name != kLockFile && !name.starts_with(unfinished_config); })) {
    return;
  }
  if (!holds_run(path)) fail<IoError>(path.string(), " holds other files; choose another folder with --out");
  if (!resume) {
    fail<IoError>(path.string(),
                  " holds an earlier run; continue it with --resume, or choose another folder with --out");
  }
}

RunFolder::RunFolder(fs::path path, bool resume, Warn warn)
    : path_(std::move(path)), resume_(resume), warn_(std::move(warn)) {
  check_usable(path_, resume);
  // A finished run can be read where it cannot be written.
  if (is_there(path_) && access(path_.c_str(), W_OK) == 0) lock();
  known_checkpoint_ = checkpoint_stamp();
}

// NFS grants an exclusive lock only on a file that is open for writing.
void RunFolder::lock() {
  const fs::path file = path_ / kLockFile;
  for (bool held = false; !held;) {
    lock_.emplace(open_or_create(file));
    if (flock(lock_->get(), LOCK_EX | LOCK_NB) != 0) {
      const int code = errno;
      if (code == EWOULDBLOCK) {
        lock_.reset();
        fail<IoError>(path_.string(), " is in use by another training process");
      }
      warn_(describe_failure("lock", file, code) + ". Nothing keeps a second trainer out of the folder.");
    }
    // Its last holder may have removed the file in between.
    struct stat status{};
    held = stat(file.c_str(), &status) == 0 && status.st_ino == lock_->inode();
  }
}

void RunFolder::release() {
  metrics_.reset();
  events_.reset();
  if (lock_) unlink((path_ / kLockFile).c_str());
  lock_.reset();
}

std::optional<FileStamp> RunFolder::checkpoint_stamp() const {
  return is_there(path_ / kRunCheckpoint) ? std::optional(stamp_of(path_ / kRunCheckpoint)) : std::nullopt;
}

std::optional<Checkpoint> RunFolder::checkpoint() const {
  if (!known_checkpoint_) return std::nullopt;
  Checkpoint saved = read_checkpoint(path_ / kRunCheckpoint);
  if (saved.lacking.empty()) return saved;
  fail<IoError>("cannot resume ", path_.string(), ": ", saved.lacking, "; to start from its weights, use train.init");
}

History RunFolder::history(int64_t steps) const { return read_lines(path_, steps).history; }

std::optional<Metrics> RunFolder::summary() const { return read_summary(path_); }

TensorDict RunFolder::best_weights() const { return read_checkpoint(path_ / kRunBest).tensors.get_tensordict("model"); }

KeptFiles RunFolder::files_to_copy(KeptFiles files) const {
  std::erase_if(files, [&](const auto& file) {
    const fs::path copy = path_ / kRunFiles / file.first;
    if (!known_checkpoint_ || !is_there(copy)) return false;
    if (Mapping::of_file(copy, false)->text() == Mapping::of_file(file.second, false)->text()) return true;
    fail<IoError>(file.second.string(), " has changed since the run began; to go on with the run's own copy, give ",
                  path_.string(), " in place of the config");
  });
  return files;
}

void RunFolder::open(const std::string& config, const KeptFiles& files, int64_t steps, bool tensorboard) {
  if (std::error_code error; !fs::create_directories(path_, error) && error) fail_on("write", path_, error.value());
  if (!lock_) lock();
  auto let_go = c10::make_scope_exit([&] { release(); });
  check_usable(path_, resume_);
  if (checkpoint_stamp() != known_checkpoint_)
    fail<IoError>("another trainer has saved a checkpoint in ", path_.string());
  const KeptFiles missing = files_to_copy(files);
  write_file(path_ / kRunConfig, c10::str(kConfigMark, config));
  resume_ = true;
  for (const auto& [name, source] : missing) {
    const fs::path copy = path_ / kRunFiles / name;
    if (std::error_code error; !fs::create_directories(copy.parent_path(), error) && error)
      fail_on("write", copy, error.value());
    write_file(copy, Mapping::of_file(source, false)->text());
  }

  const ParsedLines kept = read_lines(path_, steps);
  const fs::path file = path_ / kRunMetrics;
  metrics_.emplace(open_or_create(file));
  if (ftruncate(metrics_->get(), static_cast<off_t>(kept.size)) != 0) fail_on("write", file, errno);
  metrics_size_ = kept.size;
  last_line_ = kept.last_line;
  last_step_ = kept.last_step;
  last_logged_ = metrics_at(kept.history, last_step_);
  if (tensorboard) open_events(kept.history, steps);
  let_go.release();
}

void RunFolder::open_events(const History& history, int64_t steps) {
  const bool is_first = !has_file(path_, [](const std::string& name) { return name.starts_with(kEventFilePrefix); });
  events_path_ = path_ / event_file_name();
  events_size_ = 0;
  std::string bytes = opening_events(is_first ? 0 : steps + 1);
  for (int64_t step = 1; is_first && step <= last_step_; ++step) bytes += scalar_event(step, metrics_at(history, step));
  add_event(bytes);
}

void RunFolder::add_event(const std::string& bytes) {
  try {
    if (!events_) events_.emplace(open_or_create(events_path_));
    write_at(*events_, events_size_, bytes, events_path_);
    events_size_ += bytes.size();
  } catch (const IoError& error) {
    events_.reset();
    warn_(c10::str(error.what(), ". Training goes on without TensorBoard's events."));
  }
}

void RunFolder::log(int64_t step, const Metrics& metrics) {
  // One write replaces the step's earlier line, so a kill leaves one or the other.
  const std::string_view replaced = step == last_step_ ? last_line_ : std::string_view();
  const std::size_t start = metrics_size_ - replaced.size();
  const fs::path file = path_ / kRunMetrics;
  const auto end_with = [&](std::string_view line, bool cuts) {
    write_at(metrics_.value(), start, line, file);
    if (cuts && ftruncate(metrics_->get(), static_cast<off_t>(start + line.size())) != 0) fail_on("write", file, errno);
  };
  std::string line = to_line(step, metrics);
  try {
    end_with(line, line.size() < replaced.size());
  } catch (const IoError&) {
    end_with(replaced, true);  // This needs no more room, so it works on a full disk.
    throw;
  }
  metrics_size_ = start + line.size();
  last_line_ = std::move(line);
  if (std::exchange(last_step_, step) != step) last_logged_.clear();
  if (!events_) return;
  Metrics fresh = metrics;
  std::erase_if(fresh, [&](const auto& entry) { return !last_logged_.insert(entry).second; });
  add_event(scalar_event(step, fresh));
}

void RunFolder::save(const Checkpoint& checkpoint) {
  if (fsync(metrics_.value().get()) != 0) warn_(describe_failure("write", path_ / kRunMetrics, errno));
  write_checkpoint(checkpoint, path_ / kRunCheckpoint);
  known_checkpoint_ = checkpoint_stamp();
  tidy_parts(path_, warn_);
}

void RunFolder::keep_as_best() {
  write_file(path_ / kRunBest, Mapping::of_file(path_ / kRunCheckpoint, false)->text());
  tidy_parts(path_, warn_);
}

void RunFolder::plot(const History& history) {
  std::size_t points = 0;
  for (const auto& entry : history) points += entry.second.size();
  if (std::exchange(plotted_points_, points) == points) return;
  try {
    write_file(path_ / kRunPlot, run_svg(history, repair_utf8(fs::weakly_canonical(fs::absolute(path_)).filename())));
  } catch (const std::exception& error) {
    warn_(c10::str("The plot was not drawn: ", plain_message(error)));
  }
}

void RunFolder::finish(Metrics summary) {
  summary.emplace("val_loss", NAN);
  if (fsync(metrics_.value().get()) != 0) fail_on("write", path_ / kRunMetrics, errno);
  write_file(path_ / kRunSummary, to_json(summary));
  release();
}

void RunFolder::remove_summary() {
  if (std::error_code error; !fs::remove(path_ / kRunSummary, error) && error) {
    fail_on("remove", path_ / kRunSummary, error.value());
  }
}

}  // namespace detail

RunRecord read_run(const std::filesystem::path& folder) {
  using namespace detail;
  if (!is_there(folder)) fail_on("open", folder, ENOENT);
  if (!RunFolder::holds_run(folder)) fail<IoError>(folder.string(), " is not a run folder");
  ParsedLines lines = read_lines(folder, std::numeric_limits<int32_t>::max());
  RunRecord run{.name = folder.string(),
                .config = flatten_config(load_config(folder / kRunConfig)),
                .history = std::move(lines.history),
                .summary = {}};
  if (const std::optional<Metrics> summary = read_summary(folder)) {
    run.summary = *summary;
    run.finished = true;
    return run;
  }
  run.summary = summarize(run.history);
  run.summary.erase("peak_rss_mb");
  run.summary["steps"] = static_cast<double>(lines.last_step);
  for (const auto& [name, curve] : run.history) {
    if (is_of_evaluations(run.history, name)) run.summary[name] = curve.back().value;
  }
  return run;
}

}  // namespace tensordict
