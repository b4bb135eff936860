// Training steps of a child-sum Tree-LSTM, on one thread. bench/folds.py runs it.
//
//   folds_bench listops FILE tree_lstm|own_cell   mean CPU milliseconds of a step, and the mean loss
//   folds_bench chain|star NODES WIDTH            CPU seconds of a step, and the megabytes that it adds at its peak

#include <tensordict/core/tree.h>
#include <tensordict/models/registry.h>
#include <tensordict/nn/accelerate.h>
#include <tensordict/nn/adamw.h>
#include <tensordict/nn/fold.h>
#include <tensordict/nn/linear.h>
#include <tensordict/nn/make_module.h>
#include <tensordict/nn/sequential.h>

#include <ATen/Parallel.h>
#include <torch/nn/modules/embedding.h>

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <ctime>
#include <fstream>
#include <iostream>
#include <sstream>

using namespace tensordict;

namespace {

constexpr int64_t kHidden = 128, kTrees = 64, kWarmSteps = 5, kTimedSteps = 50;

/// As a user would write it, with no promise of purity.
class OwnCell : public TensorDictModule {
 public:
  OwnCell() : TensorDictModule({"x"}, {"h", "c"}, {{"children", "h"}, {"children", "kept"}}) {}

 private:
  void compute(TensorDict& td) override {
    const bool has_children = td.contains("children");
    torch::Tensor all = input_->forward(td.get("x"));
    if (has_children) all = all + state_->forward(td.get({"children", "h"}));
    const auto gates = all.chunk(3, -1);
    torch::Tensor c = gates[0].sigmoid() * gates[2].tanh();
    if (has_children) c = c + td.get({"children", "kept"});
    td.set("h", gates[1].sigmoid() * c.tanh()).set("c", c);
  }

  std::shared_ptr<Linear> input_ = register_module("input", std::make_shared<Linear>(kHidden, 3 * kHidden));
  std::shared_ptr<Linear> state_ = register_module("state", std::make_shared<Linear>(kHidden, 3 * kHidden, false));
};

class OwnEdge : public TensorDictModule {
 public:
  OwnEdge() : TensorDictModule({"h", "c", {"parent", "x"}}, {"h", "kept"}) {}

 private:
  void compute(TensorDict& td) override {
    td.set("kept", (input_->forward(td.get({"parent", "x"})) + state_->forward(td.get("h"))).sigmoid() * td.get("c"));
  }

  std::shared_ptr<Linear> input_ = register_module("input", std::make_shared<Linear>(kHidden, kHidden));
  std::shared_ptr<Linear> state_ = register_module("state", std::make_shared<Linear>(kHidden, kHidden, false));
};

ModulePtr tree_lstm(int64_t width) {
  const std::filesystem::path path =
      std::filesystem::temp_directory_path() / c10::str("folds_bench_", getpid(), ".yaml");
  std::ofstream(path) << "inputs: {x: {shape: [" << width << "]}, parent: {shape: [], dtype: int64}}\n"
                      << "model: {type: tree_lstm, in_keys: [x], out_keys: [h], hidden_size: " << width << "}\n";
  ModulePtr model = load_pipeline(path);
  std::filesystem::remove(path);
  return model;
}

class Learner {
 public:
  Learner(const ModulePtr& fold, int64_t width)
      : model_(accelerate(std::make_shared<SequentialTensorDict>(
            make_module(torch::nn::Embedding(14, width), {"token"}, {"x"}), fold))),
        head_(width, 10),
        optimizer_(weights(), {.weight_decay = 0}) {}

  double step(const TensorDict& forest, const torch::Tensor& labels) {
    const torch::Tensor roots = forest.get("parent").lt(0).nonzero().squeeze(1);
    const torch::Tensor loss =
        at::cross_entropy_loss(head_.forward(model_->forward(forest.copy()).get("h").index_select(0, roots)), labels);
    optimizer_.zero_grad();
    loss.backward();
    optimizer_.step();
    return loss.item<double>();
  }

 private:
  /// They start as the peers' do.
  std::vector<torch::Tensor> weights() const {
    std::vector<torch::Tensor> all = model_->parameters();
    all.insert(all.end(), {head_.weight, head_.bias});
    for (const torch::Tensor& weight : all) {
      weight.detach().copy_((torch::arange(weight.numel()).square().remainder(1009) / 1009 - 0.5).view_as(weight) / 4);
    }
    return all;
  }

  ModulePtr model_;
  Linear head_;
  AdamW optimizer_;
};

double cpu_seconds() { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

double peak_megabytes() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return static_cast<double>(usage.ru_maxrss) / 1024;
}

TensorDict parse_tree(std::istream& words) {
  const std::vector<std::string> operators{"MIN", "MAX", "MED", "SM"};
  std::vector<int64_t> tokens, parents, above{-1};
  for (std::string word; words >> word;) {
    if (word == ")") above.pop_back();
    if (word == ")" || word == "(") continue;
    parents.push_back(above.back());
    if (word.size() > 1) above.push_back(std::ssize(tokens));
    tokens.push_back(word.size() > 1 ? 10 + (std::ranges::find(operators, word) - operators.begin()) : word[0] - '0');
  }
  return {{{"token", torch::tensor(tokens)}, {"parent", torch::tensor(parents)}}, {std::ssize(tokens)}};
}

/// Batching is timed, and parsing is not.
void time_listops(const std::string& path, Learner learner) {
  std::vector<TensorDict> trees;
  std::vector<int64_t> labels;
  std::ifstream file(path);
  std::string line;
  for (std::getline(file, line); std::getline(file, line);) {
    std::istringstream words(line);
    words >> labels.emplace_back();
    trees.push_back(parse_tree(words));
  }
  double start = 0, loss = 0;
  for (int64_t step = 0; step < kWarmSteps + kTimedSteps; ++step) {
    if (step == kWarmSteps) start = cpu_seconds();
    loss += learner.step(cat_forests(c10::ArrayRef(trees).slice(step * kTrees, kTrees)),
                         torch::tensor(c10::ArrayRef(labels).slice(step * kTrees, kTrees)));
  }
  std::cout << 1000 * (cpu_seconds() - start) / kTimedSteps << ' ' << loss / (kWarmSteps + kTimedSteps) << '\n';
}

void time_one_tree(bool is_chain, int64_t nodes, int64_t width) {
  Learner learner(tree_lstm(width), width);
  const auto step = [&](int64_t count) {
    const torch::Tensor rows = torch::arange(count);
    learner.step({{{"token", rows % 14}, {"parent", (is_chain ? rows : rows.clamp_max(1)) - 1}}, {count}},
                 torch::tensor({0}));
  };
  step(10);
  const double start = cpu_seconds(), before = peak_megabytes();
  step(nodes);
  std::cout << cpu_seconds() - start << ' ' << peak_megabytes() - before << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  at::set_num_threads(1);
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() == 3 && words[0] == "listops") {
    const ModulePtr own =
        std::make_shared<FoldUp>(std::make_shared<OwnCell>(), FoldOptions{.edge = std::make_shared<OwnEdge>()});
    time_listops(words[1], Learner(words[2] == "tree_lstm" ? tree_lstm(kHidden) : own, kHidden));
  } else if (words.size() == 3) {
    time_one_tree(words[0] == "chain", std::stoll(words[1]), std::stoll(words[2]));
  } else {
    std::cerr << "usage: folds_bench listops FILE tree_lstm|own_cell, or folds_bench chain|star NODES WIDTH\n";
    return 1;
  }
}
