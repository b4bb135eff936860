#include <tensordict/core/support/dtype.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/config/support/raw.h>
#include <tensordict/models/data/scores.h>
#include <tensordict/models/transformer/decode.h>

namespace tensordict::detail {
namespace {

constexpr int64_t kScoredRows = 256;

struct Tally {
  double count = 0;
  double right = 0;
};
using Tallies = std::map<int64_t, Tally>;  // by true class

void add_labels(Tallies& tallies, const at::Tensor& chosen, const at::Tensor& truth) {
  const auto* const guesses = chosen.const_data_ptr<int64_t>();
  const auto* const labels = truth.const_data_ptr<int64_t>();
  for (int64_t i = 0; i < truth.numel(); ++i) {
    Tally& tally = tallies[labels[i]];
    ++tally.count;
    tally.right += guesses[i] == labels[i] ? 1 : 0;
  }
}

Metrics summarize_tallies(const Tallies& tallies, const std::vector<std::string>& names) {
  constexpr std::size_t kListed = 20;
  if (tallies.empty()) return {};
  Metrics metrics;
  Tally all;
  double commonest = 0;
  double recalls = 0;
  for (const auto& [label, tally] : tallies) {
    all = {all.count + tally.count, all.right + tally.right};
    commonest = std::max(commonest, tally.count);
    recalls += tally.right / tally.count;
    const std::string name = label >= 0 && label < std::ssize(names) ? names[label] : std::to_string(label);
    if (tallies.size() <= kListed) metrics["recall_" + name] = tally.right / tally.count;
  }
  metrics["accuracy"] = all.right / all.count;
  metrics["majority"] = commonest / all.count;
  metrics["balanced_accuracy"] = recalls / static_cast<double>(tallies.size());
  return metrics;
}

/// The mean over the held-out rows of what `count` sums over a batch of them.
Score held_out_mean(const Dataset& data, std::function<double(TensorDictModule&, const TensorDict&)> count) {
  return [rows = Dataset{.source = data.source, .locate = data.locate, .split = data.split}, count = std::move(count)](
             TensorDictModule& model, at::Device device) -> std::optional<double> {
    const int64_t total = rows.source->validation_size();
    if (total == 0) return std::nullopt;
    double sum = 0;
    for_each_held_out(rows, kScoredRows, [&](const TensorDict& batch) { sum += count(model, batch.to(device)); });
    return sum / static_cast<double>(total);
  };
}

}  // namespace

std::vector<TensorDict> parts_of(const Dataset& data, const TensorDict& batch) {
  return data.split ? data.split(batch) : std::vector<TensorDict>(1, batch);
}

void for_each_held_out(const Dataset& data, int64_t rows, const std::function<void(const TensorDict&)>& visit) {
  const int64_t total = data.source->validation_size();
  for (int64_t start = 0; start < total; start += rows) {
    const int64_t count = std::min(rows, total - start);
    try {
      for (const TensorDict& part : parts_of(data, data.source->validation(start, count))) visit(part);
    } catch (const std::exception&) {
      for (int64_t row = start; row < start + count; ++row) {
        try {
          visit(data.source->validation(row, 1));
        } catch (const Error& error) {
          fail<ConfigError>("held-out row ", row, data.locate ? " (" + data.locate(row) + ")" : "", ": ", error.what());
        }
      }
      throw;
    }
  }
}

Report label_accuracy(const Dataset& data, Key prediction, Key label, std::vector<std::string> names) {
  return [rows = Dataset{.source = data.source, .locate = data.locate}, prediction = std::move(prediction),
          label = std::move(label), names = std::move(names)](TensorDictModule& model, at::Device device) {
    Tallies tallies;
    for_each_held_out(rows, kScoredRows, [&](const TensorDict& batch) {
      const at::Tensor truth = batch.get(label);  // before the model can replace it
      at::Tensor chosen = model.forward(batch.to(device)).get(prediction);
      if (chosen.is_floating_point()) chosen = chosen.argmax(-1);
      if (chosen.sizes() != truth.sizes() || truth.is_floating_point()) {
        fail<ConfigError>("data.accuracy: ", quote_key(prediction), " gives labels of shape ", chosen.sizes(), ", but ",
                          quote_key(label), " is ", dtype_name(truth.scalar_type()), " ", truth.sizes());
      }
      add_labels(tallies, readable(chosen, at::kLong), readable(truth, at::kLong));
    });
    return summarize_tallies(tallies, names);
  };
}

Score exact_match(const Dataset& data, int64_t end) {
  return held_out_mean(data, [end](TensorDictModule& model, const TensorDict& batch) {
    const at::Tensor targets = batch.get("targets");
    TensorDict prompt = batch.select({"source", "source_mask"});
    prompt.set("tokens", batch.get("tokens").narrow(1, 0, 1));
    const at::Tensor made = decode(model, prompt, {.max_tokens = targets.size(1), .stop_token = end});
    return at::constant_pad_nd(made, {0, targets.size(1) - made.size(1)}, end).eq(targets).all(1).sum().item<double>();
  });
}

}  // namespace tensordict::detail
