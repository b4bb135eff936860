#include <tensordict/core/support/message.h>
#include <tensordict/models/transformer/continuation.h>
#include <tensordict/models/transformer/decode.h>
#include <tensordict/models/transformer/stack.h>
#include <tensordict/nn/support/scopes.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>
#include <unordered_set>

namespace tensordict {
namespace detail {

// Gives the logits of the next token, doing for each token only the work that is new.
class CachedDecoder {
 public:
  /// The Transformer that is all of `model`, if its cache can serve.
  static const Transformer* find(const TensorDictModule& model) {
    if (const auto* sequence = dynamic_cast<const SequentialTensorDict*>(&model)) {
      return sequence->steps().size() == 1 ? find(*sequence->steps()[0].module) : nullptr;
    }
    // A subclass may compute something else.
    if (typeid(model) != typeid(Transformer)) return nullptr;
    const auto& found = dynamic_cast<const Transformer&>(model);
    const bool fits = found.decoder_ && found.keys_.tokens == Key("tokens") && !found.keys_.tokens_mask &&
                      found.options_.pool == TransformerOptions::Pool::None;
    return fits ? &found : nullptr;
  }

  CachedDecoder(const Transformer& model, const TensorDict& prompt, int64_t max_tokens)
      : model_(&model), caches_(model.options_.decoder_layers) {
    const TensorDict encoded = model.encode(prompt);
    memory_ = {encoded.get("memory", {}), encoded.get("source_mask", {})};
    const int64_t context = model.options_.context;
    const int64_t capacity = std::min(context, prompt.get("tokens").size(1) + std::min(max_tokens, context));
    for (BlockCache& cache : caches_) cache.self.capacity = capacity;
  }

  // `tokens` is the whole text, one longer at each call.
  at::Tensor operator()(const at::Tensor& tokens) {
    const int64_t context = model_->options_.context;
    // Once the window slides, every position changes, and with it all that is cached about the tokens.
    if (tokens.size(1) > context) {
      for (BlockCache& cache : caches_) cache.self.length = 0;
    }
    const int64_t start = caches_.front().self.length;
    const at::Tensor fresh = tokens.slice(1, -context).slice(1, start);
    return model_->project(model_->decoder_->extend(fresh, start, memory_, caches_).select(1, -1));
  }

 private:
  const Transformer* model_;
  Sequence memory_;
  std::vector<BlockCache> caches_;
};

}  // namespace detail

namespace {

using detail::fail;
using detail::RowPlan;
using detail::TokenChoice;

// The logits [B, vocabulary] of the token that follows `tokens` [B, T].
using Predictor = std::function<at::Tensor(const at::Tensor& tokens)>;

Predictor rerunning(TensorDictModule& model, const TensorDict& prompt) {
  int64_t context = std::numeric_limits<int32_t>::max();
  std::optional<Key> mask_key;
  for (const auto& part : model.modules(false)) {
    const auto* embedding = dynamic_cast<const SequenceEmbedding*>(part.get());
    if (embedding == nullptr || embedding->input().values != Key("tokens")) continue;
    context = std::min(context, embedding->context());
    if (embedding->input().mask && prompt.contains(*embedding->input().mask)) mask_key = embedding->input().mask;
  }
  return [&model, prompt, context, mask_key](const at::Tensor& tokens) {
    TensorDict td = prompt.copy();
    const at::Tensor window = tokens.slice(1, -context);
    td.set("tokens", window);
    if (mask_key) {
      const at::Tensor mask = prompt.get(*mask_key);
      td.set(*mask_key, at::constant_pad_nd(mask, {0, tokens.size(1) - mask.size(-1)}, true).slice(1, -context));
    }
    const at::Tensor logits = model.forward(td).get("logits");
    if (logits.dim() != 3 || logits.size(1) != window.size(1)) {
      fail<ShapeError>("decode: \"logits\" has shape ", logits.sizes(), ", not [batch, length, vocabulary]");
    }
    return logits.select(1, -1);
  };
}

// Changes one row's `scores` [vocabulary] by the rules that look at its `text` so far.
void apply_rules(std::span<double> scores, std::span<const int64_t> text, bool may_stop, const TokenChoice& choice) {
  const auto forbid = [&](int64_t token) {
    if (token >= 0 && token < std::ssize(scores)) scores[token] = -std::numeric_limits<double>::infinity();
  };
  if (const double penalty = choice.repetition_penalty; penalty != 1) {
    for (const int64_t token : std::unordered_set(text.begin(), text.end())) {
      if (token < std::ssize(scores)) scores[token] *= scores[token] < 0 ? penalty : 1 / penalty;
    }
  }
  if (const int64_t size = choice.no_repeat_ngram_size; size > 0) {
    for (int64_t start = 0; size <= std::ssize(text) - start; ++start) {
      if (std::ranges::equal(text.subspan(start, size - 1), text.last(size - 1))) forbid(text[start + size - 1]);
    }
  }
  if (!may_stop) std::ranges::for_each(choice.stop_tokens, forbid);
}

// `scores` is double [B, vocabulary] on the CPU. Gives [B, 1].
at::Tensor choose(at::Tensor scores, const TokenChoice& choice) {
  const auto [best, likeliest] = scores.max(-1, true);
  if (!best.isfinite().all().item<bool>()) fail<Error>("decode: the model's logits are not finite");
  if (choice.temperature == 0) return likeliest;

  at::Tensor candidates;
  const int64_t count = choice.top_k > 0 ? std::min(choice.top_k, scores.size(-1)) : scores.size(-1);
  if (count < scores.size(-1) || choice.top_p < 1) std::tie(scores, candidates) = scores.topk(count);
  // With the best score at zero, a tiny temperature cannot overflow.
  const at::Tensor weights = ((scores - best) / choice.temperature).exp();
  if (choice.top_p < 1) {
    const at::Tensor likelier = (weights.cumsum(-1) - weights) / weights.sum(-1, true);
    weights.masked_fill_(likelier.ge(choice.top_p) & likelier.gt(0), 0);
  }
  const at::Tensor drawn = at::multinomial(weights, 1, false, choice.generator);
  return candidates.defined() ? candidates.gather(-1, drawn) : drawn;
}

}  // namespace

std::vector<std::vector<int64_t>> detail::continue_rows(TensorDictModule& model, const TensorDict& prompt,
                                                        const std::vector<RowPlan>& rows, const TokenChoice& choice) {
  if (rows.empty()) return {};
  const Evaluating evaluating(model);
  const Transformer* transformer = CachedDecoder::find(model);
  const Predictor predict = transformer != nullptr
                                ? CachedDecoder(*transformer, prompt, std::ranges::max(rows, {}, &RowPlan::most).most)
                                : rerunning(model, prompt);

  const at::Tensor given = prompt.get("tokens").cpu().contiguous();
  std::vector<std::vector<int64_t>> texts;
  std::vector<bool> open;
  for (const RowPlan& row : rows) {
    const int64_t* first = given.const_data_ptr<int64_t>() + std::ssize(texts) * given.size(1);
    texts.emplace_back(first, first + row.given);
    open.push_back(row.most > 0);
  }
  at::Tensor tokens = prompt.get("tokens").slice(1, 0, std::ranges::min(rows, {}, &RowPlan::given).given);
  while (std::ranges::count(open, true) > 0) {
    const int64_t length = tokens.size(1);
    const auto chooses = [&](int64_t i) { return open[i] && length >= rows[i].given; };
    const at::Tensor scores = predict(tokens).to(at::kCPU, at::kDouble, false, /*copy=*/true).contiguous();
    for (int64_t i = 0; i < std::ssize(rows); ++i) {
      if (!chooses(i)) continue;
      apply_rules(std::span(scores.data_ptr<double>() + i * scores.size(1), scores.size(1)), texts[i],
                  length - rows[i].given >= rows[i].least, choice);
    }
    const at::Tensor next = choose(scores, choice).contiguous();
    for (int64_t i = 0; i < std::ssize(rows); ++i) {
      int64_t& token = next.data_ptr<int64_t>()[i];
      if (chooses(i)) {
        texts[i].push_back(token);
        open[i] = length + 1 - rows[i].given < rows[i].most && std::ranges::count(choice.stop_tokens, token) == 0;
      } else {
        token = length < rows[i].given ? texts[i][length] : texts[i].back();
      }
    }
    tokens = at::cat({tokens, next.to(tokens.device())}, 1);
  }
  for (std::size_t i = 0; i < rows.size(); ++i) texts[i].erase(texts[i].begin(), texts[i].begin() + rows[i].given);
  return texts;
}

at::Tensor decode(TensorDictModule& model, const TensorDict& prompt, const DecodeOptions& options) {
  if (options.max_tokens < 0 || options.top_k < 0 || !std::isfinite(options.temperature) || options.temperature < 0) {
    fail<ConfigError>("decode: max_tokens, temperature and top_k must be 0 or more");
  }
  const at::Tensor tokens = prompt.get("tokens");
  if (prompt.dim() != 1 || tokens.dim() != 2 || tokens.size(1) == 0) {
    fail<ShapeError>("decode: \"tokens\" must be [batch, length] with at least one token, but has shape ",
                     tokens.sizes(), " and batch size ", prompt.batch_size());
  }
  if (!at::isIntegralType(tokens.scalar_type(), false)) {
    fail<TypeError>("decode: \"tokens\" must hold integers, not ", tokens.scalar_type());
  }
  TokenChoice choice{.temperature = options.temperature, .top_k = options.top_k, .generator = options.generator};
  if (options.stop_token) choice.stop_tokens = {*options.stop_token};
  TensorDict start = prompt.copy();
  start.set("tokens", tokens.to(at::kLong));
  const std::vector<std::vector<int64_t>> made = detail::continue_rows(
      model, start, std::vector(tokens.size(0), RowPlan{.given = tokens.size(1), .most = options.max_tokens}), choice);

  int64_t longest = 0;
  for (const std::vector<int64_t>& row : made) longest = std::max(longest, std::ssize(row));
  const at::Tensor result = at::full({tokens.size(0), longest}, options.stop_token.value_or(0), at::kLong);
  for (int64_t i = 0; i < std::ssize(made); ++i) std::ranges::copy(made[i], result.data_ptr<int64_t>() + i * longest);
  return result.to(tokens.device());
}

}  // namespace tensordict
