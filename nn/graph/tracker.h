#pragma once

// Which value of a graph each live tensor holds, while a module makes views of tensors and writes through them.

#include <tensordict/nn/graph/writer.h>

#include <unordered_map>
#include <unordered_set>

namespace tensordict::detail {

/// Where the contents of some memory come from. A call's results have the last of its arguments' in this list.
enum class Source : std::uint8_t { Numbers, Weights, Inputs };

/// Between ATen calls, memory that follows from inputs or weights is sealed: asking for its address throws. So nothing
/// can be computed from it unseen. The weights' own memory is left open, as other threads may be using it.
class Tracker {
 public:
  /// Tensors in `registered` memory are the module's own, and need no copy.
  Tracker(Graph& graph, std::unordered_set<const c10::StorageImpl*> registered)
      : graph_(graph), writer_(graph), registered_(std::move(registered)) {}
  Tracker(const Tracker&) = delete;
  Tracker& operator=(const Tracker&) = delete;
  ~Tracker();

  /// What `tensor` holds now. One that was never seen becomes a weight.
  ValueId value_of(const at::Tensor& tensor);
  /// For a tensor that was seen.
  Source source_of(const at::Tensor& tensor) const { return blocks_.at(memory_of(tensor)).source; }
  /// Whether its memory is the module's own, or was there before any call that was seen.
  bool is_weight(const at::Tensor& tensor) const;

  /// Notes a new tensor. If it shares memory with another, it is a result of the graph's last call.
  void made(const at::Tensor& tensor, ValueId value, Source source);
  /// Notes that `value` was written into `tensor`.
  void written(const at::Tensor& tensor, ValueId value, Source source);

  void seal(const at::Tensor& tensor, bool sealed) const;

  /// For each weight that no call made and the module did not register, what it held when it was first seen.
  std::unordered_map<ValueId, at::Tensor> take_copies() { return std::move(copies_); }

 private:
  // Weak handles let the memory go, but keep an address from being used again.
  struct Known {
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> handle;
    ValueId value;
    int64_t writes;                   ///< The block's, when `value` was right.
    Known* parent = nullptr;          ///< What it is a view of.
    std::optional<Call> view{};       ///< The call that made it from its parent,
    ValueId parent_value = kNoValue;  ///< which held this.
    std::size_t result = 0;
  };
  struct Block {
    c10::weak_intrusive_ptr<c10::StorageImpl> handle;
    Known* base;
    Source source;
    bool is_weight = false;
    at::DimVector sizes{};  ///< The base's, as are the strides.
    at::DimVector strides{};
    int64_t writes = 0;
    std::string bytes{};  ///< With Source::Numbers, as the last call left them: `torch::tensor` writes them directly.
  };

  static const c10::StorageImpl* memory_of(const at::Tensor& tensor) { return tensor.storage().unsafeGetStorageImpl(); }
  Known& remember(const at::Tensor& tensor, ValueId value, int64_t writes);
  ValueId view_again(const Known& known, ValueId base);

  Graph& graph_;
  GraphWriter writer_;
  std::unordered_set<const c10::StorageImpl*> registered_;
  std::unordered_map<const c10::TensorImpl*, Known> tensors_;
  std::unordered_map<const c10::StorageImpl*, Block> blocks_;
  std::unordered_map<ValueId, Known*> holders_;
  std::unordered_map<ValueId, at::Tensor> copies_;
};

}  // namespace tensordict::detail
