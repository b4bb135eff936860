#include <tensordict/core/io/formats.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/config/support/paths.h>
#include <tensordict/models/model/weights/checkpoint.h>
#include <tensordict/models/model/weights/parts.h>

#include <charconv>

namespace tensordict::detail {
namespace {

constexpr const char* kVersionField = "checkpoint.version";
constexpr const char* kVersion = "1";
constexpr const char* kVersionWithParts = "2";

int64_t count_in(const std::string& text, int64_t fallback) {
  std::from_chars(text.data(), text.data() + text.size(), fallback);
  return fallback;
}

}  // namespace

void write_checkpoint(const Checkpoint& checkpoint, const std::filesystem::path& file) {
  // The parts come first, so that a checkpoint never names one that is missing.
  const TensorDict tensors = write_parts(checkpoint.tensors, file.parent_path() / kRunParts);
  Metadata fields{{kVersionField, find_parts(tensors).empty() ? kVersion : kVersionWithParts},
                  {"step", std::to_string(checkpoint.step)},
                  {"config", checkpoint.config},
                  {"vocabulary", checkpoint.vocabulary},
                  {"fingerprint", checkpoint.fingerprint}};
  if (!checkpoint.schema.empty()) fields["schema"] = checkpoint.schema;
  if (!checkpoint.files.empty()) fields["files"] = checkpoint.files;
  if (!checkpoint.unlogged.empty()) fields["unlogged"] = checkpoint.unlogged;
  if (checkpoint.extended_to > 0) {
    fields["extended_from"] = std::to_string(checkpoint.extended_from);
    fields["extended_to"] = std::to_string(checkpoint.extended_to);
  }
  write_safetensors(tensors, file, std::move(fields));
}

Checkpoint read_checkpoint(const std::filesystem::path& file) {
  SafetensorsFile stored = read_safetensors(file);
  Metadata& fields = stored.metadata;
  if (!fields.contains(kVersionField)) fail<IoError>(file.string(), ": this is not a checkpoint");
  if (fields[kVersionField] != kVersion && fields[kVersionField] != kVersionWithParts) {
    fail<IoError>(file.string(), ": the checkpoint has version ", quote(fields[kVersionField]),
                  ", and this release reads versions ", kVersion, " and ", kVersionWithParts);
  }
  const int64_t step = count_in(fields["step"], -1);
  if (step < 0 || !stored.contents.contains("model")) {
    fail<IoError>(file.string(), ": the checkpoint lacks its step or its model");
  }
  std::string lacking;
  try {
    read_parts(stored.contents, file.parent_path() / kRunParts);
  } catch (const IoError& error) {
    lacking = error.what();
  }
  return {.tensors = std::move(stored.contents),
          .step = step,
          .config = fields["config"],
          .vocabulary = fields["vocabulary"],
          .fingerprint = fields["fingerprint"],
          .extended_from = count_in(fields["extended_from"], 0),
          .extended_to = count_in(fields["extended_to"], 0),
          .schema = fields["schema"],
          .unlogged = fields["unlogged"],
          .files = fields["files"],
          .lacking = std::move(lacking)};
}

void remove_unused_parts(const std::filesystem::path& run) {
  if (!is_there(run / kRunParts)) return;
  Keys used;
  for (const char* file : {kRunCheckpoint, kRunBest}) {
    if (is_there(run / file))
      std::ranges::move(find_parts(read_safetensors(run / file).contents), std::back_inserter(used));
  }
  keep_only_parts(used, run / kRunParts);
}

bool is_checkpoint(const std::filesystem::path& file) {
  return read_safetensors(file).metadata.contains(kVersionField);
}

}  // namespace tensordict::detail
