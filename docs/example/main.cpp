#include <tensordict/models/registry.h>
#include <tensordict/tools/cli.h>

using namespace tensordict;

namespace {

/// A module: sines and cosines of the input, at frequencies that are learnt.
class Fourier : public TensorDictModule {
 public:
  Fourier(Keys in_keys, Keys out_keys, int64_t width, int64_t count)
      : TensorDictModule(std::move(in_keys), std::move(out_keys)),
        frequencies_(register_parameter("frequencies", 3 * torch::randn({width, count}))) {}

 private:
  void compute(TensorDict& td) override {
    const torch::Tensor phase = td.get(in_keys().at(0)).matmul(frequencies_);
    td.set(out_keys().at(0), torch::cat({phase.sin(), phase.cos()}, -1));
  }

  torch::Tensor frequencies_;
};

/// A loss: a module that writes one number for each row.
class Huber : public TensorDictModule {
 public:
  Huber(Keys in_keys, Keys out_keys, double delta)
      : TensorDictModule(std::move(in_keys), std::move(out_keys)), delta_(delta) {}

 private:
  void compute(TensorDict& td) override {
    const torch::Tensor prediction = td.get(in_keys().at(0));
    const torch::Tensor target = td.get(in_keys().at(1));
    td.set(out_keys().at(0), torch::huber_loss(prediction, target, at::Reduction::None, delta_).mean(-1));
  }

  double delta_;
};

/// A data source: points on a sine wave.
class Wave : public DataSource {
 public:
  Specs specs() const override { return {{"x", {.shape = {1}}}, {"y", {.shape = {1}}}}; }
  TensorDict sample(int64_t batch_size, at::Generator& generator) override {
    return points(torch::rand({batch_size}, generator));
  }
  int64_t validation_size() const override { return 100; }
  TensorDict validation(int64_t start, int64_t count) override {
    return points(torch::arange(start, start + count) / validation_size());
  }

 private:
  static TensorDict points(const torch::Tensor& x) {
    return TensorDict({{"x", x.unsqueeze(-1)}, {"y", (10 * x).sin().unsqueeze(-1)}}, x.sizes());
  }
};

}  // namespace

int main(int argc, char** argv) {
  Registry registry = Registry::builtin();
  registry.add_module("fourier", [](const ModuleConfig& config) {
    return make_cloneable<Fourier>(config.in_keys(), config.out_keys(), config.input_width(0, "in_features"),
                                   config.get_count("frequencies", 16));
  });
  registry.add_loss("huber", [](const ModuleConfig& config) {
    return make_cloneable<Huber>(config.in_keys(), config.out_keys(), config.get<double>("delta", 1.0));
  });
  registry.add_data("wave", [](const Config&) { return std::make_shared<Wave>(); });
  return run_cli(argc, argv, registry);
}
