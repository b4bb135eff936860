#include <tensordict/core/io.h>
#include <tensordict/core/storage/saved_file.h>
#include <tensordict/core/storage/transaction.h>

#include <list>
#include <map>

namespace tensordict::detail {

namespace fs = std::filesystem;

class WriteTurn {
 public:
  explicit WriteTurn(std::vector<std::shared_ptr<SavedFile>> files) : files_(std::move(files)) {
    std::ranges::sort(files_, {}, &SavedFile::path);
    files_.erase(std::unique(files_.begin(), files_.end()), files_.end());
    for (const auto& file : files_) threads_.emplace_back(file->turn_);
    // Each lock against other processes takes a descriptor, and the saves themselves need some.
    constexpr std::size_t kMostLocks = 256;
    for (std::size_t i = 0; i < std::min(files_.size(), kMostLocks); ++i) processes_.emplace_back(files_[i]->path());
  }

 private:
  std::vector<std::shared_ptr<SavedFile>> files_;
  std::vector<std::unique_lock<std::mutex>> threads_;
  std::list<ReplacementLock> processes_;
};

std::shared_ptr<const WriteTurn> take_turn(const Storage& target) {
  std::vector<std::shared_ptr<SavedFile>> files;
  target.collect_files(files);
  return files.empty() ? nullptr : std::make_shared<WriteTurn>(std::move(files));
}

std::shared_ptr<SavedFile> SavedFile::at(const fs::path& path, std::unique_ptr<Scratch> folder) {
  static std::mutex mutex;
  static std::map<fs::path, std::weak_ptr<SavedFile>> known;
  static std::size_t next_sweep = 0;
  std::error_code error;
  fs::path real = fs::canonical(path, error);
  // The ending chooses the format, so a link that has another keeps its own name.
  if (error || (real.extension() == ".safetensors") != (path.extension() == ".safetensors")) real = fs::absolute(path);

  const std::scoped_lock lock(mutex);
  if (known.size() >= next_sweep) {
    std::erase_if(known, [](const auto& entry) { return entry.second.expired(); });
    next_sweep = 2 * known.size();
  }
  std::shared_ptr<SavedFile> file = known[real].lock();
  if (!file) known[real] = file = std::shared_ptr<SavedFile>(new SavedFile(real, std::move(folder)));
  // The caller has just saved, and a new folder may have the stamp of an older one.
  const std::scoped_lock state(file->state_);
  file->mapped_ = nullptr;
  return file;
}

StoragePtr SavedFile::contents() {
  const std::scoped_lock lock(state_);
  if (writer_ == std::this_thread::get_id()) return draft_;
  if (const FileStamp stamp = stamp_of(path_); !mapped_ || stamp != stamp_) {
    mapped_ = Access::storage(load(path_));
    stamp_ = stamp;
  }
  return mapped_;
}

void SavedFile::begin_changes(Transaction& tx) {
  const std::scoped_lock lock(state_);
  if (draft_) return;
  const TensorDict draft = load(path_);
  tx.on_rollback([self = shared_from_this()] { self->end_changes(); });
  tx.on_commit([self = shared_from_this(), draft] {
    save(draft, self->path_);
    self->end_changes();
  });
  draft_ = Access::storage(draft);
  writer_ = std::this_thread::get_id();
}

void SavedFile::end_changes() {
  const std::scoped_lock lock(state_);
  draft_ = mapped_ = nullptr;
  writer_ = {};
}

}  // namespace tensordict::detail
