#pragma once

#include <tensordict/nn/graph/graph.h>
#include <tensordict/nn/plan/operand.h>

#include <c10/core/InferenceMode.h>

#include <memory>

namespace tensordict::detail {

/// The constants of a graph: copies of its weights, what follows from them, and the matrices packed for products.
/// Their addresses never change, so plans may hold them. Its tensors are for use under `c10::InferenceMode`.
class Snapshot {
 public:
  explicit Snapshot(std::shared_ptr<const Graph> graph);
  /// The same values in memory of its own.
  Snapshot(const Snapshot& other);
  Snapshot& operator=(const Snapshot&) = delete;
  ~Snapshot() = default;

  /// For each value of the graph; undefined for those that are not constant.
  const std::vector<at::Tensor>& tensors() const { return tensors_; }
  /// A matrix in `memory` as `DenseKernels::pack` lays it out; undefined unless that is one of `tensors`.
  at::Tensor packed(const at::Tensor& memory, const Operand& matrix);

  /// Copies the weights again, and works out what follows from those that have changed. `confirm` may refuse them.
  void refresh(const std::function<void()>& confirm);
  /// Throws if the last `refresh` did, as it then left old values beside new ones.
  void check_whole() const {
    if (!whole_) refuse();
  }

 private:
  void derive();
  struct Packed {
    ValueId value;
    Operand matrix;
    at::Tensor out;
  };
  void pack(const Packed& packed) const;
  [[noreturn]] static void refuse();

  std::shared_ptr<const Graph> graph_;
  std::vector<at::Tensor> tensors_;
  struct Derived {
    const Call* call;
    std::vector<ValueId> operands;
    bool is_view;  ///< Whether its results share its operands' memory, and so follow them unasked.
  };
  std::vector<Derived> derived_;
  std::vector<Packed> packed_;
  std::vector<bool> changed_;
  bool whole_ = true;
};

}  // namespace tensordict::detail
