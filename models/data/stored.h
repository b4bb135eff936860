#pragma once

#include <tensordict/models/data/scores.h>

namespace tensordict::detail {

/// A stored tensordict, with the entries that `keys` names and any of `always`. A file without a batch size counts its
/// first dimension as the rows.
TensorDict open_rows(const DataConfig& config, const std::filesystem::path& path, const Keys& always = {});

/// The rows of a tensordict that another program wrote: in any dtype, without a record of classes, and perhaps with
/// gaps.
class StoredSource final : public FiniteSource {
 public:
  /// `config` is null for `make_data`.
  StoredSource(const TensorDict& stored, const DataOptions& options, const DataConfig* config);

  Specs specs() const override { return specs_; }
  TensorDict sample(int64_t batch_size, at::Generator& generator) override;
  int64_t training_size() const override { return kept_; }
  TensorDict training(int64_t start, int64_t count) override;
  int64_t validation_size() const override { return rows_.size(0) - kept_; }
  TensorDict validation(int64_t start, int64_t count) override { return training(kept_ + start, count); }
  std::string locate_row(int64_t row) const override;
  Metrics score(TensorDictModule& model, at::Device device) override;
  std::vector<std::string> score_names() const override { return names_of(judged_); }
  std::string fingerprint() const override;

  /// With one batch dimension, as they are stored.
  const TensorDict& rows() const { return rows_; }
  /// A copy of the rows at `positions`, as `specs` describes them.
  TensorDict take(const at::Tensor& positions) const;
  /// From now on, gives each floating-point entry in the dtype that `wanted` has for it, if that is one too.
  void convert_to(const Specs& wanted);
  /// `specs` with float32 for all floating-point entries, and with the classes of integers that are never negative.
  Specs usual_specs(Specs specs) const;

 private:
  friend bool migrate_split(DataSource& data, const std::string& saved);

  TensorDict rows_;
  Specs specs_;
  bool converts_ = false;
  DataOptions options_;
  int64_t kept_;
  std::string salt_;  // without a config, which would record the split, the fingerprint does
  at::Tensor order_;  // of the rows, with the held-out ones last; undefined for that in which they are stored
  std::optional<Judged> judged_;
};

}  // namespace tensordict::detail
