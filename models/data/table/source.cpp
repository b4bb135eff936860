#include <tensordict/core/support/message.h>
#include <tensordict/models/data/held_out.h>
#include <tensordict/models/data/sources.h>
#include <tensordict/models/data/table/source.h>

#include <ATen/ATen.h>

namespace tensordict::detail {
namespace {

void check_examples(const DataConfig& config, const TableRows& rows, double share, const std::string& file) {
  const int64_t trained = rows.training().numel();
  const int64_t held_out = rows.held_out().numel();
  if (!rows.format().has_windows()) {
    if (trained + held_out == 0) config.fail("path", "every row of " + file + " has a missing cell");
    if (share > 0 && held_out == 0 && !rows.format().group.empty() && !rows.format().is_lenient) {
      config.fail("group", c10::str("each value of ", quote(rows.format().group), " has only one row in ", file,
                                    ", so none is held out; choose a column whose values repeat, or leave it out"));
    }
  } else if ((share < 1 && trained == 0) || (share > 0 && held_out == 0)) {
    config.fail("windows", c10::str("the windows cover ", rows.span(), " rows, and the ", rows.columns().lines.size(),
                                    " of ", file, " give ", trained, " to train on and ", held_out,
                                    " to validate on; each part", rows.format().group.empty() ? "" : " of a group",
                                    " needs that many in a row, so shorten them or change data.validation"));
  }
}

/// Warns of categories that look like a slip, and of one that the model can learn nothing of.
void check_categories(const DataConfig& config, const TableRows& rows, std::size_t index, const std::string& file) {
  const TableEntry& entry = rows.format().entries[index];
  const std::vector<std::string>& names = entry.schema.names;
  if (names.empty() || entry.is_inherited) return;
  std::map<std::string, std::string> spellings;
  for (const std::string& name : names) {
    const auto [other, is_new] = spellings.emplace(fold_name(name), name);
    if (is_new) continue;
    config.warn(c10::str(file, ": ", quote(other->second), " and ", quote(name), " are two categories of ",
                         quote_key(entry.key), ", though they differ only in case"));
    break;
  }
  if (entry.window || rows.training().numel() == 0) return;
  const at::Tensor& values = rows.columns().values[index];
  const at::Tensor trained = values.take(rows.rows_at(rows.training())).bincount({}, std::ssize(names));
  const at::Tensor held_out = values.take(rows.rows_at(rows.held_out()));
  const at::Tensor unseen = trained.take(held_out).eq(0).nonzero();
  if (unseen.numel() == 0) return;
  const auto first = unseen[0].item<int64_t>();
  config.warn(c10::str(file, ":", rows.line(rows.held_out()[first].item<int64_t>()), ": the category ",
                       quote(names[held_out[first].item<int64_t>()]), " of ", quote_key(entry.key),
                       " is only in the held-out rows; data.group=", entry.columns[0], " holds out a share of each"));
}

}  // namespace

TensorDict TableSource::sample(int64_t batch_size, at::Generator& generator) {
  if (training_size() == 0) fail<ConfigError>("every row is held out, so there is none to train on");
  return rows_.batch(draw_rows(training_size(), batch_size, generator, rows_.training()));
}

Metrics TableSource::score(TensorDictModule& model, at::Device device) {
  if (!judged_) return {};
  return label_accuracy(*this, model, device, *judged_, rows_.format().find(judged_->label)->schema.names);
}

std::shared_ptr<DataSource> make_table_data(const DataConfig& config) {
  TableFormat format = read_table_format(config);
  const auto [share, split, seed] = read_split(config);
  if (split == DataOptions::Split::Random && format.has_windows()) {
    config.fail("split", "windows overlap, so rows that are drawn at random would be trained on too; leave it out");
  }
  const bool is_series = format.has_windows() || !format.group.empty();
  const bool is_drawn = split == DataOptions::Split::Random || (split == DataOptions::Split::Auto && !is_series);
  const std::filesystem::path path = data_path(config, "a CSV or TSV file");
  auto source = std::make_shared<TableSource>(
      config, TableRows(path, std::move(format), share, config.warn, is_drawn ? std::optional(seed) : std::nullopt),
      split, is_drawn);
  const TableRows& rows = source->rows();
  check_examples(config, rows, share, path.string());
  for (std::size_t i = 0; i < rows.format().entries.size(); ++i) check_categories(config, rows, i, path.string());
  return source;
}

TypeInfo table_info() {
  TableFormat format;
  DataOptions split;
  return {
      "Named columns of a CSV or TSV file, as rows or as windows over a series. [Tables](tables.md) goes through it.",
      Fields{path_field("The file.")} + table_fields(format) + split_fields(split) + Fields{accuracy_field()},
      "data:\n  type: table\n  path: readings.csv\n  columns: {obs: [temperature, pressure], site: site, label: "
      "status}\n  windows: {obs: [-47, 0]}\n  group: site"};
}

}  // namespace tensordict::detail
