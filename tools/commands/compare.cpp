#include <tensordict/models/runs.h>
#include <tensordict/tools/commands/command.h>

#include <spdlog/spdlog.h>

#include <iostream>

namespace tensordict::detail {

void compare_folders(const std::vector<std::string>& folders, const std::filesystem::path& plot, bool json) {
  std::vector<std::filesystem::path> paths;
  for (const std::string& folder : folders) {
    const std::vector<std::filesystem::path> found = find_runs(folder);
    if (found.empty()) throw IoError("no run of the sweep in " + folder + " has begun");
    paths.insert(paths.end(), found.begin(), found.end());
  }
  check_output(plot, paths);
  std::vector<RunRecord> runs;
  runs.reserve(paths.size());
  for (const std::filesystem::path& path : paths) runs.push_back(read_run(path));
  const Comparison comparison = compare_runs(runs, plot);
  std::cout << (json ? comparison.json : comparison.table) << std::flush;
  spdlog::info("The plot is in {}", plot.string());
}

Command compare_command() {
  struct Arguments {
    std::vector<std::string> runs;
    std::string output = "compare.svg";
    bool json = false;
  };
  const auto arguments = std::make_shared<Arguments>();
  return {"compare",
          "Show how runs differ in their configs and results, averaged over seeds, and plot them together",
          "compare runs/transformer runs/transformer-2 --output dates.svg",
          {{"runs", &arguments->runs, "Folders of runs or of sweeps", true},
           {"--output", &arguments->output, "Where to draw the plot (default: compare.svg)"},
           {"--json", &arguments->json, "Print JSON"}},
          [arguments](const Registry&) {
            if (std::filesystem::path(arguments->output).extension() != ".svg") {
              throw ConfigError("--output must end in .svg, got " + arguments->output);
            }
            compare_folders(arguments->runs, arguments->output, arguments->json);
          }};
}

}  // namespace tensordict::detail
