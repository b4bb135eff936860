// The data type `tensordict`: the rows of any stored tensordict, which stays mapped.

#include <tensordict/core/io.h>
#include <tensordict/core/support/dtype.h>
#include <tensordict/core/support/shape.h>
#include <tensordict/models/data/sources.h>
#include <tensordict/models/metrics/scores.h>
#include <tensordict/models/pipeline/stored_rows.h>
#include <tensordict/models/support/raw.h>

#include <ATen/ATen.h>

namespace tensordict {
namespace detail {
namespace {

/// A stored tensordict with one batch dimension. A file without a batch size counts its first dimension as the rows.
TensorDict open_rows(const DataConfig& config, const std::filesystem::path& path) {
  std::vector<std::string> skipped;
  TensorDict rows = load(path, {.skipped = &skipped});
  if (!skipped.empty()) config.warn(path.string() + ": left out entries that are not tensors: " + list_names(skipped));
  if (config.has("keys")) {
    const auto keys = config.get<Keys>("keys");
    for (const Key& key : keys) {
      if (rows.contains(key)) continue;
      config.fail("keys", c10::str(path.string(), " has no key ", quote_key(key),
                                   suggest(key.str(), dotted_names(rows.keys(Scope::Leaves)))));
    }
    rows = rows.select(keys);
  }
  if (rows.is_empty()) fail<IoError>(path.string(), ": there are no tensors to train on");
  if (rows.dim() == 0) {
    const at::IntArrayRef first = rows.get(rows.keys(Scope::Leaves)[0]).sizes();
    try {
      rows.set_batch_size({first.empty() ? 1 : first[0]});
    } catch (const ShapeError& error) {
      fail<IoError>(path.string(), ": the tensors do not share a first dimension (", error.what(),
                    "); choose some with data.keys");
    }
  }
  if (rows.numel() == 0) fail<IoError>(path.string(), ": there are no rows to train on");
  return rows.flatten();
}

class StoredSource final : public StoredRows {
 public:
  /// `salt` goes into the fingerprint.
  StoredSource(TensorDict stored, double share, std::string salt = {})
      : StoredRows(std::move(stored)),
        held_out_(held_out_count(share, rows().size(0))),
        kept_(rows().size(0) - held_out_),
        salt_(std::move(salt)) {}

  int64_t training_size() const override { return kept_; }
  TensorDict training(int64_t start, int64_t count) override {
    return take(at::arange(start, start + count, at::kLong));
  }

  TensorDict sample(int64_t batch_size, at::Generator& generator) override {
    if (kept_ == 0) fail<ConfigError>("every row is held out, so there is none to train on");
    return take(at::randint(kept_, {batch_size}, generator, at::kLong));
  }

  int64_t validation_size() const override { return held_out_; }
  TensorDict validation(int64_t start, int64_t count) override {
    return take(at::arange(kept_ + start, kept_ + start + count, at::kLong));
  }

  /// Covers every byte of a leaf up to 16 MiB, and of a larger one 4,096 evenly spread blocks.
  std::string fingerprint() const override {
    constexpr std::size_t kBlock = 4096;
    constexpr std::size_t kBlocks = 4096;
    Fingerprint fingerprint;
    fingerprint.add(salt_);
    for (const auto& [key, value] : rows().items(Scope::Leaves)) {
      const at::Tensor leaf = readable(value.tensor(), value.tensor().scalar_type());
      fingerprint.add(c10::str(key, dtype_name(leaf.scalar_type()), leaf.sizes()));
      const std::string_view bytes(static_cast<const char*>(leaf.const_data_ptr()), leaf.nbytes());
      const std::size_t stride = std::max(kBlock, bytes.size() / kBlocks);
      for (std::size_t at = 0; at < bytes.size(); at += stride) fingerprint.add(bytes.substr(at, kBlock));
    }
    return fingerprint.str();
  }

 private:
  int64_t held_out_;  // the last rows
  int64_t kept_;
  std::string salt_;
};

}  // namespace

std::shared_ptr<Dataset> make_stored_data(const DataConfig& config) {
  const TensorDict rows = open_rows(config, data_path(config, "a .safetensors file or a memmap folder"));
  const auto source = std::make_shared<StoredSource>(rows, held_out_share(config));
  auto data = std::make_shared<Dataset>(Dataset{source});
  data->locate = [first = source->training_size()](int64_t row) {
    return c10::str("row ", first + row, " of the data");
  };
  if (const auto judged = read_judged(config, source->specs())) {
    data->reports["accuracy"] = label_accuracy(*data, judged->prediction, judged->label);
  }
  return data;
}

}  // namespace detail

std::shared_ptr<DataSource> make_data(const TensorDict& rows, const DataOptions& options) {
  if (!(options.validation >= 0 && options.validation <= 1)) {
    detail::fail<ConfigError>("make_data: validation must be from 0 to 1, got ", options.validation);
  }
  if (rows.dim() == 0 || rows.numel() == 0 || rows.is_empty()) {
    detail::fail<ConfigError>("make_data: expected tensors with at least one row, got batch size ", rows.batch_size(),
                              rows.is_empty() ? " and no tensors" : "");
  }
  // No config records the split, so the fingerprint does.
  const int64_t held_out = detail::held_out_count(options.validation, rows.numel());
  return std::make_shared<detail::StoredSource>(rows.detach().cpu().flatten(), options.validation,
                                                std::to_string(held_out));
}

}  // namespace tensordict
