#include <tensordict/models/profile/observer.h>

#include <ATen/ops/ones.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/autograd.h>

#include <limits>

namespace tensordict::detail {
namespace {

/// How much longer the best of several runs takes under `observe`, which returns its event.
template <class Observe>
double observed_excess_us(const std::function<void()>& action, const Observe& observe) {
  constexpr int kTries = 10;
  const DeviceClock clock;
  double plain = std::numeric_limits<double>::infinity();
  double observed = plain;
  for (int i = 0; i < kTries; ++i) {
    const double start = clock.now_us();
    action();
    plain = std::min(plain, clock.now_us() - start);
    const Event event = observe(action);
    observed = std::min(observed, event.end_us - event.start_us);
  }
  return std::max(observed - plain, 0.0);
}

}  // namespace

ObserverCost measure_observer_cost() {
  constexpr int kLength = 50;
  const c10::InferenceMode with_gradients(false);
  ObserverCost cost;

  const at::Tensor matrix = at::ones({2, 2});
  const auto transpose = [&] {
    for (int i = 0; i < kLength; ++i) matrix.t();
  };
  int64_t calls = 0;
  cost.call_us = observed_excess_us(transpose, [&](const auto& action) {
    PassObserver observer({}, {});
    Event event = observer.forward(action);
    calls = observer.calls();
    return event;
  });
  cost.call_us /= static_cast<double>(calls);

  // The node of a copy calls no operation.
  const at::Tensor first = at::ones({}).requires_grad_();
  at::Tensor last = first;
  for (int i = 0; i < kLength; ++i) last = last.clone();
  const auto differentiate = [&] { torch::autograd::grad({last}, {first}, {}, /*retain_graph=*/true); };
  cost.node_us =
      observed_excess_us(differentiate, [&](const auto& action) { return PassObserver({}, cost).backward(action); }) /
      kLength;
  return cost;
}

}  // namespace tensordict::detail
