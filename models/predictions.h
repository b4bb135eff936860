#pragma once

// Chooses a model's outputs, and reads and writes them as tables. docs/tables.md describes the files.

#include <tensordict/models/inference.h>

namespace tensordict {

/// A model that shares `model`'s weights, writes only `keys`, and leaves out the steps that they do not need.
/// Throws KeyError for a key that it does not write.
Model select_outputs(const Model& model, const Keys& keys);

/// Whether the name ends in .csv, .tsv or .txt, in any letter case.
bool is_table_path(const std::filesystem::path& path);

/// Writes a line for each row of `rows`, and a column for each element: `value`, `logits_0`, `logits_1`. Cells are
/// parted by commas, or by tabs unless the name ends in .csv. A reader sees the earlier file or all of the new one.
/// Throws ShapeError for more than 16,384 columns, and TypeError for complex numbers.
void save_table(const TensorDict& rows, const std::filesystem::path& path);

/// `save_table` or `save_npz` if the name ends as theirs do and is no folder's, and otherwise `save`.
void save_as(const TensorDict& rows, const std::filesystem::path& path);
/// Throws the IoError that `save_as` would for a name that promises another format, such as .xlsx.
void check_output_format(const std::filesystem::path& path);

/// Runs a model whose data is a `table` on another such file, which needs only the columns that the model reads.
/// Returns the outputs for each row that has them, its `line` in the file, and with `data.accuracy` the class as
/// `predicted_LABEL`. Any `keys` choose among the outputs and that class. The `encoding`, `delimiter` and `decimal` of
/// the model's data hold only for the file that it names, unless an override gave them.
///
/// If its data is of the type `brackets`, `input` holds trees, and the outputs are those at each one's root.
///
/// An `output` that is a table gets the cells of `input` and then the predictions, a class by its name. Otherwise the
/// result also has the columns that the model does not read, as texts, and is written by `save_as` unless `output` is
/// empty. Warnings go to `model.data->warn`. Throws IoError, naming the line, for a row that cannot be read, and then
/// writes nothing.
TensorDict predict_table(const Model& model, const std::filesystem::path& input,
                         const std::filesystem::path& output = {}, const Keys& keys = {},
                         const PredictOptions& options = {});

}  // namespace tensordict
