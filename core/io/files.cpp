#include <tensordict/core/index/row_kernel.h>
#include <tensordict/core/io/files.h>
#include <tensordict/core/io/pages.h>
#include <tensordict/core/support/message.h>

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/accumulate.h>

#include <fcntl.h>
#include <ftw.h>
#include <signal.h>  // NOLINT(modernize-deprecated-headers): kill is POSIX
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <bit>
#include <cerrno>
#include <charconv>
#include <cstdio>
#include <cstring>
#include <system_error>

namespace tensordict::detail {
namespace {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little, "both file formats hold little-endian data");

[[noreturn]] void fail_system(std::string_view doing, const fs::path& path, int code = errno) {
  fail<IoError>("cannot ", doing, " ", path.string(), ": ", std::generic_category().message(code));
}

/// Runs one step of a save, a system call that returns -1 on failure.
template <class Call>
auto save_step(std::string_view doing, const fs::path& path, Call call) {
  if (const int code = save_fault ? save_fault(doing) : 0) fail_system(doing, path, code);
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  if (result < 0) fail_system(doing, path);
  return result;
}

using MappingPtr = std::shared_ptr<Mapping>;

void release_mapping(void* holder) { delete static_cast<MappingPtr*>(holder); }

int exchange(const fs::path& a, const fs::path& b) {
#ifdef __APPLE__
  return renamex_np(a.c_str(), b.c_str(), RENAME_SWAP);
#else
  return renameat2(AT_FDCWD, a.c_str(), AT_FDCWD, b.c_str(), RENAME_EXCHANGE);
#endif
}

/// ".NAME.saving-HOST-", which the process id and a counter follow.
std::string scratch_prefix(const fs::path& target) {
  constexpr std::size_t kKept = 100;  // File names are limited to 255 bytes.
  std::array<char, 65> host{};
  gethostname(host.data(), host.size() - 1);
  return c10::str('.', target.filename().string().substr(0, kKept), ".saving-", host.data(), '-');
}

/// Removes what a killed process on this machine left of its save to `target`.
void remove_abandoned(const fs::path& target, const std::string& prefix) {
  std::error_code ignored;
  for (fs::directory_iterator entry(target.parent_path(), ignored); entry != fs::directory_iterator();
       entry.increment(ignored)) {
    const std::string name = entry->path().filename().string();
    if (!name.starts_with(prefix)) continue;
    pid_t owner = 0;
    std::from_chars(name.data() + prefix.size(), name.data() + name.size(), owner);
    if (owner > 0 && kill(owner, 0) != 0 && errno == ESRCH) remove_tree(entry->path());
  }
}

}  // namespace

void remove_tree(const fs::path& path) noexcept {
  constexpr int kOpenFolders = 16;
  const auto remove_one = [](const char* entry, const struct stat*, int, FTW*) { return std::remove(entry); };
  nftw(path.c_str(), remove_one, kOpenFolders, FTW_DEPTH | FTW_PHYS);
}

std::function<int(std::string_view)> save_fault;

Descriptor::Descriptor(const fs::path& path, int flags) : descriptor_(open(path.c_str(), flags | O_CLOEXEC)) {
  if (descriptor_ < 0) fail_system("open", path);
}

Descriptor::~Descriptor() { close(descriptor_); }

std::uint64_t Descriptor::inode() const {
  struct stat status{};
  fstat(descriptor_, &status);
  return status.st_ino;
}

MappingPtr Mapping::of_file(const fs::path& path, bool shared) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  const Descriptor file(path, (shared ? O_RDWR : O_RDONLY) | O_NONBLOCK);
  struct stat status{};
  if (fstat(file.get(), &status) != 0) fail_system("open", path);
  if (!S_ISREG(status.st_mode)) fail<IoError>("cannot open ", path.string(), ": it is not a regular file");
  const auto size = static_cast<std::size_t>(status.st_size);
  if (size == 0) return std::make_shared<Mapping>(nullptr, 0, shared);
  void* data =
      mmap(nullptr, size, PROT_READ | PROT_WRITE, shared ? MAP_SHARED : MAP_PRIVATE | MAP_NORESERVE, file.get(), 0);
  if (data == MAP_FAILED) fail_system("map", path);
  return std::make_shared<Mapping>(static_cast<std::byte*>(data), size, shared);
}

MappingPtr Mapping::shared_memory(std::size_t size) {
  if (size == 0) return std::make_shared<Mapping>(nullptr, 0, true);
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) fail_system("map", c10::str(size, " bytes of shared memory"));
  return std::make_shared<Mapping>(static_cast<std::byte*>(data), size, true);
}

Mapping::~Mapping() {
  if (data_ != nullptr) munmap(data_, size_);
}

at::Tensor tensor_in(const MappingPtr& mapping, std::size_t offset, at::IntArrayRef sizes, at::ScalarType dtype) {
  if (c10::multiply_integers(sizes) == 0) return at::empty(sizes, dtype);
  std::byte* data = mapping->data() + offset;
  if (offset % c10::elementSize(dtype) != 0) {
    at::Tensor copy = at::empty(sizes, dtype);
    std::memcpy(copy.mutable_data_ptr(), data, copy.nbytes());
    return copy;
  }
  return at::for_blob(data, sizes)
      .context(new MappingPtr(mapping), release_mapping)
      .options(at::TensorOptions(dtype))
      .make_tensor();
}

bool is_shared_mapping(const at::Tensor& tensor) {
  const auto* holder = tensor.storage().data_ptr().cast_context<MappingPtr>(release_mapping);
  return holder != nullptr && (*holder)->is_shared();
}

bool is_private_mapping(const at::Tensor& tensor) {
  const auto* holder =
      tensor.has_storage() ? tensor.storage().data_ptr().cast_context<MappingPtr>(release_mapping) : nullptr;
  return holder != nullptr && !(*holder)->is_shared();
}

void page_out([[maybe_unused]] const at::Tensor& tensor) {
#ifdef MADV_PAGEOUT
  if (!is_private_mapping(tensor)) return;
  const Mapping& file = **tensor.storage().data_ptr().cast_context<MappingPtr>(release_mapping);
  madvise(file.data(), file.size(), MADV_PAGEOUT);  // It is only advice, so a refusal does no harm.
#endif
}

std::string read_file(const fs::path& path, std::size_t limit) {
  const Descriptor file(path, O_RDONLY);
  std::string text;
  std::vector<char> block(std::size_t{1} << 16);
  while (const ssize_t count = read(file.get(), block.data(), block.size())) {
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_system("read", path);
    text.append(block.data(), static_cast<std::size_t>(count));
    if (text.size() > limit) fail<IoError>(path.string(), ": the file is larger than the limit of ", limit, " bytes");
  }
  return text;
}

FileStamp stamp_of(const fs::path& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) fail_system("open", path);
  std::error_code ignored;
  return {status.st_ino, fs::last_write_time(path, ignored)};
}

Scratch::Scratch(const fs::path& target, Sort sort) : sort_(sort) {
  static std::atomic<unsigned> counter{0};
  std::error_code error;
  if (target.empty()) fail<IoError>("cannot write to an empty path");
  target_ = fs::weakly_canonical(fs::absolute(target), error);
  if (error) fail_system("write", target, error.value());
  if (fs::is_other(target, error)) fail<IoError>("cannot write ", target.string(), ": it is a device or a pipe");
  if (!target_.has_filename()) target_ = target_.parent_path();
  fs::create_directories(target_.parent_path(), error);
  if (error) fail_system("make the folder", target_.parent_path(), error.value());
  const std::string prefix = scratch_prefix(target_);
  remove_abandoned(target_, prefix);
  do {
    path_ = target_.parent_path() / c10::str(prefix, std::to_string(getpid()), '-', counter++);
  } while (fs::exists(path_, error));
  if (sort == Sort::Folder) save_step("write", target_, [&] { return mkdir(path_.c_str(), 0777); });
}

Scratch::~Scratch() { remove_tree(path_); }

void Scratch::publish() {
  std::error_code ignored;
  const fs::file_status old = fs::status(target_, ignored);
  if (fs::exists(old) && fs::is_directory(old) == (sort_ == Sort::Folder))
    fs::permissions(path_, old.permissions(), ignored);
  // A folder cannot be renamed over a full one. After the exchange, the destructor removes the old one.
  const bool swaps = sort_ == Sort::Folder && fs::exists(old) && !fs::is_empty(target_, ignored);
  save_step("replace", target_,
            [&] { return swaps ? exchange(path_, target_) : rename(path_.c_str(), target_.c_str()); });
  // The new save is in place, so a failure to hasten it to the disk is no reason to report that it is not.
  if (const int folder = open(target_.parent_path().c_str(), O_RDONLY | O_CLOEXEC); folder >= 0) {
    fsync(folder);
    close(folder);
  }
}

ReplacementLock::ReplacementLock(const fs::path& path) {
  for (struct stat now{};;) {
    // NFS locks only a file that is open for writing, which a folder cannot be.
    int descriptor = open(path.c_str(), O_RDWR | O_NONBLOCK | O_CLOEXEC);
    if (descriptor < 0) descriptor = open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (descriptor < 0) return;
    file_.emplace(descriptor);
    if (flock(descriptor, LOCK_EX) != 0) {
      if (errno != EINTR) return;
    } else if (stat(path.c_str(), &now) != 0 || now.st_ino == file_->inode()) {
      return;
    } else {
      flock(descriptor, LOCK_UN);  // The holder before has put another file in its place.
    }
  }
}

// Closing alone would not release the lock if a forked process still has the descriptor.
ReplacementLock::~ReplacementLock() {
  if (file_) flock(file_->get(), LOCK_UN);
}

FileWriter::FileWriter(const fs::path& path, fs::path shown)
    : shown_(std::move(shown)), file_(save_step("create", shown_, [&] {
        return open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
      })) {}

void FileWriter::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = save_step("write", shown_, [&] { return ::write(file_.get(), bytes.data(), bytes.size()); });
    bytes.remove_prefix(static_cast<std::size_t>(count));
  }
}

void FileWriter::write(const at::Tensor& tensor) {
  const at::Tensor dense = as_raw(tensor);
  write(std::string_view(static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()));
}

void FileWriter::finish() {
  save_step("sync", shown_, [&] { return fsync(file_.get()); });
}

void make_folder(const fs::path& path, const fs::path& shown) {
  save_step("make the folder", shown, [&] { return mkdir(path.c_str(), 0777); });
}

void sync_path(const fs::path& path, const fs::path& shown) {
  const Descriptor folder(path, O_RDONLY);
  save_step("sync", shown, [&] { return fsync(folder.get()); });
}

void write_file(const fs::path& path, std::string_view text) {
  Scratch scratch(path, Scratch::Sort::File);
  FileWriter writer(scratch.path(), path);
  writer.write(text);
  writer.finish();
  scratch.publish();
}

}  // namespace tensordict::detail
