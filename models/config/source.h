#pragma once

#include <tensordict/core/tensordict.h>

#include <ATen/core/Generator.h>

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace tensordict {

class TensorDictModule;
class Tokenizer;
class Tree;
struct DataConfig;

/// What one entry of a batch looks like.
struct Spec {
  std::vector<int64_t> shape{};  ///< Without the batch. For a sequence, its greatest length.
  at::ScalarType dtype = at::kFloat;
  int64_t classes = 0;  ///< For tokens and labels, how many values there are; 0 if unknown.

  bool operator==(const Spec&) const = default;
};

using Specs = std::map<Key, Spec>;

/// Where training gets its batches: tensordicts on the CPU with one batch dimension. Only `specs` and `sample` are
/// needed.
class DataSource {
 public:
  /// What the factory of `Registry::add<DataSource>` is given.
  using Section = DataConfig;

  virtual ~DataSource() = default;

  /// The entries of every batch.
  virtual Specs specs() const = 0;
  /// A training batch. Take all randomness from `generator`, so that a resumed run repeats it.
  virtual TensorDict sample(int64_t batch_size, at::Generator& generator) = 0;
  /// The rows of a batch in parts that are cheaper to run one by one, such as sequences of similar length.
  virtual std::vector<TensorDict> split_batch(const TensorDict& batch) const { return {batch}; }

  /// How many rows are held out, and `count` of them from `start`.
  virtual int64_t validation_size() const { return 0; }
  virtual TensorDict validation(int64_t start, int64_t count);
  /// Where a held-out row comes from, for error messages: "line 12".
  virtual std::string locate_row(int64_t /*row*/) const { return {}; }
  /// The task's own measures by name, which each evaluation reports. `model` is on `device`, in evaluation mode and
  /// without grad.
  virtual std::map<std::string, double> score(TensorDictModule& /*model*/, at::Device /*device*/) { return {}; }
  /// Names of `score` that no metric of a run may take.
  virtual std::vector<std::string> score_names() const { return {}; }

  /// Of text. It is saved with the run.
  virtual std::shared_ptr<const Tokenizer> tokenizer() const { return nullptr; }
  /// What the reader took from the data and needs to read other data alike, such as the names of categories, as UTF-8.
  /// It is saved with the run.
  virtual std::string schema() const { return {}; }
  /// What a source that changes during training needs in a checkpoint, with batch size [].
  virtual TensorDict state() const { return TensorDict({}, {}); }
  virtual void load_state(const TensorDict& /*state*/) {}
  /// A short text that changes when the data does, so that a run is not resumed on other data.
  /// Without one, a run goes by `files_read`, or else by the rows of a FiniteSource.
  virtual std::string fingerprint() const { return {}; }
  /// For a config, the fields of the source's section that are paths, unless its factory has set others.
  const std::vector<std::filesystem::path>& files_read() const { return files_read_; }
  void set_files_read(std::vector<std::filesystem::path> files) { files_read_ = std::move(files); }

  /// The tree that batches are gathered from, if there is one. `profile` times it.
  virtual const Tree* tree() const { return nullptr; }

 private:
  std::vector<std::filesystem::path> files_read_;
};

/// A source that can list its training rows, so that statistics of them are exact.
class FiniteSource : public DataSource {
 public:
  /// How many rows `sample` draws from, and a copy of `count` of them from `start`.
  virtual int64_t training_size() const = 0;
  virtual TensorDict training(int64_t start, int64_t count) = 0;
};

}  // namespace tensordict
