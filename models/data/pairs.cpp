// The data type `pairs`: source and target texts for an encoder-decoder.

#include <tensordict/core/support/hash.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/data/pair_file.h>
#include <tensordict/models/data/sources.h>
#include <tensordict/models/text/characters.h>
#include <tensordict/models/transformer/decode.h>

#include <ATen/ATen.h>

#include <span>

namespace tensordict::detail {
namespace {

/// Also what the decoder starts from, and the padding.
constexpr int64_t kEnd = 0;

struct Example {
  std::vector<int64_t> source;
  std::vector<int64_t> target;  // ends with kEnd
  std::uint64_t rank;           // a hash of the source, which decides the split
};

std::vector<Pair> read_or_make_pairs(const Config& config) {
  const std::string delimiter = config.get_choice("delimiter", {"auto", "tab", "comma", "semicolon"});
  PairFormat format;
  if (delimiter != "auto") format.delimiter = delimiter == "tab" ? '\t' : delimiter == "comma" ? ',' : ';';
  if (config.has("header")) format.header = config.get<bool>("header");
  const bool has_sample = config.get_choice("sample", {"none", "dates"}) == "dates";
  if (has_sample && !config.has("path")) return date_pairs();
  return read_pairs(data_path(config, "a file of tab-separated source and target lines"), format);
}

class PairSource final : public TextualSource {
 public:
  explicit PairSource(const Config& config) {
    const std::vector<Pair> pairs = read_or_make_pairs(config);
    const int64_t max_length = config.get_count("max_length", 512);
    std::string text;
    Fingerprint fingerprint;
    for (const Pair& pair : pairs) {
      text.append(pair.source).append(pair.target);
      fingerprint.add(pair.source).add("\t").add(pair.target).add("\n");
    }
    fingerprint_ = fingerprint.str();
    tokenizer_ = character_tokenizer(text, true);
    for (const Pair& pair : pairs) {
      Example example{tokenizer_->encode(pair.source), tokenizer_->encode(pair.target),
                      mix_bits(Fingerprint().add(pair.source).value())};
      if (const int64_t length = std::max(std::ssize(example.source), std::ssize(example.target));
          length > max_length) {
        config.fail("max_length", c10::str("line ", pair.line, " of the data has a text of ", length,
                                           " characters, and data.max_length is ", max_length));
      }
      example.target.push_back(kEnd);
      source_length_ = std::max(source_length_, std::ssize(example.source));
      target_length_ = std::max(target_length_, std::ssize(example.target));
      examples_.push_back(std::move(example));
    }
    split(std::min(held_out_count(config, std::ssize(examples_)), config.get_count("validation_limit", 2000)));
  }

  Specs specs() const override {
    const Spec target{{target_length_}, at::kLong, tokenizer_->size()};
    return {{"source", {{source_length_}, at::kLong, tokenizer_->size()}},
            {"source_mask", {{source_length_}, at::kBool}},
            {"tokens", target},
            {"targets", target},
            {"target_mask", {{target_length_}, at::kBool}}};
  }

  TensorDict sample(int64_t batch_size, at::Generator& generator) override {
    return batch_of(at::randint(held_out_, std::ssize(examples_), {batch_size}, generator, at::kLong));
  }

  int64_t validation_size() const override { return held_out_; }
  TensorDict validation(int64_t start, int64_t count) override {
    return batch_of(at::arange(start, start + count, at::kLong));
  }

  /// The share of held-out targets that greedy decoding gives exactly, their end included.
  std::optional<double> accuracy(TensorDictModule& model, at::Device device) override {
    constexpr int64_t kRows = 256;
    if (held_out_ == 0) return std::nullopt;
    int64_t exact = 0;
    for (int64_t start = 0; start < held_out_; start += kRows) {
      const TensorDict batch = validation(start, std::min(kRows, held_out_ - start));
      const at::Tensor targets = batch.get("targets");
      TensorDict prompt = batch.select({"source", "source_mask"});
      prompt.set("tokens", batch.get("tokens").narrow(1, 0, 1));
      const at::Tensor made =
          decode(model, prompt.to(device), {.max_tokens = targets.size(1), .stop_token = kEnd}).cpu();
      exact +=
          at::constant_pad_nd(made, {0, targets.size(1) - made.size(1)}, kEnd).eq(targets).all(1).sum().item<int64_t>();
    }
    return static_cast<double>(exact) / static_cast<double>(held_out_);
  }

  std::string fingerprint() const override { return fingerprint_; }
  TokenizerPtr tokenizer() const override { return tokenizer_; }

 private:
  /// Holds out about `wanted` examples, so that no source is on both sides.
  void split(int64_t wanted) {
    std::ranges::stable_sort(examples_, {}, &Example::rank);
    if (wanted == 0) return;
    const auto same = std::ranges::equal_range(examples_, examples_[wanted - 1].rank, {}, &Example::rank);
    held_out_ = (same.end() == examples_.end() ? same.begin() : same.end()) - examples_.begin();
  }

  /// The tokens of one side, padded to the longest among `rows`, and their mask.
  std::pair<at::Tensor, at::Tensor> padded(std::span<const int64_t> rows, std::vector<int64_t> Example::* side) const {
    int64_t longest = 0;
    for (const int64_t row : rows) longest = std::max(longest, std::ssize(examples_[row].*side));
    const at::Tensor tokens = at::full({std::ssize(rows), longest}, kEnd, at::kLong);
    const at::Tensor mask = at::zeros({std::ssize(rows), longest}, at::kBool);
    for (int64_t i = 0; i < std::ssize(rows); ++i) {
      const std::vector<int64_t>& text = examples_[rows[i]].*side;
      std::ranges::copy(text, tokens.data_ptr<int64_t>() + i * longest);
      std::fill_n(mask.data_ptr<bool>() + i * longest, text.size(), true);
    }
    return {tokens, mask};
  }

  TensorDict batch_of(const at::Tensor& chosen) const {
    const std::span rows(chosen.const_data_ptr<int64_t>(), chosen.numel());
    const auto [source, source_mask] = padded(rows, &Example::source);
    const auto [targets, target_mask] = padded(rows, &Example::target);
    return TensorDict({{"source", source},
                       {"source_mask", source_mask},
                       {"tokens", at::constant_pad_nd(targets, {1, -1}, kEnd)},
                       {"targets", targets},
                       {"target_mask", target_mask}},
                      {chosen.numel()});
  }

  std::vector<Example> examples_;  // those held out come first
  int64_t held_out_ = 0;
  int64_t source_length_ = 0;
  int64_t target_length_ = 0;
  TokenizerPtr tokenizer_;
  std::string fingerprint_;
};

}  // namespace

std::shared_ptr<DataSource> make_pair_source(const Config& config) { return std::make_shared<PairSource>(config); }

}  // namespace tensordict::detail
