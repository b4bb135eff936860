#pragma once

#include <tensordict/models/inference.h>

namespace tensordict::detail {

/// With `options.compiled`, `model` with its module compiled for the first rows of `stored`, unless it is compiled
/// already. For callers that give `predict` their rows in several calls.
Model compiled_if_asked(const Model& model, const TensorDict& stored, const PredictOptions& options);

}  // namespace tensordict::detail
