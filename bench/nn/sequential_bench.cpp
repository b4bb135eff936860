// What a pipeline costs over its bare layers: Linear(32, 32) steps at batch 1, on one thread.

#include <tensordict/nn/make_module.h>
#include <tensordict/nn/sequential.h>

#include <ATen/Parallel.h>
#include <torch/nn/modules/linear.h>

#include "../growth.h"

namespace {

using namespace tensordict;

struct Chain {
  explicit Chain(int64_t length) : output(c10::str("h", length)) {
    for (int64_t i = 0; i < length; ++i) {
      steps.emplace_back(make_module(layers.emplace_back(32, 32), {c10::str("h", i)}, {c10::str("h", i + 1)}));
    }
    pipeline = std::make_shared<SequentialTensorDict>(steps);
  }

  at::Tensor direct() {
    at::Tensor hidden = input;
    for (torch::nn::Linear& layer : layers) hidden = layer(hidden);
    return hidden;
  }

  at::Tensor piped() const { return pipeline->forward(td).get(output); }

  /// All that LibTorch needs to make one module of several.
  void register_layers() const {
    torch::nn::Module parent;
    for (std::size_t i = 0; i < layers.size(); ++i) parent.register_module(std::to_string(i), layers[i]);
  }

  std::vector<torch::nn::Linear> layers;
  std::vector<SequentialTensorDict::Step> steps;
  std::shared_ptr<SequentialTensorDict> pipeline;
  at::Tensor input = at::rand({1, 32});
  TensorDict td{{{"h0", input}}, {1}};
  Key output;
};

/// At 4 steps and at 40.
void chains(benchmark::State& state, void (*baseline)(Chain&), void (*subject)(Chain&)) {
  at::set_num_threads(1);
  const at::NoGradGuard no_grad;
  std::vector<bench::Sides> sizes;
  for (const int64_t length : {4, 40}) {
    const auto chain = std::make_shared<Chain>(length);
    if (!chain->direct().equal(chain->piped())) return state.SkipWithError("the sides differ");
    sizes.push_back({"steps", [=] { baseline(*chain); }, [=] { subject(*chain); }});
  }
  bench::compare_growth(state, sizes);
}

BENCHMARK_CAPTURE(chains, forward, [](Chain& chain) { chain.direct(); }, [](Chain& chain) { chain.piped(); });
BENCHMARK_CAPTURE(
    chains, construct, [](Chain& chain) { chain.register_layers(); },
    [](Chain& chain) { const SequentialTensorDict made(chain.steps); });
BENCHMARK_CAPTURE(
    chains, select_subsequence, [](Chain& chain) { chain.register_layers(); },
    [](Chain& chain) { chain.pipeline->select_subsequence(Keys(1, chain.output)); });

}  // namespace

BENCHMARK_MAIN();
