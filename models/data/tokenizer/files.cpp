#include <tensordict/core/support/message.h>
#include <tensordict/models/config/support/encoding.h>
#include <tensordict/models/data/tokenizer/bpe.h>
#include <tensordict/models/data/tokenizer/rules.h>

#include <algorithm>

namespace tensordict::detail {
namespace {

// A vocabulary of characters is byte-pair encoding with no pairs.
Json characters_as_bpe(const Json& stored) {
  Json source{{"vocab", Json::object()}, {"merges", Json::array()}, {"added", Json::array()}};
  const auto append = [&](const std::string& token) {
    const std::size_t id = source["vocab"].size();
    source["vocab"][token] = id;
  };
  if (stored.at("end_token").get<bool>()) {
    append(kEndOfText);
    source["added"].push_back(kEndOfText);
  }
  for (const char32_t code : decode_utf8(stored.at("alphabet").get<std::string>(), "the vocabulary")) {
    append(encode_utf8({&code, 1}));
  }
  source["rules"] = {{"normalizer", nullptr}, {"pre_tokenizer", nullptr}, {"decoder", {{"type", "Fuse"}}}};
  if (stored.contains("nfc")) source["rules"]["normalizer"]["type"] = "NFC";
  return source;
}

Json added_tokens_of(const Json& source) {
  Json tokens = Json::array();
  for (const Json& text : source.at("added")) {
    const auto is_in = [&](const char* list) {
      return std::ranges::count(source.value(list, Json::array()), text) > 0;
    };
    Json token{{"id", source.at("vocab").at(text.get<std::string>())},
               {"content", text},
               {"special", !is_in("ordinary")},
               {"normalized", is_in("normalized")}};
    const std::string refused = source.value("refused", Json::object()).value(text.get<std::string>(), "");
    for (const char* field : {"lstrip", "rstrip", "single_word"}) token[field] = refused == field;
    tokens.push_back(std::move(token));
  }
  return tokens;
}

Json post_processor_of(const Json& source) {
  if (!source.contains("before") && !source.contains("after")) return nullptr;
  Json processor{{"type", "TemplateProcessing"}};
  const auto add_piece = [&](const char* kind, const std::string& name, const std::string& text) {
    Json piece;
    piece[kind] = {{"id", name}, {"type_id", text == "A" ? 0 : 1}};
    if (text == "A") processor["single"].push_back(piece);
    processor["pair"].push_back(piece);
  };
  const auto add_side = [&](const char* side, const std::string& text) {
    for (const int64_t id : source.value(side, std::vector<int64_t>())) {
      const std::string name = std::ranges::find(source.at("vocab"), Json(id)).key();
      processor["special_tokens"][name] = {{"id", name}, {"ids", Json::array({id})}, {"tokens", Json::array({name})}};
      add_piece("SpecialToken", name, text);
    }
  };
  for (const char* text : {"A", "B"}) {
    add_side("before", text);
    add_piece("Sequence", text, text);
    add_side("after", text);
  }
  return processor;
}

}  // namespace

std::map<std::string, Json> tokenizer_files(const Tokenizer& tokenizer) {
  Json source = parse_json_object(tokenizer.to_json()).value;
  if (source["type"] == "characters") {
    source = characters_as_bpe(source);
  } else if (source["type"] != "bpe") {
    fail<ConfigError>("transformers has no tokenizer of the type ", source["type"]);
  }
  std::map<std::string, Json> files;
  Json& file = files["tokenizer.json"] = bpe_rules(source);
  file["version"] = "1.0";
  file["added_tokens"] = added_tokens_of(source);
  file["post_processor"] = post_processor_of(source);
  Json& model = file["model"] = source.value("model", Json::object());
  model["type"] = "BPE";
  model["vocab"] = source["vocab"];
  model["merges"] = source["merges"];

  // This class follows tokenizer.json in everything.
  Json& config = files["tokenizer_config.json"] = source.value("config", Json::object());
  config["tokenizer_class"] = "PreTrainedTokenizerFast";
  config["clean_up_tokenization_spaces"] = false;
  // Otherwise transformers 4 adds token_type_ids, which GPT-2 embeds as tokens, and turns the prefix space off.
  config["model_input_names"] = Json::array({"input_ids", "attention_mask"});
  if (const Json& step = file["pre_tokenizer"]; step.contains("add_prefix_space")) {
    config["add_prefix_space"] = step["add_prefix_space"];
  }
  if (std::ranges::count(source["added"], Json(kEndOfText)) > 0) config.emplace("eos_token", kEndOfText);
  if (std::ranges::count(source["refused"], Json("split_special_tokens")) > 0) config["split_special_tokens"] = true;

  Json& generation = files["generation_config.json"] = source.value("generation", Json::object());
  if (const std::optional<int64_t> end = tokenizer.end_token()) generation.emplace("eos_token_id", *end);
  if (generation["eos_token_id"].empty()) generation.erase("eos_token_id");
  return files;
}

bool has_qwen2_rules(const Json& file) {
  const Json theirs = qwen2_rules();
  const std::vector<Json> steps = rule_steps(file.at("pre_tokenizer"));
  return file.at("normalizer") == theirs.at("normalizer") && steps.size() == 2 &&
         steps[0] == rule_steps(theirs.at("pre_tokenizer")).at(0) && !steps[1].value("use_regex", true) &&
         !steps[1].value("add_prefix_space", false) && !file.at("model").contains("ignore_merges");
}

}  // namespace tensordict::detail
