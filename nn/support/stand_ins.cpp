// Autograd saves a tensor itself for the backward pass, which comes after that has its own values again. So a tensor
// with a stand-in has a dispatch key, at which each ATen call takes the stand-in instead.

#include <tensordict/nn/accelerate/placeholder.h>
#include <tensordict/nn/support/listening.h>
#include <tensordict/nn/support/stand_ins.h>

#include <ATen/ops/_unsafe_view.h>
#include <torch/csrc/autograd/variable.h>

#include <span>

namespace tensordict::detail {
namespace {

/// Above autograd and autocast. LibTorch has no kernels for it.
constexpr c10::DispatchKey kStandInKey = c10::DispatchKey::TESTING_ONLY_GenericWrapper;

thread_local const StandIns* innermost_stand_ins = nullptr;

/// With the count of their changes, by which a backward pass knows that they are still the same.
c10::intrusive_ptr<c10::TensorImpl> values_of(const at::Tensor& tensor) {
  const c10::TensorImpl& whole = *tensor.unsafeGetTensorImpl();
  return whole.shallow_copy_and_detach(whole.version_counter(), /*allow_tensor_metadata_change=*/true);
}

struct MarkedValues final : c10::TensorImpl {
  explicit MarkedValues(const c10::TensorImpl& other) : TensorImpl(other.key_set(), other.dtype(), other.device()) {
    copy_tensor_metadata(&other, this, other.version_counter(), /*allow_tensor_metadata_change=*/true);
    key_set_ = key_set_.add(kStandInKey);
  }
};

}  // namespace

StandIns::StandIns(at::TensorList own, at::TensorList given, bool with_history)
    : with_history_(with_history), outer_(innermost_stand_ins) {
  [[maybe_unused]] static const auto registration = listen_at<&StandIns::substitute>(kStandInKey);
  swaps_.reserve(own.size());
  for (std::size_t i = 0; i < own.size(); ++i) {
    if (!with_history) {
      swaps_.push_back({own[i], {}, values_of(given[i])});
      continue;
    }
    // No view, which would hold its base: that may be another of the tensors that change.
    const at::Tensor alias = at::_unsafe_view(given[i], given[i].sizes());
    if (!alias.is_inference())
      torch::autograd::impl::set_version_counter(alias, given[i].unsafeGetTensorImpl()->version_counter());
    swaps_.push_back({own[i], alias, c10::make_intrusive<MarkedValues>(*alias.unsafeGetTensorImpl())});
    if (!alias.requires_grad()) continue;
    swaps_.back().history =
        std::make_unique<torch::autograd::AutogradMeta>(nullptr, false, torch::autograd::impl::gradient_edge(alias));
  }
  swap();
  if (with_history) innermost_stand_ins = this;
}

StandIns::~StandIns() {
  innermost_stand_ins = outer_;
  swap();
}

bool StandIns::have_history() { return innermost_stand_ins != nullptr; }

void StandIns::swap() {
  for (Swap& one : swaps_) {
    c10::TensorImpl& own = *one.own.unsafeGetTensorImpl();
    const auto values = std::exchange(one.values, values_of(one.own));
    own.shallow_copy_from(values);
    if (!own.is_inference()) own.set_version_counter(values->version_counter());
    if (with_history_) swap_history(own, one.history);
  }
}

at::Tensor StandIns::given_for(const at::Tensor& tensor) {
  if (!tensor.key_set().has(kStandInKey)) return tensor;
  for (const StandIns* level = innermost_stand_ins; level != nullptr; level = level->outer_) {
    for (const Swap& one : level->swaps_) {
      if (one.own.is_same(tensor)) return one.given;
    }
  }
  return tensor;
}

void StandIns::substitute(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/, torch::jit::Stack* stack) {
  for (c10::IValue& argument : std::span(*stack).last(op.schema().arguments().size())) {
    if (argument.isTensor()) argument = given_for(argument.toTensor());
    if (!argument.isTensorList() && !argument.isOptionalTensorList()) continue;
    const c10::impl::GenericList list = argument.toList().copy();
    for (std::size_t i = 0; i < list.size(); ++i) {
      if (list.get(i).isTensor()) list.set(i, given_for(list.get(i).toTensor()));
    }
    argument = list;
  }
  const c10::impl::ExcludeDispatchKeyGuard once(kStandInKey);
  op.callBoxed(stack);
}

}  // namespace tensordict::detail
