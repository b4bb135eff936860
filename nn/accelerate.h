#pragma once

#include <tensordict/nn/module.h>

#include <memory>
#include <string>
#include <vector>

namespace tensordict {

namespace detail {
class Accelerator;
}

/// The same module, faster. Made by `accelerate`. It has the original's keys and mode, and shares its parameters and
/// buffers under their names. The first call with each set of shapes, modes and `requires_grad` flags is recorded and
/// planned, and every call reads the weights as they then are.
///
/// Under grad mode the outputs of `forward` hang on one autograd node. A call costs least if the module is a sequence
/// of `pure` steps, since the `compute` of any other step still runs, without arithmetic, to be compared with the
/// recording. One serves one thread at a time; while it does, other threads' calls run eagerly.
class AcceleratedModule final : public TensorDictModule {
 public:
  ~AcceleratedModule() override;

  /// What `(forward(td).get(key).mean() * scale).backward()` does under grad mode, without autograd's engine. Returns
  /// `td` with the outputs detached. Gradients add to `.grad()`, in place where there is one; a weight that `key` does
  /// not depend on is left alone. Throws Error if `key` depends on nothing that requires a gradient.
  TensorDict backward(TensorDict td, const Key& key, double scale = 1);

  /// What has run outside the plans' kernels so far, each with its module and the reason.
  std::vector<std::string> fallbacks() const;
  const ModulePtr& original() const { return original_; }

  bool pure() const override { return original_->pure(); }
  void train(bool on = true) override { original_->train(on); }
  bool is_training() const noexcept override { return original_->is_training(); }
  using TensorDictModule::to;
  void to(at::Device device, bool non_blocking = false) override { original_->to(device, non_blocking); }

 private:
  friend class detail::Accelerator;
  friend std::shared_ptr<AcceleratedModule> accelerate(ModulePtr module);

  explicit AcceleratedModule(ModulePtr original);
  void compute(TensorDict& td) override;
  ModulePtr rebuild(Cloner& cloner) const override;
  std::string label() const override;

  ModulePtr original_;
  std::unique_ptr<detail::Accelerator> accelerator_;
};

/// Needs no example, and refuses nothing: what cannot be planned runs eagerly. Hands back a module that is accelerated
/// already. Throws TypeError if `module` is null.
std::shared_ptr<AcceleratedModule> accelerate(ModulePtr module);

/// While it lives, it times each kernel of every accelerated or compiled module that this thread runs.
class PlanProfile {
 public:
  struct Kernel {
    std::string name;   ///< With its sizes: `product + relu [256, 17, 64]`.
    std::string where;  ///< Its module, as errors begin; for the backward pass, `backward of ` and that.
    int64_t calls = 0;
    double seconds = 0;  ///< This and the rest are sums over the calls.
    double flops = 0;
    double bytes = 0;  ///< Read and written.
  };

  PlanProfile();
  PlanProfile(const PlanProfile&) = delete;
  PlanProfile& operator=(const PlanProfile&) = delete;
  ~PlanProfile();

  /// In the order in which they first ran. Those of one name and module count as one.
  std::vector<Kernel> kernels() const;
  /// What ran outside the kernels meanwhile, as `AcceleratedModule::fallbacks` words it.
  std::vector<std::string> fallbacks() const;

  struct State;

 private:
  std::unique_ptr<State> state_;
};

}  // namespace tensordict
