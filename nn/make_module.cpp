#include <tensordict/core/support/message.h>
#include <tensordict/nn/linear.h>
#include <tensordict/nn/make_module.h>
#include <tensordict/nn/support/discard.h>

#include <sstream>

namespace tensordict::detail {
namespace {

class FunctionModule : public TensorDictModule {
 public:
  FunctionModule(TensorFunction function, Keys in_keys, Keys targets)
      : TensorDictModule(std::move(in_keys), without_discards(targets)),
        function_(std::move(function)),
        targets_(std::move(targets)) {
    const std::size_t given = this->in_keys().size();
    if (function_.arities == 0 || (given <= kMaxInputs && ((function_.arities >> given) & 1U) != 0)) return;
    std::vector<std::size_t> counts;
    for (std::size_t count = 0; count <= kMaxInputs; ++count) {
      if (((function_.arities >> count) & 1U) != 0) counts.push_back(count);
    }
    fail<KeyError>("make_module: ", given, " in_keys for a function that takes ", c10::Join(" or ", counts));
  }

 protected:
  const Keys& targets() const { return targets_; }

 private:
  void compute(TensorDict& td) override {
    Tensors inputs;
    Tensors outputs;
    for (const Key& key : in_keys()) inputs.push_back(td.get(key));
    function_.call(inputs, outputs);
    if (outputs.size() != targets_.size()) {
      fail<KeyError>("returned ", outputs.size(), " tensors for ", targets_.size(), " out_keys [",
                     list_names(dotted_names(targets_)), "]; the key \"_\" discards one");
    }
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (!discards(targets_[i])) td.set(targets_[i], std::move(outputs[i]));
    }
  }

  ModulePtr rebuild(Cloner& /*cloner*/) const override { return wrap_function(function_, in_keys(), targets_); }
  std::string label() const override { return "Function"; }

  TensorFunction function_;
  Keys targets_;
};

/// Null for any other layer, and for a subclass.
const Linear* as_linear(const torch::nn::Module& layer) {
  return typeid(layer) == typeid(Linear) ? dynamic_cast<const Linear*>(&layer) : nullptr;
}

/// Registers the layer's weights and children as its own, so that wrapping adds no level to their names.
class LayerModule final : public FunctionModule {
 public:
  LayerModule(std::shared_ptr<torch::nn::Module> layer, BindLayer bind, Keys in_keys, Keys targets)
      : FunctionModule(bind(*layer), std::move(in_keys), std::move(targets)), layer_(std::move(layer)), bind_(bind) {
    for (const auto& item : layer_->named_parameters(/*recurse=*/false)) {
      register_parameter(item.key(), item.value(), item.value().requires_grad());
    }
    for (const auto& item : layer_->named_buffers(/*recurse=*/false)) register_buffer(item.key(), item.value());
    for (const auto& item : layer_->named_children()) register_module(item.key(), item.value());
  }

  // A weight that has been replaced, as to tie it, is no longer the one that a recording knows.
  bool pure() const override {
    return linear_ != nullptr && linear_->weight.is_same(weight_) && linear_->bias.is_same(bias_);
  }
  void train(bool on) override {
    Module::train(on);
    layer_->train(on);
  }
  bool is_training() const noexcept override { return layer_->is_training(); }

  using TensorDictModule::to;
  void to(at::Device device, bool non_blocking) override { layer_->to(device, non_blocking); }

 private:
  ModulePtr rebuild(Cloner& cloner) const override { return wrap_layer(cloner(layer_), bind_, in_keys(), targets()); }

  std::string label() const override {
    std::ostringstream text;
    layer_->pretty_print(text);
    std::string line = text.str();
    const std::size_t scope = line.rfind("::", line.find('(', 1));
    return scope == std::string::npos ? line : line.substr(scope + 2);
  }

  std::shared_ptr<torch::nn::Module> layer_;
  BindLayer bind_;
  const Linear* linear_ = as_linear(*layer_);
  at::Tensor weight_ = linear_ != nullptr ? linear_->weight : at::Tensor();
  at::Tensor bias_ = linear_ != nullptr ? linear_->bias : at::Tensor();
};

}  // namespace

ModulePtr wrap_function(TensorFunction function, Keys in_keys, Keys out_keys) {
  return std::make_shared<FunctionModule>(std::move(function), std::move(in_keys), std::move(out_keys));
}

ModulePtr wrap_layer(std::shared_ptr<torch::nn::Module> layer, BindLayer bind, Keys in_keys, Keys out_keys) {
  if (!layer) fail<TypeError>("make_module: the layer is null");
  return std::make_shared<LayerModule>(std::move(layer), bind, std::move(in_keys), std::move(out_keys));
}

}  // namespace tensordict::detail
