#pragma once

#include <tensordict/nn/module.h>

#include <filesystem>

namespace tensordict {

/// What an exported module takes of its machine's memory, beside its code.
struct CFootprint {
  int64_t weight_bytes = 0;  ///< Constants, which may stay in flash.
  int64_t stack_bytes = 0;   ///< The arrays of one call.
};

/// Writes what `module` does in evaluation mode, to one row like `example`'s, as C99 that needs only libm: `NAME.c` at
/// `path`, and `NAME.h` beside it, which declares `NAME_input`, `NAME_output` and `NAME_run`. The structs have a flat
/// array for each key. For an input that the module would refuse, such as an index out of range, `NAME_run` fills its
/// outputs with NaN, -1 and false.
///
/// Throws Error, naming the operation and its module, for what cannot be recorded or has no kernel. Throws IoError if
/// the files cannot be written, or if `NAME.h` exists and is no export's. Whatever was there then stays.
CFootprint export_c(TensorDictModule& module, const TensorDict& example, const std::filesystem::path& path);

}  // namespace tensordict
