#pragma once

// Uses an opened model on stored inputs and on text.

#include <tensordict/models/model.h>
#include <tensordict/models/transformer/decode.h>

namespace tensordict {

/// "cpu", "cuda" or "cuda:N". Throws ConfigError for any other name, and TypeError if this machine lacks the device.
at::Device find_device(const std::string& name);

struct PredictOptions {
  int64_t batch_size = 64;  ///< Rows at a time.
  at::Device device = at::kCPU;
  std::string source = "the input";  ///< What error messages call `stored`.
};

/// What the model writes for every row of `stored`, on the CPU. Whatever precedes an input's shape counts as the batch.
/// Converts between floating-point dtypes, and from narrower integers to int64. The model is moved to the device, and
/// runs in evaluation mode.
TensorDict predict(const Model& model, const TensorDict& stored, const PredictOptions& options = {});

/// Whether the model rewrites a source text, as an encoder-decoder does, and does not continue its prompt.
bool rewrites_text(const Model& model);

/// The rewriting of `prompt` or what follows it, up to the tokenizer's end token unless `options` names another.
/// Throws ConfigError if the model has no tokenizer, or the prompt is empty or too long.
std::string generate(const Model& model, const std::string& prompt, DecodeOptions options = {},
                     at::Device device = at::kCPU);

}  // namespace tensordict
