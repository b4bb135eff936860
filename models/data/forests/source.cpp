// The data type `forest`: the trees of a stored forest.

#include <tensordict/core/support/dtype.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/data/fingerprint.h>
#include <tensordict/models/data/forests/source.h>
#include <tensordict/models/data/held_out.h>
#include <tensordict/models/data/sources.h>
#include <tensordict/models/data/stored.h>

#include <ATen/ATen.h>

namespace tensordict {
namespace detail {
namespace {

TensorDict completed_forest(const std::string& name, const TensorDict& given) {
  const std::vector<int64_t> parents = read_parents(name, given);
  TensorDict forest = given.detach().cpu().copy();
  if (!forest.contains("position")) forest.set("position", sibling_positions(parents));
  if (!forest.contains("labelled")) forest.set("labelled", at::ones({forest.size(0)}, at::kBool));
  if (const at::Tensor labelled = forest.get("labelled"); labelled.scalar_type() != at::kBool || labelled.dim() != 1) {
    fail<TypeError>(name, ": \"labelled\" must be one bool for each node, not ", dtype_name(labelled.scalar_type()),
                    " ", labelled.sizes());
  }
  return forest;
}

/// Integers that are never negative may be tokens or labels. What an unlabelled node has for a label does not matter.
Specs specs_of_forest(const TensorDict& forest) {
  Specs specs;
  for (const auto& [key, value] : forest.items(Scope::Tensors)) {
    const at::Tensor values = key == Key("label") ? value.tensor().index({forest.get("labelled")}) : value.tensor();
    Spec& spec = specs[key] = {values.sizes().slice(1).vec(), values.scalar_type()};
    if (spec.dtype != at::kLong || values.numel() == 0 || values.min().item<int64_t>() < 0) continue;
    spec.classes = std::min(values.max().item<int64_t>(), INT64_MAX - 1) + 1;
  }
  return specs;
}

}  // namespace

ForestSource::ForestSource(const std::string& name, const TensorDict& forest, const DataOptions& options,
                           const DataConfig* config)
    : trees_(name, completed_forest(name, forest)),
      specs_(specs_of_forest(trees_.forest())),
      judged_(config != nullptr ? read_judged(*config, specs_) : std::nullopt) {
  const at::Tensor flags = trees_.forest().get("labelled");
  const auto labelled = flags.accessor<const bool, 1>();
  for (int64_t tree = 0; tree < trees_.size(); ++tree) {
    if (std::ranges::any_of(trees_.rows(tree), [&](int64_t row) { return labelled[row]; })) order_.push_back(tree);
  }
  if (order_.empty()) fail<ConfigError>(name, ": there is no labelled node");
  const int64_t held_out = held_out_count(options.validation, std::ssize(order_));
  kept_ = std::ssize(order_) - held_out;
  const bool is_drawn = options.split != DataOptions::Split::Last && kept_ > 0 && held_out > 0;
  if (is_drawn) move_random_to_end(order_, held_out, options.seed);
  if (config == nullptr) salt_ = c10::str("/", held_out, is_drawn ? c10::str("/", options.seed) : "");
}

TensorDict ForestSource::sample(int64_t batch_size, at::Generator& generator) {
  if (kept_ == 0) fail<ConfigError>("every tree is held out, so there is none to train on");
  const at::Tensor drawn = draw_rows(kept_, batch_size, generator);
  const std::span trees(drawn.data_ptr<int64_t>(), drawn.numel());
  for (int64_t& tree : trees) tree = order_[tree];
  return trees_.take(trees);
}

TensorDict ForestSource::training(int64_t start, int64_t count) {
  if (start < 0 || count < 0 || count > std::ssize(order_) - start) {
    fail<IndexError>("there are ", order_.size(), " trees, and not ", count, " from ", start);
  }
  return trees_.take(std::span(order_).subspan(start, count));
}

std::string ForestSource::locate_row(int64_t row) const {
  return c10::str("the tree of row ", trees_.rows(order_[kept_ + row])[0]);
}

Metrics ForestSource::score(TensorDictModule& model, at::Device device) {
  const std::optional<Judged> judged = judged_in_forests(judged_, specs_, model);
  return judged ? label_accuracy(*this, model, device, *judged, label_names_) : Metrics();
}

std::vector<std::string> ForestSource::score_names() const { return {"accuracy", "node_accuracy"}; }

std::string ForestSource::fingerprint() const { return BulkHash().add(trees_.forest()).str() + salt_; }

std::optional<Judged> judged_in_forests(const std::optional<Judged>& given, const Specs& specs,
                                        const TensorDictModule& model) {
  if (given) return given;
  const bool fits = specs.contains("label") && specs.at("label").classes > 0 &&
                    std::ranges::count(model.out_keys(), Key("logits")) > 0;
  return fits ? std::optional(Judged{"logits", "label"}) : std::nullopt;
}

std::shared_ptr<DataSource> make_stored_forest(const DataConfig& config) {
  const std::filesystem::path path = data_path(config, "a stored forest");
  const TensorDict forest = open_rows(config, path).apply([](const at::Tensor& values) {
    return values.is_floating_point()          ? values.to(at::kFloat)
           : values.scalar_type() == at::kBool ? values
                                               : values.to(at::kLong);
  });
  return std::make_shared<ForestSource>(path.string(), forest, read_split(config), &config);
}

Fields forest_fields(DataOptions& o) {
  return split_fields(o) + Fields{accuracy_field().otherwise("`[logits, label]`, if they fit")};
}

TypeInfo forest_info() {
  DataOptions split;
  return {
      "Random whole trees of a [stored forest](forests.md#forests-of-your-own). Floats become float32, and integers "
      "int64.",
      Fields{path_field("A `.safetensors` file or a memmap folder."),
             Field("keys", "The entries to use beside `parent` and `labelled`.").otherwise("all")} +
          forest_fields(split),
      "data: {type: forest, path: forest.safetensors}"};
}

}  // namespace detail

std::shared_ptr<DataSource> make_forest_data(const TensorDict& forest, const DataOptions& options) {
  const DataOptions own = detail::options_from_cpp("make_forest_data", options);
  return std::make_shared<detail::ForestSource>("make_forest_data", forest, own, nullptr);
}

}  // namespace tensordict
