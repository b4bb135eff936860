#pragma once

#include <tensordict/models/data/forests/lexicon.h>
#include <tensordict/models/inference.h>

namespace tensordict::detail {

/// Whether the model's rows are the nodes of a forest, which it must be given tree by tree.
bool takes_forests(const Model& model);

inline bool has_bracket_data(const Model& model) {
  return model.data && model.data->get<std::string>("type", {}) == "brackets";
}

/// What the model writes at the root of each tree of `bank`. If it fails, the error names the line of the first tree
/// on which it does.
TensorDict predict_roots(const Model& model, const Treebank& bank, const Lexicon& lexicon,
                         const PredictOptions& options);

}  // namespace tensordict::detail
