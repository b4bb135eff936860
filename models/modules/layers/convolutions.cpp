#include <tensordict/core/support/message.h>
#include <tensordict/models/modules/layers/layers.h>

#include <c10/util/accumulate.h>

namespace tensordict::detail {
namespace {

/// The same along every spatial dimension.
struct Window {
  int64_t rank;  // spatial dimensions
  int64_t kernel_size;
  int64_t stride;
  int64_t padding;
  bool bias;
};

class Conv : public TensorDictModule {
 public:
  Conv(const UnaryKeys& keys, int64_t in_channels, int64_t out_channels, const Window& window)
      : TensorDictModule(keys.in, keys.out), window_(window) {
    at::DimVector shape{out_channels, in_channels};
    shape.append(window.rank, window.kernel_size);
    const int64_t fan = c10::multiply_integers(shape.begin() + 1, shape.end());
    weight_ = register_parameter("weight", uniform_weight(shape, fan));
    if (window.bias) bias_ = register_parameter("bias", uniform_weight({out_channels}, fan));
  }

  /// `x` is [..., channels, *spatial].
  at::Tensor convolve(const at::Tensor& x) const {
    const int64_t leading = x.dim() - window_.rank - 1;
    if (leading < 0) fail<ShapeError>("expected channels and ", window_.rank, " spatial dimensions, not ", x.sizes());
    const auto each = [&](int64_t value) { return at::DimVector(window_.rank, value); };
    const at::Tensor y = at::convolution(x.unsqueeze(0).flatten(0, leading), weight_, bias_, each(window_.stride),
                                         each(window_.padding), each(1), /*transposed=*/false, each(0), /*groups=*/1);
    at::DimVector shape(x.sizes().slice(0, leading));
    shape.append(y.sizes().begin() + 1, y.sizes().end());
    return y.reshape(shape);
  }
  bool pure() const override { return true; }

 private:
  void compute(TensorDict& td) override { td.set(out_keys()[0], convolve(td.get(in_keys()[0]))); }
  std::string label() const override {
    return c10::str("Conv", window_.rank, "d(", weight_.size(1), ", ", weight_.size(0), ")");
  }

  Window window_;
  at::Tensor weight_;
  at::Tensor bias_;
};

class ConvNet : public TensorDictModule {
 public:
  ConvNet(const UnaryKeys& keys, const std::vector<int64_t>& channels, const Window& window, Activation activation,
          bool flatten)
      : TensorDictModule(keys.in, keys.out), activation_(std::move(activation)), flattened_(flatten ? window.rank : 0) {
    for (std::size_t i = 0; i + 1 < channels.size(); ++i) {
      // Numbered as in a Python nn.Sequential, where activations take the odd places.
      layers_.push_back(
          register_module(std::to_string(2 * i), std::make_shared<Conv>(keys, channels[i], channels[i + 1], window)));
    }
  }
  bool pure() const override { return true; }

 private:
  void compute(TensorDict& td) override {
    at::Tensor x = td.get(in_keys()[0]);
    for (const auto& layer : layers_) x = activation_(layer->convolve(x));
    td.set(out_keys()[0], x.flatten(-1 - flattened_));
  }

  Activation activation_;
  int64_t flattened_;
  std::vector<std::shared_ptr<Conv>> layers_;
};

Window get_window(const ModuleConfig& config) {
  expect_floating(config, 0);
  const std::vector<int64_t>& shape = config.input_shape(0);
  if (shape.size() < 2 || shape.size() > 4) {
    config.fail("in_keys", c10::str("the input must be channels and 1 to 3 spatial dimensions, but has shape ",
                                    at::IntArrayRef(shape)));
  }
  if (config.get_count("in_channels", shape[0]) != shape[0]) {
    config.fail("in_channels", c10::str("the input has ", shape[0], " channels"));
  }
  return {.rank = std::ssize(shape) - 1,
          .kernel_size = config.get_count("kernel_size", 3),
          .stride = config.get_count("stride", 1),
          .padding = config.get_count("padding", 0, 0),
          .bias = config.get<bool>("bias", true)};
}

}  // namespace

void register_convolutions(Registry& registry) {
  registry.add_module("conv", [](const ModuleConfig& config) {
    const UnaryKeys keys = unary_keys(config);
    const Window window = get_window(config);
    return make_cloneable<Conv>(keys, config.input_shape(0)[0], config.get_count("out_channels"), window);
  });
  registry.add_module("convnet", [](const ModuleConfig& config) {
    const UnaryKeys keys = unary_keys(config);
    const Window window = get_window(config);
    std::vector<int64_t> channels = get_counts(config, "channels");
    if (channels.empty()) config.fail("channels", "channels must list each layer's output channels, such as [16, 32]");
    channels.insert(channels.begin(), config.input_shape(0)[0]);
    return make_cloneable<ConvNet>(keys, channels, window, find_activation(get_activation(config)),
                                   config.get<bool>("flatten", true));
  });
}

}  // namespace tensordict::detail
