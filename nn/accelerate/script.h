#pragma once

// The calls that a module made, as it made them: above autograd, and at one size. A script can be played again on real
// tensors, which gives what the module would have given, with its history.

#include <tensordict/nn/plan/tape.h>

#include <span>

namespace tensordict::detail {

/// A tensor of a script. From 0 up it is a call's result. From -2 down it is an external: a tensor that was there, such
/// as an input or a weight, and that may be another in each run.
using Ref = int;
constexpr Ref kNoRef = -1;
constexpr bool is_external(Ref ref) { return ref < kNoRef; }
/// From a place among the externals to its Ref, and back.
constexpr int external(int place) { return -2 - place; }

/// All that a plan assumes of a tensor.
struct TensorLayout {
  explicit TensorLayout(const at::Tensor& tensor);
  bool matches(const at::Tensor& tensor, const Stretch& stretch = {}) const;

  at::DimVector sizes;
  at::DimVector strides;
  caffe2::TypeMeta dtype;
  c10::DispatchKeySet keys;
  bool requires_grad;
  int64_t offset;  ///< Only for a placeholder to report.
};

/// Whether a plan can take the tensor: it is dense, on the CPU, and has no forward-mode derivative.
bool suits_plans(const at::Tensor& tensor);

/// As `is_alias_of`, which would read the address of sealed memory.
inline bool shares_memory(const at::Tensor& a, const at::Tensor& b) {
  return a.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl() ==
         b.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
}

struct ScriptCall {
  struct Argument {
    enum class Kind : std::uint8_t {
      Literal,
      Tensor,
      Tensors,  ///< `literal` is an empty list of their type.
      Number,   ///< One that may change, and so is played as a tensor. `literal` is its first value.
      Sizes,    ///< Of which the first follows the number of rows. `literal` has them as recorded.
    };
    Kind kind = Kind::Literal;
    c10::IValue literal{};
    c10::SmallVector<Ref, 1> refs{};
  };
  /// An external that this call is the first to use.
  struct Intake {
    TensorLayout layout;
    bool owns_memory;
    bool is_copied;  ///< Whether its values are taken at once, as they may be gone or changed when the plan runs.
  };
  struct Result {
    Ref ref;
    std::uint32_t version;
  };

  c10::OperatorHandle op;
  c10::OperatorHandle played;  ///< `op`, or its overload that takes the changing numbers as tensors.
  std::vector<Argument> arguments{};
  std::vector<Intake> intakes{};
  std::vector<Result> results{};  ///< With lists laid out flat.
  std::vector<int> lengths{};     ///< Of each list that it returns, and -1 for each tensor.
  Where where{};
  bool grad_mode = false;
  bool runs_at_once = false;  ///< Whether it makes a tensor from changing numbers, and is no part of a plan.
  at::Generator generator{};  ///< Defined if it draws from one.
  mutable std::optional<int64_t> words{};  ///< How many it takes from that, once known to be always the same.
};

using Script = std::vector<std::shared_ptr<const ScriptCall>>;

/// The tensors of one playing of a script.
struct Cast {
  std::vector<at::Tensor> externals;
  std::vector<at::Tensor> results{};
  Stretch stretch{};

  at::Tensor& operator[](Ref ref) { return is_external(ref) ? externals[external(ref)] : results[ref]; }
  torch::jit::Stack arguments(const ScriptCall& call);

  /// Sets the results of calls that `invoke` makes, or by default the dispatcher, in their own grad modes. Each new
  /// one goes through `adopt`, if given. Those that are not `is_kept` are let go after their last use.
  struct Playing {
    std::function<bool(Ref)> is_kept;
    std::function<void(const ScriptCall&, torch::jit::Stack&)> invoke{};
    std::function<at::Tensor(Ref, at::Tensor)> adopt{};
  };
  void play(std::span<const std::shared_ptr<const ScriptCall>> calls, const Playing& how);
};

/// The overload of `op` that takes a tensor for the number at `place`, and is otherwise alike but for other numbers.
std::optional<c10::OperatorHandle> tensor_overload(const c10::OperatorHandle& op, std::size_t place);

}  // namespace tensordict::detail
