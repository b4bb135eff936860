#pragma once

// Measures of a whole model on the held-out rows of a source.

#include <tensordict/models/config/fields.h>
#include <tensordict/models/dataset.h>

namespace tensordict::detail {

/// How many rows a score gives the model at once.
constexpr int64_t kScoredRows = 256;

/// Calls `run` for the rows from `begin` to `end`. If it throws, `blame` is given the first row for which it does so
/// alone, to throw an error that names it.
void run_rows(int64_t begin, int64_t end, const std::function<void(int64_t begin, int64_t end)>& run,
              const std::function<void(int64_t row, const Error& error)>& blame);

/// Calls `visit` with the held-out rows, at most `rows` at a time and in the parts of `split_batch`. If it throws, the
/// error names the first row for which it does so alone.
void for_each_held_out(DataSource& data, int64_t rows, const std::function<void(const TensorDict&)>& visit);

/// Which of a model's outputs is compared with which entry of the data.
struct Judged {
  Key prediction;
  Key label;
};

Field accuracy_field();
/// That field, whose label is one of `specs`; nothing if it is left out.
std::optional<Judged> read_judged(const Config& config, const Specs& specs);

/// For `DataSource::score_names`.
inline std::vector<std::string> names_of(const std::optional<Judged>& judged) {
  return judged ? std::vector<std::string>{"accuracy"} : std::vector<std::string>();
}

/// How well the prediction matches the label: `accuracy`, `majority` (the share of the commonest class),
/// `balanced_accuracy` (the mean recall) and, for up to 20 classes, `recall_NAME`. A class without one of `names` goes
/// by its number. Of forests, these are over the labelled roots, and `node_accuracy` is over all labelled nodes.
Metrics label_accuracy(DataSource& data, TensorDictModule& model, at::Device device, const Judged& judged,
                       const std::vector<std::string>& names = {});

}  // namespace tensordict::detail
