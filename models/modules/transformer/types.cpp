// The registry's types for the Transformer and its parts.

#include <tensordict/core/support/message.h>
#include <tensordict/models/modules/builtin.h>
#include <tensordict/models/modules/transformer/blocks.h>
#include <tensordict/models/modules/transformer/fields.h>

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

// `prefix` starts the names of the fields. With `levels`, the input is of nodes, on paths of that length.
SequenceSizes read_sizes(const ModuleConfig& config, const Input& input, const std::string& prefix,
                         int64_t levels = 0) {
  Spec spec = config.input(input.position);
  if (levels > 0) spec.shape.insert(spec.shape.begin(), levels);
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

/// The rows of the fields that `read_sizes` reads.
Fields size_fields() {
  return {Field("vocab_size", "Of a sequence of tokens.").otherwise("the input's `classes`"),
          Field("features", "The width of a sequence of floats.").otherwise("inferred"),
          Field("context", "The greatest length. Decoding slides a window of this many tokens.")
              .otherwise("the input's length; for a forest, 256 levels")};
}

Fields whole_fields(Options& o) {
  return transformer_fields(o) + size_fields() +
         Fields{Field("source_vocab_size", "The same three for the encoder.").otherwise("the input's `classes`"),
                Field("source_features", "").otherwise("inferred"),
                Field("source_context", "").otherwise("the input's length")};
}

Fields sequence_embedding_fields(Options& o) {
  return embedding_fields(o) + common_fields(o) + size_fields() +
         Fields{Field("positions", o.positions, "For blocks with rotary positions, `none`.")
                    .choices("learned sinusoidal none")};
}

/// A block, or attention alone.
struct PartOptions {
  bool causal = false;
  Options options{};
  std::string positions = "none";
};

Fields part_fields(PartOptions& o) {
  return Fields{Field("causal", o.causal, "Whether a position sees only itself and earlier ones."),
                Field("width", "Of the first input and the output.").otherwise("inferred"),
                Field("positions", o.positions, "").choices("none rotary")} +
         attention_fields(o.options) + common_fields(o.options);
}

Fields block_fields(PartOptions& o) { return part_fields(o) + feed_forward_fields(o.options); }

void set_sizes(Options& options, const SequenceSizes& sizes) {
  options.vocab_size = sizes.vocab_size;
  options.features = sizes.features;
  options.context = sizes.context;
}

ModulePtr make_ancestor_transformer(const ModuleConfig& config, Options options) {
  const Keys in = config.in_keys({config.find_input("tokens") != nullptr ? "tokens" : "token"});
  if (in.empty() || in.size() > 2 || (in.size() == 2 && in[1] != Key("parent")) ||
      config.input_shape(0).size() != (at::isFloatingType(config.input(0).dtype) ? 1U : 0U)) {
    config.fail("in_keys",
                "attention to ancestors reads one entry, with a token or a vector for each node, and no mask");
  }
  set_sizes(options, read_sizes(config, {{in[0]}, 0}, "", config.get_count("context", options.context, 2)));
  return std::make_shared<Transformer>(
      options, TransformerKeys{.tokens = in[0], .output = read_output(config, config.out_keys({"logits"}))});
}

ModulePtr make_transformer(const ModuleConfig& config) {
  Options options = read_fields(config, whole_fields);
  if (options.attend == Options::Attend::Ancestors) return make_ancestor_transformer(config, options);
  const bool encodes = options.encoder_layers > 0;
  const bool decodes = options.decoder_layers > 0;
  if (!encodes && !decodes) return std::make_shared<Transformer>(options);  // which says what is missing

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
  if (config.get<std::string>("positions", "") == "rotary") {
    config.fail("positions", "attention applies rotary positions, so give them to the blocks, and none here");
  }
  Options options = read_fields(config, sequence_embedding_fields);
  set_sizes(options, read_sizes(config, input, ""));
  return std::make_shared<SequenceEmbedding>(options, input.keys, read_output(config, config.out_keys()));
}

// Also sets the positions, and the width, which is the first input's.
BlockWiring read_wiring(const ModuleConfig& config, std::size_t most_inputs, PartOptions& o) {
  const std::vector<Input> inputs = read_inputs(config, config.in_keys(), 1, most_inputs);
  for (const Input& input : inputs) {
    const Spec& spec = config.input(input.position);
    if (spec.shape.size() < 2 || !at::isFloatingType(spec.dtype)) {
      config.fail("in_keys",
                  quote_key(input.keys.values) + " must be floats [length, width], as sequence_embedding gives");
    }
  }
  o.options.width = config.input_width(0, "width");
  o.options.positions = o.positions == "rotary" ? Options::Positions::Rotary : Options::Positions::None;
  BlockWiring wiring{.input = inputs[0].keys, .causal = o.causal, .output = read_output(config, config.out_keys())};
  if (inputs.size() == 2) {
    wiring.memory = inputs[1].keys;
    wiring.memory_width = config.input_shape(inputs[1].position).back();
  }
  return wiring;
}

ModulePtr make_attention(const ModuleConfig& config) {
  PartOptions o = read_fields(config, part_fields);
  const BlockWiring wiring = read_wiring(config, 2, o);
  if (wiring.causal && wiring.memory) config.fail("causal", "attention to a second sequence cannot be causal");
  if (o.positions == "rotary" && wiring.memory) {
    config.fail("positions", "attention to a second sequence cannot have rotary positions");
  }
  return std::make_shared<MultiHeadAttention>(o.options, wiring);
}

template <bool kDecoder>
ModulePtr make_block(const ModuleConfig& config) {
  PartOptions o = read_fields(config, block_fields, {.causal = kDecoder});
  const BlockWiring wiring = read_wiring(config, kDecoder ? 2 : 1, o);
  return std::make_shared<TransformerBlock>(o.options, wiring);
}

}  // namespace

void register_transformer(Registry& registry) {
  registry.add_module(
      "transformer", make_transformer,
      {R"(A causal decoder, an encoder, or both. A sequence is integer tokens `[length]` or floats `[length, features]`, and
may be shorter when the model runs. In `in_keys`, any sequence may be followed by its mask: bool `[length]`, true at
real positions. Padding has no effect on the real positions' output. `out_keys` is `[logits]` unless given.

| Model | Set | `in_keys`, unless given |
|---|---|---|
| Decoder | nothing | `[tokens]` |
| Encoder-decoder | `encoder_layers` | `[source, source_mask, tokens]`; the mask only if it exists |
| Encoder | `encoder_layers`, and `decoder_layers: 0` | `[source, source_mask]`; likewise |
| Decoder of a forest | `attend: ancestors` | `[token]`, and `parent` unasked |

Llama's layout is `positions: rotary, norm: rms, gated: true, activation: silu, bias: false`. In C++ it is
`Transformer({.width = 32})` from `<tensordict/models/transformer.h>`, and `decode` generates from it. The next three
entries are its parts, which `configs/transformer_blocks.yaml` puts together.)",
       whole_fields,
       R"(inputs: {source: {shape: [20], classes: 50}, source_mask: {shape: [20], dtype: bool}, tokens: {shape: [10], classes: 30}}
model: {type: transformer, width: 32, encoder_layers: 2, decoder_layers: 2}
---
inputs: {past: {shape: [48, 5]}, plan: {shape: [12, 2]}}
model: {type: transformer, in_keys: [past, plan], out_keys: [forecast], width: 32, encoder_layers: 2, out_features: 1})"});
  registry.add_module(
      "sequence_embedding", make_embedding,
      {"Turns one sequence, with an optional mask, into floats `[length, width]` that carry their position.",
       sequence_embedding_fields,
       R"(inputs: {words: {shape: [20], classes: 50}, audio: {shape: [100, 13]}}
model:
  type: sequential
  modules:
    - {type: sequence_embedding, in_keys: [words], out_keys: [text], width: 32}
    - {type: sequence_embedding, in_keys: [audio], out_keys: [sound], width: 32, positions: sinusoidal})"});
  const char* const block =
      "Self-attention and a feed-forward layer on floats `[length, width]`, each with its norm and residual sum. A "
      "`decoder_block` may list a second sequence, of any width, and then attends to that too. A mask follows its "
      "sequence in `in_keys`. For `init_std`, a block counts as one layer. Put a `layer_norm` or an `rms_norm` after "
      "the last of a row of blocks that have `pre_norm`.";
  registry.add_module("encoder_block", make_block<false>, {block, block_fields});
  registry.add_module(
      "decoder_block", make_block<true>,
      {block,
       {block_fields, {.causal = true}},
       R"(inputs: {memory: {shape: [20, 16]}, mask: {shape: [20], dtype: bool}, hidden: {shape: [10, 32]}}
model:
  type: sequential
  modules:
    - {type: encoder_block, in_keys: [memory, mask], out_keys: [memory], repeat: 2}
    - {type: decoder_block, in_keys: [hidden, memory, mask], out_keys: [hidden], repeat: 2})"});
  registry.add_module(
      "attention", make_attention,
      {"Multi-head attention alone, with its projections: of a sequence of floats `[length, width]` to itself, or to a "
       "second one, which rules out `causal` and rotary positions. A mask follows its sequence in `in_keys`.",
       part_fields,
       R"(inputs: {query: {shape: [1, 32]}, objects: {shape: [12, 7]}, present: {shape: [12], dtype: bool}}
model: {type: attention, in_keys: [query, objects, present], out_keys: [summary], heads: 2})"});
}

}  // namespace tensordict::detail
