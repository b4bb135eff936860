// The commands that show and convert stored tensordicts.

#include <tensordict/core/io.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/predictions.h>
#include <tensordict/models/runs.h>
#include <tensordict/tools/commands/model_arguments.h>

#include <spdlog/spdlog.h>

#include <iostream>

namespace tensordict::detail {
namespace {

TensorDict load_and_warn(const std::string& path, std::vector<std::string>& skipped) {
  if (path.ends_with(".pt2")) return read_weights(path);
  const TensorDict td = load(path, {.skipped = &skipped});
  if (!skipped.empty()) spdlog::warn("{}: left out entries that are not dense tensors: {}", path, list_names(skipped));
  return td;
}

}  // namespace

Command inspect_command() {
  struct Options {
    std::string data;
    bool json = false;
  };
  const auto options = std::make_shared<Options>();
  return {"inspect",
          "Show the keys, shapes and dtypes of a stored tensordict",
          "inspect data.safetensors",
          {{"data", &options->data, kAnyData, true}, {"--json", &options->json, "Print JSON"}},
          [options](const Registry&) {
            std::vector<std::string> skipped;
            const TensorDict td = load_and_warn(options->data, skipped);
            if (options->json) {
              std::cout << describe_json(td, skipped) << '\n';
            } else {
              std::cout << td << '\n';
            }
          }};
}

Command convert_command() {
  struct Options {
    std::string source;
    std::string target;
    ModelArguments weights;  // for its edits
  };
  const auto options = std::make_shared<Options>();
  return {"convert", "Copy a stored tensordict from one format to another",
          "convert replay_buffer replay_buffer.safetensors",
          options->weights.with_edits(
              {{"source", &options->source, kAnyData, true},
               {"target", &options->target,
                "One file if it ends in .safetensors, .npz, .csv or .tsv, and otherwise a folder", true}}),
          [options](const Registry&) {
            // Rewriting in place would destroy the entries and the metadata that loading leaves out.
            if (std::error_code ignored; std::filesystem::equivalent(options->source, options->target, ignored)) {
              fail<IoError>("convert: the source and the target are both ", options->source);
            }
            check_output(options->target, {options->source});
            std::vector<std::string> skipped;
            save_as(edit_weights(load_and_warn(options->source, skipped), options->weights.edits()), options->target);
          }};
}

}  // namespace tensordict::detail
