#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/nn/module.h>

#include <algorithm>

namespace tensordict::detail {

/// `torch::nn::MultiheadAttention` compares its inputs' values with `equal`, only to take one product for two or three
/// when they are the same. Its result does not depend on the answer, as long as that is true only if it should be.
class AttentionShortcut {
 public:
  explicit AttentionShortcut(const torch::nn::Module& module) {
    for (const auto& item : module.named_parameters()) {
      if (item.key().ends_with("in_proj_weight") && item.value().dim() == 2) widths_.push_back(item.value().size(1));
    }
  }

  bool is_asked(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) const {
    if (widths_.empty() || op.schema().name() != "aten::equal") return false;
    return std::ranges::all_of(arguments, [&](const c10::IValue& input) {
      return input.toTensor().dim() == 3 && std::ranges::count(widths_, input.toTensor().size(2)) > 0;
    });
  }

 private:
  std::vector<int64_t> widths_;
};

}  // namespace tensordict::detail
