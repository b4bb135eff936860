#include <tensordict/core/support/message.h>
#include <tensordict/models/model/weights/pretrained.h>
#include <tensordict/models/modules/transformer/layers.h>

#include <array>
#include <cmath>
#include <map>

namespace tensordict::detail {
namespace {

using Section = nlohmann::ordered_json;
using ActivationKind = TransformerOptions::Activation;

struct ActivationName {
  const char* theirs;
  const char* ours;
  ActivationKind kind;
};

// The first of a kind is the one that is written.
constexpr std::array kActivationNames = std::to_array<ActivationName>({
    {"gelu_new", "gelu_tanh", ActivationKind::GeluTanh},
    {"gelu_pytorch_tanh", "gelu_tanh", ActivationKind::GeluTanh},
    {"gelu_python_tanh", "gelu_tanh", ActivationKind::GeluTanh},
    {"gelu_fast", "gelu_tanh", ActivationKind::GeluTanh},
    {"gelu_accurate", "gelu_tanh", ActivationKind::GeluTanh},
    {"gelu", "gelu", ActivationKind::Gelu},
    {"gelu_python", "gelu", ActivationKind::Gelu},
    {"relu", "relu", ActivationKind::Relu},
    {"relu2", "squared_relu", ActivationKind::SquaredRelu},
    {"silu", "silu", ActivationKind::Silu},
    {"swish", "silu", ActivationKind::Silu},
});

/// An object of config.json. Each `fallback` is the default of transformers' class.
class ConfigFields {
 public:
  explicit ConfigFields(Json fields) : fields_(std::move(fields)) {}

  Json operator[](const char* field) const { return fields_.value(field, Json()); }
  [[noreturn]] void refuse(const char* field) const { fail<IoError>(field, ": ", (*this)[field], " is not supported"); }
  void require(const char* field, const Json& usual) const {
    if (fields_.value(field, usual) != usual) refuse(field);
  }

  int64_t count(const char* field, int64_t fallback) const {
    return get(field, fallback,
               [](const Json& value) { return value.is_number_integer() && value >= 1 && value <= 1 << 24; });
  }
  /// Without a fallback it must be there, and positive.
  double number(const char* field, std::optional<double> fallback = std::nullopt) const {
    const double found = get(field, fallback.value_or(0), [](const Json& value) { return value.is_number(); });
    if (!fallback && found <= 0) fail<IoError>(field, " cannot be ", (*this)[field]);
    return found;
  }
  bool flag(const char* field, bool fallback) const {
    return get(field, fallback, [](const Json& value) { return value.is_boolean(); });
  }
  std::string activation(const char* field, const char* fallback) const {
    for (const ActivationName& name : kActivationNames) {
      if (fields_.value(field, Json(fallback)) == name.theirs) return name.ours;
    }
    refuse(field);
  }

 private:
  template <class T, class IsValid>
  T get(const char* field, T fallback, const IsValid& is_valid) const {
    const Json value = (*this)[field];
    if (value.is_null()) return fallback;
    if (!is_valid(value)) fail<IoError>(field, " cannot be ", value);
    return value.get<T>();
  }

  Json fields_;
};

Section read_gpt2(Json fields) {
  // GPT2Config takes these other names too, and lets them win.
  for (const auto& [alias, field] : {std::pair{"hidden_size", "n_embd"},
                                     {"max_position_embeddings", "n_positions"},
                                     {"num_attention_heads", "n_head"},
                                     {"num_hidden_layers", "n_layer"}}) {
    if (fields.contains(alias)) fields[field] = fields[alias];
  }
  const ConfigFields config(std::move(fields));
  config.require("scale_attn_weights", true);
  config.require("scale_attn_by_inverse_layer_idx", false);
  config.require("add_cross_attention", false);
  const int64_t width = config.count("n_embd", 768);
  Section model{{"type", "transformer"},
                {"width", width},
                {"heads", config.count("n_head", 12)},
                {"decoder_layers", config.count("n_layer", 12)},
                {"hidden_width", config.count("n_inner", 4 * width)},
                {"vocab_size", config.count("vocab_size", 50257)},
                {"context", config.count("n_positions", 1024)},
                {"tie_head", config.flag("tie_word_embeddings", true)},
                {"activation", config.activation("activation_function", "gelu_new")},
                {"dropout", config.number("resid_pdrop", 0.1)},
                {"norm_eps", config.number("layer_norm_epsilon", 1e-5)}};
  for (const auto& [theirs, ours] :
       {std::pair{"attn_pdrop", "attention_dropout"}, {"embd_pdrop", "embedding_dropout"}}) {
    if (const double rate = config.number(theirs, 0.1); model["dropout"] != rate) model[ours] = rate;
  }
  return model;
}

// transformers 4 wrote rope_theta and rope_scaling, and 5 writes rope_parameters.
void read_rotation(const ConfigFields& config, Section& model) {
  const char* field = config["rope_scaling"].empty() ? "rope_parameters" : "rope_scaling";
  const Json given = config[field].is_null() ? Json::object() : config[field];
  if (!given.is_object() || std::ranges::any_of(given, &Json::is_structured)) config.refuse(field);
  const ConfigFields rope(given);
  for (const ConfigFields* holder : {&config, &rope}) {
    if (holder->number("partial_rotary_factor", 1) != 1) holder->refuse("partial_rotary_factor");
  }
  config.require("rope_interleaved", false);
  model["rotary_base"] = rope.number("rope_theta", config.number("rope_theta", 10000));
  const Json type = given.value("rope_type", given.value("type", Json("default")));
  if (type == "default") return;
  if (type != "linear" && type != "llama3") fail<IoError>(field, ": the rope_type ", type, " is not supported");
  model["rotary_stretch"] = rope.number("factor");
  if (type == "linear") return;
  constexpr const char* kOriginal = "original_max_position_embeddings";
  const double original = config.number(kOriginal, rope.number(kOriginal, model["context"].get<double>()));
  model["rotary_short_wave"] = original / rope.number("high_freq_factor");
  model["rotary_long_wave"] = original / rope.number("low_freq_factor");
}

void refuse_windows(const ConfigFields& config, bool is_qwen2, int64_t layers) {
  config.require("attention_chunk_size", nullptr);
  // Llama's layers know of no window, but transformers' cache would keep to it.
  if (!is_qwen2) config.require("sliding_window", nullptr);
  const Json kinds = config["layer_types"];
  if (std::ranges::any_of(kinds, [](const Json& kind) { return kind != "full_attention"; }))
    config.refuse("layer_types");
  if (is_qwen2 && kinds.is_null() && config.number("max_window_layers", 28) < static_cast<double>(layers)) {
    config.require("use_sliding_window", false);
  }
}

Section read_llama(const Json& fields, bool is_qwen2) {
  const ConfigFields config(fields);
  const int64_t width = config.count("hidden_size", 4096);
  const int64_t heads = config.count("num_attention_heads", 32);
  const int64_t layers = config.count("num_hidden_layers", 32);
  refuse_windows(config, is_qwen2, layers);
  const bool attention_bias = !is_qwen2 && config.flag("attention_bias", false);
  const int64_t usual_kv_heads = is_qwen2 && !fields.contains("num_key_value_heads") ? 32 : heads;
  Section model{{"type", "transformer"},
                {"width", width},
                {"heads", heads},
                {"kv_heads", config.count("num_key_value_heads", usual_kv_heads)},
                {"head_width", config.count("head_dim", width / heads)},
                {"decoder_layers", layers},
                {"hidden_width", config.count("intermediate_size", is_qwen2 ? 22016 : 11008)},
                {"vocab_size", config.count("vocab_size", is_qwen2 ? 151936 : 32000)},
                {"context", config.count("max_position_embeddings", is_qwen2 ? 32768 : 2048)},
                {"tie_head", config.flag("tie_word_embeddings", false)},
                {"activation", config.activation("hidden_act", "silu")},
                {"gated", true},
                {"norm", "rms"},
                {"norm_eps", config.number("rms_norm_eps", 1e-6)},
                {"bias", false},
                {"qkv_bias", is_qwen2 || attention_bias},
                {"attention_out_bias", attention_bias},
                {"feed_forward_bias", !is_qwen2 && config.flag("mlp_bias", false)},
                {"attention_dropout", config.number("attention_dropout", 0)},
                {"positions", "rotary"}};
  read_rotation(config, model);
  return model;
}

void need_options(const char* layout, std::initializer_list<std::pair<bool, const char*>> needs) {
  std::vector<std::string> unmet;
  for (const auto& [holds, need] : needs) {
    if (!holds) unmet.emplace_back(need);
  }
  if (!unmet.empty()) fail<ConfigError>(layout, " needs ", c10::Join("; ", unmet));
}

const char* their_activation(const TransformerOptions& options) {
  return std::ranges::find(kActivationNames, options.activation, &ActivationName::kind)->theirs;
}

Json write_gpt2(const TransformerOptions& options) {
  need_options("with learned positions, the layout is GPT-2's, which",
               {{options.norm == TransformerOptions::Norm::Layer, "norm: layer"},
                {!options.gated, "gated: false"},
                {kv_heads_of(options) == options.heads, "as many kv_heads as heads"},
                {head_width_of(options) * options.heads == options.width, "a head_width of width / heads"}});
  return {{"model_type", "gpt2"},
          {"architectures", Json::array({"GPT2LMHeadModel"})},
          {"n_embd", options.width},
          {"n_head", options.heads},
          {"n_layer", options.decoder_layers},
          {"n_inner", hidden_width_of(options)},
          {"n_positions", options.context},
          {"activation_function", their_activation(options)},
          {"layer_norm_epsilon", options.norm_eps},
          {"resid_pdrop", options.dropout},
          {"attn_pdrop", options.attention_dropout.value_or(options.dropout)},
          {"embd_pdrop", options.embedding_dropout.value_or(options.dropout)}};
}

Json write_llama(const TransformerOptions& options, bool may_be_qwen2) {
  need_options("with rotary positions, the layout is Llama's, which",
               {{options.norm == TransformerOptions::Norm::Rms, "norm: rms"},
                {options.gated, "gated: true"},
                {options.width % options.heads == 0, "heads that divide the width"}});
  // The older form of the rotation's fields, which every version of transformers reads.
  Json config{{"hidden_size", options.width},
              {"num_attention_heads", options.heads},
              {"num_key_value_heads", kv_heads_of(options)},
              {"head_dim", head_width_of(options)},
              {"num_hidden_layers", options.decoder_layers},
              {"intermediate_size", hidden_width_of(options)},
              {"max_position_embeddings", options.context},
              {"hidden_act", their_activation(options)},
              {"rms_norm_eps", options.norm_eps},
              {"attention_dropout", options.attention_dropout.value_or(options.dropout)},
              {"rope_theta", options.rotary_base}};
  if (options.rotary_long_wave > 0) {
    const double original = std::ceil(options.rotary_long_wave);
    config["rope_scaling"] = {{"rope_type", "llama3"},
                              {"factor", options.rotary_stretch},
                              {"original_max_position_embeddings", std::llround(original)},
                              {"low_freq_factor", original / options.rotary_long_wave},
                              {"high_freq_factor", original / options.rotary_short_wave}};
  } else if (options.rotary_stretch != 1) {
    config["rope_scaling"] = {{"rope_type", "linear"}, {"factor", options.rotary_stretch}};
  }
  const bool qkv_bias = options.qkv_bias.value_or(options.bias);
  const bool out_bias = options.attention_out_bias.value_or(options.bias);
  const bool mlp_bias = options.feed_forward_bias.value_or(options.bias);
  const bool is_qwen2 = may_be_qwen2 && qkv_bias && !out_bias && !mlp_bias;
  config["model_type"] = is_qwen2 ? "qwen2" : "llama";
  config["architectures"].push_back(is_qwen2 ? "Qwen2ForCausalLM" : "LlamaForCausalLM");
  if (!is_qwen2) config.update({{"attention_bias", qkv_bias || out_bias}, {"mlp_bias", mlp_bias}});
  return config;
}

}  // namespace

Architecture read_architecture(Json config) {
  const Json type = config["model_type"];
  if (type != "gpt2" && type != "llama" && type != "qwen2") {
    fail<IoError>("model_type is ", type, R"(, but only "gpt2", "llama" and "qwen2" can be loaded)");
  }
  const ConfigFields common(config);
  common.require("is_causal", true);
  common.require("is_encoder_decoder", false);
  common.require("per_layer_config", nullptr);
  common.require("quantization_config", nullptr);
  common.require("transformers_weights", "model.safetensors");
  if (type == "gpt2") return {true, read_gpt2(std::move(config))};
  return {false, read_llama(config, type == "qwen2")};
}

Json write_architecture(const TransformerOptions& options, bool may_be_qwen2) {
  using Positions = TransformerOptions::Positions;
  const bool learned = options.positions == Positions::Learned;
  const bool gives_logits = options.out_features == 0 || options.out_features == options.vocab_size;
  need_options("a GPT-2 or Llama layout",
               {{options.encoder_layers == 0, "encoder_layers: 0"},
                {options.features == 0, "tokens as its input"},
                {gives_logits, "out_features: 0"},
                {options.pool == TransformerOptions::Pool::None, "pool: none"},
                {learned || options.positions == Positions::Rotary, "positions: learned or rotary"},
                {options.pre_norm, "pre_norm: true"},
                {!options.qk_norm, "qk_norm: false"},
                {!options.embedding_norm, "embedding_norm: false"}});
  Json config = learned ? write_gpt2(options) : write_llama(options, may_be_qwen2);
  config["vocab_size"] = options.vocab_size;
  config["tie_word_embeddings"] = options.tie_head;
  return config;
}

}  // namespace tensordict::detail
