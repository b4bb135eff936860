#pragma once

// Splits text into rows of cells, for pairs and for tables.

#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace tensordict::detail {

class TextReader;

/// The longest row of a file that is read block by block.
constexpr std::size_t kMaxRowBytes = std::size_t{16} << 20;

using Cells = std::span<const std::string_view>;

struct Dialect {
  char delimiter = ',';
  bool quotes = true;  // whether a cell that starts with a quote is enclosed, as spreadsheets write it
};

/// "a tab", "a comma" or "a semicolon".
const char* delimiter_name(char delimiter);

class Splitter {
 public:
  /// Views `text`, which starts on `first_line`. With a `rest`, the text goes on with what that reads.
  Splitter(std::string_view text, Dialect dialect, int64_t first_line = 1, TextReader* rest = nullptr);
  Splitter(const Splitter&) = delete;
  Splitter& operator=(const Splitter&) = delete;

  /// Goes to the next row that is not blank; false at the end. After a row with a problem, that is on the next line.
  bool next();

  /// Without the spaces and quotes around each. Valid until `next`.
  Cells cells() const { return cells_; }
  /// Why the row cannot be split; null if it can.
  const char* problem() const { return problem_; }
  /// Where the row starts.
  int64_t line() const { return line_; }
  /// How many blank rows `next` passed over.
  int64_t blanks() const { return blanks_; }
  /// Where it starts in bytes, if there is no `rest`.
  std::size_t offset() const { return offset_; }

 private:
  /// Splits the row at `at_`, and returns where it ends.
  std::size_t split();
  /// Takes the cell whose opening quote is at `open`, and returns the place after its closing one.
  std::size_t take_quoted(std::size_t open);
  /// False if the text is as it was.
  bool refill();

  std::string_view text_;
  Dialect dialect_;
  TextReader* rest_;
  std::string buffer_;
  std::size_t at_ = 0;
  std::size_t offset_ = 0;
  int64_t line_ = 0;
  int64_t next_line_;
  int64_t blanks_ = 0;
  int64_t breaks_ = 0;  // inside the row's cells
  bool too_long_ = false;
  const char* problem_ = nullptr;
  std::vector<std::string_view> cells_;
  std::deque<std::string> unquoted_;  // the cells that had doubled quotes
};

/// `text` without spaces, tabs and no-break spaces at its ends.
std::string_view trim_blanks(std::string_view text);
/// Equal for names that differ only in case, in outer spaces and in how their accents are composed.
std::string fold_name(std::string_view name);

struct Header {
  char delimiter = ',';
  int64_t line = 0;
  std::size_t offset = 0;
  std::vector<std::string> names{};
  std::vector<std::string> folded{};

  /// The position of each of `wanted`. Throws IoError, naming `file` and the line, unless each is there once.
  std::vector<std::size_t> find(const std::vector<std::string>& wanted, const std::string& file) const;
  /// Why a row does not fit this header; nothing if it does. Empty cells at the end of either do not count.
  std::optional<std::string> misfit(Cells cells) const;
};

/// The first row that scores highest among the first 100, under `delimiter` or else under a tab, a semicolon or a
/// comma. `score` is given its folded names. Nothing if the text has no rows.
std::optional<Header> find_header(std::string_view text, std::optional<char> delimiter,
                                  const std::function<int64_t(const std::vector<std::string>&)>& score);
/// The first row that has the most of `wanted`.
std::optional<Header> find_header(std::string_view text, std::optional<char> delimiter,
                                  const std::vector<std::string>& wanted);

/// Appends `cell`, in quotes if it needs them.
void append_cell(std::string& row, std::string_view cell, char delimiter);

}  // namespace tensordict::detail
