#pragma once

#include <tensordict/nn/module.h>

#include <filesystem>

namespace tensordict {

/// Writes what `module` does in evaluation mode, on inputs like `example`, as an ONNX file of opset 18. Dotted keys
/// are the names, and a key that is also read is written as `KEY_out`. Batch sizes and sequence lengths are dynamic.
///
/// Throws Error, naming the module, for what cannot be recorded or has no translation, and for more than 2 GiB. Throws
/// IoError if the file cannot be written. Whatever was at `path` then stays.
void export_onnx(TensorDictModule& module, const TensorDict& example, const std::filesystem::path& path);

}  // namespace tensordict
