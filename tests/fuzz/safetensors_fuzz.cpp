#include <tensordict/core/io.h>

#include "support/files.h"

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  static const tensordict::testing::TempDir dir;
  try {
    tensordict::load(dir.write("fuzz.safetensors", {data, size})).clone();
  } catch (const tensordict::IoError&) {
    return 0;
  }
  return 0;
}
