// Reads the tokenizer of a Hugging Face folder, by the rules of transformers' AutoTokenizer. But where a class would
// drop a rule of a byte-level tokenizer.json, the file wins, since the model was trained with it.

#include <tensordict/core/io/files.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/config/support/encoding.h>
#include <tensordict/models/data/tokenizer/bpe.h>
#include <tensordict/models/data/tokenizer/rules.h>

#include <algorithm>
#include <map>
#include <sstream>

namespace tensordict {
namespace detail {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMaxFileBytes = std::size_t{1} << 28;

/// An empty object if the file is not there.
Json read_json(const fs::path& path) {
  try {
    return fs::exists(path) ? parse_json_object(read_file(path, kMaxFileBytes)).value : Json::object();
  } catch (const Error& error) {
    fail<IoError>(path.filename().string(), ": ", error.what());
  }
}

bool is_set(const Json& value) {
  if (value.is_string()) return !value.get_ref<const std::string&>().empty();
  return !value.is_null() && value != false && value != 0;
}
bool is_set(const Json& object, const char* field) { return object.contains(field) && is_set(object[field]); }

/// A token is given as its text, or as an object with its "content" and its options.
std::string content_of(const Json& token) {
  return (token.is_object() ? token.at("content") : token).get<std::string>();
}

class TokenizerFolder {
 public:
  explicit TokenizerFolder(const fs::path& folder)
      : folder_(folder),
        model_(read_json(folder / "config.json")),
        config_(read_json(folder / "tokenizer_config.json")),
        file_(read_json(folder / "tokenizer.json")) {}

  Json read() {
    const bool has_file = fs::exists(folder_ / "tokenizer.json");
    if (!has_file && !fs::exists(folder_ / "vocab.json")) {
      fail<IoError>("it needs tokenizer.json, or vocab.json and merges.txt");
    }
    class_ = read_class();
    as_gpt2_ = class_ == Class::Gpt2 || class_ == Class::Qwen2 || !has_file;
    if (is_set(config_, "fix_mistral_regex")) fail<IoError>("fix_mistral_regex is not supported");
    read_rules(has_file);
    has_file ? read_file_model() : read_vocab_and_merges();
    read_added_tokens();
    read_special_tokens();
    if (has_file) {
      read_post_processor(file_["post_processor"]);
    } else {
      surround_with("bos_token", "before");
      surround_with("eos_token", "after");
    }
    read_generation();
    keep_for_export();
    return std::move(source_);
  }

 private:
  enum class Class : std::uint8_t { Generic, Gpt2, Qwen2, Llama };

  Class read_class() {
    if (model_["model_type"] == "qwen2") return Class::Qwen2;  // whichever class the folder names
    const Json& given = is_set(config_, "tokenizer_class") ? config_["tokenizer_class"] : model_["tokenizer_class"];
    if (given.is_null()) return model_["model_type"] == "gpt2" ? Class::Gpt2 : Class::Generic;
    auto name = given.get<std::string>();
    if (name.ends_with("Fast")) name.resize(name.size() - 4);
    if (name == "GPT2Tokenizer" || name == "CodeGenTokenizer") return Class::Gpt2;
    if (name == "Qwen2Tokenizer") return Class::Qwen2;
    if (name == "LlamaTokenizer") return Class::Llama;
    if (name == "PreTrainedTokenizer" || name == "TokenizersBackend") return Class::Generic;
    fail<IoError>("tokenizer_class: ", given, " is not supported");
  }

  void read_rules(bool has_file) {
    Json rules = class_ == Class::Qwen2 ? qwen2_rules() : gpt2_rules(false);
    if (has_file) {
      for (const char* part : {"normalizer", "pre_tokenizer"}) rules[part] = file_[part];
      if (!as_gpt2_) rules["decoder"] = file_["decoder"];
    }
    if (class_ == Class::Llama && !TextRules(rules).is_byte_level()) {
      const bool prepends = config_["add_prefix_space"].is_null() || is_set(config_, "add_prefix_space");
      rules = llama_rules(!prepends ? "never" : is_set(config_, "legacy") ? "always" : "first");
    }
    std::vector<Json> steps = rule_steps(rules["pre_tokenizer"]);
    const bool is_byte_level = !steps.empty() && steps.back()["type"] == "ByteLevel";
    if (as_gpt2_ && is_byte_level) {
      steps.back()["add_prefix_space"] = is_set(config_, "add_prefix_space");
      rules["pre_tokenizer"] = {{"type", "Sequence"}, {"pretokenizers", steps}};
    }
    normalizes_ = TextRules(rules).normalizes();
    // A run's fingerprint covers what is stored, so GPT-2's rules keep their short form.
    if (is_byte_level && steps.size() == 1 && steps[0].value("use_regex", true) && !normalizes_) {
      source_["prefix_space"] = steps[0].value("add_prefix_space", false);
    } else {
      source_["rules"] = std::move(rules);
    }
  }

  void read_file_model() {
    Json& model = file_.at("model");
    if (model.value("type", "BPE") != "BPE") {
      fail<IoError>("the model ", model["type"], " of tokenizer.json is not supported, as only BPE is");
    }
    source_["vocab"] = std::move(model.at("vocab"));
    source_["merges"] = std::move(model.at("merges"));
    if (as_gpt2_) return;
    for (const char* field : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
      if (is_set(model, field)) fail<IoError>("the ", field, " of tokenizer.json is not supported");
    }
    if (is_set(model, "ignore_merges")) source_["model"]["ignore_merges"] = true;
    for (const char* field : {"byte_fallback", "unk_token", "fuse_unk"}) {
      if (is_set(model, field)) source_["model"][field] = model[field];
    }
  }

  void read_vocab_and_merges() {
    source_["vocab"] = read_json(folder_ / "vocab.json");
    std::istringstream lines(read_text_file(folder_ / "merges.txt", kMaxFileBytes));
    for (std::string line; std::getline(lines, line);) {
      if (!line.empty() && !line.starts_with("#version")) source_["merges"].push_back(line);
    }
  }

  /// Keeps `token` whole. If the vocabulary lacks it, it gets `id`.
  void add(const Json& token, int64_t id, bool special) {
    const std::string text = content_of(token);
    Json& added = source_["added"];
    if (std::ranges::find(added, Json(text)) == added.end()) {
      added.push_back(text);
      source_["vocab"].emplace(text, id);
      if (!special) ordinary_.push_back(text);
      const bool is_normalized = token.contains("normalized") ? is_set(token, "normalized") : !special;
      if (normalizes_ && is_normalized) source_["normalized"].push_back(text);
      for (const char* field : {"lstrip", "rstrip", "single_word"}) {
        if (is_set(token, field)) source_["refused"][text] = field;
      }
    }
    if (special && is_set(config_, "split_special_tokens")) source_["refused"][text] = "split_special_tokens";
  }

  /// A token that only a config names, and for which the model has no row, can never be used.
  bool is_usable(const Json& token, int64_t id) {
    const Json& rows = model_["vocab_size"];
    return source_["vocab"].contains(content_of(token)) || !rows.is_number_integer() || rows > id;
  }

  void read_added_tokens() {
    std::map<int64_t, Json> tokens;
    const bool is_listed = config_.contains("added_tokens_decoder");
    if (!is_listed) {
      config_.update(read_json(folder_ / "special_tokens_map.json"));
      const Json older = read_json(folder_ / "added_tokens.json");
      for (const auto& entry : older.items()) tokens[entry.value().get<int64_t>()] = entry.key();
    }
    if (!is_listed || !as_gpt2_) {
      for (const Json& token : file_["added_tokens"]) tokens[token.at("id").get<int64_t>()] = token;
    }
    for (const auto& entry : config_["added_tokens_decoder"].items()) {
      const int64_t id = std::stoll(entry.key());
      if (tokens.contains(id) || is_usable(entry.value(), id)) tokens[id] = entry.value();
    }
    for (const auto& [id, token] : tokens) add(token, id, is_set(token, "special"));
  }

  void read_special_tokens() {
    const auto add_special = [&](const Json& token) {
      const int64_t id = std::ssize(source_["vocab"]);
      const bool is_token = (token.is_string() && is_set(token)) || token.contains("content");
      if (is_token && is_usable(token, id)) add(token, id, true);
    };
    for (const char* role : {class_ == Class::Qwen2 ? "pad_token" : "bos_token", "eos_token", "unk_token"}) {
      if (as_gpt2_) config_.emplace(role, kEndOfText);
    }
    // The order gives new tokens their ids.
    for (const char* role :
         {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"}) {
      add_special(config_[role]);
    }
    for (const auto& entry : config_.items()) {
      if (entry.key().ends_with("_token")) add_special(entry.value());
    }
    const Json& extra = config_["extra_special_tokens"];
    for (const Json& token : extra.empty() ? config_["additional_special_tokens"] : extra) add_special(token);
  }

  void surround_with(const std::string& role, const char* side) {
    const std::string field = "add_" + role;
    if (!is_set(config_, field.c_str()) || config_[role].is_null()) return;
    const std::string text = content_of(config_[role]);
    if (!source_["vocab"].contains(text)) fail<IoError>(field, " is set, but the model has no token ", quote(text));
    source_[side].push_back(source_["vocab"][text]);
  }

  void read_post_processor(const Json& processor) {
    if (processor.is_null() || processor.at("type") == "ByteLevel") return;
    if (processor.at("type") == "Sequence") {
      for (const Json& part : processor.at("processors")) read_post_processor(part);
      return;
    }
    const auto is_text = [](const Json& piece) { return piece.contains("Sequence"); };
    if (processor.at("type") != "TemplateProcessing" || source_.contains("before") || source_.contains("after") ||
        std::ranges::count_if(processor.at("single"), is_text) != 1) {
      fail<IoError>("the post_processor ", processor.at("type"), " of tokenizer.json is not supported");
    }
    const char* side = "before";
    for (const Json& piece : processor.at("single")) {
      if (is_text(piece)) {
        side = "after";
        continue;
      }
      const auto name = piece.at("SpecialToken").at("id").get<std::string>();
      for (const Json& id : processor.at("special_tokens").at(name).at("ids")) source_[side].push_back(id);
    }
  }

  void read_generation() {
    const std::optional<std::string> text = read_generation_fields(folder_);
    if (!text) return;
    Json fields = Json::parse(*text);
    constexpr const char* kCleanUp = "clean_up_tokenization_spaces";
    const std::string forced = std::string(kCleanUp) + "_for_bpe_even_though_it_will_corrupt_output";
    if (is_set(config_, kCleanUp) && is_set(config_, forced.c_str())) fields[kCleanUp] = true;
    const Json usual{{"eos_token_id", Json::array({source_["vocab"].value(kEndOfText, -1)})}};
    const bool has_usual_end = std::ranges::count(source_["added"], Json(kEndOfText)) > 0;
    if (fields != usual || !has_usual_end) source_["generation"] = std::move(fields);
  }

  /// What changes no token, but belongs in an exported folder. GPT-2's is left out for the same fingerprints.
  void keep_for_export() {
    if (!source_.contains("rules") && (model_["model_type"].is_null() || model_["model_type"] == "gpt2")) return;
    source_["ordinary"] = ordinary_;
    for (const char* role : {"bos_token", "eos_token", "unk_token", "pad_token"}) {
      if (is_set(config_, role) && source_["vocab"].contains(content_of(config_[role]))) {
        source_["config"][role] = content_of(config_[role]);
      }
    }
    if (const fs::path file = folder_ / "chat_template.jinja"; fs::exists(file)) {
      config_["chat_template"] = read_text_file(file, kMaxFileBytes);
    }
    for (const char* field : {"chat_template", "model_max_length"}) {
      if (is_set(config_, field)) source_["config"][field] = config_[field];
    }
  }

  fs::path folder_;
  Json model_;   // config.json
  Json config_;  // tokenizer_config.json
  Json file_;    // tokenizer.json
  Class class_ = Class::Generic;
  bool as_gpt2_ = true;  // whether the class brings its own decoder, options of BPE and special tokens
  bool normalizes_ = false;
  std::vector<std::string> ordinary_;
  Json source_{{"type", "bpe"}, {"merges", Json::array()}, {"added", Json::array()}};
};

}  // namespace
}  // namespace detail

TokenizerPtr pretrained_tokenizer(const std::filesystem::path& folder) {
  try {
    return detail::make_bpe(detail::TokenizerFolder(folder).read());
  } catch (const std::exception& error) {
    detail::fail<IoError>("cannot read the tokenizer in ", detail::quote(folder.string()), ": ", error.what());
  }
}

}  // namespace tensordict
