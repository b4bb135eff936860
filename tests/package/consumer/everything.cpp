#include <tensordict/tensordict.h>

using namespace tensordict;

// Loads a run of the sample Transformer.
int main(int argc, char** argv) {
  if (argc != 2) return 2;
  const at::Tensor tokens = at::ones({1, 3}, at::kLong);
  const TensorDict input({{"source", tokens}, {"source_mask", tokens.gt(0)}, {"tokens", tokens}}, {1});
  return load_pipeline(argv[1])->forward(input).get("logits").isfinite().all().item<bool>() ? 0 : 1;
}
