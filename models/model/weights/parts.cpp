#include <tensordict/core/index/row_kernel.h>
#include <tensordict/core/io/files.h>
#include <tensordict/core/io/formats.h>
#include <tensordict/core/support/hash.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/config/support/paths.h>
#include <tensordict/models/model/weights/parts.h>

#include <algorithm>
#include <charconv>
#include <set>

namespace tensordict::detail {
namespace {

constexpr const char* kSavedOnce = "saved_once";
constexpr std::string_view kDigestDigits = "0123456789abcdef";
constexpr std::size_t kDigestLength = 16;

/// A number, a dash and a digest. Nothing else becomes the name of a file.
bool is_part_name(std::string_view name) {
  const std::size_t dash = name.find_first_not_of(kDigestDigits.substr(0, 10));
  return dash > 0 && dash < name.size() && name[dash] == '-' && name.size() == dash + 1 + kDigestLength &&
         name.find_first_not_of(kDigestDigits, dash + 1) == std::string_view::npos;
}

std::filesystem::path file_of_part(const Key& key, const std::filesystem::path& folder) {
  return folder / (key.back() + ".safetensors");
}

}  // namespace

std::string name_part(int64_t number, const TensorDict& contents) {
  std::uint64_t digest = 0;
  const auto add = [&](std::string_view bytes) { digest = mix_bits(digest ^ std::hash<std::string_view>()(bytes)); };
  for (const auto& [key, value] : contents.items(Scope::Leaves)) {
    if (value.is_texts()) {
      for (const std::string& text : value.texts().strings()) add(text);
      continue;
    }
    const at::Tensor leaf = as_raw(value.tensor());
    add(c10::str(key, leaf.sizes(), leaf.scalar_type()));
    add({static_cast<const char*>(leaf.const_data_ptr()), leaf.nbytes()});
  }
  std::string name = std::to_string(number) + '-';
  for (std::size_t i = 0; i < kDigestLength; ++i, digest >>= 4U) name += kDigestDigits[digest % kDigestDigits.size()];
  return name;
}

void add_part(TensorDict& state, const std::string& name, const TensorDict& contents) {
  state.set({kSavedOnce, name}, contents);
}

std::vector<StatePart> parts_of(const TensorDict& state) {
  std::vector<StatePart> parts;
  if (!state.contains(kSavedOnce)) return parts;
  for (const auto& [key, value] : state.get_tensordict(kSavedOnce).items()) {
    const std::string& name = key.back();
    if (value.is_leaf() || !is_part_name(name)) {
      fail<IoError>("load_state: the part ", quote(name), " lies in a file of its own, which has not been read");
    }
    parts.push_back({.name = name, .contents = value.tensordict()});
    std::from_chars(name.data(), name.data() + name.size(), parts.back().number);
  }
  std::ranges::sort(parts, {}, &StatePart::number);
  return parts;
}

Keys find_parts(const TensorDict& state) {
  Keys found;
  if (state.kind() != Kind::Plain || state.dim() != 0) return found;
  for (const auto& [key, value] : state.items()) {
    if (value.is_leaf()) continue;
    const bool holds_parts = key.back() == kSavedOnce;
    for (const Key& inner : holds_parts ? value.tensordict().keys() : find_parts(value.tensordict())) {
      if (is_part_name(inner.back())) found.push_back(key / inner);
    }
  }
  return found;
}

TensorDict write_parts(const TensorDict& state, const std::filesystem::path& folder) {
  const Keys keys = find_parts(state);
  if (keys.empty()) return state;
  TensorDict rest = state.copy();
  const at::Tensor nothing = allocate(0, at::kByte);
  for (const Key& key : keys) {
    // A file gets its name only once it is whole and on the disk.
    if (const auto file = file_of_part(key, folder); !is_there(file))
      write_safetensors(state.get_tensordict(key), file);
    rest.set(key, nothing);
  }
  return rest;
}

void read_parts(TensorDict& state, const std::filesystem::path& folder) {
  for (const Key& key : find_parts(state)) state.set(key, read_safetensors(file_of_part(key, folder)).contents);
}

void keep_only_parts(const Keys& kept, const std::filesystem::path& folder) {
  std::set<std::string> names;
  for (const Key& key : kept) names.insert(key.back());
  std::error_code ignored;
  for (std::filesystem::directory_iterator entry(folder, ignored), end; entry != end; entry.increment(ignored)) {
    const std::string file = entry->path().filename();
    const bool is_unfinished = file.starts_with('.');
    const std::size_t start = is_unfinished ? 1 : 0;
    const std::string name = file.substr(start, file.find('.', start) - start);
    if (is_part_name(name) && (is_unfinished || !names.contains(name))) remove_tree(entry->path());
  }
}

}  // namespace tensordict::detail
