#pragma once

#include <tensordict/core/tree.h>
#include <tensordict/models/inference.h>

namespace tensordict {

/// What the model writes for every node, in the order of `tree.nodes()`, with each node's id under `node`.
/// A model that reads `path` or `children` gets them as the `tree` data gave them, `data.max_path` included. An output
/// for each position of such a list is padded with zeros to the longest. The tree's texts come along.
TensorDict predict(const Model& model, const Tree& tree, const PredictOptions& options = {});

}  // namespace tensordict
