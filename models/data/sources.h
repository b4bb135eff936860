#pragma once

// The built-in data sources but the trees; docs/configs.md explains their fields.

#include <tensordict/models/config.h>
#include <tensordict/models/data.h>
#include <tensordict/models/text/tokenizer.h>

namespace tensordict::detail {

/// A source of text, whose vocabulary goes into checkpoints.
class TextualSource : public DataSource {
 public:
  virtual TokenizerPtr tokenizer() const = 0;
};

std::shared_ptr<DataSource> make_text_source(const Config& config);
std::shared_ptr<DataSource> make_pair_source(const Config& config);
std::shared_ptr<DataSource> make_stored_source(const Config& config);

/// The largest text file that is read.
constexpr std::size_t kMaxTextBytes = std::size_t{1} << 30;

/// The `path` field, which a config may leave to the command line.
std::filesystem::path data_path(const Config& config, std::string_view what);

/// How many of `total` the `validation` field holds out: at least one, unless that is 0 or would leave none.
int64_t held_out_count(const Config& config, int64_t total);

/// A 64-bit FNV-1a hash, which is the same on every platform and in every release.
class Fingerprint {
 public:
  Fingerprint& add(std::string_view bytes);
  std::uint64_t value() const { return hash_; }
  std::string str() const { return std::to_string(hash_); }

 private:
  std::uint64_t hash_ = 0xCBF29CE484222325;
};

}  // namespace tensordict::detail
