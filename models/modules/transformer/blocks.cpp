#include <tensordict/core/support/message.h>
#include <tensordict/core/support/raw_memory.h>
#include <tensordict/models/modules/transformer/fields.h>
#include <tensordict/models/modules/transformer/stack.h>
#include <tensordict/nn/support/eager.h>

#include <cmath>

namespace tensordict {

using namespace detail;

namespace {

// `feature_dims` is how many dimensions follow the positions: 0 for tokens, 1 for vectors.
Sequence read_sequence(const TensorDict& td, const SequenceKeys& keys, int64_t feature_dims = 1) {
  Sequence sequence{td.get(keys.values)};
  const at::IntArrayRef sizes = sequence.values.sizes();
  if (keys.forest) {
    sequence.forest = {td.get(*keys.forest / "parent"), td.get(*keys.forest / "depth")};
    return sequence;
  }
  if (sequence.values.dim() <= td.dim() + feature_dims) {
    fail<ShapeError>(quote_key(keys.values), " has shape ", sizes, ", but a sequence needs ",
                     feature_dims == 0 ? "[length]" : "[length, width]", " after the batch size ", td.batch_size());
  }
  if (!keys.mask) return sequence;
  sequence.mask = td.get(*keys.mask);
  if (sequence.mask.scalar_type() != at::kBool) {
    fail<TypeError>("the mask ", quote_key(*keys.mask), " must be bool, true at real positions, not ",
                    sequence.mask.scalar_type());
  }
  if (const at::IntArrayRef expected = sizes.slice(0, sizes.size() - feature_dims); sequence.mask.sizes() != expected) {
    fail<ShapeError>("the mask ", quote_key(*keys.mask), " has shape ", sequence.mask.sizes(), ", but ",
                     quote_key(keys.values), " needs ", expected);
  }
  return sequence;
}

// [count, width]: sines and cosines in turn.
at::Tensor sinusoids(int64_t start, int64_t count, int64_t width, const at::TensorOptions& options) {
  // Made on the GPU, since a copy from the host would wait for it.
  const at::TensorOptions exact =
      at::dtype(at::kDouble).device(options.device().is_cuda() ? options.device() : at::kCPU);
  const at::Tensor rates = at::pow(1e4, at::arange(0, width, 2, exact) / -width);
  const at::Tensor angles = at::outer(at::arange(start, start + count, exact), rates);
  return at::stack({angles.sin(), angles.cos()}, -1).flatten(1).narrow(1, 0, width).to(options);
}

BlockWiring with_memory_width(BlockWiring wiring, const TransformerOptions& options) {
  if (wiring.memory_width < 0) fail<ConfigError>("memory_width must be 0 or more, not ", wiring.memory_width);
  wiring.memory_width = !wiring.memory ? 0 : wiring.memory_width == 0 ? options.width : wiring.memory_width;
  return wiring;
}

}  // namespace

SequenceEmbedding::SequenceEmbedding(const TransformerOptions& options, SequenceKeys input, Key output)
    : TensorDictModule(sequence_keys(input, std::nullopt), {std::move(output)}),
      options_(options),
      input_(std::move(input)) {
  if (options.width < 1 || options.context < 1 || options.features < 0 ||
      (options.features == 0 && options.vocab_size < 1)) {
    fail<ConfigError>("a sequence needs a positive width and context, and a positive vocab_size or number of features");
  }
  const auto table = [&](const char* name, int64_t rows) {
    return register_module(name, std::make_shared<torch::nn::Module>("Table"))
        ->register_parameter("weight",
                             normal_matrix(rows, options.width, options.embedding_std.value_or(options.init_std)));
  };
  if (options.features > 0) {
    projection_ =
        register_module("projection", make_linear(options.features, options.width, options.bias, options.init_std));
  } else {
    tokens_ = table("tokens", options.vocab_size);
  }
  if (options.positions == TransformerOptions::Positions::Learned) positions_ = table("positions", options.context);
  if (options.embedding_norm) norm_ = register_module("norm", std::make_shared<LayerNorm>(options, options.width));
}

void SequenceEmbedding::compute(TensorDict& td) {
  const int64_t seen = DecodingCache::position();
  const int64_t start = seen > 0 && input_.values == Key("tokens") ? seen : 0;
  td.set(out_keys()[0], embed(read_sequence(td, input_, projection_ ? 1 : 0), start));
}

ModulePtr SequenceEmbedding::rebuild(Cloner& /*cloner*/) const {
  return std::make_shared<SequenceEmbedding>(options_, input_, out_keys()[0]);
}

// Padding is zeroed first, since it may hold anything: a token of -1, or a NaN that attention would spread.
at::Tensor SequenceEmbedding::look_up(const Sequence& input) const {
  const at::Tensor& values = input.values;
  const at::Tensor& mask = input.mask;
  if (projection_ ? !values.is_floating_point() : !at::isIntegralType(values.scalar_type(), false)) {
    fail<TypeError>(quote_key(input_.values), " must hold ", projection_ ? "floating-point vectors" : "integer tokens",
                    ", not ", values.scalar_type());
  }
  if (projection_) return projection_->forward(mask.defined() ? at::where(mask.unsqueeze(-1), values, 0) : values);

  const at::Tensor tokens = (mask.defined() ? at::where(mask, values, 0) : values).to(at::kLong);
  // On an accelerator this check would wait for the device, and a recording leaves it to the embedding.
  if (tokens.is_cpu() && !is_recording && tokens.numel() > 0) {
    const auto [least, most] = at::aminmax(tokens);
    const auto worst = (least.item<int64_t>() < 0 ? least : most).item<int64_t>();
    if (worst < 0 || worst >= options_.vocab_size) {
      fail<IndexError>(quote_key(input_.values), " holds ", worst, ", outside the vocabulary of ", options_.vocab_size);
    }
  }
  return at::embedding(tokens_, tokens);
}

at::Tensor SequenceEmbedding::embed(const Sequence& input, int64_t start) const {
  at::Tensor x = look_up(input);
  const at::Tensor& depths = input.forest.depths;
  const int64_t count = longest_of({.values = x, .forest = input.forest});
  if (depths.defined() && positions_.defined() && count > options_.context) {
    fail<ShapeError>("a tree has ", count, " levels, but the context is ", options_.context,
                     "; raise it, or use rotary or sinusoidal positions");
  }
  if (count == 0 || (positions_.defined() && start + count > options_.context)) {
    fail<ShapeError>(quote_key(input_.values), " has length ", start + count, ", but the context is 1 to ",
                     options_.context);
  }
  const auto placed = [&](const at::Tensor& table) { return depths.defined() ? at::embedding(table, depths) : table; };
  if (positions_.defined()) {
    x = x + placed(positions_.narrow(0, start, count));
  } else if (options_.positions == TransformerOptions::Positions::Sinusoidal) {
    // Unscaled, the small initial embeddings would be lost beside the sinusoids.
    x = x * std::sqrt(static_cast<double>(options_.width)) +
        placed(sinusoids(start, count, options_.width, x.options()));
  }
  if (norm_) x = norm_->forward(x);
  return at::dropout(x, options_.embedding_dropout.value_or(options_.dropout), is_training());
}

MultiHeadAttention::MultiHeadAttention(const TransformerOptions& options, BlockWiring wiring)
    : TensorDictModule(sequence_keys(wiring.input, wiring.memory), {wiring.output}),
      options_(options),
      wiring_(with_memory_width(std::move(wiring), options)),
      attention_(std::make_shared<Attention>(options, wiring_.memory_width, options.zero_init ? 0 : options.init_std)) {
  if (wiring_.causal && wiring_.memory) fail<ConfigError>("attention to a second sequence cannot be causal");
  register_module("attention", attention_);
}

void MultiHeadAttention::compute(TensorDict& td) {
  const Sequence input = read_sequence(td, wiring_.input);
  BlockCache* kept = wiring_.memory || wiring_.causal ? DecodingCache::of(*this) : nullptr;
  AttentionCache* cache = kept == nullptr ? nullptr : wiring_.memory ? &kept->cross : &kept->self;
  td.set(wiring_.output, wiring_.memory ? attention_->attend_to(input.values, read_sequence(td, *wiring_.memory), cache)
                                        : attention_->attend_self(input, wiring_.causal, cache));
}

ModulePtr MultiHeadAttention::rebuild(Cloner& /*cloner*/) const {
  return std::make_shared<MultiHeadAttention>(options_, wiring_);
}

TransformerBlock::TransformerBlock(const TransformerOptions& options, BlockWiring wiring, int64_t depth)
    : TensorDictModule(sequence_keys(wiring.input, wiring.memory), {wiring.output}),
      options_(options),
      wiring_(with_memory_width(std::move(wiring), options)) {
  check_options(options);
  if (depth < 1) fail<ConfigError>("a block's depth must be at least 1, not ", depth);
  const double out_std = options.zero_init ? 0 : options.init_std / std::sqrt(2 * static_cast<double>(depth));
  attention_norm_ = register_module("attention_norm", std::make_shared<LayerNorm>(options, options.width));
  attention_ = register_module("attention", std::make_shared<Attention>(options, 0, out_std));
  if (wiring_.memory) {
    cross_attention_norm_ =
        register_module("cross_attention_norm", std::make_shared<LayerNorm>(options, options.width));
    cross_attention_ =
        register_module("cross_attention", std::make_shared<Attention>(options, wiring_.memory_width, out_std));
  }
  feed_forward_norm_ = register_module("feed_forward_norm", std::make_shared<LayerNorm>(options, options.width));
  feed_forward_ = register_module("feed_forward", std::make_shared<FeedForward>(options, out_std));
}

void TransformerBlock::compute(TensorDict& td) {
  const Sequence memory = wiring_.memory ? read_sequence(td, *wiring_.memory) : Sequence();
  const Sequence input = read_sequence(td, wiring_.input);
  BlockCache* cache = DecodingCache::of(*this);
  if (cache == nullptr || wiring_.causal) {
    td.set(wiring_.output, transform(input, memory, cache));
    return;
  }
  // With a cache, a block that looks ahead can only be part of an encoder.
  if (!cache->output.defined()) cache->output = transform(input, memory, nullptr);
  td.set(wiring_.output, cache->output);
}

at::Tensor TransformerBlock::transform(const Sequence& input, const Sequence& memory, BlockCache* cache) const {
  at::Tensor x = input.values;
  // From so many multiply-adds in a layer on, its own kernels are as fast as a plan, and need none for each length.
  constexpr int64_t kLarge = 1 << 21;
  if (cache != nullptr || x.numel() * options_.width >= kLarge)
    detail::stay_eager("a Transformer of this size has kernels of its own");
  const auto add = [&](const LayerNorm& norm, const auto& sublayer) {
    x = x + at::dropout(sublayer(options_.pre_norm ? norm.forward(x) : x), options_.dropout, is_training());
    if (!options_.pre_norm) x = norm.forward(x);
  };
  add(*attention_norm_, [&](const at::Tensor& h) {
    return attention_->attend_self({h, input.mask, input.forest}, wiring_.causal,
                                   cache != nullptr ? &cache->self : nullptr);
  });
  if (cross_attention_) {
    add(*cross_attention_norm_, [&](const at::Tensor& h) {
      return cross_attention_->attend_to(h, memory, cache != nullptr ? &cache->cross : nullptr);
    });
  }
  add(*feed_forward_norm_, [&](const at::Tensor& h) { return feed_forward_->forward(h); });
  return x;
}

ModulePtr TransformerBlock::rebuild(Cloner& /*cloner*/) const {
  return std::make_shared<TransformerBlock>(options_, wiring_);
}

}  // namespace tensordict
