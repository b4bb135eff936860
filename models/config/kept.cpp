#include <tensordict/models/config/document.h>
#include <tensordict/models/config/kept.h>
#include <tensordict/models/config/node.h>
#include <tensordict/models/config/support/paths.h>

#include <c10/util/hash.h>

namespace tensordict::detail {
namespace {

/// Two files may have one name, so a copy's has a hash of the whole path too.
std::string name_of_copy(const std::filesystem::path& path) {
  constexpr std::size_t kDigits = 8;
  return c10::sha1(path.string()).str().substr(0, kDigits) + "/" + path.filename().string();
}

}  // namespace

std::filesystem::path keep_file(const Config& value, KeptFiles& kept) {
  const auto given = value.as<std::filesystem::path>();
  const ConfigNode& node = ConfigAccess::node(value);
  const std::filesystem::path copy = node.place.source->folder / kRunFiles / name_of_copy(node.text);
  return kept[name_of_copy(written_value(node))] = is_there(copy) ? copy : given;
}

std::filesystem::path file_read_for(const ConfigNode& node, const KeptFiles& kept) {
  const auto found = kept.find(name_of_copy(written_value(node)));
  return found != kept.end() ? found->second : path_in(node);
}

}  // namespace tensordict::detail
