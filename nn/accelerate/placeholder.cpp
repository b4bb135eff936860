#include <tensordict/core/support/message.h>
#include <tensordict/nn/accelerate/placeholder.h>

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

namespace tensordict::detail {
namespace {

using torch::autograd::AutogradMeta;
using torch::autograd::variable_list;
using History = std::unique_ptr<c10::AutogradMetaInterface>;

// No call takes a tensor's history away whole, with what it knows of views. An explicit instantiation may name it.
History& history_of(c10::TensorImpl& tensor);
template <History c10::TensorImpl::* kMember>
struct HistoryMember {
  friend History& history_of(c10::TensorImpl& tensor) { return tensor.*kMember; }
};
template struct HistoryMember<&c10::TensorImpl::autograd_meta_>;

class Relay final : public torch::autograd::Node {
  variable_list apply(variable_list&& grads) override {
    if (next_edges().empty()) {
      fail<Error>("accelerate: this module differentiates inside compute in a way that cannot be followed; ",
                  "start from torch::ones_like, or do not accelerate it");
    }
    return std::move(grads);
  }
};

torch::autograd::Edge edge_of(const at::Tensor& tensor) {
  return tensor.requires_grad() ? torch::autograd::impl::gradient_edge(tensor) : torch::autograd::Edge();
}

c10::Storage missing_memory() {
  static const auto* const memory = [] {
    auto* made = new c10::Storage(c10::Storage::use_byte_size_t(), 0, c10::DataPtr(nullptr, at::kCPU));
    seal(*made->unsafeGetStorageImpl(), "this tensor has no values, as the accelerated call that made it failed");
    return made;
  }();
  return *memory;
}

}  // namespace

void swap_history(c10::TensorImpl& tensor, History& history) { std::swap(history_of(tensor), history); }

Placeholder::Placeholder(const TensorLayout& layout, Ref ref, const Stretch& stretch)
    : TensorImpl(missing_memory(), c10::DispatchKeySet(c10::DispatchKey::CPU), layout.dtype), ref_(ref) {
  set_sizes_and_strides(stretch.sizes(layout.sizes), layout.strides, layout.offset);
}

Placeholder* Placeholder::in(const at::Tensor& tensor) {
  // Only a placeholder has this memory, and that is quicker to tell than a type.
  static const c10::StorageImpl* const missing = missing_memory().unsafeGetStorageImpl();
  c10::TensorImpl* const held = tensor.unsafeGetTensorImpl();
  return held->unsafe_storage().unsafeGetStorageImpl() == missing ? dynamic_cast<Placeholder*>(held) : nullptr;
}

void Placeholder::set_version(std::uint32_t version) {
  if (version_counter_.enabled()) version_counter_.set_version(version);
}

void Placeholder::set_has_history(bool has_history) {
  if (has_history == has_history_) return;
  if (!relay_) {
    relay_ = make_node<Relay>();
    relay_->add_input_metadata(at::Tensor(c10::intrusive_ptr<TensorImpl>::reclaim_copy(this)));
    spare_ = std::make_unique<AutogradMeta>(nullptr, false, torch::autograd::Edge(relay_, 0));
  }
  has_history_ = has_history;
  std::swap(spare_, history_of(*this));
}

bool Placeholder::is_touched() const {
  const auto* meta = static_cast<const AutogradMeta*>(autograd_meta());
  if (!has_history_) return meta != nullptr;
  return meta == nullptr || meta->grad_fn_ != relay_ || relay_.use_count() > 2 || meta->retains_grad_ ||
         meta->cpp_hooks_list_ != nullptr;
}

void Placeholder::forget_history() {
  const History forgotten = std::move(history_of(*this));
  has_history_ = false;
  spare_.reset();
  relay_.reset();
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): a tensor that is handed over may be stripped of its history.
void Placeholder::become(at::Tensor real) {
  History touched = is_touched() ? std::move(history_of(*this)) : nullptr;
  is_real_ = true;
  c10::TensorImpl& other = *real.unsafeGetTensorImpl();
  key_set_ = other.key_set();
  copy_tensor_metadata(&other, this, other.version_counter(), /*allow_tensor_metadata_change=*/true);
  refresh_numel();
  refresh_contiguous();
  if (real.use_count() == 1) {
    history_of(*this) = std::move(history_of(other));
  } else {
    const torch::autograd::Edge edge = edge_of(real);
    history_of(*this) = edge.is_valid() ? std::make_unique<AutogradMeta>(nullptr, false, edge) : nullptr;
  }
  spare_ = std::move(touched);
  if (!spare_) relay_.reset();
}

void Placeholder::finish() {
  History touched = std::move(spare_);
  const NodePtr relay = std::move(relay_);
  if (!touched) return;
  const at::Tensor self(c10::intrusive_ptr<TensorImpl>::reclaim_copy(this));
  if (has_history_) relay->next_edges().push_back(edge_of(self));
  const auto& meta = static_cast<const AutogradMeta&>(*touched);
  if (!has_history_ || meta.grad_fn_ != relay) {
    history_of(*this) = std::move(touched);
    return;
  }
  if (!self.requires_grad()) return;
  if (meta.retains_grad_) self.retain_grad();
  for (std::size_t i = 0; meta.cpp_hooks_list_ && i < meta.cpp_hooks_list_->size(); ++i) {
    const auto& hook = (*meta.cpp_hooks_list_)[i];
    self.register_hook([hook](const at::Tensor& grad) { return hook ? at::Tensor(hook(grad)) : at::Tensor(); });
  }
}

void Placeholder::need_values() const {
  // NOLINTNEXTLINE(*-const-cast): its values were always these, for all that a reader can tell
  if (!is_real_ && owner_ != nullptr) owner_->provide(const_cast<Placeholder&>(*this));
}

// Every way to a tensor's memory, to read or to write, asks one of these two first.
bool Placeholder::has_storage() const {
  need_values();
  return TensorImpl::has_storage();
}

const c10::Storage& Placeholder::storage() const {
  need_values();
  return TensorImpl::storage();
}

c10::intrusive_ptr<c10::TensorImpl> Placeholder::shallow_copy_and_detach(const c10::VariableVersion& version,
                                                                         bool allow_change) const {
  // NOLINTNEXTLINE(*-const-cast): as above
  const at::Tensor twin =
      !is_real_ && owner_ != nullptr ? owner_->detached(const_cast<Placeholder&>(*this)) : at::Tensor();
  if (twin.defined()) return twin.getIntrusivePtr();
  return TensorImpl::shallow_copy_and_detach(version, allow_change);
}

c10::intrusive_ptr<c10::TensorImpl> Placeholder::shallow_copy_and_detach(c10::VariableVersion&& version,
                                                                         bool allow_change) const {
  return shallow_copy_and_detach(std::as_const(version), allow_change);
}

void Placeholder::shallow_copy_from(const c10::intrusive_ptr<TensorImpl>& other) {
  need_values();
  TensorImpl::shallow_copy_from(other);
}

}  // namespace tensordict::detail
