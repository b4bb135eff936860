#pragma once

// The zip of `torch.export.save`. Errors do not name the file.

#include <tensordict/core/io/json.h>

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <map>

namespace tensordict::detail::pt2 {

constexpr std::size_t kMostDims = 64;

/// These throw IoError for a value of another type.
int64_t integer(const Json& value);
const std::string& text(const Json& value);
const Json::array_t& list(const Json& value);
/// The name and the value of an object's only member, which is how the format writes a union.
std::pair<const std::string&, const Json&> variant(const Json& value);
at::ScalarType dtype_from(const Json& code);

class Archive {
 public:
  explicit Archive(const std::filesystem::path& path);

  const Json& model() const { return model_; }
  /// A weight or a constant, contiguous and on the CPU. Tied ones give the same tensor.
  at::Tensor tensor(const std::string& name);
  /// Whether any of those was saved from another device.
  bool left_the_cpu() const { return left_the_cpu_; }

 private:
  struct Record {
    at::Tensor bytes;
    bool is_taken = false;
    std::map<std::string, at::Tensor> tensors{};  // by their layout
  };

  void spend(std::size_t bytes, const std::string& name);
  at::Tensor tensor_in(Record& record, const Json& meta, const std::string& name);

  std::size_t budget_ = 0;
  Json model_;
  std::map<std::string, Json> tables_;  // by folder
  std::map<std::string, Record> records_;
  bool left_the_cpu_ = false;
};

}  // namespace tensordict::detail::pt2
