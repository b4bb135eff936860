#include <tensordict/core/support/message.h>
#include <tensordict/models/config/support/memory_guard.h>
#include <tensordict/models/data/fingerprint.h>
#include <tensordict/models/data/tokenizer.h>
#include <tensordict/models/model/weights/origin.h>
#include <tensordict/models/train/loop.h>
#include <tensordict/models/train/options.h>
#include <tensordict/models/train/seeding.h>
#include <tensordict/models/train/state.h>
#include <tensordict/nn/kernels/product.h>
#include <tensordict/nn/state.h>
#include <tensordict/nn/support/scopes.h>

#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>

#include <chrono>

namespace tensordict::detail {
namespace {

bool is_due(int64_t step, int64_t every) { return every > 0 && step % every == 0; }

int64_t count_broken_weights(const TensorDictModule& model) {
  const at::NoGradGuard no_grad;
  return std::ranges::count_if(model.parameters(),
                               [](const at::Tensor& weight) { return !weight.isfinite().all().item<bool>(); });
}

std::optional<bool> is_higher_better(const TrainOptions& options) {
  const auto ends = [&](const char* word) { return options.monitor.ends_with(word); };
  if (options.maximize) return options.maximize;
  if (ends("accuracy") || ends("return") || ends("elo") || options.monitor == "score") return true;
  return ends("loss") || ends("error") || ends("mse") || ends("mae") ? std::optional(false) : std::nullopt;
}

bool is_monitored(const TrainOptions& options) { return options.keep_best || options.patience > 0; }

/// The step of the best evaluation, or 0.
int64_t best_step(const History& history, const TrainOptions& options) {
  return step_of_best(history, options.monitor, is_higher_better(options).value_or(false));
}

}  // namespace

TrainingLoop::TrainingLoop(std::shared_ptr<Algorithm> algorithm, TrainOptions options, std::string config,
                           std::vector<std::string> changeable, KeptFiles files, const NamedFiles& named)
    : algorithm_(std::move(algorithm)),
      options_(std::move(options)),
      device_(device_for(options_, model().get())),
      run_{.tensors = TensorDict({}, {}), .config = std::move(config)},
      changeable_(std::move(changeable)),
      files_(std::move(files)),
      frozen_(*model(), nullptr, options_.optimizer.groups),
      broken_weights_(count_broken_weights(*model())) {
  if (!options_.warn) options_.warn = [](const std::string&) {};
  if (options_.extend < 0) fail<ConfigError>("extend must be at least 0, got ", options_.extend);
  if (options_.out.empty() && leads() && (options_.resume || options_.extend > 0 || options_.tensorboard)) {
    fail<ConfigError>(options_.resume        ? "resume"
                      : options_.tensorboard ? "tensorboard"
                                             : "extend",
                      " needs a run folder; set out");
  }
  const AlgorithmTraits traits = algorithm_->traits();
  if (options_.ranks.size() > 1 && !traits.supports_ranks) {
    throw OptionError("train", "algorithm", "it does not support several ranks; start it without mpiexec");
  }
  last_step_ = options_.steps = planned_steps(options_, traits);
  if (options_.bfloat16 && device_.is_cpu() && leads() && !processor_has_bfloat16()) {
    options_.warn(
        "This processor has no bfloat16 instructions, so that precision is likely to be slower than "
        "train.precision=float32.");
  }
  if (traits.tokenizer) run_.vocabulary = traits.tokenizer->to_json();
  run_.schema = traits.schema;
  if (leads() && !options_.out.empty()) {
    folder_.emplace(options_.out, options_.resume || options_.extend > 0, options_.warn);
  }
  std::optional<Checkpoint> earlier = folder_ ? folder_->checkpoint() : std::nullopt;
  if (folder_ && earlier) files_ = folder_->files_to_copy(std::move(files_));
  identify_data(earlier);
  if (folder_ || options_.ranks.size() > 1) identify_files(named, run_, earlier ? &*earlier : nullptr, options_.warn);
  check_ranks_agree(run_, options_.ranks);
  if (leads()) earlier ? resume(*earlier) : start();
  // What cannot be saved is better refused now than after the last step.
  if (folder_) whole_state(*algorithm_, options_.seed);
  if (leads() && !finished_ && is_monitored(options_)) check_monitor();
  follow_leader();
  first_step_ = saved_step_ = run_.step;
  unconcluded_ = run_.step > 0 && !finished_ && options_.extend == 0;
}

void TrainingLoop::identify_data(const std::optional<Checkpoint>& earlier) {
  // A run that begins with another's weights keeps its split, or it would be scored on rows that those have seen.
  std::string known = earlier ? earlier->fingerprint : std::string();
  if (!earlier && leads() && !options_.init.empty()) known = fingerprint_of_weights(options_.init);
  known = options_.ranks.broadcast(known);
  const std::shared_ptr<DataSource> data = algorithm_->traits().data;
  const bool is_known = data && migrate_split(*data, known);
  // A run that was saved without one has nothing to compare.
  if (options_.ranks.any(earlier && known.empty())) return;
  if (!options_.out.empty() || options_.ranks.size() > 1)
    run_.fingerprint = is_known ? known : algorithm_->fingerprint();
}

void TrainingLoop::start() {
  if (options_.extend > 0) fail<IoError>("cannot extend ", options_.out.string(), ": it has no checkpoint");
  if (const std::string refusal = algorithm_->traits().refusal; !refusal.empty()) throw ConfigError(refusal);
  if (options_.init.empty()) return refuse_edits(options_.init_edits);
  try {
    load_trained_weights(*algorithm_, options_.init, options_.init_edits);
  } catch (const Error& error) {
    throw OptionError("train", "init", c10::str("cannot start from ", options_.init.string(), ": ", error.what()));
  }
}

void TrainingLoop::resume(const Checkpoint& earlier) {
  check_resumable(earlier, run_, changeable_, options_.out);
  load_whole_state(*algorithm_, earlier.tensors);
  run_.step = earlier.step;
  // With `resume`, the same command line again goes on with the extension that it began.
  if (options_.resume && earlier.extended_to - earlier.extended_from == options_.extend) options_.extend = 0;
  if (options_.extend > std::numeric_limits<int64_t>::max() - run_.step) fail<ConfigError>("extend is too large");
  run_.extended_from = options_.extend > 0 ? run_.step : earlier.extended_from;
  run_.extended_to = options_.extend > 0 ? run_.step + options_.extend : earlier.extended_to;
  last_step_ = run_.extended_to > 0 ? run_.extended_to : options_.steps;
  history_ = folder_->history(run_.step);
  run_.unlogged = earlier.unlogged;
  if (!run_.unlogged.empty())
    record(history_, run_.step, metrics_at(parse_lines(run_.unlogged, run_.step).history, run_.step));
  last_ = metrics_at(history_, run_.step);

  const std::optional<Metrics> summary = folder_->summary();
  finished_ = summary && (run_.step >= last_step_ || is_out_of_patience());
  if (!finished_) return;
  evaluation_ = last_;
  std::erase_if(evaluation_,
                [&](const auto& entry) { return entry.first == "step_ms" || !summary->contains(entry.first); });
  restore_best();
  model()->eval();
  folder_->release();
}

void TrainingLoop::follow_leader() {
  const Ranks& ranks = options_.ranks;
  if (ranks.size() == 1) return;
  // The other ranks may be on machines without the run folder or the initial weights.
  const TensorDict state = ranks.broadcast(whole_state(*algorithm_, options_.seed));
  const std::vector<int64_t> numbers =
      ranks.broadcast(std::vector<int64_t>{run_.step, last_step_, finished_ ? 1 : 0, options_.extend});
  if (leads()) return;
  load_whole_state(*algorithm_, state);
  run_.step = numbers[0];
  last_step_ = numbers[1];
  finished_ = numbers[2] != 0;
  options_.extend = numbers[3];
}

void TrainingLoop::check_monitor() {
  std::vector<std::string> names;
  for (const auto& entry : evaluate()) names.push_back(entry.first);
  if (std::ranges::count(names, options_.monitor) > 0) {
    if (is_higher_better(options_).has_value()) return;
    throw OptionError("train", "maximize",
                      "set it to true if a higher " + quote(options_.monitor) + " is better, or else to false");
  }
  throw OptionError(
      "train", "monitor",
      "patience and keep_best go by " + quote(options_.monitor) + ", which an evaluation does not give" +
          (names.empty() ? "; it gives nothing, so hold some data out" : suggest(options_.monitor, names)));
}

Metrics evaluate_at(Algorithm& algorithm, int64_t seed, int64_t step, at::Device device,
                    const std::function<Metrics(Algorithm&)>& evaluate) {
  const c10::DeviceGuard on_device(device);
  const SeededGenerators seeded(seed_of(seed, step, kEvaluationStream), device);
  const Evaluating evaluating(*algorithm.model());
  return evaluate(algorithm);
}

void TrainingLoop::begin() {
  if (!folder_ || folder_->is_open()) return;
  folder_->open(run_.config, files_, run_.step, options_.tensorboard);
  saved_at_ = std::chrono::steady_clock::now();
  // The new end is on record before the summary goes, so that resuming finds one of them.
  if (options_.extend > 0 && run_.step == first_step_) {
    save_now();
  }
  folder_->remove_summary();
}

void TrainingLoop::save_now() {
  if (finished_) return;
  saved_step_ = -1;  // The weights may have been changed by hand.
  save();
}

void TrainingLoop::save() {
  if (!folder_ || run_.step == saved_step_) return;
  if (count_broken_weights(*model()) > broken_weights_) check_finite(NAN, "a weight", run_.step);
  begin();
  const auto start = std::chrono::steady_clock::now();
  Checkpoint checkpoint = run_;
  checkpoint.tensors = whole_state(*algorithm_, options_.seed);
  folder_->save(checkpoint);
  saved_step_ = run_.step;
  saved_at_ = std::chrono::steady_clock::now();
  saving_took_ = saved_at_ - start;
}

bool TrainingLoop::is_checkpoint_due() const {
  constexpr int kLeastWorkPerSave = 20;
  if (is_due(run_.step, options_.checkpoint_every)) return true;
  if (!folder_ || options_.checkpoint_seconds == 0) return false;
  const std::chrono::duration<double> since = std::chrono::steady_clock::now() - saved_at_;
  return since.count() >= options_.checkpoint_seconds && since >= kLeastWorkPerSave * saving_took_;
}

void TrainingLoop::saving_on_error(const std::function<void()>& action) {
  try {
    action();
  } catch (const DivergedError&) {
    throw;
  } catch (...) {
    if (!folder_ || run_.step == 0) throw;
    try {
      save();
      folder_->plot(history_);
      options_.warn(c10::str("Step ", run_.step, " is saved in ", options_.out.string(), "."));
    } catch (const std::exception& error) {
      options_.warn(c10::str("Step ", run_.step, " could not be saved: ", plain_message(error)));
    }
    throw;
  }
}

Metrics TrainingLoop::take_step() {
  const auto start = std::chrono::steady_clock::now();
  // The first step shows whether a batch fits.
  std::optional<MemoryGuard> guard;
  if (run_.step == first_step_)
    guard.emplace("a step of " + std::to_string(options_.batch_size) + " rows (train.batch_size)");
  const c10::DeviceGuard on_device(device_);
  const at::AutoGradMode with_grad(true);
  if (!model()->is_training()) model()->train();
  const FrozenParts::Hold held = frozen_.hold();
  TrainStep step(run_.step, options_.steps, options_.seed, device_, options_.ranks);
  Metrics metrics = algorithm_->step(step);
  share_batch_statistics(*model(), options_.ranks);
  if (metrics.contains("loss")) check_finite(metrics.at("loss"), "the loss", run_.step + 1);
  if (is_monitored(options_) && metrics.contains(options_.monitor)) {
    throw OptionError("train", "monitor",
                      "each step logs " + quote(options_.monitor) + " too; give the evaluation's another name");
  }
  metrics["step_ms"] = std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
  return metrics;
}

Metrics TrainingLoop::step() {
  if (finished_) fail<ConfigError>("the run has finished, after ", run_.step, " steps");
  begin();
  if (!run_.unlogged.empty()) saving_on_error([&] { log_step(); });
  if (unconcluded_) saving_on_error([&] { conclude_step(); });
  if (finished_) return last_;
  try {
    last_ = take_step();
  } catch (...) {
    if (algorithm_->traits().saves_after_failed_step) saving_on_error([] { throw; });
    throw;
  }
  ++run_.step;
  record(history_, run_.step, last_);
  unconcluded_ = true;
  saving_on_error([&] {
    log_step();
    conclude_step();
  });
  return last_;
}

void TrainingLoop::log_step() {
  if (!folder_) return;
  try {
    folder_->log(run_.step, last_);
  } catch (const IoError&) {
    // The checkpoint keeps the line until the file takes it.
    run_.unlogged = to_line(run_.step, last_);
    saved_step_ = -1;
    throw;
  }
  run_.unlogged.clear();
}

bool TrainingLoop::is_evaluation_due() const {
  return run_.step >= last_step_ || is_due(run_.step, options_.eval_every);
}

void TrainingLoop::conclude_step() {
  const bool is_last = run_.step >= last_step_;
  const bool evaluates = is_evaluation_due();
  // A first evaluation is the one that may crash the process or run out of memory.
  if (is_last || is_checkpoint_due() || (evaluates && (options_.keep_best || !has_evaluated_))) save();
  if (evaluates && leads()) log_evaluation();
  if (folder_ && saved_step_ == run_.step) folder_->plot(history_);
  if (is_last || (evaluates && options_.patience > 0 && options_.ranks.any(is_out_of_patience()))) finish();
  unconcluded_ = false;
}

void TrainingLoop::log_evaluation() {
  // An evaluation that has failed is tried again only at the end of the run.
  unconcluded_ = run_.step >= last_step_;
  evaluation_ = evaluate();
  unconcluded_ = has_evaluated_ = true;
  for (const auto& [name, value] : evaluation_) last_[name] = value;
  record(history_, run_.step, evaluation_);
  if (options_.keep_best && best_step(history_, options_) == run_.step) {
    if (folder_) {
      folder_->keep_as_best();
    } else {
      best_weights_ = state_dict(*model()).clone();
    }
  }
  log_step();
}

bool TrainingLoop::is_out_of_patience() const {
  const auto curve = history_.find(options_.monitor);
  if (options_.patience == 0 || curve == history_.end()) return false;
  const int64_t since = std::max(best_step(history_, options_), run_.extended_from);
  return std::ranges::count_if(curve->second, [&](const CurvePoint& point) { return point.step > since; }) >=
         options_.patience;
}

void TrainingLoop::restore_best() {
  const int64_t best = options_.keep_best ? best_step(history_, options_) : 0;
  if (best == 0) return;
  load_state_dict(*model(), folder_ ? folder_->best_weights() : best_weights_.value());
  const Metrics then = metrics_at(history_, best);
  std::erase_if(evaluation_, [&](const auto& entry) { return !then.contains(entry.first); });
  for (auto& [name, value] : evaluation_) value = then.at(name);
}

void TrainingLoop::finish() {
  save();
  restore_best();
  if (options_.keep_best && options_.ranks.size() > 1) {
    load_state_dict(*model(), options_.ranks.broadcast(state_dict(*model())));
  }
  model()->eval();
  if (folder_) {
    folder_->plot(history_);
    folder_->finish(summary());
  }
  finished_ = true;
}

Metrics TrainingLoop::summary() const {
  const AlgorithmTraits traits = algorithm_->traits();
  Metrics summary = traits.summary;
  if (traits.frames_per_step > 0) {
    summary["frames"] = static_cast<double>(run_.step) * static_cast<double>(traits.frames_per_step);
    if (const auto times = history_.find("step_ms"); times != history_.end()) {
      for (const CurvePoint& time : times->second) summary["seconds"] += time.value / 1000;
    }
  }
  if (!summary.contains("parameters")) {
    for (const at::Tensor& weight : model()->parameters()) summary["parameters"] += static_cast<double>(weight.numel());
  }
  summary.insert(evaluation_.begin(), evaluation_.end());
  summary.merge(summarize(history_));
  summary["steps"] = static_cast<double>(run_.step);
  if (const int64_t best = options_.keep_best ? best_step(history_, options_) : 0) {
    summary["best_step"] = static_cast<double>(best);
  }
  return summary;
}

Metrics TrainingLoop::run(const Trainer::Callback& callback) {
  const auto let_go = c10::make_scope_exit([&] {
    if (folder_) folder_->release();
  });
  while (!finished_) {
    const int64_t before = run_.step;
    step();
    bool stop = false;
    if (callback && run_.step > before) saving_on_error([&] { stop = !callback(run_.step, last_); });
    if (finished_ || !options_.ranks.any(stop)) continue;
    save();
    if (folder_) folder_->plot(history_);
    break;
  }
  Metrics result = evaluation_;
  result.insert(last_.begin(), last_.end());
  return result;
}

}  // namespace tensordict::detail
