#pragma once

// The file behind Saved tensordicts, and how their writers take turns.

#include <tensordict/core/io/files.h>
#include <tensordict/core/storage/storage.h>

#include <mutex>
#include <thread>

namespace tensordict::detail {

/// While it lives, no other thread or process writes to some files through a Saved tensordict.
class WriteTurn;

/// Waits for all files behind `target`, in an order that every writer keeps, so that no two wait for each other.
std::shared_ptr<const WriteTurn> take_turn(const Storage& target);

/// One for each file in this process, whatever the number of handles. It stays mapped, which holds no data in memory.
class SavedFile : public std::enable_shared_from_this<SavedFile> {
 public:
  /// A `folder` is a temporary one that holds the file, and goes when this does.
  static std::shared_ptr<SavedFile> at(const std::filesystem::path& path, std::unique_ptr<Scratch> folder = nullptr);

  /// What the file holds, or the draft for the thread that is changing it. Never waits for a writer.
  StoragePtr contents();
  /// From now until `tx`, which has the turn, ends, `contents` is a private copy, which is saved if `tx` commits.
  void begin_changes(Transaction& tx);

  const std::filesystem::path& path() const { return path_; }

 private:
  friend class WriteTurn;
  SavedFile(std::filesystem::path path, std::unique_ptr<Scratch> folder)
      : path_(std::move(path)), folder_(std::move(folder)) {}
  void end_changes();

  std::filesystem::path path_;
  std::unique_ptr<Scratch> folder_;
  std::mutex turn_;
  std::mutex state_;  // of what follows
  FileStamp stamp_;
  StoragePtr mapped_;
  StoragePtr draft_;
  std::thread::id writer_;
};

}  // namespace tensordict::detail
