// The registry's types for the Transformer and its parts.

#include <tensordict/core/support/message.h>
#include <tensordict/models/config/document.h>
#include <tensordict/models/modules/builtin.h>
#include <tensordict/models/modules/transformer/blocks.h>

#include <algorithm>
#include <limits>

namespace tensordict::detail {
namespace {

using Options = TransformerOptions;

struct Input {
  SequenceKeys keys;
  std::size_t position;
};

// in_keys lists from `least` to `most` sequences, each of which may be followed by its mask.
std::vector<Input> read_inputs(const ModuleConfig& config, const Keys& keys, std::size_t least, std::size_t most) {
  std::vector<Input> inputs;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    if (config.input(i).dtype != at::kBool) {
      inputs.push_back({{keys[i]}, i});
    } else if (inputs.empty() || inputs.back().keys.mask) {
      config.fail("in_keys", "the mask " + quote_key(keys[i]) + " must follow its sequence");
    } else {
      inputs.back().keys.mask = keys[i];
    }
  }
  if (inputs.size() < least || inputs.size() > most) {
    config.fail("in_keys", c10::str("in_keys must list ", least, least == most ? "" : c10::str(" or ", most),
                                    most == 1 ? " sequence" : " sequences",
                                    ", each with an optional bool mask after it, but lists ", inputs.size()));
  }
  return inputs;
}

Key read_output(const ModuleConfig& config, const Keys& keys) {
  if (keys.size() != 1) config.fail("out_keys", c10::str("out_keys must list one key, not ", keys.size()));
  return keys[0];
}

struct SequenceSizes {
  int64_t vocab_size = 0;
  int64_t features = 0;
  int64_t context = 0;
};

// `prefix` starts the names of the fields.
SequenceSizes read_sizes(const ModuleConfig& config, const Input& input, const std::string& prefix) {
  const Spec& spec = config.input(input.position);
  const std::string name = quote_key(input.keys.values);
  const bool vectors = at::isFloatingType(spec.dtype);
  if (spec.shape.size() < (vectors ? 2U : 1U)) {
    config.fail("in_keys", c10::str(name, " has shape ", at::IntArrayRef(spec.shape),
                                    ", but a sequence is integer tokens [length] or floats [length, features]"));
  }
  const auto at_least = [&](const std::string& field, int64_t needed) {
    if (!config.has(field) && needed < 1)
      config.fail(field, c10::str(field, " must be given, as ", name, " does not tell it"));
    const int64_t given = config.get_count(field, needed);
    if (given < needed) config.fail(field, c10::str(field, " is ", given, ", but ", name, " needs ", needed));
    return given;
  };
  SequenceSizes sizes{.context = at_least(prefix + "context", spec.shape[spec.shape.size() - (vectors ? 2 : 1)])};
  if (vectors) {
    sizes.features = config.input_width(input.position, prefix + "features");
  } else {
    sizes.vocab_size = at_least(prefix + "vocab_size", spec.classes);
  }
  return sizes;
}

void read_common(const Config& config, Options& options) {
  options.bias = config.get<bool>("bias", options.bias);
  options.dropout = config.get_within("dropout", options.dropout, 0, 0.99);
  options.init_std = config.get_within("init_std", options.init_std, 1e-9, 10);
}

void read_norm(const Config& config, Options& options) {
  options.norm = get_enum<Options::Norm>(config, "norm", {"layer", "rms"});
  options.norm_weights = config.get<bool>("norm_weights", options.norm_weights);
  options.norm_eps = config.get_within("norm_eps", options.norm_eps, 1e-30, 1);
}

void read_attention(const Config& config, Options& options) {
  options.heads = config.get_count("heads", options.heads);
  options.head_width = config.get_count("head_width", 0);
  if (options.head_width == 0 && options.width % options.heads != 0) {
    config.fail("heads", c10::str("heads (", options.heads, ") must divide the width (", options.width, ")"));
  }
  options.kv_heads = config.get_count("kv_heads", 0);
  if (options.kv_heads > 0 && options.heads % options.kv_heads != 0) {
    config.fail("kv_heads", c10::str("kv_heads (", options.kv_heads, ") must divide heads (", options.heads, ")"));
  }
  constexpr double kAny = std::numeric_limits<double>::max();
  options.rotary_base = config.get_within("rotary_base", options.rotary_base, 1, kAny);
  options.rotary_stretch = config.get_within("rotary_stretch", options.rotary_stretch, 1e-3, kAny);
  options.rotary_short_wave = config.get_within("rotary_short_wave", 0, 0, kAny);
  options.rotary_long_wave = config.get_within("rotary_long_wave", 0, 0, kAny);
  options.qk_norm = config.get<bool>("qk_norm", options.qk_norm);
  options.qkv_bias = config.get<bool>("qkv_bias", options.bias);
  options.attention_out_bias = config.get<bool>("attention_out_bias", options.bias);
  options.zero_init = config.get<bool>("zero_init", options.zero_init);
  read_norm(config, options);
}

void read_block(const Config& config, Options& options) {
  read_attention(config, options);
  options.hidden_width = config.get_count("hidden_width", 4 * options.width);
  options.pre_norm = config.get<bool>("pre_norm", options.pre_norm);
  options.activation =
      get_enum<Options::Activation>(config, "activation", {"gelu", "gelu_tanh", "relu", "silu", "squared_relu"});
  options.gated = config.get<bool>("gated", options.gated);
  options.feed_forward_bias = config.get<bool>("feed_forward_bias", options.bias);
}

void read_embedding(const Config& config, Options& options) {
  options.width = config.get_count("width", options.width);
  options.positions = get_enum<Options::Positions>(config, "positions", {"learned", "sinusoidal", "none", "rotary"});
  options.embedding_norm = config.get<bool>("embedding_norm", options.embedding_norm);
  options.embedding_std = config.get_within("embedding_std", options.init_std, 1e-9, 10);
}

void set_sizes(Options& options, const SequenceSizes& sizes) {
  options.vocab_size = sizes.vocab_size;
  options.features = sizes.features;
  options.context = sizes.context;
}

ModulePtr make_transformer(const ModuleConfig& config) {
  Options options;
  read_common(config, options);
  read_embedding(config, options);
  read_block(config, options);
  options.encoder_layers = get_depth(config, "encoder_layers", options.encoder_layers, 0);
  options.decoder_layers = get_depth(config, "decoder_layers", options.decoder_layers, 0);
  options.out_features = config.get_count("out_features", 0, 0);
  options.pool = get_enum<Options::Pool>(config, "pool", {"none", "last", "mean"});
  options.tie_head = config.get<bool>("tie_head", options.tie_head);
  options.attention_dropout = config.get_within("attention_dropout", options.dropout, 0, 0.99);
  options.embedding_dropout = config.get_within("embedding_dropout", options.dropout, 0, 0.99);
  const bool encodes = options.encoder_layers > 0;
  const bool decodes = options.decoder_layers > 0;
  if (!encodes && !decodes) config.fail("decoder_layers", "a Transformer needs encoder_layers, decoder_layers or both");

  TransformerKeys keys;
  Keys usual;
  if (encodes) usual.push_back(keys.source);
  if (encodes && config.find_input("source_mask") != nullptr) usual.emplace_back("source_mask");
  if (decodes) usual.push_back(keys.tokens);
  const std::size_t count = encodes && decodes ? 2 : 1;
  const std::vector<Input> inputs = read_inputs(config, config.in_keys(usual), count, count);
  keys.output = read_output(config, config.out_keys({keys.output}));
  if (encodes) {
    keys.source = inputs.front().keys.values;
    keys.source_mask = inputs.front().keys.mask;
    const SequenceSizes sizes = read_sizes(config, inputs.front(), "source_");
    options.source_vocab_size = sizes.vocab_size;
    options.source_features = sizes.features;
    options.source_context = sizes.context;
  }
  if (decodes) {
    keys.tokens = inputs.back().keys.values;
    keys.tokens_mask = inputs.back().keys.mask;
    set_sizes(options, read_sizes(config, inputs.back(), ""));
  }
  return std::make_shared<Transformer>(options, keys);
}

ModulePtr make_embedding(const ModuleConfig& config) {
  const Input input = read_inputs(config, config.in_keys(), 1, 1)[0];
  Options options;
  read_common(config, options);
  read_embedding(config, options);
  read_norm(config, options);
  if (options.positions == Options::Positions::Rotary) {
    config.fail("positions", "attention applies rotary positions, so give them to the blocks, and none here");
  }
  set_sizes(options, read_sizes(config, input, ""));
  return std::make_shared<SequenceEmbedding>(options, input.keys, read_output(config, config.out_keys()));
}

// Also sets the width, which is the first input's.
BlockWiring read_wiring(const ModuleConfig& config, std::size_t most_inputs, Options& options) {
  const std::vector<Input> inputs = read_inputs(config, config.in_keys(), 1, most_inputs);
  for (const Input& input : inputs) {
    const Spec& spec = config.input(input.position);
    if (spec.shape.size() < 2 || !at::isFloatingType(spec.dtype)) {
      config.fail("in_keys",
                  quote_key(input.keys.values) + " must be floats [length, width], as sequence_embedding gives");
    }
  }
  read_common(config, options);
  options.width = config.input_width(0, "width");
  const bool rotary = config.get_choice("positions", {"none", "rotary"}) == "rotary";
  options.positions = rotary ? Options::Positions::Rotary : Options::Positions::None;
  BlockWiring wiring{.input = inputs[0].keys, .output = read_output(config, config.out_keys())};
  if (inputs.size() == 2) {
    wiring.memory = inputs[1].keys;
    wiring.memory_width = config.input_shape(inputs[1].position).back();
  }
  return wiring;
}

ModulePtr make_attention(const ModuleConfig& config) {
  Options options;
  BlockWiring wiring = read_wiring(config, 2, options);
  read_attention(config, options);
  wiring.causal = config.get<bool>("causal", false);
  if (wiring.causal && wiring.memory) config.fail("causal", "attention to a second sequence cannot be causal");
  if (options.positions == Options::Positions::Rotary && wiring.memory) {
    config.fail("positions", "attention to a second sequence cannot have rotary positions");
  }
  return std::make_shared<MultiHeadAttention>(options, wiring);
}

ModulePtr make_block(const ModuleConfig& config, bool decoder) {
  Options options;
  BlockWiring wiring = read_wiring(config, decoder ? 2 : 1, options);
  read_block(config, options);
  wiring.causal = config.get<bool>("causal", decoder);
  return std::make_shared<TransformerBlock>(options, wiring);
}

}  // namespace

void register_transformer(Registry& registry) {
  registry.add_module("transformer", make_transformer)
      .add_module("sequence_embedding", make_embedding)
      .add_module("attention", make_attention)
      .add_module("encoder_block", [](const ModuleConfig& config) { return make_block(config, false); })
      .add_module("decoder_block", [](const ModuleConfig& config) { return make_block(config, true); });
}

}  // namespace tensordict::detail
