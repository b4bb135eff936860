#include <tensordict/core/support/message.h>
#include <tensordict/models/config/support/sizes.h>
#include <tensordict/models/modules/transformer/fields.h>
#include <tensordict/models/modules/transformer/layers.h>
#include <tensordict/models/modules/transformer/operations.h>
#include <tensordict/nn/kernels/attention.h>
#include <tensordict/nn/kernels/dot_product.h>
#include <tensordict/nn/kernels/linear.h>
#include <tensordict/nn/support/blank.h>

#include <ATen/record_function.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace tensordict::detail {
namespace {

// [..., T, heads, head width] to [B, heads, T, head width].
at::Tensor heads_first(const at::Tensor& heads) {
  const int64_t batch = c10::multiply_integers(heads.sizes().slice(0, heads.dim() - 3));
  return heads.reshape({batch, heads.size(-3), heads.size(-2), heads.size(-1)}).transpose(1, 2);
}

// `heads`, which are in the order of `x`'s positions, side by side: [..., T, width].
at::Tensor join_heads(const at::Tensor& heads, const at::Tensor& x, int64_t width) {
  at::DimVector sizes(x.sizes());
  sizes.back() = width;
  return heads.reshape(sizes);
}

}  // namespace

int64_t kv_heads_of(const TransformerOptions& options) {
  return options.kv_heads > 0 ? options.kv_heads : options.heads;
}

int64_t head_width_of(const TransformerOptions& options) {
  return options.head_width > 0 ? options.head_width : options.width / options.heads;
}

int64_t hidden_width_of(const TransformerOptions& options) {
  return options.hidden_width > 0 ? options.hidden_width : size_of_parts(4, options.width);
}

at::Tensor normal_matrix(int64_t rows, int64_t columns, double std) {
  return BlankWeights::active() ? BlankWeights::matrix(rows, columns) : at::empty({rows, columns}).normal_(0, std);
}

std::shared_ptr<Linear> make_linear(int64_t in_features, int64_t out_features, bool bias, double std) {
  auto layer = std::make_shared<Linear>(in_features, out_features, bias);
  if (!BlankWeights::active()) layer->weight.detach().normal_(0, std);
  if (bias) layer->bias.detach().zero_();
  return layer;
}

int64_t longest_of(const Sequence& x) {
  const at::Tensor& depths = x.forest.depths;
  return !depths.defined() ? x.values.size(-2) : depths.numel() == 0 ? 1 : depths.max().item<int64_t>() + 1;
}

LayerNorm::LayerNorm(const TransformerOptions& options, int64_t width)
    : width_(width), rms_(options.norm == TransformerOptions::Norm::Rms), eps_(options.norm_eps) {
  if (options.norm_weights) weight_ = register_parameter("weight", at::ones({width}));
  if (options.norm_weights && options.bias && !rms_) bias_ = register_parameter("bias", at::zeros({width}));
}

at::Tensor LayerNorm::forward(const at::Tensor& x) const {
  // A table of tokens that is kept in 16 bits gives rows that have yet to be widened.
  const bool is_narrow = weight_.defined() && x.element_size() < weight_.element_size();
  const at::Tensor input = is_narrow ? x.to(weight_.scalar_type()) : x;
  if (input.dim() == 0 || input.size(-1) != width_) {
    fail<ShapeError>("a norm of width ", width_, " cannot take an input of shape ", input.sizes());
  }
  return normalized(input, definition());
}

Attention::Attention(const TransformerOptions& options, int64_t memory_width, double out_std)
    : options_(options),
      heads_(options.heads),
      kv_heads_(kv_heads_of(options)),
      rotary_(options.positions == TransformerOptions::Positions::Rotary),
      dropout_(options.attention_dropout.value_or(options.dropout)) {
  check_options(options);
  head_width_ = head_width_of(options);
  size_of_parts(3, heads_);  // so that no sum of heads overflows
  const auto projection = [&](const char* name, int64_t width, int64_t heads) {
    const bool bias = options.qkv_bias.value_or(options.bias);
    return register_module(name, make_linear(width, size_of_parts(heads, head_width_), bias, options.init_std));
  };
  if (memory_width > 0) {
    query_ = projection("query", options.width, heads_);
    key_value_ = projection("key_value", memory_width, 2 * kv_heads_);
  } else {
    qkv_ = projection("qkv", options.width, heads_ + 2 * kv_heads_);
  }
  if (options.qk_norm) {
    query_norm_ = register_module("query_norm", std::make_shared<LayerNorm>(options, head_width_));
    key_norm_ = register_module("key_norm", std::make_shared<LayerNorm>(options, head_width_));
  }
  const bool out_bias = options.attention_out_bias.value_or(options.bias);
  out_ = register_module("out", make_linear(heads_ * head_width_, options.width, out_bias, out_std));
}

at::Tensor Attention::project(const Sequence& x, int64_t start) const {
  const at::Tensor packed = qkv_->forward(x.values);
  HeadPreparation how{.heads = heads_, .kv_heads = kv_heads_, .normalizes = query_norm_ != nullptr};
  if (query_norm_) {
    how.query_norm = query_norm_->definition();
    how.key_norm = key_norm_->definition();
  }
  if (rotary_) how.rotation = rotation_for(packed, head_width_, start, longest_of(x), options_);
  if (const at::Tensor& depths = x.forest.depths; rotary_ && depths.defined()) {
    how.rotation = {how.rotation.cos.index_select(0, depths), how.rotation.sin.index_select(0, depths)};
  }
  return prepared_heads(packed, how);
}

// Gives [B, T, heads, head width]. A query that may see no key gets zeros.
at::Tensor Attention::mix(const at::Tensor& query, const at::Tensor& keys, const at::Tensor& values,
                          const at::Tensor& mask, bool causal) const {
  // On the CPU, attention's backward pass is several times slower in bfloat16.
  const c10::impl::ExcludeDispatchKeyGuard full_precision(c10::DispatchKey::AutocastCPU);
  at::Tensor visible;
  if (mask.defined()) {
    visible = mask.reshape({keys.size(0), 1, 1, keys.size(2)});
    if (causal) visible = visible & at::ones({query.size(2), keys.size(2)}, mask.options()).tril();
  }
  return dot_product_attention({query, keys, values, visible, causal && !visible.defined()}, dropout()).transpose(1, 2);
}

// One position sees all that is cached. So the heads of a group can stand as the queries of one head, and their keys
// and values need no copy.
at::Tensor Attention::attend_last(const at::Tensor& query, const AttentionCache& cache) const {
  if (query.size(-3) != 1) fail<ShapeError>("a cache takes one position at a time, not ", query.size(-3));
  return mix(query.reshape({cache.keys.size(0), kv_heads_, heads_ / kv_heads_, head_width_}),
             cache.keys.slice(2, 0, cache.length), cache.values.slice(2, 0, cache.length), cache.mask, false)
      .transpose(1, 2);
}

at::Tensor Attention::attend_self(const Sequence& x, bool causal, AttentionCache* cache) const {
  const int64_t width = heads_ * head_width_;
  const int64_t start = cache != nullptr ? cache->length : 0;
  const at::Tensor packed = project(x, start);
  if (x.forest.parents.defined()) {
    return out_->forward(ancestor_attention(packed, x.forest, heads_, kv_heads_, dropout()));
  }
  const bool is_fused = start == 0 && packed_attention_supports(packed);
  std::vector<at::Tensor> parts;  // queries, keys and values, each [..., T, its number of heads, head width]
  if (cache != nullptr || !is_fused) {
    parts = packed.unflatten(-1, {heads_ + 2 * kv_heads_, head_width_})
                .split_with_sizes({heads_, kv_heads_, kv_heads_}, -2);
  }
  if (cache != nullptr) cache->append(heads_first(parts[1]), heads_first(parts[2]), x.mask);
  if (is_fused) return out_->forward(packed_attention(packed, heads_, x.mask, causal, {kv_heads_, dropout()}));
  const at::Tensor mixed = start > 0 ? attend_last(parts[0], *cache)
                                     : mix(heads_first(parts[0]), heads_first(share_heads(parts[1], heads_)),
                                           heads_first(share_heads(parts[2], heads_)), x.mask, causal);
  return out_->forward(join_heads(mixed, x.values, width));
}

at::Tensor Attention::attend_to(const at::Tensor& x, const Sequence& memory, AttentionCache* cache) const {
  if (!x.sizes().slice(0, x.dim() - 2).equals(memory.values.sizes().slice(0, memory.values.dim() - 2))) {
    fail<ShapeError>("the sequences ", x.sizes(), " and ", memory.values.sizes(),
                     " differ in their leading dimensions");
  }
  at::Tensor query = query_->forward(x).unflatten(-1, {heads_, head_width_});
  if (query_norm_) query = query_norm_->forward(query);
  AttentionCache unkept;
  AttentionCache& projected = cache != nullptr ? *cache : unkept;
  if (!projected.keys.defined()) {
    at::Tensor pairs = key_value_->forward(memory.values);
    const bool is_fused = cache == nullptr && packed_attention_supports(query) && packed_attention_supports(pairs);
    std::vector<at::Tensor> parts = pairs.unflatten(-1, {2, kv_heads_, head_width_}).unbind(-3);
    if (key_norm_) parts[0] = key_norm_->forward(parts[0]);
    if (is_fused) {
      if (key_norm_) pairs = at::cat(parts, -2).flatten(-2);
      return out_->forward(
          packed_attention(query.flatten(-2), heads_, memory.mask, false, {kv_heads_, dropout(), pairs}));
    }
    projected.keys = heads_first(share_heads(parts[0], heads_));
    projected.values = heads_first(share_heads(parts[1], heads_));
  }
  const at::Tensor mixed = mix(heads_first(query), projected.keys, projected.values, memory.mask, false);
  return out_->forward(join_heads(mixed, x, heads_ * head_width_));
}

FeedForward::FeedForward(const TransformerOptions& options, double out_std) : activation_(options.activation) {
  const int64_t hidden = hidden_width_of(options);
  const bool bias = options.feed_forward_bias.value_or(options.bias);
  if (options.gated) gate_ = register_module("gate", make_linear(options.width, hidden, bias, options.init_std));
  up_ = register_module("up", make_linear(options.width, hidden, bias, options.init_std));
  down_ = register_module("down", make_linear(hidden, options.width, bias, out_std));
}

at::Tensor FeedForward::forward(const at::Tensor& x) const {
  if (gate_) return down_->forward(apply_gate(gate_->forward(x), up_->forward(x), activation_));
  const at::ScalarType product = autocast_dtype(up_->weight).value_or(at::kFloat);
  using enum TransformerOptions::Activation;
  if ((activation_ == Gelu || activation_ == SquaredRelu) && onednn_is_faster(x, up_->weight, up_->bias, product) &&
      down_->weight.options().type_equal(up_->weight.options())) {
    // No single operation reads a layer's weights here, which is how the profiler would find this part.
    RECORD_USER_SCOPE("feed_forward");
    return onednn_feed_forward(x, up_->weight, up_->bias, down_->weight, down_->bias, product,
                               activation_ == Gelu ? FusedActivation::Gelu : FusedActivation::SquaredRelu);
  }
  return down_->forward(activate(up_->forward(x), activation_));
}

}  // namespace tensordict::detail
