#include <tensordict/core/io/foreign.h>
#include <tensordict/core/io/formats.h>
#include <tensordict/core/support/message.h>
#include <tensordict/core/support/text.h>

#include <fstream>

namespace tensordict {

using namespace detail;

namespace {

TensorDict read_any(const std::filesystem::path& path, bool write_through, std::vector<std::string>& skipped) {
  std::error_code ignored;
  const std::string type = std::filesystem::is_directory(path, ignored) ? "" : ascii_lower(path.extension());
  if (type == ".safetensors") {
    SafetensorsFile file = read_safetensors(path, write_through);
    skipped = std::move(file.skipped);
    return file.contents;
  }
  if (type == ".npy" || type == ".npz") {
    if (write_through) fail<IoError>(path.string(), ": a NumPy file cannot be written through; convert it first");
    return type == ".npy" ? read_npy(path) : read_npz(path, skipped);
  }
  if (std::filesystem::is_regular_file(path, ignored)) refuse_pickle(path);
  if ((type == ".csv" || type == ".tsv") && std::filesystem::exists(path, ignored)) {
    fail<IoError>(path.string(), " is a table and no stored tensordict; read it with a data section of the type table");
  }
  return read_memmap(path, write_through, skipped);
}

}  // namespace

void detail::refuse_pickle(const std::filesystem::path& file) {
  std::string start(8, '\0');
  std::ifstream(file, std::ios::binary).read(start.data(), std::ssize(start));
  refuse_foreign_file(file, start);
  // torch.save writes a zip archive, and before PyTorch 1.6 a bare pickle.
  if (!start.starts_with("PK\3\4") && start[0] != '\x80') return;
  fail<IoError>(file.string(),
                " is a pickle or a zip archive, as torch.save writes, and those are never read. In Python, ",
                "export the weights with safetensors.torch.save_file(model.state_dict(), \"weights.safetensors\")");
}

void save(const TensorDict& td, const std::filesystem::path& path) {
  if (path.extension() == ".safetensors") {
    write_safetensors(td, path);
  } else {
    write_memmap(td, path);
  }
}

TensorDict load(const std::filesystem::path& path, const LoadOptions& options) {
  std::vector<std::string> skipped;
  TensorDict td = read_any(path, options.write_through, skipped);
  if (options.skipped != nullptr) {
    options.skipped->insert(options.skipped->end(), skipped.begin(), skipped.end());
  } else if (!skipped.empty()) {
    TORCH_WARN(path.string(), ": left out entries that are not dense tensors: ", list_names(skipped));
  }
  if (options.write_through) td.lock_();
  return td;
}

}  // namespace tensordict
