#pragma once

#include <tensordict/models/data/scores.h>
#include <tensordict/models/data/table/rows.h>

namespace tensordict::detail {

/// The data type `table`: named columns of a CSV file, as rows or as windows over a series.
class TableSource final : public FiniteSource {
 public:
  TableSource(const Config& config, TableRows rows, DataOptions::Split split, bool is_drawn)
      : rows_(std::move(rows)), split_(split), is_drawn_(is_drawn), judged_(read_judged(config, rows_.specs())) {}

  Specs specs() const override { return rows_.specs(); }
  TensorDict sample(int64_t batch_size, at::Generator& generator) override;
  int64_t training_size() const override { return rows_.training().numel(); }
  TensorDict training(int64_t start, int64_t count) override {
    return rows_.batch(rows_.training().narrow(0, start, count));
  }
  int64_t validation_size() const override { return rows_.held_out().numel(); }
  TensorDict validation(int64_t start, int64_t count) override {
    return rows_.batch(rows_.held_out().narrow(0, start, count));
  }
  std::string locate_row(int64_t row) const override {
    return c10::str("line ", rows_.line(rows_.held_out()[row].item<int64_t>()));
  }
  Metrics score(TensorDictModule& model, at::Device device) override;
  std::vector<std::string> score_names() const override { return names_of(judged_); }
  std::string schema() const override { return write_schema(rows_.format()); }
  std::string fingerprint() const override { return rows_.fingerprint() + (is_drawn_ ? "/random" : ""); }

  const TableRows& rows() const { return rows_; }

 private:
  friend bool migrate_split(DataSource& data, const std::string& saved);

  TableRows rows_;
  DataOptions::Split split_;
  bool is_drawn_;
  std::optional<Judged> judged_;
};

}  // namespace tensordict::detail
