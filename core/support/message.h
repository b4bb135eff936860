#pragma once

#include <tensordict/core/error.h>
#include <tensordict/core/key.h>

#include <c10/util/StringUtil.h>

#include <string>
#include <string_view>
#include <vector>

namespace tensordict::detail {

/// Throws an `E` whose message is the parts, streamed one after another.
template <class E, class... Parts>
[[noreturn]] C10_NOINLINE void fail(const Parts&... parts) {
  throw E(c10::str(parts...));
}

inline std::string quote(std::string_view text) { return c10::str('"', text, '"'); }
inline std::string quote_key(const Key& key) { return quote(key.str()); }

/// "a, b, c", cut short if the list is long.
std::string list_names(const std::vector<std::string>& names);

std::vector<std::string> dotted_names(const Keys& keys);

/// The end of a message about an unknown name: the nearest of `known` if one is near, and otherwise all of them.
std::string suggest(std::string_view name, const std::vector<std::string>& known);

/// The message of any exception, without the stack trace that LibTorch appends to its own.
std::string plain_message(const std::exception& error);

}  // namespace tensordict::detail
