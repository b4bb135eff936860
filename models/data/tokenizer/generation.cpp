#include <tensordict/core/io/files.h>
#include <tensordict/core/io/json.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/data/tokenizer/generation.h>

#include <algorithm>
#include <array>

namespace tensordict::detail {
namespace {

enum class Bearing : std::uint8_t { Always, InSampling };

struct GenerationField {
  const char* name;
  const char* neutral;  // JSON for the value that has no effect, as null has none
  Bearing bearing = Bearing::Always;
};

// Every field that `generate` of transformers acts on for a decoder. The rest tune beams or speed, or shape its output.
constexpr std::array kGenerationFields = std::to_array<GenerationField>({
    {"eos_token_id", "null"},
    {"max_new_tokens", "null"},
    {"max_length", "null"},
    {"min_new_tokens", "null"},
    {"min_length", "0"},
    {"do_sample", "false"},
    {"repetition_penalty", "1"},
    {"no_repeat_ngram_size", "0"},
    {"temperature", "1", Bearing::InSampling},
    {"top_k", "null", Bearing::InSampling},
    {"top_p", "1", Bearing::InSampling},
    {"min_p", "0", Bearing::InSampling},
    {"top_h", "null", Bearing::InSampling},
    {"typical_p", "1", Bearing::InSampling},
    {"epsilon_cutoff", "0", Bearing::InSampling},
    {"eta_cutoff", "0", Bearing::InSampling},
    {"num_beams", "1"},
    {"num_return_sequences", "1"},
    {"penalty_alpha", "0"},
    {"dola_layers", "null"},
    {"constraints", "null"},
    {"force_words_ids", "null"},
    {"bad_words_ids", "[]"},
    {"sequence_bias", "[]"},
    {"suppress_tokens", "[]"},
    {"begin_suppress_tokens", "[]"},
    {"forced_bos_token_id", "null"},
    {"forced_eos_token_id", "null"},
    {"encoder_repetition_penalty", "1"},
    {"encoder_no_repeat_ngram_size", "0"},
    {"exponential_decay_length_penalty", "null"},
    {"guidance_scale", "1"},
    {"watermarking_config", "null"},
    {"token_healing", "false"},
    {"stop_strings", "[]"},
    {"max_time", "null"},
});

bool is_count(const Json& value) { return value.is_number_integer() && value.get<int64_t>() >= 0; }
bool is_positive(const Json& value) { return value.is_number() && value > 0; }

}  // namespace

std::optional<std::string> read_generation_fields(const std::filesystem::path& folder) {
  // As in transformers, the first stands in for all of the second.
  for (const char* name : {"generation_config.json", "config.json"}) {
    if (!std::filesystem::exists(folder / name)) continue;
    Json fields{{"eos_token_id", Json::array()}};
    try {
      Json file = parse_json_object(read_file(folder / name, kMaxHeaderBytes)).value;
      for (const GenerationField& field : kGenerationFields) {
        const Json& value = file[field.name];
        if (!value.is_null() && value != Json::parse(field.neutral)) fields[field.name] = value;
      }
    } catch (const Error& error) {
      fields[name] = repair_utf8(error.what());
    }
    if (Json& stops = fields["eos_token_id"]; !stops.is_array()) stops = Json::array({stops});
    return fields.dump();
  }
  return std::nullopt;
}

GenerationSettings parse_generation_fields(const std::string& json) {
  Json fields = parse_json_object(json).value;
  GenerationSettings settings;
  // A value that is not taken is left among the unsupported.
  const auto take = [&]<class T>(const char* name, T& into, bool (*is_valid)(const Json&)) {
    if (!fields.contains(name) || !is_valid(fields[name])) return false;
    if constexpr (std::is_same_v<T, std::optional<int64_t>>) {
      into = fields[name].template get<int64_t>();
    } else {
      into = fields[name].template get<T>();
    }
    return fields.erase(name) > 0;
  };
  const auto are_tokens = [](const Json& list) {
    return list.is_array() && std::ranges::all_of(list, [](const Json& id) { return id.is_number_integer(); });
  };
  if (!take("eos_token_id", settings.eos_token_id, are_tokens)) {
    fail<ConfigError>("the model's eos_token_id must be a token or a list of them, not ", fields["eos_token_id"]);
  }
  take("max_new_tokens", settings.max_new_tokens, is_count);
  take("max_length", settings.max_length, is_count);
  take("min_new_tokens", settings.min_new_tokens, is_count);
  take("min_length", settings.min_length, is_count);
  take("do_sample", settings.do_sample, [](const Json& value) { return value.is_boolean(); });
  take("temperature", settings.temperature, is_positive);
  constexpr int64_t kTopKOfTransformers = 50;
  if (!take("top_k", settings.top_k, is_count) && settings.do_sample) settings.top_k = kTopKOfTransformers;
  take("top_p", settings.top_p, [](const Json& value) { return value.is_number() && value >= 0 && value <= 1; });
  take("repetition_penalty", settings.repetition_penalty, is_positive);
  take("no_repeat_ngram_size", settings.no_repeat_ngram_size, is_count);

  for (const auto& entry : fields.items()) {
    const bool in_sampling = std::ranges::any_of(kGenerationFields, [&](const GenerationField& field) {
      return entry.key() == field.name && field.bearing == Bearing::InSampling;
    });
    (in_sampling ? settings.unsupported_in_sampling : settings.unsupported)
        .push_back(entry.key() + ": " + entry.value().dump());
  }
  return settings;
}

}  // namespace tensordict::detail
