#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace tensordict::detail {

using TableRow = std::vector<std::string>;

/// Lines with the cells in columns. `alignment` has a '<' or a '>' for each column; a row may have fewer cells.
std::string format_table(const std::vector<TableRow>& rows, std::string_view alignment, std::string_view indent = "");

}  // namespace tensordict::detail
