#pragma once

#include <tensordict/models/modules/transformer/blocks.h>
#include <tensordict/models/modules/transformer/layers.h>
#include <tensordict/nn/sequential.h>

namespace tensordict::detail {

/// The keys of `first`, then those of `second`.
Keys sequence_keys(const std::optional<SequenceKeys>& first, const std::optional<SequenceKeys>& second);

/// An encoder or a decoder: an embedding, `depth` blocks and, if they normalise first, a closing norm.
class TransformerStack : public SequentialTensorDict {
 public:
  TransformerStack(const TransformerOptions& options, const BlockWiring& wiring, int64_t depth);

  const SequenceEmbedding& embedding() const;
};

/// The Transformer that is all of `model`, if there is one. Not a subclass, which may compute something else.
const Transformer* as_transformer(const TensorDictModule& model);

}  // namespace tensordict::detail
