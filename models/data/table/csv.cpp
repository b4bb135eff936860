#include <tensordict/core/support/message.h>
#include <tensordict/core/support/text.h>
#include <tensordict/models/config/support/encoding.h>
#include <tensordict/models/data/table/csv.h>
#include <tensordict/models/data/tokenizer/normalize.h>

#include <algorithm>
#include <bit>
#include <clocale>
#include <cstring>
#include <cwctype>
#include <set>
#include <tuple>

#ifdef __APPLE__
#include <xlocale.h>
#endif

namespace tensordict::detail {
namespace {

constexpr int64_t kMaxRowsAboveHeader = 100;

bool is_blank_cell(std::string_view cell) { return cell.find_first_not_of(" \t") == std::string_view::npos; }

/// The first delimiter or line end from `at` on. Eight bytes at a time, since a loop over a short cell ends in a
/// mispredicted branch.
std::size_t find_cell_end(std::string_view text, std::size_t at, char delimiter) {
  constexpr std::uint64_t kOnes = 0x0101010101010101;
  const auto zero_bytes = [](std::uint64_t word) { return (word - kOnes) & ~word & (kOnes << 7U); };
  for (std::uint64_t word = 0; at + sizeof word <= text.size(); at += sizeof word) {
    std::memcpy(&word, text.data() + at, sizeof word);
    const std::uint64_t found = zero_bytes(word ^ (kOnes * delimiter)) | zero_bytes(word ^ (kOnes * '\n'));
    if (found != 0) return at + std::countr_zero(found) / 8;
  }
  while (at < text.size() && text[at] != delimiter && text[at] != '\n') ++at;
  return at;
}

/// How many there are without the empty ones at the end.
template <class Texts>
std::size_t filled_width(const Texts& cells) {
  std::size_t width = cells.size();
  while (width > 0 && cells[width - 1].empty()) --width;
  return width;
}

}  // namespace

const char* delimiter_name(char delimiter) {
  return delimiter == '\t' ? "a tab" : delimiter == ',' ? "a comma" : "a semicolon";
}

Splitter::Splitter(std::string_view text, Dialect dialect, int64_t first_line, TextReader* rest)
    : text_(text), dialect_(dialect), rest_(rest), next_line_(first_line) {
  if (rest != nullptr) text_ = buffer_.assign(text);
}

bool Splitter::next() {
  blanks_ = 0;
  while (at_ < text_.size() || refill()) {
    std::size_t end = split();
    if (end == text_.size() && refill()) continue;
    if (too_long_) problem_ = "the row is longer than 16 MiB; perhaps a quote is never closed";
    if (problem_ != nullptr) end = too_long_ ? text_.size() : std::min(text_.find('\n', at_), text_.size());
    line_ = next_line_;
    next_line_ += problem_ != nullptr ? 1 : 1 + breaks_;
    offset_ = std::exchange(at_, std::min(end + 1, text_.size()));
    if (problem_ != nullptr || !std::ranges::all_of(cells_, is_blank_cell)) return true;
    ++blanks_;
  }
  return false;
}

bool Splitter::refill() {
  if (rest_ == nullptr) return false;
  buffer_.erase(0, std::exchange(at_, 0));
  const std::size_t had = buffer_.size();
  too_long_ = had > kMaxRowBytes;
  // Doubling keeps the time for a long row linear, though it is split anew each time.
  while (!too_long_ && buffer_.size() <= std::min(2 * had, kMaxRowBytes) && rest_->read(buffer_)) {
  }
  if (buffer_.size() == had) rest_ = nullptr;
  text_ = buffer_;
  return true;
}

std::size_t Splitter::split() {
  cells_.clear();
  if (!unquoted_.empty()) unquoted_.clear();
  problem_ = nullptr;
  breaks_ = 0;
  const char* const text = text_.data();
  const std::size_t size = text_.size();
  const char delimiter = dialect_.delimiter;
  for (std::size_t at = at_;; ++at) {
    while (at < size && text[at] == ' ') ++at;
    if (dialect_.quotes && at < size && text[at] == '"') {
      at = take_quoted(at);
      while (at < size && text[at] == ' ') ++at;
      if (at < size && text[at] != delimiter && text[at] != '\n') {
        problem_ = "text follows a closing quote; write a quote inside quotes as \"\"";
        return at;
      }
    } else {
      const std::size_t start = at;
      at = find_cell_end(text_, at, delimiter);
      std::size_t stop = at;
      while (stop > start && text[stop - 1] == ' ') --stop;
      cells_.emplace_back(text + start, stop - start);
    }
    if (at == size || text[at] == '\n') return at;
  }
}

std::size_t Splitter::take_quoted(std::size_t open) {
  bool doubled = false;
  std::size_t close = text_.find('"', open + 1);
  for (; close != std::string_view::npos && text_.substr(close, 2) == "\"\""; close = text_.find('"', close + 2)) {
    doubled = true;
  }
  if (close == std::string_view::npos) {
    problem_ = "a quote is never closed";
    return text_.size();
  }
  std::string_view cell = text_.substr(open + 1, close - open - 1);
  breaks_ += std::ranges::count(cell, '\n');
  if (doubled) {
    std::string& plain = unquoted_.emplace_back();
    for (std::size_t i = 0; i < cell.size(); i += cell[i] == '"' ? 2 : 1) plain += cell[i];
    cell = plain;
  }
  cells_.push_back(cell);
  return close + 1;
}

std::string_view trim_blanks(std::string_view text) {
  for (std::size_t before = 0; before != text.size();) {
    before = text.size();
    for (const std::string_view blank : {" ", "\t", "\u00A0"}) {
      if (text.starts_with(blank)) text.remove_prefix(blank.size());
      if (text.ends_with(blank)) text.remove_suffix(blank.size());
    }
  }
  return text;
}

std::string fold_name(std::string_view name) {
  static auto* const unicode = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  name = trim_blanks(name);
  const std::string composed = can_normalize() ? normalize(name, NormalForm::Composed) : std::string(name);
  if (unicode == nullptr) return ascii_lower(composed);
  std::u32string codes = decode_utf8(composed, "a name");
  // Through the capital, which the two small sigmas share.
  for (char32_t& code : codes) code = towlower_l(towupper_l(code, unicode), unicode);
  return encode_utf8(codes);
}

std::vector<std::size_t> Header::find(const std::vector<std::string>& wanted, const std::string& file) const {
  std::vector<std::size_t> positions;
  for (const std::string& name : wanted) {
    const std::string sought = fold_name(name);
    // The very spelling tells apart two names that differ in case.
    const bool exact = std::ranges::count(names, name) == 1;
    const auto count = exact ? 1 : std::ranges::count(folded, sought);
    if (count == 0) fail<IoError>(file, ":", line, ": the header has no column ", quote(name), suggest(name, names));
    if (count > 1) fail<IoError>(file, ":", line, ": the header has ", count, " columns named ", quote(name));
    positions.push_back(exact ? std::ranges::find(names, name) - names.begin()
                              : std::ranges::find(folded, sought) - folded.begin());
  }
  return positions;
}

std::optional<std::string> Header::misfit(Cells cells) const {
  if (cells.size() == names.size()) return std::nullopt;
  const std::size_t width = filled_width(names);
  if (cells.size() >= width && filled_width(cells) <= width) return std::nullopt;
  return c10::str(
      "the row has ", cells.size(), cells.size() == 1 ? " cell" : " cells", ", and the header on line ", line, " has ",
      width, cells.size() > width ? c10::str("; put a cell that holds ", delimiter_name(delimiter), " in quotes") : "");
}

std::optional<Header> find_header(std::string_view text, std::optional<char> delimiter,
                                  const std::function<int64_t(const std::vector<std::string>&)>& score) {
  std::optional<Header> best;
  std::tuple<int64_t, int64_t, std::size_t> best_rank;
  for (const char tried : delimiter ? std::string(1, *delimiter) : "\t;,") {
    Splitter rows(text, {tried});
    for (int64_t above = 0; above < kMaxRowsAboveHeader && rows.next(); ++above) {
      if (rows.problem() != nullptr) continue;
      Header header{tried, rows.line(), rows.offset()};
      for (const std::string_view cell : rows.cells()) {
        header.names.emplace_back(trim_blanks(cell));
        header.folded.push_back(fold_name(cell));
      }
      const std::tuple rank(score(header.folded), -header.line, header.names.size());
      if (best && rank <= best_rank) continue;
      best = std::move(header);
      best_rank = rank;
    }
  }
  return best;
}

std::optional<Header> find_header(std::string_view text, std::optional<char> delimiter,
                                  const std::vector<std::string>& wanted) {
  std::set<std::string> sought;
  for (const std::string& name : wanted) sought.insert(fold_name(name));
  return find_header(text, delimiter, [&](const std::vector<std::string>& names) {
    return std::ranges::count_if(std::set(names.begin(), names.end()),
                                 [&](const std::string& name) { return sought.contains(name); });
  });
}

void append_cell(std::string& row, std::string_view cell, char delimiter) {
  const auto is_special = [&](char letter) { return letter == delimiter || letter == '"' || letter == '\n'; };
  if (std::ranges::none_of(cell, is_special) && !cell.starts_with(' ') && !cell.ends_with(' ')) {
    row += cell;
    return;
  }
  row += '"';
  for (const char letter : cell) row.append(letter == '"' ? 2 : 1, letter);
  row += '"';
}

}  // namespace tensordict::detail
