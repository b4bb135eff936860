#pragma once

#include <tensordict/models/games/search/evaluator.h>
#include <tensordict/models/games/search/selection.h>

namespace tensordict::detail {

/// One `Search::run`.
class Simulations {
 public:
  /// `ranges` has one for each root, and outlasts the run.
  Simulations(Nodes& nodes, std::vector<ValueRange>& ranges, TensorDictModule& network, const SearchOptions& options,
              const std::optional<at::Generator>& generator);

  SearchResult run(int64_t simulations);

 private:
  /// A simulation on its way down.
  struct Descent {
    int32_t root;  // its place among the roots
    Edge at;
  };
  struct Root {
    int64_t left;  // simulations
    Halving halving;
    int32_t first_action = 0;  // of its latest descent
    bool waits = false;        // for the next round
  };

  bool is_gumbel() const { return options_.policy == SearchOptions::Policy::Gumbel; }
  void prepare_roots(int64_t simulations);
  void add_dirichlet_noise();
  void add_gumbel_noise();

  /// False if no root has a simulation left.
  bool take_round();
  bool start_descents();
  void descend();
  int32_t choose_at_root(int32_t root);
  int32_t choose(int32_t root, int32_t index);
  /// Marks an edge as pending. False if it was already.
  bool claim(Edge edge);
  void count_descent(int32_t root);
  void expand_frontier();
  void back_up(int32_t root, int32_t leaf);
  void note_leaf(ValueRange& range, int32_t leaf) const;
  void weigh_outcomes(int32_t index);

  SearchResult result();
  int32_t best_action(int32_t root);

  Nodes& nodes_;
  Slots& slots_;
  std::vector<ValueRange>& ranges_;
  const SearchOptions& options_;
  const std::optional<at::Generator>& generator_;
  Evaluator evaluate_;
  Selector selector_;

  std::vector<Root> roots_;
  // [roots, lanes], apart from the edges so that noise does not pile up over runs: priors, or Gumbel's noisy logits.
  std::vector<float> preferences_;
  std::vector<int32_t> counts_;  // [roots, lanes]: the visits of this run
  std::vector<Descent> level_, frontier_, ends_;
  std::vector<Edge> edges_, claimed_;
  std::vector<int32_t> leaves_;
  std::vector<float> returns_;  // [players]
};

}  // namespace tensordict::detail
