#include <tensordict/models/train/mixing.h>
#include <tensordict/models/train/seeding.h>

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

namespace tensordict::detail {

bool mixes_rows(TensorDictModule& model, const TensorDict& rows, at::Device device) {
  const at::NoGradGuard no_grad;
  // The same shapes and the same seed give the same dropout.
  const auto outputs_of = [&](const at::Tensor& chosen) {
    const SeededGenerators seeded(0, device);
    std::vector<std::pair<at::Tensor, at::Tensor>> kept;
    for (const at::Tensor& buffer : model.buffers()) kept.emplace_back(buffer, buffer.clone());
    const auto restore = c10::make_scope_exit([&] {
      for (const auto& [buffer, before] : kept) {
        if (!buffer.equal(before)) buffer.copy_(before);
      }
    });
    return model.forward(rows.index({chosen}).to(device));
  };
  constexpr int64_t kRows = 8;
  const at::Tensor some = at::arange(std::min(rows.size(0), kRows), at::kLong);
  const TensorDict among_others = outputs_of(some);
  const TensorDict among_copies = outputs_of(at::zeros_like(some));
  return std::ranges::any_of(among_others.keys(Scope::Tensors), [&](const Key& key) {
    const at::Tensor first = among_others.get(key)[0];
    if (!first.is_floating_point() || !among_copies.contains(key)) return false;
    const at::Tensor second = among_copies.get(key)[0];
    return first.sizes() == second.sizes() && !first.allclose(second, 1e-3, 1e-4, /*equal_nan=*/true);
  });
}

}  // namespace tensordict::detail
