// One training step on every node of tic-tac-toe, with the Transformer of configs/tree_ancestors.yaml. Attention to
// ancestors runs each node once. The baseline is the same model, causal, on each node's path, with no padding.

#include <tensordict/core/tree.h>
#include <tensordict/models/config/document.h>
#include <tensordict/models/dataset.h>
#include <tensordict/models/modules.h>
#include <tensordict/models/registry.h>
#include <tensordict/nn/adamw.h>

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <malloc.h>

#include "../interleave.h"

namespace tensordict::bench {
namespace {

constexpr int64_t kRowsOfPart = 4096;  // nodes, or positions of paths
constexpr int64_t kNodesOfTurn = 4 * kRowsOfPart;

class Side {
 public:
  Side(const Tree& tree, TransformerOptions::Attend attend)
      : tree_(tree), model_(make_model(attend)), optimizer_(model_->parameters(), {}) {}

  void add_forests(const at::Tensor& ids) {
    for (const at::Tensor& part : ids.split(kRowsOfPart)) {
      TensorDict forest = tree_.gather_ancestors(part, {"move", "legal", "optimal"});
      // The part's own nodes come after those above it.
      add(model_->forward(forest).index({at::indexing::Slice(-part.numel())}));
    }
  }

  void add_paths(const at::Tensor& ids) {
    std::map<int64_t, std::vector<NodeId>> by_length;
    for (const NodeId id : at::IntArrayRef(ids.const_data_ptr<int64_t>(), ids.numel()))
      by_length[tree_.depth(id) + 1].push_back(id);
    for (const auto& [length, alike] : by_length) {
      for (const at::Tensor& part : at::tensor(alike, at::kLong).split(kRowsOfPart / length)) {
        TensorDict rows = tree_.gather(part, {"legal", "optimal"});
        add(model_->forward(rows.set("move", tree_.gather_paths(part, {"move"}).values.get("move"))));
      }
    }
  }

  void step() { optimizer_.step(); }
  double loss() const { return loss_; }

 private:
  static ModulePtr make_model(TransformerOptions::Attend attend) {
    at::manual_seed(0);
    return std::make_shared<Transformer>(TransformerOptions{.width = 64,
                                                            .decoder_layers = 3,
                                                            .hidden_width = 128,
                                                            .vocab_size = 10,
                                                            .context = 10,
                                                            .out_features = 9,
                                                            .pool = TransformerOptions::Pool::Last,
                                                            .init_std = 0.1,
                                                            .attend = attend},
                                         TransformerKeys{.tokens = "move"});
  }

  void add(const TensorDict& outputs) {
    const at::Tensor share = criterion_->forward(outputs).get("loss").sum() / tree_.size();
    share.backward();
    loss_ += share.item<double>();
  }

  Tree tree_;
  ModulePtr model_;
  ModulePtr criterion_ = std::make_shared<CrossEntropyLoss>("logits", "optimal", CrossEntropyOptions{.mask = "legal"});
  AdamW optimizer_;
  double loss_ = 0;
};

void tic_tac_toe(benchmark::State& state) {
  at::set_num_threads(1);
  // As the program does, so that neither side's tensors are mapped anew each time.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 1 << 30);
  const DataConfig game{detail::parse_config("{type: tree, game: {rows: 3, columns: 3, k: 3}}", "the benchmark")};
  const Tree tree = *Registry::builtin().make<DataSource>(game)->tree();
  Side ours(tree, TransformerOptions::Attend::Ancestors), theirs(tree, TransformerOptions::Attend::Sequence);
  double ours_us = 0, theirs_us = 0;
  for ([[maybe_unused]] auto step : state) {
    for (const at::Tensor& ids : tree.nodes().split(kNodesOfTurn)) {
      ours_us += microseconds([&] { ours.add_forests(ids); });
      theirs_us += microseconds([&] { theirs.add_paths(ids); });
    }
    ours_us += microseconds([&] { ours.step(); });
    theirs_us += microseconds([&] { theirs.step(); });
  }
  if (std::abs(ours.loss() - theirs.loss()) > 1e-4) state.SkipWithError("the two losses differ");
  state.counters["nodes"] = static_cast<double>(tree.size());
  state.counters["ancestors_s"] = ours_us / 1e6;
  state.counters["paths_s"] = theirs_us / 1e6;
  state.counters["speedup"] = theirs_us / ours_us;
}
BENCHMARK(tic_tac_toe)->Iterations(1);

}  // namespace
}  // namespace tensordict::bench

BENCHMARK_MAIN();
