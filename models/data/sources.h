#pragma once

// The built-in data types, and what they share; docs/configs.md explains their fields.

#include <tensordict/models/dataset.h>

namespace tensordict::detail {

std::shared_ptr<DataSource> make_text_data(const DataConfig& config);
std::shared_ptr<DataSource> make_pair_data(const DataConfig& config);
std::shared_ptr<DataSource> make_stored_data(const DataConfig& config);
std::shared_ptr<DataSource> make_table_data(const DataConfig& config);
std::shared_ptr<DataSource> make_tree_data(const DataConfig& config);

inline bool is_produced(const DataSource& data) { return dynamic_cast<const ProducedSource*>(&data) != nullptr; }
/// `learner`, inside the algorithm that makes the rows of `data` if that is a ProducedSource.
std::shared_ptr<Algorithm> with_producer(std::shared_ptr<Algorithm> learner, DataSource& data, at::Device device);

/// The largest text file that is read.
constexpr std::size_t kMaxTextBytes = std::size_t{1} << 30;

/// The `path` field, which a config may leave to the command line.
std::filesystem::path data_path(const Config& config, std::string_view what);

/// The `encoding` field, as TextReader takes it.
std::string read_encoding(const Config& config);
/// Throws ConfigError if `data` is of a built-in type, and names another encoding for a file that is UTF-8 and not
/// ASCII.
void check_encoding(const Config& data);
/// The `delimiter` field; nothing if it is to be found from the file.
std::optional<char> read_delimiter(const Config& config);

/// The fields of `data` that tell how its own file is spelled, and so say nothing of `file`: `encoding`, `delimiter`
/// and `decimal`, unless `file` is that file or an override gave them.
std::vector<std::string> fields_of_other_file(const Config& data, const std::filesystem::path& file);

/// The `validation` field, of at most `most`; or 1, if every row is to be held out.
double held_out_share(const DataConfig& config, double most = 0.9);
/// That share of `total`. Short of all, it is at least one, unless the share is 0 or that would leave none.
int64_t held_out_count(double share, int64_t total);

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
