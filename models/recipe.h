#pragma once

#include <tensordict/models/model.h>
#include <tensordict/models/profile.h>
#include <tensordict/models/train.h>

namespace tensordict {

namespace detail {
class Origin;
struct AssemblerOptions;
}  // namespace detail

/// A whole config, with its options read: all that the commands `train`, `eval`, `check` and `profile` do.
/// Each function builds the config anew, after seeding LibTorch's default generators with `train.seed`.
class Recipe {
 public:
  /// Takes every path that `open_model` does; a Hugging Face folder gives a recipe for fine-tuning on a text.
  /// `options.weights` stands for `train.init` in training. Throws ConfigError for a mistake in the options.
  explicit Recipe(const std::filesystem::path& path, OpenOptions options = {}, Registry registry = Registry::builtin());

  /// Without `metrics`, which are built with the model.
  const TrainOptions& options() const { return options_; }
  /// `train.threads`, for a program to give to `at::set_num_threads`; 0 if it is not set.
  int64_t threads() const { return threads_; }
  /// Whether the path is a run folder.
  bool is_run() const;

  /// As in TrainOptions.
  struct Run {
    std::filesystem::path out{};
    bool resume = false;
    int64_t extend = 0;
    Ranks ranks{};
  };
  Trainer trainer(const Run& run) const;

  /// For an agent. What is not given is as in its evaluations during training; see `rl::EvaluationOptions`.
  struct Episodes {
    std::optional<int64_t> count{};
    std::optional<std::uint64_t> seed{};
    std::filesystem::path video{};
    std::filesystem::path output{};
  };
  /// The algorithm's evaluation of the trained weights, and how many `rows` it covered if they come from `data`.
  /// Those are the held-out rows; or all, if an override of `data.path` names other data or `data.validation` is 1.
  /// An agent's also has the 95% interval of its return, as `return_low` and `return_high`, and its `episodes`.
  Metrics evaluate(const Episodes& episodes) const;
  Metrics evaluate() const { return evaluate(Episodes()); }

  struct Outline {
    std::string table;  ///< Each step's keys, shapes and parameters.
    std::string dot;    ///< A Graphviz drawing of which step hands which key to which.
  };
  /// Builds all that it can without training, and warns of results that are lost.
  Outline check() const;

  /// Times the config's data or random inputs, the model with any trained weights, its loss and its optimizer. With no
  /// `batch_sizes`, around `train.batch_size`. With a `trace` path, also writes `to_chrome_trace` there.
  Profile profile(ProfileOptions options, const std::filesystem::path& trace = {}) const;

 private:
  friend Model open_model(const std::filesystem::path& path, const OpenOptions& options, const Registry& registry);

  detail::Assembler assemble(detail::AssemblerOptions options) const;
  static std::shared_ptr<Algorithm> build_algorithm(detail::Assembler& assembler, TrainOptions& options);

  std::shared_ptr<const detail::Origin> origin_;
  OpenOptions open_;
  Registry registry_;
  Config root_;
  TrainOptions options_;
  int64_t threads_;
};

/// The registry's types and their fields, as Markdown: all, or the entry of `type`. Throws ConfigError if it has none.
std::string config_reference(const Registry& registry, const std::string& type = {});

/// Has the library check each large CPU tensor against the machine's memory while it builds a config and in the first
/// step of training, so that an absurd size is an error and not a killed process. For those moments it stands in for
/// LibTorch's CPU allocator, which is why a program must ask for it.
void watch_memory(bool on);

}  // namespace tensordict
