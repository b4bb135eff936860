#pragma once

// Texts in files, as Python's `tolist` gives them: one string, or nested lists of strings.

#include <tensordict/core/index/text_leaf.h>
#include <tensordict/core/io/json.h>

#include <filesystem>

namespace tensordict::detail {

/// The nested lists as JSON text. Throws IoError, which starts with `owner`, for a text that is not UTF-8.
std::string dump_texts(const at::Tensor& leaf, std::string_view owner);

/// Nested lists of strings that all have one shape, or one string for all of `shape`. Otherwise nothing.
std::optional<at::Tensor> parse_texts(const Json& data, at::IntArrayRef shape);

/// The folder of texts in a memmap folder.
struct TextFolder {
  const char* type;  // Python's class
  std::string meta;
};
TextFolder describe_texts(const at::Tensor& leaf, std::string_view owner);

/// The texts in the folder of a Python object; nothing if it holds something else. One text stands for all of `shape`.
std::optional<at::Tensor> read_text_folder(const std::filesystem::path& folder, at::IntArrayRef shape,
                                           bool write_through);

}  // namespace tensordict::detail
