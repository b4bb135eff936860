#pragma once

#include <tensordict/models/games/search/nodes.h>

namespace tensordict {
class CompiledModule;
}  // namespace tensordict

namespace tensordict::detail {

/// Asks a network for the priors and values of nodes.
class Evaluator {
 public:
  Evaluator(TensorDictModule& network, Nodes& nodes, const SearchOptions& options);

  /// Evaluates those of `leaves` that are not final, or throws and leaves all of them unevaluated.
  void operator()(std::vector<int32_t>& leaves);

 private:
  /// The memory of a compiled network that reads nothing but what plain rules can write into it.
  struct Direct {
    CompiledModule* network;
    int64_t rows;
    float* board;
    bool* legal;  // null if it is not read
    const float* logits;
    const float* values;
    int64_t values_in_row;
  };

  std::optional<Direct> connect() const;
  bool is_a_value(int64_t numbers) const;
  /// Writes the boards of these leaves, and their legal actions unless `legal` is null.
  void observe(const std::vector<int32_t>& leaves, float* board, bool* legal) const;
  TensorDict inputs(const std::vector<int32_t>& leaves);
  void run_directly(const std::vector<int32_t>& leaves);
  void run_forward(const std::vector<int32_t>& leaves);
  void store(const std::vector<int32_t>& leaves, const float* logits, const float* values, int64_t values_in_row);

  TensorDictModule& network_;
  Nodes& nodes_;
  const Slots& slots_;
  const SearchOptions& options_;
  std::optional<Direct> direct_;
  bool is_planned_;
  std::vector<int32_t> rows_;  // of the latest batch
};

}  // namespace tensordict::detail
