#pragma once

#include <tensordict/models/data/forests/lexicon.h>
#include <tensordict/models/inference.h>

namespace tensordict::detail {

/// `given` with the optional inputs that `stored` has and, with `options.compiled`, its module compiled for the first
/// rows, unless it is compiled already. For callers that give `predict` their rows in several calls.
Model compiled_if_asked(const Model& given, const TensorDict& stored, const PredictOptions& options);

/// Values that any module takes: a scale must be positive, and a mask must allow something.
TensorDict made_up_rows(const Specs& specs, int64_t count);

/// Whether the model's rows are the nodes of a forest, which it must be given tree by tree.
bool takes_forests(const Model& model);

inline bool has_bracket_data(const Model& model) {
  return model.data && model.data->get<std::string>("type", {}) == "brackets";
}

/// What the model writes at the root of each tree of `bank`. If it fails, the error names the line of the first tree
/// on which it does.
TensorDict predict_roots(const Model& model, const Treebank& bank, const Lexicon& lexicon,
                         const PredictOptions& options);

/// `output` with copies of those texts of `input` that fit its rows, and whose keys are free.
TensorDict with_texts_of(const TensorDict& input, TensorDict output);

}  // namespace tensordict::detail
