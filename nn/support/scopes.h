#pragma once

// Changes that last as long as an object lives.

#include <ATen/CPUGeneratorImpl.h>
#include <torch/nn/module.h>

#include <mutex>
#include <utility>
#include <vector>

namespace tensordict::detail {

/// Puts a generator back, by default the CPU's, so that what is drawn meanwhile does not move the caller's random
/// sequence.
class KeepRandomState {
 public:
  KeepRandomState() : KeepRandomState(at::detail::getDefaultCPUGenerator()) {}
  explicit KeepRandomState(at::Generator generator) : generator_(std::move(generator)) {
    const std::scoped_lock lock(generator_.mutex());
    state_ = generator_.get_state();
  }
  KeepRandomState(const KeepRandomState&) = delete;
  KeepRandomState& operator=(const KeepRandomState&) = delete;
  ~KeepRandomState() {
    const std::scoped_lock lock(generator_.mutex());
    generator_.set_state(state_);
  }

 private:
  at::Generator generator_;
  at::Tensor state_;
};

/// For a run on made-up values that only finds shapes. On this thread and the CPU, distributions then accept a scale of
/// 0 and parameters that are not finite. They still refuse a negative scale and a mask that allows nothing.
class LenientDistributions {
 public:
  LenientDistributions() = default;
  LenientDistributions(const LenientDistributions&) = delete;
  LenientDistributions& operator=(const LenientDistributions&) = delete;
  ~LenientDistributions() { lenient = before_; }

  static bool active() { return lenient; }

 private:
  static inline thread_local bool lenient = false;
  bool before_ = std::exchange(lenient, true);
};

/// Puts a model in evaluation mode without gradients, and later each part back in its own mode.
class Evaluating {
 public:
  explicit Evaluating(torch::nn::Module& model) {
    modes_.emplace_back(&model, model.is_training());
    for (const auto& part : model.modules(false)) modes_.emplace_back(part.get(), part->is_training());
    model.eval();
  }
  Evaluating(const Evaluating&) = delete;
  Evaluating& operator=(const Evaluating&) = delete;
  ~Evaluating() {
    for (const auto& [part, training] : modes_) {
      if (part->is_training() != training) part->train(training);
    }
  }

 private:
  at::NoGradGuard no_grad_;
  std::vector<std::pair<torch::nn::Module*, bool>> modes_;  // parents first
};

}  // namespace tensordict::detail
