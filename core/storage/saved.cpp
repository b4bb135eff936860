// The Saved kind: a tensordict that lives in a file.

#include <tensordict/core/io.h>
#include <tensordict/core/storage/lazy_stack.h>
#include <tensordict/core/storage/saved_file.h>
#include <tensordict/core/storage/uneven.h>

#include <set>

namespace tensordict::detail {
namespace {

using Path = std::vector<std::string>;

/// What a Saved tensordict and its children share.
struct SavedRoot {
  std::shared_ptr<SavedFile> file;
  std::vector<std::size_t> member{};  // the way to it, if the file holds lazy stacks whose members differ
  std::set<Path> locks{};

  StoragePtr contents() const {
    StoragePtr level = file->contents();
    for (const std::size_t position : member) {
      const LazyStackStorage* stack = as_lazy_stack(*level);
      if (stack == nullptr || position >= stack->members().size()) {
        fail<ShapeError>("the file of this Saved tensordict no longer has member ", position, " of a lazy stack");
      }
      level = StoragePtr(stack->members()[position]);
    }
    if (!is_even(*level)) fail<ShapeError>("the file of this Saved tensordict now holds members that differ; load it");
    return level;
  }
};

bool is_prefix(const Path& prefix, const Path& path) {
  return prefix.size() <= path.size() && std::equal(prefix.begin(), prefix.end(), path.begin());
}

class SavedStorage final : public Storage {
 public:
  SavedStorage(std::shared_ptr<SavedRoot> root, Path path, at::IntArrayRef batch)
      : Storage(Kind::Saved, batch), root_(std::move(root)), path_(std::move(path)) {}

  std::optional<at::Device> device() const override { return std::nullopt; }
  void check() const override { level(); }
  DimNames dim_names() const override { return level()->dim_names(); }
  void set_dim_names(Transaction& tx, const DimNames& names) override { draft(tx)->set_dim_names(tx, names); }
  std::vector<std::string> names() const override { return level()->names(); }
  std::optional<LeafInfo> describe(const std::string& name) const override { return level()->describe(name); }

  bool is_locked() const override {
    return std::ranges::any_of(root_->locks, [&](const Path& locked) { return is_prefix(locked, path_); });
  }

  void set_locked(bool locked, bool dry_run) override {
    const auto is_above = [&](const Path& other) { return other != path_ && is_prefix(other, path_); };
    if (!locked && std::ranges::any_of(root_->locks, is_above)) {
      fail<LockedError>("unlock_: this tensordict is nested in a locked one; unlock that one instead");
    }
    if (dry_run) return;
    std::erase_if(root_->locks, [&](const Path& other) { return is_prefix(path_, other); });
    if (locked) root_->locks.insert(path_);
  }

  StoragePtr child(const std::string& name) const override {
    const StoragePtr nested = level()->child(name);
    if (!nested) return nullptr;
    Path path = path_;
    path.push_back(name);
    return std::make_shared<SavedStorage>(root_, std::move(path), nested->batch());
  }

  at::Tensor read(const std::string& name) const override {
    const at::Tensor leaf = level()->read(name);
    return leaf.defined() ? clone_leaf(leaf) : leaf;
  }

  StoragePtr index(const BatchIndex& index) const override {
    // Indexing the mapping touches only the chosen rows of the file.
    return map_leaves(
        *level(), index.shape(),
        [&](const at::Tensor& leaf) { return index.is_basic() ? clone_leaf(index.read(leaf)) : index.read(leaf); },
        [&] { return origins_of(index); });
  }

  StoragePtr clone() const override {
    namespace fs = std::filesystem;
    auto folder = std::make_unique<Scratch>(fs::temp_directory_path() / "tensordict", Scratch::Sort::Folder);
    const fs::path path = folder->path() / fs::path("clone").replace_extension(root_->file->path().extension());
    save(wrap(level()), path);
    return std::make_shared<SavedStorage>(
        std::make_shared<SavedRoot>(SavedRoot{SavedFile::at(path, std::move(folder))}), Path(), batch());
  }

  void bind(Transaction& tx, const std::string& name, Value value) override {
    draft(tx)->bind(tx, name, std::move(value));
  }
  void write(Transaction& tx, const std::string& name, const BatchIndex& index, const Payload& payload) override {
    draft(tx)->write(tx, name, index, payload);
  }
  void collect_owners(Transaction& tx, std::vector<PlainPtr>& owners) override {
    draft(tx)->collect_owners(tx, owners);
  }
  void collect_files(std::vector<std::shared_ptr<SavedFile>>& files) const override { files.push_back(root_->file); }

 private:
  StoragePtr level() const {
    StoragePtr level = root_->contents();
    for (const std::string& name : path_) {
      level = level->child(name);
      if (!level) fail<KeyError>("the file of this Saved tensordict no longer has the key ", quote_key(path_));
    }
    if (level->batch() != batch()) {
      fail<ShapeError>("the file of this Saved tensordict has changed its batch size from ", batch(), " to ",
                       level->batch());
    }
    return level;
  }

  StoragePtr draft(Transaction& tx) {
    root_->file->begin_changes(tx);
    for (const Path& locked : root_->locks) {
      StoragePtr found = root_->contents();
      for (std::size_t i = 0; found && i < locked.size(); ++i) found = found->child(locked[i]);
      if (found) found->set_locked(true, false);
    }
    return level();
  }

  std::shared_ptr<SavedRoot> root_;
  Path path_;
};

/// A Saved tensordict for what was saved from `source`, or for each of its members if they differ.
StoragePtr saved_like(const Storage& source, const SavedRoot& root) {
  if (is_even(source)) return std::make_shared<SavedStorage>(std::make_shared<SavedRoot>(root), Path(), source.batch());
  const LazyStackStorage& stack = *as_lazy_stack(source);
  std::vector<StoragePtr> members;
  for (const StoragePtr& member : stack.members()) {
    SavedRoot inner = root;
    inner.member.push_back(members.size());
    members.push_back(saved_like(*member, inner));
  }
  return std::make_shared<LazyStackStorage>(std::move(members), stack.stack_dim(), stack.stack_dim_name());
}

}  // namespace
}  // namespace tensordict::detail

namespace tensordict {

TensorDict TensorDict::to_saved(const std::filesystem::path& path) const {
  const TensorDict contents = copy();
  save(contents, path);
  return detail::wrap(detail::saved_like(detail::storage_of(contents), {detail::SavedFile::at(path)}));
}

}  // namespace tensordict
