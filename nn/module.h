#pragma once

#include <tensordict/core/tensordict.h>

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <typeinfo>
#include <unordered_map>
#include <utility>
#include <vector>

namespace tensordict {

class TensorDictModule;
using ModulePtr = std::shared_ptr<TensorDictModule>;

namespace detail {
struct ModuleAccess;

/// Expires with its object, wherever that is held. A copy has its own.
struct Presence {
  Presence() = default;
  Presence(const Presence& /*other*/) {}
  Presence& operator=(const Presence& /*other*/) { return *this; }  // NOLINT(*-self-assignment): it takes nothing
  ~Presence() = default;

  std::shared_ptr<const void> token = std::make_shared<char>();
};
}  // namespace detail

/// Makes the counterparts of a module's parts during one `clone`. A part that is used twice is made once.
class Cloner {
 public:
  template <std::derived_from<torch::nn::Module> M>
  std::shared_ptr<M> operator()(const std::shared_ptr<M>& part) {
    return part ? std::dynamic_pointer_cast<M>(counterpart(*part)) : nullptr;
  }

 private:
  friend class TensorDictModule;
  Cloner() = default;
  std::shared_ptr<torch::nn::Module> counterpart(const torch::nn::Module& part);

  std::unordered_map<const torch::nn::Module*, std::shared_ptr<torch::nn::Module>> made_;
};

/// A module that reads `in_keys` from a tensordict and writes `out_keys` to it.
/// A subclass is a constructor and `compute`, and is held in a `shared_ptr`.
class TensorDictModule : public torch::nn::Module {
 public:
  /// Checks the inputs, computes, checks the outputs and returns `td`. On a kind other than Plain, only `out_keys`
  /// are written back. Errors name the module and its path in the pipeline; earlier steps' outputs stay in a Plain
  /// `td`.
  TensorDict forward(TensorDict td);
  /// Leaves `td` alone, sets `out_keys` in `out` and returns `out`.
  TensorDict forward(const TensorDict& td, TensorDict out);

  /// The keys that must be present.
  const Keys& in_keys() const { return in_keys_; }
  /// The keys that are read if they are present.
  const Keys& optional_keys() const { return optional_keys_; }
  const Keys& out_keys() const { return out_keys_; }

  /// True promises that `compute` makes the same ATen calls whenever its inputs' shapes and its mode are the same, on
  /// its declared keys and on tensors that stay the same objects. `accelerate` then need not call it again.
  virtual bool pure() const { return false; }

  /// As LibTorch's, but a shared weight is listed once, under its first name.
  std::vector<at::Tensor> parameters(bool recurse = true) const;
  torch::OrderedDict<std::string, at::Tensor> named_parameters(bool recurse = true) const;

  /// A copy with equal weights in separate storage. Throws TypeError if a part cannot be rebuilt: see `make_cloneable`.
  ModulePtr deep_copy(const std::optional<at::Device>& device = std::nullopt) const;
  /// `deep_copy`, under LibTorch's signature.
  std::shared_ptr<torch::nn::Module> clone(const std::optional<at::Device>& device = std::nullopt) const final;

  /// Unlike LibTorch's, these cast only floating-point parameters and buffers.
  void to(at::ScalarType dtype, bool non_blocking = false) override;
  void to(at::Device device, at::ScalarType dtype, bool non_blocking = false) override;
  using torch::nn::Module::to;

  /// One line: `Residual [hidden] -> [hidden]`. Optional keys end in a question mark.
  void pretty_print(std::ostream& stream) const final;

 protected:
  /// Throws KeyError if an out key is repeated, or lies inside another.
  TensorDictModule(Keys in_keys, Keys out_keys, Keys optional_keys = {});

  /// Reads the inputs from `td`, which is Plain, and sets every out key.
  virtual void compute(TensorDict& td) = 0;
  /// A new module of the same structure, into which `clone` copies the weights. Pass parts that came from outside
  /// through `cloner`. Not needed for a module made by `make_cloneable`.
  virtual ModulePtr rebuild(Cloner& cloner) const;
  /// What printing and errors call this module: by default, the name of its class.
  virtual std::string label() const;

 private:
  friend class Cloner;
  friend struct detail::ModuleAccess;
  template <std::derived_from<TensorDictModule> M, class... Arguments>
  friend std::shared_ptr<M> make_cloneable(Arguments... arguments);

  Keys in_keys_;
  Keys out_keys_;
  Keys optional_keys_;
  std::function<ModulePtr(Cloner&)> recipe_;  // makes another such module, in place of `rebuild`
  detail::Presence presence_;
};

namespace detail {

template <class T>
T clone_argument(Cloner& cloner, const T& argument) {
  if constexpr (requires { cloner(argument); }) {
    return cloner(argument);
  } else if constexpr (requires { cloner(argument.ptr()); }) {
    return T(cloner(argument.ptr()));
  } else if constexpr (std::is_same_v<T, at::Tensor>) {
    return argument.defined() ? argument.detach().clone() : argument;
  } else {
    return argument;
  }
}

}  // namespace detail

/// As `std::make_shared`, but keeps the arguments, so that `clone` can construct another `M`.
/// Arguments that are modules or tensors are cloned along.
template <std::derived_from<TensorDictModule> M, class... Arguments>
std::shared_ptr<M> make_cloneable(Arguments... arguments) {
  auto module = std::make_shared<M>(arguments...);
  static_cast<TensorDictModule&>(*module).recipe_ = [... arguments =
                                                         std::move(arguments)]([[maybe_unused]] Cloner& cloner) {
    return make_cloneable<M>(detail::clone_argument(cloner, arguments)...);
  };
  return module;
}

}  // namespace tensordict
