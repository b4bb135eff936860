#pragma once

// The numbers that stand for the words and the labels of bracketed trees. A run keeps them.

#include <tensordict/models/data/forests/brackets.h>
#include <tensordict/models/dataset.h>

namespace tensordict::detail {

struct Lexicon {
  enum class Labels : std::uint8_t { None, Whole, Real, Names };

  /// The tokens of a node without a word and of an unknown word. Those of `words` follow.
  static constexpr int64_t kNoWord = 0;
  static constexpr int64_t kUnknown = 1;
  static constexpr int64_t kFirstWord = 2;

  /// Of what `schema` wrote; nothing for any other text.
  static std::optional<Lexicon> from_schema(const std::string& schema);
  std::string schema() const;

  /// Takes the words that `counts`, which has a number for each of the bank's, finds at least `least` times.
  void learn_words(const Treebank& bank, const std::vector<int64_t>& counts, int64_t least);
  /// Throws IoError if numbers and names are mixed, unless all are to be names.
  void learn_labels(const Treebank& bank, bool are_names);

  /// The token of each node. Tells `warn` of the unknown words that `counts` finds at least `least` times.
  at::Tensor tokens(const Treebank& bank, const std::vector<int64_t>& counts, int64_t least, const Warn& warn) const;
  /// The label of each node, and 0 where there is none. Throws IoError, naming the line, for one that does not fit.
  at::Tensor labels(const Treebank& bank) const;

  bool lowercase = false;
  std::vector<std::string> words{};
  Labels sort = Labels::None;
  std::vector<std::string> names{};
  int64_t classes = 0;  // these two size a model, so later files keep them
  int64_t positions = 0;
};

/// The fields of the data type `brackets` that say how to read a file.
BracketFormat read_bracket_format(const DataConfig& config);

}  // namespace tensordict::detail
