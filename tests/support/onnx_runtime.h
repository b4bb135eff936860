#pragma once

#include <tensordict/nn/module.h>

#include <ATen/ATen.h>
#include <catch2/catch_test_macros.hpp>

#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <filesystem>
#include <map>

namespace tensordict::testing {

/// An ONNX file in ONNX Runtime, which also checks the graph's types and shapes as it loads it.
class OnnxModel {
 public:
  explicit OnnxModel(const std::filesystem::path& path) : session_(environment(), path.c_str(), one_thread()) {}

  std::vector<std::string> inputs() const { return session_.GetInputNames(); }
  std::vector<std::string> outputs() const { return session_.GetOutputNames(); }
  /// Such as "[batch, 4]".
  std::string input_shape(std::size_t position) const { return describe(session_.GetInputTypeInfo(position)); }
  std::string output_shape(std::size_t position) const { return describe(session_.GetOutputTypeInfo(position)); }

  /// The outputs by their names.
  std::map<std::string, at::Tensor> run(const TensorDict& td) {
    Ort::IoBinding binding(session_);
    const auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
    std::vector<at::Tensor> held;
    for (const std::string& name : inputs()) {
      const at::Tensor& x = held.emplace_back(td.get(Key::from_dotted(name)).contiguous());
      binding.BindInput(name.c_str(), Ort::Value::CreateTensor(memory, x.data_ptr(), x.nbytes(), x.sizes().data(),
                                                               x.dim(), types().at(x.scalar_type())));
    }
    for (const std::string& name : outputs()) binding.BindOutput(name.c_str(), memory);
    session_.Run({}, binding);
    std::map<std::string, at::Tensor> results;
    for (Ort::Value& value : binding.GetOutputValues()) {
      const auto info = value.GetTensorTypeAndShapeInfo();
      const auto type =
          std::ranges::find_if(types(), [&](const auto& entry) { return entry.second == info.GetElementType(); });
      results.emplace(outputs()[results.size()],
                      at::from_blob(value.GetTensorMutableRawData(), info.GetShape(), type->first).clone());
    }
    return results;
  }

  /// Checks every output against what the module writes in evaluation mode.
  void check_agrees(TensorDictModule& module, const TensorDict& td, double tolerance = 1e-4) {
    module.eval();
    const TensorDict expected = module.forward(td.clone(), td.empty());
    const std::map<std::string, at::Tensor> results = run(td);
    CHECK(results.size() == expected.keys(Scope::Leaves).size());
    for (const auto& [key, value] : expected.items(Scope::Leaves)) {
      const at::Tensor& wanted = value.tensor();
      const at::Tensor& got = results.at(results.contains(key.str()) ? key.str() : key.str() + "_out");
      INFO(key.str() << " in a batch of " << c10::str(td.batch_size()));
      CHECK(got.scalar_type() == wanted.scalar_type());
      CHECK(got.sizes().vec() == wanted.sizes().vec());
      if (got.sizes() != wanted.sizes()) continue;
      CHECK(got.to(at::kDouble).allclose(wanted.to(at::kDouble), tolerance, tolerance / 10, /*equal_nan=*/true));
    }
  }

 private:
  static const Ort::Env& environment() {
    static const Ort::Env kEnvironment(ORT_LOGGING_LEVEL_FATAL);
    return kEnvironment;
  }

  static Ort::SessionOptions one_thread() {
    Ort::SessionOptions options;
    options.SetIntraOpNumThreads(1);
    return options;
  }

  static const std::map<at::ScalarType, ONNXTensorElementDataType>& types() {
    static const std::map<at::ScalarType, ONNXTensorElementDataType> kTypes{
        {at::kFloat, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT},  {at::kDouble, ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE},
        {at::kHalf, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16}, {at::kBFloat16, ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16},
        {at::kLong, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64},   {at::kInt, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32},
        {at::kByte, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8},   {at::kBool, ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL}};
    return kTypes;
  }

  static std::string describe(const Ort::TypeInfo& type) {
    const auto info = type.GetTensorTypeAndShapeInfo();
    std::vector<std::string> sizes;
    for (const int64_t size : info.GetShape()) {
      sizes.push_back(size < 0 ? info.GetSymbolicDimensions()[sizes.size()] : std::to_string(size));
    }
    return "[" + c10::Join(", ", sizes) + "]";
  }

  Ort::Session session_;
};

}  // namespace tensordict::testing
