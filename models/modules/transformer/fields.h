#pragma once

// The table of TransformerOptions, in the pieces that its parts take.

#include <tensordict/models/config/fields.h>
#include <tensordict/models/transformer.h>

namespace tensordict::detail {

Fields common_fields(TransformerOptions& o);
Fields embedding_fields(TransformerOptions& o);
Fields attention_fields(TransformerOptions& o);
Fields feed_forward_fields(TransformerOptions& o);
/// All of those and the rest, but for the sizes of the sequences, which a config takes from its inputs.
Fields transformer_fields(TransformerOptions& o);

/// Throws OptionError unless the options are in range and fit together.
void check_options(const TransformerOptions& options);

}  // namespace tensordict::detail
