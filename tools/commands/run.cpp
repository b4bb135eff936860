#include <tensordict/core/io.h>
#include <tensordict/core/support/device.h>
#include <tensordict/core/support/dtype.h>
#include <tensordict/core/support/shape.h>
#include <tensordict/models/config/assemble.h>
#include <tensordict/models/config/document.h>
#include <tensordict/models/train/checkpoint.h>
#include <tensordict/models/train/settings.h>
#include <tensordict/nn/state.h>
#include <tensordict/tools/commands/command.h>
#include <tensordict/tools/samples.h>

#include <spdlog/spdlog.h>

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

void refuse_to_replace(const fs::path& output, const fs::path& source) {
  std::error_code ignored;
  if (fs::equivalent(output, source, ignored)) {
    fail<IoError>("--output would replace ", source.string(), ", which is being read; choose another path");
  }
}

bool converts_to(at::ScalarType from, at::ScalarType to) {
  if (at::isFloatingType(from) && at::isFloatingType(to)) return true;
  const bool both_integers = at::isIntegralType(from, false) && at::isIntegralType(to, false);
  return from == to || (both_integers && to == at::kLong && from != at::kUInt64);
}

/// The entries that the model reads. Their batch is whatever precedes the feature shapes, since a file from Python
/// need not record one.
TensorDict model_inputs(const TensorDict& stored, const Assembly& assembly, const std::string& source) {
  const Keys leaves = stored.keys(Scope::Leaves);
  std::vector<Item> items;
  Shape batch(stored.batch_size());
  for (const auto& [key, spec] : assembly.steps.front().inputs) {
    if (std::ranges::count(leaves, key) == 0) {
      if (std::ranges::none_of(assembly.model->in_keys(), [&at = key](const Key& in) { return at.starts_with(in); }))
        continue;
      fail<KeyError>(source, " has no ", quote_key(key), ", which the model reads",
                     suggest(key.str(), dotted_names(leaves)));
    }
    const at::Tensor tensor = stored.get(key);
    const at::IntArrayRef sizes = tensor.sizes();
    if (sizes.size() < stored.batch_size().size() + spec.shape.size()) {
      fail<ShapeError>(source, ": ", quote_key(key), " has shape ", sizes, " in a batch of ", stored.batch_size(),
                       ", and each row should be ", describe(spec));
    }
    if (!converts_to(tensor.scalar_type(), spec.dtype)) {
      fail<TypeError>(source, ": ", quote_key(key), " is ", dtype_name(tensor.scalar_type()), ", and the model takes ",
                      dtype_name(spec.dtype));
    }
    const at::IntArrayRef rows = sizes.slice(0, sizes.size() - spec.shape.size());
    if (!items.empty() && rows != at::IntArrayRef(batch)) {
      fail<ShapeError>(source, ": ", quote_key(key), " has shape ", sizes, ", which is not ", quote_key(items[0].key),
                       "'s batch ", at::IntArrayRef(batch), " followed by ", at::IntArrayRef(spec.shape));
    }
    batch = Shape(rows);
    items.push_back({key, tensor});
  }
  return {items, batch};
}

TensorDict run_batch(const TensorDict& rows, const Assembly& assembly, at::Device device) {
  TensorDict batch = rows.empty();
  std::string misfits;
  for (const Key& key : rows.keys(Scope::Leaves)) {
    const Spec& spec = assembly.inputs.at(key);
    const at::Tensor tensor = rows.get(key);
    batch.set(key, tensor.to(device, spec.dtype));
    // Only the model can tell whether another shape is a mistake or a shorter sequence.
    if (const at::IntArrayRef shape = tensor.sizes().slice(1); shape != at::IntArrayRef(spec.shape)) {
      misfits += c10::str("each row of ", quote_key(key), " is ", shape, " where the config has ",
                          at::IntArrayRef(spec.shape), "; ");
    }
  }
  try {
    return assembly.model->forward(batch, batch.empty()).cpu();
  } catch (const std::exception& error) {
    fail<Error>("the model cannot run on this input: ", misfits, plain_message(error));
  }
}

TensorDict run_in_batches(const TensorDict& input, const Assembly& assembly, int64_t batch_size, at::Device device) {
  const at::NoGradGuard no_grad;
  const int64_t count = input.numel();
  const TensorDict rows = input.reshape({count});
  if (count <= batch_size) return run_batch(rows, assembly, device).reshape(input.batch_size());
  TensorDict output({}, {count});
  for (int64_t start = 0; start < count; start += batch_size) {
    const at::indexing::Slice part(start, std::min(start + batch_size, count));
    output.index_put_({part}, run_batch(rows.index({part}), assembly, device));
  }
  return output.reshape(input.batch_size());
}

void run(const RunArguments& arguments, const Registry& registry) {
  if (arguments.batch_size < 1) fail<ConfigError>("--batch-size must be at least 1, got ", arguments.batch_size);
  const at::Device device = parse_device(arguments.device);
  check_available("--device", device);
  const fs::path given = find_config(arguments.config);
  const fs::path file = config_file(given);
  const fs::path weights = arguments.weights.empty() && file != given ? arguments.config : arguments.weights;
  for (const fs::path& source :
       {fs::path(arguments.input), weights, weights / kRunCheckpoint, file.parent_path() / kRunCheckpoint}) {
    refuse_to_replace(arguments.output, source);
  }

  at::manual_seed(arguments.seed);
  const Assembly assembly = assemble(load_config(file, arguments.overrides), registry, Purpose::Inference);
  if (!weights.empty()) {
    load_state_dict(*assembly.model, read_weights(weights));
  } else if (!assembly.model->parameters().empty()) {
    spdlog::warn("The weights are random; give --weights or a run folder to use trained ones.");
  }
  assembly.model->to(device);
  assembly.model->eval();

  std::vector<std::string> skipped;  // What is not a tensor cannot be an input, and a missing input is an error.
  const TensorDict input = model_inputs(load(arguments.input, {.skipped = &skipped}), assembly, arguments.input);
  const TensorDict output = run_in_batches(input, assembly, arguments.batch_size, device);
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
          {{"config", &arguments->config, "A run folder, or a YAML config", true},
           {"overrides", &arguments->overrides, "Fields to set, such as model.dropout=0"},
           {"--weights", &arguments->weights, "A run folder, a checkpoint or a stored state dict"},
           {"--input", &arguments->input, "A .safetensors file or a memmap folder", true},
           {"--output", &arguments->output, "Where to save the model's outputs, in either format", true},
           {"--batch-size", &arguments->batch_size, "Rows at a time (default 64)"},
           {"--device", &arguments->device, "cpu (default), cuda or cuda:N"},
           {"--seed", &arguments->seed, "For modules that sample (default 0)"}},
          [arguments](const Registry& registry) { run(*arguments, registry); }};
}

}  // namespace tensordict::detail
