#include <tensordict/core/support/message.h>
#include <tensordict/models/transformer/blocks.h>

#include <cmath>

namespace tensordict::detail {
namespace {

// `feature_dims` is how many dimensions follow the positions: 0 for tokens, 1 for vectors.
Sequence read_sequence(const TensorDict& td, const SequenceKeys& keys, int64_t feature_dims = 1) {
  Sequence sequence{td.get(keys.values)};
  const at::IntArrayRef sizes = sequence.values.sizes();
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
  const at::Tensor rates = at::pow(1e4, at::arange(0, width, 2, at::kDouble) / -width);
  const at::Tensor angles = at::outer(at::arange(start, start + count, at::kDouble), rates);
  return at::stack({angles.sin(), angles.cos()}, -1).flatten(1).narrow(1, 0, width).to(options);
}

class ClosingNorm : public TensorDictModule {
 public:
  ClosingNorm(const TransformerOptions& options, const Key& key) : TensorDictModule({key}, {key}), norm_(options) {
    for (const auto& parameter : norm_.named_parameters()) register_parameter(parameter.key(), parameter.value());
  }

  at::Tensor normalize(const at::Tensor& x) const { return norm_.forward(x); }

 private:
  void compute(TensorDict& td) override { td.set(out_keys()[0], normalize(td.get(in_keys()[0]))); }

  Norm norm_;
};

std::vector<SequentialTensorDict::Step> stack_steps(const TransformerOptions& options, BlockWiring wiring,
                                                    int64_t depth) {
  std::vector<SequentialTensorDict::Step> steps;
  steps.emplace_back("embedding", make_cloneable<SequenceEmbedding>(options, wiring.input, wiring.output));
  wiring.input.values = wiring.output;
  for (int64_t i = 0; i < depth; ++i) {
    steps.emplace_back(std::to_string(i), make_cloneable<TransformerBlock>(options, wiring, depth));
  }
  if (options.pre_norm) steps.emplace_back("norm", make_cloneable<ClosingNorm>(options, wiring.output));
  return steps;
}

}  // namespace

Keys flatten(const std::optional<SequenceKeys>& first, const std::optional<SequenceKeys>& second) {
  Keys keys;
  for (const std::optional<SequenceKeys>& sequence : {first, second}) {
    if (!sequence) continue;
    keys.push_back(sequence->values);
    if (sequence->mask) keys.push_back(*sequence->mask);
  }
  return keys;
}

SequenceEmbedding::SequenceEmbedding(const TransformerOptions& options, SequenceKeys input, Key output)
    : TensorDictModule(flatten(input, std::nullopt), {std::move(output)}), options_(options), input_(std::move(input)) {
  if (options.context < 1 || options.features < 0 || (options.features == 0 && options.vocab_size < 1)) {
    fail<ConfigError>("a sequence needs a positive context, and a positive vocab_size or number of features");
  }
  const auto table = [&](const char* name, int64_t rows) {
    return register_module(name, std::make_shared<torch::nn::Module>("Table"))
        ->register_parameter("weight", at::empty({rows, options.width}).normal_(0, options.init_std));
  };
  if (options.features > 0) {
    projection_ =
        register_module("projection", make_linear(options.features, options.width, options.bias, options.init_std));
  } else {
    tokens_ = table("tokens", options.vocab_size);
  }
  if (options.positions == TransformerOptions::Positions::Learned) positions_ = table("positions", options.context);
}

void SequenceEmbedding::compute(TensorDict& td) {
  td.set(out_keys()[0], embed(read_sequence(td, input_, projection_ ? 1 : 0), 0));
}

// Padding is zeroed first, since it may hold anything: a token of -1, or a NaN that attention would spread.
at::Tensor SequenceEmbedding::look_up(const Sequence& input) const {
  const auto& [values, mask] = input;
  if (projection_ ? !values.is_floating_point() : !at::isIntegralType(values.scalar_type(), false)) {
    fail<TypeError>(quote_key(input_.values), " must hold ", projection_ ? "floating-point vectors" : "integer tokens",
                    ", not ", values.scalar_type());
  }
  if (projection_) return projection_->forward(mask.defined() ? at::where(mask.unsqueeze(-1), values, 0) : values);

  const at::Tensor tokens = (mask.defined() ? at::where(mask, values, 0) : values).to(at::kLong);
  // On an accelerator this check would wait for the device.
  if (tokens.is_cpu() && tokens.numel() > 0) {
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
  const int64_t count = x.size(-2);
  if (count == 0 || (positions_.defined() && start + count > options_.context)) {
    fail<ShapeError>(quote_key(input_.values), " has length ", start + count, ", but the context is 1 to ",
                     options_.context);
  }
  if (positions_.defined()) {
    x = x + positions_.narrow(0, start, count);
  } else if (options_.positions == TransformerOptions::Positions::Sinusoidal) {
    // Unscaled, the small initial embeddings would be lost beside the sinusoids.
    x = x * std::sqrt(static_cast<double>(options_.width)) + sinusoids(start, count, options_.width, x.options());
  }
  return at::dropout(x, options_.dropout, is_training());
}

MultiHeadAttention::MultiHeadAttention(const TransformerOptions& options, BlockWiring wiring)
    : TensorDictModule(flatten(wiring.input, wiring.memory), {wiring.output}),
      wiring_(std::move(wiring)),
      attention_(std::make_shared<Attention>(options, wiring_.memory_width, options.init_std)) {
  register_module("attention", attention_);
}

void MultiHeadAttention::compute(TensorDict& td) {
  const Sequence input = read_sequence(td, wiring_.input);
  td.set(wiring_.output, wiring_.memory ? attention_->attend_to(input.values, read_sequence(td, *wiring_.memory))
                                        : attention_->attend_self(input, wiring_.causal));
}

TransformerBlock::TransformerBlock(const TransformerOptions& options, BlockWiring wiring, int64_t depth)
    : TensorDictModule(flatten(wiring.input, wiring.memory), {wiring.output}),
      wiring_(std::move(wiring)),
      pre_norm_(options.pre_norm),
      dropout_(options.dropout) {
  const double out_std = options.init_std / std::sqrt(2 * static_cast<double>(depth));
  attention_norm_ = register_module("attention_norm", std::make_shared<Norm>(options));
  attention_ = register_module("attention", std::make_shared<Attention>(options, 0, out_std));
  if (wiring_.memory) {
    cross_attention_norm_ = register_module("cross_attention_norm", std::make_shared<Norm>(options));
    cross_attention_ =
        register_module("cross_attention", std::make_shared<Attention>(options, wiring_.memory_width, out_std));
  }
  feed_forward_norm_ = register_module("feed_forward_norm", std::make_shared<Norm>(options));
  feed_forward_ = register_module("feed_forward", std::make_shared<FeedForward>(options, out_std));
}

void TransformerBlock::compute(TensorDict& td) {
  const Sequence memory = wiring_.memory ? read_sequence(td, *wiring_.memory) : Sequence();
  td.set(wiring_.output, transform(read_sequence(td, wiring_.input), memory, nullptr));
}

at::Tensor TransformerBlock::transform(const Sequence& input, const Sequence& memory, BlockCache* cache) const {
  at::Tensor x = input.values;
  const auto add = [&](const Norm& norm, const auto& sublayer) {
    x = x + at::dropout(sublayer(pre_norm_ ? norm.forward(x) : x), dropout_, is_training());
    if (!pre_norm_) x = norm.forward(x);
  };
  add(*attention_norm_, [&](const at::Tensor& h) {
    return attention_->attend_self({h, input.mask}, wiring_.causal, cache != nullptr ? &cache->self : nullptr);
  });
  if (cross_attention_) {
    add(*cross_attention_norm_, [&](const at::Tensor& h) {
      return cross_attention_->attend_to(h, memory, cache != nullptr ? &cache->cross : nullptr);
    });
  }
  add(*feed_forward_norm_, [&](const at::Tensor& h) { return feed_forward_->forward(h); });
  return x;
}

TransformerStack::TransformerStack(const TransformerOptions& options, const BlockWiring& wiring, int64_t depth)
    : SequentialTensorDict(stack_steps(options, wiring, depth)) {}

const SequenceEmbedding& TransformerStack::embedding() const {
  return dynamic_cast<const SequenceEmbedding&>(*steps().front().module);
}

at::Tensor TransformerStack::extend(const at::Tensor& tokens, int64_t start, const Sequence& memory,
                                    std::vector<BlockCache>& caches) const {
  at::Tensor x = embedding().embed({tokens}, start);
  for (std::size_t i = 0; i < caches.size(); ++i) {
    x = dynamic_cast<const TransformerBlock&>(*steps()[i + 1].module).transform({x}, memory, &caches[i]);
  }
  const auto* norm = dynamic_cast<const ClosingNorm*>(steps().back().module.get());
  return norm != nullptr ? norm->normalize(x) : x;
}

}  // namespace tensordict::detail
