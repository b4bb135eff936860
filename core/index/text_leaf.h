#pragma once

// A leaf of texts is a tensor of the dtype `kText`, whose memory holds counted strings in place of bytes. So its shape,
// its views and the checks of dtypes are those of any leaf, and a string is freed with the last element that has it.
// ATen throws if it reaches for the bytes: whatever copies elements does so to their positions, through this file.
// Several threads may read and write one leaf.

#include <tensordict/core/support/shape.h>
#include <tensordict/core/tensordict.h>

#include <c10/util/FunctionRef.h>

#include <memory>
#include <string>
#include <vector>

namespace tensordict::detail {

/// One element. Null is the empty text.
using TextCell = std::shared_ptr<const std::string>;
using TextCells = std::vector<TextCell>;

/// What an element takes, apart from its string.
constexpr std::size_t kBytesPerText = sizeof(TextCell) + sizeof(int64_t);

/// Picks, moves or repeats the elements of a tensor, and may add zeros, which become empty texts.
using Arrangement = c10::function_ref<at::Tensor(const at::Tensor&)>;

TextCells to_cells(std::vector<std::string> strings);
/// A new leaf. `cells` are in row-major order, and fill `sizes`.
at::Tensor make_texts(TextCells cells, at::IntArrayRef sizes);
at::Tensor empty_texts(at::IntArrayRef sizes);
/// These two are in row-major order.
TextCells cells_of(const at::Tensor& leaf);
std::vector<std::string> read_texts(const at::Tensor& leaf);

/// Texts repeated over the dimensions that `shape` has after their own. Very many are only expanded, which takes no
/// memory and allows no writes.
at::Tensor repeat_texts(const at::Tensor& leaf, at::IntArrayRef shape);
/// The text that a leaf has no dimensions around, or repeats without a copy. Any will do for one without elements.
std::optional<TextCell> repeated_text(const at::Tensor& leaf);

/// What `arrange` would make of `leaf`: a view if it gives one, and otherwise a copy.
at::Tensor arrange_texts(const at::Tensor& leaf, Arrangement arrange);
/// The same for several leaves, and always a copy.
at::Tensor join_texts(at::TensorList leaves, c10::function_ref<at::Tensor(at::TensorList)> join);
/// Writes `value` into the elements of `leaf` that `choose` picks, which have its shape. The last repeat wins.
void write_texts(const at::Tensor& leaf, Arrangement choose, const at::Tensor& value);

/// `arrange(leaf)` for tensors and texts alike.
template <class Function>
at::Tensor arranged(const at::Tensor& leaf, const Function& arrange) {
  return is_text(leaf) ? arrange_texts(leaf, arrange) : arrange(leaf);
}
/// `join(leaves)` for tensors and texts alike. The leaves have one dtype.
template <class Function>
at::Tensor joined(at::TensorList leaves, const Function& join) {
  return is_text(leaves[0]) ? join_texts(leaves, join) : join(leaves);
}
at::Tensor clone_leaf(const at::Tensor& leaf);
at::Tensor reshape_leaf(const at::Tensor& leaf, at::IntArrayRef sizes);
/// Zeros or empty texts, of the dtype and on the device of `like`.
at::Tensor blank_leaf(const at::Tensor& like, at::IntArrayRef sizes);

/// The leaf for `texts`, which is marked if they have no shape of their own.
at::Tensor to_leaf(const Texts& texts);
/// Texts without a shape in that of `batch`, if their number fits it. Any other leaf as it is.
at::Tensor fit_texts(const at::Tensor& leaf, at::IntArrayRef batch);

/// A file that holds the texts of a leaf, and that other processes may change. Calls for one leaf never overlap.
class TextFile {
 public:
  virtual ~TextFile() = default;
  /// Brings `cells` up to date.
  virtual void refresh(TextCells& cells) = 0;
  /// Throws unless it can hold `values`. The message starts with `owner`.
  virtual void check(const TextCells& values, std::string_view owner) const = 0;
  /// Refreshes them, applies `change` and stores the result, while no other process does.
  virtual void rewrite(TextCells& cells, c10::function_ref<void(TextCells&)> change) = 0;
};

/// For a whole leaf among tensors that other processes see. Writes go through `file`, and are refused without one.
void share_texts(const at::Tensor& leaf, std::unique_ptr<TextFile> file = nullptr);
/// Throws if `write_texts` would be lost or fail. The message starts with `owner`.
void check_text_write(const at::Tensor& leaf, const at::Tensor& value, std::string_view owner);

}  // namespace tensordict::detail
