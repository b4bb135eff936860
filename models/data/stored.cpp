// The data type `tensordict`: the rows of any stored tensordict, which stays mapped.

#include <tensordict/core/io.h>
#include <tensordict/core/storage/walk.h>
#include <tensordict/core/support/shape.h>
#include <tensordict/models/config/pipeline/steps.h>
#include <tensordict/models/data/fingerprint.h>
#include <tensordict/models/data/held_out.h>
#include <tensordict/models/data/sources.h>
#include <tensordict/models/data/stored.h>

#include <ATen/ATen.h>

#include <limits>

namespace tensordict {
namespace detail {

TensorDict open_rows(const DataConfig& config, const std::filesystem::path& path, const Keys& always) {
  std::vector<std::string> skipped;
  TensorDict rows = load(path, {.skipped = &skipped});
  if (!skipped.empty()) config.warn(path.string() + ": left out entries that are not tensors: " + list_names(skipped));
  if (config.has("keys")) {
    auto keys = config.get<Keys>("keys");
    std::ranges::copy_if(always, std::back_inserter(keys),
                         [&](const Key& key) { return rows.contains(key) && std::ranges::count(keys, key) == 0; });
    for (const Key& key : keys) {
      if (rows.contains(key)) continue;
      config.fail("keys", c10::str(path.string(), " has no key ", quote_key(key),
                                   suggest(key.str(), dotted_names(rows.keys(Scope::Leaves)))));
    }
    rows = rows.select(keys);
  }
  rows = rows.exclude(text_keys(storage_of(rows)));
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

StoredSource::StoredSource(const TensorDict& stored, const DataOptions& options, const DataConfig* config)
    : rows_(stored.flatten()),
      specs_(specs_of(rows_)),
      options_(options),
      kept_(rows_.size(0) - held_out_count(options.validation, rows_.size(0))),
      salt_(config != nullptr ? "" : std::to_string(validation_size())),
      judged_(config != nullptr ? read_judged(*config, specs_) : std::nullopt) {
  if (kept_ == 0 || validation_size() == 0) return;
  const auto sorted_by = options.split == DataOptions::Split::Auto ? sorting_entry(stored) : std::nullopt;
  if (sorted_by && config != nullptr && config->grows_tokenizer) {
    config->warn("The rows are sorted by " + quote_key(*sorted_by) +
                 ", so a new run draws the held-out ones at random. If they are a series, set data.split=last.");
  }
  if (!sorted_by && options.split != DataOptions::Split::Random) return;
  order_ = at::arange(rows_.size(0), at::kLong);
  move_random_to_end({order_.data_ptr<int64_t>(), static_cast<std::size_t>(order_.numel())}, validation_size(),
                     options.seed);
}

TensorDict StoredSource::sample(int64_t batch_size, at::Generator& generator) {
  if (kept_ == 0) fail<ConfigError>("every row is held out, so there is none to train on");
  return take(draw_rows(kept_, batch_size, generator, order_));
}

TensorDict StoredSource::training(int64_t start, int64_t count) {
  return take(order_.defined() ? order_.narrow(0, start, count) : at::arange(start, start + count, at::kLong));
}

std::string StoredSource::locate_row(int64_t row) const {
  return c10::str("row ", order_.defined() ? order_.const_data_ptr<int64_t>()[kept_ + row] : kept_ + row,
                  " of the data");
}

Metrics StoredSource::score(TensorDictModule& model, at::Device device) {
  return judged_ ? label_accuracy(*this, model, device, *judged_) : Metrics();
}

std::string StoredSource::fingerprint() const {
  const std::string hash = BulkHash().add(rows_).str();
  return salt_.empty() ? hash : hash + "/" + salt_ + (order_.defined() ? c10::str("/", options_.seed) : "");
}

TensorDict StoredSource::take(const at::Tensor& positions) const {
  // Indexing by a tensor copies, so a module that works in place cannot change the data.
  TensorDict batch = rows_.index({positions});
  if (!converts_) return batch;
  batch = batch.to_tensordict();
  for (const auto& [key, spec] : specs_) batch.set(key, batch.get(key).to(spec.dtype));
  return batch;
}

void StoredSource::convert_to(const Specs& wanted) {
  for (auto& [key, spec] : specs_) {
    const auto found = wanted.find(key);
    if (found == wanted.end() || !at::isFloatingType(spec.dtype) || !at::isFloatingType(found->second.dtype)) continue;
    converts_ |= std::exchange(spec.dtype, found->second.dtype) != found->second.dtype;
  }
}

Specs StoredSource::usual_specs(Specs specs) const {
  for (auto& [key, spec] : specs) {
    if (at::isFloatingType(spec.dtype)) spec.dtype = at::kFloat;
    if (!at::isIntegralType(spec.dtype, /*includeBool=*/false) || spec.classes > 0 || !specs_.contains(key)) continue;
    const at::Tensor values = rows_.get(key);
    if (values.numel() == 0 || values.is_floating_point()) continue;
    // ATen cannot compare its wider unsigned types.
    const auto [least, most] =
        (at::isBarebonesUnsignedType(values.scalar_type()) ? values.to(at::kLong) : values).aminmax();
    if (least.item<int64_t>() >= 0 && most.item<int64_t>() < std::numeric_limits<int64_t>::max()) {
      spec.classes = most.item<int64_t>() + 1;
    }
  }
  return specs;
}

std::shared_ptr<DataSource> make_stored_data(const DataConfig& config) {
  const TensorDict rows = open_rows(config, data_path(config, "a .safetensors file or a memmap folder"));
  return std::make_shared<StoredSource>(rows, read_split(config), &config);
}

TypeInfo stored_info() {
  DataOptions split;
  return {
      "Random rows of a [stored tensordict](files.md), which is mapped rather than read. Several batch dimensions "
      "count as one; in a file without a batch size, the first dimension counts.\n\n"
      "If the model cannot be built on the entries as they are stored, floats become float32 batch by batch, and "
      "integers get `classes` from their greatest value. "
      "A NaN that reaches the loss is an error before training, with its key and row; of each entry, the first 1,024 "
      "rows that have one are tried.",
      Fields{path_field("A `.safetensors` file or a memmap folder."),
             Field("keys", "The entries to use.").otherwise("all"), accuracy_field()} +
          split_fields(split),
      "data: {type: tensordict, path: data.safetensors}"};
}

}  // namespace detail

std::shared_ptr<DataSource> make_data(const TensorDict& rows, const DataOptions& options) {
  if (rows.dim() == 0 || rows.numel() == 0 || rows.is_empty()) {
    detail::fail<ConfigError>("make_data: expected tensors with at least one row, got batch size ", rows.batch_size(),
                              rows.is_empty() ? " and no tensors" : "");
  }
  return std::make_shared<detail::StoredSource>(rows.detach().cpu(), detail::options_from_cpp("make_data", options),
                                                nullptr);
}

}  // namespace tensordict
