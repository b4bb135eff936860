#include <tensordict/core/support/message.h>
#include <tensordict/models/config/support/encoding.h>
#include <tensordict/models/data/tokenizer/normalize.h>
#include <tensordict/models/data/tokenizer/rules.h>

#include <charconv>

namespace tensordict::detail {
namespace {

constexpr const char* kGpt2Words = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
constexpr const char* kQwen2Words = R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N})"
                                    R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

Json byte_level_step(bool prefix_space, bool use_regex) {
  return {{"type", "ByteLevel"}, {"add_prefix_space", prefix_space}, {"trim_offsets", true}, {"use_regex", use_regex}};
}

// The byte for which each character of a byte-level vocabulary stands.
std::unordered_map<char32_t, char> bytes_of_symbols() {
  std::unordered_map<char32_t, char> bytes;
  char32_t spare = 256;
  for (char32_t byte = 0; byte < 256; ++byte) {
    const bool visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    bytes[visible ? byte : spare++] = static_cast<char>(byte);
  }
  return bytes;
}

[[noreturn]] void refuse_rule(const char* part, const Json& rule) {
  constexpr std::size_t kMostBytes = 300;
  fail<IoError>("the ", part, " ", rule.is_object() ? rule.value("type", "") : "",
                " of tokenizer.json is not supported, as only byte-level BPE and Llama's are: ",
                rule.dump(-1, ' ', /*ensure_ascii=*/true).substr(0, kMostBytes));
}

}  // namespace

Json gpt2_rules(bool prefix_space) {
  return {{"normalizer", nullptr},
          {"pre_tokenizer", byte_level_step(prefix_space, true)},
          {"decoder", byte_level_step(true, true)}};
}

Json qwen2_rules() {
  const Json words{
      {"type", "Split"}, {"pattern", {{"Regex", kQwen2Words}}}, {"behavior", "Isolated"}, {"invert", false}};
  return {{"normalizer", {{"type", "NFC"}}},
          {"pre_tokenizer", {{"type", "Sequence"}, {"pretokenizers", {words, byte_level_step(false, false)}}}},
          {"decoder", byte_level_step(true, true)}};
}

Json llama_rules(const std::string& prepend_scheme) {
  const std::string sign(kSpaceSign);
  Json decoders = Json::array();
  decoders.push_back({{"type", "Replace"}, {"pattern", {{"String", sign}}}, {"content", " "}});
  for (const char* type : {"ByteFallback", "Fuse"}) decoders.push_back(Json::object({{"type", type}}));
  if (prepend_scheme != "never") decoders.push_back({{"type", "Strip"}, {"content", " "}, {"start", 1}, {"stop", 0}});
  return {{"normalizer", nullptr},
          {"pre_tokenizer",
           {{"type", "Metaspace"}, {"replacement", sign}, {"prepend_scheme", prepend_scheme}, {"split", false}}},
          {"decoder", {{"type", "Sequence"}, {"decoders", decoders}}}};
}

std::vector<Json> rule_steps(const Json& rule) {
  std::vector<Json> steps;
  if (rule.is_null()) return steps;
  if (rule.at("type") != "Sequence") steps.push_back(rule);
  for (const char* list : {"normalizers", "pretokenizers", "decoders"}) {
    if (!rule.contains(list)) continue;
    for (const Json& part : rule[list]) std::ranges::move(rule_steps(part), std::back_inserter(steps));
  }
  return steps;
}

std::string replace_each(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  for (std::size_t at = text.find(from); at != std::string_view::npos; at = text.find(from)) {
    result.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  return result.append(text);
}

TextRules::TextRules(const Json& rules) {
  for (const Json& step : rule_steps(rules.at("normalizer"))) add_normalizer(step);
  for (const Json& step : rule_steps(rules.at("pre_tokenizer"))) add_splitter(step);
  read_decoder(rules.at("decoder"));
}

void TextRules::add_normalizer(const Json& step) {
  const Json& type = step.at("type");
  if (type == "NFC" || type == "NFD") {
    const NormalForm form = type == "NFC" ? NormalForm::Composed : NormalForm::Decomposed;
    normalizers_.emplace_back([form](std::string_view text) { return normalize(text, form); });
  } else if (type == "Prepend") {
    normalizers_.emplace_back([start = step.at("prepend").get<std::string>()](std::string_view text) {
      return text.empty() ? std::string() : std::string(start).append(text);
    });
  } else if (type == "Replace" && !step.at("pattern").value("String", "").empty()) {
    normalizers_.emplace_back(
        [from = step["pattern"]["String"].get<std::string>(),
         to = step.at("content").get<std::string>()](std::string_view text) { return replace_each(text, from, to); });
  } else {
    refuse_rule("normalizer", step);
  }
}

void TextRules::split_at(const WordPattern& pattern, bool keep_gaps) {
  splitters_.emplace_back([pattern, keep_gaps](std::string_view text, bool /*is_start*/, const TakeText& take) {
    pattern.split(text, keep_gaps, take);
  });
}

void TextRules::add_splitter(const Json& step) {
  const Json& type = step.at("type");
  // A later step would work on the spelling of the bytes.
  if (byte_level_) refuse_rule("pre_tokenizer", step);
  const std::string behavior = step.value("behavior", "");
  if (type == "ByteLevel") {
    byte_level_ = true;
    if (step.value("add_prefix_space", false)) {
      splitters_.emplace_back([](std::string_view text, bool /*is_start*/, const TakeText& take) {
        text.starts_with(' ') ? take(text) : take(std::string(" ").append(text));
      });
    }
    if (step.value("use_regex", true)) split_at(WordPattern(kGpt2Words));
  } else if (type == "Digits") {
    split_at(WordPattern(step.value("individual_digits", false) ? R"(\p{N})" : R"(\p{N}+)"));
  } else if (type == "Split" && (behavior == "Isolated" || (behavior == "Removed" && step.value("invert", false)))) {
    const Json& pattern = step.at("pattern");
    split_at(pattern.contains("Regex") ? WordPattern(pattern["Regex"].get<std::string>())
                                       : WordPattern::literal(pattern.at("String").get<std::string>()),
             behavior == "Isolated");
  } else if (type == "Metaspace" && step.at("replacement").get<std::string>() == kSpaceSign) {
    const std::string scheme = step.value("add_prefix_space", true) ? step.value("prepend_scheme", "always") : "never";
    if (scheme != "always" && scheme != "first" && scheme != "never") refuse_rule("pre_tokenizer", step);
    splitters_.emplace_back([scheme](std::string_view text, bool is_start, const TakeText& take) {
      std::string signed_text = replace_each(text, " ", kSpaceSign);
      const bool prepends = scheme == "always" || (scheme == "first" && is_start);
      if (prepends && !signed_text.starts_with(kSpaceSign)) signed_text.insert(0, kSpaceSign);
      take(signed_text);
    });
    if (step.value("split", true)) split_at(WordPattern(c10::str(kSpaceSign, "[^", kSpaceSign, "]*")));
  } else {
    refuse_rule("pre_tokenizer", step);
  }
}

void TextRules::read_decoder(const Json& decoder) {
  const std::vector<Json> steps = rule_steps(decoder);
  if (byte_level_) {
    if (steps.size() > 1 || (steps.size() == 1 && steps[0]["type"] != "ByteLevel")) refuse_rule("decoder", decoder);
    return;
  }
  // Any of Llama's steps, in their order.
  auto next = steps.begin();
  const auto take = [&](const Json& step) {
    const bool is_next = next != steps.end() && *next == step;
    if (is_next) ++next;
    return is_next;
  };
  const std::vector<Json> usual = rule_steps(llama_rules("first").at("decoder"));
  reads_space_sign_ = take(usual.at(0));
  reads_byte_tokens_ = take(usual.at(1));
  strips_space_ = take(usual.at(2)) && take(usual.at(3));
  if (steps.empty() || next != steps.end()) refuse_rule("decoder", decoder);
}

std::string TextRules::normalized(std::string_view text) const {
  std::string result(text);
  for (const auto& step : normalizers_) result = step(result);
  return result;
}

void TextRules::split_from(std::size_t step, std::string_view text, bool is_start, const TakeText& take) const {
  if (text.empty()) return;
  if (step == splitters_.size()) {
    take(text);
    return;
  }
  splitters_[step](text, is_start,
                   [&](std::string_view part) { split_from(step + 1, part, std::exchange(is_start, false), take); });
}

std::string TextRules::text_of(const std::string& token) const {
  if (byte_level_) {
    static const std::unordered_map<char32_t, char> bytes = bytes_of_symbols();
    std::string text;
    for (const char32_t symbol : decode_utf8(token, "the vocabulary")) {
      const auto byte = bytes.find(symbol);
      text += byte == bytes.end() ? encode_utf8({&symbol, 1}) : std::string(1, byte->second);
    }
    return text;
  }
  if (reads_byte_tokens_ && token.size() == 6 && token.starts_with("<0x") && token.back() == '>') {
    unsigned char byte = 0;
    if (std::from_chars(&token[3], &token[5], byte, 16).ptr == &token[5]) return {static_cast<char>(byte)};
  }
  return reads_space_sign_ ? replace_each(token, kSpaceSign, " ") : token;
}

}  // namespace tensordict::detail
