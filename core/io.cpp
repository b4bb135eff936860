#include <tensordict/core/io/formats.h>
#include <tensordict/core/support/message.h>

namespace tensordict {

using namespace detail;

void save(const TensorDict& td, const std::filesystem::path& path) {
  if (path.extension() == ".safetensors") {
    write_safetensors(td, path);
  } else {
    write_memmap(td, path);
  }
}

TensorDict load(const std::filesystem::path& path, const LoadOptions& options) {
  std::vector<std::string> skipped;
  TensorDict td = [&] {
    if (path.extension() != ".safetensors") return read_memmap(path, options.write_through, skipped);
    SafetensorsFile file = read_safetensors(path, options.write_through);
    skipped = std::move(file.skipped);
    return file.contents;
  }();
  if (options.skipped != nullptr) {
    options.skipped->insert(options.skipped->end(), skipped.begin(), skipped.end());
  } else if (!skipped.empty()) {
    TORCH_WARN(path.string(), ": left out entries that are not dense tensors: ", list_names(skipped));
  }
  if (options.write_through) td.lock_();
  return td;
}

}  // namespace tensordict
