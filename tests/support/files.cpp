#include "support/files.h"

#include <tensordict/core/io/files.h>

#include <cstdlib>
#include <fstream>
#include <sstream>
#include <stdexcept>

namespace tensordict::testing {

TempDir::TempDir() {
  std::string pattern = (std::filesystem::temp_directory_path() / "tensordict-test-XXXXXX").string();
  if (mkdtemp(pattern.data()) == nullptr) throw std::runtime_error("cannot make " + pattern);
  path_ = pattern;
}

TempDir::~TempDir() { detail::remove_tree(path_); }

std::filesystem::path TempDir::write(const std::filesystem::path& name, std::string_view text) const {
  std::filesystem::create_directories((path_ / name).parent_path());
  std::ofstream(path_ / name, std::ios::binary) << text;
  return path_ / name;
}

std::string read_text(const std::filesystem::path& path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot open " + path.string());
  std::ostringstream text;
  text << file.rdbuf();
  return text.str();
}

}  // namespace tensordict::testing
