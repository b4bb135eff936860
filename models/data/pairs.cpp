// The data type `pairs`: source and target texts for an encoder-decoder.

#include <tensordict/core/support/hash.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/data/pair_file.h>
#include <tensordict/models/data/sources.h>
#include <tensordict/models/metrics/scores.h>
#include <tensordict/models/tokenizer.h>

#include <ATen/ATen.h>

#include <span>

namespace tensordict::detail {
namespace {

/// Also what the decoder starts from, and the padding.
constexpr int64_t kEnd = 0;

struct Example {
  std::vector<int64_t> source;
  std::vector<int64_t> target;  // ends with kEnd
  int64_t line;
  std::uint64_t rank;  // a hash of the source, which decides the split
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

TokenizerPtr characters_of(const std::vector<Pair>& pairs) {
  std::string text;
  for (const Pair& pair : pairs) text.append(pair.source).append(pair.target);
  return character_tokenizer(text, true);
}

Example encode_pair(const Pair& pair, const Tokenizer& tokenizer) {
  try {
    return {tokenizer.encode(pair.source), tokenizer.encode(pair.target), pair.line,
            mix_bits(Fingerprint().add(pair.source).value())};
  } catch (const ConfigError& error) {
    fail<ConfigError>("line ", pair.line, ": ", error.what());
  }
}

class PairSource final : public DataSource {
 public:
  PairSource(const DataConfig& config, const std::vector<Pair>& pairs, const Tokenizer& tokenizer)
      : classes_(tokenizer.size()) {
    const int64_t max_length = config.get_count("max_length", 512);
    for (const Pair& pair : pairs) {
      fingerprint_.add(pair.source).add("\t").add(pair.target).add("\n");
      Example example = encode_pair(pair, tokenizer);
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
    const int64_t wanted = held_out_count(held_out_share(config), std::ssize(examples_));
    split(std::min(wanted, config.get_count("validation_limit", 2000)));
    if (config.all_held_out) held_out_ = wanted;
  }

  Specs specs() const override {
    const Spec target{{target_length_}, at::kLong, classes_};
    return {{"source", {{source_length_}, at::kLong, classes_}},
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

  std::string fingerprint() const override { return fingerprint_.str(); }
  int64_t line_of(int64_t held_out_row) const { return examples_.at(held_out_row).line; }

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
  int64_t classes_;
  Fingerprint fingerprint_;
};

}  // namespace

std::shared_ptr<Dataset> make_pair_data(const DataConfig& config) {
  const std::vector<Pair> pairs = read_or_make_pairs(config);
  const TokenizerPtr tokenizer = config.tokenizer ? config.tokenizer : characters_of(pairs);
  const auto source = std::make_shared<PairSource>(config, pairs, *tokenizer);
  auto data = std::make_shared<Dataset>(Dataset{source, tokenizer});
  if (config.has("path")) data->locate = [source](int64_t row) { return c10::str("line ", source->line_of(row)); };
  data->scores["accuracy"] = exact_match(*data, kEnd);
  return data;
}

}  // namespace tensordict::detail
