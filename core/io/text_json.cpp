#include <tensordict/core/io/files.h>
#include <tensordict/core/io/memmap.h>
#include <tensordict/core/io/text_json.h>
#include <tensordict/core/support/memory.h>

namespace tensordict::detail {
namespace {

namespace fs = std::filesystem;

std::string dump_cell(const TextCell& cell, std::string_view owner) try {
  return dump_json(cell ? *cell : std::string());
} catch (const IoError& error) {
  fail<IoError>(owner, ": ", error.what());
}

void dump_lists(std::string& text, const TextCell*& next, at::IntArrayRef sizes, std::string_view owner) {
  if (sizes.empty()) {
    text += dump_cell(*next++, owner);
    return;
  }
  text += '[';
  for (int64_t i = 0; i < sizes[0]; ++i) dump_lists(text.append(i > 0 ? "," : ""), next, sizes.slice(1), owner);
  text += ']';
}

bool collect_strings(const Json& data, at::IntArrayRef sizes, std::vector<std::string>& strings) {
  if (sizes.empty()) {
    if (data.is_string()) strings.push_back(data.get<std::string>());
    return data.is_string();
  }
  return data.is_array() && std::ssize(data) == sizes[0] &&
         std::ranges::all_of(data, [&](const Json& item) { return collect_strings(item, sizes.slice(1), strings); });
}

std::optional<at::Tensor> parse_text_folder(const Mapping& file, const fs::path& path, at::IntArrayRef shape) try {
  constexpr double kBytesToParseOne = 6;
  if (file.size() >= kBytesWorthChecking) check_memory(kBytesToParseOne * static_cast<double>(file.size()));
  const PythonJson meta(file.text());
  const auto data = meta.value().find("data");
  // A stack's own string names a pickle, and the list of a single object is that object.
  if (data == meta.value().end() || data->is_array() != meta.value().contains("stack_dim")) return std::nullopt;
  return parse_texts(*data, shape);
} catch (const Error& error) {
  fail<IoError>(path.string(), ": ", error.what());
}

/// Texts have no fixed size, so each write replaces their meta.json, and each read looks for a new one.
class TextMeta final : public TextFile {
 public:
  explicit TextMeta(const fs::path& folder)
      : path_(fs::absolute(folder) / memmap::kMetaFile),
        parent_path_(path_.parent_path().parent_path() / memmap::kMetaFile),
        parent_(Mapping::of_file(parent_path_, false)),
        parent_inode_(stamp_of(parent_path_).inode) {}

  std::optional<at::Tensor> read(at::IntArrayRef shape) {
    const FileStamp stamp = stamp_of(path_);
    std::shared_ptr<Mapping> file = Mapping::of_file(path_, false);
    std::optional<at::Tensor> texts = parse_text_folder(*file, path_, shape);
    if (sizes_ && (!texts || texts->sizes() != at::IntArrayRef(*sizes_))) {
      fail<IoError>(path_.string(), " no longer holds texts of shape ", *sizes_);
    }
    if (texts) sizes_ = Shape(texts->sizes());
    stamp_ = stamp;
    file_ = std::move(file);
    return texts;
  }

  void refresh(TextCells& cells) override {
    try {
      if (stamp_of(path_) == stamp_) return;
      TextCells newer = cells_of(*read(Shape(*sizes_)));
      if (is_current()) cells = std::move(newer);
    } catch (const IoError&) {
      if (is_current()) throw;
    }
  }

  void check(const TextCells& values, std::string_view owner) const override {
    for (const TextCell& cell : values) dump_cell(cell, owner);
  }

  void rewrite(TextCells& cells, c10::function_ref<void(TextCells&)> change) override {
    const ReplacementLock turn(path_.parent_path());
    if (!is_current()) return change(cells);
    refresh(cells);
    TextCells changed = cells;
    change(changed);
    write_file(path_, describe_texts(make_texts(changed, *sizes_), path_.string()).meta);
    cells = std::move(changed);
    stamp_ = stamp_of(path_);
    file_ = Mapping::of_file(path_, false);
  }

 private:
  /// After a later save, the tensors beside these texts no longer write through either.
  bool is_current() const {
    try {
      return stamp_of(parent_path_).inode == parent_inode_;
    } catch (const IoError&) {
      return false;
    }
  }

  fs::path path_;
  fs::path parent_path_;
  // The mappings keep the inode numbers from being reused.
  std::shared_ptr<Mapping> parent_;
  std::uint64_t parent_inode_;
  std::shared_ptr<Mapping> file_;
  FileStamp stamp_;
  std::optional<Shape> sizes_;
};

}  // namespace

std::string dump_texts(const at::Tensor& leaf, std::string_view owner) {
  const TextCells cells = cells_of(leaf);
  const TextCell* next = cells.data();
  std::string text;
  dump_lists(text, next, leaf.sizes(), owner);
  return text;
}

std::optional<at::Tensor> parse_texts(const Json& data, at::IntArrayRef shape) {
  constexpr std::size_t kMostDims = 64;
  Shape sizes;
  for (const Json* list = &data; list != nullptr && list->is_array(); list = list->empty() ? nullptr : &list->front()) {
    sizes.push_back(std::ssize(*list));
  }
  std::vector<std::string> strings;
  if (sizes.size() > kMostDims || !collect_strings(data, sizes, strings)) return std::nullopt;
  const at::Tensor texts = make_texts(to_cells(std::move(strings)), sizes);
  return sizes.empty() ? repeat_texts(texts, shape) : texts;
}

TextFolder describe_texts(const at::Tensor& leaf, std::string_view owner) {
  ObjectWriter meta;
  if (const std::optional<TextCell> one = repeated_text(leaf)) {
    meta.add("_type", "<class 'tensordict.tensorclass.NonTensorData'>");
    meta.add_text("data", dump_cell(*one, owner));
    meta.add("_metadata", nullptr);
    meta.add("_is_non_tensor", true);
    return {"NonTensorData", meta.text()};
  }
  meta.add("_type", "<class 'tensordict.tensorclass.NonTensorStack'>");
  meta.add("stack_dim", 0);
  meta.add("device", nullptr);
  meta.add_text("data", dump_texts(leaf, owner));
  return {"NonTensorStack", meta.text()};
}

std::optional<at::Tensor> read_text_folder(const fs::path& folder, at::IntArrayRef shape, bool write_through) {
  const fs::path path = folder / memmap::kMetaFile;
  if (!write_through) return parse_text_folder(*Mapping::of_file(path, false), path, shape);
  auto file = std::make_unique<TextMeta>(folder);
  const std::optional<at::Tensor> texts = file->read(shape);
  if (!texts) return std::nullopt;
  at::Tensor own = clone_leaf(*texts);
  share_texts(own, std::move(file));
  return own;
}

}  // namespace tensordict::detail
