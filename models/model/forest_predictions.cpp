#include <tensordict/core/support/message.h>
#include <tensordict/models/config/forests.h>
#include <tensordict/models/data/forests/trees.h>
#include <tensordict/models/model/forest_predictions.h>
#include <tensordict/models/modules/forests.h>

#include <ATen/ATen.h>

namespace tensordict::detail {

bool takes_forests(const Model& model) {
  return reads_forests(*model.module) ||
         (are_forests(model.inputs) && std::ranges::count(model.module->in_keys(), Key("parent")) > 0);
}

TensorDict predict_roots(const Model& model, const Treebank& bank, const Lexicon& lexicon,
                         const PredictOptions& options) {
  std::vector<int64_t> counts(bank.words.size());
  for (const int64_t word : bank.word_of) {
    if (word != Words::kNone) ++counts[word];
  }
  const Trees trees(bank.file, TensorDict({{"token", lexicon.tokens(bank, counts, 1, model.data->warn)},
                                           {"parent", at::tensor(bank.parents, at::kLong)},
                                           {"position", sibling_positions(bank.parents)}},
                                          {std::ssize(bank.parents)}));
  TensorDict all({}, {trees.size()});
  const auto predict_some = [&](int64_t begin, int64_t end) {
    const TensorDict forest = trees.take(begin, end);
    all.index_put_({at::indexing::Slice(begin, end)},
                   predict(model, forest, options).index({forest.get("parent") < 0}));
  };
  for (int64_t begin = 0, end = 0; begin < trees.size(); begin = end) {
    end = begin + std::min(options.batch_size, trees.size() - begin);
    try {
      predict_some(begin, end);
    } catch (const Error&) {
      for (int64_t tree = begin; tree < end; ++tree) {
        try {
          predict_some(tree, tree + 1);
        } catch (const Error& error) {
          fail<IoError>(bank.file, ":", bank.lines[tree], ": ", error.what());
        }
      }
      throw;
    }
  }
  return all;
}

}  // namespace tensordict::detail
