#include <tensordict/core/storage/storage.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/config/support/raw.h>
#include <tensordict/models/data/table/numbers.h>
#include <tensordict/models/data/table/writer.h>

#include <c10/util/accumulate.h>

#include <charconv>
#include <set>

namespace tensordict::detail {
namespace {

/// "key_0_1" for each element of a row of this shape. The last dimension goes by `names` if they fit it.
std::vector<std::string> column_titles(const std::string& key, at::IntArrayRef shape,
                                       const std::vector<std::string>* names) {
  std::vector<std::string> titles{key};
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] == 1) continue;
    const bool named = names != nullptr && dim + 1 == shape.size() && std::ssize(*names) == shape[dim];
    for (const std::string& start : std::exchange(titles, {})) {
      for (int64_t i = 0; i < shape[dim]; ++i)
        titles.push_back(start + "_" + (named ? (*names)[i] : std::to_string(i)));
    }
  }
  return titles;
}

}  // namespace

TableWriter::TableWriter(const std::filesystem::path& path, const TensorDict& rows, TableStyle style,
                         const std::vector<std::string>& titles)
    : style_(std::move(style)),
      titles_(titles.size()),
      scratch_(path, Scratch::Sort::File),
      file_(scratch_.path(), path),
      pending_(style_.byte_order_mark ? "\uFEFF" : "") {
  constexpr int64_t kMostColumns = 16'384;  // as spreadsheets have
  std::set<std::string> taken;
  for (const std::string& title : titles) {
    taken.insert(fold_name(title));
    add_text(title);
  }
  int64_t columns = 0;
  for (const auto& [key, value] : rows.items(Scope::Leaves)) {
    const at::Tensor& tensor = Access::tensor(value);
    const int64_t width = c10::multiply_integers(tensor.sizes().slice(1));
    if (tensor.is_complex()) fail<TypeError>(quote_key(key), " is complex, which a table cannot hold");
    columns += width;
    if (columns > kMostColumns) {
      fail<ShapeError>(path.string(), ": with the ", width, " of ", quote_key(key), " there are more than ",
                       kMostColumns, " columns; choose fewer keys");
    }
    const bool is_real = tensor.is_floating_point();
    const auto* names = style_.names.contains(key) ? &style_.names.at(key) : nullptr;
    const at::ScalarType dtype = !is_real ? at::kLong : tensor.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
    Block& block = blocks_.emplace_back(Block{.width = width, .names = is_real ? nullptr : names});
    if (value.is_texts()) {
      block.texts = value.texts().strings();
    } else {
      block.values = readable(tensor.detach(), dtype);
    }
    for (std::string& title : column_titles(key.str(), tensor.sizes().slice(1), is_real ? names : nullptr)) {
      while (!titles.empty() && taken.contains(fold_name(title))) title.insert(0, "predicted_");
      add_text(title);
    }
  }
  if (pending_.ends_with(style_.delimiter)) pending_.back() = '\n';
}

void TableWriter::add_text(std::string_view text) {
  // A spreadsheet would run such a cell as a formula.
  const bool is_formula = text.size() > 1 && std::string_view("=+-@\t").find(text[0]) != std::string_view::npos &&
                          !read_number(text, '.') && !read_number(text, ',');
  is_formula ? append_cell(pending_, "'" + std::string(text), style_.delimiter)
             : append_cell(pending_, text, style_.delimiter);
  pending_ += style_.delimiter;
}

template <class T>
void TableWriter::add_number(T value) {
  std::array<char, 32> digits{};
  char* const end = std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr;
  std::replace(digits.data(), end, '.', style_.decimal);
  const std::string_view text(digits.data(), end);
  append_cell(pending_, text.ends_with("nan") ? "NaN" : text, style_.delimiter);
  pending_ += style_.delimiter;
}

void TableWriter::add_values(const Block& block, int64_t row) {
  for (int64_t at = row * block.width; at < (row + 1) * block.width; ++at) {
    if (!block.values.defined()) {
      add_text(block.texts[at]);
    } else if (block.values.scalar_type() == at::kFloat) {
      add_number(block.values.const_data_ptr<float>()[at]);
    } else if (block.values.scalar_type() == at::kDouble) {
      add_number(block.values.const_data_ptr<double>()[at]);
    } else if (const int64_t value = block.values.const_data_ptr<int64_t>()[at];
               block.names != nullptr && value >= 0 && value < std::ssize(*block.names)) {
      add_text((*block.names)[value]);
    } else {
      add_number(value);
    }
  }
}

void TableWriter::write(Cells cells, std::optional<int64_t> row) {
  constexpr std::size_t kBuffered = std::size_t{1} << 20;
  for (std::size_t i = 0; i < titles_; ++i) add_text(i < cells.size() ? cells[i] : "");
  for (const Block& block : blocks_) {
    if (row) {
      add_values(block, *row);
    } else {
      pending_.append(block.width, style_.delimiter);
    }
  }
  if (pending_.ends_with(style_.delimiter)) pending_.back() = '\n';
  if (pending_.size() > kBuffered) file_.write(std::exchange(pending_, {}));
}

void TableWriter::finish() {
  file_.write(pending_);
  file_.finish();
  scratch_.publish();
}

}  // namespace tensordict::detail
