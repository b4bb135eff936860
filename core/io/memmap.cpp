// Python tensordict's memmap folders.

#include <tensordict/core/io/files.h>
#include <tensordict/core/io/formats.h>
#include <tensordict/core/io/json.h>
#include <tensordict/core/ops.h>
#include <tensordict/core/storage/lazy_stack.h>
#include <tensordict/core/storage/walk.h>
#include <tensordict/core/support/dtype.h>
#include <tensordict/core/support/text.h>

#include <ATen/ops/empty.h>

#include <fcntl.h>

#include <set>

namespace tensordict::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* kMetaFile = "meta.json";
constexpr const char* kDataSuffix = ".memmap";
constexpr std::string_view kDtypePrefix = "torch.";
// A list, because Python takes a member that is an object for an entry, and passes over a list.
constexpr const char* kFolderVersionField = "_tensordict_cpp_version";
constexpr int kFolderVersion = 1;
// Python counts a lazy stack's folders, and so cannot tell that the last one is lost.
constexpr const char* kMembersField = "_tensordict_cpp_members";
// Python's own version of the layout, which its older releases leave out.
constexpr const char* kPythonVersionField = "_format_version";
constexpr int kPythonVersion = 1;

/// The file name that Python tensordict gives a key.
std::string escape(const std::string& name) {
  constexpr std::string_view kUnsafe = "/<>:\"|?*\\ %";
  constexpr std::string_view kDigits = "0123456789ABCDEF";
  const bool only_dots = name == "." || name == "..";
  std::string escaped;
  for (const char letter : name) {
    const auto code = static_cast<unsigned char>(letter);
    if (only_dots || code < 32 || code == 127 || kUnsafe.find(letter) != std::string_view::npos) {
      escaped += {'%', kDigits[code / 16], kDigits[code % 16]};
    } else {
      escaped += letter;
    }
  }
  return escaped;
}

/// Whether `folder` holds nothing but what a save leaves, so that replacing it loses nothing else.
bool is_only_a_save(const fs::path& folder) {
  bool has_meta = false;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const fs::path name = entry.path().filename();
    if (name == kMetaFile) {
      has_meta = read_file(entry.path(), kMaxHeaderBytes).find("\"_type\"") != std::string::npos;
    } else if (entry.is_symlink() ||
               (entry.is_directory() ? !is_only_a_save(entry.path()) : name.extension() != kDataSuffix)) {
      return false;
    }
  }
  return has_meta || fs::is_empty(folder);
}

/// A level of the folder to write. The whole is planned, and so checked, before anything is written.
struct Level {
  std::string name;
  std::string meta;
  std::vector<std::pair<std::string, at::Tensor>> files;
  std::vector<Level> folders;
};

Level plan(Context& context, const Storage& storage, std::string folder_name) {
  Level level;
  level.name = std::move(folder_name);
  ObjectWriter meta;
  if (const auto* lazy = dynamic_cast<const LazyStackStorage*>(&storage)) {
    lazy->check();
    for (const StoragePtr& member : lazy->members()) {
      level.folders.push_back(plan(context, *member, std::to_string(level.folders.size())));
    }
    meta.add("_type", "<class 'tensordict._lazy.LazyStackedTensorDict'>");
    meta.add("stack_dim", lazy->stack_dim());
    meta.add(kMembersField, lazy->members().size());
    meta.add(kFolderVersionField, Json::array({kFolderVersion}));
    level.meta = meta.text();
    return level;
  }
  std::set<std::string> taken{kMetaFile};
  storage.for_each([&](const std::string& name, const Value& value) {
    const auto refuse = [&](std::string_view why) {
      fail<IoError>(context.at(name), why, "; save as .safetensors instead");
    };
    if (name == "shape" || name == "device" || name == "_type" || name == kFolderVersionField) {
      refuse(" is a name that meta.json keeps for itself");
    }
    constexpr std::size_t kLongestFileName = 255;
    const std::string file = escape(name) + (value.is_tensor() ? kDataSuffix : "");
    if (file.size() > kLongestFileName) refuse(" is too long for a file name");
    if (!taken.insert(ascii_lower(file)).second)
      refuse(" would share its file with another, at least where case is ignored");
    if (!value.is_tensor()) {
      meta.add(name, {{"type", "TensorDict"}});
      const Context::Descent descent(context, name);
      level.folders.push_back(plan(context, *snapshot(*Access::nested(value)), file));
      return;
    }
    const at::Tensor& leaf = value.tensor();
    const std::string dtype = dtype_name(leaf.scalar_type());
    if (leaf.is_meta()) fail<TypeError>(context.at(name), " is on the meta device, and has no values");
    if (!parse_dtype(dtype)) fail<TypeError>(context.at(name), " is ", dtype, ", which cannot be saved");
    meta.add(name, {{"device", "cpu"},
                    {"shape", leaf.sizes().vec()},
                    {"dtype", c10::str(kDtypePrefix, dtype)},
                    {"is_nested", false}});
    if (leaf.numel() > 0) level.files.emplace_back(file, leaf);
  });
  meta.add("shape", storage.batch().vec());
  meta.add("device", "cpu");
  meta.add("_type", "<class 'tensordict._td.TensorDict'>");
  meta.add(kFolderVersionField, Json::array({kFolderVersion}));
  level.meta = meta.text();
  return level;
}

void write_level(const Level& level, const fs::path& folder, const fs::path& shown) {
  const auto write = [&](const std::string& name, const auto& contents) {
    FileWriter writer(folder / name, shown / name);
    writer.write(contents);
    writer.finish();
  };
  for (const auto& [name, tensor] : level.files) write(name, tensor);
  for (const Level& child : level.folders) {
    make_folder(folder / child.name, shown / child.name);
    write_level(child, folder / child.name, shown / child.name);
  }
  write(kMetaFile, std::string_view(level.meta));
  sync_folder(folder, shown);
}

class Reader {
 public:
  Reader(bool write_through, std::vector<std::string>& skipped) : write_through_(write_through), skipped_(skipped) {}

  /// Nothing if the folder holds something other than tensors.
  std::optional<TensorDict> read(const fs::path& folder, const std::string& prefix, std::size_t depth) {
    const fs::path meta_path = folder / kMetaFile;
    const std::shared_ptr<Mapping> text = Mapping::of_file(meta_path, false);
    // Two names for one folder, at each of many levels, would double the work each time.
    if (!visited_.insert(fs::canonical(folder)).second) {
      fail<IoError>(folder.string(), ": two entries lead to this folder");
    }
    const auto in_meta = [&](auto action) {
      try {
        return action();
      } catch (const Error& error) {
        fail<IoError>(meta_path.string(), ": ", error.what());
      }
    };
    const JsonObject meta = in_meta([&] { return parse_meta(*text, depth); });
    const std::string type = meta.value.value("_type", "");
    if (type.find("LazyStacked") != std::string::npos) {
      std::vector<TensorDict> members;
      for (int i = 0; fs::exists(folder / std::to_string(i)); ++i) {
        const std::optional<TensorDict> member = read(folder / std::to_string(i), prefix, depth + 1);
        if (!member) return std::nullopt;
        members.push_back(*member);
      }
      return in_meta([&] {
        if (meta.value.value(kMembersField, Json(members.size())) != members.size() ||
            fs::exists(folder / std::to_string(members.size() + 1))) {
          fail<IoError>("the lazy stack has a member too few or too many: ", members.size(), " were found");
        }
        const Json& dim = json_member(meta.value, "stack_dim", Json::value_t::number_unsigned, "a lazy stack");
        return lazy_stack(members, dim.get<int64_t>());
      });
    }
    if (type.find("NonTensor") != std::string::npos || type.find("MetaData") != std::string::npos) return std::nullopt;
    // A Python tensorclass keeps its fields in a tensordict of its own.
    if (!meta.value.contains("shape") && fs::exists(folder / "_tensordict"))
      return read(folder / "_tensordict", prefix, depth + 1);

    TensorDict td = in_meta([&] {
      return TensorDict(
          {}, json_shape(json_member(meta.value, "shape", Json::value_t::array, "a tensordict"), "the batch"));
    });
    for (const std::string& name : meta.order) {
      const Json& entry = meta.value[name];
      if (!entry.is_object()) continue;
      std::optional<Value> value;
      if (entry.contains("type")) {
        if (const auto child = read(locate(folder, name, ""), prefix + name + ".", depth + 1)) value = *child;
        if (value && write_through_ && value->tensordict().kind() != Kind::Plain) {
          fail<IoError>(meta_path.string(), ": ", quote(name), " is a nested lazy stack, which writes cannot reach");
        }
      } else if (entry.value("is_nested", Json(false)) == false) {
        const auto [sizes, dtype] = in_meta([&] { return parse_leaf(entry, quote(name)); });
        value = map_leaf(locate(folder, name, kDataSuffix), sizes, dtype);
      }
      if (value) in_meta([&] { td.set(name, *value); });
      if (!value) skipped_.push_back(prefix + name);
    }
    return td;
  }

 private:
  static JsonObject parse_meta(const Mapping& text, std::size_t depth) {
    if (depth >= kMaxNesting) fail<IoError>("folders nest more than ", kMaxNesting, " levels deep");
    if (text.size() > kMaxHeaderBytes) fail<IoError>("the file is over the limit of ", kMaxHeaderBytes, " bytes");
    JsonObject meta = parse_json_object(text.text());
    json_member(meta.value, "_type", Json::value_t::string, "a tensordict");
    if (const auto version = meta.value.find(kFolderVersionField);
        version != meta.value.end() && *version != Json::array({kFolderVersion})) {
      fail<IoError>("the folder has format version ", version->dump(), ", and this release reads version ",
                    kFolderVersion);
    }
    if (const Json version = meta.value.value(kPythonVersionField, Json());
        version.is_number() && version > kPythonVersion) {
      fail<IoError>("the folder has Python's format version ", version.dump(), ", and this release reads up to ",
                    kPythonVersion);
    }
    return meta;
  }

  static std::pair<Shape, at::ScalarType> parse_leaf(const Json& entry, const std::string& owner) {
    const auto& text = json_member(entry, "dtype", Json::value_t::string, owner).get_ref<const std::string&>();
    const auto dtype = text.starts_with(kDtypePrefix) ? parse_dtype(text.substr(kDtypePrefix.size())) : std::nullopt;
    if (!dtype) fail<IoError>(owner, " has the unsupported dtype ", quote(text));
    Shape sizes = json_shape(json_member(entry, "shape", Json::value_t::array, owner), owner);
    byte_count(sizes, *dtype, owner);
    return {std::move(sizes), *dtype};
  }

  /// The escaped spelling, or the raw one of older Python releases if only that exists and it stays in the folder.
  static fs::path locate(const fs::path& folder, const std::string& name, const std::string& suffix) {
    if (name.empty()) fail<IoError>((folder / kMetaFile).string(), ": an entry has an empty name");
    const fs::path escaped = folder / (escape(name) + suffix);
    const std::string raw = name + suffix;
    const bool stays = raw != "." && raw != ".." && raw.find_first_of(std::string_view("/\0", 2)) == std::string::npos;
    std::error_code ignored;
    return !fs::exists(escaped, ignored) && stays && fs::exists(folder / raw, ignored) ? folder / raw : escaped;
  }

  at::Tensor map_leaf(const fs::path& path, at::IntArrayRef sizes, at::ScalarType dtype) const {
    const std::size_t bytes = byte_count(sizes, dtype, path.string());
    if (bytes == 0) return at::empty(sizes, dtype);
    const std::shared_ptr<Mapping> file = Mapping::of_file(path, write_through_);
    if (file->size() < bytes) {
      fail<IoError>(path.string(), ": the file is cut short: ", dtype_name(dtype), " ", sizes, " needs ", bytes,
                    " bytes, and it has ", file->size());
    }
    return tensor_in(file, 0, sizes, dtype);
  }

  bool write_through_;
  std::vector<std::string>& skipped_;
  std::set<fs::path> visited_;
};

}  // namespace

void write_memmap(const TensorDict& td, const fs::path& folder) try {
  Context context("save");
  const Level root = plan(context, storage_of(td), "");
  if (fs::exists(folder) && !(fs::is_directory(folder) && is_only_a_save(folder))) {
    fail<IoError>("cannot write ", folder.string(), ": it exists, and holds something other than an earlier save");
  }
  Scratch scratch(folder, Scratch::Sort::Folder);
  write_level(root, scratch.path(), folder);
  scratch.publish();
} catch (const fs::filesystem_error& error) {
  fail<IoError>("cannot write ", folder.string(), ": ", error.code().message());
}

TensorDict read_memmap(const fs::path& folder, bool write_through, std::vector<std::string>& skipped) try {
  if (fs::exists(folder) && !fs::is_directory(folder)) {
    fail<IoError>("cannot open ", folder.string(), ": it is neither a .safetensors file nor a memmap folder");
  }
  // A save may swap the folder while its files are being opened; then the read starts again.
  for (;;) {
    const Descriptor pinned(folder, O_RDONLY);  // Keeps the inode number from being reused.
    const std::uint64_t inode = pinned.inode();
    skipped.clear();
    try {
      const std::optional<TensorDict> td = Reader(write_through, skipped).read(folder, "", 0);
      if (!td) fail<IoError>(folder.string(), ": the folder holds a Python object, not tensors");
      if (stamp_of(folder).inode == inode) return *td;
    } catch (const IoError&) {
      if (stamp_of(folder).inode == inode) throw;
    }
  }
} catch (const fs::filesystem_error& error) {
  fail<IoError>("cannot open ", error.path1().string(), ": ", error.code().message());
}

}  // namespace tensordict::detail
