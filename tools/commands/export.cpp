#include <tensordict/core/support/message.h>
#include <tensordict/models/exported.h>
#include <tensordict/models/predictions.h>
#include <tensordict/models/runs.h>
#include <tensordict/nn/export_c.h>
#include <tensordict/nn/onnx.h>
#include <tensordict/tools/commands/model_arguments.h>

#include <iostream>

namespace tensordict::detail {
namespace {

struct ExportArguments : ModelArguments {
  std::string output;
  std::vector<std::string> keys;
};

/// `keys`, and the next value of each state that they depend on, without which C could take only one step.
Keys with_next_states(const Model& whole, Keys keys) {
  const auto is_written = [&](const Key& key) { return std::ranges::count(whole.module->out_keys(), key) > 0; };
  const auto keep = [&](const Key& key) {
    if (is_written(key) && std::ranges::count(keys, key) == 0) keys.push_back(key);
  };
  for (std::size_t known = 0; std::exchange(known, keys.size()) < keys.size();) {
    const ModulePtr part = select_outputs(whole, keys).module;
    for (const Key& state : part->optional_keys()) keep(is_written(Key("next") / state) ? Key("next") / state : state);
    for (const Key& state : part->in_keys()) keep(Key("next") / state);
  }
  return keys;
}

/// As ONNX, or else as C.
void write_recording(const ExportArguments& arguments, const Model& whole, bool is_onnx) {
  const Keys keys = read_keys(arguments.keys);
  const ModulePtr module =
      (keys.empty() ? whole : select_outputs(whole, is_onnx ? keys : with_next_states(whole, keys))).module;
  // Of the whole model, whose outputs tell the shapes of its state.
  const TensorDict example = example_inputs(whole);
  Keys read = module->in_keys();
  for (const Key& key : module->optional_keys()) {
    if (example.contains(key)) {
      read.push_back(key);
    } else {
      log_warning(c10::str("The optional input ", quote_key(key), " is left out, since its shape is not known; ",
                           "to keep it, list it in the config's inputs."));
    }
  }
  Keys written = module->out_keys();
  std::erase(written, Key("_"));
  if (!is_onnx) {
    const CFootprint footprint = export_c(*module, example, arguments.output);
    std::cout << "Wrote " << arguments.output << " and its header, with " << footprint.weight_bytes
              << " bytes of weights and " << footprint.stack_bytes << " of stack. It reads "
              << list_names(dotted_names(read)) << " and writes " << list_names(dotted_names(written)) << '\n';
    return;
  }
  export_onnx(*module, example, arguments.output);
  std::vector<std::string> names;
  for (const Key& key : written) names.push_back(key.str() + (std::ranges::count(read, key) > 0 ? "_out" : ""));
  std::cout << "Wrote " << arguments.output << ", which reads " << list_names(dotted_names(read)) << " and writes "
            << list_names(names) << '\n';
}

void export_model(const ExportArguments& arguments, const Registry& registry) {
  // A folder's name may have a dot too, as in Llama-3.2.
  const std::string ending = std::filesystem::path(arguments.output).extension().string();
  for (const char* other : {".pt", ".pth", ".bin", ".gguf", ".pt2", ".npz", ".csv", ".xlsx", ".zip", ".h", ".cpp"}) {
    if (ending != other) continue;
    fail<ConfigError>("--output must be a folder, or a file whose name ends in .onnx, .c or .safetensors, got ",
                      arguments.output);
  }
  const bool is_onnx = ending == ".onnx";
  const bool is_recorded = is_onnx || ending == ".c";
  if (!is_recorded && !arguments.keys.empty())
    fail<ConfigError>("--keys needs an --output whose name ends in .onnx or .c");
  check_output(arguments.output, {arguments.path(), arguments.weights}, arguments.overrides);
  at::manual_seed(0);  // so that a config has the same weights as under `run`
  const Model model = arguments.open(registry);
  if (is_recorded) {
    write_recording(arguments, model, is_onnx);
    return;
  }
  if (ending == ".safetensors") {
    save_state_dict(*model.module, arguments.output);
    std::cout << "Wrote " << arguments.output << ", for Python's load_state_dict\n";
    return;
  }
  save_pretrained(model, arguments.output);
  std::cout << "Wrote the Hugging Face folder " << arguments.output << (model.tokenizer ? "" : ", without a tokenizer")
            << '\n';
}

}  // namespace

Command export_command() {
  const auto arguments = std::make_shared<ExportArguments>();
  return {"export", "Write a model as an ONNX file, as C, as a state dict or as a Hugging Face folder",
          "export runs/actor_critic --output policy.onnx --keys policy.action",
          arguments->with_all(
              "model.interaction=sample",
              {{"--output", &arguments->output,
                "An .onnx, .c or .safetensors file, or a new folder for a GPT-2 or Llama layout", true},
               {"--keys", &arguments->keys, "The outputs to keep, with the steps that they need (default all)"}}),
          [arguments](const Registry& registry) { export_model(*arguments, registry); }};
}

}  // namespace tensordict::detail
