#pragma once

#include <tensordict/models/config/config.h>
#include <tensordict/models/config/source.h>

#include <functional>
#include <map>
#include <memory>
#include <string>

namespace tensordict {

class Algorithm;
class Registry;

/// Numbers by name, such as `loss` and `val_loss`.
using Metrics = std::map<std::string, double>;

/// Receives what is worth a warning. The library itself prints nothing.
using Warn = std::function<void(const std::string& message)>;

/// The `data` section of a config, and what its reader is asked for.
struct DataConfig : Config {
  /// Every row is to be held out, as when a model is scored on a test file.
  bool all_held_out = false;
  /// The vocabulary of a trained model, to be used in place of one that is made from the data.
  std::shared_ptr<const Tokenizer> tokenizer{};
  Warn warn = [](const std::string&) {};
  /// The model is to be trained further, so the data may put tokens of its own after those of `tokenizer`.
  bool grows_tokenizer = false;
  /// A trained model's `DataSource::schema`, to be used in place of one that is made from the data; or empty.
  std::string schema{};
  /// For a section that names further types, such as a game; null for the built-in ones. Valid while the factory runs.
  const Registry* registry = nullptr;
  /// `train.accelerate`, for data that the model makes.
  bool accelerate = true;
};

/// A source whose rows the model under training makes, as in self-play.
class ProducedSource : public DataSource {
 public:
  /// The algorithm that fills this source, takes the steps of `learner`, and saves the state of both.
  virtual std::shared_ptr<Algorithm> producer(std::shared_ptr<Algorithm> learner, at::Device device) = 0;
};

struct DataOptions {
  /// Which rows are held out. `Auto` takes the last ones, unless the rows are sorted by an entry and are no series.
  enum class Split : std::uint8_t { Auto, Random, Last };

  double validation = 0.1;  ///< The share of the rows that is held out, from 0 to 1.
  Split split = Split::Auto;
  int64_t seed = 0;  ///< Of a random split.
};

/// Samples the rows of a tensordict, which it shares if they are on the CPU. Several batch dimensions count as one.
/// Throws ConfigError if there are no rows.
std::shared_ptr<DataSource> make_data(const TensorDict& rows, const DataOptions& options = {});

/// Samples whole trees of a forest, whose rows are nodes and whose `parent` is a row or -1; sizes count trees. A loss
/// sees the nodes at which a bool `labelled` is true, by default all. `Auto` holds out random trees. If the model
/// writes `logits` for an int64 `label`, it scores `accuracy` at the roots and `node_accuracy`. Throws TreeError if it
/// is no forest, and ConfigError if no node is labelled.
std::shared_ptr<DataSource> make_forest_data(const TensorDict& forest, const DataOptions& options = {});

}  // namespace tensordict
