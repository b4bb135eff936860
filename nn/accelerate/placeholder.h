#pragma once

#include <tensordict/nn/accelerate/script.h>

#include <torch/csrc/autograd/edge.h>

namespace tensordict::detail {

using NodePtr = decltype(torch::autograd::Edge::function);

/// LibTorch's versions differ in how they hold an autograd node.
template <class T, class Held = NodePtr, class... Arguments>
auto make_node(Arguments&&... arguments) {
  if constexpr (std::is_same_v<Held, std::shared_ptr<typename Held::element_type>>) {
    return std::make_shared<T>(std::forward<Arguments>(arguments)...);
  } else {
    return c10::make_intrusive<T>(std::forward<Arguments>(arguments)...);
  }
}

/// Exchanges all that autograd knows of `tensor` for `history`, which may be null.
void swap_history(c10::TensorImpl& tensor, std::unique_ptr<c10::AutogradMetaInterface>& history);

/// A tensor that has a layout and no values yet. It tells its owner when anything asks for them, and can turn into the
/// real tensor in place, so that whoever holds it holds that.
class Placeholder final : public c10::TensorImpl {
 public:
  using Ptr = c10::intrusive_ptr<Placeholder>;

  class Owner {
   public:
    /// Must have the placeholder `become` something, or throw. May be called on any thread.
    virtual void provide(Placeholder& placeholder) = 0;
    /// What stands for `placeholder` without its history. Undefined if that has become real instead.
    virtual at::Tensor detached(Placeholder& placeholder) = 0;

   protected:
    Owner() = default;
    ~Owner() = default;
  };

  Placeholder(const TensorLayout& layout, Ref ref, const Stretch& stretch = {});

  /// Null unless `tensor` is a placeholder that is not real yet.
  static Placeholder* in(const at::Tensor& tensor);

  Ref ref() const { return ref_; }
  /// Without an owner, reading it throws.
  void set_owner(Owner* owner) { owner_ = owner; }
  /// How many handles there are on it.
  int64_t holders() { return c10::raw::intrusive_ptr::use_count(this); }
  bool is_real() const { return is_real_; }
  void set_version(std::uint32_t version);
  void set_has_history(bool has_history);
  /// Whether anything has been done to it that only autograd sees, such as adding a hook.
  bool is_touched() const;
  void forget_history();

  /// Takes over the memory and the history of `real`, which must not be used again.
  void become(at::Tensor real);
  /// Once the calls that change it in place have been made too, does to the real history what was done to its own.
  void finish();

  bool has_storage() const override;
  const c10::Storage& storage() const override;
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& version,
                                                         bool allow_change) const override;
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& version,
                                                         bool allow_change) const override;
  void shallow_copy_from(const c10::intrusive_ptr<TensorImpl>& other) override;

 private:
  void need_values() const;

  Ref ref_;
  Owner* owner_ = nullptr;
  bool is_real_ = false;
  bool has_history_ = false;
  NodePtr relay_;                                      // its grad_fn, which later leads to the real one
  std::unique_ptr<c10::AutogradMetaInterface> spare_;  // the history that it does not have at present
};

}  // namespace tensordict::detail
