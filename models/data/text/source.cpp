// The data type `text`: windows of one long text, each token's target being the next.

#include <tensordict/core/support/message.h>
#include <tensordict/models/config/support/encoding.h>
#include <tensordict/models/data/sources.h>
#include <tensordict/models/data/text/tokens.h>
#include <tensordict/models/data/tokenizer/builtin.h>

#include <ATen/ATen.h>

namespace tensordict::detail {
namespace {

struct TextOptions {
  std::string encoding = "auto";
  int64_t context = 64;
  std::filesystem::path tokenizer{};
};

Fields text_fields(TextOptions& o) {
  return {path_field("A text file of up to 1 GiB."),
          encoding_field(o.encoding),
          Field("context", o.context, "The tokens in a window.").at_least(1),
          validation_field(),
          Field("tokenizer", o.tokenizer, "A [Hugging Face folder](text.md#the-tokenizer), for its BPE.")
              .otherwise("one token for each character"),
          normalize_field()};
}

class TextSource final : public DataSource {
 public:
  TextSource(const DataConfig& config, int64_t context, const std::string& text, const TokenizerPtr& tokenizer)
      : context_(context),
        tokenizer_(tokenizer),
        fingerprint_(Fingerprint().add(text).add(tokenizer->to_json()).str()) {
    TokenStore store(tokenizer, text.size());
    store.append(text);
    const at::Tensor tokens = store.tokens();
    const int64_t total = tokens.numel();
    const int64_t held_out = held_out_count(held_out_share(config), total);
    const int64_t kept = total - held_out;
    if ((!config.all_held_out && kept <= context_) || (held_out > 0 && held_out <= context_)) {
      config.fail("path",
                  c10::str(config.get<std::filesystem::path>("path").string(), " is too short for one window: its ",
                           total, " tokens give ", kept, " to train on and ", held_out,
                           " to validate on, and each part needs more than the ", context_, " of data.context"));
    }
    if (kept > 0) training_ = tokens.slice(0, 0, kept).unfold(0, context_ + 1, 1);
    if (held_out > 0) validation_ = tokens.slice(0, kept).unfold(0, context_ + 1, context_);
  }

  Specs specs() const override {
    const Spec window{{context_}, at::kLong, tokenizer_->size()};
    return {{"tokens", window}, {"targets", window}};
  }

  TensorDict sample(int64_t batch_size, at::Generator& generator) override {
    const at::Tensor starts = at::randint(training_.size(0), {batch_size}, generator, at::kLong);
    // Unlike index_select, this never copies the whole of the overlapping windows.
    return batch_of(training_.index({starts}));
  }

  int64_t validation_size() const override { return validation_.defined() ? validation_.size(0) : 0; }
  TensorDict validation(int64_t start, int64_t count) override { return batch_of(validation_.narrow(0, start, count)); }
  TokenizerPtr tokenizer() const override { return tokenizer_; }
  std::string fingerprint() const override { return fingerprint_; }

 private:
  TensorDict batch_of(const at::Tensor& windows) const {
    return TensorDict({{"tokens", windows.narrow(1, 0, context_).to(at::kLong).contiguous()},
                       {"targets", windows.narrow(1, 1, context_).to(at::kLong).contiguous()}},
                      {windows.size(0)});
  }

  int64_t context_;
  TokenizerPtr tokenizer_;
  std::string fingerprint_;
  at::Tensor training_;    // [windows, context + 1], a view with one window at each token
  at::Tensor validation_;  // the same, with windows that follow one another
};

TokenizerPtr tokenizer_of_text(const DataConfig& config, const std::filesystem::path& folder, const std::string& text) {
  Vocabulary vocabulary(config, false);
  if (!folder.empty() && (!config.tokenizer || config.grows_tokenizer)) {
    TokenizerPtr named = pretrained_tokenizer(folder);
    // With other tokens than the trained model's, its weights or its checkpoint will be refused.
    if (!config.tokenizer || !keeps_tokens(*named, *config.tokenizer)) return named;
  }
  vocabulary.add(text);
  return vocabulary.tokenizer();
}

}  // namespace

std::shared_ptr<DataSource> make_text_data(const DataConfig& config) {
  const TextOptions options = read_fields(config, text_fields);
  std::string text = read_text_file(data_path(config, "a text file"), kMaxTextBytes, options.encoding);
  // Editors differ in the blank lines they leave at the end.
  text.erase(text.find_last_not_of('\n') + 1);
  if (!text.empty()) text += '\n';
  const TokenizerPtr tokenizer = tokenizer_of_text(config, options.tokenizer, text);
  return std::make_shared<TextSource>(config, options.context, text, tokenizer);
}

TypeInfo text_info() {
  return {
      "Random windows of one text, as `tokens`, with the token that follows each as `targets`. Validation covers the "
      "end of the text in consecutive whole windows.",
      text_fields, "data: {type: text, path: input.txt, context: 32}"};
}

}  // namespace tensordict::detail
