// How often a trained Connect Four agent gives away a win or a draw: `connect_four_bench RUN POSITIONS.csv`.
// A line of the file is `set,moves,best`: the columns played so far and those that keep the position's result, each
// from 0 and between spaces.

#include <tensordict/core/ops.h>
#include <tensordict/models/games.h>
#include <tensordict/models/model.h>
#include <tensordict/nn/compile.h>

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <fstream>
#include <iomanip>
#include <iostream>
#include <sstream>

namespace {

using namespace tensordict;

struct Set {
  std::string name;
  std::vector<TensorDict> states{};
  std::vector<at::Tensor> best{};
};

std::vector<Set> read_sets(const std::string& path, const TurnBasedGame& game) {
  std::ifstream file(path);
  std::vector<Set> sets;
  std::string name;
  std::getline(file, name);  // the header
  for (std::string moves, best;
       std::getline(file, name, ',') && std::getline(file, moves, ',') && std::getline(file, best);) {
    if (sets.empty() || sets.back().name != name) sets.push_back({name});
    TensorDict& state = sets.back().states.emplace_back(game.start(1));
    const at::Tensor& keeps = sets.back().best.emplace_back(at::zeros({state.get("legal").numel()}));
    int64_t column = 0;
    for (std::istringstream columns(moves); columns >> column;)
      state = game.step(state, at::full({1}, column, at::kLong));
    for (std::istringstream columns(best); columns >> column;) keeps[column] = 1;
  }
  if (sets.empty()) throw IoError(path + " has no positions");
  return sets;
}

void measure(const std::string& run, const std::string& positions) {
  const auto game = make_k_in_a_row({.rows = 6, .columns = 7, .k = 4, .gravity = true});
  const std::vector<Set> sets = read_sets(positions, *game);
  const auto network = compile(*open_model(run).module, game->start(1));
  std::string rule = "|---|---|";
  std::cout << std::fixed << std::setprecision(1) << "| Mistakes, % |";
  for (const Set& set : sets) {
    std::cout << ' ' << set.name << " |";
    rule += "---|";
  }
  std::cout << " Mean |\n" << rule << '\n';
  for (const int64_t simulations : {0, 600}) {
    double sum = 0;
    std::cout << "| " << simulations << " simulations |";
    for (const Set& set : sets) {
      const at::Tensor actions = Search(game, cat(set.states)).run(*network, simulations).action;
      const double mistakes = 100 * (1 - at::stack(set.best).gather(1, actions.unsqueeze(1)).mean().item<double>());
      std::cout << ' ' << mistakes << " |";
      sum += mistakes;
    }
    std::cout << ' ' << sum / static_cast<double>(sets.size()) << " |\n";
  }
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) throw ConfigError("usage: connect_four_bench RUN POSITIONS.csv");
  at::set_num_threads(1);
  measure(argv[1], argv[2]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
