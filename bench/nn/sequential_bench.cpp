// What a pipeline costs over calling its layers directly: Linear(32, 32) steps at batch 1, on one thread.

#include <tensordict/nn/make_module.h>
#include <tensordict/nn/sequential.h>

#include <ATen/Parallel.h>
#include <torch/nn/modules/linear.h>

#include "../interleave.h"

namespace {

using namespace tensordict;

void linear_steps(benchmark::State& state) {
  at::set_num_threads(1);
  const at::NoGradGuard no_grad;
  std::vector<torch::nn::Linear> layers;
  std::vector<SequentialTensorDict::Step> steps;
  steps.reserve(state.range(0));
  for (int64_t i = 0; i < state.range(0); ++i) {
    steps.emplace_back(make_module(layers.emplace_back(32, 32), {c10::str("h", i)}, {c10::str("h", i + 1)}));
  }
  SequentialTensorDict pipeline(steps);
  const at::Tensor input = at::rand({1, 32});
  const Key output = c10::str("h", state.range(0));
  const TensorDict td({{"h0", input}}, {1});

  const auto direct = [&](std::size_t) {
    at::Tensor hidden = input;
    for (torch::nn::Linear& layer : layers) hidden = layer(hidden);
    return hidden;
  };
  const auto piped = [&](std::size_t) { return pipeline.forward(td).get(output); };
  if (!direct(0).equal(piped(0))) return state.SkipWithError("the sides differ");
  bench::compare(state, direct, piped);
}

BENCHMARK(linear_steps)->ArgName("steps")->Arg(4)->Arg(40);

}  // namespace

BENCHMARK_MAIN();
