#include <tensordict/core/support/message.h>
#include <tensordict/models/predictions.h>
#include <tensordict/nn/onnx.h>
#include <tensordict/tools/commands/weight_arguments.h>
#include <tensordict/tools/samples.h>

#include <iostream>

namespace tensordict::detail {
namespace {

struct ExportArguments {
  std::string model;
  std::vector<std::string> overrides;
  WeightArguments weights;
  std::string output;
  std::vector<std::string> keys;
};

void export_model(const ExportArguments& arguments, const Registry& registry) {
  if (std::filesystem::path(arguments.output).extension() != ".onnx") {
    fail<ConfigError>("--output must be a file whose name ends in .onnx, got ", arguments.output);
  }
  at::manual_seed(0);  // so that a config has the same weights as under `run`
  const Model whole = arguments.weights.open(find_config(arguments.model), arguments.overrides, registry);
  const Keys keys = read_keys(arguments.keys);
  const ModulePtr module = (keys.empty() ? whole : select_outputs(whole, keys)).module;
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
  export_onnx(*module, example, arguments.output);
  std::cout << "Wrote " << arguments.output << ", which reads " << list_names(dotted_names(read)) << " and writes "
            << list_names(dotted_names(module->out_keys())) << '\n';
}

}  // namespace

Command export_command() {
  const auto arguments = std::make_shared<ExportArguments>();
  return {"export", "Write a model as an ONNX file, for other runtimes",
          "export runs/actor_critic --output policy.onnx --keys policy.action",
          arguments->weights.with_all(
              {{"model", &arguments->model, kAnyModel, true},
               {"overrides", &arguments->overrides, "Fields to set, such as model.interaction=sample"},
               {"--output", &arguments->output, "An .onnx file", true},
               {"--keys", &arguments->keys, "The outputs to keep, with the steps that they need (default all)"}}),
          [arguments](const Registry& registry) { export_model(*arguments, registry); }};
}

}  // namespace tensordict::detail
