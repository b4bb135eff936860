// Plays recorded actions in a built-in environment, for check_environments.py.
// Usage: environment_probe YAML ACTIONS OUTPUT. Entry N of ACTIONS is played from the seed N, and gives entry N of
// OUTPUT.

#include <tensordict/core/io.h>
#include <tensordict/core/ops.h>
#include <tensordict/models/config/document.h>
#include <tensordict/models/registry.h>
#include <tensordict/models/rl/environment.h>

#include <iostream>

int main(int argc, char** argv) try {
  using namespace tensordict;
  if (argc != 4) throw Error("usage: environment_probe YAML ACTIONS OUTPUT");
  const Config config = tensordict::detail::parse_config(argv[1], "env.yaml");
  const auto environment = Registry::builtin().make<rl::Environment>(config);
  TensorDict episodes({}, {});
  for (const auto& [seed, actions] : load(argv[2]).items()) {
    episodes.set(seed / "first",
                 environment->reset(std::array{rl::Start{0, std::stoull(seed.str())}}).get("obs").clone());
    std::vector<TensorDict> steps;
    for (const at::Tensor& action : actions.tensor().split(1)) {
      steps.push_back(environment->step(TensorDict({{"action", action}}, {1})).clone());
    }
    episodes.set(seed / "steps", cat(steps));
  }
  save(episodes, argv[3]);
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
