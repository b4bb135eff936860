#include <tensordict/models/modules/transformer/stack.h>

namespace tensordict::detail {
namespace {

class ClosingNorm : public TensorDictModule {
 public:
  ClosingNorm(const TransformerOptions& options, const Key& key)
      : TensorDictModule({key}, {key}), norm_(options, options.width) {
    for (const auto& parameter : norm_.named_parameters()) register_parameter(parameter.key(), parameter.value());
  }
  bool pure() const override { return true; }

 private:
  void compute(TensorDict& td) override { td.set(out_keys()[0], norm_.forward(td.get(in_keys()[0]))); }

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
    if (sequence->forest) keys.push_back(*sequence->forest);
  }
  return keys;
}

TransformerStack::TransformerStack(const TransformerOptions& options, const BlockWiring& wiring, int64_t depth)
    : SequentialTensorDict(stack_steps(options, wiring, depth)) {}

const SequenceEmbedding& TransformerStack::embedding() const {
  return dynamic_cast<const SequenceEmbedding&>(*steps().front().module);
}

const Transformer* as_transformer(const TensorDictModule& model) {
  if (const auto* sequence = dynamic_cast<const SequentialTensorDict*>(&model)) {
    return sequence->steps().size() == 1 ? as_transformer(*sequence->steps()[0].module) : nullptr;
  }
  return typeid(model) == typeid(Transformer) ? dynamic_cast<const Transformer*>(&model) : nullptr;
}

}  // namespace tensordict::detail
