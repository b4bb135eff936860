#include <tensordict/core/index/row_kernel.h>
#include <tensordict/core/io/json.h>
#include <tensordict/core/io/utf32.h>
#include <tensordict/core/support/memory.h>

#include <ATen/ops/zeros.h>
#include <c10/util/accumulate.h>

#include <bit>

namespace tensordict::detail {
namespace {

bool starts_character(char byte) { return (static_cast<unsigned char>(byte) & 0xC0) != 0x80; }

void append_character(std::string& text, std::int32_t code) {
  if (code < 0 || code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF)) code = 0xFFFD;
  const int more = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  text += static_cast<char>((more == 0 ? 0 : 0xFF80 >> more) | code >> 6 * more);
  for (int i = more - 1; i >= 0; --i) text += static_cast<char>(0x80 | (code >> 6 * i & 0x3F));
}

}  // namespace

at::Tensor to_utf32(const at::Tensor& texts, const std::string& owner) {
  const std::vector<std::string> strings = read_texts(texts);
  int64_t width = 1;
  for (const std::string& text : strings) {
    if (text.ends_with('\0')) fail<IoError>(owner, " has a text that ends in a zero byte, which NumPy drops");
    if (repair_utf8(text) != text) fail<IoError>(owner, " has a text that is not valid UTF-8");
    width = std::max<int64_t>(width, std::ranges::count_if(text, starts_character));
  }
  const double bytes = sizeof(std::int32_t) * static_cast<double>(width) * static_cast<double>(strings.size());
  if (bytes >= kBytesWorthChecking) check_memory(bytes, owner + ", with each text as wide as the longest,");
  at::Tensor codes = at::zeros(concat(texts.sizes(), {width}), at::kInt);
  auto* const first = codes.mutable_data_ptr<std::int32_t>();
  for (int64_t row = 0; row < std::ssize(strings); ++row) {
    int64_t place = row * width - 1;
    for (const char letter : strings[row]) {
      const auto byte = static_cast<unsigned char>(letter);
      if (starts_character(letter)) ++place;
      first[place] = first[place] << 6 | (byte & 0x7F >> std::countl_one(byte));
    }
  }
  return codes;
}

at::Tensor from_utf32(const at::Tensor& codes) {
  const at::Tensor raw = as_raw(codes);
  const at::IntArrayRef sizes = raw.sizes().slice(0, raw.dim() - 1);
  const int64_t width = raw.size(-1);
  std::vector<std::string> strings(c10::multiply_integers(sizes));
  const auto* next = raw.const_data_ptr<std::int32_t>();
  for (std::string& text : strings) {
    for (int64_t i = 0; i < width; ++i) append_character(text, *next++);
    text.erase(text.find_last_not_of('\0') + 1);
    text.shrink_to_fit();
  }
  return make_texts(to_cells(std::move(strings)), sizes);
}

}  // namespace tensordict::detail
