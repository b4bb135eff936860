#include <tensordict/core/io/formats.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/model/weights/checkpoint.h>

#include <charconv>

namespace tensordict::detail {
namespace {

constexpr const char* kVersionField = "checkpoint.version";
constexpr const char* kVersion = "1";

int64_t count_in(const std::string& text, int64_t fallback) {
  std::from_chars(text.data(), text.data() + text.size(), fallback);
  return fallback;
}

}  // namespace

void write_checkpoint(const Checkpoint& checkpoint, const std::filesystem::path& file) {
  Metadata fields{{kVersionField, kVersion},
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
  write_safetensors(checkpoint.tensors, file, std::move(fields));
}

Checkpoint read_checkpoint(const std::filesystem::path& file) {
  SafetensorsFile stored = read_safetensors(file);
  Metadata& fields = stored.metadata;
  if (!fields.contains(kVersionField)) fail<IoError>(file.string(), ": this is not a checkpoint");
  if (fields[kVersionField] != kVersion) {
    fail<IoError>(file.string(), ": the checkpoint has version ", quote(fields[kVersionField]),
                  ", and this release reads version ", kVersion);
  }
  const int64_t step = count_in(fields["step"], -1);
  if (step < 0 || !stored.contents.contains("model")) {
    fail<IoError>(file.string(), ": the checkpoint lacks its step or its model");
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
          .files = fields["files"]};
}

bool is_checkpoint(const std::filesystem::path& file) {
  return read_safetensors(file).metadata.contains(kVersionField);
}

}  // namespace tensordict::detail
