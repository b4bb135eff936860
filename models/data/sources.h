#pragma once

// The built-in data types, and what they share.

#include <tensordict/models/dataset.h>
#include <tensordict/models/registry.h>

namespace tensordict::detail {

std::shared_ptr<DataSource> make_text_data(const DataConfig& config);
std::shared_ptr<DataSource> make_pair_data(const DataConfig& config);
std::shared_ptr<DataSource> make_stored_data(const DataConfig& config);
std::shared_ptr<DataSource> make_table_data(const DataConfig& config);
std::shared_ptr<DataSource> make_bracket_data(const DataConfig& config);
std::shared_ptr<DataSource> make_stored_forest(const DataConfig& config);
std::shared_ptr<DataSource> make_tree_data(const DataConfig& config);
TypeInfo text_info();
TypeInfo pair_info();
TypeInfo stored_info();
TypeInfo table_info();
TypeInfo bracket_info();
TypeInfo forest_info();
TypeInfo tree_info();

/// All but `tree`, which the games add, since it may be a game's.
void register_data(Registry& registry);

inline bool is_produced(const DataSource& data) { return dynamic_cast<const ProducedSource*>(&data) != nullptr; }
/// `learner`, inside the algorithm that makes the rows of `data` if that is a ProducedSource.
std::shared_ptr<Algorithm> with_producer(std::shared_ptr<Algorithm> learner, DataSource& data, at::Device device);

/// The largest text file that is read.
constexpr std::size_t kMaxTextBytes = std::size_t{1} << 30;

/// A config may leave the path to the command line.
Field path_field(const char* about);
std::filesystem::path data_path(const Config& config, std::string_view what);

/// As TextReader takes it.
Field encoding_field(std::string& encoding);
/// Throws ConfigError if `data` is of a built-in type, and names another encoding for a file that is UTF-8 and not
/// ASCII.
void check_encoding(const Config& data);
Field delimiter_field(std::string& delimiter);
/// The character of a `delimiter` or a `decimal`; nothing if it is to be found from the file.
std::optional<char> mark_named(std::string_view name);

/// The fields of `data` that tell how its own file is spelled, and so say nothing of `file`: `encoding`, `delimiter`
/// and `decimal`, unless `file` is that file or an override gave them.
std::vector<std::string> fields_of_other_file(const Config& data, const std::filesystem::path& file);

Field validation_field(const char* about = "The share that is held out.", double most = 0.9);
/// That field; or 1, if every row is to be held out.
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
