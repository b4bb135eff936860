#include <tensordict/models/agents/fused_steps.h>
#include <tensordict/models/mlp.h>
#include <tensordict/models/modules/heads.h>
#include <tensordict/models/modules/layers/layers.h>
#include <tensordict/models/standardize.h>
#include <tensordict/nn/optim/quick.h>
#include <tensordict/nn/simd/learning.h>

#include <cmath>

namespace tensordict::detail {
namespace {

/// Tells when a tensor has changed.
class ChangeWatch {
 public:
  bool has_changed(const at::Tensor& tensor) {
    const std::pair now(tensor.const_data_ptr(), tensor._version());
    return std::exchange(seen_, now) != now;
  }

 private:
  std::pair<const void*, int64_t> seen_{};
};

/// A parameter, or the copy that stands in for it.
class FusedWeight {
 public:
  FusedWeight(const at::Tensor& parameter, const NetworkPlan& plan) : tensor_(parameter), count_(parameter.numel()) {
    for (std::size_t i = 0; i < plan.copies.size(); ++i) {
      if (plan.parameters[i].is_same(parameter)) tensor_ = plan.copies[i];
    }
  }

  bool is_usable() const {
    return is_plain_floats(tensor_) && !tensor_.is_inference() && tensor_.numel() == count_ &&
           (!tensor_.grad().defined() || is_plain_floats(tensor_.grad()));
  }
  const float* values() const { return tensor_.const_data_ptr<float>(); }
  bool has_changed() { return watch_.has_changed(tensor_); }

  /// What to add the gradient to; null if it is not trained.
  float* gradient() {
    if (!tensor_.requires_grad()) return nullptr;
    at::Tensor& gradient = tensor_.mutable_grad();
    if (!gradient.defined()) {
      // The last one serves again, unless someone has kept it.
      const bool is_free = spare_.defined() && spare_.use_count() == 1 && spare_.storage().use_count() == 1;
      if (!is_free) spare_ = at::empty_like(tensor_);
      std::fill_n(spare_.data_ptr<float>(), count_, 0.F);
      gradient = spare_;
    }
    return gradient.data_ptr<float>();
  }

 private:
  at::Tensor tensor_;
  int64_t count_;
  at::Tensor spare_;
  ChangeWatch watch_;
};

std::optional<Unary> fused_activation(const std::string& name) {
  using enum Unary::Kind;
  static const std::map<std::string, Unary> known{{"relu", {Relu}},        {"leaky_relu", {LeakyRelu, 0.01F}},
                                                  {"elu", {Elu, 1}},       {"gelu", {Gelu}},
                                                  {"silu", {Silu}},        {"tanh", {Tanh}},
                                                  {"sigmoid", {Sigmoid}},  {"softplus", {Softplus}},
                                                  {"identity", {Identity}}};
  return known.contains(name) ? std::optional(known.at(name)) : std::nullopt;
}

/// A linear layer with its activation.
class FusedLayer {
 public:
  FusedLayer(const Linear& layer, Unary activation, const NetworkPlan& plan)
      : in_(layer.weight.size(1)),
        out_(layer.weight.size(0)),
        weight_(layer.weight, plan),
        bias_(layer.bias, plan),
        activation_(activation) {}

  bool forward(int64_t rows, const FusedEntry& x, FusedEntry& y) {
    if (x.width != in_ || !weight_.is_usable() || !bias_.is_usable()) return false;
    if (weight_.has_changed()) {
      dense_->pack(weight_.values(), 1, in_, in_, out_, packed_.take(dense_->packed_size(in_, out_)));
    }
    const bool keeps_sums = slope_needs_input(activation_.kind);
    float* const values = y.fill(rows, out_);
    dense_->multiply({.rows = rows,
                      .depth = in_,
                      .columns = out_,
                      .a = x.values,
                      .a_row = in_,
                      .b = packed_.data(),
                      .b_row = DenseProduct::kPacked,
                      .c = keeps_sums ? sums_.take(rows * out_) : values,
                      .c_row = out_,
                      .bias = bias_.values(),
                      .activation = keeps_sums ? Unary{} : activation_});
    if (keeps_sums) dense_->map(activation_, sums_.data(), values, rows * out_);
    return true;
  }

  /// Adds to the gradient of `x` if that `is_shared` with other steps, and otherwise sets it.
  void backward(const WayBack& way, FusedEntry& x, const FusedEntry& y, bool is_shared) {
    float* const gradient = y.gradient.data();
    learning_->backward({.activation = activation_,
                         .rows = way.rows,
                         .width = out_,
                         .values = slope_needs_input(activation_.kind) ? sums_.data() : y.values,
                         .gradient = gradient,
                         .sums = way.to_weights ? bias_.gradient() : nullptr});
    if (float* const of_weight = way.to_weights ? weight_.gradient() : nullptr) {
      dense_->multiply({.rows = out_,
                        .depth = way.rows,
                        .columns = in_,
                        .a = gradient,
                        .a_row = 1,
                        .a_column = out_,
                        .b = x.values,
                        .b_row = in_,
                        .c = of_weight,
                        .c_row = in_,
                        .accumulate = true});
    }
    if (is_shared && !way.passes(x)) return;
    dense_->multiply({.rows = way.rows,
                      .depth = out_,
                      .columns = in_,
                      .a = gradient,
                      .a_row = out_,
                      .b = weight_.values(),
                      .b_row = in_,
                      .c = x.gradient.take(way.rows * in_),
                      .c_row = in_,
                      .accumulate = is_shared});
  }

 private:
  const DenseKernels* dense_ = dense_kernels();
  const LearningKernels* learning_ = learning_kernels();
  int64_t in_;
  int64_t out_;
  FusedWeight weight_;
  FusedWeight bias_;
  Unary activation_;
  FloatRoom packed_;
  FloatRoom sums_;  // before the activation
};

class FusedMlp final : public FusedStep {
 public:
  FusedMlp(const Mlp& mlp, Unary activation, const NetworkPlan& plan) : hidden_(mlp.options().hidden.size()) {
    for (const auto& layer : mlp.children()) {
      const bool activates = layers_.size() < hidden_.size() || mlp.options().activate_last;
      layers_.emplace_back(dynamic_cast<const Linear&>(*layer), activates ? activation : Unary{}, plan);
    }
  }

  bool forward(int64_t rows) override {
    for (std::size_t i = 0; i < layers_.size(); ++i) {
      if (!layers_[i].forward(rows, before(i), before(i + 1))) return false;
    }
    return true;
  }

  void backward(const WayBack& way) override {
    for (std::size_t i = layers_.size(); i-- > 0;) layers_[i].backward(way, before(i), before(i + 1), i == 0);
  }

 private:
  FusedEntry& before(std::size_t layer) {
    return layer == 0 ? *in[0] : layer == layers_.size() ? *out[0] : hidden_[layer - 1];
  }

  std::vector<FusedLayer> layers_;
  std::vector<FusedEntry> hidden_;
};

class FusedStandardize final : public FusedStep {
 public:
  explicit FusedStandardize(const Standardize& module) : module_(&module), buffers_(module.buffers()) {
    watches_.resize(buffers_.size());
  }

  bool forward(int64_t rows) override {
    const int64_t width = in[0]->width;
    if (module_->options().features != 0 && module_->options().features != width) return false;
    bool is_stale = !mean_.defined() || mean_.numel() != width;
    for (std::size_t i = 0; i < buffers_.size(); ++i) is_stale = watches_[i].has_changed(buffers_[i]) || is_stale;
    if (is_stale) {
      const auto [mean, scale] = module_->mean_and_scale();
      mean_ = mean.cpu().expand({width}).contiguous();
      scale_ = scale.cpu().expand({width}).contiguous();
    }
    const float* const mean = mean_.const_data_ptr<float>();
    const float* const scale = scale_.const_data_ptr<float>();
    float* const y = out[0]->fill(rows, width);
    for (int64_t row = 0; row < rows * width; row += width) {
      for (int64_t i = 0; i < width; ++i) {
        const float shifted = in[0]->values[row + i] - mean[i];
        y[row + i] = shifted / (std::abs(shifted) > scale[i] * 1000 ? std::max(scale[i], 1.F) : scale[i]);
      }
    }
    return true;
  }

  void backward(const WayBack& way) override {
    const float* const scale = scale_.const_data_ptr<float>();
    for (int64_t i = 0; i < way.rows * in[0]->width; ++i) {
      in[0]->gradient.data()[i] += out[0]->gradient.data()[i] / scale[i % in[0]->width];
    }
  }

 private:
  const Standardize* module_;
  std::vector<at::Tensor> buffers_;
  std::vector<ChangeWatch> watches_;
  at::Tensor mean_;
  at::Tensor scale_;
};

class FusedConcat final : public FusedStep {
 public:
  bool forward(int64_t rows) override {
    int64_t width = 0;
    for (const FusedEntry* part : in) width += part->width;
    float* y = out[0]->fill(rows, width);
    for (const FusedEntry* part : in) {
      for (int64_t i = 0; i < part->width; ++i, ++y) {
        for (int64_t row = 0; row < rows; ++row) y[row * width] = part->values[row * part->width + i];
      }
    }
    return true;
  }

  void backward(const WayBack& way) override {
    const float* gradient = out[0]->gradient.data();
    for (const FusedEntry* part : in) {
      for (int64_t row = 0; way.passes(*part) && row < way.rows; ++row) {
        for (int64_t i = 0; i < part->width; ++i) {
          part->gradient.data()[row * part->width + i] += gradient[row * out[0]->width + i];
        }
      }
      gradient += part->width;
    }
  }
};

class FusedLocScale final : public FusedStep {
 public:
  explicit FusedLocScale(const LocScale& module) : min_scale_(static_cast<float>(module.min_scale())) {}

  bool forward(int64_t rows) override {
    if (in[0]->width % 2 != 0) return false;
    const int64_t width = in[0]->width / 2;
    float* const loc = out[0]->fill(rows, width);
    float* const scale = out[1]->fill(rows, width);
    float* const softplus = softplus_.take(rows * width);
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t i = 0; i < width; ++i) {
        loc[row * width + i] = in[0]->values[2 * row * width + i];
        softplus[row * width + i] = in[0]->values[(2 * row + 1) * width + i];
      }
    }
    dense_kernels()->map({Unary::Kind::Softplus}, softplus, softplus, rows * width);
    for (int64_t i = 0; i < rows * width; ++i) scale[i] = softplus[i] + min_scale_;
    return true;
  }

  void backward(const WayBack& way) override {
    const int64_t width = out[0]->width;
    learning_kernels()->backward({.activation = {Unary::Kind::Softplus},
                                  .rows = 1,
                                  .width = way.rows * width,
                                  .values = softplus_.data(),
                                  .gradient = out[1]->gradient.data()});
    float* gradient = in[0]->gradient.data();
    for (int64_t row = 0; row < way.rows; ++row) {
      for (const FusedEntry* half : out) {
        for (int64_t i = 0; i < width; ++i) *gradient++ += half->gradient.data()[row * width + i];
      }
    }
  }

 private:
  float min_scale_;
  FloatRoom softplus_;
};

class FusedSharedScale final : public FusedStep {
 public:
  FusedSharedScale(const at::Tensor& log_scale, const NetworkPlan& plan)
      : log_scale_(log_scale, plan), width_(log_scale.numel()) {}

  bool forward(int64_t rows) override {
    if (in[0]->width != width_ || !log_scale_.is_usable()) return false;
    float* const scale = out[0]->fill(rows, width_);
    for (int64_t i = 0; i < width_; ++i) {
      const float one = std::exp(log_scale_.values()[i]);
      for (int64_t row = 0; row < rows; ++row) scale[row * width_ + i] = one;
    }
    return true;
  }

  void backward(const WayBack& way) override {
    float* const gradient = way.to_weights ? log_scale_.gradient() : nullptr;
    for (int64_t i = 0; gradient != nullptr && i < width_; ++i) {
      float sum = 0;
      for (int64_t row = 0; row < way.rows; ++row) sum += out[0]->gradient.data()[row * width_ + i];
      gradient[i] += sum * out[0]->values[i];
    }
  }

 private:
  FusedWeight log_scale_;
  int64_t width_;
};

/// Null for a subclass too, which may compute something else.
template <class M>
const M* exactly(const TensorDictModule& module) {
  return typeid(module) == typeid(M) ? static_cast<const M*>(&module) : nullptr;
}

}  // namespace

float* FloatRoom::take(int64_t count) {
  if (count <= count_) return data_;
  memory_ = at::empty({count}, at::kFloat);
  count_ = count;
  return data_ = memory_.data_ptr<float>();
}

std::unique_ptr<FusedStep> fuse_step(const TensorDictModule& module, const NetworkPlan& plan) {
  if (const auto* mlp = exactly<Mlp>(module)) {
    const std::optional<Unary> activation = fused_activation(mlp->options().activation);
    return activation ? std::make_unique<FusedMlp>(*mlp, *activation, plan) : nullptr;
  }
  if (const auto* standardize = exactly<Standardize>(module);
      standardize != nullptr && !standardize->options().restore) {
    return std::make_unique<FusedStandardize>(*standardize);
  }
  if (const auto* concat = exactly<Concat>(module); concat != nullptr && concat->dim() == -1) {
    return std::make_unique<FusedConcat>();
  }
  if (const auto* split = exactly<LocScale>(module)) return std::make_unique<FusedLocScale>(*split);
  if (exactly<SharedScale>(module) != nullptr) return std::make_unique<FusedSharedScale>(module.parameters()[0], plan);
  return nullptr;
}

}  // namespace tensordict::detail
