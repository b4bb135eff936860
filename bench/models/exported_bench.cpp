// Times training steps of a .pt2 file, for bench/exported.py.
// Usage: exported_bench PROGRAM BATCH THREADS STEPS

#include <tensordict/core/io.h>
#include <tensordict/models/exported.h>
#include <tensordict/models/modules/losses.h>
#include <tensordict/nn/accelerate.h>
#include <tensordict/nn/adamw.h>
#include <tensordict/nn/sequential.h>

#include <ATen/Parallel.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <iostream>

using namespace tensordict;

namespace {

double megabytes(const std::string& field) {
  std::ifstream status("/proc/self/status");
  double kilobytes = 0;
  for (std::string word; status >> word;) {
    if (word == field) status >> kilobytes;
  }
  return kilobytes / 1024;
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv, argv + argc);
  at::set_num_threads(std::stoi(words.at(3)));
  const double idle = megabytes("VmRSS:");
  const TensorDict stored = load(words[2]);
  const TensorDict batch(stored.items(), {stored.get("label").size(0)});
  const auto model = accelerate(std::make_shared<SequentialTensorDict>(std::vector<SequentialTensorDict::Step>{
      {"net", load_exported(words[1])}, {"loss", std::make_shared<CrossEntropyLoss>("logits", "label")}}));
  AdamW optimizer(model->parameters(), {.lr = 1e-5});

  std::vector<double> times(std::stoi(words.at(4)));
  for (double& time : times) {
    const auto start = std::chrono::steady_clock::now();
    optimizer.zero_grad();
    model->backward(batch.copy(), "loss");
    optimizer.step();
    time = std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
  }
  const double first = times[0];
  std::ranges::sort(times);
  std::cout << times[times.size() / 2] << ' ' << first << ' ' << megabytes("VmHWM:") << ' ' << idle << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
