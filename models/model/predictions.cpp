#include <tensordict/core/io.h>
#include <tensordict/core/io/foreign.h>
#include <tensordict/core/numpy.h>
#include <tensordict/core/support/message.h>
#include <tensordict/core/support/text.h>
#include <tensordict/models/config/pipeline/rekeyed.h>
#include <tensordict/models/config/pipeline/steps.h>
#include <tensordict/models/data/forests/source.h>
#include <tensordict/models/data/scores.h>
#include <tensordict/models/data/sources.h>
#include <tensordict/models/data/table/rows.h>
#include <tensordict/models/data/table/writer.h>
#include <tensordict/models/model/predict.h>
#include <tensordict/models/modules/flat.h>
#include <tensordict/models/predictions.h>
#include <tensordict/nn/sequential.h>
#include <tensordict/nn/support/discard.h>

#include <ATen/ATen.h>

#include <set>

namespace tensordict {

using namespace detail;

namespace {

bool overlaps_any(const Key& key, const Keys& others) {
  return std::ranges::any_of(others,
                             [&](const Key& other) { return key.starts_with(other) || other.starts_with(key); });
}

bool is_csv_path(const std::filesystem::path& path) { return ascii_lower(path.extension().string()) == ".csv"; }

/// Which outputs a table gets.
struct Choice {
  Keys outputs;                    // of the model
  std::optional<Judged> judged{};  // if the class is among them
  std::optional<Key> class_key{};

  /// The keys of the model that it takes.
  Keys needed() const {
    Keys keys = outputs;
    if (class_key) keys.push_back(judged->prediction);
    return keys;
  }

  TensorDict pick(const TensorDict& written) const {
    TensorDict chosen = written.empty();
    if (class_key) {
      const at::Tensor scores = written.get(judged->prediction);
      chosen.set(*class_key, scores.is_floating_point() ? scores.argmax(-1) : scores);
    }
    for (const Key& key : outputs) chosen.set(key, written[key]);
    return chosen;
  }

  TableStyle style(const std::vector<std::string>& class_names) const {
    TableStyle made;
    if (judged) made.names[judged->prediction] = class_names;
    if (class_key) made.names[*class_key] = class_names;
    return made;
  }
};

/// What a model writes and does not read again, unlike the vectors of words and the states of nodes.
Keys final_outputs(const ModulePtr& model) {
  Keys keys;
  for (const ModulePtr& step : flat_steps(model)) {
    std::erase_if(keys, [&](const Key& key) {
      return overlaps_any(key, step->in_keys()) || overlaps_any(key, step->out_keys());
    });
    std::ranges::copy(step->out_keys(), std::back_inserter(keys));
  }
  std::erase_if(
      keys, [written = without_discards(model->out_keys())](const Key& key) { return !overlaps_any(key, written); });
  return keys;
}

Choice choose_outputs(const Model& model, const Keys& keys) {
  Choice choice{keys, read_judged(*model.data, model.inputs)};
  if (has_bracket_data(model)) choice.judged = judged_in_forests(choice.judged, model.inputs, *model.module);
  if (keys.empty() && has_bracket_data(model)) {
    choice.outputs = final_outputs(model.module);
  } else if (keys.empty()) {
    choice.outputs = without_discards(model.module->out_keys());
    // An input that a step has only rescaled is no prediction.
    std::erase_if(choice.outputs, [&](const Key& key) { return overlaps_any(key, model.module->in_keys()); });
    if (choice.outputs.empty()) choice.outputs = without_discards(model.module->out_keys());
  }
  if (!choice.judged) return choice;
  const Key key = Key::from_dotted("predicted_" + choice.judged->label.str());
  if (std::erase(choice.outputs, key) > 0 || keys.empty()) choice.class_key = key;
  return choice;
}

TensorDict predict_all(const Model& model, const TableRows& rows, const Choice& choice, const PredictOptions& options) {
  constexpr int64_t kGathered = 256;
  // In the order of the file, which groups may have changed.
  const at::Tensor positions = rows.held_out().take(rows.rows_at(rows.held_out()).argsort());
  const int64_t step = std::max<int64_t>(kGathered / options.batch_size, 1) * options.batch_size;
  const at::Tensor first = positions.slice(0, 0, options.batch_size);
  const Model ready = options.compiled ? compiled_if_asked(model, rows.batch(first), options) : model;
  TensorDict all({}, {positions.numel()});
  const auto run = [&](int64_t begin, int64_t end) {
    all.index_put_({at::indexing::Slice(begin, end)},
                   choice.pick(predict(ready, rows.batch(positions.slice(0, begin, end)), options)));
  };
  const auto blame = [&](int64_t row, const Error& error) {
    fail<IoError>(options.source, ":", rows.line(positions[row].item<int64_t>()), ": ", error.what());
  };
  for (int64_t start = 0; start < all.size(0); start += step)
    run_rows(start, start + std::min(step, all.size(0) - start), run, blame);
  return all;
}

/// How to read `input` for a model that was trained on `data`, which has that `format`.
TableFormat format_of_input(TableFormat format, const DataConfig& data, const std::filesystem::path& input,
                            const PredictOptions& options) {
  const std::vector<std::string> others = fields_of_other_file(data, input);
  const auto is_others = [&](const char* field) { return std::ranges::count(others, field) > 0; };
  if (is_others("encoding")) format.encoding = "auto";
  if (is_others("delimiter")) format.delimiter = "auto";
  if (is_others("decimal")) format.decimal = "auto";
  if (!options.encoding.empty()) format.encoding = options.encoding;
  format.encoding_option = "--encoding";
  format.is_lenient = false;
  return format;
}

/// Copies the cells of `input`, and adds to each row that is on one of `lines` the next of `predictions`.
void write_beside(const std::filesystem::path& input, const TableFormat& format, const TensorDict& predictions,
                  const std::vector<int64_t>& lines, const std::filesystem::path& output, TableStyle style) {
  TableFile file(input, format);
  // What opened the one file will open the other.
  style.delimiter = !is_csv_path(output) ? '\t' : file.header().delimiter == ';' ? ';' : ',';
  style.byte_order_mark = file.has_byte_order_mark();
  TableWriter writer(output, predictions, std::move(style), file.header().names);
  int64_t next = 0;
  const auto write = [&](Cells cells, int64_t line) {
    writer.write(cells, next < std::ssize(lines) && lines[next] == line ? std::optional(next++) : std::nullopt);
  };
  while (file.next()) {
    for (int64_t line = file.line() - file.gap(); line < file.line(); ++line) write({}, line);
    write(file.cells(), file.line());
  }
  if (next < std::ssize(lines)) fail<IoError>(input.string(), " changed while it was being read");
  writer.finish();
}

/// Adds the columns of `input` that the model does not read, such as ids and names, as texts. Each is on one of
/// `lines`.
void add_other_columns(const std::filesystem::path& input, const TableFormat& format, const std::vector<int64_t>& lines,
                       TensorDict& predictions) {
  TableFile file(input, format);
  const std::vector<std::string>& titles = file.header().names;
  std::map<std::size_t, std::vector<std::string>> columns;
  const auto read = std::span(file.places()).first(file.places().size() - (format.group.empty() ? 0 : 1));
  for (std::size_t place = 0; place < titles.size(); ++place) {
    if (!titles[place].empty() && std::ranges::count(read, place) == 0) columns[place].reserve(lines.size());
  }
  if (columns.empty()) return;
  for (const int64_t line : lines) {
    do {
      if (!file.next()) fail<IoError>(input.string(), " changed while it was being read");
    } while (file.line() != line);
    for (auto& [place, texts] : columns) texts.emplace_back(file.cells()[place]);
  }
  // Every format must be able to hold the names, and a folder keeps some for itself.
  constexpr std::size_t kLongestName = 80;
  std::set<std::string> taken{"shape", "device", "_type", "meta.json"};
  for (const Key& key : predictions.keys()) taken.insert(ascii_lower(key.str()));
  for (auto& [place, texts] : columns) {
    std::string name = titles[place].size() > kLongestName ? c10::str("column_", place + 1) : titles[place];
    while (!taken.insert(ascii_lower(name)).second) name += '_';
    predictions.set(name, Texts(std::move(texts)));
  }
}

/// Gives the predictions their lines and, unless `output` is a table, what else a table with that `format` says of
/// them. Saves them unless `output` is a table or empty.
TensorDict with_lines(TensorDict predictions, const std::vector<int64_t>& lines, const std::filesystem::path& input,
                      const TableFormat* format, const std::filesystem::path& output) {
  if (!predictions.contains("line")) predictions.set("line", at::tensor(lines, at::kLong));
  if (is_table_path(output)) return predictions;
  if (format != nullptr) add_other_columns(input, *format, lines, predictions);
  if (!output.empty()) save_as(predictions, output);
  return predictions;
}

TensorDict predict_brackets(const Model& model, const Choice& choice, const std::filesystem::path& input,
                            const std::filesystem::path& output, const PredictOptions& options) {
  const std::optional<Lexicon> lexicon = Lexicon::from_schema(model.data->schema);
  if (!lexicon) fail<ConfigError>("the weights come without their vocabulary; give a run folder or a checkpoint");
  BracketFormat format = read_bracket_format(*model.data);
  format.table = format_of_input(format.table, *model.data, input, options);
  format.label_column.clear();
  const Treebank bank = read_treebank(input, format);
  const TensorDict predictions = choice.pick(predict_roots(model, bank, *lexicon, options));
  TableStyle style = choice.style(lexicon->names);
  format.table.entries = {{"tree", {format.tree_column}}};
  if (is_table_path(output) && bank.is_table) {
    write_beside(input, format.table, predictions, bank.lines, output, std::move(style));
  } else if (is_table_path(output)) {
    style.delimiter = is_csv_path(output) ? ',' : '\t';
    TableWriter writer(output, predictions, std::move(style), {"line"});
    for (int64_t tree = 0; tree < std::ssize(bank.lines); ++tree) {
      const std::string line = std::to_string(bank.lines[tree]);
      writer.write(std::array{std::string_view(line)}, tree);
    }
    writer.finish();
  }
  return with_lines(predictions, bank.lines, input, bank.is_table ? &format.table : nullptr, output);
}

}  // namespace

Model select_outputs(const Model& model, const Keys& keys) {
  const Keys written = without_discards(model.module->out_keys());
  for (const Key& key : keys) {
    if (overlaps_any(key, written)) continue;
    fail<KeyError>("the model does not write ", quote_key(key), suggest(key.str(), dotted_names(written)));
  }
  Keys wanted = written;
  std::erase_if(wanted, [&](const Key& key) { return !overlaps_any(key, keys); });
  Model selected = model;
  if (const auto* sequence = dynamic_cast<const SequentialTensorDict*>(model.module.get())) {
    selected.module = sequence->select_subsequence(wanted);
  }
  Keys targets = without_discards(selected.module->out_keys());
  std::ranges::replace_if(targets, [&](const Key& key) { return !overlaps_any(key, keys); }, Key("_"));
  selected.module = with_keys(selected.module, selected.module->in_keys(), targets);
  return selected;
}

bool is_table_path(const std::filesystem::path& path) {
  const std::string extension = ascii_lower(path.extension().string());
  std::error_code ignored;
  return (extension == ".csv" || extension == ".tsv" || extension == ".txt") &&
         !std::filesystem::is_directory(path, ignored);
}

void save_table(const TensorDict& rows, const std::filesystem::path& path) {
  const TensorDict flat = rows.reshape({rows.numel()});
  TableWriter writer(path, flat, {.delimiter = is_csv_path(path) ? ',' : '\t'});
  for (int64_t row = 0; row < flat.size(0); ++row) writer.write({}, row);
  writer.finish();
}

void check_output_format(const std::filesystem::path& path) {
  if (std::error_code ignored; std::filesystem::is_directory(path, ignored)) return;
  refuse_foreign_name(path);
  const std::string type = ascii_lower(path.extension().string());
  if (type == ".npy") fail<IoError>("cannot write ", path.string(), ": an .npy file has no keys; end the name in .npz");
  for (const char* other : {".json", ".jsonl", ".pt", ".pth", ".pkl", ".onnx"}) {
    if (type != other) continue;
    fail<IoError>("cannot write ", path.string(), ": tensordicts are not saved as ", type,
                  " files; end the name in .csv, .npz or .safetensors");
  }
}

void save_as(const TensorDict& rows, const std::filesystem::path& path) {
  check_output_format(path);
  if (is_table_path(path)) return save_table(rows, path);
  std::error_code ignored;
  const bool is_npz = !std::filesystem::is_directory(path, ignored) && ascii_lower(path.extension().string()) == ".npz";
  is_npz ? save_npz(rows, path) : save(rows, path);
}

TensorDict predict_table(const Model& model, const std::filesystem::path& input, const std::filesystem::path& output,
                         const Keys& keys, const PredictOptions& options) {
  if (!has_bracket_data(model) && (!model.data || model.data->get<std::string>("type", {}) != "table")) {
    fail<ConfigError>("cannot read ", input.string(),
                      ": the model's data is not of the type table, so nothing names its columns");
  }
  if (options.batch_size < 1) fail<ConfigError>("the batch size must be at least 1, got ", options.batch_size);
  const Choice choice = choose_outputs(model, keys);
  const Model selected = select_outputs(model, choice.needed());
  PredictOptions how = options;
  how.source = input.string();
  if (has_bracket_data(model)) return predict_brackets(selected, choice, input, output, how);

  TableFormat format = format_of_input(read_table_format(*model.data), *model.data, input, options);
  const TableEntry* label = choice.judged ? format.find(choice.judged->label) : nullptr;
  TableStyle style = label != nullptr ? choice.style(label->schema.names) : TableStyle();
  const Entries read = inputs_of(*selected.module, model.inputs);
  std::erase_if(format.entries, [&](const TableEntry& entry) {
    return std::ranges::count(read, entry.key, &Entries::value_type::first) == 0;
  });
  if (!format.has_windows()) format.group.clear();
  for (const TableEntry& entry : format.entries) {
    if (entry.is_inherited || (entry.is_list && format.missing != TableFormat::Missing::Mean)) continue;
    fail<ConfigError>("the weights come without a record of what ", quote_key(entry.key),
                      " held in training; give a run folder or a checkpoint");
  }

  const TableRows rows(input, std::move(format), 1, model.data->warn);
  if (rows.held_out().numel() == 0) {
    fail<IoError>(input.string(), ": nothing can be predicted, since that takes ",
                  rows.span() > 1 ? c10::str(rows.span(), " rows in a row") : "a row", " without a missing cell");
  }
  const TensorDict predictions = predict_all(selected, rows, choice, how);
  const at::Tensor predicted = std::get<0>(rows.rows_at(rows.held_out()).sort());
  std::vector<int64_t> lines;
  for (const int64_t row : std::span(predicted.const_data_ptr<int64_t>(), predicted.numel()))
    lines.push_back(rows.columns().lines[row]);
  style.decimal = rows.columns().decimal;
  if (is_table_path(output)) write_beside(input, rows.format(), predictions, lines, output, std::move(style));
  return with_lines(predictions, lines, input, &rows.format(), output);
}

}  // namespace tensordict
