// The data type `tensordict`: the rows of any stored tensordict, which stays mapped.

#include <tensordict/core/io.h>
#include <tensordict/core/support/dtype.h>
#include <tensordict/core/support/shape.h>
#include <tensordict/models/data/sources.h>
#include <tensordict/nn/module.h>

#include <ATen/ATen.h>
#include <spdlog/spdlog.h>

namespace tensordict::detail {
namespace {

/// A stored tensordict with one batch dimension. A file without a batch size counts its first dimension as the rows.
TensorDict open_rows(const Config& config, const std::filesystem::path& path) {
  std::vector<std::string> skipped;
  TensorDict rows = load(path, {.skipped = &skipped});
  if (!skipped.empty())
    spdlog::warn("{}: left out entries that are not tensors: {}", path.string(), list_names(skipped));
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

class StoredSource final : public DataSource {
 public:
  explicit StoredSource(const Config& config)
      : rows_(open_rows(config, data_path(config, "a .safetensors file or a memmap folder"))),
        held_out_(held_out_count(config, rows_.size(0))),
        kept_(rows_.size(0) - held_out_) {
    if (!config.has("accuracy")) return;
    judged_ = config.get<Keys>("accuracy");
    if (judged_.size() != 2)
      config.fail("accuracy", "accuracy takes two keys: the model's prediction and the data's label");
    if (!specs().contains(judged_[1])) {
      config.fail("accuracy", c10::str("the data has no key ", quote_key(judged_[1]),
                                       suggest(judged_[1].str(), dotted_names(rows_.keys(Scope::Leaves)))));
    }
  }

  Specs specs() const override {
    Specs specs;
    for (const auto& [key, value] : rows_.items(Scope::Leaves)) {
      specs[key] = {value.tensor().sizes().slice(1).vec(), value.tensor().scalar_type()};
    }
    return specs;
  }

  TensorDict sample(int64_t batch_size, at::Generator& generator) override {
    return rows_.index({at::randint(kept_, {batch_size}, generator, at::kLong)});
  }

  int64_t validation_size() const override { return held_out_; }
  // Indexing by a tensor copies, so a module that works in place cannot change the data.
  TensorDict validation(int64_t start, int64_t count) override {
    return rows_.index({at::arange(kept_ + start, kept_ + start + count, at::kLong)});
  }

  std::optional<double> accuracy(TensorDictModule& model, at::Device device) override {
    constexpr int64_t kRows = 256;
    if (judged_.empty() || held_out_ == 0) return std::nullopt;
    double right = 0;
    for (int64_t start = 0; start < held_out_; start += kRows) {
      const TensorDict batch = validation(start, std::min(kRows, held_out_ - start)).to(device);
      const at::Tensor label = batch.get(judged_[1]);
      at::Tensor prediction = model.forward(batch).get(judged_[0]);
      if (prediction.is_floating_point()) prediction = prediction.argmax(-1);
      if (prediction.sizes() != label.sizes() || label.is_floating_point()) {
        fail<ConfigError>("data.accuracy: ", quote_key(judged_[0]), " gives labels of shape ", prediction.sizes(),
                          ", but ", quote_key(judged_[1]), " is ", dtype_name(label.scalar_type()), " ", label.sizes());
      }
      right += prediction.eq(label).to(at::kDouble).mean().item<double>() * static_cast<double>(batch.size(0));
    }
    return right / static_cast<double>(held_out_);
  }

  /// Covers every byte of a leaf up to 16 MiB, and of a larger one 4,096 evenly spread blocks.
  std::string fingerprint() const override {
    constexpr std::size_t kBlock = 4096;
    constexpr std::size_t kBlocks = 4096;
    Fingerprint fingerprint;
    for (const auto& [key, value] : rows_.items(Scope::Leaves)) {
      const at::Tensor leaf = value.tensor().contiguous();
      fingerprint.add(c10::str(key, dtype_name(leaf.scalar_type()), leaf.sizes()));
      const std::string_view bytes(static_cast<const char*>(leaf.const_data_ptr()), leaf.nbytes());
      const std::size_t stride = std::max(kBlock, bytes.size() / kBlocks);
      for (std::size_t at = 0; at < bytes.size(); at += stride) fingerprint.add(bytes.substr(at, kBlock));
    }
    return fingerprint.str();
  }

 private:
  TensorDict rows_;
  int64_t held_out_;  // the last rows
  int64_t kept_;
  Keys judged_;
};

}  // namespace

std::shared_ptr<DataSource> make_stored_source(const Config& config) { return std::make_shared<StoredSource>(config); }

}  // namespace tensordict::detail
