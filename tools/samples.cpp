#include <tensordict/core/support/message.h>
#include <tensordict/tools/commands/command.h>

#ifdef __APPLE__
#include <mach-o/dyld.h>
#endif

#include <algorithm>

namespace tensordict::detail {
namespace {

namespace fs = std::filesystem;

fs::path program_folder() {
  std::error_code ignored;
#ifdef __APPLE__
  std::string path(4096, '\0');
  auto size = static_cast<uint32_t>(path.size());
  _NSGetExecutablePath(path.data(), &size);
  return fs::canonical(path.c_str(), ignored).parent_path();
#else
  return fs::read_symlink("/proc/self/exe", ignored).parent_path();
#endif
}

}  // namespace

fs::path find_config(const std::string& given) {
  std::error_code error;
  fs::path path = given;
  // Whatever else is wrong with a path is told by whoever opens it.
  if (fs::exists(path, error) || error || path.has_parent_path()) return path;
  // Relative to the program, so that an installation can be moved.
  const fs::path samples = (program_folder() / TENSORDICT_SAMPLES_FROM_BIN).lexically_normal();
  std::vector<std::string> names;
  for (const fs::directory_entry& entry : fs::directory_iterator(samples, error)) {
    if (entry.path().extension() != ".yaml") continue;
    if (entry.path().filename() == path || entry.path().stem() == path) return entry.path();
    names.push_back(entry.path().stem().string());
  }
  std::ranges::sort(names);
  if (names.empty()) return path;
  fail<IoError>("cannot open ", given, ": No such file or directory, and no sample config has that name",
                suggest(path.stem().string(), names));
}

}  // namespace tensordict::detail
