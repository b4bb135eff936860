#include <tensordict/models/runs.h>
#include <tensordict/tools/commands/model_arguments.h>
#include <tensordict/tools/signals.h>

#include <c10/util/ScopeExit.h>
#include <spdlog/spdlog.h>

#include <iostream>

namespace tensordict::detail {
namespace {

namespace fs = std::filesystem;

struct TrainArguments : ModelArguments {
  std::string out;
  bool resume = false;
  std::optional<int64_t> extend;
};

/// runs/NAME, then runs/NAME-2 and so on: the first that is free or, to resume, the last that is taken.
fs::path default_folder(const fs::path& config, bool resume) {
  const fs::path whole = fs::weakly_canonical(fs::absolute(config));
  const std::string name = (fs::is_directory(whole) ? whole.filename() : whole.stem()).string();
  const auto numbered = [&](int number) {
    return fs::path("runs") / (number == 1 ? name : c10::str(name, '-', number));
  };
  int number = 1;
  while (fs::exists(numbered(number))) ++number;
  return numbered(resume && number > 1 ? number - 1 : number);
}

/// Takes the remaining steps, and returns early if a signal asks for that.
void take_steps(Trainer& trainer, Interruptions& interruptions, const Recipe::Run& run) {
  const double parameters = trainer.summary().at("parameters");
  interruptions.allow_for_saving(parameters);
  if (run.ranks.is_leader()) {
    spdlog::info("{} {} parameters for {} steps{}, in {}", trainer.steps_done() > 0 ? "Resuming" : "Training",
                 static_cast<int64_t>(parameters), trainer.last_step() - trainer.steps_done(),
                 run.ranks.size() > 1 ? c10::str(" on ", run.ranks.size(), " ranks") : "", run.out.string());
  }
  Progress progress(trainer);
  trainer.run([&](int64_t step, const Metrics& metrics) {
    if (run.ranks.is_leader()) progress.update(step, metrics);
    return !interruptions.should_stop();
  });
}

std::string describe_result(const Trainer& trainer) {
  std::string text = std::to_string(trainer.steps_done()) + " steps";
  if (trainer.steps_done() < trainer.last_step()) text += " (stopped early)";
  if (const Metrics summary = trainer.summary(); summary.contains("best_step")) {
    text += ", kept step " + std::to_string(static_cast<int64_t>(summary.at("best_step")));
  }
  return trainer.evaluation().empty() ? text : text + ", " + describe_evaluation(trainer.evaluation());
}

void train(const TrainArguments& arguments, const Registry& registry) {
  if (arguments.extend && *arguments.extend < 1) {
    throw ConfigError("--extend must be at least 1, got " + std::to_string(*arguments.extend));
  }
  // First, since the other ranks would wait for ever for one that fails before it has joined.
  const Ranks ranks = Ranks::join();
  const fs::path source = arguments.path();
  const Recipe recipe = arguments.recipe(registry);
  const bool goes_on = arguments.resume || arguments.extend;
  if (arguments.extend && arguments.out.empty() && !recipe.is_run()) {
    throw ConfigError("--extend needs the run folder, in place of the config or as --out");
  }
  use_threads(recipe.threads());
  const Recipe::Run run{.out = !arguments.out.empty()       ? fs::path(arguments.out)
                               : recipe.is_run() && goes_on ? source
                                                            : default_folder(source, goes_on),
                        .resume = arguments.resume,
                        .extend = arguments.extend.value_or(0),
                        .ranks = ranks};
  // A folder that holds anything else is refused, but a new one could take the name of another run's file.
  check_output(run.out, {});
  const auto on_closed_pipe = std::signal(SIGPIPE, SIG_IGN);
  const auto restore = c10::make_scope_exit([&] { std::signal(SIGPIPE, on_closed_pipe); });
  const std::string result = train_run(recipe, run);
  if (!run.ranks.is_leader()) return;
  // The result is in the run folder, so a reader who has left is no failure.
  if (!(std::cout << run.out.string() << ": " << result << '\n').flush() && errno == EPIPE) std::cout.clear();
}

}  // namespace

std::string train_run(const Recipe& recipe, const Recipe::Run& run) {
  // Until there is a step to lose, a signal ends the program as usual.
  Trainer trainer = recipe.trainer(run);
  Interruptions interruptions;
  if (!trainer.finished()) {
    take_steps(trainer, interruptions, run);
  } else if (run.ranks.is_leader()) {
    spdlog::info("{} has already finished", run.out.string());
  }
  run.ranks.leave();
  if (!run.ranks.is_leader()) return {};
  if (!trainer.finished()) {
    throw std::runtime_error(c10::str("interrupted; step ", trainer.steps_done(), " is saved in ", run.out.string(),
                                      ", and --resume continues from there"));
  }
  return describe_result(trainer);
}

Command train_command() {
  const auto arguments = std::make_shared<TrainArguments>();
  return {
      "train", "Train the pipeline of a config", "train transformer train.steps=500 --out runs/dates",
      arguments->with_all(
          "train.steps=500",
          {{"--out", &arguments->out, "The run folder (default: runs/NAME, numbered if that is taken)"},
           {"--resume", &arguments->resume, "Continue from the run's checkpoint, if it has one"},
           {"--extend", &arguments->extend, "Take this many more steps from the run's checkpoint, at its last rate"}}),
      [arguments](const Registry& registry) { train(*arguments, registry); }};
}

}  // namespace tensordict::detail
