#include <tensordict/models/runs.h>
#include <tensordict/tools/commands/command.h>

#include <spdlog/spdlog.h>

#include <iostream>

namespace tensordict::detail {

Command compare_command() {
  struct Arguments {
    std::vector<std::string> runs;
    std::string output = "compare.svg";
    bool json = false;
  };
  const auto arguments = std::make_shared<Arguments>();
  return {"compare",
          "Show how runs differ in their configs and results, and plot them together",
          "compare runs/transformer runs/transformer-2 --output dates.svg",
          {{"runs", &arguments->runs, "Run folders", true},
           {"--output", &arguments->output, "Where to draw the plot (default: compare.svg)"},
           {"--json", &arguments->json, "Print JSON"}},
          [arguments](const Registry&) {
            if (std::filesystem::path(arguments->output).extension() != ".svg") {
              throw ConfigError("--output must end in .svg, got " + arguments->output);
            }
            check_output(arguments->output, {arguments->runs.begin(), arguments->runs.end()});
            std::vector<RunRecord> runs;
            runs.reserve(arguments->runs.size());
            for (const std::string& folder : arguments->runs) runs.push_back(read_run(folder));
            const Comparison comparison = compare_runs(runs, arguments->output);
            std::cout << (arguments->json ? comparison.json : comparison.table);
            spdlog::info("The plot is in {}", arguments->output);
          }};
}

}  // namespace tensordict::detail
