#include <tensordict/core/support/message.h>
#include <tensordict/models/runs.h>
#include <tensordict/tools/child.h>
#include <tensordict/tools/commands/model_arguments.h>
#include <tensordict/tools/signals.h>

#include <ATen/Parallel.h>
#include <spdlog/spdlog.h>

#include <cstdlib>
#include <list>
#include <set>
#include <thread>

namespace tensordict::detail {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMostRunsOfSweep = 10'000;
constexpr std::chrono::milliseconds kSweepPause{10};

struct SweepArguments {
  std::string config;
  std::vector<std::string> fields;
  std::optional<int64_t> seeds;
  std::string out;
  int64_t jobs = 1;
  bool json = false;
};

struct SweepRun {
  std::size_t combination;
  Recipe recipe;
  fs::path folder{};
};

/// Takes any `train.seed` out of `fields`, and returns its overrides.
std::vector<std::string> take_seeds(std::vector<std::string>& fields) {
  const auto is_seed = [](const std::string& field) { return field.starts_with("train.seed="); };
  if (std::ranges::count_if(fields, is_seed) > 1)
    fail<ConfigError>("train.seed is given twice; part its values by commas");
  const auto found = std::ranges::find_if(fields, is_seed);
  std::vector<std::string> seeds = found == fields.end() ? std::vector<std::string>() : split_override(*found);
  std::erase_if(fields, is_seed);
  return seeds;
}

/// Seed by seed, so that a sweep that is stopped has something to say of every combination. The configs are read
/// now, and a later edit does not reach them.
std::vector<SweepRun> read_recipes(const SweepArguments& arguments, const std::vector<std::string>& seeds,
                                   const std::vector<Combination>& combinations, const Registry& registry) {
  if (seeds.size() > 1 && arguments.seeds) fail<ConfigError>("give --seeds or several values of train.seed, not both");
  const int64_t count = seeds.size() > 1 ? std::ssize(seeds) : arguments.seeds.value_or(1);
  if (count < 1) fail<ConfigError>("--seeds must be at least 1, got ", count);
  if (count > kMostRunsOfSweep / std::ssize(combinations)) {
    fail<ConfigError>("a sweep has at most ", kMostRunsOfSweep, " runs; this one has ", count, " times ",
                      combinations.size());
  }
  const Warn warn_once = [said = std::make_shared<std::set<std::string>>()](const std::string& message) {
    if (said->insert(message).second) log_warning(message);
  };
  const fs::path config = find_config(arguments.config);
  std::vector<SweepRun> runs;
  for (int64_t i = 0; i < count; ++i) {
    for (std::size_t k = 0; k < combinations.size(); ++k) {
      const auto read = [&](const std::string& seed) {
        std::vector<std::string> overrides = combinations[k].overrides;
        if (!seed.empty()) overrides.push_back(seed);
        return Recipe(config, {.overrides = overrides, .warn = warn_once}, registry);
      };
      const std::uint64_t first = (i > 0 ? runs[k].recipe : read(seeds.empty() ? "" : seeds[0])).options().seed;
      runs.push_back({k, read(seeds.size() > 1 ? seeds[i] : c10::str("train.seed=", static_cast<int64_t>(first + i)))});
    }
  }
  return runs;
}

void place_runs(std::vector<SweepRun>& runs, const std::vector<Combination>& combinations) {
  for (SweepRun& run : runs) run.folder = combinations[run.combination].run(run.recipe.options().seed);
}

/// Sets up a trainer for each combination, which writes nothing: for a run that has begun, if there is one, so that a
/// changed config is refused. A child does it, since one that is forked later could not use what that starts, as CUDA.
void check_combinations(const std::vector<SweepRun>& runs, const std::vector<Combination>& combinations) {
  std::map<std::size_t, const SweepRun*> samples;
  for (const SweepRun& run : runs) {
    if (!samples.contains(run.combination) || fs::exists(run.folder / "checkpoint.safetensors"))
      samples[run.combination] = &run;
  }
  Child checker([&] {
    for (const auto& [k, run] : samples) {
      try {
        use_threads(run->recipe.threads());
        run->recipe.trainer({.out = run->folder, .resume = true});
      } catch (const Error& error) {
        if (combinations.size() == 1) throw;
        fail<ConfigError>("with ", c10::Join(" ", combinations[k].overrides), ": ", error.what());
      }
    }
    return std::string();
  });
  std::optional<Child::Result> result;
  while (!(result = checker.poll())) std::this_thread::sleep_for(kSweepPause);
  if (result->sort == Child::Result::Sort::BadInput) throw ConfigError(result->text);
  if (result->sort == Child::Result::Sort::Failure) throw std::runtime_error("the check failed: " + result->text);
}

/// With at most `share` threads, unless that is 0.
std::string train_in_child(const SweepRun& run, int64_t share) {
  const int64_t asked = run.recipe.threads();
  const int64_t threads = share > 0 && (asked == 0 || asked > share) ? share : asked;
  if (share > 0) setenv("OMP_NUM_THREADS", std::to_string(threads).c_str(), 1);  // for an environment's processes
  use_threads(threads);
  return train_run(run.recipe, {.out = run.folder, .resume = true});
}

struct SweepJob {
  SweepJob(const SweepRun& run, int64_t share)
      : name(run.folder.string()), child([&] { return train_in_child(run, share); }, name + ".log") {}

  std::string name;
  Child child;
};

/// Returns the folders of those that failed. Throws once all have stopped, if a signal asks for that.
std::vector<std::string> train_all(const std::vector<SweepRun>& runs, int64_t most_jobs) {
  const int64_t at_once = std::min<int64_t>(most_jobs, std::ssize(runs));
  const int64_t cores = at::get_num_threads();
  if (at_once > cores) log_warning(c10::str(at_once, " jobs share ", cores, cores == 1 ? " core." : " cores."));
  const int64_t share = most_jobs > 1 ? std::max<int64_t>(cores / std::max<int64_t>(at_once, 1), 1) : 0;

  Interruptions interruptions;
  interruptions.wait_without_limit();
  std::list<SweepJob> jobs;
  std::vector<std::string> failed;
  std::size_t ended = 0;
  bool stopping = false;
  for (auto next = runs.begin(); !jobs.empty() || (next != runs.end() && !stopping);) {
    if (!stopping && interruptions.should_stop()) {
      stopping = true;
      for (const SweepJob& job : jobs) job.child.stop();
    }
    while (!stopping && next != runs.end() && std::ssize(jobs) < at_once) jobs.emplace_back(*next++, share);
    std::this_thread::sleep_for(kSweepPause);
    jobs.remove_if([&](SweepJob& job) {
      const std::optional<Child::Result> result = job.child.poll();
      if (!result) return false;
      if (result->sort == Child::Result::Sort::Done) {
        spdlog::info("[{}/{}] {}: {}", ++ended, runs.size(), job.name, result->text);
      } else if (!interruptions.should_stop()) {
        spdlog::error("[{}/{}] {} failed: {}", ++ended, runs.size(), job.name, result->text);
        failed.push_back(job.name);
      }
      return true;
    });
  }
  if (ended < runs.size()) {
    throw std::runtime_error(c10::str("interrupted with ", runs.size() - ended, " of ", runs.size(),
                                      " runs to finish; the same command goes on from there"));
  }
  return failed;
}

void sweep(const SweepArguments& arguments, const Registry& registry) {
  if (arguments.jobs < 1) fail<ConfigError>("--jobs must be at least 1, got ", arguments.jobs);
  if (arguments.out.empty()) fail<ConfigError>("--out must name a folder");
  if (Ranks::join().size() > 1) fail<ConfigError>("sweep starts its own processes; run it without mpiexec");
  check_output(arguments.out, {});
  std::vector<std::string> fields = arguments.fields;
  const std::vector<std::string> seeds = take_seeds(fields);
  const std::vector<Combination> combinations = plan_sweep(arguments.out, fields);
  std::vector<SweepRun> runs = read_recipes(arguments, seeds, combinations, registry);
  place_runs(runs, combinations);
  check_combinations(runs, combinations);

  place_runs(runs, begin_sweep(arguments.out, fields));
  const std::size_t all = runs.size();
  const std::size_t finished =
      std::erase_if(runs, [](const SweepRun& run) { return fs::exists(run.folder / "summary.json"); });
  spdlog::info("{} of {} runs to train, in {}", all - finished, all, arguments.out);
  const std::vector<std::string> failed = train_all(runs, arguments.jobs);
  if (failed.size() < all) compare_folders({arguments.out}, fs::path(arguments.out) / "compare.svg", arguments.json);
  if (!failed.empty()) {
    throw std::runtime_error(c10::str(failed.size(), " of ", all, " runs failed: ", list_names(failed),
                                      "; each has a .log file beside its folder"));
  }
}

}  // namespace

Command sweep_command() {
  const auto arguments = std::make_shared<SweepArguments>();
  return {"sweep",
          "Train each combination of some values with several seeds, and compare them",
          "sweep ppo_cart_pole optimizer.lr=0.0003,0.001 --seeds 3 --out runs/rates --jobs 2",
          {{"config", &arguments->config, "A config, a sample's name or a run folder", true},
           {"overrides", &arguments->fields, "Fields to set, each to one value or to several in turn: key=a,b,c"},
           {"--seeds", &arguments->seeds, "How many seeds, counting up from train.seed (default: 1)"},
           {"--out", &arguments->out, "The folder for the runs. One that holds a sweep goes on.", true},
           {"--jobs", &arguments->jobs, "How many runs at once, which share the cores (default: 1)"},
           {"--json", &arguments->json, "Print the comparison as JSON"}},
          [arguments](const Registry& registry) { sweep(*arguments, registry); }};
}

}  // namespace tensordict::detail
