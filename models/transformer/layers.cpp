#include <tensordict/core/support/message.h>
#include <tensordict/models/transformer/layers.h>
#include <tensordict/nn/kernels/attention.h>
#include <tensordict/nn/kernels/dot_product.h>
#include <tensordict/nn/kernels/linear.h>

#include <ATen/record_function.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace tensordict::detail {

void check_block_options(const TransformerOptions& options) {
  if (options.width < 1 || options.heads < 1 || options.width % options.heads != 0) {
    fail<ConfigError>("width (", options.width, ") must be a positive multiple of heads (", options.heads, ")");
  }
  if (options.hidden_width < 0) fail<ConfigError>("hidden_width must be 0 or more, not ", options.hidden_width);
  for (const double rate :
       {options.dropout, options.attention_dropout.value_or(0), options.embedding_dropout.value_or(0)}) {
    if (!(rate >= 0 && rate < 1)) fail<ConfigError>("dropout must be at least 0 and below 1, not ", rate);
  }
  if (!(options.norm_eps > 0 && options.init_std > 0)) fail<ConfigError>("norm_eps and init_std must be positive");
}

std::shared_ptr<Linear> make_linear(int64_t in_features, int64_t out_features, bool bias, double std) {
  auto layer = std::make_shared<Linear>(in_features, out_features, bias);
  layer->weight.detach().normal_(0, std);
  if (bias) layer->bias.detach().zero_();
  return layer;
}

LayerNorm::LayerNorm(const TransformerOptions& options)
    : weight_(register_parameter("weight", at::ones({options.width}))),
      bias_(options.bias ? register_parameter("bias", at::zeros({options.width})) : at::Tensor()),
      eps_(options.norm_eps) {}

Attention::Attention(const TransformerOptions& options, int64_t memory_width, double out_std)
    : width_(options.width), heads_(options.heads), dropout_(options.attention_dropout.value_or(options.dropout)) {
  check_block_options(options);
  if (memory_width > 0) {
    query_ = register_module("query", make_linear(width_, width_, options.bias, options.init_std));
    key_value_ = register_module("key_value", make_linear(memory_width, 2 * width_, options.bias, options.init_std));
  } else {
    qkv_ = register_module("qkv", make_linear(width_, 3 * width_, options.bias, options.init_std));
  }
  out_ = register_module("out", make_linear(width_, width_, options.bias, out_std));
}

// [..., T, parts * width] to `parts` views [B, heads, T, width / heads].
std::vector<at::Tensor> Attention::split_heads(const at::Tensor& packed, int64_t parts) const {
  const int64_t batch = c10::multiply_integers(packed.sizes().slice(0, packed.dim() - 2));
  std::vector<at::Tensor> split = packed.reshape({batch, packed.size(-2), parts, heads_, width_ / heads_}).unbind(2);
  for (at::Tensor& part : split) part = part.transpose(1, 2);
  return split;
}

// Gives [B, T, heads, width / heads]. A query that may see no key gets zeros.
at::Tensor Attention::mix(const at::Tensor& query, const at::Tensor& keys, const at::Tensor& values,
                          const at::Tensor& mask, bool causal) const {
  // On the CPU, attention's backward pass is several times slower in bfloat16.
  const c10::impl::ExcludeDispatchKeyGuard full_precision(c10::DispatchKey::AutocastCPU);
  at::Tensor visible;
  if (mask.defined()) {
    visible = mask.reshape({keys.size(0), 1, 1, keys.size(2)});
    if (causal) visible = visible & at::ones({query.size(2), keys.size(2)}, mask.options()).tril();
  }
  return dot_product_attention({query, keys, values, visible, causal && !visible.defined()},
                               is_training() ? dropout_ : 0)
      .transpose(1, 2);
}

at::Tensor Attention::attend_self(const Sequence& x, bool causal, AttentionCache* cache) const {
  const at::Tensor packed = qkv_->forward(x.values);
  if (cache == nullptr && (dropout_ == 0 || !is_training()) && packed_attention_supports(packed, heads_)) {
    return out_->forward(packed_attention(packed, heads_, x.mask, causal));
  }
  std::vector<at::Tensor> qkv = split_heads(packed, 3);
  if (cache != nullptr) {
    const int64_t start = cache->length;
    const int64_t count = packed.size(-2);
    if (!cache->keys.defined()) {
      cache->keys = at::empty({qkv[1].size(0), heads_, cache->capacity, width_ / heads_}, packed.options());
      cache->values = at::empty_like(cache->keys);
    }
    cache->keys.narrow(2, start, count).copy_(qkv[1]);
    cache->values.narrow(2, start, count).copy_(qkv[2]);
    cache->length += count;
    qkv[1] = cache->keys.narrow(2, 0, cache->length);
    qkv[2] = cache->values.narrow(2, 0, cache->length);
    causal = causal && start == 0;
  }
  return out_->forward(mix(qkv[0], qkv[1], qkv[2], x.mask, causal).reshape(x.values.sizes()));
}

at::Tensor Attention::attend_to(const at::Tensor& x, const Sequence& memory, AttentionCache* cache) const {
  if (!x.sizes().slice(0, x.dim() - 2).equals(memory.values.sizes().slice(0, memory.values.dim() - 2))) {
    fail<ShapeError>("the sequences ", x.sizes(), " and ", memory.values.sizes(),
                     " differ in their leading dimensions");
  }
  AttentionCache unkept;
  AttentionCache& projected = cache != nullptr ? *cache : unkept;
  if (!projected.keys.defined()) {
    const std::vector<at::Tensor> parts = split_heads(key_value_->forward(memory.values), 2);
    projected.keys = parts[0];
    projected.values = parts[1];
  }
  const at::Tensor query = split_heads(query_->forward(x), 1)[0];
  return out_->forward(mix(query, projected.keys, projected.values, memory.mask, false).reshape(x.sizes()));
}

FeedForward::FeedForward(const TransformerOptions& options, double out_std) : activation_(options.activation) {
  const int64_t hidden = options.hidden_width > 0 ? options.hidden_width : 4 * options.width;
  up_ = register_module("up", make_linear(options.width, hidden, options.bias, options.init_std));
  down_ = register_module("down", make_linear(hidden, options.width, options.bias, out_std));
}

at::Tensor FeedForward::forward(const at::Tensor& x) const {
  using enum TransformerOptions::Activation;
  const at::ScalarType product = autocast_dtype(up_->weight).value_or(at::kFloat);
  if (activation_ == Gelu && onednn_is_faster(x, up_->weight, up_->bias, product) &&
      down_->weight.options().type_equal(up_->weight.options())) {
    // No single operation reads a layer's weights here, which is how the profiler would find this part.
    RECORD_USER_SCOPE("feed_forward");
    return onednn_feed_forward(x, up_->weight, up_->bias, down_->weight, down_->bias, product);
  }
  const at::Tensor hidden = up_->forward(x);
  if (activation_ == Relu) return down_->forward(at::relu(hidden));
  if (activation_ == Silu) return down_->forward(at::silu(hidden));
  return down_->forward(at::gelu(hidden, activation_ == GeluTanh ? "tanh" : "none"));
}

}  // namespace tensordict::detail
