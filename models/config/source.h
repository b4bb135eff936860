#pragma once

#include <tensordict/core/tensordict.h>

#include <ATen/core/Generator.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace tensordict {

class TensorDictModule;
class Tree;

/// What one entry of a batch looks like.
struct Spec {
  std::vector<int64_t> shape{};  ///< Without the batch. For a sequence, its greatest length.
  at::ScalarType dtype = at::kFloat;
  int64_t classes = 0;  ///< For tokens and labels, how many values there are; 0 if unknown.

  bool operator==(const Spec&) const = default;
};

using Specs = std::map<Key, Spec>;

/// Where training gets its batches: tensordicts on the CPU with one batch dimension.
class DataSource {
 public:
  virtual ~DataSource() = default;

  /// The entries of every batch.
  virtual Specs specs() const = 0;
  /// A training batch. Take all randomness from `generator`, so that a resumed run repeats it.
  virtual TensorDict sample(int64_t batch_size, at::Generator& generator) = 0;

  /// How many rows are held out, and `count` of them from `start`.
  virtual int64_t validation_size() const { return 0; }
  virtual TensorDict validation(int64_t start, int64_t count);
  /// The task's own measure, from 0 to 1, if it has one. `model` is on `device`, in evaluation mode, without grad.
  virtual std::optional<double> accuracy(TensorDictModule& /*model*/, at::Device /*device*/) { return std::nullopt; }

  /// Called before each step, counted from 0, for a source that makes its data with the model. Modes as in `accuracy`.
  virtual void before_step(int64_t /*step*/, TensorDictModule& /*model*/, at::Device /*device*/,
                           at::Generator& /*generator*/) {}
  /// What a source that changes during training needs in a checkpoint, with batch size [].
  virtual TensorDict state() const { return TensorDict({}, {}); }
  virtual void load_state(const TensorDict& /*state*/) {}
  /// A short text that changes when the data does, so that a run is not resumed on other data.
  /// Without one, a run goes by the files that the source's section names, or else by the rows of a FiniteSource.
  virtual std::string fingerprint() const { return {}; }
  /// Is shown the fingerprint of a run that is to be resumed, scored or started from. A source that has changed its way
  /// to hash or to hold out since, and knows that one for this very data, goes back to the way of that run.
  virtual void recognize(const std::string& /*fingerprint*/) {}

  /// The tree that batches are gathered from, if there is one. `profile` times it.
  virtual const Tree* tree() const { return nullptr; }
};

/// A source that can list its training rows, so that statistics of them are exact.
class FiniteSource : public DataSource {
 public:
  /// How many rows `sample` draws from, and a copy of `count` of them from `start`.
  virtual int64_t training_size() const = 0;
  virtual TensorDict training(int64_t start, int64_t count) = 0;
};

}  // namespace tensordict
