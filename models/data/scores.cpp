#include <tensordict/core/support/dtype.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/config/forests.h>
#include <tensordict/models/config/pipeline/steps.h>
#include <tensordict/models/config/support/raw.h>
#include <tensordict/models/data/scores.h>
#include <tensordict/models/data/stored.h>
#include <tensordict/nn/module.h>

namespace tensordict::detail {
namespace {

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

}  // namespace

void run_rows(int64_t begin, int64_t end, const std::function<void(int64_t, int64_t)>& run,
              const std::function<void(int64_t, const Error&)>& blame) {
  try {
    run(begin, end);
  } catch (const std::exception&) {
    for (int64_t row = begin; row < end; ++row) {
      try {
        run(row, row + 1);
      } catch (const Error& error) {
        blame(row, error);
      }
    }
    throw;
  }
}

void for_each_held_out(DataSource& data, int64_t rows, const std::function<void(const TensorDict&)>& visit) {
  const auto run = [&](int64_t begin, int64_t end) {
    std::ranges::for_each(data.split_batch(data.validation(begin, end - begin)), std::ref(visit));
  };
  const auto blame = [&](int64_t row, const Error& error) {
    const std::string place = data.locate_row(row);
    fail<ConfigError>("held-out row ", row, place.empty() ? "" : " (" + place + ")", ": ", error.what());
  };
  const int64_t total = data.validation_size();
  for (int64_t start = 0; start < total; start += rows)
    run_rows(start, start + std::min(rows, total - start), run, blame);
}

Field accuracy_field() {
  return {"accuracy",
          "Two keys: the model's prediction (labels, or scores over the last dimension) and the data's labels. [Each "
          "class's recall](tables.md#rare-classes) is reported too."};
}

std::optional<Judged> read_judged(const Config& config, const Specs& specs) {
  if (!config.has("accuracy")) return std::nullopt;
  const auto keys = config.get<Keys>("accuracy");
  if (keys.size() != 2) config.fail("accuracy", "accuracy takes two keys: the model's prediction and the data's label");
  if (!specs.contains(keys[1])) {
    config.fail("accuracy", "the data has no key " + quote_key(keys[1]) + suggest(keys[1].str(), dotted_names(specs)));
  }
  return Judged{keys[0], keys[1]};
}

Metrics label_accuracy(DataSource& data, TensorDictModule& model, at::Device device, const Judged& judged,
                       const std::vector<std::string>& names) {
  const bool has_trees = are_forests(data.specs()) && dynamic_cast<const StoredSource*>(&data) == nullptr;
  Tallies tallies, of_nodes;
  for_each_held_out(data, kScoredRows, [&](const TensorDict& batch) {
    const at::Tensor truth = batch.get(judged.label);  // before the model can replace it
    at::Tensor chosen = model.forward(batch.to(device)).get(judged.prediction);
    if (chosen.is_floating_point()) chosen = chosen.argmax(-1);
    if (chosen.sizes() != truth.sizes() || truth.is_floating_point()) {
      fail<ConfigError>("data.accuracy: ", quote_key(judged.prediction), " gives labels of shape ", chosen.sizes(),
                        ", but ", quote_key(judged.label), " is ", dtype_name(truth.scalar_type()), " ", truth.sizes());
    }
    const auto add = [&](Tallies& to, const at::Tensor& rows) {
      const auto some = [&](const at::Tensor& all) { return rows.defined() ? all.cpu().index({rows}) : all; };
      add_labels(to, readable(some(chosen), at::kLong), readable(some(truth), at::kLong));
    };
    add(tallies, has_trees ? batch.get("labelled") & (batch.get("parent") < 0) : at::Tensor());
    if (has_trees) add(of_nodes, batch.get("labelled"));
  });
  Metrics metrics = summarize_tallies(tallies, names);
  if (!of_nodes.empty()) metrics["node_accuracy"] = summarize_tallies(of_nodes, names).at("accuracy");
  return metrics;
}

}  // namespace tensordict::detail
