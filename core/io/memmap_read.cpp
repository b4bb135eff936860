// Reading Python tensordict's memmap folders.

#include <tensordict/core/io/files.h>
#include <tensordict/core/io/formats.h>
#include <tensordict/core/io/json.h>
#include <tensordict/core/io/memmap.h>
#include <tensordict/core/io/python.h>
#include <tensordict/core/io/text_json.h>
#include <tensordict/core/storage/lazy_stack.h>
#include <tensordict/core/storage/uneven.h>
#include <tensordict/core/support/dtype.h>

#include <ATen/ops/empty.h>

#include <fcntl.h>

#include <set>

namespace tensordict::detail {
namespace {

namespace fs = std::filesystem;
using namespace memmap;

// Python's own version of the layout, which its older releases leave out.
constexpr const char* kPythonVersionField = "_format_version";
constexpr int kPythonVersion = 1;
// Python records this count if it finds the folders of a longer stack, which it leaves where they are.
constexpr const char* kPythonMembersField = "num_members";
constexpr const char* kFieldsFolder = "_tensordict";

/// What a folder holds.
enum class Holds : std::uint8_t { Entries, Members, Fields, View, Object };

bool is_object_class(std::string_view name) {
  return name == "NonTensorData" || name == "NonTensorStack" || name == "MetaData" || name.starts_with("MetaData[");
}

/// Users name their own classes as they like, and Python leaves the subfolders of an earlier save in place. So the
/// members of `meta` decide, and a name counts only with Python's own module.
Holds classify(const Json& meta, const fs::path& folder) {
  constexpr std::string_view kModule = "<class 'tensordict.tensorclass.";
  const std::string_view type = meta["_type"].get_ref<const std::string&>();
  const auto field = [&](const char* name) {
    return meta.contains(name) ? meta[name].type() : Json::value_t::discarded;
  };
  if (field("_is_non_tensor") == Json::value_t::boolean && meta["_is_non_tensor"] == true) return Holds::Object;
  if (type.starts_with(kModule) && is_object_class(type.substr(kModule.size(), type.rfind('\'') - kModule.size()))) {
    return Holds::Object;
  }
  const bool has_batch = field("shape") == Json::value_t::array;
  const bool is_container = field("_class") == Json::value_t::string || type.starts_with("<class 'tensordict._") ||
                            (has_batch && field("device") == Json::value_t::string);
  if (!is_container && fs::exists(folder / kFieldsFolder)) return Holds::Fields;
  if (field("custom_op") == Json::value_t::string || (!has_batch && meta.contains("index"))) return Holds::View;
  if (!has_batch && meta.contains("stack_dim")) return meta.contains("data") ? Holds::Object : Holds::Members;
  return Holds::Entries;
}

class Reader {
 public:
  Reader(bool write_through, std::vector<std::string>& skipped) : write_through_(write_through), skipped_(skipped) {}

  /// Where a folder is: on the disk, and among the keys.
  struct Place {
    fs::path folder;
    std::string prefix{};
    std::size_t depth = 0;

    Place below(fs::path inner, const std::string& keys = {}) const {
      return {std::move(inner), prefix + keys, depth + 1};
    }
    /// Blames the meta.json for the errors of `action`.
    template <class Action>
    auto in_meta(Action action) const {
      try {
        return action();
      } catch (const Error& error) {
        fail<IoError>((folder / kMetaFile).string(), ": ", error.what());
      }
    }
  };

  /// Nothing if the folder holds something other than tensors.
  std::optional<TensorDict> read(const Place& place) {
    const std::shared_ptr<Mapping> text = Mapping::of_file(place.folder / kMetaFile, false);
    // Two names for one folder, at each of many levels, would double the work each time.
    if (!visited_.insert(fs::canonical(place.folder)).second) {
      fail<IoError>(place.folder.string(), ": two entries lead to this folder");
    }
    const PythonJson meta = place.in_meta([&] {
      if (place.depth >= kMaxNesting) fail<IoError>("folders nest more than ", kMaxNesting, " levels deep");
      if (text->size() > kMaxHeaderBytes) fail<IoError>("the file is over the limit of ", kMaxHeaderBytes, " bytes");
      return PythonJson(text->text());
    });
    place.in_meta([&] { check_format(meta.value()); });
    switch (classify(meta.value(), place.folder)) {
      case Holds::Entries:
        return read_entries(place, meta);
      case Holds::Members:
        return read_members(place, meta.value());
      case Holds::Fields:
        return read_fields(place, meta);
      case Holds::View:
        return read_view(place, meta.value());
      case Holds::Object:
        break;
    }
    return std::nullopt;
  }

 private:
  TensorDict read_entries(const Place& place, const PythonJson& meta) {
    const Shape batch = place.in_meta([&] {
      return json_shape(json_member(meta.value(), "shape", Json::value_t::array, "a tensordict"), "the batch");
    });
    std::vector<Item> items;
    for (const std::string& name : meta.order(meta.value())) {
      const Json& entry = meta.value()[name];
      if (!entry.is_object()) continue;
      if (const std::optional<Value> value = read_entry(place, name, entry, batch)) {
        items.push_back({name, *value});
      } else {
        skip(place.prefix + name);
      }
    }
    // Python saves an entry of such a name, and then writes over its description.
    for (const std::string name : {"shape", "device", "_type"}) {
      if (fs::exists(place.folder / (name + kDataSuffix)) || fs::exists(place.folder / name / kMetaFile))
        skip(place.prefix + name);
    }
    return place.in_meta(
        [&] { return make_level(std::move(items), batch, read_dim_names(meta.value(), kNamesField, batch)); });
  }

  std::optional<Value> read_entry(const Place& place, const std::string& name, const Json& entry,
                                  at::IntArrayRef batch) {
    if (name.empty() || entry.value("is_nested", Json(false)) != false) return std::nullopt;
    if (!entry.contains("type")) {
      const auto [sizes, dtype] = place.in_meta([&] { return parse_leaf(entry, quote(name)); });
      return map_leaf(locate(place.folder, name, kDataSuffix), sizes, dtype);
    }
    const fs::path folder = locate(place.folder, name, "");
    // An object's own meta.json holds its value, which may be of any size.
    if (entry["type"].is_string() && is_object_class(entry["type"].get_ref<const std::string&>()) &&
        fs::exists(folder / kMetaFile) && !fs::exists(folder / kFieldsFolder)) {
      const Shape shape = place.in_meta([&] {
        return entry.contains(kTextShapeField) ? json_shape(entry[kTextShapeField], quote(name)) : Shape(batch);
      });
      std::optional<at::Tensor> texts = read_text_folder(folder, shape, write_through_);
      if (!texts || !starts_with(texts->sizes(), batch)) return std::nullopt;
      return *std::move(texts);
    }
    const std::optional<TensorDict> child = read(place.below(folder, name + "."));
    if (!child) return std::nullopt;
    if (write_through_ && child->kind() != Kind::Plain && !is_tied(storage_of(*child))) {
      fail<IoError>((place.folder / kMetaFile).string(), ": ", quote(name),
                    " is a nested lazy stack or view, which writes cannot reach");
    }
    return *child;
  }

  /// Whether nesting a lazy tensordict keeps the memory of its members, rather than stacking copies of them.
  static bool is_tied(const Storage& storage) {
    const LazyStackStorage* stack = as_lazy_stack(storage);
    return stack != nullptr && !is_even(storage) && std::ranges::all_of(stack->members(), [](const StoragePtr& member) {
             return member->kind() == Kind::Plain;
           });
  }

  std::optional<TensorDict> read_members(const Place& place, const Json& meta) {
    const auto folder = [&](std::size_t position) { return place.folder / std::to_string(position); };
    const Json recorded = meta.value(kMembersField, meta.value(kPythonMembersField, Json()));
    const bool has_stale_folders = meta.contains(kPythonMembersField);
    std::vector<TensorDict> members;
    while (!(has_stale_folders && recorded == members.size()) && fs::exists(folder(members.size()))) {
      const std::optional<TensorDict> member = read(place.below(folder(members.size())));
      if (!member) return std::nullopt;
      members.push_back(*member);
    }
    return place.in_meta([&]() -> std::optional<TensorDict> {
      if (recorded.is_null() ? fs::exists(folder(members.size() + 1)) : recorded != members.size()) {
        fail<IoError>("the lazy stack has a member too few or too many: ", members.size(), " were found");
      }
      const Json& dim = json_member(meta, "stack_dim", Json::value_t::number_unsigned, "a lazy stack");
      if (members.empty()) return std::nullopt;  // Python saves neither the keys nor the batch size of such a stack.
      const Json name = meta.value(kStackNameField, Json());
      return make_stack(std::move(members), dim.get<int64_t>(), name.is_string() ? name.get<std::string>() : "");
    });
  }

  /// A tensorclass keeps its tensors in a tensordict of its own, and other values beside that.
  std::optional<TensorDict> read_fields(const Place& place, const PythonJson& meta) {
    std::optional<TensorDict> fields = read(place.below(place.folder / kFieldsFolder));
    for (const std::string& name : meta.order(meta.value())) {
      if (name != "_type" && !meta.value()[name].is_null()) skip(place.prefix + name);
    }
    if (fs::exists(place.folder / "other.pickle")) skip(place.prefix + "other.pickle");
    return fields;
  }

  std::optional<TensorDict> read_view(const Place& place, const Json& meta) {
    const std::optional<TensorDict> source = read(place.below(place.folder / "_source"));
    if (!source) return std::nullopt;
    return place.in_meta([&] { return make_view(*source, meta); });
  }

  /// The members of a lazy stack mostly leave out the same keys.
  void skip(const std::string& key) {
    if (reported_.insert(key).second) skipped_.push_back(key);
  }

  static void check_format(const Json& meta) {
    json_member(meta, "_type", Json::value_t::string, "a tensordict");
    if (const auto version = meta.find(kFolderVersionField);
        version != meta.end() && *version != Json::array({kFolderVersion})) {
      fail<IoError>("the folder has format version ", version->dump(), ", and this release reads version ",
                    kFolderVersion);
    }
    if (const Json version = meta.value(kPythonVersionField, Json()); version.is_number() && version > kPythonVersion) {
      fail<IoError>("the folder has Python's format version ", version.dump(), ", and this release reads up to ",
                    kPythonVersion);
    }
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
  std::set<std::string> reported_;
};

}  // namespace

TensorDict read_memmap(const fs::path& folder, bool write_through, std::vector<std::string>& skipped) try {
  if (fs::exists(folder) && !fs::is_directory(folder)) {
    fail<IoError>("cannot open ", folder.string(),
                  ": it is neither a .safetensors, .npy or .npz file nor a memmap folder");
  }
  // A save may swap the folder while its files are being opened; then the read starts again.
  for (;;) {
    const Descriptor pinned(folder, O_RDONLY);  // Keeps the inode number from being reused.
    const std::uint64_t inode = pinned.inode();
    skipped.clear();
    try {
      const std::optional<TensorDict> td = Reader(write_through, skipped).read({folder});
      if (!td) fail<IoError>(folder.string(), ": the folder holds a Python object or an empty stack, not tensors");
      if (stamp_of(folder).inode == inode) return *td;
    } catch (const IoError&) {
      if (stamp_of(folder).inode == inode) throw;
    }
  }
} catch (const fs::filesystem_error& error) {
  fail<IoError>("cannot open ", error.path1().string(), ": ", error.code().message());
}

}  // namespace tensordict::detail
