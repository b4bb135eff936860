#pragma once

// The options of training: read from a config, checked, and written back.

#include <tensordict/models/train.h>

namespace tensordict::detail {

/// The loss, its gradient or the weights are no longer finite, so the last checkpoint is the better one.
struct DivergedError : ConfigError {
  using ConfigError::ConfigError;
};
void check_finite(double value, std::string_view what, std::optional<int64_t> step = {});

/// Both throw OptionError.
void check_options(const OptimizerOptions& options);
void check_options(const TrainOptions& options);

/// `options.steps`, or as many as `options.frames` takes. Throws OptionError if the algorithm has no frames.
int64_t planned_steps(const TrainOptions& options, const AlgorithmTraits& traits);

/// The `train` and `optimizer` sections, but for `train.threads`, `train.metrics` and `train.algorithm`.
/// Reports unknown fields. Does not check that the device exists.
TrainOptions read_train_options(const Config& root);
int64_t read_threads(const Config& root);

/// Their tables, for the reference and for resuming.
FieldList optimizer_field_list();
FieldList train_field_list();

/// Those sections as YAML, for the record of a run that has no config.
std::string options_yaml(const TrainOptions& options);

/// The device that this rank trains on. A GPU without an index is the one of the rank's place on its machine.
at::Device device_for(const TrainOptions& options, const TensorDictModule* model = nullptr);

/// The options of these names, or the defaults of their type.
double momentum_of(const OptimizerOptions& options);
bool is_nesterov(const OptimizerOptions& options);

}  // namespace tensordict::detail
