#pragma once

#include <tensordict/core/tree.h>
#include <tensordict/nn/module.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace tensordict {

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
  struct Pass {
    int64_t batch_size = 0;
    Timing forward;
    std::optional<Timing> backward;  ///< Nothing if no output has a gradient.
  };
  /// One sample, with its start counted from that of the profile.
  struct Span {
    std::string name;
    int64_t batch_size = 0;
    double start_us = 0;
    double duration_us = 0;
  };

  int64_t threads = 0;
  int64_t nodes = 0;
  std::vector<Gather> gather;
  std::vector<Module> modules;
  std::vector<Pass> passes;
  std::vector<Span> spans;
};

/// For each batch size, times `tree.gather` beside two baselines, and then each step of `model` and its backward pass,
/// in the model's present mode and on its device. Weights, gradients and buffers are left as they were.
/// Throws ConfigError for options that are out of range.
Profile profile(const Tree& tree, TensorDictModule& model, const ProfileOptions& options = {});

/// Tables to read, JSON as docs/trees.md describes it, and the spans in Chrome's trace format.
std::string to_table(const Profile& profile);
std::string to_json(const Profile& profile);
std::string to_chrome_trace(const Profile& profile);

}  // namespace tensordict
