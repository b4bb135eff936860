#pragma once

#include <tensordict/models/dataset.h>
#include <tensordict/models/train/ranks.h>
#include <tensordict/nn/module.h>

namespace tensordict {

class AlgorithmConfig;

/// One step of a run, with all of its randomness.
///
/// While it lives, LibTorch's default generators are seeded from the run's seed, the step's number and the rank;
/// afterwards they are as they were. So the seed is a run's whole random state.
class TrainStep {
 public:
  TrainStep(int64_t index, int64_t steps, int64_t seed = 0, at::Device device = at::kCPU, const Ranks& ranks = {});
  TrainStep(const TrainStep&) = delete;
  TrainStep& operator=(const TrainStep&) = delete;
  ~TrainStep();

  /// Counts from 0.
  int64_t index() const { return index_; }
  /// How many steps were planned. The indices of an extended run go past that.
  int64_t steps() const { return steps_; }
  const Ranks& ranks() const { return ranks_; }
  /// A CPU generator that is the same on every rank, for drawing batches.
  at::Generator& generator() { return generator_; }
  /// Runs `action` with default generators that are the same on every rank too.
  void alike_on_all_ranks(const std::function<void()>& action);

 private:
  struct Seeded;

  int64_t index_;
  int64_t steps_;
  int64_t seed_;
  at::Device device_;
  Ranks ranks_;
  at::Generator generator_;
  std::uint64_t shared_streams_ = 0;
  std::unique_ptr<Seeded> seeded_;
};

struct AlgorithmTraits {
  /// Whether `step` keeps the weights of several ranks equal. Otherwise mpiexec is refused.
  bool supports_ranks = false;
  /// Whether the state is fit to be saved after `step` has thrown, so that the steps before it are not lost.
  bool saves_after_failed_step = false;
  /// Saved with the run.
  std::shared_ptr<const Tokenizer> tokenizer{};
  /// Goes into summary.json. `parameters` is the model's count unless it is given.
  Metrics summary{};
  /// The data's `DataSource::schema`, which is saved with the run.
  std::string schema{};
  /// How many frames a step takes from environments, on all ranks together. Above 0, a run may be given in frames,
  /// and its summary has `frames`, and the `seconds` that the steps took.
  int64_t frames_per_step = 0;
  /// A mistake for which a new run is refused. One that has begun may go on, and be scored.
  std::string refusal{};
  /// What it learns from, if that is a source. A run that goes on from a stored one gives it that run's split.
  std::shared_ptr<DataSource> data{};
};

/// A way to learn: what one step is, how to evaluate, and what a checkpoint must hold. A `Trainer` does the rest.
class Algorithm {
 public:
  /// What the factory of `registry.add<Algorithm>(type, factory)` is given.
  using Section = AlgorithmConfig;

  virtual ~Algorithm() = default;

  /// What the run is for: `open_model` gives these weights.
  const ModulePtr& model() const { return model_; }

  /// Learns a little, with the model in training mode. The results are logged; `loss` is the one that progress shows,
  /// and the run ends if it is not finite.
  virtual Metrics step(TrainStep& step) = 0;
  /// Called with the model in evaluation mode and without grad. It must not change what later steps do.
  /// A result called `val_NAME` is plotted beside the steps' NAME.
  virtual Metrics evaluate() { return {}; }

  /// All that resuming needs besides the model's weights, with batch size []. The keys `model` and `random` are taken.
  virtual TensorDict state() const { return TensorDict({}, {}); }
  virtual void load_state(const TensorDict& /*state*/) {}
  /// A short text that changes when the data does, so that a run is not resumed on other data.
  virtual std::string fingerprint() const { return {}; }
  virtual AlgorithmTraits traits() const { return {}; }

 protected:
  /// Throws ConfigError if `model` is null.
  explicit Algorithm(ModulePtr model);

 private:
  ModulePtr model_;
};

}  // namespace tensordict
