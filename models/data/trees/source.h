#pragma once

#include <tensordict/models/data/trees/split.h>
#include <tensordict/models/dataset.h>

namespace tensordict::detail {

/// The data type `tree`: a row for each node, or forests.
class TreeSource : public DataSource {
 public:
  /// `fingerprint` changes when the tree does.
  TreeSource(const DataConfig& config, Tree tree, TreeRows rows, NodeSplit split, std::string fingerprint);

  Specs specs() const override { return specs_; }
  TensorDict sample(int64_t batch_size, at::Generator& generator) override {
    return rows_.gather(tree_, split_.training.draw(batch_size, generator));
  }
  std::vector<TensorDict> split_batch(const TensorDict& batch) const override;
  int64_t validation_size() const override { return held_out().numel(); }
  TensorDict validation(int64_t start, int64_t count) override;
  std::string locate_row(int64_t row) const override { return c10::str("node ", held_out()[row].item<int64_t>()); }
  std::string fingerprint() const override { return fingerprint_; }
  const Tree* tree() const override { return &tree_; }

  bool gives_ancestors() const { return rows_.sample == TreeRows::Sample::Ancestors; }

 protected:
  const at::Tensor& held_out() const { return split_.held_out; }

 private:
  friend bool migrate_split(DataSource& data, const std::string& saved);

  Tree tree_;
  TreeRows rows_;
  NodeSplit split_;
  std::string fingerprint_;
  Specs specs_;
};

}  // namespace tensordict::detail
