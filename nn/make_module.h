#pragma once

#include <tensordict/nn/module.h>

#include <c10/util/SmallVector.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace tensordict {
namespace detail {

using Tensors = c10::SmallVector<at::Tensor, 4>;

/// A callable with its type erased.
struct TensorFunction {
  std::function<void(at::TensorList inputs, Tensors& outputs)> call;
  /// Bit N is set if it takes N tensors; none is if it takes a vector of any length.
  unsigned arities = 0;
};
using BindLayer = TensorFunction (*)(torch::nn::Module& layer);

ModulePtr wrap_function(TensorFunction function, Keys in_keys, Keys out_keys);
ModulePtr wrap_layer(std::shared_ptr<torch::nn::Module> layer, BindLayer bind, Keys in_keys, Keys out_keys);

template <class Result>
void flatten_into(Tensors& outputs, Result result) {
  if constexpr (std::is_convertible_v<Result, at::Tensor>) {
    outputs.emplace_back(std::move(result));
  } else if constexpr (requires { result.begin(); }) {
    for (auto& part : result) flatten_into(outputs, std::move(part));
  } else {
    std::apply([&](auto&... parts) { (flatten_into(outputs, std::move(parts)), ...); }, result);
  }
}

template <class F, class... Inputs>
void call_into(Tensors& outputs, F& function, const Inputs&... inputs) {
  if constexpr (std::is_void_v<decltype(function(inputs...))>) {
    function(inputs...);
  } else {
    flatten_into(outputs, function(inputs...));
  }
}

inline constexpr std::size_t kMaxInputs = 8;

template <class F, class... Inputs>
constexpr unsigned arities() {
  unsigned bits = std::is_invocable_v<F&, const Inputs&...> ? 1U << sizeof...(Inputs) : 0U;
  if constexpr (sizeof...(Inputs) < kMaxInputs) bits |= arities<F, at::Tensor, Inputs...>();
  return bits;
}

template <class F, class... Inputs>
void spread(Tensors& outputs, F& function, at::TensorList all, const Inputs&... taken) {
  constexpr std::size_t count = sizeof...(Inputs);
  if constexpr (((arities<F>() >> count) & 1U) != 0) {
    if (all.size() == count) return call_into(outputs, function, taken...);
  }
  if constexpr ((arities<F>() >> count) > 1) spread(outputs, function, all, taken..., all[count]);
}

template <class F>
TensorFunction erase_function(F function) {
  return {[function = std::move(function)](at::TensorList inputs, Tensors& outputs) mutable {
            if constexpr (arities<F>() != 0) {
              spread(outputs, function, inputs);
            } else {
              static_assert(std::is_invocable_v<F&, const std::vector<at::Tensor>&>,
                            "make_module needs a layer or a callable that takes up to 8 tensors, or a vector of them");
              call_into(outputs, function, inputs.vec());
            }
          },
          arities<F>()};
}

template <class Layer>
struct CallForward {
  template <class... Inputs>
  auto operator()(const Inputs&... inputs) const -> decltype(std::declval<Layer&>().forward(inputs...)) {
    return layer->forward(inputs...);
  }
  Layer* layer;
};

}  // namespace detail

/// Wraps a LibTorch module (a holder such as `torch::nn::Linear`, or a `shared_ptr`) or a callable. It is given one
/// tensor for each in key, or a `std::vector` of them all. It returns one for each out key: tuples and vectors are
/// flattened, and the key `"_"` discards. A module's weights keep their names; what a callable captures is not
/// registered, and clones share it. Throws KeyError if the number of keys does not fit.
template <class F>
ModulePtr make_module(F layer_or_callable, Keys in_keys, Keys out_keys) {  // NOLINT(*-value-param): a callable moves
  if constexpr (std::is_base_of_v<torch::detail::ModuleHolderIndicator, F>) {
    return make_module(layer_or_callable.ptr(), std::move(in_keys), std::move(out_keys));
  } else if constexpr (std::is_convertible_v<F, std::shared_ptr<torch::nn::Module>>) {
    using Layer = typename F::element_type;
    const detail::BindLayer bind = [](torch::nn::Module& layer) {
      return detail::erase_function(detail::CallForward<Layer>{&dynamic_cast<Layer&>(layer)});
    };
    return detail::wrap_layer(std::move(layer_or_callable), bind, std::move(in_keys), std::move(out_keys));
  } else {
    return detail::wrap_function(detail::erase_function(std::move(layer_or_callable)), std::move(in_keys),
                                 std::move(out_keys));
  }
}

}  // namespace tensordict
