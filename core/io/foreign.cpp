#include <tensordict/core/io/foreign.h>
#include <tensordict/core/support/message.h>
#include <tensordict/core/support/text.h>

#include <array>

namespace tensordict::detail {
namespace {

struct ForeignFormat {
  std::string_view endings;  // each followed by a space
  std::string_view magic;
  const char* what;
  const char* remedy;
};

constexpr std::string_view kZipMagic = "PK\3\4";
constexpr const char* kSaveSheet = "save the sheet as \"CSV UTF-8\", and give that file";
constexpr const char* kConvertIt = "convert it to a .csv or an .npz file";
constexpr const char* kUnpackIt = "unpack it first";

constexpr auto kForeignFormats = std::to_array<ForeignFormat>({
    {".xlsx .xlsm .xlsb .ods .numbers ", kZipMagic, "a spreadsheet's workbook", kSaveSheet},
    {".xls ", "\xD0\xCF\x11\xE0", "a spreadsheet's workbook", kSaveSheet},
    {".docx .odt ", kZipMagic, "a word processor's document", "save it as plain text in UTF-8"},
    {".parquet ", "PAR1\x15", "a Parquet file", kConvertIt},
    {".feather .arrow ", {"ARROW1\0", 7}, "an Arrow file", kConvertIt},
    {".h5 .hdf5 ", "\x89HDF", "an HDF5 file", kConvertIt},
    {".zip ", kZipMagic, "a zip archive", kUnpackIt},
    {".gz ", "\x1F\x8B", "a gzip archive", kUnpackIt},
});

bool has_name_of(const std::filesystem::path& file, const ForeignFormat& format) {
  const std::string ending = ascii_lower(file.extension().string());
  return !ending.empty() && format.endings.find(ending + ' ') != std::string_view::npos;
}

}  // namespace

void refuse_foreign_file(const std::filesystem::path& file, std::string_view start) {
  for (const ForeignFormat& format : kForeignFormats) {
    if (!start.starts_with(format.magic) || (format.magic == kZipMagic && !has_name_of(file, format))) continue;
    fail<IoError>(file.string(), " is ", format.what, ", which is not read; ", format.remedy);
  }
}

void refuse_foreign_name(const std::filesystem::path& file) {
  for (const ForeignFormat& format : kForeignFormats) {
    if (!has_name_of(file, format)) continue;
    fail<IoError>("cannot write ", file.string(), " as ", format.what,
                  "; end the name in .csv, which spreadsheets open, or in .npz or .safetensors");
  }
}

}  // namespace tensordict::detail
