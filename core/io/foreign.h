#pragma once

// Files of other programs that people give in place of a table or a stored tensordict.

#include <filesystem>
#include <string_view>

namespace tensordict::detail {

/// Throws an IoError that says what to do, if a file that begins with `start` is a workbook, a compressed file or the
/// like. A workbook is a zip archive, which only its name tells from others.
void refuse_foreign_file(const std::filesystem::path& file, std::string_view start);

/// The same for a file that is to be written, if its name promises such a format.
void refuse_foreign_name(const std::filesystem::path& file);

}  // namespace tensordict::detail
