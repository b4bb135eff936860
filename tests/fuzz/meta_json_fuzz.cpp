#include <tensordict/core/io.h>

#include "support/files.h"

// The input is the meta.json of a folder that has a data file, a child and a member of a lazy stack to refer to.
extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  static const tensordict::testing::TempDir dir;
  [[maybe_unused]] static const bool prepared = [] {
    dir.write("obs.memmap", std::string(48, 1));
    for (const char* child : {"next/meta.json", "0/meta.json"}) dir.write(child, R"({"shape": [3], "_type": ""})");
    return true;
  }();
  dir.write("meta.json", {data, size});
  std::vector<std::string> skipped;
  try {
    tensordict::load(dir.path(), {.skipped = &skipped}).clone();
  } catch (const tensordict::IoError&) {
    return 0;
  }
  return 0;
}
