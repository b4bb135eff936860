#include <tensordict/core/io/files.h>
#include <tensordict/core/io/formats.h>
#include <tensordict/core/io/json.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/model/weights/pretrained.h>

#include <sys/mman.h>
#include <unistd.h>

#include <memory>
#include <set>

namespace tensordict::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* kOneFile = "model.safetensors";
constexpr const char* kShardIndex = "model.safetensors.index.json";

std::set<std::string> shard_names(const fs::path& index) {
  const std::string text = read_file(index, kMaxHeaderBytes);
  std::set<std::string> names;
  try {
    const Json fields = parse_json_object(text).value;
    for (const Json& shard : json_member(fields, "weight_map", Json::value_t::object, "the index")) {
      if (!shard.is_string() || fs::path(shard.get<std::string>()).has_parent_path()) {
        fail<IoError>("the shard ", shard, " is not the name of a file in the folder");
      }
      names.insert(shard.get<std::string>());
    }
  } catch (const Error& error) {
    fail<IoError>(quote(index.string()), ": ", error.what());
  }
  return names;
}

}  // namespace

bool has_stored_weights(const fs::path& folder) {
  return fs::exists(folder / kOneFile) || fs::exists(folder / kShardIndex);
}

std::map<std::string, at::Tensor> read_stored_weights(const fs::path& folder, const std::string& prefix) {
  if (!has_stored_weights(folder)) {
    fail<IoError>(quote(folder.string()), " has no ", kOneFile, " or ", kShardIndex, "; pickled weights are not read");
  }
  std::map<std::string, at::Tensor> stored;
  for (const std::string& file :
       fs::exists(folder / kOneFile) ? std::set<std::string>{kOneFile} : shard_names(folder / kShardIndex)) {
    for (const auto& [key, value] : read_safetensors(folder / file).contents.items(Scope::Leaves)) {
      const std::string name = key.str();
      if (!stored.emplace(name.substr(name.starts_with(prefix) ? prefix.size() : 0), value.tensor()).second) {
        fail<IoError>(quote(folder.string()), " holds ", quote(name), " twice");
      }
    }
  }
  return stored;
}

void release_pages(const at::Tensor& stored) {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  void* start = stored.data_ptr();
  std::size_t size = stored.nbytes();
  if (std::align(page, page, start, size) != nullptr) madvise(start, size / page * page, MADV_DONTNEED);
}

}  // namespace tensordict::detail
