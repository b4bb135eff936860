#pragma once

// A command describes its arguments here, and only cli.cpp includes CLI11, which is slow to compile.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace tensordict {
class Registry;
}  // namespace tensordict

namespace tensordict::detail {

struct CommandArgument {
  std::string name;  // "config" is positional and "--out" an option
  std::variant<std::string*, int64_t*, std::optional<int64_t>*, double*, std::optional<double>*, bool*,
               std::vector<std::string>*, std::vector<int64_t>*>
      value;
  std::string help;
  bool required = false;
  bool repeated = false;  // a list that takes one value each time that it is named
};

/// `run` keeps the values that the arguments point to alive. It prints results to std::cout, logs through spdlog,
/// and throws an Error for bad input.
struct Command {
  std::string name;
  std::string summary;
  std::string example;  // without the program's name
  std::vector<CommandArgument> arguments;
  std::function<void(const Registry&)> run;
};

constexpr const char* kAnyModel =
    "A config, a sample's name, a run folder, a checkpoint, a .pt2 file or a Hugging Face folder";
constexpr const char* kAnyData = "A .safetensors, .npy or .npz file, or a memmap folder";

/// Sets LibTorch's threads, unless `threads` is 0.
void use_threads(int64_t threads);

/// Sends the log to standard error, in colour if that is a terminal now.
void start_log();
/// What `compare` does. A sweep's folder stands for its runs.
void compare_folders(const std::vector<std::string>& folders, const std::filesystem::path& plot, bool json);

Command train_command();
Command sweep_command();
Command eval_command();
Command compare_command();
Command check_command();
Command reference_command();
Command run_command();
Command generate_command();
Command arena_command();
Command play_command();
Command profile_command();
Command export_command();
Command inspect_command();
Command convert_command();

/// `given` if that exists, and otherwise the sample config of that name ("transformer" or "transformer.yaml") that
/// came with the program. Throws IoError for a name that is neither.
std::filesystem::path find_config(const std::string& given);

}  // namespace tensordict::detail
