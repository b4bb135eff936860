#include <tensordict/core/support/message.h>
#include <tensordict/models/config/memory_guard.h>
#include <tensordict/models/data/sources.h>
#include <tensordict/models/train/learner.h>
#include <tensordict/models/train/progress.h>
#include <tensordict/models/train/run_folder.h>
#include <tensordict/models/train/trainer.h>
#include <tensordict/nn/state.h>

#include <spdlog/spdlog.h>

namespace tensordict::detail {
namespace {

namespace fs = std::filesystem;

bool is_due(int64_t step, int64_t every) { return every > 0 && step % every == 0; }

/// The leader's checkpoint, if it has one, on every rank. The other ranks may be on machines without its folder.
std::optional<Checkpoint> find_checkpoint(const TrainOptions& options) {
  const fs::path file = options.folder / kRunCheckpoint;
  const Cluster& cluster = options.cluster;
  const bool found = cluster.is_leader() && options.resume && fs::exists(file);
  std::string bytes = found && cluster.size() > 1 ? read_file(file, std::numeric_limits<std::size_t>::max()) : "";
  cluster.broadcast(bytes);
  if (found) return read_checkpoint(file);
  if (bytes.empty()) return std::nullopt;
  const Scratch scratch(fs::temp_directory_path() / "tensordict", Scratch::Sort::Folder);
  write_file(scratch.path() / kRunCheckpoint, bytes);
  return read_checkpoint(scratch.path() / kRunCheckpoint);
}

/// What every checkpoint of this run holds beside its tensors and its step.
Checkpoint describe_run(const Config& root, const Assembly& parts, const Cluster& cluster) {
  const auto* text = dynamic_cast<const TextualSource*>(parts.data.get());
  Checkpoint checkpoint{TensorDict({}, {}), 0, resolved_yaml(root, parts.inputs),
                        text != nullptr ? text->tokenizer()->to_json() : "", parts.data->fingerprint()};
  std::string leaders = checkpoint.fingerprint;
  cluster.broadcast(leaders);
  if (leaders != checkpoint.fingerprint) fail<ConfigError>("rank ", cluster.rank(), " has other data than rank 0");
  return checkpoint;
}

void load_initial_weights(const Config& root, const fs::path& from, TensorDictModule& model, const Checkpoint& run) {
  try {
    // Weights of the right shape for other characters would load, and mean nothing.
    if (fs::exists(from / kRunCheckpoint) && read_checkpoint(from / kRunCheckpoint).vocabulary != run.vocabulary) {
      fail<ConfigError>("its vocabulary differs from that of this data");
    }
    load_state_dict(model, read_weights(from));
  } catch (const Error& error) {
    root.section("train").fail("init", c10::str("cannot start from ", from.string(), ": ", error.what()));
  }
}

}  // namespace

TrainResult train(const Config& root, const Registry& registry, const TrainOptions& options) {
  const Settings settings = read_settings(root);
  const bool leads = options.cluster.is_leader();
  if (leads) RunFolder::check_usable(options.folder, options.resume);
  Learner learner(root, registry, settings, options.cluster);
  Checkpoint checkpoint = describe_run(root, learner.parts(), options.cluster);

  // A folder that exists is held before its checkpoint is read; a new one is made only once all is known to be sound.
  std::optional<RunFolder> folder;
  if (leads && fs::exists(options.folder)) folder.emplace(options.folder, options.resume);
  if (const std::optional<Checkpoint> earlier = find_checkpoint(options)) {
    if (leads) check_resumable(*earlier, options.folder, checkpoint.config, checkpoint.fingerprint);
    learner.load_state(earlier->tensors);
    checkpoint.step = earlier->step;
  } else if (settings.init) {
    load_initial_weights(root, *settings.init, *learner.parts().model, checkpoint);
  }
  const int64_t first = checkpoint.step;
  if (leads && !folder) folder.emplace(options.folder, options.resume);

  History history;
  if (folder && first >= settings.steps && fs::exists(options.folder / kRunSummary)) {
    spdlog::info("{} has already finished", options.folder.string());
    history = folder->history(first);
    return {true, history.empty() ? StepRecord{.step = first} : history.back()};
  }
  if (folder) {
    history = folder->begin(checkpoint.config, first);
    spdlog::info("{} {} parameters for {} steps{}, in {}", first > 0 ? "Resuming" : "Training",
                 learner.parameter_count(), settings.steps - first,
                 options.cluster.size() > 1 ? c10::str(" on ", options.cluster.size(), " ranks") : "",
                 options.folder.string());
  }

  Progress progress(first, settings.steps);
  StepRecord record = history.empty() ? StepRecord{.step = first} : history.back();
  for (bool stop = false; checkpoint.step < settings.steps && !stop;) {
    stop = options.should_stop();
    // The first step shows whether a batch fits.
    std::optional<MemoryGuard> guard;
    if (checkpoint.step == first) guard.emplace("a step of " + std::to_string(settings.batch_size) + " rows");
    record = learner.step(checkpoint.step++, stop);
    if (!folder) continue;
    const bool is_last = record.step == settings.steps;
    if (is_last || is_due(record.step, settings.eval_every)) learner.evaluate(record);
    history.push_back(record);
    folder->log(record);
    progress.update(history);
    if (is_last || stop || is_due(record.step, settings.checkpoint_every)) {
      checkpoint.tensors = learner.state();
      folder->save(checkpoint, history);
    }
  }
  const bool finished = checkpoint.step >= settings.steps;
  if (folder && finished && !history.empty()) {
    folder->finish(summary_json(history, settings.batch_size, learner.parameter_count()));
  }
  return {finished, record};
}

}  // namespace tensordict::detail
