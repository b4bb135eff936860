#include <tensordict/core/support/message.h>
#include <tensordict/models/data/sources.h>
#include <tensordict/models/data/table/file.h>

namespace tensordict::detail {

TableFile::TableFile(const std::filesystem::path& path, const TableFormat& format)
    : name_(path.string()),
      reader_(path, std::numeric_limits<std::size_t>::max(), format.encoding, format.encoding_option),
      is_lenient_(format.is_lenient),
      is_series_(format.has_windows()) {
  constexpr std::size_t kStartBytes = std::size_t{1} << 20;
  while (start_.size() < kStartBytes && !is_whole_) is_whole_ = !reader_.read(start_);
  std::vector<std::string> wanted;
  for (const TableEntry& entry : format.entries)
    wanted.insert(wanted.end(), entry.columns.begin(), entry.columns.end());
  if (!format.group.empty()) wanted.push_back(format.group);
  std::optional<Header> found = find_header(whole_lines(), mark_named(format.delimiter), wanted);
  if (!found) fail<IoError>(name_, ": the file has no header", is_whole_ ? "" : " in its first MiB");
  header_ = std::move(*found);
  places_ = header_.find(wanted, name_);
  rows_.emplace(std::string_view(start_).substr(header_.offset), Dialect{header_.delimiter}, header_.line, &reader_);
  rows_->next();
}

std::string_view TableFile::whole_lines() const {
  return std::string_view(start_).substr(0, is_whole_ ? start_.size() : start_.rfind('\n') + 1);
}

double TableFile::expected_scale() const {
  return is_whole_ ? 1 : static_cast<double>(reader_.expected_size()) / static_cast<double>(start_.size());
}

bool TableFile::next() {
  if (!rows_->next()) return false;
  if (rows_->problem() != nullptr) fail_here(rows_->problem());
  if (const std::optional<std::string> misfit = header_.misfit(cells())) fail_here(*misfit);
  // One cell may be a category that has its column's name.
  if (!is_lenient_ && cells().size() > 1 && std::ranges::equal(cells(), header_.names)) {
    fail_here("the header is repeated here; delete this row");
  }
  gap_ = is_series_ && !is_lenient_ && first_width_ > 0 ? rows_->blanks() : 0;
  if (first_width_ == 0) first_width_ = cells().size();
  // A stray delimiter moves the later cells over, which an empty last one would hide.
  if (cells().size() > std::max(first_width_, header_.names.size())) {
    fail_here(c10::str("the row has ", cells().size(), " cells, and the first has ", first_width_));
  }
  return true;
}

void TableFile::fail_here(const std::string& message) const { fail<IoError>(name_, ":", line(), ": ", message); }

}  // namespace tensordict::detail
