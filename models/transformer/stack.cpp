#include <tensordict/models/transformer/stack.h>

namespace tensordict::detail {
namespace {

class ClosingNorm : public TensorDictModule {
 public:
  ClosingNorm(const TransformerOptions& options, const Key& key) : TensorDictModule({key}, {key}), norm_(options) {
    for (const auto& parameter : norm_.named_parameters()) register_parameter(parameter.key(), parameter.value());
  }

  at::Tensor normalize(const at::Tensor& x) const { return norm_.forward(x); }

 private:
  void compute(TensorDict& td) override { td.set(out_keys()[0], normalize(td.get(in_keys()[0]))); }

  LayerNorm norm_;
};

std::vector<SequentialTensorDict::Step> stack_steps(const TransformerOptions& options, BlockWiring wiring,
                                                    int64_t depth) {
  std::vector<SequentialTensorDict::Step> steps;
  steps.emplace_back("embedding", std::make_shared<SequenceEmbedding>(options, wiring.input, wiring.output));
  wiring.input.values = wiring.output;
  for (int64_t i = 0; i < depth; ++i) {
    steps.emplace_back(std::to_string(i), std::make_shared<TransformerBlock>(options, wiring, depth));
  }
  if (options.pre_norm) steps.emplace_back("norm", make_cloneable<ClosingNorm>(options, wiring.output));
  return steps;
}

}  // namespace

Keys sequence_keys(const std::optional<SequenceKeys>& first, const std::optional<SequenceKeys>& second) {
  Keys keys;
  for (const std::optional<SequenceKeys>& sequence : {first, second}) {
    if (!sequence) continue;
    keys.push_back(sequence->values);
    if (sequence->mask) keys.push_back(*sequence->mask);
  }
  return keys;
}

TransformerStack::TransformerStack(const TransformerOptions& options, const BlockWiring& wiring, int64_t depth)
    : SequentialTensorDict(stack_steps(options, wiring, depth)) {}

const SequenceEmbedding& TransformerStack::embedding() const {
  return dynamic_cast<const SequenceEmbedding&>(*steps().front().module);
}

at::Tensor TransformerStack::extend(const at::Tensor& tokens, int64_t start, const Sequence& memory,
                                    std::vector<BlockCache>& caches) const {
  at::Tensor x = embedding().embed({tokens}, start);
  for (std::size_t i = 0; i < caches.size(); ++i) {
    x = dynamic_cast<const TransformerBlock&>(*steps()[i + 1].module).transform({x}, memory, &caches[i]);
  }
  const auto* norm = dynamic_cast<const ClosingNorm*>(steps().back().module.get());
  return norm != nullptr ? norm->normalize(x) : x;
}

}  // namespace tensordict::detail
