#include <tensordict/core/error.h>
#include <tensordict/models/data/tokenizer/normalize.h>

#ifdef TENSORDICT_HAS_UTF8PROC
#include <utf8proc.h>
#endif

#include <algorithm>
#include <cstdlib>
#include <memory>

namespace tensordict::detail {
namespace {

#ifdef TENSORDICT_HAS_UTF8PROC
constexpr bool kHasUtf8proc = true;

std::string call_utf8proc(std::string_view text, NormalForm form) {
  const int options = UTF8PROC_STABLE | (form == NormalForm::Composed ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE);
  utf8proc_uint8_t* bytes = nullptr;
  const utf8proc_ssize_t size = utf8proc_map(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text),
                                             &bytes, static_cast<utf8proc_option_t>(options));
  const std::unique_ptr<utf8proc_uint8_t, decltype(&std::free)> owner(bytes, &std::free);
  if (size < 0) throw ConfigError(std::string("cannot normalise the text: ") + utf8proc_errmsg(size));
  return {bytes, bytes + size};
}
#else
constexpr bool kHasUtf8proc = false;

std::string call_utf8proc(std::string_view /*text*/, NormalForm /*form*/) { throw ConfigError(kInstallUtf8proc); }
#endif

}  // namespace

bool can_normalize() { return kHasUtf8proc; }

std::string normalize(std::string_view text, NormalForm form) {
  // Composing changes nothing before U+0300, and decomposing nothing before U+00C0. These bytes start them.
  const unsigned char first_changed = form == NormalForm::Composed ? 0xCC : 0xC3;
  const bool is_normal = std::ranges::all_of(text, [&](unsigned char byte) { return byte < first_changed; });
  return is_normal ? std::string(text) : call_utf8proc(text, form);
}

std::size_t normalizable_start(std::string_view text, std::size_t bytes) {
  // Neither ASCII nor an ideograph from U+4000 to U+9FFF joins what precedes it.
  const auto stands_alone = [](unsigned char byte) { return byte < 0x80 || (byte >= 0xE4 && byte <= 0xE9); };
  return std::find_if(text.begin() + std::min(bytes, text.size()), text.end(), stands_alone) - text.begin();
}

}  // namespace tensordict::detail
