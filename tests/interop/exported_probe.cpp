// Runs and trains a program for check_exported.py.
// Usage: exported_probe FOLDER OUTPUT_FOLDER RATE compile|plain

#include <tensordict/core/io.h>
#include <tensordict/models/exported.h>
#include <tensordict/nn/accelerate.h>
#include <tensordict/nn/compile.h>
#include <tensordict/nn/onnx.h>

#include <ATen/Context.h>

#include <iostream>

using namespace tensordict;

namespace {

void take_step(TensorDictModule& module, const TensorDict& inputs, double rate) {
  at::manual_seed(1);
  const TensorDict outputs = module.forward(inputs, inputs.empty());
  at::Tensor loss;
  for (const Key& key : module.out_keys()) {
    const at::Tensor term = outputs.get(key).sin().mean();
    loss = loss.defined() ? loss + term : term;
  }
  loss.backward();
  const at::NoGradGuard no_grad;
  for (const at::Tensor& weight : module.parameters()) {
    if (weight.grad().defined()) weight.sub_(weight.grad(), rate);
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv, argv + argc);
  const std::filesystem::path folder = words.at(1), out = words.at(2);
  TensorDict stored = load(folder / "inputs.safetensors");
  const TensorDict inputs(stored.items(Scope::Leaves), {stored.values(Scope::Leaves)[0].tensor().size(0)});
  const ModulePtr original = load_exported(folder / "net.pt2");
  const auto evaluate = [&](const ModulePtr& module, const std::string& way) {
    const at::NoGradGuard no_grad;
    module->eval();
    save(module->forward(inputs, inputs.empty()), out / ("outputs_" + way + ".safetensors"));
  };
  for (const std::string way : {"eager", "accelerated"}) {
    const auto copy = [&] { return way == "eager" ? original->deep_copy() : accelerate(original->deep_copy()); };
    evaluate(copy(), way);
    const ModulePtr module = copy();
    take_step(*module, inputs, std::stod(words.at(3)));
    save_state_dict(*module, out / ("weights_" + way + ".safetensors"));
    if (way == "eager") continue;
    for (const std::string& line : dynamic_cast<AcceleratedModule&>(*module).fallbacks()) {
      if (line.find("eagerly") != std::string::npos) std::cout << line << '\n';
    }
  }
  if (words.at(4) != "compile") return 0;
  const TensorDict example = inputs.index({at::indexing::Slice(0, 3)});
  evaluate(compile(*original, example), "compiled");
  export_onnx(*original, example, out / "net.onnx");
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
