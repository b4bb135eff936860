#pragma once

#include <tensordict/models/inferred.h>
#include <tensordict/models/model.h>
#include <tensordict/models/train/algorithm.h>
#include <tensordict/models/train/optimizer.h>

#include <filesystem>

namespace tensordict {

namespace detail {
class Assembler;
class TrainingLoop;
}  // namespace detail

/// The `train` and `optimizer` sections of a config, which docs/reference.md explains, and where the run goes.
struct TrainOptions {
  int64_t steps = 1000;
  /// For an algorithm that acts, in place of `steps`: the run ends with the step that reaches this many frames.
  int64_t frames = 0;
  int64_t batch_size = 64;
  int64_t accumulate = 1;  ///< Batches in a step.
  int64_t seed = 0;
  OptimizerOptions optimizer{};
  /// Modules that run after the loss. The mean of each out key is logged under its name.
  std::vector<ModulePtr> metrics{};
  std::optional<at::Device> device{};  ///< Where the model is, unless given.
  bool bfloat16 = false;
  bool accelerate = true;  ///< Whether modules run through `tensordict::accelerate`. It changes only the rounding.

  int64_t eval_every = 500;  ///< In steps; 0 for only at the end.
  int64_t checkpoint_every = 500;
  /// A checkpoint also comes after this long without one, or twenty times as long as the last one took; 0 for never.
  double checkpoint_seconds = 60;
  int64_t patience = 0;    ///< Ends the run after this many evaluations without a better `monitor`; 0 for never.
  bool keep_best = false;  ///< Ends with the weights of the best evaluation.
  std::string monitor = "val_loss";
  std::optional<bool> maximize{};  ///< Needed unless the name tells, as "val_loss" and "accuracy" do.
  bool tensorboard = false;
  std::filesystem::path init{};  ///< Weights to start from: anything that `read_weights` takes.
  WeightEdits init_edits{};

  std::filesystem::path out{};  ///< The run folder. Without it, nothing is written.
  bool resume = false;          ///< Continues from the folder's checkpoint, if it has one.
  int64_t extend = 0;           ///< Takes this many steps more than the folder's checkpoint has.
  Ranks ranks{};
  Warn warn{};
};

/// Minimises the mean of the first out key of `loss` over batches of `data`, with one optimizer. Moves the modules to
/// the device. Throws ConfigError if one reads a key that neither the data nor an earlier one gives.
std::shared_ptr<Algorithm> make_supervised(ModulePtr model, ModulePtr loss, std::shared_ptr<DataSource> data,
                                           const TrainOptions& options);

/// Takes an algorithm's steps, evaluates, and keeps the run folder. It installs no signal handler and prints nothing.
///
/// An error in a step, an evaluation, a callback or the run's files is thrown once the finished steps have been saved.
class Trainer {
 public:
  /// Told the number of steps done, and what the last one logged. False stops the run, at a checkpoint.
  using Callback = std::function<bool(int64_t step, const Metrics& metrics)>;

  /// Checks the options and resumes, and writes nothing yet. Throws ConfigError, naming the field, for a bad option
  /// and for a run with other options or data; and IoError for a folder that holds other files or is in use.
  Trainer(std::shared_ptr<Algorithm> algorithm, const TrainOptions& options);
  /// With `make_supervised`.
  Trainer(ModulePtr model, ModulePtr loss, const std::shared_ptr<DataSource>& data, const TrainOptions& options);
  Trainer(Trainer&&) noexcept;
  Trainer& operator=(Trainer&&) noexcept;
  ~Trainer();

  /// One step, and the evaluation and checkpoint that are due. Throws ConfigError once the run has finished.
  Metrics step();
  /// The remaining steps. Returns the last one's metrics, with `evaluation()`, and lets go of the run folder.
  Metrics run(const Callback& callback = {});
  /// Evaluates the present weights. Logs nothing, and has no effect on training.
  Metrics evaluate();
  /// Writes a checkpoint now, if there is a run folder and the run has not finished.
  void save();

  int64_t steps_done() const;
  /// At which step the run is to end.
  int64_t last_step() const;
  /// After the last step, or an early stop. The model is then in evaluation mode.
  bool finished() const;
  /// The latest evaluation that was logged; in a finished run that kept its best weights, theirs.
  const Metrics& evaluation() const;
  /// What summary.json holds, as far as the run has come.
  Metrics summary() const;
  const ModulePtr& model() const;

 private:
  friend class Recipe;
  explicit Trainer(std::unique_ptr<detail::TrainingLoop> loop);

  std::unique_ptr<detail::TrainingLoop> loop_;
};

/// The `train.algorithm` section of a config, and the means to build the others. Valid while its factory runs.
class AlgorithmConfig : public Config {
 public:
  /// The whole config. A top-level section that the factory reads is no longer unknown.
  const Config& root() const;
  const Registry& registry() const;
  /// Without `metrics`, and with the device that this rank uses.
  const TrainOptions& options() const { return *options_; }

  /// Each of these builds its section once, on the device. Ask for the data first, as it gives the model's inputs.
  const std::shared_ptr<DataSource>& data() const;
  ModulePtr model() const;
  /// For inputs that do not come from `data`, and `fields` that modules may leave out.
  ModulePtr model(const Specs& inputs, const InferredFields& fields = {}) const;
  ModulePtr loss() const;
  std::vector<ModulePtr> metrics() const;
  /// A further module or loss, such as a critic. It sees the inputs, and what the modules built before it write.
  /// `given` are further entries that the algorithm has for it.
  ModulePtr build(const Config& section, const Specs& given = {}) const;

 private:
  friend class Recipe;
  AlgorithmConfig(Config section, detail::Assembler& assembler, const TrainOptions& options)
      : Config(std::move(section)), assembler_(&assembler), options_(&options) {}

  ModulePtr on_device(ModulePtr module) const;

  detail::Assembler* assembler_;
  const TrainOptions* options_;
};

}  // namespace tensordict
