#include <tensordict/core/index/row_kernel.h>
#include <tensordict/core/index/text_leaf.h>
#include <tensordict/core/support/memory.h>

#include <ATen/ops/zeros.h>
#include <c10/util/accumulate.h>

#include <mutex>
#include <numeric>
#include <span>

namespace tensordict::detail {
namespace {

/// Positions count from 1, so that 0 is left for padding.
at::Tensor count_from(int64_t first, at::IntArrayRef sizes) {
  at::Tensor positions = allocate(sizes, at::kLong);
  std::iota(positions.mutable_data_ptr<int64_t>(), positions.mutable_data_ptr<int64_t>() + positions.numel(), first);
  return positions;
}

std::span<const int64_t> list_of(const at::Tensor& raw) {
  return {raw.const_data_ptr<int64_t>(), static_cast<std::size_t>(raw.numel())};
}

TextCells pick_cells(const TextCells& cells, const at::Tensor& positions) {
  const double bytes = kBytesPerText * static_cast<double>(positions.numel());
  if (bytes >= kBytesWorthChecking) check_memory(bytes, "a copy of these texts");
  const at::Tensor raw = as_raw(positions);
  TextCells picked;
  picked.reserve(raw.numel());
  for (const int64_t position : list_of(raw)) picked.push_back(position == 0 ? nullptr : cells.at(position - 1));
  return picked;
}

class TextMemory final : public c10::StorageImpl {
 public:
  explicit TextMemory(TextCells cells)
      : StorageImpl(use_byte_size_t(), std::ssize(cells), at::DataPtr(nullptr, at::kCPU), nullptr, false),
        cells_(std::move(cells)),
        positions_(count_from(1, {std::ssize(cells_)})) {
    release_data_and_set_meta_custom_data_ptr_error_msg_("this leaf holds texts, which are not numbers");
  }

  static TextMemory& of(const at::Tensor& leaf) {
    auto* memory = dynamic_cast<TextMemory*>(leaf.storage().unsafeGetStorageImpl());
    if (memory == nullptr) fail<TypeError>("a tensor has the dtype bits1x8, which is kept for texts, but holds none");
    return *memory;
  }

  /// Of the elements of a view of this memory.
  at::Tensor positions_of(const at::Tensor& leaf) const {
    return positions_.as_strided(leaf.sizes(), leaf.strides(), leaf.storage_offset());
  }

  TextCells read(const at::Tensor& positions) {
    const std::scoped_lock lock(mutex_);
    if (file) file->refresh(cells_);
    return pick_cells(cells_, positions);
  }

  void write(const at::Tensor& positions, TextCells values) {
    const at::Tensor raw = as_raw(positions);
    const auto change = [&](TextCells& cells) {
      auto value = values.begin();
      for (const int64_t position : list_of(raw)) cells[position - 1].swap(*value++);
    };
    const std::scoped_lock lock(mutex_);
    file ? file->rewrite(cells_, change) : change(cells_);
  }

  // These are set before a second thread can have the leaf.
  bool is_shapeless = false;
  bool is_shared = false;
  std::unique_ptr<TextFile> file;

 private:
  std::mutex mutex_;
  TextCells cells_;
  at::Tensor positions_;
};

}  // namespace

TextCells cells_of(const at::Tensor& leaf) {
  TextMemory& memory = TextMemory::of(leaf);
  return memory.read(memory.positions_of(leaf));
}

TextCells to_cells(std::vector<std::string> strings) {
  TextCells cells;
  cells.reserve(strings.size());
  for (std::string& text : strings) {
    cells.push_back(text.empty() ? nullptr : std::make_shared<const std::string>(std::move(text)));
  }
  return cells;
}

at::Tensor make_texts(TextCells cells, at::IntArrayRef sizes) {
  TORCH_INTERNAL_ASSERT(std::ssize(cells) == c10::multiply_integers(sizes));
  at::Tensor leaf = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(c10::make_intrusive<TextMemory>(std::move(cells))), c10::DispatchKeySet(c10::DispatchKey::CPU),
      c10::scalarTypeToTypeMeta(kText));
  leaf.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  return leaf;
}

at::Tensor empty_texts(at::IntArrayRef sizes) { return make_texts(TextCells(c10::multiply_integers(sizes)), sizes); }

std::vector<std::string> read_texts(const at::Tensor& leaf) {
  std::vector<std::string> strings;
  strings.reserve(leaf.numel());
  for (const TextCell& cell : cells_of(leaf)) strings.push_back(cell ? *cell : std::string());
  return strings;
}

at::Tensor repeat_texts(const at::Tensor& leaf, at::IntArrayRef shape) {
  constexpr int64_t kMostCopies = 1 << 20;
  at::Tensor expanded = leaf.view(concat(leaf.sizes(), Shape(shape.size() - leaf.dim(), 1))).expand(shape);
  if (expanded.numel() > kMostCopies) return expanded;
  at::Tensor copy = clone_leaf(expanded);
  TextMemory::of(copy).is_shared = TextMemory::of(leaf).is_shared;
  return copy;
}

std::optional<TextCell> repeated_text(const at::Tensor& leaf) {
  if (leaf.numel() == 0) return TextCell();
  if (leaf.dim() == 0) return cells_of(leaf)[0];
  const TextCells cells = cells_of(leaf);
  const bool repeats = cells.size() > 1 && cells[0] && std::ranges::count(cells, cells[0]) == std::ssize(cells);
  return repeats ? std::optional(cells[0]) : std::nullopt;
}

at::Tensor arrange_texts(const at::Tensor& leaf, Arrangement arrange) {
  TextMemory& memory = TextMemory::of(leaf);
  const at::Tensor before = memory.positions_of(leaf);
  const at::Tensor after = arrange(before);
  if (after.is_alias_of(before)) return leaf.as_strided(after.sizes(), after.strides(), after.storage_offset());
  return make_texts(memory.read(after), after.sizes());
}

at::Tensor join_texts(at::TensorList leaves, c10::function_ref<at::Tensor(at::TensorList)> join) {
  TextCells all;
  std::vector<at::Tensor> positions;
  positions.reserve(leaves.size());
  for (const at::Tensor& leaf : leaves) {
    positions.push_back(count_from(std::ssize(all) + 1, leaf.sizes()));
    std::ranges::move(cells_of(leaf), std::back_inserter(all));
  }
  const at::Tensor after = join(positions);
  return make_texts(pick_cells(all, after), after.sizes());
}

void write_texts(const at::Tensor& leaf, Arrangement choose, const at::Tensor& value) {
  TextMemory& memory = TextMemory::of(leaf);
  const at::Tensor positions = choose(memory.positions_of(leaf));
  TORCH_INTERNAL_ASSERT(positions.sizes() == value.sizes());
  if (value.numel() > 0) memory.write(positions, cells_of(value));
}

at::Tensor clone_leaf(const at::Tensor& leaf) {
  return is_text(leaf) ? make_texts(cells_of(leaf), leaf.sizes()) : leaf.clone();
}

at::Tensor reshape_leaf(const at::Tensor& leaf, at::IntArrayRef sizes) {
  return arranged(leaf, [&](const at::Tensor& elements) { return elements.reshape(sizes); });
}

at::Tensor blank_leaf(const at::Tensor& like, at::IntArrayRef sizes) {
  return is_text(like) ? empty_texts(sizes) : at::zeros(sizes, like.options());
}

at::Tensor to_leaf(const Texts& texts) {
  if (texts.shape()) return make_texts(to_cells(texts.strings()), *texts.shape());
  at::Tensor leaf = make_texts(to_cells(texts.strings()), {std::ssize(texts.strings())});
  TextMemory::of(leaf).is_shapeless = true;
  return leaf;
}

at::Tensor fit_texts(const at::Tensor& leaf, at::IntArrayRef batch) {
  if (!is_text(leaf) || (!TextMemory::of(leaf).is_shapeless && (leaf.dim() > 0 || batch.empty()))) return leaf;
  TextCells cells = cells_of(leaf);
  const int64_t count = c10::multiply_integers(batch);
  if (cells.size() == 1) cells = TextCells(count, cells[0]);
  const at::IntArrayRef sizes = std::ssize(cells) == count ? batch : leaf.sizes();
  return make_texts(std::move(cells), sizes);
}

void share_texts(const at::Tensor& leaf, std::unique_ptr<TextFile> file) {
  TextMemory& memory = TextMemory::of(leaf);
  memory.is_shared = true;
  memory.file = std::move(file);
}

void check_text_write(const at::Tensor& leaf, const at::Tensor& value, std::string_view owner) {
  const TextMemory& memory = TextMemory::of(leaf);
  if (memory.file) return memory.file->check(cells_of(value), owner);
  if (memory.is_shared) {
    fail<TypeError>(owner, " holds texts, and a write to them would not reach other processes; use a memmap folder");
  }
}

}  // namespace tensordict::detail
