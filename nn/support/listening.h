#pragma once

// Hearing a thread's ATen calls, through a dispatch key that no tensor has.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>

namespace tensordict::detail {

/// Has `kHear` take every call at `key`, for the rest of the program.
template <void (*kHear)(const c10::OperatorHandle&, c10::DispatchKeySet, torch::jit::Stack*)>
const c10::RegistrationHandleRAII* listen_at(c10::DispatchKey key) {
  return new auto(c10::Dispatcher::singleton().registerFallback(
      key, c10::KernelFunction::makeFromBoxedFunction<kHear>(), "tensordict's recorder"));
}

/// While it lives, this thread's calls pass through `key`.
class Listening : public c10::impl::ForceDispatchKeyGuard {
 public:
  explicit Listening(c10::DispatchKey key)
      : ForceDispatchKeyGuard(c10::impl::tls_local_dispatch_key_set().included_.add(key),
                              c10::impl::tls_local_dispatch_key_set().excluded_.remove(key)) {}
};

inline bool returns_only_tensors(const c10::FunctionSchema& schema) {
  return std::ranges::all_of(schema.returns(), [](const c10::Argument& result) {
    return result.type()->kind() == c10::TypeKind::TensorType || *result.type() == *c10::ListType::ofTensors();
  });
}

/// Whether it is one of the operations that give no tensor, and look only at shapes and dtypes.
inline bool reads_no_values(const c10::FunctionSchema& schema) {
  const std::string& name = schema.name();
  return name == "aten::result_type" || name == "aten::can_cast" || name == "aten::promote_types" ||
         name == "aten::is_same_size" || name == "aten::_fused_sdp_choice" || name == "aten::cudnn_is_acceptable";
}

/// The generator that a random call draws from.
inline at::Generator generator_among(c10::ArrayRef<c10::IValue> arguments) {
  const auto* given = std::ranges::find_if(arguments, [](const c10::IValue& value) { return value.isGenerator(); });
  return given != arguments.end() && given->toGenerator().defined() ? given->toGenerator()
                                                                    : at::detail::getDefaultCPUGenerator();
}

/// Gives a variable a value for as long as it lives.
template <class T>
class Setting {
 public:
  Setting(T& variable, std::type_identity_t<T> value)
      : variable_(variable), before_(std::exchange(variable, std::move(value))) {}
  Setting(const Setting&) = delete;
  Setting& operator=(const Setting&) = delete;
  ~Setting() { variable_ = before_; }

 private:
  T& variable_;
  T before_;
};

/// As `is_plain_memory` on the CPU, but also while recording.
inline bool has_plain_keys(const at::Tensor& tensor) {
  using enum c10::DispatchKey;
  constexpr c10::DispatchKeySet kInference({CPU, AutocastCPU});
  constexpr c10::DispatchKeySet kOrdinary({CPU, AutocastCPU, AutogradCPU, ADInplaceOrView});
  return tensor.key_set() == kOrdinary || tensor.key_set() == kInference;
}

}  // namespace tensordict::detail
