#include <tensordict/core/io.h>

#include "support/files.h"

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  static const tensordict::testing::TempDir dir;
  std::vector<std::string> skipped;
  try {
    tensordict::load(dir.write("fuzz.safetensors", {data, size}), {.skipped = &skipped}).clone();
  } catch (const tensordict::IoError&) {
    return 0;
  }
  return 0;
}
