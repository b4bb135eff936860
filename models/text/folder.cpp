// Reads the tokenizer of a Hugging Face folder, by the rules of transformers' AutoTokenizer.

#include <tensordict/core/io/files.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/support/encoding.h>
#include <tensordict/models/text/bpe.h>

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
    as_gpt2_ = is_gpt2_class() || !has_file;
    has_file ? read_file_model() : read_vocab_and_merges();
    if (as_gpt2_) source_["prefix_space"] = is_set(config_, "add_prefix_space");
    read_added_tokens();
    read_special_tokens();
    if (has_file) {
      read_post_processor(file_["post_processor"]);
    } else {
      surround_with("bos_token", "before");
      surround_with("eos_token", "after");
    }
    read_generation();
    return std::move(source_);
  }

 private:
  /// GPT-2's class takes only the vocabulary, the merges and the post-processor from tokenizer.json, and the generic
  /// class all of it.
  bool is_gpt2_class() {
    const Json& given = is_set(config_, "tokenizer_class") ? config_["tokenizer_class"] : model_["tokenizer_class"];
    if (given.is_null()) return model_["model_type"] == "gpt2";
    auto name = given.get<std::string>();
    if (name.ends_with("Fast")) name.resize(name.size() - 4);
    if (name == "GPT2Tokenizer" || name == "CodeGenTokenizer") return true;
    if (name == "PreTrainedTokenizer" || name == "TokenizersBackend") return false;
    fail<IoError>("tokenizer_class: ", given, " is not supported");
  }

  void read_file_model() {
    const auto require = [](bool holds, const char* field) {
      if (!holds) fail<IoError>("tokenizer.json is not GPT-2's byte-level BPE: its ", field, " is not supported");
    };
    const Json& splitter = file_["pre_tokenizer"];
    Json& model = file_.at("model");
    require(splitter.is_object() && splitter.value("type", "") == "ByteLevel" && splitter.value("use_regex", true),
            "pre_tokenizer");
    require(file_["normalizer"].is_null(), "normalizer");
    require(model.value("type", "BPE") == "BPE", "model");
    if (!as_gpt2_) {
      require(file_["decoder"].is_null() || file_["decoder"]["type"] == "ByteLevel", "decoder");
      for (const char* field : {"dropout", "continuing_subword_prefix", "end_of_word_suffix", "ignore_merges"}) {
        require(!is_set(model, field), field);
      }
    }
    source_["prefix_space"] = splitter.value("add_prefix_space", false);
    source_["vocab"] = std::move(model.at("vocab"));
    source_["merges"] = std::move(model.at("merges"));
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
    for (const char* role : {"bos_token", "eos_token", "unk_token"}) {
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

  fs::path folder_;
  Json model_;   // config.json
  Json config_;  // tokenizer_config.json
  Json file_;    // tokenizer.json
  bool as_gpt2_ = true;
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
