#pragma once

#include <tensordict/models/data/forests/trees.h>
#include <tensordict/models/data/scores.h>

namespace tensordict::detail {

/// The trees of a forest that is in memory. Where other sources count rows, it counts trees.
class ForestSource : public FiniteSource {
 public:
  /// Adds `position` and `labelled` where the forest lacks them, and leaves out the trees without a labelled node.
  /// `config` is null for `make_forest_data`. Errors begin with `name`.
  ForestSource(const std::string& name, const TensorDict& forest, const DataOptions& options, const DataConfig* config);

  Specs specs() const override { return specs_; }
  TensorDict sample(int64_t batch_size, at::Generator& generator) override;
  int64_t training_size() const override { return kept_; }
  TensorDict training(int64_t start, int64_t count) override;
  int64_t validation_size() const override { return std::ssize(order_) - kept_; }
  TensorDict validation(int64_t start, int64_t count) override { return training(kept_ + start, count); }
  std::string locate_row(int64_t row) const override;
  Metrics score(TensorDictModule& model, at::Device device) override;
  std::vector<std::string> score_names() const override;
  std::string fingerprint() const override;

 protected:
  Trees trees_;
  std::vector<int64_t> order_;  // of the trees, with the held-out ones last
  int64_t kept_ = 0;
  Specs specs_;
  std::vector<std::string> label_names_;

 private:
  std::optional<Judged> judged_;
  std::string salt_;  // without a config, which would record the split, the fingerprint does
};

/// What the `accuracy` field has `given`; or else `logits` against `label`, if those fit.
std::optional<Judged> judged_in_forests(const std::optional<Judged>& given, const Specs& specs,
                                        const TensorDictModule& model);

/// The rows of `accuracy` and of the split.
Fields forest_fields(DataOptions& o);

}  // namespace tensordict::detail
