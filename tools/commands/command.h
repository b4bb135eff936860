#pragma once

// A command describes its arguments here, and only cli.cpp includes CLI11, which is slow to compile.

#include <cstdint>
#include <functional>
#include <string>
#include <variant>
#include <vector>

namespace tensordict {
class Registry;
}

namespace tensordict::detail {

struct Argument {
  std::string name;  // "config" is positional and "--out" an option
  std::variant<std::string*, int64_t*, double*, bool*, std::vector<std::string>*, std::vector<int64_t>*> value;
  std::string help;
  bool required = false;
};

/// `run` keeps the values that the arguments point to alive. It prints results to std::cout, logs through spdlog,
/// and throws an Error for bad input.
struct Command {
  std::string name;
  std::string summary;
  std::string example;  // without the program's name
  std::vector<Argument> arguments;
  std::function<void(const Registry&)> run;
};

Command train_command();
Command check_command();
Command run_command();
Command generate_command();
Command profile_command();
Command inspect_command();
Command convert_command();

}  // namespace tensordict::detail
