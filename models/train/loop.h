#pragma once

#include <tensordict/models/train.h>
#include <tensordict/models/train/frozen.h>
#include <tensordict/models/train/run/files.h>
#include <tensordict/models/train/run/folder.h>

#include <chrono>

namespace tensordict::detail {

/// The evaluation of a run after `step` steps, with the randomness and the modes that it has there.
Metrics evaluate_at(Algorithm& algorithm, int64_t seed, int64_t step, at::Device device,
                    const std::function<Metrics(Algorithm&)>& evaluate = &Algorithm::evaluate);

/// All that a Trainer does. With several ranks, each takes the steps, and the leader does the rest.
class TrainingLoop {
 public:
  /// `config` is the resolved YAML that describes the run, and `changeable` the paths in it that its types let a
  /// resumed run change. Its folder keeps the `files`, and it knows the `named` ones by their contents.
  TrainingLoop(std::shared_ptr<Algorithm> algorithm, TrainOptions options, std::string config,
               std::vector<std::string> changeable = {}, KeptFiles files = {}, const NamedFiles& named = {});

  Metrics step();
  Metrics run(const Trainer::Callback& callback);
  Metrics evaluate() { return evaluate_at(*algorithm_, options_.seed, run_.step, device_); }
  void save_now();

  int64_t steps_done() const { return run_.step; }
  int64_t last_step() const { return last_step_; }
  bool finished() const { return finished_; }
  const Metrics& evaluation() const { return evaluation_; }
  Metrics summary() const;
  const ModulePtr& model() const { return algorithm_->model(); }

 private:
  bool leads() const { return options_.ranks.is_leader(); }
  bool is_evaluation_due() const;
  bool is_checkpoint_due() const;
  void identify_data(const std::optional<Checkpoint>& earlier);
  void start();
  void resume(const Checkpoint& earlier);
  void follow_leader();
  void check_monitor();

  void begin();
  /// Unless this step is saved already.
  void save();
  Metrics take_step();
  void log_step();
  void conclude_step();
  void log_evaluation();
  bool is_out_of_patience() const;
  void finish();
  void restore_best();
  /// Runs `action`, and saves the finished steps if it throws.
  void saving_on_error(const std::function<void()>& action);

  std::shared_ptr<Algorithm> algorithm_;
  TrainOptions options_;
  at::Device device_;
  Checkpoint run_;  // without its tensors
  std::vector<std::string> changeable_;
  KeptFiles files_;
  std::optional<RunFolder> folder_;
  FrozenParts frozen_;
  History history_;
  Metrics last_;  // of the latest step
  Metrics evaluation_;
  std::optional<TensorDict> best_weights_;  // where there is no folder to keep them in

  int64_t first_step_ = 0;  // of this process
  int64_t last_step_ = 0;
  int64_t saved_step_ = 0;
  std::chrono::steady_clock::time_point saved_at_;  // or when this process began its steps
  std::chrono::steady_clock::duration saving_took_{};
  int64_t broken_weights_;  // how many were not finite from the start
  bool has_evaluated_ = false;
  bool unconcluded_ = false;  // the latest step may still owe its evaluation, or the end of the run
  bool finished_ = false;
};

}  // namespace tensordict::detail
