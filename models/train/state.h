#pragma once

// Moves an algorithm's state to and from checkpoints, other runs and other ranks.

#include <tensordict/models/model.h>
#include <tensordict/models/model/weights/checkpoint.h>
#include <tensordict/models/train/algorithm.h>
#include <tensordict/models/train/run/files.h>

namespace tensordict::detail {

/// The tensors of a checkpoint.
TensorDict whole_state(const Algorithm& algorithm, int64_t seed);
void load_whole_state(Algorithm& algorithm, const TensorDict& tensors);

/// Loads the model's weights from anything that `read_weights` takes. Throws ConfigError if they were trained on other
/// tokens than the algorithm's, since they would load and mean nothing. Tokens and positions that follow theirs
/// keep the weights that they have, as does whatever `edits` ignores.
void load_trained_weights(Algorithm& algorithm, const std::filesystem::path& from, const WeightEdits& edits);

/// That of the data on which the weights were trained; empty if it is not known.
std::string fingerprint_of_weights(const std::filesystem::path& from);

/// Sets `run.files`, once the fingerprint is known. If `earlier`, which it resumes, has no digest of one, adds that.
void identify_files(const NamedFiles& files, Checkpoint& run, Checkpoint* earlier, const Warn& warn);

/// Throws ConfigError, naming what differs, unless the run that saved `earlier` can go on as `now` describes.
/// What may differ are the paths in `changeable`, the fields of `train` whose table says so, and where a file is.
void check_resumable(const Checkpoint& earlier, const Checkpoint& now, std::vector<std::string> changeable,
                     const std::filesystem::path& folder);

/// Throws ConfigError on every rank, naming what differs, unless all describe the same run.
void check_ranks_agree(const Checkpoint& run, const Ranks& ranks);
/// Gives every rank the mean of their batch norms' running statistics, so that all play, act and resume as one model.
void share_batch_statistics(const torch::nn::Module& model, const Ranks& ranks);

}  // namespace tensordict::detail
