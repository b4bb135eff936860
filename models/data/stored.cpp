// The data type `tensordict`: the rows of any stored tensordict, which stays mapped.

#include <tensordict/core/io.h>
#include <tensordict/core/support/dtype.h>
#include <tensordict/core/support/shape.h>
#include <tensordict/models/config/support/raw.h>
#include <tensordict/models/data/all_rows.h>
#include <tensordict/models/data/fingerprint.h>
#include <tensordict/models/data/held_out.h>
#include <tensordict/models/data/scores.h>
#include <tensordict/models/data/sources.h>
#include <tensordict/models/data/stored_rows.h>

#include <ATen/ATen.h>

namespace tensordict {
namespace detail {
namespace {

/// A stored tensordict. A file without a batch size counts its first dimension as the rows.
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
  return rows;
}

class StoredSource final : public StoredRows {
 public:
  /// Without a config, which would record the split, the fingerprint does.
  StoredSource(const TensorDict& stored, const DataOptions& options, bool has_config)
      : StoredRows(stored.flatten()),
        held_out_(held_out_count(options.validation, rows().size(0))),
        kept_(rows().size(0) - held_out_),
        split_(options.split),
        seed_(options.seed),
        salt_(has_config ? "" : std::to_string(held_out_)) {
    if (kept_ == 0 || held_out_ == 0) return;
    if (split_ == DataOptions::Split::Auto) sorted_by_ = sorting_entry(stored);
    if (!sorted_by_ && split_ != DataOptions::Split::Random) return;
    order_ = at::arange(rows().size(0), at::kLong);
    move_random_to_end({order_.data_ptr<int64_t>(), static_cast<std::size_t>(order_.numel())}, held_out_, options.seed);
  }

  const std::optional<Key>& sorted_by() const { return sorted_by_; }
  int64_t place_of_held_out(int64_t row) const {
    return order_.defined() ? order_.const_data_ptr<int64_t>()[kept_ + row] : kept_ + row;
  }

  int64_t training_size() const override { return kept_; }
  TensorDict training(int64_t start, int64_t count) override {
    return in_order(at::arange(start, start + count, at::kLong));
  }

  TensorDict sample(int64_t batch_size, at::Generator& generator) override {
    if (kept_ == 0) fail<ConfigError>("every row is held out, so there is none to train on");
    return take(draw_rows(kept_, batch_size, generator, order_));
  }

  int64_t validation_size() const override { return held_out_; }
  TensorDict validation(int64_t start, int64_t count) override {
    return in_order(at::arange(kept_ + start, kept_ + start + count, at::kLong));
  }

  std::string fingerprint() const override {
    if (!recognized_.empty()) return recognized_;
    const bool is_drawn = !salt_.empty() && order_.defined();
    return BulkHash().add(rows()).str() + (salt_.empty() ? "" : "/" + salt_) + (is_drawn ? c10::str("/", seed_) : "");
  }

  void recognize(const std::string& fingerprint) override {
    if (split_ == DataOptions::Split::Random || is_bulk_hash(fingerprint) || fingerprint != sampled_hash()) return;
    recognized_ = fingerprint;
    order_.reset();
  }

 private:
  TensorDict in_order(const at::Tensor& positions) const {
    return take(order_.defined() ? order_.take(positions) : positions);
  }

  /// What saved runs may have, which then held out the last rows: of a leaf beyond 16 MiB, it covers 4,096 blocks.
  std::string sampled_hash() const {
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

  int64_t held_out_;
  int64_t kept_;
  DataOptions::Split split_;
  int64_t seed_;
  std::string salt_;
  std::optional<Key> sorted_by_;
  at::Tensor order_;  // of the rows, with the held-out ones last; undefined for that in which they are stored
  std::string recognized_;
};

}  // namespace

std::shared_ptr<Dataset> make_stored_data(const DataConfig& config) {
  const TensorDict rows = open_rows(config, data_path(config, "a .safetensors file or a memmap folder"));
  const auto source = std::make_shared<StoredSource>(rows, read_split(config), /*has_config=*/true);
  if (source->sorted_by() && config.grows_tokenizer) {
    config.warn("The rows are sorted by " + quote_key(*source->sorted_by()) +
                ", so a new run draws the held-out ones at random. If they are a series, set data.split=last.");
  }
  auto data = std::make_shared<Dataset>(Dataset{source});
  data->locate = [source](int64_t row) { return c10::str("row ", source->place_of_held_out(row), " of the data"); };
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
  DataOptions own = options;
  if (own.validation > 0 && own.validation < 1 && detail::AllRows::grant()) own.validation = 1;
  return std::make_shared<detail::StoredSource>(rows.detach().cpu(), own, /*has_config=*/false);
}

}  // namespace tensordict
