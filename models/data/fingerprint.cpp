#include <tensordict/core/io/files.h>
#include <tensordict/core/support/dtype.h>
#include <tensordict/core/support/hash.h>
#include <tensordict/models/config/support/raw.h>
#include <tensordict/models/data/fingerprint.h>
#include <tensordict/nn/support/scopes.h>

#include <c10/util/accumulate.h>

#include <bit>
#include <cstring>

namespace tensordict::detail {
namespace {

std::string hash_of_rows(FiniteSource& source) {
  constexpr int64_t kElements = 1 << 18;
  int64_t elements = 1;
  for (const auto& entry : source.specs()) elements += c10::multiply_integers(entry.second.shape);
  const int64_t rows = std::max<int64_t>(kElements / elements, 1);
  // A source may draw its augmentations from the default generator.
  const KeepRandomState random_state;
  at::Generator(at::detail::getDefaultCPUGenerator()).set_current_seed(0);
  BulkHash hash;
  for (int64_t start = 0; start < source.training_size(); start += rows) {
    hash.add(source.training(start, std::min(rows, source.training_size() - start)));
  }
  for (int64_t start = 0; start < source.validation_size(); start += rows) {
    hash.add(source.validation(start, std::min(rows, source.validation_size() - start)));
  }
  return hash.str();
}

/// Empty if none is a regular file. A folder is passed over, as it may hold anything, and the run itself.
std::string hash_of_files(const std::vector<std::filesystem::path>& files) {
  std::optional<BulkHash> hash;
  for (const std::filesystem::path& file : files) {
    if (std::error_code error; !std::filesystem::is_regular_file(file, error)) continue;
    if (!hash) hash.emplace();
    if (std::filesystem::file_size(file) > 0) hash->add(Mapping::of_file(file, false)->text());
  }
  return hash ? hash->str() : std::string();
}

}  // namespace

BulkHash& BulkHash::add(std::string_view bytes) {
  std::array<std::uint64_t, 4> lanes = lanes_;
  // Each round is one-to-one in the lane and in the word, so a change of one word always shows.
  const auto take = [&](const char* block) {
    std::array<std::uint64_t, 4> words{};
    std::memcpy(words.data(), block, sizeof words);
    for (std::size_t i = 0; i < lanes.size(); ++i) {
      lanes[i] = std::rotl((lanes[i] ^ words[i]) * 0x9E3779B97F4A7C15, 29) * 0xBF58476D1CE4E5B9;
    }
  };
  std::size_t done = 0;
  for (; done + sizeof lanes <= bytes.size(); done += sizeof lanes) take(bytes.data() + done);
  std::array<char, sizeof lanes> rest{};
  std::ranges::copy(bytes.substr(done), rest.begin());
  take(rest.data());
  lanes[0] = mix_bits(lanes[0] + bytes.size());
  lanes_ = lanes;
  return *this;
}

BulkHash& BulkHash::add(const TensorDict& rows) {
  for (const auto& [key, value] : rows.items(Scope::Tensors)) {
    const at::Tensor leaf = readable(value.tensor().detach(), value.tensor().scalar_type());
    add(c10::str(key, dtype_name(leaf.scalar_type()), leaf.sizes()));
    add(std::string_view(static_cast<const char*>(leaf.const_data_ptr()), leaf.nbytes()));
  }
  return *this;
}

std::string BulkHash::str() const {
  std::uint64_t value = 0;
  for (const std::uint64_t lane : lanes_) value = mix_bits(value + lane);
  return "h" + std::to_string(value);
}

std::string fingerprint_of(DataSource& data) {
  std::string found = data.fingerprint();
  if (found.empty()) found = hash_of_files(data.files_read());
  auto* const finite = dynamic_cast<FiniteSource*>(&data);
  return found.empty() && finite != nullptr ? hash_of_rows(*finite) : found;
}

}  // namespace tensordict::detail
