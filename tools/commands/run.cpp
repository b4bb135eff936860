#include <tensordict/core/io.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/predictions.h>
#include <tensordict/models/runs.h>
#include <tensordict/models/tree_predictions.h>
#include <tensordict/tools/commands/model_arguments.h>

#include <iostream>

namespace tensordict::detail {
namespace {

namespace fs = std::filesystem;

struct RunArguments : ModelArguments {
  std::string input;
  std::string output;
  std::string encoding;
  std::vector<std::string> keys;
  std::string device = "cpu";
  int64_t batch_size = 64;
  int64_t seed = 0;
  bool compiled = false;
};

/// Treebanks have names of every kind.
bool is_text_for(const Model& model, const fs::path& input) {
  if (is_table_path(input)) return true;
  std::error_code ignored;
  const bool is_stored =
      fs::is_directory(input, ignored) || input.extension() == ".safetensors" || input.extension() == ".npz";
  return !is_stored && model.data && model.data->get<std::string>("type", {}) == "brackets";
}

TensorDict run_stored(const Model& model, const RunArguments& arguments, const PredictOptions& options) {
  std::vector<std::string> skipped;  // What is not a tensor cannot be an input, and a missing input is an error.
  const TensorDict input = load(arguments.input, {.skipped = &skipped});
  const bool is_tree =
      input.contains("tree_version") &&
      std::ranges::none_of(model.module->in_keys(), [](const Key& key) { return key.starts_with("values"); });
  TensorDict output = is_tree ? predict(model, load_tree(arguments.input), options) : predict(model, input, options);
  save_as(output, arguments.output);
  return output;
}

void warn_of_nan(const TensorDict& output, bool has_lines) {
  for (const auto& [key, value] : output.items(Scope::Tensors)) {
    if (!value.tensor().is_floating_point() || value.tensor().numel() == 0) continue;
    const at::Tensor rows = value.tensor().isnan().reshape({output.numel(), -1}).any(1).nonzero();
    if (rows.numel() == 0) continue;
    const auto first = rows[0].item<int64_t>();
    log_warning(c10::str(quote_key(key), " is NaN in ", rows.numel(), " of ", output.numel(), " rows, first ",
                         has_lines ? c10::str("on line ", output.get("line")[first].item<int64_t>())
                                   : c10::str("in row ", first, ", counted from 0"),
                         "; check the input for missing values"));
  }
}

void run_model(const RunArguments& arguments, const Registry& registry) {
  if (arguments.batch_size < 1) fail<ConfigError>("--batch-size must be at least 1, got ", arguments.batch_size);
  const at::Device device = find_device(arguments.device);
  check_output_format(arguments.output);
  check_output(arguments.output, {arguments.path(), arguments.input, arguments.weights}, arguments.overrides);

  at::manual_seed(arguments.seed);
  const Model model = arguments.open(registry);
  const bool from_table = is_text_for(model, arguments.input);
  if (!from_table && !arguments.encoding.empty()) fail<ConfigError>("--encoding needs an --input that is a table");
  const Keys keys = read_keys(arguments.keys);
  const PredictOptions options{arguments.batch_size, device,      arguments.input,
                               arguments.compiled,   log_warning, arguments.encoding};
  TensorDict output = from_table ? predict_table(model, arguments.input, arguments.output, keys, options)
                                 : run_stored(keys.empty() ? model : select_outputs(model, keys), arguments, options);
  warn_of_nan(output, from_table);
  if (from_table && is_table_path(arguments.output)) output = output.exclude({"line"});
  std::cout << "Wrote " << list_names(dotted_names(output.keys(Scope::Leaves))) << " with batch size "
            << output.batch_size() << " to " << arguments.output << '\n';
}

}  // namespace

Command run_command() {
  const auto arguments = std::make_shared<RunArguments>();
  return {
      "run", "Run a pipeline over a stored tensordict or a table, and save what it writes",
      "run runs/actor_critic --input states.safetensors --output actions.safetensors",
      arguments->with_all(
          "model.dropout=0",
          {{"--input", &arguments->input,
            "A stored tensordict or tree, a NumPy file, a .csv or .tsv table, or bracketed trees", true},
           {"--output", &arguments->output, "A .safetensors, .npz, .csv or .tsv file, or else a memmap folder", true},
           {"--encoding", &arguments->encoding, "Of an input table, such as windows-1252 (default UTF-8)"},
           {"--keys", &arguments->keys, "The outputs to save (default all)"},
           {"--batch-size", &arguments->batch_size, "Rows or trees at a time (default 64)"},
           {"--device", &arguments->device, "cpu (default), cuda or cuda:N"},
           {"--compiled", &arguments->compiled, "Compile the model first, which makes a small one much faster"},
           {"--seed", &arguments->seed, "For modules that sample (default 0)"}}),
      [arguments](const Registry& registry) { run_model(*arguments, registry); }};
}

}  // namespace tensordict::detail
