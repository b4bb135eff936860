// Search on one thread: simulations per second, and the share of the time that is spent outside the network.

#include <tensordict/models/games.h>
#include <tensordict/nn/accelerate.h>
#include <tensordict/nn/compile.h>
#include <tensordict/nn/linear.h>
#include <tensordict/nn/module.h>

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <benchmark/benchmark.h>

#include <cmath>
#include <sstream>

#include "../interleave.h"

namespace {

using namespace tensordict;

constexpr int64_t kSimulations = 64;
constexpr int64_t kMoves = 4;
constexpr KInARowOptions kConnectFour{.rows = 6, .columns = 7, .k = 4, .gravity = true};

/// An untrained policy-value MLP, on the kernel that configs use.
class Network : public TensorDictModule {
 public:
  Network(const TurnBasedGame& game, int64_t width, int64_t layers) : TensorDictModule({"board"}, {"logits", "value"}) {
    for (int64_t layer = 0; layer <= layers; ++layer) {
      const int64_t inputs = layer == 0 ? game.start(1).get("board").numel() : width;
      const int64_t outputs = layer == layers ? 1 + game.start(1).get("legal").numel() : width;
      weights_.push_back(at::randn({outputs, inputs}) * std::sqrt(2.0 / static_cast<double>(inputs)));
      biases_.push_back(at::zeros({outputs}));
    }
  }

 private:
  void compute(TensorDict& td) override {
    at::Tensor hidden = td.get("board");
    for (std::size_t layer = 0; layer < weights_.size(); ++layer) {
      hidden = fast_linear(layer == 0 ? hidden : hidden.relu_(), weights_[layer], biases_[layer]);
    }
    td.set("logits", hidden.slice(1, 1)).set("value", hidden.select(1, 0).tanh());
  }

  std::vector<at::Tensor> weights_, biases_;
};

/// The first moves of many games, with root noise and subtree reuse. The network promises nothing.
void connect_four(benchmark::State& state) {
  at::set_num_threads(1);
  at::manual_seed(0);
  const int64_t roots = state.range(0);
  const auto game = make_k_in_a_row(kConnectFour);
  const auto network = accelerate(std::make_shared<Network>(*game, state.range(1), state.range(2)));
  for ([[maybe_unused]] auto iteration : state) {
    Search search(game, game->start(roots), {.noise = 0.25});
    for (int64_t move = 0; move < kMoves; ++move) {
      search.reroot(search.run(*network, kSimulations).policy.multinomial(1).squeeze(1));
    }
  }
  state.counters["simulations"] = {static_cast<double>(roots * kMoves * kSimulations),
                                   benchmark::Counter::kIsIterationInvariantRate};
}

BENCHMARK(connect_four)
    ->ArgNames({"roots", "width", "layers"})
    ->ArgsProduct({{1, 16, 256}, {128}, {2}})
    ->ArgsProduct({{1, 16, 256}, {256, 512}, {3}})
    ->Unit(benchmark::kMillisecond);

/// The same with the network compiled, and the time of one move's search.
void compiled(benchmark::State& state) {
  at::set_num_threads(1);
  at::manual_seed(0);
  const int64_t roots = state.range(0);
  const auto game = make_k_in_a_row(kConnectFour);
  Network original(*game, state.range(1), state.range(2));
  const auto network = compile(original, game->start(roots));
  std::vector<double> times;
  for ([[maybe_unused]] auto iteration : state) {
    Search search(game, game->start(roots), {.noise = 0.25});
    for (int64_t move = 0; move < kMoves; ++move) {
      times.push_back(bench::microseconds(
          [&] { search.reroot(search.run(*network, kSimulations).policy.multinomial(1).squeeze(1)); }));
    }
  }
  std::ranges::sort(times);
  state.counters["move_us"] = times[times.size() / 2];
  state.counters["move_p99_us"] = times[times.size() * 99 / 100];
  state.counters["simulations"] = {static_cast<double>(roots * kMoves * kSimulations),
                                   benchmark::Counter::kIsIterationInvariantRate};
}

BENCHMARK(compiled)
    ->ArgNames({"roots", "width", "layers"})
    ->ArgsProduct({{1, 16, 256}, {128}, {2}})
    ->ArgsProduct({{1, 16, 256}, {256, 512}, {3}})
    ->Unit(benchmark::kMillisecond);

/// The mean number of edges that a simulation of `search` has gone down, from its drawing of the first root.
double mean_depth(const Search& search, int64_t simulations) {
  std::istringstream lines(search.dot(0, simulations));
  double visits = 0;
  for (std::string line; std::getline(lines, line);) {
    if (const std::size_t label = line.find("label=\""); line.find(" visit") != std::string::npos) {
      visits += std::stod(line.substr(line.find_first_of("0123456789", label)));
    }
  }
  return visits / static_cast<double>(simulations) - 1;
}

/// One long search from 64 empty boards: what a simulation costs as the trees grow.
void growing(benchmark::State& state) {
  constexpr int64_t kRoots = 64;
  at::set_num_threads(1);
  at::manual_seed(0);
  const int64_t simulations = state.range(0);
  const auto game = make_k_in_a_row(kConnectFour);
  Network original(*game, 128, state.range(1));
  const auto network = compile(original, game->start(kRoots));
  std::optional<Search> search;
  std::vector<double> times;
  for ([[maybe_unused]] auto iteration : state) {
    times.push_back(bench::microseconds([&] { search.emplace(game, game->start(kRoots)).run(*network, simulations); }));
  }
  state.counters["depth"] = mean_depth(*search, simulations);
  state.counters["seconds"] = bench::median(times) / 1e6;
}

// With no hidden layer, nearly all of the time is the search's own.
BENCHMARK(growing)
    ->ArgNames({"simulations", "layers"})
    ->ArgsProduct({{100, 1000, 10'000}, {0, 2}})
    ->Unit(benchmark::kMillisecond);

/// The workload of peers/mctx_search.py: one search with root noise from empty boards.
void tic_tac_toe(benchmark::State& state) {
  constexpr int64_t kFewer = 32;
  at::set_num_threads(1);
  const auto game = make_k_in_a_row();
  Network network(*game, 128, 2);
  for ([[maybe_unused]] auto iteration : state) {
    Search(game, game->start(state.range(0)), {.noise = 0.25}).run(network, kFewer);
  }
  state.counters["simulations"] = {static_cast<double>(state.range(0) * kFewer),
                                   benchmark::Counter::kIsIterationInvariantRate};
}

BENCHMARK(tic_tac_toe)->ArgName("roots")->Arg(16)->Arg(256)->Unit(benchmark::kMillisecond);

}  // namespace

BENCHMARK_MAIN();
