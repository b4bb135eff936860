// Saves a config's initial weights, for check_onnx.py to disturb.
// Usage: weights_probe OUTPUT CONFIG [OVERRIDE...]

#include <tensordict/core/io.h>
#include <tensordict/models/model.h>
#include <tensordict/nn/state.h>

#include <ATen/Context.h>

#include <iostream>

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv, argv + argc);
  at::manual_seed(0);
  const tensordict::Model model = tensordict::open_model(words.at(2), {.overrides = {words.begin() + 3, words.end()}});
  tensordict::save(tensordict::state_dict(*model.module), words[1]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
