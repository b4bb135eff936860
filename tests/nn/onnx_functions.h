#pragma once

// Exports functions of one tensor.

#include <tensordict/nn/onnx.h>

#include "support/files.h"
#include "support/onnx_runtime.h"

namespace tensordict::testing {

using Function = std::function<at::Tensor(const at::Tensor&)>;

/// A name and a function of `x`.
#define OF_X(...) {#__VA_ARGS__, [&](const at::Tensor& x) -> at::Tensor { return __VA_ARGS__; }}

/// Writes each function of `x` under its name.
class Functions : public TensorDictModule {
 public:
  using List = std::vector<std::pair<std::string, Function>>;
  explicit Functions(List list) : TensorDictModule({"x"}, keys_of(list)), list_(std::move(list)) {}

 private:
  static Keys keys_of(const List& list) {
    Keys keys;
    for (const auto& entry : list) keys.emplace_back(entry.first);
    return keys;
  }
  void compute(TensorDict& td) override {
    for (const auto& [name, function] : list_) td.set(name, function(td.get("x")));
  }

  List list_;
};

inline TensorDict noise(at::IntArrayRef shape) { return TensorDict({{"x", at::randn(shape)}}, {shape[0]}); }

inline OnnxModel exported(TensorDictModule& module, const TensorDict& example) {
  const TempDir dir;
  export_onnx(module, example, dir / "model.onnx");
  return OnnxModel(dir / "model.onnx");
}

}  // namespace tensordict::testing
