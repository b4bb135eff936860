#include <tensordict/models/model/weights/pretrained.h>

namespace tensordict::detail {
namespace {

class LinkList {
 public:
  explicit LinkList(const Architecture& architecture) : is_gpt2_(architecture.is_gpt2), model_(architecture.model) {}

  std::vector<WeightLink> list() && {
    add("decoder.embedding.tokens.weight", is_gpt2_ ? "wte.weight" : "embed_tokens.weight",
        {size("vocab_size"), width_});
    if (is_gpt2_) add("decoder.embedding.positions.weight", "wpe.weight", {size("context"), width_});
    for (int64_t i = 0; i < size("decoder_layers"); ++i) {
      const std::string ours = c10::str("decoder.", i, '.');
      is_gpt2_ ? add_gpt2_block(ours, c10::str("h.", i, '.')) : add_llama_block(ours, c10::str("layers.", i, '.'));
    }
    add_norm("decoder.norm", is_gpt2_ ? "ln_f" : "norm");
    if (!model_.at("tie_head").get<bool>()) add("head.weight", kTheirHead, {size("vocab_size"), width_});
    return std::move(links_);
  }

 private:
  int64_t size(const char* field) const { return model_.at(field).get<int64_t>(); }

  void add(const std::string& ours, const std::string& theirs, const std::vector<int64_t>& sizes) {
    links_.push_back({ours, {StoredPart{theirs, sizes}}});
  }

  void add_norm(const std::string& ours, const std::string& theirs) {
    add(ours + ".weight", theirs + ".weight", {width_});
    if (is_gpt2_) add(ours + ".bias", theirs + ".bias", {width_});
  }

  // Each of `theirs` has its number of outputs. GPT-2 keeps its matrices as [in, out].
  void add_linear(const std::string& ours, int64_t inputs, bool has_bias,
                  std::initializer_list<std::pair<std::string, int64_t>> theirs) {
    WeightLink weight{ours + ".weight", {}, is_gpt2_};
    WeightLink bias{ours + ".bias", {}};
    for (const auto& [name, outputs] : theirs) {
      weight.parts.push_back({name + ".weight", {is_gpt2_ ? inputs : outputs, is_gpt2_ ? outputs : inputs}});
      bias.parts.push_back({name + ".bias", {outputs}});
    }
    links_.push_back(std::move(weight));
    if (has_bias) links_.push_back(std::move(bias));
  }

  void add_gpt2_block(const std::string& ours, const std::string& theirs) {
    add_norm(ours + "attention_norm", theirs + "ln_1");
    add_linear(ours + "attention.qkv", width_, true, {{theirs + "attn.c_attn", 3 * width_}});
    add_linear(ours + "attention.out", width_, true, {{theirs + "attn.c_proj", width_}});
    add_norm(ours + "feed_forward_norm", theirs + "ln_2");
    add_linear(ours + "feed_forward.up", width_, true, {{theirs + "mlp.c_fc", hidden_}});
    add_linear(ours + "feed_forward.down", hidden_, true, {{theirs + "mlp.c_proj", width_}});
  }

  void add_llama_block(const std::string& ours, const std::string& theirs) {
    const auto has = [&](const char* bias) { return model_.at(bias).get<bool>(); };
    const int64_t queries = size("heads") * size("head_width");
    const int64_t keys = size("kv_heads") * size("head_width");
    const std::string attention = theirs + "self_attn.";
    add_norm(ours + "attention_norm", theirs + "input_layernorm");
    add_linear(ours + "attention.qkv", width_, has("qkv_bias"),
               {{attention + "q_proj", queries}, {attention + "k_proj", keys}, {attention + "v_proj", keys}});
    add_linear(ours + "attention.out", queries, has("attention_out_bias"), {{attention + "o_proj", width_}});
    add_norm(ours + "feed_forward_norm", theirs + "post_attention_layernorm");
    add_linear(ours + "feed_forward.gate", width_, has("feed_forward_bias"), {{theirs + "mlp.gate_proj", hidden_}});
    add_linear(ours + "feed_forward.up", width_, has("feed_forward_bias"), {{theirs + "mlp.up_proj", hidden_}});
    add_linear(ours + "feed_forward.down", hidden_, has("feed_forward_bias"), {{theirs + "mlp.down_proj", width_}});
  }

  bool is_gpt2_;
  nlohmann::ordered_json model_;
  int64_t width_ = size("width");
  int64_t hidden_ = size("hidden_width");
  std::vector<WeightLink> links_;
};

}  // namespace

std::vector<WeightLink> weight_links(const Architecture& architecture) { return LinkList(architecture).list(); }

}  // namespace tensordict::detail
