#include <tensordict/core/support/message.h>
#include <tensordict/nn/compile/snapshot.h>
#include <tensordict/nn/simd/dense.h>

#include <ATen/ops/empty.h>

#include <algorithm>
#include <cstring>

namespace tensordict::detail {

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
    const auto is_view = [&](ValueId value) {
      const at::Tensor& result = tensors_[value];
      return result.defined() && std::ranges::any_of(call.operands(), [&](ValueId operand) {
               return result.is_alias_of(tensors_[operand]);
             });
    };
    derived_.push_back({&call, call.operands(), !call.results.empty() && std::ranges::all_of(call.results, is_view)});
    for (const ValueId value : call.results) {
      if (tensors_[value].defined() && !is_view(value)) tensors_[value] = tensors_[value].contiguous();
    }
  }
}

void Snapshot::pack(const Packed& packed) const {
  const Operand& matrix = packed.matrix;
  dense_kernels()->pack(tensors_[packed.value].const_data_ptr<float>() + matrix.offset, matrix.strides[0],
                        matrix.strides[1], matrix.sizes[0], matrix.sizes[1], packed.out.data_ptr<float>());
}

at::Tensor Snapshot::packed(const at::Tensor& memory, const Operand& matrix) {
  const auto own = std::ranges::find_if(tensors_, [&](const at::Tensor& tensor) { return tensor.is_same(memory); });
  if (own == tensors_.end() || memory.scalar_type() != at::kFloat) return {};
  Packed wanted{static_cast<ValueId>(own - tensors_.begin()), matrix, {}};
  wanted.matrix.buffer = 0;
  for (const Packed& known : packed_) {
    if (known.value == wanted.value && known.matrix == wanted.matrix) return known.out;
  }
  wanted.out = at::empty({dense_kernels()->packed_size(matrix.sizes[0], matrix.sizes[1])}, at::kFloat);
  pack(packed_.emplace_back(wanted));
  return wanted.out;
}

void Snapshot::refresh(const std::function<void()>& confirm) {
  for (const auto& [value, weight] : graph_->weights) {
    const at::Tensor& copy = tensors_[value];
    if (weight.is_cpu() && weight.dtype() == copy.dtype() && weight.sizes() == copy.sizes()) continue;
    fail<TypeError>("refresh: a weight that was a ", copy.toString(), " of shape ", copy.sizes(), " is now a ",
                    weight.toString(), " of shape ", weight.sizes(), "; compile again");
  }
  const bool was_whole = std::exchange(whole_, false);
  confirm();
  const c10::InferenceMode inference;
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
  for (const Packed& packed : packed_) {
    if (changed_[packed.value]) pack(packed);
  }
  whole_ = true;
}

void Snapshot::refuse() { fail<Error>("the last refresh failed, so the compiled module has no weights to run with"); }

}  // namespace tensordict::detail
