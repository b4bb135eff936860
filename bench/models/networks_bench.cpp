// The program `tensordict`, with the types that bench/networks.py needs to train agents with other networks.

#include <tensordict/models/rl.h>
#include <tensordict/tools/cli.h>

#include <ATen/ATen.h>
#include <torch/nn/modules/linear.h>

namespace {

using namespace tensordict;

/// Two hidden layers of 64, as a user would write them: it promises nothing.
class OwnMlp : public TensorDictModule {
 public:
  explicit OwnMlp(const ModuleConfig& config)
      : TensorDictModule(config.in_keys(), config.out_keys()),
        first_(register_module("first", torch::nn::Linear(config.input_shape(0).back(), 64))),
        second_(register_module("second", torch::nn::Linear(64, 64))) {}

 private:
  void compute(TensorDict& td) override { td.set(out_keys()[0], second_(first_(td.get(in_keys()[0])).relu()).relu()); }

  torch::nn::Linear first_;
  torch::nn::Linear second_;
};

class Formula : public TensorDictModule {
 public:
  using Function = at::Tensor (*)(const at::Tensor&);
  Formula(const ModuleConfig& config, Function function)
      : TensorDictModule(config.in_keys(), config.out_keys()), function_(function) {}
  bool pure() const override { return true; }

 private:
  void compute(TensorDict& td) override { td.set(out_keys()[0], function_(td.get(in_keys()[0]))); }

  Function function_;
};

/// Four frames of noise, which cost next to nothing, and three actions, as in bench/peers/sb3_pixels.py.
class Noise : public rl::Environment {
 public:
  Noise() : Environment(kCount, {{"obs", {.shape = {4, 84, 84}, .dtype = at::kByte}}}, {.choices = 3}) {}

  TensorDict reset(std::span<const rl::Start> /*starts*/) override { return shown(); }
  TensorDict step(const TensorDict& td) override {
    ++time_;
    return shown()
        .set("reward", td.get("action").eq(1).to(at::kFloat))
        .set("terminated", at::full({kCount}, time_ % 100 == 0, at::kBool))
        .set("truncated", at::zeros({kCount}, at::kBool));
  }

 private:
  static constexpr int64_t kCount = 8;

  TensorDict shown() const { return TensorDict({{"obs", frames_[time_ % frames_.size(0)]}}, {kCount}); }

  at::Tensor frames_ = at::randint(256, {16, kCount, 4, 84, 84}, at::kByte);
  int64_t time_ = 0;
};

}  // namespace

int main(int argc, char** argv) {
  Registry registry = Registry::builtin();
  const auto add_formula = [&](const char* type, Formula::Function function) {
    registry.add_module(type, [=](const ModuleConfig& config) { return std::make_shared<Formula>(config, function); });
  };
  add_formula("as_tokens", [](const at::Tensor& x) { return x.unsqueeze(-1); });
  add_formula("as_channel", [](const at::Tensor& x) { return x.unsqueeze(-2); });
  add_formula("as_brightness", [](const at::Tensor& x) { return x.to(at::kFloat) / 255; });
  registry.add_module("own_mlp", [](const ModuleConfig& config) { return std::make_shared<OwnMlp>(config); });
  registry.add<rl::Environment>("noise", [](const Config& /*config*/) { return std::make_shared<Noise>(); });
  return run_cli(argc, argv, registry);
}
