#pragma once

// Files and memory mappings, on POSIX. Every failure is an IoError that names the path.

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace tensordict::detail {

class Descriptor {
 public:
  Descriptor(const std::filesystem::path& path, int flags);
  explicit Descriptor(int descriptor) : descriptor_(descriptor) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();

  int get() const { return descriptor_; }
  std::uint64_t inode() const;

 private:
  int descriptor_;
};

class Mapping {
 public:
  /// A whole regular file. Writes stay in this process unless `shared`.
  static std::shared_ptr<Mapping> of_file(const std::filesystem::path& path, bool shared);
  /// Zeros that forked processes share.
  static std::shared_ptr<Mapping> shared_memory(std::size_t size);

  Mapping(std::byte* data, std::size_t size, bool shared) : data_(data), size_(size), shared_(shared) {}
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  std::byte* data() const { return data_; }
  std::size_t size() const { return size_; }
  bool is_shared() const { return shared_; }
  std::string_view text() const { return {reinterpret_cast<const char*>(data_), size_}; }

 private:
  std::byte* data_;
  std::size_t size_;
  bool shared_;
};

/// A tensor over `mapping`, which it keeps alive. It is a copy if `offset` is misaligned for the dtype.
at::Tensor tensor_in(const std::shared_ptr<Mapping>& mapping, std::size_t offset, at::IntArrayRef sizes,
                     at::ScalarType dtype);
bool is_shared_mapping(const at::Tensor& tensor);

/// Removes a file or a whole folder, as far as it can, without following links. Use it instead of
/// std::filesystem::remove_all: the wheel of PyTorch 2.10 exports its own copy of that, which crashes under GCC 12.
void remove_tree(const std::filesystem::path& path) noexcept;

/// A whole file of at most `limit` bytes. Pipes work too.
std::string read_file(const std::filesystem::path& path, std::size_t limit);

/// Tells one save at a path from the next.
struct FileStamp {
  std::uint64_t inode = 0;
  std::filesystem::file_time_type modified{};
  bool operator==(const FileStamp&) const = default;
};
FileStamp stamp_of(const std::filesystem::path& path);

/// A new file or folder beside `target`, removed again unless it takes the target's place.
class Scratch {
 public:
  enum class Sort : std::uint8_t { File, Folder };
  Scratch(const std::filesystem::path& target, Sort sort);
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  const std::filesystem::path& path() const { return path_; }
  const std::filesystem::path& target() const { return target_; }
  /// Takes the target's place in one step, and makes that durable.
  void publish();

 private:
  std::filesystem::path target_;
  std::filesystem::path path_;
  Sort sort_;
};

/// Waits until no other process holds this lock on the file or folder now at `path`, which the holder may replace.
/// It does nothing where there is no such file, or the file system has no such locks.
class ReplacementLock {
 public:
  explicit ReplacementLock(const std::filesystem::path& path);
  ReplacementLock(const ReplacementLock&) = delete;
  ReplacementLock& operator=(const ReplacementLock&) = delete;
  ~ReplacementLock();

 private:
  std::optional<Descriptor> file_;
};

class FileWriter {
 public:
  /// `shown` is the path for error messages.
  FileWriter(const std::filesystem::path& path, std::filesystem::path shown);
  void write(std::string_view bytes);
  /// The elements in row-major order, from any device and layout.
  void write(const at::Tensor& tensor);
  /// Flushes to the disk.
  void finish();

 private:
  std::filesystem::path shown_;
  Descriptor file_;
};

void make_folder(const std::filesystem::path& path, const std::filesystem::path& shown);
void sync_path(const std::filesystem::path& path, const std::filesystem::path& shown);

/// Replaces the file at `path` with `text` in one step.
void write_file(const std::filesystem::path& path, std::string_view text);

/// Tests set this to make a step of a save fail: it is called before each one, and returns an errno or 0.
extern std::function<int(std::string_view step)> save_fault;

}  // namespace tensordict::detail
