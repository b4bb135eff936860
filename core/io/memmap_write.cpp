// Writing Python tensordict's memmap folders.

#include <tensordict/core/io/files.h>
#include <tensordict/core/io/formats.h>
#include <tensordict/core/io/json.h>
#include <tensordict/core/io/memmap.h>
#include <tensordict/core/io/python.h>
#include <tensordict/core/io/text_json.h>
#include <tensordict/core/storage/lazy_stack.h>
#include <tensordict/core/storage/walk.h>
#include <tensordict/core/support/dtype.h>
#include <tensordict/core/support/text.h>

#include <set>

namespace tensordict::detail {
namespace {

namespace fs = std::filesystem;
using namespace memmap;

/// Whether `folder` holds nothing but what a save leaves, so that replacing it loses nothing else.
bool is_only_a_save(const fs::path& folder) {
  bool has_meta = false;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const fs::path name = entry.path().filename();
    if (name == kMetaFile) {
      has_meta = Mapping::of_file(entry.path(), false)->text().find("\"_type\"") != std::string::npos;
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
  if (const StoragePtr grouped = storage.regrouped()) return plan(context, *grouped, level.name);
  if (const LazyStackStorage* lazy = as_lazy_stack(storage)) {
    lazy->check();
    for (const StoragePtr& member : lazy->members()) {
      level.folders.push_back(plan(context, *member, std::to_string(level.folders.size())));
    }
    meta.add("_type", "<class 'tensordict._lazy.LazyStackedTensorDict'>");
    meta.add("stack_dim", lazy->stack_dim());
    if (!lazy->stack_dim_name().empty()) meta.add(kStackNameField, lazy->stack_dim_name());
    meta.add(kMembersField, lazy->members().size());
    meta.add(kFolderVersionField, Json::array({kFolderVersion}));
    level.meta = meta.text();
    return level;
  }
  const DimNames names = storage.dim_names();
  std::set<std::string> taken{kMetaFile};
  storage.for_each([&](const std::string& name, const Value& value) {
    const auto refuse = [&](std::string_view why) {
      fail<IoError>(context.at(name), why, "; save as .safetensors instead");
    };
    if (name == "shape" || name == "device" || name == "_type" || name == kFolderVersionField ||
        (name == kNamesField && !names.empty())) {
      refuse(" is a name that meta.json keeps for itself");
    }
    constexpr std::size_t kLongestFileName = 255;
    const std::string file = escape(name) + (value.is_tensor() ? kDataSuffix : "");
    if (file.size() > kLongestFileName) refuse(" is too long for a file name");
    if (!taken.insert(ascii_lower(file)).second)
      refuse(" would share its file with another, at least where case is ignored");
    if (value.is_texts()) {
      const at::Tensor& texts = Access::tensor(value);
      TextFolder folder = describe_texts(texts, context.at(name));
      Json entry{{"type", folder.type}};
      if (texts.sizes() != storage.batch()) entry[kTextShapeField] = texts.sizes().vec();
      meta.add(name, entry);
      level.folders.push_back({file, std::move(folder.meta), {}, {}});
      return;
    }
    if (!value.is_leaf()) {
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
  if (!names.empty()) meta.add(kNamesField, write_dim_names(names));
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
  sync_path(folder, shown);
}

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

}  // namespace tensordict::detail
