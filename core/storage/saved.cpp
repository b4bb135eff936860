// The Saved kind: a tensordict that lives in a file.

#include <tensordict/core/io.h>
#include <tensordict/core/io/files.h>
#include <tensordict/core/storage/walk.h>

#include <mutex>
#include <set>

namespace tensordict::detail {
namespace {

namespace fs = std::filesystem;
using Path = std::vector<std::string>;

/// The file behind a Saved tensordict and its children. It stays mapped, which holds no data in memory.
class SavedFile : public std::enable_shared_from_this<SavedFile> {
 public:
  explicit SavedFile(const fs::path& path, std::unique_ptr<Scratch> folder = nullptr)
      : path_(fs::absolute(path)), folder_(std::move(folder)) {}

  PlainPtr contents() {
    const std::scoped_lock lock(mutex_);
    if (draft_) return draft_;
    if (const FileStamp stamp = stamp_of(path_); !mapped_ || stamp != stamp_) {
      mapped_ = as_plain_or_snapshot(load(path_));
      stamp_ = stamp;
    }
    return mapped_;
  }

  /// From now until `tx` ends, `contents` is a private copy, which is saved if `tx` commits.
  void begin_changes(Transaction& tx) {
    // The hooks keep the lock until `tx` ends, so threads that write separate rows take turns.
    const auto hold = std::make_shared<Hold>(shared_from_this());
    if (draft_) return;
    draft_ = as_plain_or_snapshot(load(path_));
    for (const Path& locked : locks) {
      const Value* level = locked.empty() ? nullptr : draft_->find_nested(locked);
      if (locked.empty()) draft_->set_locked(true, false);
      if (level != nullptr && !level->is_tensor()) plain_child(*level)->set_locked(true, false);
    }
    tx.on_rollback([hold] { hold->file->draft_ = nullptr; });
    tx.on_commit([hold] {
      SavedFile& file = *hold->file;
      save(wrap(file.draft_), file.path_);
      file.draft_ = file.mapped_ = nullptr;
    });
  }

  const fs::path& path() const { return path_; }

  std::set<Path> locks;

 private:
  struct Hold {
    explicit Hold(std::shared_ptr<SavedFile> held) : file(std::move(held)), lock(file->mutex_) {}
    std::shared_ptr<SavedFile> file;
    std::scoped_lock<std::recursive_mutex> lock;
  };

  fs::path path_;
  std::unique_ptr<Scratch> folder_;  // set if the file is a temporary one
  std::recursive_mutex mutex_;
  FileStamp stamp_;
  PlainPtr mapped_;
  PlainPtr draft_;
};

bool is_prefix(const Path& prefix, const Path& path) {
  return prefix.size() <= path.size() && std::equal(prefix.begin(), prefix.end(), path.begin());
}

class SavedStorage final : public Storage {
 public:
  SavedStorage(std::shared_ptr<SavedFile> file, Path path, at::IntArrayRef batch)
      : Storage(Kind::Saved, batch), file_(std::move(file)), path_(std::move(path)) {}

  std::optional<at::Device> device() const override { return std::nullopt; }
  void check() const override { level(); }
  std::vector<std::string> names() const override { return level()->names(); }
  std::optional<LeafInfo> describe(const std::string& name) const override { return level()->describe(name); }

  bool is_locked() const override {
    return std::ranges::any_of(file_->locks, [&](const Path& locked) { return is_prefix(locked, path_); });
  }

  void set_locked(bool locked, bool dry_run) override {
    const auto is_above = [&](const Path& other) { return other != path_ && is_prefix(other, path_); };
    if (!locked && std::ranges::any_of(file_->locks, is_above)) {
      fail<LockedError>("unlock_: this tensordict is nested in a locked one; unlock that one instead");
    }
    if (dry_run) return;
    std::erase_if(file_->locks, [&](const Path& other) { return is_prefix(path_, other); });
    if (locked) file_->locks.insert(path_);
  }

  StoragePtr child(const std::string& name) const override {
    const StoragePtr nested = level()->child(name);
    if (!nested) return nullptr;
    Path path = path_;
    path.push_back(name);
    return std::make_shared<SavedStorage>(file_, std::move(path), nested->batch());
  }

  at::Tensor read(const std::string& name) const override {
    const at::Tensor leaf = level()->read(name);
    return leaf.defined() ? leaf.clone() : leaf;
  }

  StoragePtr index(const BatchIndex& index) const override {
    // Indexing the mapping touches only the chosen rows of the file.
    return map_leaves(*level(), index.shape(), [&](const at::Tensor& leaf) {
      return index.is_basic() ? index.read(leaf).clone() : index.read(leaf);
    });
  }

  StoragePtr clone() const override {
    auto folder = std::make_unique<Scratch>(fs::temp_directory_path() / "tensordict", Scratch::Sort::Folder);
    const fs::path path = folder->path() / fs::path("clone").replace_extension(file_->path().extension());
    save(wrap(level()), path);
    return std::make_shared<SavedStorage>(std::make_shared<SavedFile>(path, std::move(folder)), Path(), batch());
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

 private:
  StoragePtr level() const {
    StoragePtr level = file_->contents();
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
    file_->begin_changes(tx);
    return level();
  }

  std::shared_ptr<SavedFile> file_;
  Path path_;
};

}  // namespace
}  // namespace tensordict::detail

namespace tensordict {

TensorDict TensorDict::to_saved(const std::filesystem::path& path) const {
  save(copy(), path);
  return detail::wrap(
      std::make_shared<detail::SavedStorage>(std::make_shared<detail::SavedFile>(path), detail::Path(), batch_size()));
}

}  // namespace tensordict
