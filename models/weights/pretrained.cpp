#include <tensordict/core/io.h>
#include <tensordict/core/io/files.h>
#include <tensordict/core/io/json.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/weights/pretrained.h>

#include <ATen/ATen.h>

#include <array>
#include <map>

namespace tensordict::detail {
namespace {

namespace fs = std::filesystem;

std::map<std::string, at::Tensor> read_gpt2_weights(const fs::path& path) {
  std::map<std::string, at::Tensor> stored;
  for (const auto& [key, value] : load(path).items(Scope::Leaves)) {
    // GPT2LMHeadModel writes this prefix and GPT2Model does not.
    constexpr std::string_view kPrefix = "transformer.";
    const std::string name = key.str();
    stored[name.starts_with(kPrefix) ? name.substr(kPrefix.size()) : name] = value.tensor();
  }
  return stored;
}

// Like transformers, this believes the weights where config.json calls a head tied that is not.
bool has_own_head(const fs::path& folder) {
  if (!fs::exists(folder / "model.safetensors")) return false;
  const std::map<std::string, at::Tensor> stored = read_gpt2_weights(folder / "model.safetensors");
  const auto head = stored.find("lm_head.weight");
  const auto tokens = stored.find("wte.weight");
  return head != stored.end() && tokens != stored.end() &&
         !head->second.to(tokens->second.scalar_type()).equal(tokens->second);
}

// The `model` section for the folder. A field that config.json leaves out has the default of GPT2Config.
nlohmann::ordered_json read_architecture(const fs::path& folder) {
  const fs::path path = folder / "config.json";
  const std::string text = read_file(path, kMaxHeaderBytes);
  const bool own_head = has_own_head(folder);
  try {
    Json config = parse_json_object(text).value;
    if (config["model_type"] != "gpt2")
      fail<IoError>("model_type is ", config["model_type"], ", but only \"gpt2\" can be loaded");
    const std::map<std::string, Json> fixed{
        {"scale_attn_weights", true},     {"scale_attn_by_inverse_layer_idx", false},
        {"add_cross_attention", false},   {"is_causal", true},
        {"is_encoder_decoder", false},    {"per_layer_config", nullptr},
        {"quantization_config", nullptr}, {"transformers_weights", "model.safetensors"}};
    for (const auto& [field, usual] : fixed) {
      if (config.value(field, usual) != usual) fail<IoError>(field, ": ", config[field], " is not supported");
    }
    // GPT2Config takes these other names too, and lets them win.
    for (const auto& [alias, field] : {std::pair{"hidden_size", "n_embd"},
                                       {"max_position_embeddings", "n_positions"},
                                       {"num_attention_heads", "n_head"},
                                       {"num_hidden_layers", "n_layer"}}) {
      if (config.contains(alias)) config[field] = config[alias];
    }
    const std::map<std::string, std::string> activations{{"gelu_new", "gelu_tanh"},
                                                         {"gelu_pytorch_tanh", "gelu_tanh"},
                                                         {"gelu_python_tanh", "gelu_tanh"},
                                                         {"gelu_fast", "gelu_tanh"},
                                                         {"gelu_accurate", "gelu_tanh"},
                                                         {"gelu", "gelu"},
                                                         {"gelu_python", "gelu"},
                                                         {"relu", "relu"},
                                                         {"silu", "silu"},
                                                         {"swish", "silu"}};
    const std::string activation = config.value("activation_function", "gelu_new");
    if (!activations.contains(activation))
      fail<IoError>("activation_function: ", quote(activation), " is not supported");
    const auto count = [&](const char* field, int64_t fallback) {
      const Json& value = config[field];
      if (value.is_null()) return fallback;
      if (!value.is_number_integer() || value < 1 || value > (1 << 24)) fail<IoError>(field, " cannot be ", value);
      return value.get<int64_t>();
    };
    const int64_t width = count("n_embd", 768);
    nlohmann::ordered_json model{{"type", "transformer"},
                                 {"width", width},
                                 {"heads", count("n_head", 12)},
                                 {"decoder_layers", count("n_layer", 12)},
                                 {"hidden_width", count("n_inner", 4 * width)},
                                 {"vocab_size", count("vocab_size", 50257)},
                                 {"context", count("n_positions", 1024)},
                                 {"tie_head", config.value("tie_word_embeddings", true) && !own_head},
                                 {"activation", activations.at(activation)},
                                 {"dropout", config.value("resid_pdrop", 0.1)},
                                 {"norm_eps", config.value("layer_norm_epsilon", 1e-5)}};
    for (const auto& [theirs, ours] :
         {std::pair{"attn_pdrop", "attention_dropout"}, {"embd_pdrop", "embedding_dropout"}}) {
      if (const double rate = config.value(theirs, 0.1); model["dropout"] != rate) model[ours] = rate;
    }
    return model;
  } catch (const std::exception& error) {
    fail<IoError>(quote(path.string()), ": ", error.what());
  }
}

// GPT-2's name for each layer of a block, and ours.
constexpr std::array<std::pair<const char*, const char*>, 6> kBlockLayers{{{"ln_1", "attention_norm"},
                                                                           {"attn.c_attn", "attention.qkv"},
                                                                           {"attn.c_proj", "attention.out"},
                                                                           {"ln_2", "feed_forward_norm"},
                                                                           {"mlp.c_fc", "feed_forward.up"},
                                                                           {"mlp.c_proj", "feed_forward.down"}}};

}  // namespace

// One line, in flow style.
std::string pretrained_model_yaml(const fs::path& folder) {
  std::string yaml;
  const nlohmann::ordered_json model = read_architecture(folder);
  for (const auto& field : model.items()) {
    const auto& value = field.value();
    yaml += (yaml.empty() ? "model: {" : ", ") + field.key() + ": " +
            (value.is_string() ? value.get<std::string>() : value.dump());
  }
  return yaml + "}\n";
}

TensorDict pretrained_weights(const fs::path& folder) {
  const nlohmann::ordered_json model = read_architecture(folder);
  const fs::path path = folder / "model.safetensors";
  if (!fs::exists(path)) {
    fail<IoError>(quote(folder.string()), " has no model.safetensors; pickled and sharded weights are not read");
  }
  std::map<std::string, at::Tensor> stored = read_gpt2_weights(path);
  const auto take = [&](const std::string& name) {
    auto entry = stored.extract(name);
    if (entry.empty()) fail<IoError>(quote(path.string()), " lacks ", quote(name), ", which config.json calls for");
    return entry.mapped();
  };

  TensorDict state({}, {});
  const auto put = [&](const std::string& name, const at::Tensor& value) { state.set(Key::from_dotted(name), value); };
  const auto move_layer = [&](const std::string& theirs, const std::string& ours) {
    // GPT-2 keeps its matrices as [in, out].
    put(ours + ".weight", take(theirs + ".weight").t());
    put(ours + ".bias", take(theirs + ".bias"));
  };
  put("decoder.embedding.tokens.weight", take("wte.weight"));
  put("decoder.embedding.positions.weight", take("wpe.weight"));
  for (int64_t i = 0; i < model.at("decoder_layers").get<int64_t>(); ++i) {
    for (const auto& [theirs, ours] : kBlockLayers)
      move_layer(c10::str("h.", i, '.', theirs), c10::str("decoder.", i, '.', ours));
    // Older files hold the causal mask.
    stored.erase(c10::str("h.", i, ".attn.bias"));
    stored.erase(c10::str("h.", i, ".attn.masked_bias"));
  }
  move_layer("ln_f", "decoder.norm");
  if (!model.at("tie_head").get<bool>()) {
    put("head.weight", take("lm_head.weight"));
    put("head.bias", at::zeros({model.at("vocab_size").get<int64_t>()}));
  }
  stored.erase("lm_head.weight");
  if (!stored.empty()) {
    fail<IoError>(quote(path.string()), " holds ", quote(stored.begin()->first),
                  ", which config.json does not call for");
  }
  return state;
}

}  // namespace tensordict::detail
