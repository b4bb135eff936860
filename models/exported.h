#pragma once

#include <tensordict/nn/module.h>

#include <filesystem>

namespace tensordict {

/// A `.pt2` file of `torch.export.save`, from PyTorch 2.10 on, as a pure module that trains: on the CPU, in training
/// mode, with Python's names for its parameters, buffers and submodules.
///
/// Its in keys are the names of the Python arguments. Its out keys are those of a returned dict, or else `output`, or
/// `output_0` and on. Nothing is unpickled. Throws IoError, naming the cause, for a file that is damaged, or that calls
/// an operator which LibTorch lacks or which is unsafe.
ModulePtr load_exported(const std::filesystem::path& path);

/// The exported module that has all of the weights of `module`, which may be that itself; null if there is none.
const TensorDictModule* whole_exported(const torch::nn::Module& module);

/// Writes parameters and buffers as one safetensors file for Python's `load_state_dict`: under dotted names, and a tied
/// weight under each of its own. If all belong to one exported module, they have the names that it had in Python.
void save_state_dict(const torch::nn::Module& module, const std::filesystem::path& file);

}  // namespace tensordict
