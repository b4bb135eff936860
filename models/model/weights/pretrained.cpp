#include <tensordict/core/io/files.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/model/weights/pretrained.h>

#include <ATen/ATen.h>

namespace tensordict::detail {
namespace {

namespace fs = std::filesystem;

// Like transformers, this believes the weights where config.json calls a head tied that is not.
bool has_own_head(const fs::path& folder, const Architecture& architecture) {
  if (!has_stored_weights(folder)) return false;
  const std::map<std::string, at::Tensor> stored = read_stored_weights(folder, body_prefix(architecture));
  if (architecture.model.at("decoder_layers").get<std::size_t>() > stored.size()) {
    fail<IoError>(quote(folder.string()), " holds fewer tensors than config.json has layers");
  }
  const auto head = stored.find(kTheirHead);
  const auto tokens = stored.find(weight_links(architecture).front().parts.front().name);
  return head != stored.end() && tokens != stored.end() &&
         !head->second.to(tokens->second.scalar_type()).equal(tokens->second);
}

Architecture architecture_in(const fs::path& folder) {
  const fs::path path = folder / "config.json";
  const std::string text = read_file(path, kMaxHeaderBytes);
  Architecture architecture;
  try {
    architecture = read_architecture(parse_json_object(text).value);
  } catch (const std::exception& error) {
    fail<IoError>(quote(path.string()), ": ", error.what());
  }
  if (architecture.model["tie_head"] == true) architecture.model["tie_head"] = !has_own_head(folder, architecture);
  return architecture;
}

// What older files hold beside the weights: the causal mask, and the rates of rotation.
bool is_stored_constant(const std::string& name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") || name.ends_with("rotary_emb.inv_freq");
}

void check_stored(const std::map<std::string, at::Tensor>& stored, const std::vector<WeightLink>& links,
                  const std::string& holder) {
  std::map<std::string, at::Tensor> left = stored;
  for (const WeightLink& link : links) {
    for (const auto& [name, sizes] : link.parts) {
      const auto entry = left.extract(name);
      if (entry.empty()) fail<IoError>(holder, " lacks ", quote(name), ", which config.json calls for");
      const at::Tensor& tensor = entry.mapped();
      if (!tensor.sizes().equals(sizes) || !tensor.is_floating_point() || tensor.element_size() < 2) {
        fail<IoError>(holder, " holds ", quote(name), " as ", tensor.scalar_type(), " ", tensor.sizes(),
                      ", and config.json calls for floats ", at::IntArrayRef(sizes));
      }
    }
  }
  for (const auto& entry : left) {
    if (entry.first == kTheirHead || is_stored_constant(entry.first)) continue;
    fail<IoError>(holder, " holds ", quote(entry.first), ", which config.json does not call for");
  }
}

at::Tensor join_parts(const WeightLink& link, const std::map<std::string, at::Tensor>& stored, bool mapped) {
  std::vector<at::Tensor> parts;
  parts.reserve(link.parts.size());
  for (const StoredPart& part : link.parts) parts.push_back(stored.at(part.name));
  // The table of positions widens the tokens to which it is added.
  const bool keeps_dtype =
      mapped && parts[0].dim() == 2 && parts[0].element_size() <= 4 && !link.name.ends_with("positions.weight");
  if (keeps_dtype && parts.size() == 1 && !link.transposed) return parts[0];
  at::Tensor whole = parts.size() == 1 ? parts[0] : at::cat(parts);
  if (link.transposed) whole = whole.t();
  at::Tensor own = whole.to(keeps_dtype ? whole.scalar_type() : at::kFloat, /*non_blocking=*/false,
                            /*copy=*/parts.size() == 1, at::MemoryFormat::Contiguous);
  std::ranges::for_each(parts, release_pages);
  return own;
}

}  // namespace

// One line, in flow style.
std::string pretrained_model_yaml(const fs::path& folder) {
  std::string yaml;
  const Architecture architecture = architecture_in(folder);
  for (const auto& field : architecture.model.items()) {
    const auto& value = field.value();
    yaml += (yaml.empty() ? "model: {" : ", ") + field.key() + ": " +
            (value.is_string() ? value.get<std::string>() : value.dump());
  }
  return yaml + "}\n";
}

TensorDict pretrained_weights(const fs::path& folder, bool mapped) {
  const Architecture architecture = architecture_in(folder);
  std::map<std::string, at::Tensor> stored = read_stored_weights(folder, body_prefix(architecture));
  const std::vector<WeightLink> links = weight_links(architecture);
  // Of two tied tensors, a file may keep either.
  if (architecture.model.at("tie_head") == true && stored.contains(kTheirHead)) {
    stored.emplace(links.front().parts.front().name, stored.at(kTheirHead));
  }
  check_stored(stored, links, quote(folder.string()));
  TensorDict state({}, {});
  for (const WeightLink& link : links) state.set(Key::from_dotted(link.name), join_parts(link, stored, mapped));
  if (architecture.is_gpt2 && state.contains("head")) {
    state.set({"head", "bias"}, at::zeros({architecture.model.at("vocab_size").get<int64_t>()}));
  }
  return state;
}

}  // namespace tensordict::detail
