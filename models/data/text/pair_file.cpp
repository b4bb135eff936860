#include <tensordict/core/support/message.h>
#include <tensordict/models/config/node.h>
#include <tensordict/models/config/support/encoding.h>
#include <tensordict/models/data/sources.h>
#include <tensordict/models/data/table/csv.h>
#include <tensordict/models/data/text/pair_file.h>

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

Dialect pair_dialect(std::string_view text, char delimiter) {
  return {delimiter, delimiter != '\t' || is_quoted_by_a_program(text)};
}

int64_t count_filled(Cells cells) { return std::ssize(cells) - std::ranges::count(cells, std::string_view()); }

/// The pairs of a text, as far as it can be read in one way.
class Reading {
 public:
  /// The rows under `header`, of which `places` are the source and the target.
  Reading(std::string_view text, const Header& header, const std::vector<std::size_t>& places)
      : delimiter(header.delimiter) {
    text.remove_prefix(header.offset);
    Splitter rows(text, pair_dialect(text, header.delimiter), header.line);
    rows.next();
    while (advance(rows)) {
      problem = header.misfit(rows.cells()).value_or("");
      if (problem.empty()) take(rows.cells(), places);
    }
  }

  /// Every row, but for a title if `format` says that a header follows it.
  Reading(std::string_view text, char delimiter, const PairFormat& format) : delimiter(delimiter) {
    const bool declared = declared_delimiter(text).has_value();
    Splitter rows(text.substr(declared ? text.find('\n') + 1 : 0), pair_dialect(text, delimiter), declared ? 2 : 1);
    const std::vector<std::size_t> places = format.places.empty() ? std::vector<std::size_t>{0, 1} : format.places;
    const std::size_t needed = std::ranges::max(places) + 1;
    while (advance(rows)) {
      Cells cells = rows.cells();
      if (pairs.empty() && format.header == true && count_filled(cells) < 2) {
        title_ = true;
        continue;
      }
      while (cells.size() > needed && cells.back().empty()) cells = cells.first(cells.size() - 1);  // padding
      if (cells.size() == needed || (cells.size() > needed && !format.places.empty())) {
        take(cells, places);
      } else {
        problem =
            c10::str("expected ", format.places.empty() ? "a source and a target" : c10::str(needed, " columns"),
                     " separated by ", delimiter_name(delimiter), ", but found ", cells.size(),
                     cells.size() == 1 ? " column" : " columns",
                     cells.size() > needed ? "; data.columns picks two by name or by number"
                     : pairs.empty() ? "; if it is a title above a header, name two of its columns with data.columns"
                                     : "");
      }
    }
    // Under a delimiter that the text lacks, every row looks like a title.
    if (title_ && pairs.empty() && problem.empty()) problem = "no row has a source and a target";
  }

  char delimiter;
  std::vector<Pair> pairs;
  std::string problem;
  int64_t line = 0;  // where the last row starts

 private:
  bool advance(Splitter& rows) {
    if (!problem.empty() || !rows.next()) return false;
    line = rows.line();
    if (rows.problem() != nullptr) problem = rows.problem();
    return problem.empty();
  }

  void take(Cells cells, const std::vector<std::size_t>& places) {
    const std::string_view source = cells[places[0]];
    const std::string_view target = cells[places[1]];
    if (source.empty() || target.empty()) {
      problem = source.empty() ? "the source is empty" : "the target is empty";
    } else {
      pairs.push_back({std::string(source), std::string(target), line});
    }
  }

  bool title_ = false;
};

/// Where the usual names for a source and for a target are, if a row has one of each.
std::optional<std::vector<std::size_t>> usual_places(const std::vector<std::string>& names) {
  static const std::array<std::vector<std::string_view>, 2> kUsual{
      {{"source", "src", "input", "question", "prompt", "text"},
       {"target", "tgt", "trg", "output", "answer", "completion", "response", "label", "translation"}}};
  std::vector<std::size_t> places;
  for (const auto& usual : kUsual) {
    const auto is_usual = [&](const std::string& name) { return std::ranges::count(usual, name) > 0; };
    if (std::ranges::count_if(names, is_usual) != 1) return std::nullopt;
    places.push_back(std::ranges::find_if(names, is_usual) - names.begin());
  }
  return places;
}

/// With the delimiter that splits every line.
Reading guess_reading(std::string_view text, const std::string& file, const PairFormat& format) {
  Reading tabs(text, '\t', format);
  // A file that starts with a tab-separated line is never taken for CSV because a later line is faulty.
  if (tabs.problem.empty() || !tabs.pairs.empty()) return tabs;
  Reading commas(text, ',', format);
  Reading semicolons(text, ';', format);
  if (commas.problem.empty() && semicolons.problem.empty() && !commas.pairs.empty() && !semicolons.pairs.empty()) {
    fail<IoError>(file, ":", commas.pairs[0].line, ": every line splits in two at a comma and at a semicolon; ",
                  "choose with data.delimiter=comma or data.delimiter=semicolon");
  }
  if (commas.problem.empty()) return commas;
  if (semicolons.problem.empty() || semicolons.pairs.size() > commas.pairs.size()) return semicolons;
  if (!commas.pairs.empty()) return commas;
  // Not even the first line reads: report the fault under the first delimiter that the text has.
  const std::size_t first = text.find_first_of("\t,;");
  return {text, first == std::string_view::npos ? '\t' : text[first], format};
}

/// Whether a row of usual names is a header, given the reading that has none. Among pairs, "input" and "output" are
/// one.
bool is_header(const Header& row, const Reading& plain) {
  constexpr std::size_t kTitleRows = 2;  // that may look like pairs
  if (plain.problem.empty()) return !plain.pairs.empty() && plain.pairs[0].line == row.line;
  return plain.pairs.empty() || plain.pairs[0].line == row.line ||
         (plain.line <= row.line && plain.pairs.size() <= kTitleRows);
}

Reading choose_reading(std::string_view text, const std::string& file, const PairFormat& format) {
  const std::optional<char> delimiter =
      format.delimiter != "auto" ? mark_named(format.delimiter) : declared_delimiter(text);
  if (const auto header = format.names.empty() ? std::nullopt : find_header(text, delimiter, format.names)) {
    return {text, *header, header->find(format.names, file)};
  }
  const auto read = [&](const PairFormat& how) {
    return delimiter ? Reading(text, *delimiter, how) : guess_reading(text, file, how);
  };
  // A title is looked for last, since under a wrong delimiter any first rows look like one.
  Reading plain = read({.places = format.places});
  if (format.header == true && !plain.problem.empty() && plain.pairs.empty()) plain = read(format);
  if (format.places.empty() && format.header != false) {
    const auto is_usual = [](const std::vector<std::string>& names) { return usual_places(names) ? 1 : 0; };
    const std::optional<Header> row = find_header(text, plain.problem.empty() ? plain.delimiter : delimiter, is_usual);
    if (row && usual_places(row->folded) && is_header(*row, plain)) {
      plain.pairs = std::vector<Pair>();
      return {text, *row, *usual_places(row->folded)};
    }
  }
  if (format.header == true && !plain.pairs.empty()) plain.pairs.erase(plain.pairs.begin());
  return plain;
}

}  // namespace

Fields pair_format_fields(PairFormat& o) {
  return {Field("columns", "The source's and the target's: two names in the header, or two numbers from 1.")
              .otherwise("the only two"),
          Field("header", o.header, "Whether the first row of two cells or more is one.")
              .otherwise("if it has usual column names"),
          delimiter_field(o.delimiter), encoding_field(o.encoding)};
}

PairFormat read_pair_format(const Config& config) {
  PairFormat format = read_fields(config, pair_format_fields);
  if (!config.has("columns")) return format;
  for (const Config& column : config.child("columns").elements()) {
    const auto name = column.as<std::string>();
    if (ConfigAccess::node(column).quoted || name.find_first_not_of("0123456789") != std::string::npos) {
      format.names.push_back(name);
    } else if (const auto number = column.as<int64_t>(); number > 0) {
      format.places.push_back(number - 1);
    } else {
      column.fail("columns count from 1");
    }
  }
  if (format.names.size() + format.places.size() != 2 || format.names.size() == 1) {
    config.fail("columns", "expected the source's and the target's column: two names, or two numbers from 1");
  }
  if (!format.names.empty() && format.header == false) {
    config.fail("columns", "a file without a header has no names; give two numbers from 1");
  }
  return format;
}

std::vector<Pair> read_pairs(const std::filesystem::path& path, const PairFormat& format) {
  const std::string text = read_text_file(path, kMaxTextBytes, format.encoding);
  Reading reading = choose_reading(text, path.string(), format);
  if (!reading.problem.empty()) fail<IoError>(path.string(), ":", reading.line, ": ", reading.problem);
  if (reading.pairs.empty()) fail<IoError>(path.string(), ": the file has no pairs: no source and target lines");
  return std::move(reading.pairs);
}

}  // namespace tensordict::detail
