// Ten MLPs with two hidden layers of 64, forward and backward at batch 32, on one thread. bench/peers/ensemble.py has
// Python's side.

#include <tensordict/nn/ensemble.h>
#include <tensordict/nn/linear.h>

#include <ATen/Parallel.h>
#include <ATen/ops/arange.h>

#include "../interleave.h"

namespace {

using namespace tensordict;

/// The same values as in Python.
at::Tensor wave(at::IntArrayRef sizes, int64_t phase) {
  return ((at::arange(c10::multiply_integers(sizes), at::kFloat) + phase).sin() / 8).view(sizes);
}

/// As a user would write it. The built-in `Mlp` promises to be pure.
class Member : public TensorDictModule {
 public:
  Member(int64_t phase, bool is_pure) : TensorDictModule({"obs"}, {"value"}), is_pure_(is_pure) {
    for (const at::Tensor& weight : parameters()) weight.detach().copy_(wave(weight.sizes(), phase));
  }
  bool pure() const override { return is_pure_; }

 private:
  void compute(TensorDict& td) override {
    td.set("value", last_->forward(second_->forward(first_->forward(td.get("obs")).relu()).relu()));
  }

  bool is_pure_;
  std::shared_ptr<Linear> first_ = register_module("first", std::make_shared<Linear>(16, 64));
  std::shared_ptr<Linear> second_ = register_module("second", std::make_shared<Linear>(64, 64));
  std::shared_ptr<Linear> last_ = register_module("last", std::make_shared<Linear>(64, 1));
};

/// The baseline runs the members eagerly, in turn.
void ensemble(benchmark::State& state) {
  at::set_num_threads(1);
  std::vector<ModulePtr> members(10);
  for (int64_t i = 0; i < std::ssize(members); ++i) members[i] = std::make_shared<Member>(i, state.range(0) != 0);
  Ensemble planned(members), eager(members);
  eager.set_accelerated(false);
  const TensorDict batch({{"obs", wave({32, 16}, 0)}}, {32});
  const std::vector<at::Tensor> weights = planned.parameters();
  const auto step = [&](Ensemble& module) {
    for (const at::Tensor& weight : weights) weight.mutable_grad().reset();
    at::Tensor loss = module.forward(batch.copy()).get("value").square().mean();
    loss.backward();
    return loss;
  };
  bench::compare(state, [&](std::size_t) { return step(eager); }, [&](std::size_t) { return step(planned); });
  double checksum = step(planned).item<double>();
  for (const at::Tensor& weight : weights) checksum += weight.grad().abs().sum().item<double>();
  state.counters["checksum"] = checksum;
}
BENCHMARK(ensemble)->ArgName("pure")->Arg(0)->Arg(1);

}  // namespace

BENCHMARK_MAIN();
