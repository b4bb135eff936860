#pragma once

#include <tensordict/models/text/tokenizer.h>

namespace tensordict::detail {

/// One token for each distinct character of `text`, in order of code point. With `end_token`, token 0 is kept for
/// the start and the end of a text.
TokenizerPtr character_tokenizer(std::string_view text, bool end_token);

}  // namespace tensordict::detail
