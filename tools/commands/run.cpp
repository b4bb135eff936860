#include <tensordict/core/io.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/inference.h>
#include <tensordict/tools/commands/command.h>
#include <tensordict/tools/progress.h>
#include <tensordict/tools/samples.h>

#include <iostream>

namespace tensordict::detail {
namespace {

namespace fs = std::filesystem;

struct RunArguments {
  std::string config;
  std::vector<std::string> overrides;
  std::string weights;
  std::string input;
  std::string output;
  std::string device = "cpu";
  int64_t batch_size = 64;
  int64_t seed = 0;
};

/// Neither `source` nor, if it is a model's folder, the weights in it.
void refuse_to_replace(const fs::path& output, const fs::path& source) {
  for (const fs::path& read :
       {source, source / "checkpoint.safetensors", source / "best.safetensors", source / "model.safetensors"}) {
    if (std::error_code ignored; !source.empty() && fs::equivalent(output, read, ignored)) {
      fail<IoError>("--output would replace ", read.string(), ", which is being read; choose another path");
    }
  }
}

void run_model(const RunArguments& arguments, const Registry& registry) {
  if (arguments.batch_size < 1) fail<ConfigError>("--batch-size must be at least 1, got ", arguments.batch_size);
  const at::Device device = find_device(arguments.device);
  const fs::path given = find_config(arguments.config);
  for (const fs::path& source : {fs::path(arguments.input), fs::path(arguments.weights), given}) {
    refuse_to_replace(arguments.output, source);
  }
  if (given.filename() == "config.yaml") refuse_to_replace(arguments.output, fs::absolute(given).parent_path());

  at::manual_seed(arguments.seed);
  const Model model = open_model(given, {arguments.overrides, arguments.weights, log_warning}, registry);
  if (!model.trained && !model.module->parameters().empty()) {
    log_warning("The weights are random; give --weights or a run folder to use trained ones.");
  }
  std::vector<std::string> skipped;  // What is not a tensor cannot be an input, and a missing input is an error.
  const TensorDict output =
      predict(model, load(arguments.input, {.skipped = &skipped}), {arguments.batch_size, device, arguments.input});
  save(output, arguments.output);
  std::cout << "Wrote " << list_names(dotted_names(output.keys(Scope::Leaves))) << " with batch size "
            << output.batch_size() << " to " << arguments.output << '\n';
}

}  // namespace

Command run_command() {
  const auto arguments = std::make_shared<RunArguments>();
  return {"run",
          "Run a pipeline over a stored tensordict, and save what it writes",
          "run runs/actor_critic --input states.safetensors --output actions.safetensors",
          {{"config", &arguments->config, kAnyModel, true},
           {"overrides", &arguments->overrides, "Fields to set, such as model.dropout=0"},
           {"--weights", &arguments->weights, kAnyWeights},
           {"--input", &arguments->input, "A .safetensors file or a memmap folder", true},
           {"--output", &arguments->output, "Where to save the model's outputs, in either format", true},
           {"--batch-size", &arguments->batch_size, "Rows at a time (default 64)"},
           {"--device", &arguments->device, "cpu (default), cuda or cuda:N"},
           {"--seed", &arguments->seed, "For modules that sample (default 0)"}},
          [arguments](const Registry& registry) { run_model(*arguments, registry); }};
}

}  // namespace tensordict::detail
