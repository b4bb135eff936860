#pragma once

// The parts of a state that stay the same from one checkpoint to the next, as most rows of a replay buffer do.
// A part is a tensordict at `saved_once.NAME`, at any level of the state, and its name follows from its contents.
// So it is written once, to a file of that name, and the checkpoint has an empty tensor in its place.

#include <tensordict/core/tensordict.h>

#include <filesystem>
#include <string>
#include <vector>

namespace tensordict::detail {

struct StatePart {
  int64_t number = 0;  // says where it belongs
  std::string name{};
  TensorDict contents{{}, {}};
};

/// Reads all of `contents`, so keep the result. `number` is at least 0.
std::string name_part(int64_t number, const TensorDict& contents);
/// `state` has batch size [].
void add_part(TensorDict& state, const std::string& name, const TensorDict& contents);
/// Those that were added to this level, by their numbers. Throws IoError if one has not been read.
std::vector<StatePart> parts_of(const TensorDict& state);

/// The keys of all parts at any level, read or not.
Keys find_parts(const TensorDict& state);
/// Writes those that `folder` lacks. Returns `state` with empty tensors in the place of all.
TensorDict write_parts(const TensorDict& state, const std::filesystem::path& folder);
/// Maps them into `state` again. Throws IoError if one is missing or damaged.
void read_parts(TensorDict& state, const std::filesystem::path& folder);
/// Removes all others from `folder`, with what killed saves have left there.
void keep_only_parts(const Keys& kept, const std::filesystem::path& folder);

}  // namespace tensordict::detail
