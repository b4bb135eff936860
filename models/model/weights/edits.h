#pragma once

#include <tensordict/models/model.h>

namespace tensordict::detail {

/// `edit_weights` for a model that is to be trained, whose own weights are `fresh`: they stand in for those that are
/// ignored. A pattern may also fit only weights of the model, which then need not be stored.
TensorDict edit_initial_weights(const TensorDict& stored, const WeightEdits& edits, const TensorDict& fresh);

}  // namespace tensordict::detail
