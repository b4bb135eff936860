#pragma once

#include <tensordict/models/train/algorithm.h>

#include <optional>

namespace tensordict {

enum class OptimizerType : std::uint8_t { AdamW, Sgd, Muon };

/// The weights whose names fit a pattern, and what differs for them.
struct ParameterGroup {
  /// A weight's dotted name, or the name of a module that holds it, with the shell's `*`, `?` and `[...]`.
  std::string pattern;
  std::optional<double> lr{};            ///< Follows the schedule in proportion.
  std::optional<double> weight_decay{};  ///< For every weight of the group, whatever its dimensions.
  bool frozen = false;
  std::optional<OptimizerType> type{};  ///< Under Muon, which of it and AdamW takes the group's matrices.
};

/// The `optimizer` section of a config; docs/reference.md explains each field.
struct OptimizerOptions {
  using Type = OptimizerType;
  enum class Schedule : std::uint8_t { Cosine, Linear, Constant };

  /// Muon leaves to AdamW the weights of fewer than two dimensions, and a Transformer's tables and head.
  Type type = Type::AdamW;
  double lr = 1e-3;
  Schedule schedule = Schedule::Cosine;
  std::optional<double> final_lr{};  ///< A tenth of `lr` unless given.
  int64_t warmup_steps = 0;
  /// AdamW decays weights of two or more dimensions, by 0.01 unless given, and Muon by 0.1. SGD decays all, by 0.
  std::optional<double> weight_decay{};
  double clip = 0;  ///< The greatest joint norm of the gradients; 0 for none.

  double beta1 = 0.9;  ///< These three are AdamW's,
  double beta2 = 0.999;
  double eps = 1e-8;
  std::optional<double> momentum{};  ///< and these two SGD's (0, false) and Muon's (0.95, true).
  std::optional<bool> nesterov{};

  /// A weight belongs to the first group that it fits.
  std::vector<ParameterGroup> groups{};
  std::optional<double> adamw_lr{};  ///< Under Muon, in place of `lr` for the weights that AdamW takes.
};

/// Reads a section of the same fields as `optimizer`, for an algorithm that has a second one.
OptimizerOptions read_optimizer(const Config& section);

/// An update rule with its schedule, clipping and groups.
class Optimizer {
 public:
  using Weights = torch::OrderedDict<std::string, at::Tensor>;

  /// Takes the weights that require a gradient; move them to their device first. One that has several names counts
  /// once. Throws ConfigError for an option that is out of range, a group without weights, or nothing to train.
  Optimizer(const Weights& weights, const OptimizerOptions& options);
  Optimizer(const torch::nn::Module& module, const OptimizerOptions& options)
      : Optimizer(module.named_parameters(), options) {}
  Optimizer(Optimizer&&) noexcept;
  Optimizer& operator=(Optimizer&&) noexcept;
  ~Optimizer();

  /// Those that are not frozen.
  const std::vector<at::Tensor>& parameters() const;
  /// Those that are.
  const std::vector<at::Tensor>& frozen() const;
  /// The rate at step `index` of `steps`. Past the end it stays the last, or a hundredth of `lr` if that is 0.
  double rate(int64_t index, int64_t steps) const;

  /// Small gradients are filled with zeros, to save allocating them. One that nothing then writes counts as none.
  void zero_grad();
  /// Updates the parameters that have a gradient, and returns `lr` and `grad_norm` (before clipping).
  /// Throws ConfigError, and changes nothing, if that norm is not finite.
  Metrics step(int64_t index, int64_t steps);
  /// The same, with the gradients first summed over the ranks.
  Metrics step(const TrainStep& step);
  /// That `step` without any allocation, for the many updates of a small network; returns `grad_norm`.
  double update(const TrainStep& step);

  /// Shared and not copied, with batch size []. Has the same keys before the first step.
  TensorDict state() const;
  /// Copies in what `state` gave for like weights and options, or throws and changes nothing.
  void load_state(const TensorDict& state);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace tensordict
