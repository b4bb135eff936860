#pragma once

// Reads bracketed trees, such as (3 (2 a) (4 film)), from a text or from the cells of a table.

#include <tensordict/models/data/table/format.h>

#include <filesystem>
#include <unordered_map>

namespace tensordict::detail {

struct BracketFormat {
  /// What the first word of a bracket is: its label, its token, or a child like the others.
  enum class Head : std::uint8_t { Label, Token, None };

  Head head = Head::Label;
  std::string tree_column = "tree";
  std::string label_column = "label";  // read if the table has it and the name is not empty
  bool needs_label_column = false;
  TableFormat table{};  // for its delimiter and encoding
};

/// Distinct words, numbered as they first appear.
class Words {
 public:
  static constexpr int64_t kNone = -1;

  int64_t add(std::string_view word, int64_t line);
  int64_t size() const { return std::ssize(texts_); }
  const std::string& text(int64_t number) const { return texts_[number]; }
  int64_t first_line(int64_t number) const { return lines_[number]; }

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  std::vector<std::string> texts_;
  std::vector<int64_t> lines_;
  std::unordered_map<std::string, int64_t, Hash, std::equal_to<>> numbers_;
};

/// The nodes of a file: tree by tree, and in each tree in the order of the text.
struct Treebank {
  std::string file;
  std::vector<int64_t> parents{};
  std::vector<int64_t> word_of{};   // for each node, a number in `words`, or none
  std::vector<int64_t> label_of{};  // the same in `labels`
  Words words{};
  Words labels{};
  std::vector<int64_t> roots{};
  std::vector<int64_t> lines{};  // where each tree begins
  bool is_table = false;
  bool has_label_column = false;
};

/// Throws IoError, naming the file and the line, for what is no tree, and if there is none.
Treebank read_treebank(const std::filesystem::path& path, const BracketFormat& format);

}  // namespace tensordict::detail
