#include <tensordict/models/modules/layers/features.h>

#include <c10/util/accumulate.h>

#include <numbers>

namespace tensordict::detail {
namespace {

/// The same along every spatial dimension.
struct Window {
  int64_t rank = 0;  // spatial dimensions
  int64_t kernel_size = 3;
  int64_t stride = 1;
  int64_t padding = 0;
  bool bias = true;
  int64_t groups = 1;
};

class Conv : public TensorDictModule {
 public:
  Conv(const UnaryKeys& keys, int64_t in_channels, int64_t out_channels, const Window& window)
      : TensorDictModule(keys.in, keys.out), window_(window) {
    at::DimVector shape{out_channels, in_channels / window.groups};
    shape.append(window.rank, window.kernel_size);
    const int64_t fan = c10::multiply_integers(shape.begin() + 1, shape.end());
    weight_ = register_parameter("weight", uniform_weight(shape, fan));
    if (window.bias) bias_ = register_parameter("bias", uniform_weight({out_channels}, fan));
  }

  /// `x` is [..., channels, *spatial].
  at::Tensor convolve(const at::Tensor& x) const {
    const auto each = [&](int64_t value) { return at::DimVector(window_.rank, value); };
    return on_rows(x, window_.rank + 1, [&](const at::Tensor& rows) {
      return at::convolution(rows, weight_, bias_, each(window_.stride), each(window_.padding), each(1),
                             /*transposed=*/false, each(0), window_.groups);
    });
  }
  bool pure() const override { return true; }

 private:
  void compute(TensorDict& td) override { td.set(out_keys()[0], convolve(td.get(in_keys()[0]))); }
  std::string label() const override {
    return c10::str("Conv", window_.rank, "d(", weight_.size(1) * window_.groups, ", ", weight_.size(0), ")");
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

struct ConvOptions {
  Window window{};
  int64_t out_channels = 0;
  std::vector<int64_t> channels{};
  std::string activation = "relu";
  bool flatten = true;
  std::string init = "uniform";
  std::optional<bool> channels_last{};
};

Fields window_fields(ConvOptions& options) {
  Window& o = options.window;
  return {Field("kernel_size", o.kernel_size, "One number, for every spatial dimension.").at_least(1),
          Field("stride", o.stride, "Likewise.").at_least(1),
          Field("padding", o.padding, "Likewise.").at_least(0),
          Field("bias", o.bias, ""),
          Field("in_channels", "Checked if given.").otherwise("inferred"),
          Field("channels_last", options.channels_last,
                "Says that the input is a [picture](configs.md#observations), and where its channels are.")
              .otherwise("inferred for uint8, bool and Gymnasium's Boxes")};
}

Fields conv_fields(ConvOptions& o) {
  return window_fields(o) +
         Fields{
             Field("out_channels", o.out_channels, "").required().at_least(1),
             Field(
                 "groups", o.window.groups,
                 "Each group of the output's channels reads one of the input's. As many as the channels is depthwise.")
                 .at_least(1)};
}

Fields convnet_fields(ConvOptions& o) {
  return window_fields(o) +
         Fields{Field("channels", o.channels, "Each layer's output channels.").required().at_least(1),
                activation_field(o.activation), Field("flatten", o.flatten, "Whether the output is one vector."),
                init_field(o.init)};
}

/// Where a convolution finds its input as floats with the channels first.
struct ConvInput {
  UnaryKeys keys;
  int64_t channels = 0;
  ModulePtr picture{};  // which writes that, if the input is not so already
};

ConvInput conv_input(const ModuleConfig& config, ConvOptions& o) {
  ConvInput input{unary_keys(config)};
  if (o.channels_last || is_picture(config)) {
    const PictureInput picture(config, o.channels_last);
    input = {{input.keys.out, input.keys.out}, picture.channels(), make_unary(input.keys, "picture", picture)};
    o.window.rank = 2;
  } else {
    o.window.rank = spatial_rank(config);
    input.channels = config.input_shape(0)[0];
  }
  if (config.get_count("in_channels", input.channels) != input.channels) {
    config.fail("in_channels", c10::str("the input has ", input.channels, " channels"));
  }
  return input;
}

ModulePtr build_conv(const ModuleConfig& config) {
  ConvOptions o = read_fields(config, conv_fields);
  const ConvInput input = conv_input(config, o);
  expect_groups_divide(config, o.window.groups, input.channels, "the input's channels");
  expect_groups_divide(config, o.window.groups, o.out_channels, "out_channels");
  return behind(input.picture, make_cloneable<Conv>(input.keys, input.channels, o.out_channels, o.window));
}

ModulePtr build_convnet(const ModuleConfig& config) {
  ConvOptions o = read_fields(config, convnet_fields);
  const ConvInput input = conv_input(config, o);
  if (o.channels.empty()) config.fail("channels", "channels must list each layer's output channels, such as [16, 32]");
  o.channels.insert(o.channels.begin(), input.channels);
  const ModulePtr net =
      make_cloneable<ConvNet>(input.keys, o.channels, o.window, find_activation(o.activation), o.flatten);
  initialize_layers(*net, o.init, std::numbers::sqrt2);
  return behind(input.picture, net);
}

}  // namespace

void register_convolutions(Registry& registry) {
  const char* const about =
      "Convolve an input of shape `[channels, ...]` over its 1, 2 or 3 spatial dimensions. `conv` is one layer. "
      "`convnet` is several with the same window, each followed by the activation, and named `0.weight`, `2.weight`.";
  registry.add_module("conv", build_conv,
                      {about, conv_fields,
                       "inputs: {pixels: {shape: [3, 32, 32]}}\nmodel: {type: conv, in_keys: [pixels], out_channels: "
                       "8, kernel_size: 1}"});
  registry.add_module("convnet", build_convnet,
                      {about, convnet_fields,
                       "inputs: {pixels: {shape: [3, 32, 32]}}\nmodel: {type: convnet, in_keys: [pixels], channels: "
                       "[16, 32], stride: 2}"});
}

}  // namespace tensordict::detail
