#include <tensordict/core/support/message.h>
#include <tensordict/models/modules/transformer/continuation.h>
#include <tensordict/models/modules/transformer/predictor.h>
#include <tensordict/models/transformer/decode.h>
#include <tensordict/nn/support/scopes.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>
#include <unordered_set>

namespace tensordict {
namespace {

using detail::fail;
using detail::RowPlan;
using detail::TokenChoice;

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
  TokenPredictor predictor(model, prompt, std::ranges::max(rows, {}, &RowPlan::most).most);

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
    const at::Tensor scores = predictor.next(tokens).to(at::kCPU, at::kDouble, false, /*copy=*/true).contiguous();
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
        if (choice.on_token) choice.on_token(i, token);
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
  if (!(options.top_p >= 0 && options.top_p <= 1)) {
    fail<ConfigError>("decode: top_p must be from 0 to 1, not ", options.top_p);
  }
  const at::Tensor tokens = prompt.get("tokens");
  if (prompt.dim() != 1 || tokens.dim() != 2 || tokens.size(1) == 0) {
    fail<ShapeError>("decode: \"tokens\" must be [batch, length] with at least one token, but has shape ",
                     tokens.sizes(), " and batch size ", prompt.batch_size());
  }
  if (!at::isIntegralType(tokens.scalar_type(), false)) {
    fail<TypeError>("decode: \"tokens\" must hold integers, not ", tokens.scalar_type());
  }
  TokenChoice choice{.temperature = options.temperature,
                     .top_k = options.top_k,
                     .top_p = options.top_p,
                     .generator = options.generator,
                     .on_token = options.on_token};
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
