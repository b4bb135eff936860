#include <tensordict/models/config/document.h>
#include <tensordict/models/train/options.h>

#include "support/files.h"

using namespace tensordict::detail;

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  static const tensordict::testing::TempDir dir;
  std::optional<tensordict::Config> config;
  try {
    config = load_config(dir.write("fuzz.yaml", {data, size}));
    read_train_options(*config);
  } catch (const tensordict::Error&) {
    if (!config) return 0;
  }
  // What was accepted must come back unchanged from a run's config.yaml.
  if (flatten_config(parse_config(to_yaml(*config), dir / "fuzz.yaml")) != flatten_config(*config)) __builtin_trap();
  return 0;
}
