#pragma once

#include <tensordict/models/transformer/blocks.h>
#include <tensordict/models/transformer/layers.h>
#include <tensordict/nn/sequential.h>

namespace tensordict::detail {

/// The keys of `first`, then those of `second`.
Keys sequence_keys(const std::optional<SequenceKeys>& first, const std::optional<SequenceKeys>& second);

/// An encoder or a decoder: an embedding, `depth` blocks and, if they normalise first, a closing norm.
class TransformerStack : public SequentialTensorDict {
 public:
  TransformerStack(const TransformerOptions& options, const BlockWiring& wiring, int64_t depth);

  const SequenceEmbedding& embedding() const;
  /// The output for `tokens`, which begin at position `start`. With `caches`, one for each block, they follow on what
  /// those hold.
  at::Tensor extend(const at::Tensor& tokens, int64_t start, const Sequence& memory,
                    std::vector<BlockCache>& caches) const;
};

}  // namespace tensordict::detail
