#include <tensordict/core/support/message.h>
#include <tensordict/models/recipe.h>
#include <tensordict/tools/cli.h>
#include <tensordict/tools/commands/command.h>
#include <tensordict/tools/program.h>

#include <ATen/Parallel.h>
#include <CLI/CLI.hpp>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include <fcntl.h>
#include <unistd.h>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include <csignal>
#include <iostream>

namespace tensordict {
namespace {

constexpr int kBadInput = 2;
constexpr int kFailure = 1;

std::vector<detail::Command> all_commands() {
  return {
      detail::train_command(),   detail::sweep_command(),     detail::eval_command(),     detail::compare_command(),
      detail::check_command(),   detail::run_command(),       detail::generate_command(), detail::arena_command(),
      detail::play_command(),    detail::profile_command(),   detail::export_command(),   detail::inspect_command(),
      detail::convert_command(), detail::reference_command(),
  };
}

void add_argument(CLI::App& app, const detail::CommandArgument& argument) {
  std::visit(
      [&]<class T>(T* value) {
        if constexpr (std::is_same_v<T, bool>) {
          app.add_flag(argument.name, *value, argument.help);
        } else {
          CLI::Option* option = app.add_option(argument.name, *value, argument.help)->required(argument.required);
          if constexpr (std::is_same_v<T, std::vector<int64_t>>) option->delimiter(',')->allow_extra_args(false);
          if (argument.repeated) option->allow_extra_args(false);
          if (argument.name == "overrides") option->type_name("KEY=VALUE");
        }
      },
      argument.value);
}

void set_up_process() {
  // The next file to be opened would take a closed stream's place, and get what is written to it. This one refuses it.
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDONLY);
  }
  // A limit on the size of files is then an error of the write, which cleans up after itself.
  std::signal(SIGXFSZ, SIG_IGN);
  detail::start_log();
  watch_memory(true);
#ifdef __GLIBC__
  // Each step frees what the next allocates. Handing that memory back costs a page fault for every 4 kB.
  constexpr int kLargestFromHeap = 32 << 20;
  constexpr int kKeptWhenFree = 1 << 30;
  mallopt(M_MMAP_THRESHOLD, kLargestFromHeap);
  mallopt(M_TRIM_THRESHOLD, kKeptWhenFree);
#endif
}

int report(const std::string& message, int status) {
  std::cerr << "error: " << message << '\n';
  return status;
}

}  // namespace

int detail::run_program(int argc, const char* const* argv) { return run_cli(argc, argv); }

void detail::start_log() {
  auto logger = std::make_shared<spdlog::logger>("tensordict", std::make_shared<spdlog::sinks::stderr_color_sink_mt>());
  logger->set_pattern("%^%v%$");
  spdlog::set_default_logger(std::move(logger));
}

void detail::use_threads(int64_t threads) {
  if (threads > 0) at::set_num_threads(static_cast<int>(threads));
}

int run_cli(int argc, const char* const* argv, const Registry& registry) {
  const std::string program = argc > 0 ? std::filesystem::path(argv[0]).filename().string() : "tensordict";
  CLI::App app("Trains, evaluates, checks, runs, profiles and exports pipelines of tensordict modules.", program);
  app.set_version_flag("--version", "tensordict " TENSORDICT_VERSION);
  app.require_subcommand(0, 1);
  const std::vector<detail::Command> commands = all_commands();
  for (const detail::Command& command : commands) {
    CLI::App& sub = *app.add_subcommand(command.name, command.summary);
    sub.footer("Example: " + program + " " + command.example);
    for (const detail::CommandArgument& argument : command.arguments) add_argument(sub, argument);
  }
  try {
    app.parse(argc, argv);
    if (app.get_subcommands().empty()) {
      std::cerr << app.help();
      return kBadInput;
    }
    set_up_process();
    std::ranges::find(commands, app.get_subcommands()[0]->get_name(), &detail::Command::name)->run(registry);
    return std::cout.flush() ? 0 : report("cannot write to standard output", kFailure);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    return report(std::string(error.what()) + "; see --help", kBadInput);
  } catch (const Error& error) {
    return report(error.what(), kBadInput);
  } catch (const std::exception& error) {
    return report(detail::plain_message(error), kFailure);
  }
}

}  // namespace tensordict
