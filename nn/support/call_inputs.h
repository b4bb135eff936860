#pragma once

#include <ATen/record_function.h>

namespace tensordict::detail {

/// `call.inputs()`, in a start callback. Compiled without NDEBUG, that asserts a flag which a release build of LibTorch
/// never sets, so this file alone always has NDEBUG.
c10::ArrayRef<const c10::IValue> call_inputs(const at::RecordFunction& call);

}  // namespace tensordict::detail
