// The commands that show and convert stored tensordicts.

#include <tensordict/core/describe.h>
#include <tensordict/core/io.h>
#include <tensordict/core/numpy.h>
#include <tensordict/core/support/message.h>
#include <tensordict/tools/commands/command.h>

#include <spdlog/spdlog.h>

#include <iostream>

namespace tensordict::detail {
namespace {

TensorDict load_and_warn(const std::string& path, std::vector<std::string>& skipped) {
  const TensorDict td = load(path, {.skipped = &skipped});
  if (!skipped.empty()) spdlog::warn("{}: left out entries that are not dense tensors: {}", path, list_names(skipped));
  return td;
}

}  // namespace

void save_as(const TensorDict& td, const std::string& path) {
  const std::filesystem::path type = std::filesystem::is_directory(path) ? "" : std::filesystem::path(path).extension();
  if (type == ".npy") fail<IoError>("cannot write ", path, ": an .npy file has no keys; end the name in .npz");
  type == ".npz" ? save_npz(td, path) : save(td, path);
}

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
  };
  const auto options = std::make_shared<Options>();
  return {"convert",
          "Copy a stored tensordict from one format to another",
          "convert replay_buffer replay_buffer.safetensors",
          {{"source", &options->source, kAnyData, true},
           {"target", &options->target, "One file if it ends in .safetensors or .npz, and otherwise a folder", true}},
          [options](const Registry&) {
            // Rewriting in place would destroy the entries and the metadata that loading leaves out.
            if (std::error_code ignored; std::filesystem::equivalent(options->source, options->target, ignored)) {
              fail<IoError>("convert: the source and the target are both ", options->source);
            }
            std::vector<std::string> skipped;
            save_as(load_and_warn(options->source, skipped), options->target);
          }};
}

}  // namespace tensordict::detail
