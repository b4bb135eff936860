#include <tensordict/core/io/json.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/config/document.h>
#include <tensordict/models/train/run_folder.h>

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <map>
#include <set>

namespace tensordict::detail {
namespace {

namespace fs = std::filesystem;

/// Tells a run's config.yaml from a user's own, which must never be overwritten.
constexpr std::string_view kConfigMark = "# The resolved config of this run.\n";
constexpr std::size_t kAnySize = std::numeric_limits<std::size_t>::max();

[[noreturn]] void fail_to_write(const fs::path& path, int code) {
  fail<IoError>("cannot write ", path.string(), ": ", std::generic_category().message(code));
}

fs::path made(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  if (error) fail_to_write(path, error.value());
  return path;
}

/// Whether there is nothing in `folder` but what a kill during its first write can leave.
bool is_unused(const fs::path& folder) {
  std::error_code ignored;
  return std::ranges::all_of(fs::directory_iterator(folder, ignored), [](const fs::directory_entry& entry) {
    return entry.path().filename().string().starts_with(c10::str('.', kRunConfig, '.'));
  });
}

std::string title_of(const fs::path& folder) {
  return repair_utf8(fs::weakly_canonical(fs::absolute(folder)).filename().string());
}

std::map<std::string, std::string> fields_of(const std::string& config, const fs::path& file) {
  const auto fields = flatten_config(parse_config(config, file));
  return {fields.begin(), fields.end()};
}

}  // namespace

void RunFolder::check_usable(const fs::path& path, bool resume) {
  std::error_code ignored;
  if (!fs::exists(path, ignored)) return;
  if (!fs::is_directory(path, ignored)) fail<IoError>(path.string(), " is a file; choose another folder with --out");
  if (is_unused(path)) return;
  const bool is_run =
      fs::exists(path / kRunCheckpoint, ignored) ||
      (fs::exists(path / kRunConfig, ignored) && read_file(path / kRunConfig, kAnySize).starts_with(kConfigMark));
  if (!is_run) fail<IoError>(path.string(), " holds other files; choose another folder with --out");
  if (!resume)
    fail<IoError>(path.string(),
                  " holds an earlier run; continue it with --resume, or choose another folder with --out");
}

RunFolder::RunFolder(const fs::path& path, bool resume) : path_(path), lock_(made(path), O_RDONLY) {
  if (flock(lock_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    fail<IoError>(path.string(), " is in use by another training process");
  }
  check_usable(path, resume);
}

History RunFolder::history(int64_t steps) const {
  const fs::path file = path_ / kRunMetrics;
  return fs::exists(file) ? parse_lines(read_file(file, kAnySize), steps) : History();
}

History RunFolder::begin(const std::string& config, int64_t steps) {
  write_file(path_ / kRunConfig, c10::str(kConfigMark, config));
  const fs::path file = path_ / kRunMetrics;
  History kept = history(steps);
  std::string lines;
  for (const StepRecord& record : kept) lines += to_line(record);
  write_file(file, lines);
  metrics_.emplace(file, O_WRONLY | O_APPEND);
  return kept;
}

void RunFolder::log(const StepRecord& record) {
  const std::string line = to_line(record);
  const ssize_t written = write(metrics_.value().get(), line.data(), line.size());
  if (written != std::ssize(line)) fail_to_write(path_ / kRunMetrics, written < 0 ? errno : ENOSPC);
}

void RunFolder::save(const Checkpoint& checkpoint, const History& history) {
  if (fsync(metrics_.value().get()) != 0) fail_to_write(path_ / kRunMetrics, errno);
  if (!history.empty()) write_file(path_ / kRunPlot, loss_svg(history, title_of(path_)));
  write_checkpoint(checkpoint, path_ / kRunCheckpoint);
}

void RunFolder::finish(const std::string& summary) { write_file(path_ / kRunSummary, summary); }

void check_resumable(const Checkpoint& checkpoint, const fs::path& folder, const std::string& config,
                     const std::string& fingerprint) {
  std::set<std::string> free{"train.threads", "train.device", "train.eval_every", "train.checkpoint_every",
                             "train.init"};
  // Data that is known by its contents may move.
  if (!fingerprint.empty()) free.insert({"data.path", "data.tokenizer"});
  const auto before = fields_of(checkpoint.config, folder / kRunCheckpoint);
  const auto now = fields_of(config, folder / kRunConfig);
  const auto value = [](const auto& fields, const std::string& name) {
    return fields.contains(name) ? fields.at(name) : "not set";
  };
  auto all = before;
  all.insert(now.begin(), now.end());
  std::vector<std::string> differences;
  std::vector<std::string> of_inputs;  // These follow from the data, so they are named only if nothing else is.
  for (const auto& [name, ignored] : all) {
    if (free.contains(name) || value(before, name) == value(now, name)) continue;
    (name.starts_with("inputs.") ? of_inputs : differences)
        .push_back(c10::str(name, " was ", value(before, name), " and is now ", value(now, name)));
  }
  if (differences.empty() && checkpoint.fingerprint != fingerprint) {
    differences.push_back(now.contains("data.path")
                              ? "the data in " + now.at("data.path") + " is not what the run was trained on"
                              : "the data is not what the run was trained on");
  }
  if (differences.empty()) differences = of_inputs;
  if (!differences.empty()) fail<ConfigError>("cannot resume ", folder.string(), ": ", list_names(differences));
}

}  // namespace tensordict::detail
