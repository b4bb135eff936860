#include <tensordict/core/support/message.h>
#include <tensordict/models/config/pipeline/steps.h>
#include <tensordict/models/data/checks.h>
#include <tensordict/models/data/stored.h>
#include <tensordict/nn/support/scopes.h>

#include <cmath>

namespace tensordict::detail {
namespace {

/// The first rows of `values` that hold a NaN.
std::vector<int64_t> rows_with_gaps(const at::Tensor& values) {
  constexpr std::size_t kTried = 1024;
  constexpr int64_t kElements = 1 << 20;
  std::vector<int64_t> rows;
  if (values.numel() == 0) return rows;
  const int64_t step = std::max<int64_t>(kElements / (values.numel() / values.size(0)), 1);
  for (int64_t start = 0; start < values.size(0) && rows.size() < kTried; start += step) {
    at::Tensor part = values.slice(0, start, start + step);
    if (part.scalar_type() != at::kDouble) part = part.to(at::kFloat);
    if (!part.sum().isnan().item<bool>()) continue;
    const at::Tensor found = part.isnan().reshape({part.size(0), -1}).any(1).nonzero().flatten();
    for (int64_t i = 0; i < found.numel() && rows.size() < kTried; ++i)
      rows.push_back(start + found[i].item<int64_t>());
  }
  return rows;
}

}  // namespace

void check_gaps(TensorDictModule& model, TensorDictModule& loss, const DataSource& source, at::Device device) {
  constexpr std::size_t kAtOnce = 16;
  const auto* stored = dynamic_cast<const StoredSource*>(&source);
  if (stored == nullptr) return;
  std::map<Key, std::vector<int64_t>> gaps;
  for (const TensorDictModule* module : {&model, &loss}) {
    for (const auto& [key, spec] : inputs_of(*module, source.specs())) {
      if (at::isFloatingType(spec.dtype) && !gaps.contains(key)) gaps[key] = rows_with_gaps(stored->rows().get(key));
    }
  }
  std::erase_if(gaps, [](const auto& entry) { return entry.second.empty(); });
  if (gaps.empty()) return;

  const KeepRandomState random_state;
  const Evaluating evaluating_model(model);
  const Evaluating evaluating_loss(loss);
  // With ones for the gaps of every entry but `kept`.
  const auto gives_a_loss = [&](at::IntArrayRef rows, const Key* kept) {
    TensorDict batch = stored->take(at::tensor(rows, at::kLong)).to_tensordict();
    for (const auto& entry : gaps) {
      if (&entry.first != kept) batch.set(entry.first, batch.get(entry.first).nan_to_num(1, INFINITY, -INFINITY));
    }
    try {
      return loss.forward(model.forward(batch.to(device))).get(loss.out_keys()[0]).isfinite().all().item<bool>();
    } catch (const Error&) {
      return false;
    }
  };
  for (const auto& [key, rows] : gaps) {
    for (std::size_t start = 0; start < rows.size(); start += kAtOnce) {
      const at::IntArrayRef some = at::IntArrayRef(rows).slice(start, std::min(kAtOnce, rows.size() - start));
      if (gives_a_loss(some, &key)) continue;
      for (const int64_t row : some) {
        if (gives_a_loss(row, &key) || !gives_a_loss(row, nullptr)) continue;
        fail<ConfigError>(
            quote_key(key), " is NaN in row ", row,
            " of the data, counted from 0, and that reaches the loss; fill it in, mask it or drop the row");
      }
    }
  }
}

}  // namespace tensordict::detail
