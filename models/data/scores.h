#pragma once

// Measures of a whole model on the held-out rows of a source.

#include <tensordict/models/dataset.h>

namespace tensordict::detail {

/// What `data.split` makes of a batch, or else the batch.
std::vector<TensorDict> parts_of(const Dataset& data, const TensorDict& batch);

/// Calls `visit` with the held-out rows, at most `rows` at a time. If it throws, the error names the first row for
/// which it does so alone.
void for_each_held_out(const Dataset& data, int64_t rows, const std::function<void(const TensorDict&)>& visit);

/// How well the model's `prediction` matches `label`: `accuracy`, `majority` (the share of the commonest class),
/// `balanced_accuracy` (the mean recall) and, for up to 20 classes, `recall_NAME`. A class without one of `names` goes
/// by its number. Holds on to `data` without its scores.
Report label_accuracy(const Dataset& data, Key prediction, Key label, std::vector<std::string> names = {});

/// The share of `targets` that greedy decoding of `source` gives exactly, their `end` token included.
Score exact_match(const Dataset& data, int64_t end);

}  // namespace tensordict::detail
