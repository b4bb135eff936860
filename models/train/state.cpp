#include <tensordict/core/support/message.h>
#include <tensordict/models/config/document.h>
#include <tensordict/models/config/field_access.h>
#include <tensordict/models/data/tokenizer/builtin.h>
#include <tensordict/models/model/weights/origin.h>
#include <tensordict/models/modules/batch_statistics.h>
#include <tensordict/models/train/options.h>
#include <tensordict/models/train/state.h>
#include <tensordict/nn/state.h>

namespace tensordict::detail {
namespace {

FlatConfig fields_of_run(const Checkpoint& run) {
  const Config root = parse_config(run.config, kRunCheckpoint);
  FlatConfig fields = flatten_config(root);
  // The one mapping whose order matters.
  const Config optimizer = root.section("optimizer");
  if (optimizer.has("groups")) fields["optimizer.groups"] = c10::Join(" then ", optimizer.child("groups").fields());
  return fields;
}

/// What tells two runs apart, passing over the fields at and below `free`. `words` joins a field's two values.
std::vector<std::string> run_differences(const Checkpoint& a, const Checkpoint& b, std::vector<std::string> free,
                                         const std::function<std::string(std::string, std::string)>& words) {
  // Data that is known by its contents may move.
  if (!b.fingerprint.empty()) free.insert(free.end(), {"data.path", "data.tokenizer"});
  const FlatConfig first = fields_of_run(a);
  const FlatConfig second = fields_of_run(b);
  std::vector<std::string> differences;
  FileDigests then = read_digests(a.files);
  for (const auto& [field, digest] : read_digests(b.files)) {
    if (field.starts_with("data.") && !b.fingerprint.empty()) free.push_back(field);
    if (digest.empty() || then[field].empty()) continue;
    free.push_back(field);
    // A folder that stays may gain other files, such as the run's own.
    if (digest == then[field] || (is_folders_digest(digest) && value_at(first, field) == value_at(second, field)))
      continue;
    differences.push_back(c10::str(field, ", ", value_at(second, field), ",", words({}, {})));
  }
  std::vector<std::string> of_inputs;  // These follow from the data, so they are named only if nothing else is.
  for (const std::string& path : differing_paths({first, second})) {
    if (std::ranges::any_of(free, [&](const std::string& one) { return (path + ".").starts_with(one + "."); }))
      continue;
    // A data type may gain entries with a release.
    if (path.starts_with("inputs.") &&
        !first.contains(path.substr(0, path.rfind('.', path.rfind(".shape"))) + ".dtype"))
      continue;
    (path.starts_with("inputs.") ? of_inputs : differences)
        .push_back(path + words(value_at(first, path), value_at(second, path)));
  }
  if (differences.empty() && !b.fingerprint.empty() && a.fingerprint != b.fingerprint) {
    return {"the data" + (second.contains("data.path") ? " in " + second.at("data.path") : "") + words({}, {})};
  }
  return differences.empty() ? of_inputs : differences;
}

/// How many of the first tokens of `own` the trained model had; nothing if that is not known.
std::optional<int64_t> inherited_tokens(const Origin& origin, const Tokenizer* own) {
  // Tokens that were made elsewhere cannot be checked.
  if (own == nullptr) return std::nullopt;
  const Checkpoint* saved = origin.checkpoint();
  if (saved != nullptr && saved->vocabulary == own->to_json()) return own->size();
  const TokenizerPtr theirs = origin.tokenizer(Registry());
  if (theirs != nullptr && keeps_tokens(*own, *theirs)) return theirs->size();
  if (theirs == nullptr && (saved == nullptr || saved->vocabulary.empty())) return std::nullopt;
  fail<ConfigError>("its vocabulary differs from that of this data");
}

/// `trained`, with the values of `fresh` for the tokens and positions that only `fresh` has. Other differences stay.
TensorDict grow_weights(const TensorDict& trained, const TensorDict& fresh, int64_t old_tokens, int64_t tokens) {
  TensorDict grown = trained.copy();
  for (const auto& [key, value] : fresh.items(Scope::Leaves)) {
    if (!trained.contains(key)) continue;
    const at::Tensor old = trained.get(key);
    const at::Tensor& own = value.tensor();
    bool fits = old.dim() == own.dim() && old.sizes() != own.sizes();
    for (int64_t dim = 0; fits && dim < own.dim(); ++dim) {
      const bool may_grow = (old.size(dim) >= old_tokens && own.size(dim) == tokens) ||
                            (dim == 0 && key.str().ends_with("positions.weight"));
      fits = may_grow ? old.size(dim) <= own.size(dim) : old.size(dim) == own.size(dim);
    }
    if (!fits) continue;
    const at::Tensor whole = own.to(at::kCPU, own.scalar_type(), false, /*copy=*/true);
    whole.as_strided(old.sizes(), whole.strides()).copy_(old);
    grown.set(key, whole);
  }
  return grown;
}

}  // namespace

TensorDict whole_state(const Algorithm& algorithm, int64_t seed) {
  const TensorDict own = algorithm.state();
  if (own.dim() != 0 || own.contains("model") || own.contains("random")) {
    fail<ConfigError>("an algorithm's state must have batch size [], and no key \"model\" or \"random\"");
  }
  TensorDict state(
      {{"model", state_dict(*algorithm.model())}, {{"random", "seed"}, at::scalar_tensor(seed, at::kLong)}}, {});
  return state.update(own);
}

void load_whole_state(Algorithm& algorithm, const TensorDict& tensors) {
  load_state_dict(*algorithm.model(), tensors.get_tensordict("model"));
  algorithm.load_state(tensors.exclude({"model", "random"}));
}

void load_trained_weights(Algorithm& algorithm, const std::filesystem::path& from, const WeightEdits& edits) {
  const Origin origin(from);
  const TokenizerPtr tokenizer = algorithm.traits().tokenizer;
  const std::optional<int64_t> inherited = inherited_tokens(origin, tokenizer.get());
  TensorDictModule& model = *algorithm.model();
  const TensorDict weights = edit_initial_weights(origin.weights(), edits, state_dict(model));
  load_state_dict(model, inherited ? grow_weights(weights, state_dict(model), *inherited, tokenizer->size()) : weights);
}

std::string fingerprint_of_weights(const std::filesystem::path& from) {
  try {
    const Origin origin(from);
    return origin.checkpoint() != nullptr ? origin.checkpoint()->fingerprint : std::string();
  } catch (const Error&) {
    return {};  // Loading the weights reports it.
  }
}

void identify_files(const NamedFiles& files, Checkpoint& run, Checkpoint* earlier, const Warn& warn) {
  FileDigests now;
  FileDigests then = earlier != nullptr ? read_digests(earlier->files) : FileDigests();
  for (const auto& [field, path] : files) {
    // What had no contents at the start is one of the run's outputs.
    const bool is_passed_over =
        (field.starts_with("data.") && !run.fingerprint.empty()) || (then.contains(field) && then[field].empty());
    const std::string& digest = now[field] = is_passed_over ? std::string() : digest_of(path);
    if (earlier == nullptr || then.contains(field) || digest.empty()) continue;
    const std::filesystem::path old = value_at(fields_of_run(*earlier), field);
    if (std::error_code error; std::filesystem::exists(old, error) || old.filename() != path.filename()) {
      then[field] = digest_of(old);
      continue;
    }
    warn(c10::str("The run has no record of what ", old.string(), " held, so ", path.string(), " is taken for it."));
    then[field] = digest;
  }
  run.files = write_digests(now);
  if (earlier != nullptr) earlier->files = write_digests(then);
}

void check_resumable(const Checkpoint& earlier, const Checkpoint& now, std::vector<std::string> changeable,
                     const std::filesystem::path& folder) {
  for (const std::string& field : FieldAccess::changeable(train_field_list())) changeable.push_back("train." + field);
  const std::vector<std::string> differences =
      run_differences(earlier, now, std::move(changeable), [](const std::string& before, const std::string& after) {
        return before == after ? " is not what the run was trained on" : " was " + before + " and is now " + after;
      });
  if (differences.empty()) return;
  const bool is_length = differences[0].starts_with("train.steps ") || differences[0].starts_with("train.frames ");
  fail<ConfigError>("cannot resume ", folder.string(), ": ", list_names(differences),
                    is_length ? "; to train further, use --extend" : "");
}

void share_batch_statistics(const torch::nn::Module& model, const Ranks& ranks) {
  std::vector<at::Tensor> statistics = ranks.size() > 1 ? batch_statistics(model) : std::vector<at::Tensor>();
  if (statistics.empty()) return;
  for (at::Tensor& tensor : statistics) tensor = tensor.view(-1);
  const at::Tensor means = ranks.sum(at::cat(statistics)) / ranks.size();
  int64_t start = 0;
  for (const at::Tensor& tensor : statistics) {
    tensor.copy_(means.narrow(0, start, tensor.numel()));
    start += tensor.numel();
  }
}

void check_ranks_agree(const Checkpoint& run, const Ranks& ranks) {
  if (ranks.size() == 1) return;
  Checkpoint leaders = run;
  leaders.config = ranks.broadcast(run.config);
  leaders.fingerprint = ranks.broadcast(run.fingerprint);
  leaders.files = ranks.broadcast(run.files);
  const std::vector<std::string> differences = run_differences(
      leaders, run, {"train.threads", "train.device", "train.init"},
      [](const std::string& theirs, const std::string& ours) {
        return theirs == ours ? " is other data than rank 0's" : " is " + ours + ", and " + theirs + " on rank 0";
      });
  // The launcher ends the job at the first exit, so every rank must have the cause.
  const std::string own = differences.empty() ? "" : c10::str("on rank ", ranks.rank(), ", ", list_names(differences));
  if (!ranks.any(!own.empty())) return;
  std::string cause;
  for (int rank = 1; cause.empty(); ++rank) cause = ranks.broadcast(own, rank);
  fail<ConfigError>("the ranks differ: ", cause);
}

}  // namespace tensordict::detail
