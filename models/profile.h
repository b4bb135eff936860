#pragma once

#include <tensordict/core/tree.h>
#include <tensordict/nn/module.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace tensordict {

class Algorithm;

struct ProfileOptions {
  std::vector<int64_t> batch_sizes{1, 16, 256};
  /// A measurement ends after `repeats` samples, or after `seconds` once it has three.
  int64_t repeats = 200;
  double seconds = 1;
  /// Runs matrix products in bfloat16, as `train.precision` does.
  bool bfloat16 = false;
  /// Makes the model's input for a batch size. By default, that many random nodes are gathered.
  std::function<TensorDict(int64_t)> make_batch{};
  /// Runs as a last step, and the backward pass starts from its outputs rather than from the model's.
  ModulePtr loss{};
  /// Cuts a batch into pieces that run one by one, as `DataSource::split_batch` does. Their times are summed.
  std::function<std::vector<TensorDict>(const TensorDict& batch)> split{};
  /// An optimizer's step, which is timed after the backward pass. Give it copies of the weights, with gradients.
  std::function<void()> update{};
  /// Profiles inference, and times `compile(model)` beside it: evaluation mode on the CPU, and no `loss`, `update`,
  /// `bfloat16` or backward pass.
  bool compiled = false;
};

/// What `profile` measured.
struct Profile {
  struct Timing {
    double median_us = 0;
    double p99_us = 0;
    int64_t samples = 0;
  };
  struct Gather {
    int64_t batch_size = 0;
    int64_t bytes = 0;  ///< In the gathered batch.
    Timing tree;
    Timing stack;         ///< Stacking one tensor for each node, field by field.
    Timing index_select;  ///< On each field.
    double rows_per_s = 0;
    double gb_per_s = 0;
  };
  struct Module {
    int64_t batch_size = 0;
    std::string name;  ///< The step's path through nested sequences.
    std::string type;
    Timing forward;
    double share = 0;  ///< Of the summed medians at this batch size, from 0 to 1.
  };
  /// One leaf of the batches.
  struct Entry {
    std::string name;
    std::vector<int64_t> shape;  ///< In one of them, or in its last piece.
    std::string dtype;
    std::optional<double> padding{};  ///< For the mask of a sequence, the share of its positions that are false.
  };
  /// Bytes in tensors.
  struct Memory {
    int64_t weights = 0;  ///< Parameters and buffers.
    int64_t batch = 0;
    int64_t peak = 0;  ///< The most that the forward and backward passes held at once, besides those two.
  };
  /// All calls of one kernel of a plan, in one step or run.
  struct Kernel {
    std::string name;   ///< With its sizes.
    std::string where;  ///< Its module.
    double calls = 0;
    double mean_us = 0;
    double flops = 0;
    double bytes = 0;  ///< Read and written.
  };
  struct Compiled {
    Timing forward;  ///< On the same batches as the plain one.
    Timing run;      ///< `CompiledModule::run`, on one of them.
    std::vector<std::string> fallbacks;
    std::vector<Kernel> kernels{};  ///< Of `run`, the costliest first.
  };
  struct Pass {
    int64_t batch_size = 0;
    Timing forward;
    std::optional<Timing> backward;  ///< Nothing if no output has a gradient.
    Timing batch{};                  ///< Building it.
    std::optional<Timing> optimizer{};
    std::optional<Compiled> compiled{};
    std::vector<Entry> entries{};
    Memory memory{};
    int64_t pieces = 1;  ///< That `split` made of that batch.
  };
  /// All calls of one ATen operation or kernel in a pass, with the operations that they call.
  struct Operation {
    std::string name;
    double median_us = 0;
    double calls = 0;
    double flops = 0;
  };
  /// What a part and those inside it do in one direction of one pass.
  struct Work : Timing {
    double own_us = 0;  ///< With the `median_us` of the parts inside, this adds up to `median_us`.
    double flops = 0;   ///< Of matrix products, convolutions and attention: two for each multiply-add.
    int64_t allocations = 0;
    int64_t allocated_bytes = 0;
    std::vector<Operation> operations{};  ///< The costliest first.

    double gflop_per_s() const { return median_us > 0 ? flops / median_us / 1e3 : 0; }
  };
  /// A module that ran, a layer whose weights were read, or a stretch of code under `RECORD_USER_SCOPE`.
  struct Part {
    int64_t batch_size = 0;
    std::string name;  ///< Its dotted path.
    std::string type;
    std::vector<int64_t> shape;  ///< Of its first output.
    Work forward;
    std::optional<Work> backward;  ///< Nothing if no gradient passes through it.
    std::vector<Part> parts;
  };
  /// One sample, with its start counted from that of the profile.
  struct Span {
    std::string name;
    int64_t batch_size = 0;
    double start_us = 0;
    double duration_us = 0;
  };

  /// What a step does under one `RECORD_USER_SCOPE`, such as `acting`, `search` or `optimizer`.
  struct Phase {
    std::string name;
    double calls = 0;
    double mean_us = 0;
    std::vector<Phase> phases{};  ///< Those inside it.
  };
  /// An algorithm's own steps, as training takes them. All figures are means for one step.
  struct Steps {
    int64_t samples = 0;
    double mean_us = 0;
    int64_t first_steps = 0;  ///< Those before the samples, which record and plan,
    double first_us = 0;      ///< and their time in all.
    std::vector<Phase> phases{};
    std::vector<Kernel> kernels{};         ///< The costliest first.
    std::vector<std::string> fallbacks{};  ///< What stayed eager, and why.
  };

  int64_t threads = 0;
  int64_t nodes = 0;
  std::vector<Gather> gather;
  std::vector<Module> modules;
  std::vector<Pass> passes;
  std::vector<Span> spans;
  /// For each batch size, `model` and then `loss`.
  std::vector<Part> parts{};
  /// For each batch size, one forward and backward pass down to its operations. A span precedes those inside it.
  std::vector<Span> nested_spans{};
  std::optional<Steps> steps{};
};

/// For each batch size, times `tree.gather` beside two baselines, and then the parts of `model`, forward and backward,
/// in the model's present mode and on its device. Weights, gradients and buffers are left as they were.
/// Throws ConfigError for options that are out of range.
Profile profile(const Tree& tree, TensorDictModule& model, const ProfileOptions& options = {});
/// The same without gathers. `options.make_batch` is needed.
Profile profile(TensorDictModule& model, const ProfileOptions& options);

/// Takes the first of `steps` steps of `algorithm` on `device`, so its model learns, and fills in `Profile::steps`.
/// Of the options, only `repeats` and `seconds` count.
Profile profile(Algorithm& algorithm, const ProfileOptions& options = {}, int64_t steps = 1000,
                at::Device device = at::kCPU);

/// Tables to read, JSON as docs/profiling.md describes it, and the spans in Chrome's trace format.
std::string to_table(const Profile& profile);
std::string to_json(const Profile& profile);
std::string to_chrome_trace(const Profile& profile);

}  // namespace tensordict
