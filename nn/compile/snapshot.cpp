#include <tensordict/core/support/message.h>
#include <tensordict/nn/compile/snapshot.h>
#include <tensordict/nn/simd/dense.h>

#include <ATen/ops/empty.h>

#include <algorithm>
#include <cstring>

namespace tensordict::detail {

std::optional<ValueId> viewed_operand(const at::Tensor& result, const Call& call,
                                      const std::vector<at::Tensor>& tensors) {
  for (const ValueId operand : call.operands()) {
    if (result.defined() && result.is_alias_of(tensors[operand])) return operand;
  }
  return std::nullopt;
}

Snapshot::Snapshot(std::shared_ptr<const Graph> graph)
    : graph_(std::move(graph)), tensors_(graph_->is_constant.size()), changed_(tensors_.size()) {
  const c10::InferenceMode inference;
  for (const Graph::Weight& weight : graph_->weights) {
    tensors_[weight.value] = weight.tensor.clone(at::MemoryFormat::Contiguous);
  }
  derive();
}

Snapshot::Snapshot(const Snapshot& other)
    : graph_(other.graph_), tensors_(other.tensors_.size()), changed_(tensors_.size()) {
  other.check_whole();
  const c10::InferenceMode inference;
  for (const Graph::Weight& weight : graph_->weights) tensors_[weight.value] = other.tensors_[weight.value].clone();
  derive();
}

void Snapshot::derive() {
  for (const Call& call : graph_->calls) {
    if (!graph_->is_constant_call(call)) continue;
    evaluate(call, tensors_, {});
    const auto is_view = [&](ValueId value) { return viewed_operand(tensors_[value], call, tensors_).has_value(); };
    derived_.push_back({&call, call.operands(), !call.results.empty() && std::ranges::all_of(call.results, is_view)});
    for (const ValueId value : call.results) {
      if (tensors_[value].defined() && !is_view(value)) tensors_[value] = tensors_[value].contiguous();
    }
  }
}

void Snapshot::pack(ValueId value, bool transposed, const at::Tensor& out) const {
  const at::Tensor& matrix = tensors_[value];
  const int deep = transposed ? 1 : 0;
  dense_kernels()->pack(matrix.const_data_ptr<float>(), matrix.stride(deep), matrix.stride(1 - deep), matrix.size(deep),
                        matrix.size(1 - deep), out.data_ptr<float>());
}

const float* Snapshot::packed(ValueId value, bool transposed) {
  auto found = packed_.find({value, transposed});
  if (found == packed_.end()) {
    const int deep = transposed ? 1 : 0;
    const int64_t size = dense_kernels()->packed_size(tensors_[value].size(deep), tensors_[value].size(1 - deep));
    found = packed_.emplace(std::pair(value, transposed), at::empty({size}, at::kFloat)).first;
    pack(value, transposed, found->second);
  }
  return found->second.const_data_ptr<float>();
}

void Snapshot::refresh() {
  for (const auto& [value, weight] : graph_->weights) {
    const at::Tensor& copy = tensors_[value];
    if (weight.is_cpu() && weight.dtype() == copy.dtype() && weight.sizes() == copy.sizes()) continue;
    fail<TypeError>("refresh: a weight that was a ", copy.toString(), " of shape ", copy.sizes(), " is now a ",
                    weight.toString(), " of shape ", weight.sizes(), "; compile again");
  }
  const c10::InferenceMode inference;
  const bool was_whole = std::exchange(whole_, false);
  for (const auto& [value, weight] : graph_->weights) {
    // The bytes are compared, as a write through `data()` or a pointer leaves a tensor's version as it was.
    const auto source = weight.expect_contiguous();
    const at::Tensor& copy = tensors_[value];
    changed_[value] = copy.nbytes() > 0 &&
                      (!was_whole || std::memcmp(copy.const_data_ptr(), source->const_data_ptr(), copy.nbytes()) != 0);
    if (changed_[value]) std::memcpy(copy.data_ptr(), source->const_data_ptr(), copy.nbytes());
  }
  for (const auto& [call, operands, is_view] : derived_) {
    const bool changed = std::ranges::any_of(operands, [&](ValueId value) -> bool { return changed_[value]; });
    for (const ValueId value : call->results) changed_[value] = changed;
    if (!changed || is_view) continue;
    std::vector<at::Tensor> kept;
    kept.reserve(call->results.size());
    for (const ValueId value : call->results) kept.push_back(tensors_[value]);
    evaluate(*call, tensors_, {});
    for (std::size_t i = 0; i < kept.size(); ++i) {
      const at::Tensor fresh = std::exchange(tensors_[call->results[i]], kept[i]);
      if (fresh.defined() && !fresh.is_alias_of(kept[i])) kept[i].copy_(fresh);
    }
  }
  for (const auto& [matrix, out] : packed_) {
    if (changed_[matrix.first]) pack(matrix.first, matrix.second, out);
  }
  whole_ = true;
}

void Snapshot::refuse() { fail<Error>("the last refresh failed, so the compiled module has no weights to run with"); }

}  // namespace tensordict::detail
