#include <tensordict/core/support/memory.h>
#include <tensordict/core/support/message.h>

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <fstream>

namespace tensordict::detail {
namespace {

double page_size() { return static_cast<double>(sysconf(_SC_PAGESIZE)); }

/// The machine's bytes, or fewer in a container or under `ulimit`.
double memory_limit() {
  double least = static_cast<double>(sysconf(_SC_PHYS_PAGES)) * page_size();
  if (double container = 0; std::ifstream("/sys/fs/cgroup/memory.max") >> container) least = std::min(least, container);
  for (const auto resource : {RLIMIT_AS, RLIMIT_DATA}) {
    if (rlimit cap{}; getrlimit(resource, &cap) == 0) least = std::min(least, static_cast<double>(cap.rlim_cur));
  }
  return least;
}

std::string gigabytes(double bytes) {
  const auto tenths = std::llround(std::min(bytes / 1e8, 1e18));
  return std::to_string(tenths / 10) + "." + std::to_string(tenths % 10) + " GB";
}

}  // namespace

double memory_in_use() {
  double size = 0;
  double resident = 0;
  double files = 0;
  std::ifstream("/proc/self/statm") >> size >> resident >> files;
  return (resident - files) * page_size();
}

void check_memory(double bytes, std::string_view subject) {
  constexpr double kUsable = 0.9;
  const double needed = memory_in_use() + bytes;
  const double limit = memory_limit();
  if (needed > kUsable * limit) {
    fail<ConfigError>(subject, " needs at least ", gigabytes(needed), " of memory, and may use nine tenths of ",
                      gigabytes(limit), "; check its sizes");
  }
}

}  // namespace tensordict::detail
