#include <tensordict/core/support/message.h>
#include <tensordict/models/model/weights/origin.h>
#include <tensordict/models/recipe.h>
#include <tensordict/models/recipe/assembler.h>
#include <tensordict/models/train/options.h>
#include <tensordict/nn/state.h>
#include <tensordict/nn/support/blank.h>

namespace tensordict {

using detail::Origin;

namespace {

// Gives a module with blank weights those of `state`, without a copy.
void adopt_weights(TensorDictModule& module, const TensorDict& state) {
  const auto weights = module.named_parameters();
  const auto fits = [&](const auto& weight) {
    const Key key = Key::from_dotted(weight.key());
    return state.contains(key) && state.get(key).sizes() == weight->sizes();
  };
  // It throws, and lists all that does not fit.
  if (weights.size() != state.keys(Scope::Tensors).size() || !std::ranges::all_of(weights, fits)) {
    load_state_dict(module, state);
  }
  for (const auto& weight : weights) weight->set_data(state.get(Key::from_dotted(weight.key())));
}

}  // namespace

Model open_model(const std::filesystem::path& path, const OpenOptions& options, const Registry& registry) {
  const Origin origin(path);
  Config root = origin.config(options.overrides);
  const Origin trained = options.weights.empty() ? origin : Origin(options.weights);
  detail::AssemblerOptions how{.warn = options.warn};
  // A vocabulary may have grown, so the sizes are those of the weights and not those of the config's data.
  if (origin.sort() == Origin::Sort::Config && trained.checkpoint() != nullptr &&
      !trained.checkpoint()->vocabulary.empty()) {
    how.scoring = true;
    how.trained_config = trained.checkpoint()->config;
  }
  detail::Assembler assembler(std::move(root), registry, how);
  const std::optional<Specs> known = origin.inputs();
  // One token is enough to follow the shapes, and a whole context takes seconds.
  if (origin.sort() == Origin::Sort::Pretrained) {
    assembler.set_inputs({{"tokens", {{1}, at::kLong}}});
  } else if (known) {
    assembler.set_inputs(*known);
  }
  if (const Config& whole = assembler.root();
      !whole.has("inputs") && !whole.has("data") && whole.section("train").has("algorithm")) {
    // Only the algorithm knows the inputs, which may be an environment's observations.
    TrainOptions train = detail::read_train_options(whole);
    train.device = at::kCPU;
    Recipe::build_algorithm(assembler, train);
  }
  // Drawing weights that are then replaced would take most of the time, and as much memory again.
  const bool adopts = origin.sort() == Origin::Sort::Pretrained && options.weights.empty() && options.edits.empty();
  std::optional<detail::BlankWeights> blank;
  if (adopts) blank.emplace();
  Model model{assembler.model(), known.value_or(assembler.inputs())};
  blank.reset();
  if (assembler.has_data()) model.tokenizer = assembler.data()->tokenizer();
  if (assembler.root().has("data")) model.data = DataConfig{assembler.root().child("data")};
  if (model.data && options.warn) model.data->warn = options.warn;
  if (model.data && assembler.has_data()) model.data->schema = assembler.data()->schema();
  if (options.weights.empty() && origin.sort() == Origin::Sort::Config) {
    detail::refuse_edits(options.edits);
    return model;
  }

  if (adopts) {
    adopt_weights(*model.module, origin.weights(options.map_weights));
  } else {
    load_state_dict(*model.module, edit_weights(trained.weights(), options.edits));
  }
  model.module->eval();
  model.trained = true;
  if (const auto* saved = trained.checkpoint(); model.data && saved != nullptr && !saved->schema.empty()) {
    model.data->schema = saved->schema;
  }
  try {
    if (TokenizerPtr tokenizer = trained.tokenizer(registry)) model.tokenizer = std::move(tokenizer);
  } catch (const IoError& error) {
    // The module is of use without it.
    if (options.warn) options.warn(error.what());
  }
  return model;
}

TensorDict read_weights(const std::filesystem::path& path) { return Origin(path).weights(); }

ModulePtr load_pipeline(const std::filesystem::path& config_or_run, const std::vector<std::string>& overrides,
                        const Registry& registry) {
  // As any other config that cannot be read.
  if (std::error_code error; !std::filesystem::exists(std::filesystem::status(config_or_run, error))) {
    detail::fail<ConfigError>("cannot open ", config_or_run.string(), ": ", error.message());
  }
  return open_model(config_or_run, {.overrides = overrides}, registry).module;
}

}  // namespace tensordict
