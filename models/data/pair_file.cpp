#include <tensordict/core/support/message.h>
#include <tensordict/core/support/text.h>
#include <tensordict/models/data/pair_file.h>
#include <tensordict/models/data/sources.h>
#include <tensordict/models/support/encoding.h>

#include <array>

namespace tensordict::detail {
namespace {

/// What a first line such as "sep=;", which Excel understands, says.
std::optional<char> declared_delimiter(std::string_view text) {
  return text.size() > 5 && text.starts_with("sep=") && text[5] == '\n' ? std::optional(text[4]) : std::nullopt;
}

/// Whether the quotes in tab-separated text are a program's rather than the author's: they stand only at both ends of
/// a field and doubled inside it, and either some are doubled, as a spreadsheet does, or every field has them.
bool is_quoted_by_a_program(std::string_view text) {
  bool all_quoted = true;
  bool some_doubled = false;
  for (std::size_t start = 0, stop = 0; start < text.size(); start = stop + 1) {
    stop = std::min(text.find_first_of("\t\n", start), text.size());
    std::string_view field = text.substr(start, stop - start);
    const bool quoted = field.size() > 1 && field.starts_with('"') && field.ends_with('"');
    if (quoted) field = field.substr(1, field.size() - 2);
    if (!quoted && !field.empty()) all_quoted = false;
    for (std::size_t at = field.find('"'); at != std::string_view::npos; at = field.find('"', at + 2)) {
      if (!quoted || field.substr(at, 2) != "\"\"") return false;
      some_doubled = true;
    }
  }
  return all_quoted || some_doubled;
}

/// The text read with one delimiter, as far as that works.
class Reading {
 public:
  Reading(std::string_view text, char delimiter)
      : text_(text), delimiter_(delimiter), quotes_(delimiter != '\t' || is_quoted_by_a_program(text)) {
    if (declared_delimiter(text)) {
      at_ = text.find('\n') + 1;
      ++next_line_;
    }
    while (at_ < text_.size() && problem.empty()) read_record();
  }

  std::vector<Pair> pairs;
  std::string problem;
  int64_t line = 0;  // where the last record starts

 private:
  void read_record() {
    line = next_line_;
    std::vector<std::string> fields{read_field()};
    while (problem.empty() && at_ < text_.size() && text_[at_] == delimiter_) {
      ++at_;
      fields.push_back(read_field());
    }
    ++at_;
    ++next_line_;
    const auto is_blank = [](const std::string& field) { return field.find_first_not_of(" \t") == std::string::npos; };
    if (!problem.empty() || std::ranges::all_of(fields, is_blank)) return;
    while (fields.size() > 2 && fields.back().empty()) fields.pop_back();  // Spreadsheets pad their rows.
    if (fields.size() != 2) {
      problem = c10::str("expected a source and a target separated by ", name(), ", but found ", fields.size(),
                         fields.size() == 1 ? " column" : " columns");
    } else if (fields[0].empty() || fields[1].empty()) {
      problem = fields[0].empty() ? "the source is empty" : "the target is empty";
    } else {
      pairs.push_back({std::move(fields[0]), std::move(fields[1]), line});
    }
  }

  std::string read_field() {
    const std::array ends{delimiter_, '\n'};
    const auto end_from = [&](std::size_t from) {
      return std::min(text_.find_first_of(std::string_view(ends.data(), ends.size()), from), text_.size());
    };
    skip_spaces();
    if (!quotes_ || at_ >= text_.size() || text_[at_] != '"') {
      const std::size_t start = std::exchange(at_, end_from(at_));
      const std::string_view field = text_.substr(start, at_ - start);
      return std::string(field.substr(0, field.find_last_not_of(' ') + 1));
    }
    std::string field;
    for (++at_; at_ < text_.size(); ++at_) {
      if (text_[at_] == '"' && text_.substr(++at_, 1) != "\"") {
        skip_spaces();
        if (at_ != end_from(at_)) problem = "text follows a closing quote; write a quote inside quotes as \"\"";
        return field;
      }
      if (text_[at_] == '\n') ++next_line_;
      field += text_[at_];
    }
    problem = "a quote is never closed";
    return field;
  }

  void skip_spaces() { at_ = std::min(text_.find_first_not_of(' ', at_), text_.size()); }

  const char* name() const { return delimiter_ == '\t' ? "a tab" : delimiter_ == ',' ? "a comma" : "a semicolon"; }

  std::string_view text_;
  char delimiter_;
  bool quotes_;
  std::size_t at_ = 0;
  int64_t next_line_ = 1;
};

/// Whether a header's two names are the usual ones for a source and a target, in that order.
bool names_columns(const std::string& source, const std::string& target) {
  constexpr auto kSources = std::to_array<std::string_view>({"source", "src", "input", "question", "prompt", "text"});
  constexpr auto kTargets = std::to_array<std::string_view>(
      {"target", "tgt", "trg", "output", "answer", "completion", "response", "label", "translation"});
  return std::ranges::count(kSources, ascii_lower(source)) > 0 && std::ranges::count(kTargets, ascii_lower(target)) > 0;
}

Reading choose_reading(std::string_view text, const std::string& file, std::optional<char> delimiter) {
  if (delimiter) return {text, *delimiter};
  Reading tabs(text, '\t');
  // A file that starts with a tab-separated line is never taken for CSV because a later line is faulty.
  if (tabs.problem.empty() || !tabs.pairs.empty()) return tabs;
  Reading commas(text, ',');
  Reading semicolons(text, ';');
  if (commas.problem.empty() && semicolons.problem.empty() && !commas.pairs.empty() && !semicolons.pairs.empty()) {
    fail<IoError>(file, ":", commas.pairs[0].line, ": every line splits in two at a comma and at a semicolon; ",
                  "choose with data.delimiter=comma or data.delimiter=semicolon");
  }
  Reading& best = semicolons.pairs.size() > commas.pairs.size() || semicolons.problem.empty() ? semicolons : commas;
  if (commas.problem.empty()) return commas;
  if (!best.pairs.empty()) return std::move(best);
  // Not even the first line reads: report the fault under the first delimiter that the text has.
  const std::size_t first = text.find_first_of("\t,;");
  return {text, first == std::string_view::npos ? '\t' : text[first]};
}

}  // namespace

std::vector<Pair> read_pairs(const std::filesystem::path& path, const PairFormat& format) {
  const std::string text = read_text_file(path, kMaxTextBytes);
  Reading reading = choose_reading(text, path.string(), format.delimiter ? format.delimiter : declared_delimiter(text));
  if (!reading.problem.empty()) fail<IoError>(path.string(), ":", reading.line, ": ", reading.problem);
  std::vector<Pair>& pairs = reading.pairs;
  if (!pairs.empty() && format.header.value_or(true)) {
    const bool swapped = names_columns(pairs[0].target, pairs[0].source);
    if (format.header || swapped || names_columns(pairs[0].source, pairs[0].target)) pairs.erase(pairs.begin());
    for (Pair& pair : pairs) {
      if (swapped) pair.source.swap(pair.target);
    }
  }
  if (pairs.empty()) fail<IoError>(path.string(), ": the file has no source and target lines");
  return std::move(pairs);
}

}  // namespace tensordict::detail
