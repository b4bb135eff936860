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
class Tokenizer;

/// Numbers by name, such as `loss` and `val_loss`.
using Metrics = std::map<std::string, double>;

/// Judges a whole model, which is on `device`, in evaluation mode and without grad. Nothing, if it cannot.
using Score = std::function<std::optional<double>(TensorDictModule& model, at::Device device)>;

/// The same for several numbers that one pass over the data gives.
using Report = std::function<Metrics(TensorDictModule& model, at::Device device)>;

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
  /// A trained model's `Dataset::schema`, to be used in place of one that is made from the data; or empty.
  std::string schema{};
  /// For a section that names further types, such as a game; null for the built-in ones. Valid while the factory runs.
  const Registry* registry = nullptr;
  /// `train.accelerate`, for data that the model makes.
  bool accelerate = true;
};

/// A data source, and what belongs with it. `registry.add<Dataset>(type, factory)` adds a data type that has more than
/// the source that `add_data` takes.
struct Dataset {
  using Section = DataConfig;

  std::shared_ptr<DataSource> source;
  /// Of text. It is saved with the run.
  std::shared_ptr<const Tokenizer> tokenizer{};
  /// The task's own measures, which each evaluation reports under these names.
  std::map<std::string, Score> scores{};
  /// Says where a held-out row comes from, for error messages: "line 12".
  std::function<std::string(int64_t row)> locate{};
  /// For data that the model makes: gives the algorithm that fills `source`, and takes the steps of `learner`.
  std::function<std::shared_ptr<Algorithm>(std::shared_ptr<Algorithm> learner, at::Device device)> producer{};
  /// Gives the rows of a batch in parts that are cheaper to run one by one, such as sequences of similar length.
  std::function<std::vector<TensorDict>(const TensorDict& batch)> split{};
  /// As `scores`. Each gives the measure that it is listed under, and others beside it.
  std::map<std::string, Report> reports{};
  /// What the reader took from the data and needs to read other data alike, such as the names of categories, as UTF-8.
  /// It is saved with the run.
  std::string schema{};
  /// What a source without a fingerprint has read. For a config, the fields of its section that are paths.
  std::vector<std::filesystem::path> files{};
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

}  // namespace tensordict
