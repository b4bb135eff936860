#include <tensordict/core/support/message.h>
#include <tensordict/core/support/text.h>
#include <tensordict/models/config/support/encoding.h>
#include <tensordict/models/data/forests/brackets.h>
#include <tensordict/models/data/sources.h>
#include <tensordict/models/data/table/csv.h>

#include <algorithm>

namespace tensordict::detail {
namespace {

using Head = BracketFormat::Head;

constexpr std::string_view kSpaces = " \t\n\r\f\v";

bool ends_word(char letter) {
  return letter == '(' || letter == ')' || letter == ' ' || (letter >= '\t' && letter <= '\r');
}

/// Takes the text of trees piece by piece. The open brackets are a list, so no depth exhausts the stack.
class TreeParser {
 public:
  TreeParser(Treebank& bank, Head head) : bank_(&bank), head_(head) {}

  bool is_open() const { return !open_.empty(); }

  /// `text` is on one line or in one cell, and at most one tree begins or goes on in it.
  void read(std::string_view text, int64_t line) {
    line_ = line;
    bool has_tree = is_open();
    for (std::size_t at = 0; at < text.size(); ++at) {
      if (text[at] == '(') {
        if (!is_open() && std::exchange(has_tree, true)) {
          fail_on(line, "a bracket opens after the tree has ended; a \")\" comes too early, or two trees share a line");
        }
        open();
      } else if (text[at] == ')') {
        close();
      } else if (!ends_word(text[at])) {
        const auto length = static_cast<std::size_t>(std::ranges::find_if(text.substr(at), ends_word) - &text[at]);
        if (const std::string_view word = trim_blanks(text.substr(at, length)); !word.empty()) take(word);
        at += length - 1;
      }
    }
  }

  /// A tree of one node.
  void read_word(std::string_view word, int64_t line) {
    line_ = line;
    bank_->word_of[add_node()] = bank_->words.add(word, line);
  }

  void check_closed() const {
    if (!is_open()) return;
    fail_on(bank_->lines.back(), c10::str("the tree that begins here lacks ", open_.size(), " \")\""));
  }

  [[noreturn]] void fail_on(int64_t line, const std::string& message) const {
    fail<IoError>(bank_->file, ":", line, ": ", message);
  }

 private:
  struct Bracket {
    int64_t row;
    bool has_head = false;
    int64_t words = 0;  // these two count its children
    int64_t brackets = 0;
  };

  int64_t add_node() {
    const int64_t row = std::ssize(bank_->parents);
    if (!is_open()) {
      bank_->roots.push_back(row);
      bank_->lines.push_back(line_);
    }
    bank_->parents.push_back(is_open() ? open_.back().row : -1);
    bank_->word_of.push_back(Words::kNone);
    bank_->label_of.push_back(Words::kNone);
    return row;
  }

  /// The row is the last, or a root with one child.
  void remove_node(int64_t row) {
    for (auto* column : {&bank_->parents, &bank_->word_of, &bank_->label_of}) column->erase(column->begin() + row);
    for (int64_t& parent : std::span(bank_->parents).subspan(row)) parent = parent == row ? -1 : parent - 1;
  }

  void open() {
    if (is_open()) ++open_.back().brackets;
    open_.push_back({add_node()});
  }

  void take(std::string_view word) {
    if (!is_open()) {
      fail_on(line_, quote(word) + " is outside all brackets. If the file is a table, it needs a header with the " +
                         "names that data.columns gives, by default \"tree\" and \"label\"");
    }
    Bracket& bracket = open_.back();
    const bool is_head = head_ != Head::None && !bracket.has_head && bracket.words + bracket.brackets == 0;
    if (is_head && head_ == Head::Label) {
      if (word != "_" && word != "?") bank_->label_of[bracket.row] = bank_->labels.add(word, line_);
    } else {
      const int64_t row = is_head ? bracket.row : add_node();
      bank_->word_of[row] = bank_->words.add(word, line_);
    }
    bracket.has_head = bracket.has_head || is_head;
    bracket.words += is_head ? 0 : 1;
  }

  void close() {
    if (!is_open()) fail_on(line_, "a \")\" closes no bracket");
    const Bracket bracket = open_.back();
    open_.pop_back();
    if (head_ == Head::Label && bracket.words == 1 && bracket.brackets == 0) {
      bank_->word_of[bracket.row] = bank_->word_of.back();
      remove_node(bracket.row + 1);
    }
    // The Penn Treebank wraps each tree in a bracket of its own.
    if (!is_open() && head_ != Head::None && !bracket.has_head && bracket.words == 0 && bracket.brackets == 1) {
      remove_node(bracket.row);
    }
  }

  Treebank* bank_;
  Head head_;
  std::vector<Bracket> open_;
  int64_t line_ = 0;
};

/// Whether a line between trees is for people: a comment, the Penn Treebank's notice or, before all trees, a title.
bool is_remark(std::string_view text, bool is_at_top) {
  text = trim_blanks(text);
  return text.starts_with('#') || text.starts_with(';') || text.starts_with("*x*") ||
         (is_at_top && text.find_first_of("()") == std::string_view::npos);
}

void read_tree_lines(std::string_view text, Head head, Treebank& bank) {
  TreeParser parser(bank, head);
  std::vector<int64_t> unindented;  // where the trees begin that go on with a bracket at the start of a line
  for (int64_t line = 1; !text.empty(); ++line) {
    std::string_view row = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(row.size() + 1, text.size()));
    // Files that were joined keep their byte-order marks.
    if (constexpr std::string_view kMark = "\uFEFF"; row.starts_with(kMark)) row.remove_prefix(kMark.size());
    if (!parser.is_open() && is_remark(row, bank.roots.empty())) continue;
    if (parser.is_open() && row.starts_with('(') && (unindented.empty() || unindented.back() != bank.lines.back())) {
      unindented.push_back(bank.lines.back());
    }
    parser.read(row, line);
  }
  // A bracket too few in one tree and one too many in a later tree would otherwise join all between them.
  if (!unindented.empty() && 2 * unindented.size() <= bank.roots.size()) {
    parser.fail_on(unindented[0], "the tree that begins here lacks a \")\", or its further lines are not indented");
  }
  parser.check_closed();
}

void read_tree_cells(std::string_view text, const Header& header, const BracketFormat& format, Treebank& bank) {
  const bool is_there = std::ranges::count(header.folded, fold_name(format.label_column)) > 0;
  bank.has_label_column = !format.label_column.empty() && (format.needs_label_column || is_there);
  const std::size_t tree_place = header.find({format.tree_column}, bank.file)[0];
  const std::size_t label_place = bank.has_label_column ? header.find({format.label_column}, bank.file)[0] : 0;
  TreeParser parser(bank, format.head);
  Splitter rows(text.substr(header.offset), {header.delimiter}, header.line);
  for (rows.next(); rows.next();) {
    if (rows.problem() != nullptr) parser.fail_on(rows.line(), rows.problem());
    if (const auto misfit = header.misfit(rows.cells())) parser.fail_on(rows.line(), *misfit);
    if (std::ranges::equal(rows.cells(), header.names)) {
      parser.fail_on(rows.line(), "the header is repeated here; delete this row");
    }
    const auto cell = [&](std::size_t place) {
      const std::string_view content = trim_blanks(rows.cells()[place]);
      if (content.find_first_not_of(kSpaces) != std::string_view::npos) return content;
      parser.fail_on(rows.line(), "the column " + quote(header.names[place]) + " is empty");
    };
    if (const std::string_view tree = cell(tree_place); std::ranges::none_of(tree, ends_word)) {
      parser.read_word(tree, rows.line());
    } else {
      parser.read(tree, rows.line());
      parser.check_closed();
    }
    if (bank.has_label_column) bank.label_of[bank.roots.back()] = bank.labels.add(cell(label_place), rows.line());
  }
}

/// Nothing if the text is no table, but trees alone.
std::optional<Header> header_of_trees(std::string_view text, const std::filesystem::path& path,
                                      const BracketFormat& format) {
  constexpr std::size_t kStartBytes = std::size_t{1} << 20;
  if (text.size() > kStartBytes) text = text.substr(0, text.rfind('\n', kStartBytes) + 1);
  std::vector<std::string> wanted{format.tree_column};
  if (!format.label_column.empty()) wanted.push_back(format.label_column);
  const std::size_t first = text.find_first_not_of(kSpaces);
  if (first == std::string_view::npos || text[first] == '(') return std::nullopt;
  std::optional<Header> header = find_header(text, mark_named(format.table.delimiter), wanted);
  if (!header) return std::nullopt;
  const auto is_there = [&](const std::string& name) {
    return std::ranges::count(header->folded, fold_name(name)) > 0;
  };
  const bool has_cells = header->names.size() > 1 || ascii_lower(path.extension().string()) == ".csv";
  return has_cells && std::ranges::any_of(wanted, is_there) ? header : std::nullopt;
}

}  // namespace

int64_t Words::add(std::string_view word, int64_t line) {
  if (const auto found = numbers_.find(word); found != numbers_.end()) return found->second;
  lines_.push_back(line);
  texts_.emplace_back(word);
  return numbers_[texts_.back()] = size() - 1;
}

Treebank read_treebank(const std::filesystem::path& path, const BracketFormat& format) {
  std::string text;
  for (TextReader reader(path, kMaxTextBytes, format.table.encoding, format.table.encoding_option);
       reader.read(text);) {
  }
  Treebank bank{path.string()};
  const std::optional<Header> header = header_of_trees(text, path, format);
  bank.is_table = header.has_value();
  header ? read_tree_cells(text, *header, format, bank) : read_tree_lines(text, format.head, bank);
  if (bank.roots.empty()) fail<IoError>(bank.file, ": there is no tree in it, such as (3 (2 a) (4 film))");
  return bank;
}

}  // namespace tensordict::detail
