#pragma once

// A tensordict's entries begin with its batch dimensions. A program's tensors have one, anywhere, or none.

#include <tensordict/core/tensordict.h>
#include <tensordict/models/model/exported/program.h>

namespace tensordict::detail::pt2 {

/// One call's rows.
class Rows {
 public:
  /// `keys` are those of the program's inputs. Throws ShapeError and TypeError for what it was not exported for.
  Rows(const Program& program, const TensorDict& td, const Keys& keys, at::ScalarType float_dtype);

  const std::vector<at::Tensor>& inputs() const { return inputs_; }
  at::Tensor as_entry(const Port& port, at::Tensor output) const;

 private:
  at::Tensor as_input(const Port& port, const Key& key, const at::Tensor& entry) const;
  void check_sizes(const Keys& keys) const;
  [[noreturn]] void refuse_shape(const Port& port, const Key& key, at::IntArrayRef sizes) const;

  const Program& program_;
  at::DimVector batch_size_;
  int64_t count_;
  bool is_as_in_python_;  // The tensordict has no batch dimension, and its entries have the program's.
  int64_t trial_count_;   // A run that only finds shapes has its rows repeated, to as many as the program takes.
  std::vector<at::Tensor> inputs_;
};

}  // namespace tensordict::detail::pt2
