#pragma once

// Uses an opened model on stored inputs and on text.

#include <tensordict/models/model.h>

namespace tensordict {

/// "cpu", "cuda" or "cuda:N". Throws ConfigError for any other name, and TypeError if this machine lacks the device.
at::Device find_device(const std::string& name);

struct PredictOptions {
  int64_t batch_size = 64;  ///< Rows at a time.
  at::Device device = at::kCPU;
  std::string source = "the input";  ///< What error messages call `stored`.
  bool compiled = false;             ///< Runs the model through `compile`, which needs the CPU.
  Warn warn{};                       ///< Told once of the compiled model's fallbacks, if it has any.
  std::string encoding{};            ///< Of a table that is not UTF-8, as `data.encoding` names one.
};

/// What the model writes for every row of `stored`, on the CPU. Whatever precedes an input's shape counts as the batch.
/// Converts between floating-point dtypes, and from narrower integers to int64. The model is moved to the device, and
/// runs in evaluation mode. The texts of `stored` come along.
TensorDict predict(const Model& model, const TensorDict& stored, const PredictOptions& options = {});

/// Made-up values of the entries that the model reads, for `compile` and `export_onnx`. An optional entry that
/// `model.inputs` lacks, such as a recurrent state `h`, is among them if the model writes `next.h` or `h`.
TensorDict example_inputs(const Model& model, int64_t rows = 1);

/// Whether the model rewrites a source text, as an encoder-decoder does, and does not continue its prompt.
bool rewrites_text(const Model& model);

/// What is not given here comes from the generation config of a Hugging Face folder, which its fine-tuned runs keep.
struct GenerateOptions {
  std::optional<int64_t> max_tokens{};  ///< Otherwise 200, or the longest target.
  std::optional<double> temperature{};  ///< 0 takes the likeliest token. Otherwise that, or 1 with `top_k`, `top_p`.
  std::optional<int64_t> top_k{};       ///< If positive, samples among that many likeliest tokens.
  std::optional<at::Generator> generator{};  ///< A CPU generator to sample from, instead of the global one.
  bool plain = false;                        ///< Ignores all of the generation config but its stop tokens.
  at::Device device = at::kCPU;              ///< The model is moved there.
  Warn warn{};                               ///< If set, unknown characters are left out and told to it, not refused.
  std::optional<double> top_p{};    ///< Samples among the fewest likeliest tokens whose probabilities add up to this.
  std::vector<std::string> stop{};  ///< More stop tokens, by their texts. The result leaves them out.
  /// `generate` hands its result to this as it comes, in pieces of whole characters.
  std::function<void(const std::string& text)> on_text{};
};

/// The rewriting of `prompt` or what follows it, up to a stop token. Throws ConfigError if the model has no tokenizer,
/// if its generation config has a field that is not supported, or if the prompt is too long or has no tokens.
std::string generate(const Model& model, const std::string& prompt, const GenerateOptions& options = {});

/// The same for each prompt, in batches. One that has no tokens gives an empty text. All are checked before any is
/// decoded, and messages call them lines, from 1.
std::vector<std::string> generate_each(const Model& model, const std::vector<std::string>& prompts,
                                       const GenerateOptions& options = {});

/// Every line of a text file, blank ones too. Throws IoError if it cannot be read as text.
std::vector<std::string> read_prompts(const std::filesystem::path& file);

}  // namespace tensordict
