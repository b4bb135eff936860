#include <tensordict/core/io.h>

#include "support/files.h"

// The input is the meta.json of a folder that has a data file, children, two members of a lazy stack that differ,
// a tensorclass's fields and a view's source to refer to.
extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  static const tensordict::testing::TempDir dir;
  [[maybe_unused]] static const bool prepared = [] {
    dir.write("obs.memmap", std::string(48, 1));
    const auto write_meta = [](const std::string& folder, const char* text) { dir.write(folder + "/meta.json", text); };
    for (const char* child : {"next", "0", "ragged/0", "_tensordict", "_source"})
      write_meta(child, R"({"shape": [3], "_type": ""})");
    for (const char* member : {"1", "ragged/1"}) {
      write_meta(member, R"({"none": {"shape": [3, 0], "dtype": "torch.int8"}, "shape": [3], "_type": ""})");
    }
    write_meta("ragged", R"({"stack_dim": 1, "_type": ""})");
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
