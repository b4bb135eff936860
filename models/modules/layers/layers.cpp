#include <tensordict/models/modules/builtin.h>
#include <tensordict/models/modules/layers/layers.h>

#include <cmath>

namespace tensordict::detail {
namespace {

class Unary : public TensorDictModule {
 public:
  Unary(const UnaryKeys& keys, std::string label, Activation function)
      : TensorDictModule(keys.in, keys.out), label_(std::move(label)), function_(std::move(function)) {}
  bool pure() const override { return true; }

 private:
  void compute(TensorDict& td) override { td.set(out_keys()[0], function_(td.get(in_keys()[0]))); }
  std::string label() const override { return label_; }

  std::string label_;
  Activation function_;
};

}  // namespace

ModulePtr make_unary(const UnaryKeys& keys, std::string label, Activation function) {
  return make_cloneable<Unary>(keys, std::move(label), std::move(function));
}

at::Tensor uniform_weight(at::IntArrayRef shape, int64_t fan) {
  const double bound = 1 / std::sqrt(static_cast<double>(fan));
  return torch::empty(shape).uniform_(-bound, bound);
}

void register_layers(Registry& registry) {
  register_dense(registry);
  register_activations(registry);
  register_standardize(registry);
  register_convolutions(registry);
  register_wiring(registry);
  register_recurrent(registry);
}

}  // namespace tensordict::detail
