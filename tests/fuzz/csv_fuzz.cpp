#include <tensordict/models/config/document.h>
#include <tensordict/models/data/sources.h>
#include <tensordict/models/data/table/csv.h>
#include <tensordict/models/data/text/pair_file.h>

#include <algorithm>
#include <array>

#include "support/files.h"

using namespace tensordict::detail;

namespace {

/// Each row that splits must come back unchanged from what the writer makes of it.
void check_splitter(std::string_view text, char delimiter) {
  for (Splitter rows(text, {delimiter}); rows.next();) {
    if (rows.problem() != nullptr) continue;
    std::string written;
    for (const std::string_view cell : rows.cells()) {
      append_cell(written, cell, delimiter);
      written += delimiter;
    }
    written.back() = '\n';
    Splitter again(written, {delimiter});
    if (!again.next() || again.problem() != nullptr || !std::ranges::equal(again.cells(), rows.cells())) {
      __builtin_trap();
    }
  }
}

void read_as_pairs(const std::filesystem::path& file, unsigned choice) {
  const std::array<PairFormat, 5> formats{
      {{}, {.header = true}, {.names = {"a", "b"}}, {.places = {2, 0}}, {.encoding = "windows-1252"}}};
  if (read_pairs(file, formats[choice % formats.size()]).empty()) __builtin_trap();
}

void read_as_table(const std::filesystem::path& file, unsigned choice) {
  constexpr std::array kFields{"", "missing: drop", "missing: mean, categories: [c]",
                               "missing: drop, windows: {x: [-1, 0], y: [1, 2]}, group: c, validation: 0.5"};
  const std::string yaml =
      std::string("{path: fuzz.csv, columns: {x: [a, b], y: c}, ") + kFields[choice % kFields.size()] + "}";
  const auto source = make_table_data({parse_config(yaml, file)});
  const tensordict::TensorDict held_out = source->validation(0, source->validation_size());
  if (!held_out.get("x").isfinite().all().item<bool>()) __builtin_trap();
}

}  // namespace

// The first byte chooses the options, and whether the rest follows a header.
extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  static const tensordict::testing::TempDir dir;
  if (size == 0) return 0;
  const auto choice = static_cast<unsigned char>(data[0]);
  const std::string_view text(data + 1, size - 1);
  for (const char delimiter : {',', ';', '\t'}) check_splitter(text, delimiter);
  const std::string header = std::array{"", "", "a,b,c\n", "a;b;c\n"}[choice / 64];
  const std::filesystem::path file = dir.write("fuzz.csv", header + std::string(text));
  for (const auto read : {read_as_pairs, read_as_table}) {
    try {
      read(file, choice);
    } catch (const tensordict::Error&) {  // NOLINT(bugprone-empty-catch): a refusal is a right result.
    }
  }
  return 0;
}
