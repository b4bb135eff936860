// The data type `pairs`: source and target texts for an encoder-decoder.

#include <tensordict/core/support/hash.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/data/padding.h>
#include <tensordict/models/data/scores.h>
#include <tensordict/models/data/sources.h>
#include <tensordict/models/data/text/pair_file.h>
#include <tensordict/models/data/text/tokens.h>
#include <tensordict/models/transformer/decode.h>

#include <ATen/ATen.h>

#include <span>

namespace tensordict::detail {
namespace {

/// Also what the decoder starts from, and the padding.
constexpr int64_t kEnd = 0;

struct Example {
  int64_t start;  // of the source's tokens in the store; the target's follow them
  int32_t source_length;
  int32_t target_length;  // without the kEnd that closes it
  int64_t line;
  std::uint64_t rank;  // a hash of the source, which decides the split
};

struct PairOptions {
  std::string sample = "none";
  int64_t max_length = 512;
  std::string too_long = "error";
  int64_t validation_limit = 2000;
};

Fields pair_fields(PairOptions& o) {
  return {Field("path", "A file of two columns or more, up to 1 GiB. It takes the place of `sample`.")
              .otherwise("required, without `sample`"),
          Field("sample", o.sample,
                "`dates`: each day from 1900 to 2099, once, in one of eight spellings, with its ISO form.")
              .choices("none dates"),
          Field("max_length", o.max_length, "The most characters in a source or a target.").at_least(1),
          Field("too_long", o.too_long, "What becomes of longer lines. Each says how many there are.")
              .choices("error skip truncate"),
          normalize_field(),
          validation_field(),
          Field("validation_limit", o.validation_limit, "The most pairs that are held out.").at_least(1)};
}

int64_t length_of(const Pair& pair) {
  return std::max(std::ranges::count_if(pair.source, starts_character),
                  std::ranges::count_if(pair.target, starts_character));
}

void truncate_text(std::string& text, int64_t characters) {
  text.erase(std::ranges::find_if(text, [&](char byte) { return starts_character(byte) && characters-- == 0; }),
             text.end());
}

/// Does what `too_long` says with the pairs that have more than `max_length` characters on a side.
void limit_lengths(const DataConfig& config, const PairOptions& options, std::vector<Pair>& pairs) {
  const int64_t limit = options.max_length;
  const std::string& action = options.too_long;
  const auto is_long = [&](const Pair& pair) { return length_of(pair) > limit; };
  int64_t count = 0;
  const Pair* first = nullptr;
  int64_t longest = 0;
  for (const Pair& pair : pairs) {
    if (!is_long(pair)) continue;
    if (count++ == 0) first = &pair;
    longest = std::max(longest, length_of(pair));
  }
  if (first == nullptr) return;
  const std::string found = c10::str(
      count, " of ", pairs.size(), " lines ", count == 1 ? "has" : "have", " a text longer than the ", limit,
      " characters of data.max_length (the first is line ", first->line, ", and the longest has ", longest, ")");
  if (action == "error") config.fail("max_length", found + "; raise it, or set data.too_long: skip or truncate");
  if (action == "skip") {
    if (count == std::ssize(pairs)) config.fail("too_long", found + ", so skipping leaves none");
    std::erase_if(pairs, is_long);
  } else {
    for (Pair& pair : pairs) {
      truncate_text(pair.source, limit);
      truncate_text(pair.target, limit);
    }
  }
  config.warn(c10::str(action == "skip" ? "Skipped: " : "Truncated: ", found, "."));
}

std::size_t bytes_in(const std::vector<Pair>& pairs) {
  std::size_t bytes = 0;
  for (const Pair& pair : pairs) bytes += pair.source.size() + pair.target.size();
  return bytes;
}

class PairSource final : public DataSource {
 public:
  PairSource(const DataConfig& config, const PairOptions& options, const std::vector<Pair>& pairs,
             const TokenizerPtr& tokenizer)
      : tokenizer_(tokenizer), tokens_(tokenizer, bytes_in(pairs)), has_lines_(config.has("path")) {
    examples_.reserve(pairs.size());
    for (const Pair& pair : pairs) add(pair);
    const int64_t wanted = held_out_count(held_out_share(config), std::ssize(examples_));
    split(std::min(wanted, options.validation_limit));
    if (config.all_held_out) held_out_ = wanted;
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

  std::vector<TensorDict> split_batch(const TensorDict& batch) const override {
    return split_by_length(batch, {{"source_mask", Keys{"source"}}, {"target_mask", Keys{"tokens", "targets"}}});
  }
  std::string locate_row(int64_t row) const override {
    return has_lines_ ? c10::str("line ", examples_.at(row).line) : "";
  }

  /// The share of the targets that greedy decoding gives exactly, their end included.
  Metrics score(TensorDictModule& model, at::Device device) override {
    if (held_out_ == 0) return {};
    double right = 0;
    for_each_held_out(*this, kScoredRows, [&](const TensorDict& rows) {
      const TensorDict batch = rows.to(device);
      const at::Tensor targets = batch.get("targets");
      TensorDict prompt = batch.select({"source", "source_mask"});
      prompt.set("tokens", batch.get("tokens").narrow(1, 0, 1));
      const at::Tensor made = decode(model, prompt, {.max_tokens = targets.size(1), .stop_token = kEnd});
      right +=
          at::constant_pad_nd(made, {0, targets.size(1) - made.size(1)}, kEnd).eq(targets).all(1).sum().item<double>();
    });
    return {{"accuracy", right / static_cast<double>(held_out_)}};
  }
  std::vector<std::string> score_names() const override { return {"accuracy"}; }

  TokenizerPtr tokenizer() const override { return tokenizer_; }
  std::string fingerprint() const override { return fingerprint_.str(); }

 private:
  void add(const Pair& pair) {
    fingerprint_.add(pair.source).add("\t").add(pair.target).add("\n");
    try {
      const Example example{tokens_.size(), static_cast<int32_t>(tokens_.append(pair.source)),
                            static_cast<int32_t>(tokens_.append(pair.target)), pair.line,
                            mix_bits(Fingerprint().add(pair.source).value())};
      source_length_ = std::max<int64_t>(source_length_, example.source_length);
      target_length_ = std::max<int64_t>(target_length_, example.target_length + 1);
      examples_.push_back(example);
    } catch (const ConfigError& error) {
      fail<ConfigError>("line ", pair.line, ": ", error.what());
    }
  }

  /// Holds out about `wanted` examples, so that no source is on both sides.
  void split(int64_t wanted) {
    std::ranges::sort(examples_, {}, [](const Example& example) { return std::pair(example.rank, example.start); });
    if (wanted == 0) return;
    const auto same = std::ranges::equal_range(examples_, examples_[wanted - 1].rank, {}, &Example::rank);
    held_out_ = (same.end() == examples_.end() ? same.begin() : same.end()) - examples_.begin();
  }

  /// The tokens of one side, padded to the longest among `rows`, and their mask.
  std::pair<at::Tensor, at::Tensor> padded(std::span<const int64_t> rows, bool is_target) const {
    const auto side = is_target ? &Example::target_length : &Example::source_length;
    const int64_t ends = is_target ? 1 : 0;
    int64_t longest = 0;
    for (const int64_t row : rows) longest = std::max(longest, examples_[row].*side + ends);
    const at::Tensor tokens = at::full({std::ssize(rows), longest}, kEnd, at::kLong);
    const at::Tensor mask = at::zeros({std::ssize(rows), longest}, at::kBool);
    for (int64_t i = 0; i < std::ssize(rows); ++i) {
      const Example& example = examples_[rows[i]];
      tokens_.copy(example.start + (is_target ? example.source_length : 0), example.*side,
                   tokens.data_ptr<int64_t>() + i * longest);
      std::fill_n(mask.data_ptr<bool>() + i * longest, example.*side + ends, true);
    }
    return {tokens, mask};
  }

  TensorDict batch_of(const at::Tensor& chosen) const {
    const std::span rows(chosen.const_data_ptr<int64_t>(), chosen.numel());
    const auto [source, source_mask] = padded(rows, false);
    const auto [targets, target_mask] = padded(rows, true);
    return TensorDict({{"source", source},
                       {"source_mask", source_mask},
                       {"tokens", at::constant_pad_nd(targets, {1, -1}, kEnd)},
                       {"targets", targets},
                       {"target_mask", target_mask}},
                      {chosen.numel()});
  }

  TokenizerPtr tokenizer_;
  TokenStore tokens_;
  bool has_lines_;
  std::vector<Example> examples_;  // those held out come first
  int64_t held_out_ = 0;
  int64_t source_length_ = 0;
  int64_t target_length_ = 0;
  Fingerprint fingerprint_;
};

}  // namespace

std::shared_ptr<DataSource> make_pair_data(const DataConfig& config) {
  const PairOptions options = read_fields(config, pair_fields);
  const PairFormat format = read_pair_format(config);
  std::vector<Pair> pairs =
      options.sample == "dates" && !config.has("path")
          ? date_pairs()
          : read_pairs(data_path(config, "a file of tab-separated source and target lines"), format);
  Vocabulary vocabulary(config, true);
  for (Pair& pair : pairs) {
    pair.source = vocabulary.spelled(pair.source);
    pair.target = vocabulary.spelled(pair.target);
  }
  limit_lengths(config, options, pairs);
  for (const Pair& pair : pairs) {
    vocabulary.add(pair.source);
    vocabulary.add(pair.target);
  }
  return std::make_shared<PairSource>(config, options, pairs, vocabulary.tokenizer());
}

TypeInfo pair_info() {
  PairOptions options;
  PairFormat format;
  return {
      "[Source and target texts](tables.md#tables-and-pairs), one token for each character: `source`, `source_mask`, "
      "`tokens` (what the decoder reads), `targets` and `target_mask`, padded to the longest in the batch. "
      "No source is both trained on and held out. `accuracy` is the share of held-out targets that greedy decoding "
      "gives exactly. Very unequal texts run in [parts of similar length](text.md#long-lines).",
      pair_fields(options) + pair_format_fields(format), "data: {type: pairs, sample: dates}"};
}

}  // namespace tensordict::detail
