#include <tensordict/core/support/message.h>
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

int64_t batch_rank(const at::Tensor& x, int64_t rank) {
  if (x.dim() < rank) fail<ShapeError>("expected ", rank, " dimensions after the batch, but the shape is ", x.sizes());
  return x.dim() - rank;
}

at::Tensor on_rows(const at::Tensor& x, int64_t rank, const Activation& function) {
  const int64_t leading = batch_rank(x, rank);
  if (leading == 1) return function(x);
  const at::Tensor y = function(x.unsqueeze(0).flatten(0, leading));
  at::DimVector shape(x.sizes().slice(0, leading));
  shape.append(y.sizes().begin() + 1, y.sizes().end());
  return y.reshape(shape);
}

int64_t spatial_rank(const ModuleConfig& config) {
  expect_floating(config, 0);
  const std::vector<int64_t>& shape = config.input_shape(0);
  if (shape.size() < 2 || shape.size() > 4) {
    config.fail("in_keys", c10::str("the input must be channels and 1 to 3 spatial dimensions, but has shape ",
                                    at::IntArrayRef(shape)));
  }
  return std::ssize(shape) - 1;
}

void expect_groups_divide(const Config& config, int64_t groups, int64_t channels, const char* whose) {
  if (channels % groups == 0) return;
  config.fail("groups", c10::str("groups is ", groups, ", which does not divide ", whose, ", ", channels));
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
  register_pooling(registry);
  register_channel_norms(registry);
  register_shaping(registry);
  register_wiring(registry);
  register_recurrent(registry);
}

}  // namespace tensordict::detail
