#include <tensordict/core/support/message.h>
#include <tensordict/models/modules/transformer/predictor.h>
#include <tensordict/models/modules/transformer/stack.h>

#include <ATen/CPUGeneratorImpl.h>

namespace tensordict::detail {

TokenPredictor::TokenPredictor(TensorDictModule& model, TensorDict prompt, int64_t most)
    : model_(&model), prompt_(std::move(prompt)) {
  std::vector<const torch::nn::Module*> parts{&model};
  for (const auto& part : model.modules(false)) parts.push_back(part.get());
  bool attends = false;
  for (const torch::nn::Module* part : parts) {
    attends = attends || dynamic_cast<const Attention*>(part) != nullptr;
    const auto* embedding = dynamic_cast<const SequenceEmbedding*>(part);
    if (embedding == nullptr || embedding->input().values != Key("tokens")) continue;
    context_ = std::min(context_, embedding->context());
    if (embedding->input().mask && prompt_.contains(*embedding->input().mask)) mask_ = embedding->input().mask;
  }

  const Transformer* whole = as_transformer(model);
  last_only_ = whole != nullptr && whole->options().decoder_layers > 0 && whole->keys().tokens == Key("tokens") &&
               whole->options().pool == TransformerOptions::Pool::None;
  if (last_only_) {
    output_ = whole->keys().output;
    mask_ = whole->keys().tokens_mask;
  }
  constexpr int64_t kFirstTrial = 128;
  constexpr int64_t kPassesOfTrial = 2;
  longest_ = std::min(prompt_.get("tokens").size(1) + std::min(most, context_), context_);
  tried_ = last_only_ ? longest_ : std::min(longest_, prompt_.get("tokens").size(1) + kFirstTrial);
  if (last_only_ || (attends && most > kPassesOfTrial && tried_ > 1 && agrees_with_cache(tried_))) {
    cache_.emplace(last_only_);
  }
}

at::Tensor TokenPredictor::next(const at::Tensor& tokens) {
  // A module may mix positions only in a longer text.
  if (cache_ && tried_ < std::min(tokens.size(1), longest_)) {
    tried_ = std::min(2 * tokens.size(1), longest_);
    if (!agrees_with_cache(tried_)) cache_.reset();
  }
  return logits_of(prompt_, tokens, cache_ ? &*cache_ : nullptr).select(1, -1);
}

at::Tensor TokenPredictor::logits_of(const TensorDict& inputs, const at::Tensor& tokens, DecodingCache* cache) const {
  // Once the window slides, every position changes, and with it all that is cached about the tokens.
  if (cache != nullptr && tokens.size(1) > context_) cache->restart();
  const int64_t first = std::max(tokens.size(1) - context_, cache != nullptr ? cache->length() : 0);
  TensorDict td = inputs.copy();
  td.set("tokens", tokens.slice(1, first));
  if (mask_ && inputs.contains(*mask_)) {
    const at::Tensor mask = inputs.get(*mask_);
    td.set(*mask_, at::constant_pad_nd(mask, {0, tokens.size(1) - mask.size(-1)}, true).slice(1, first));
  }
  if (cache != nullptr) {
    cache->run(*model_, td);
  } else {
    model_->forward(td);
  }
  at::Tensor logits = td.get(output_);
  if (logits.dim() != 3 || logits.size(1) != (last_only_ ? 1 : tokens.size(1) - first)) {
    fail<ShapeError>("decode: \"logits\" has shape ", logits.sizes(), ", not [batch, length, vocabulary]");
  }
  return logits;
}

// Any module may stand among the blocks. One that mixes positions, as a GRU does, or that counts them, would be wrong
// on a single token. So a random text is run whole and in two parts, and the logits must be the same.
bool TokenPredictor::agrees_with_cache(int64_t length) const {
  try {
    const TensorDict row = prompt_.index({at::indexing::Slice(0, 1)});
    const at::Tensor given = row.get("tokens");
    const int64_t vocabulary = logits_of(row, given.slice(1, 0, 1), nullptr).size(-1);
    const at::Tensor text =
        at::randint(vocabulary, {1, length}, at::detail::createCPUGenerator(0), at::kLong).to(given.device());
    const at::Tensor whole = logits_of(row, text, nullptr);
    DecodingCache cache(false);
    const at::Tensor start = logits_of(row, text.slice(1, 0, -1), &cache);
    const at::Tensor parts = at::cat({start, logits_of(row, text, &cache)}, 1);
    constexpr double kRounding = 1e-4;
    // Not the largest logit, since a model may forbid a token with a huge negative one.
    return parts.allclose(whole, kRounding, kRounding * whole.nan_to_num(0, 0, 0).abs().median().item<double>());
  } catch (const std::exception&) {
    return false;  // If the fault is not the cache's, decoding without it reports it.
  }
}

}  // namespace tensordict::detail
