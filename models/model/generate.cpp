#include <tensordict/core/support/message.h>
#include <tensordict/models/config/support/encoding.h>
#include <tensordict/models/data/tokenizer/bpe.h>
#include <tensordict/models/data/tokenizer/characters.h>
#include <tensordict/models/data/tokenizer/generation.h>
#include <tensordict/models/data/tokenizer/normalize.h>
#include <tensordict/models/inference.h>
#include <tensordict/models/modules/transformer/continuation.h>

#include <algorithm>
#include <cmath>
#include <sstream>

namespace tensordict {
namespace detail {
namespace {

struct Prompt {
  std::size_t index;
  std::vector<int64_t> tokens;
  RowPlan plan;
};

/// The text that `tokens` add to `before`. Some tokenizers write a token in another way at the start of a text.
std::string decode_after(const Tokenizer& tokenizer, std::span<const int64_t> before, std::span<const int64_t> tokens) {
  std::vector<int64_t> all(before.begin(), before.end());
  all.insert(all.end(), tokens.begin(), tokens.end());
  const std::string start = tokenizer.decode(before);
  const std::string whole = tokenizer.decode(all);
  return whole.starts_with(start) ? whole.substr(start.size()) : tokenizer.decode(tokens);
}

std::vector<int64_t> tokens_spelling(const Tokenizer& tokenizer, const std::string& text) {
  decode_utf8(text, "the stop token");
  std::vector<int64_t> found;
  for (int64_t token = 0; token < tokenizer.size() && !text.empty(); ++token) {
    // After itself, since a tokenizer may drop a space from the start of a text.
    if (decode_after(tokenizer, {&token, 1}, {&token, 1}) == text) found.push_back(token);
  }
  if (found.empty()) fail<ConfigError>("the stop token ", quote(text), " is not one token of the vocabulary");
  return found;
}

GenerationSettings settings_for(const Model& model, const GenerateOptions& options) {
  if (!model.tokenizer) {
    fail<ConfigError>(
        "the model was not trained on text, or its tokenizer is missing (a Hugging Face folder needs "
        "tokenizer.json); use the run command");
  }
  GenerationSettings settings = generation_settings(*model.tokenizer);
  if (options.plain) settings = {.eos_token_id = settings.eos_token_id, .printed_stops = settings.printed_stops};
  for (const std::string& text : options.stop) {
    for (const int64_t token : tokens_spelling(*model.tokenizer, text)) {
      settings.eos_token_id.push_back(token);
      std::erase(settings.printed_stops, token);
    }
  }
  return settings;
}

TokenChoice choice_for(const GenerationSettings& settings, const GenerateOptions& options) {
  const bool samples = settings.do_sample || options.top_k > 0 || options.top_p.has_value();
  const double temperature = options.temperature.value_or(samples ? settings.temperature : 0);
  if (options.max_tokens.value_or(0) < 0) fail<ConfigError>("max_tokens must be 0 or more");
  if (options.top_k.value_or(0) < 0 || !std::isfinite(temperature) || temperature < 0) {
    fail<ConfigError>("temperature and top_k must be 0 or more");
  }
  const double top_p = options.top_p.value_or(settings.top_p);
  if (!(top_p >= 0 && top_p <= 1)) fail<ConfigError>("top_p must be from 0 to 1, not ", top_p);
  std::vector<std::string> refused = settings.unsupported;
  if (temperature > 0) std::ranges::copy(settings.unsupported_in_sampling, std::back_inserter(refused));
  if (!refused.empty()) {
    fail<ConfigError>("the model's generation config has what is not supported: ", list_names(refused),
                      "; --plain ignores all of it but the stop tokens");
  }
  return {.temperature = temperature,
          .top_k = options.top_k.value_or(settings.top_k),
          .top_p = top_p,
          .repetition_penalty = settings.repetition_penalty,
          .no_repeat_ngram_size = settings.no_repeat_ngram_size,
          .stop_tokens = settings.eos_token_id,
          .generator = options.generator};
}

class Generation {
 public:
  Generation(const Model& model, const GenerateOptions& options)
      : model_(&model),
        options_(&options),
        rewrites_(rewrites_text(model)),
        settings_(settings_for(model, options)),
        choice_(choice_for(settings_, options)) {}

  /// False if the text has no tokens. Adds the characters that it leaves out to `unknown`.
  bool add(std::size_t index, const std::string& text, std::u32string& unknown) {
    if (text.empty()) return false;
    decode_utf8(text, "the prompt");
    const auto* characters = dynamic_cast<const CharacterTokenizer*>(model_->tokenizer.get());
    std::vector<int64_t> tokens =
        characters != nullptr ? characters->encode_known(text, unknown) : model_->tokenizer->encode(text);
    unknown += bpe_left_out(*model_->tokenizer, text);
    if (tokens.empty()) return false;
    const RowPlan plan = rewrites_ ? plan_rewriting(std::ssize(tokens)) : plan_continuation(std::ssize(tokens));
    prompts_.push_back({index, std::move(tokens), plan});
    return true;
  }

  /// `where` names the prompts that had them.
  void report(const std::u32string& unknown, const std::string& where) const {
    if (unknown.empty()) return;
    const std::string names = name_characters(unknown) + (can_normalize() ? "" : c10::str(". ", kInstallUtf8proc));
    if (!options_->warn) fail<ConfigError>("the vocabulary lacks characters of ", where, ", so remove them: ", names);
    options_->warn(c10::str("Left out of ", where, ", since the vocabulary lacks them: ", names, "."));
  }

  /// The result for each index below `count`.
  std::vector<std::string> run(std::size_t count) {
    std::vector<std::string> texts(count);
    model_->module->to(options_->device);
    std::ranges::stable_sort(prompts_, {}, [](const Prompt& prompt) { return prompt.tokens.size(); });
    for (std::span<const Prompt> rest = prompts_; !rest.empty();) {
      const std::span batch = rest.first(rows_in_batch(rest));
      std::vector<std::vector<int64_t>> made = decode_batch(batch);
      for (std::size_t i = 0; i < batch.size(); ++i) texts[batch[i].index] = text_of(batch[i], std::move(made[i]));
      rest = rest.subspan(batch.size());
    }
    return texts;
  }

  /// The result for the one prompt, which `take` is given as it comes.
  std::string stream(const std::function<void(const std::string&)>& take) {
    const std::span<const int64_t> start = continued(prompts_.at(0));
    std::vector<int64_t> before(start.begin(), start.end());
    std::vector<int64_t> held;
    const auto pass_on = [&](bool is_last) {
      const std::string text = decode_after(*model_->tokenizer, before, held);
      // A tokenizer shows the start of a character as U+FFFD.
      if (text.empty() || (!is_last && text.ends_with("\uFFFD"))) return;
      before = std::exchange(held, {});
      take(text);
    };
    choice_.on_token = [&](int64_t /*row*/, int64_t token) {
      if (!is_printed(token)) return;
      held.push_back(token);
      pass_on(false);
    };
    std::string whole = run(1)[0];
    choice_.on_token = nullptr;
    pass_on(true);
    return whole;
  }

 private:
  RowPlan plan_rewriting(int64_t length) const {
    if (const int64_t longest = model_->inputs.at("source").shape.back(); length > longest) {
      fail<ConfigError>("the prompt has ", length, " characters, and the longest source in this model's data had ",
                        longest);
    }
    const int64_t longest = model_->inputs.at("tokens").shape.back();
    return {.given = 1, .most = std::min(options_->max_tokens.value_or(longest), longest)};
  }

  RowPlan plan_continuation(int64_t length) const {
    constexpr int64_t kDefaultTokens = 200;
    std::optional<int64_t> most = options_->max_tokens ? options_->max_tokens : settings_.max_new_tokens;
    if (!most && settings_.max_length) {
      most = *settings_.max_length - length;
      if (*most < 1) {
        fail<ConfigError>("the prompt has ", length, " tokens, and the model's max_length is ", *settings_.max_length,
                          "; give --max-tokens");
      }
    }
    return {length, settings_.min_new_tokens.value_or(settings_.min_length - length), most.value_or(kDefaultTokens)};
  }

  /// How many of `prompts`, which are sorted by length, to decode together.
  std::size_t rows_in_batch(std::span<const Prompt> prompts) const {
    constexpr int64_t kBatchTokens = 8192;  // It bounds the key-value cache.
    // A model that reads no mask would take the padding for text.
    const bool can_pad = !rewrites_ || std::ranges::count(model_->module->in_keys(), Key("source_mask")) > 0;
    int64_t rows = 1;
    for (; rows < std::ssize(prompts); ++rows) {
      const Prompt& next = prompts[rows];
      if (std::min(next.plan.most, kBatchTokens) + std::ssize(next.tokens) > kBatchTokens / (rows + 1)) break;
      if (!can_pad && next.tokens.size() != prompts[0].tokens.size()) break;
    }
    return rows;
  }

  std::vector<std::vector<int64_t>> decode_batch(std::span<const Prompt> prompts) const {
    const int64_t rows = std::ssize(prompts);
    const int64_t longest = std::ssize(prompts.back().tokens);
    const at::Tensor given = at::zeros({rows, longest}, at::kLong);
    const at::Tensor mask = at::zeros({rows, longest}, at::kBool);
    std::vector<RowPlan> plans;
    for (int64_t i = 0; i < rows; ++i) {
      std::ranges::copy(prompts[i].tokens, given.data_ptr<int64_t>() + i * longest);
      std::fill_n(mask.data_ptr<bool>() + i * longest, prompts[i].tokens.size(), true);
      plans.push_back(prompts[i].plan);
    }
    TensorDict start({{"tokens", given}}, {rows});
    if (rewrites_) {
      start.set("source", given).set("source_mask", mask);
      start.set("tokens", at::full({rows, 1}, model_->tokenizer->end_token().value_or(0), at::kLong));
    }
    return continue_rows(*model_->module, start.to(options_->device), plans, choice_);
  }

  bool is_printed(int64_t token) const {
    return std::ranges::count(choice_.stop_tokens, token) == 0 ||
           std::ranges::count(settings_.printed_stops, token) > 0;
  }

  std::span<const int64_t> continued(const Prompt& prompt) const {
    return std::span(prompt.tokens).last(rewrites_ ? 0 : 1);
  }

  std::string text_of(const Prompt& prompt, std::vector<int64_t> tokens) const {
    if (!tokens.empty() && !is_printed(tokens.back())) tokens.pop_back();
    return decode_after(*model_->tokenizer, continued(prompt), tokens);
  }

  const Model* model_;
  const GenerateOptions* options_;
  bool rewrites_;
  GenerationSettings settings_;
  TokenChoice choice_;
  std::vector<Prompt> prompts_;
};

}  // namespace
}  // namespace detail

bool rewrites_text(const Model& model) { return model.inputs.contains("source") && model.inputs.contains("tokens"); }

std::string generate(const Model& model, const std::string& prompt, const GenerateOptions& options) {
  using namespace detail;
  Generation generation(model, options);
  if (prompt.empty()) fail<ConfigError>("the prompt is empty");
  std::u32string unknown;
  if (!generation.add(0, prompt, unknown)) {
    fail<ConfigError>("the vocabulary has no character of the prompt: ", name_characters(unknown));
  }
  generation.report(unknown, "the prompt");
  return options.on_text ? generation.stream(options.on_text) : generation.run(1)[0];
}

std::vector<std::string> generate_each(const Model& model, const std::vector<std::string>& prompts,
                                       const GenerateOptions& options) {
  using namespace detail;
  Generation generation(model, options);
  std::u32string unknown;
  std::vector<std::string> affected;
  for (std::size_t i = 0; i < prompts.size(); ++i) {
    const std::size_t before = unknown.size();
    try {
      generation.add(i, prompts[i], unknown);
    } catch (const Error& error) {
      fail<ConfigError>("line ", i + 1, " of the prompts: ", error.what());
    }
    if (unknown.size() > before) affected.push_back(std::to_string(i + 1));
  }
  generation.report(unknown, c10::str(affected.size() == 1 ? "line " : "lines ", list_names(affected)));
  return generation.run(prompts.size());
}

std::vector<std::string> read_prompts(const std::filesystem::path& file) {
  constexpr std::size_t kMostBytes = std::size_t{1} << 30;
  std::istringstream text(detail::read_text_file(file, kMostBytes));
  std::vector<std::string> lines;
  for (std::string line; std::getline(text, line);) lines.push_back(line);
  return lines;
}

}  // namespace tensordict
