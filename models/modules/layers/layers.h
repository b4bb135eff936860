#pragma once

// What the files of the layer types share with each other and with the policies.

#include <tensordict/models/modules/fields.h>
#include <tensordict/models/modules/mlp.h>

#include <functional>

namespace tensordict::detail {

using Activation = std::function<at::Tensor(const at::Tensor&)>;

/// The row of an `activation` field, which names an element-wise activation type.
Field activation_field(std::string& activation);
/// Throws ConfigError for any other name.
auto find_activation(const std::string& name) -> at::Tensor (*)(const at::Tensor&);

/// A module of one input and one output without weights, which prints as `label`.
ModulePtr make_unary(const UnaryKeys& keys, std::string label, Activation function);

/// How many dimensions of `x` come before its `rank` feature dimensions. Throws ShapeError if it has too few.
int64_t batch_rank(const at::Tensor& x, int64_t rank);
/// `function` of `x` with one batch dimension before its `rank` feature dimensions, in the batch shape of `x`.
at::Tensor on_rows(const at::Tensor& x, int64_t rank, const Activation& function);
/// Of the first input, which is floating-point channels with 1 to 3 spatial dimensions.
int64_t spatial_rank(const ModuleConfig& config);
/// Fails at the field `groups` unless they divide so many channels, which are `whose`.
void expect_groups_divide(const Config& config, int64_t groups, int64_t channels, const char* whose);

/// The fields that every type with an `mlp` inside has, and those of `mlp` itself.
Fields hidden_fields(MlpOptions& o);
Fields mlp_fields(MlpOptions& o);

class Concat final : public TensorDictModule {
 public:
  /// `dim` counts from the end.
  Concat(Keys in_keys, Keys out_keys, int64_t dim)
      : TensorDictModule(std::move(in_keys), std::move(out_keys)), dim_(dim) {}

  int64_t dim() const { return dim_; }
  bool pure() const override { return true; }

 private:
  void compute(TensorDict& td) override;

  int64_t dim_;
};

/// A tensor drawn uniformly from within 1 / sqrt(fan) of zero, as PyTorch initialises its layers.
at::Tensor uniform_weight(at::IntArrayRef shape, int64_t fan);

void register_activations(Registry& registry);
void register_dense(Registry& registry);
void register_standardize(Registry& registry);
void register_convolutions(Registry& registry);
void register_pooling(Registry& registry);
void register_channel_norms(Registry& registry);
void register_shaping(Registry& registry);
void register_recurrent(Registry& registry);
void register_wiring(Registry& registry);

}  // namespace tensordict::detail
