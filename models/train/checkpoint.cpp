#include <tensordict/core/io/formats.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/text/pretrained.h>
#include <tensordict/models/train/checkpoint.h>

#include <charconv>

namespace tensordict::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* kVersionField = "checkpoint.version";
constexpr const char* kVersion = "1";

Checkpoint from_file(SafetensorsFile file, const fs::path& path) {
  Metadata& fields = file.metadata;
  if (!fields.contains(kVersionField)) fail<IoError>(path.string(), ": this is not a checkpoint");
  if (fields[kVersionField] != kVersion) {
    fail<IoError>(path.string(), ": the checkpoint has version ", quote(fields[kVersionField]),
                  ", and this release reads version ", kVersion);
  }
  int64_t step = -1;
  const std::string& text = fields["step"];
  std::from_chars(text.data(), text.data() + text.size(), step);
  if (step < 0 || !file.contents.contains("model"))
    fail<IoError>(path.string(), ": the checkpoint lacks its step or its model");
  return {std::move(file.contents), step, fields["config"], fields["vocabulary"], fields["fingerprint"]};
}

}  // namespace

void write_checkpoint(const Checkpoint& checkpoint, const fs::path& file) {
  write_safetensors(checkpoint.tensors, file,
                    {{kVersionField, kVersion},
                     {"step", std::to_string(checkpoint.step)},
                     {"config", checkpoint.config},
                     {"vocabulary", checkpoint.vocabulary},
                     {"fingerprint", checkpoint.fingerprint}});
}

Checkpoint read_checkpoint(const fs::path& file) { return from_file(read_safetensors(file), file); }

TensorDict read_weights(const fs::path& path) {
  std::error_code ignored;
  if (fs::exists(path / kRunConfig, ignored) || fs::exists(path / kRunCheckpoint, ignored)) {
    return read_checkpoint(path / kRunCheckpoint).tensors.get_tensordict("model");
  }
  if (is_pretrained(path)) return pretrained_weights(path);
  if (path.extension() != ".safetensors") return load(path);
  SafetensorsFile file = read_safetensors(path);
  if (!file.metadata.contains(kVersionField)) return file.contents;
  return from_file(std::move(file), path).tensors.get_tensordict("model");
}

}  // namespace tensordict::detail
