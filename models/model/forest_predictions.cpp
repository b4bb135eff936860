#include <tensordict/core/support/message.h>
#include <tensordict/models/config/forests.h>
#include <tensordict/models/data/forests/trees.h>
#include <tensordict/models/data/scores.h>
#include <tensordict/models/model/predict.h>
#include <tensordict/models/modules/forests.h>

#include <ATen/ATen.h>

namespace tensordict::detail {

bool takes_forests(const Model& model) {
  if (reads_forests(*model.module)) return true;
  if (!are_forests(model.inputs) || std::ranges::count(model.module->in_keys(), Key("parent")) == 0) return false;
  // These draw single rows, whatever their entries are called.
  const std::string type = model.data ? model.data->get<std::string>("type", "") : "";
  return type != "tensordict" && type != "table";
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
  const auto blame = [&](int64_t tree, const Error& error) {
    fail<IoError>(bank.file, ":", bank.lines[tree], ": ", error.what());
  };
  for (int64_t start = 0; start < trees.size(); start += options.batch_size) {
    run_rows(start, start + std::min(options.batch_size, trees.size() - start), predict_some, blame);
  }
  return all;
}

}  // namespace tensordict::detail
