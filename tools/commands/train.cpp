#include <tensordict/core/io/json.h>
#include <tensordict/models/config/assemble.h>
#include <tensordict/models/config/document.h>
#include <tensordict/models/text/pretrained.h>
#include <tensordict/models/train/checkpoint.h>
#include <tensordict/models/train/progress.h>
#include <tensordict/models/train/settings.h>
#include <tensordict/models/train/trainer.h>
#include <tensordict/tools/commands/command.h>
#include <tensordict/tools/samples.h>

#include <ATen/Parallel.h>

#include <csignal>
#include <iostream>

namespace tensordict::detail {
namespace {

namespace fs = std::filesystem;

struct Request {
  std::string config;
  std::vector<std::string> overrides;
  std::string out;
  bool resume = false;
};

volatile std::sig_atomic_t interrupted = 0;

/// Turns the first Ctrl-C or SIGTERM into a request to stop. A second Ctrl-C ends the program at once.
class Interruptions {
 public:
  Interruptions() {
    interrupted = 0;
    old_interrupt_ = std::signal(SIGINT, note);
    old_terminate_ = std::signal(SIGTERM, note);
  }
  Interruptions(const Interruptions&) = delete;
  Interruptions& operator=(const Interruptions&) = delete;
  ~Interruptions() {
    std::signal(SIGINT, old_interrupt_);
    std::signal(SIGTERM, old_terminate_);
  }

 private:
  static void note(int number) {
    interrupted = 1;
    if (number == SIGINT) std::signal(SIGINT, SIG_DFL);
  }

  void (*old_interrupt_)(int);
  void (*old_terminate_)(int);
};

/// A recipe for fine-tuning the model in a Hugging Face folder on a text.
Config pretrained_config(const fs::path& folder, const std::vector<std::string>& overrides) {
  const std::string quoted = dump_json(fs::absolute(folder).string());
  return parse_config(c10::str(pretrained_model_yaml(folder), "\ndata: {type: text, context: 128, tokenizer: ", quoted,
                               "}\nloss: {type: cross_entropy, in_keys: [logits, targets]}\n"
                               "optimizer: {lr: 5.0e-5, warmup_steps: 20, clip: 1.0}\n"
                               "train: {steps: 200, batch_size: 4, init: ",
                               quoted, "}\n"),
                      folder / "config.json", overrides);
}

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

void run(const Request& request, const Registry& registry) {
  const Interruptions interruptions;
  const fs::path source = find_config(request.config);
  const bool is_folder = fs::is_directory(source);
  const bool is_run = is_folder && fs::exists(source / kRunConfig);
  const Config root = !is_run && is_folder && is_pretrained(source)
                          ? pretrained_config(source, request.overrides)
                          : load_config(config_file(source), request.overrides);
  const fs::path folder = !request.out.empty()       ? fs::path(request.out)
                          : is_run && request.resume ? source
                                                     : default_folder(source, request.resume);
  if (const int64_t threads = read_settings(root).threads; threads > 0) at::set_num_threads(static_cast<int>(threads));

  const Cluster cluster = Cluster::join();
  const TrainResult result = train(
      root, registry,
      {.folder = folder, .resume = request.resume, .should_stop = [] { return interrupted != 0; }, .cluster = cluster});
  cluster.leave();
  if (!cluster.is_leader()) return;
  if (!result.finished) {
    throw std::runtime_error(c10::str("interrupted; step ", result.last.step, " is saved in ", folder.string(),
                                      ", and --resume continues from there"));
  }
  const std::string evaluation = describe_evaluation(result.last);
  std::cout << folder.string() << ": " << result.last.step << " steps" << (evaluation.empty() ? "" : ", ") << evaluation
            << '\n';
}

}  // namespace

Command train_command() {
  const auto request = std::make_shared<Request>();
  return {
      "train",
      "Train the pipeline of a config",
      "train transformer train.steps=500 --out runs/dates",
      {{"config", &request->config, "A YAML file, a sample's name, a run folder, or a Hugging Face GPT-2 folder", true},
       {"overrides", &request->overrides, "Fields to set, such as train.steps=500"},
       {"--out", &request->out, "The run folder (default: runs/NAME, numbered if that is taken)"},
       {"--resume", &request->resume, "Continue from the run's checkpoint, if it has one"}},
      [request](const Registry& registry) { run(*request, registry); }};
}

}  // namespace tensordict::detail
