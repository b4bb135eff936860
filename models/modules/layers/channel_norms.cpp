// Norms that have a weight for each channel.

#include <tensordict/models/modules/layers/layers.h>

namespace tensordict::detail {
namespace {

struct ChannelNormOptions {
  int64_t groups = 0;  // none for a batch norm
  double eps = 1e-5;
  double momentum = 0.1;
  bool affine = true;
};

/// Its weights and buffers have PyTorch's names.
class ChannelNorm : public TensorDictModule {
 public:
  ChannelNorm(const UnaryKeys& keys, const std::vector<int64_t>& shape, const ChannelNormOptions& options)
      : TensorDictModule(keys.in, keys.out), options_(options), rank_(std::ssize(shape)), channels_(shape[0]) {
    if (options.affine) {
      weight_ = register_parameter("weight", torch::ones({channels_}));
      bias_ = register_parameter("bias", torch::zeros({channels_}));
    }
    if (options.groups > 0) return;
    mean_ = register_buffer("running_mean", torch::zeros({channels_}));
    variance_ = register_buffer("running_var", torch::ones({channels_}));
    batches_ = register_buffer("num_batches_tracked", torch::zeros({}, at::kLong));
  }
  bool pure() const override { return true; }

 private:
  void compute(TensorDict& td) override {
    td.set(out_keys()[0], on_rows(td.get(in_keys()[0]), rank_, [&](const at::Tensor& x) { return normalize(x); }));
  }

  at::Tensor normalize(const at::Tensor& x) const {
    if (options_.groups > 0) return at::group_norm(x, options_.groups, weight_, bias_, options_.eps);
    // One value has no variance, and would leave NaN in the statistics.
    const bool learns = is_training() && x.numel() > channels_;
    if (learns) batches_.add_(1);
    return at::batch_norm(x, weight_, bias_, mean_, variance_, learns, options_.momentum, options_.eps,
                          /*cudnn_enabled=*/true);
  }

  std::string label() const override {
    return options_.groups > 0 ? c10::str("GroupNorm(", options_.groups, ", ", channels_, ")")
                               : c10::str("BatchNorm(", channels_, ")");
  }

  ChannelNormOptions options_;
  int64_t rank_;
  int64_t channels_;
  at::Tensor weight_;
  at::Tensor bias_;
  at::Tensor mean_;
  at::Tensor variance_;
  at::Tensor batches_;
};

Fields channel_norm_fields(ChannelNormOptions& o) {
  return {Field("eps", o.eps, "").above(0).at_most(1),
          Field("affine", o.affine, "Whether each channel has a learnt `weight` and `bias`.")};
}

Fields batch_norm_fields(ChannelNormOptions& o) {
  return Fields{
             Field("momentum", o.momentum, "The share of each batch in the running statistics.").above(0).at_most(1)} +
         channel_norm_fields(o);
}

Fields group_norm_fields(ChannelNormOptions& o) {
  return Fields{Field("groups", o.groups, "It must divide the channels.").required().at_least(1)} +
         channel_norm_fields(o);
}

ModulePtr build_channel_norm(const ModuleConfig& config, Fields (*fields)(ChannelNormOptions&)) {
  const UnaryKeys keys = unary_keys(config);
  expect_floating(config, 0);
  const std::vector<int64_t>& shape = config.input_shape(0);
  if (shape.empty()) config.fail("in_keys", "the input must have channels, but is one number; flatten it first");
  const ChannelNormOptions options = read_fields(config, fields);
  if (options.groups > 0) expect_groups_divide(config, options.groups, shape[0], "the input's channels");
  return make_cloneable<ChannelNorm>(keys, shape, options);
}

}  // namespace

void register_channel_norms(Registry& registry) {
  registry.add_module(
      "batch_norm", [](const ModuleConfig& config) { return build_channel_norm(config, batch_norm_fields); },
      {"Normalises each channel of `[channels, ...]`, or each number of a vector, over the batch and the positions. It "
       "uses its running statistics in evaluation, and for a batch with one value in each channel. Each rank "
       "normalises its own rows, and the ranks share the running statistics.",
       batch_norm_fields, "inputs: {planes: {shape: [8, 6, 7]}}\nmodel: {type: batch_norm, in_keys: [planes]}"});
  registry.add_module(
      "group_norm", [](const ModuleConfig& config) { return build_channel_norm(config, group_norm_fields); },
      {"Normalises each group of the channels of `[channels, ...]`, within each row.", group_norm_fields,
       "inputs: {planes: {shape: [8, 6, 7]}}\nmodel: {type: group_norm, in_keys: [planes], groups: 2}"});
}

}  // namespace tensordict::detail
