#pragma once

#include <tensordict/models/inference.h>

namespace tensordict::detail {

/// `given` with the optional inputs that `stored` has and, with `options.compiled`, its module compiled for the first
/// rows, unless it is compiled already. For callers that give `predict` their rows in several calls.
Model compiled_if_asked(const Model& given, const TensorDict& stored, const PredictOptions& options);

}  // namespace tensordict::detail
