#pragma once

// The record that the benchmarks of everyday operations share: eight leaves of 1 to 256 bytes a row.

#include <tensordict/core/tensordict.h>

#include <ATen/ops/arange.h>

namespace tensordict::bench {

inline TensorDict record(int64_t rows) {
  const at::Tensor step = at::arange(rows, at::kLong);
  const auto floats = [&](int64_t width) { return step.unsqueeze(1) + at::arange(width, at::kFloat); };
  return TensorDict({{"obs", floats(64)},
                     {"action", floats(8)},
                     {"logp", step.to(at::kFloat)},
                     {"value", step.to(at::kFloat)},
                     {{"next", "obs"}, floats(64)},
                     {{"next", "reward"}, step.to(at::kFloat)},
                     {{"next", "done"}, step.remainder(2).eq(1)},
                     {{"next", "step"}, step}},
                    {rows});
}

/// `copies` records side by side, the later ones under numbered keys.
inline TensorDict records(int64_t rows, int64_t copies) {
  TensorDict td({}, {rows});
  for (int64_t copy = 0; copy < copies; ++copy) {
    for (const Item& item : record(rows).items())
      td.set(copy == 0 ? item.key[0] : c10::str(item.key, copy), item.value);
  }
  return td;
}

inline std::vector<at::Tensor> leaves_of(const TensorDict& td) {
  std::vector<at::Tensor> leaves;
  for (const Value& leaf : td.values(Scope::Leaves)) leaves.push_back(leaf.tensor());
  return leaves;
}

}  // namespace tensordict::bench
