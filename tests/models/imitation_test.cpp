// The shipped policy configs, judged on fresh states against the controller in configs/data/make_demonstrations.py.

#include <tensordict/models/recipe.h>
#include <tensordict/nn/sequential.h>

#include <support/errors.h>
#include <support/files.h>

namespace tensordict::imitation_test {

namespace {

ModulePtr trained(const std::filesystem::path& config) {
  const testing::TempDir folder;
  Recipe(config).trainer({.out = folder / "run"}).run();
  return load_pipeline(folder / "run");
}

TensorDict fresh_states() {
  at::manual_seed(1);
  return TensorDict({{"obs", torch::rand({2000, 4}) * 2 - 1}}, {2000});
}

at::Tensor force(const at::Tensor& obs) { return -obs.slice(1, 0, 2) - 0.5 * obs.slice(1, 2, 4); }

}  // namespace

TEST_CASE("the actor-critic config learns a controller's choices and returns") {
  const ModulePtr model = trained("configs/actor_critic.yaml");
  const TensorDict td = fresh_states();
  const at::Tensor obs = td.get("obs");

  dynamic_cast<SequentialTensorDict&>(*model).select_subsequence({{"policy", "action"}})->forward(td);
  const at::Tensor thruster = at::cat({force(obs), -force(obs)}, 1).argmax(1);
  CHECK((td.get({"policy", "action"}) == thruster).to(at::kFloat).mean().item<double>() > 0.97);

  const at::Tensor returns = -obs.square().mean(1);
  const at::Tensor error = model->forward(td).get("value").squeeze(1) - returns;
  CHECK((error.square().mean() / returns.var()).item<double>() < 0.15);
}

TEST_CASE("the continuous policy config learns a controller's forces and its noise") {
  const ModulePtr model = trained("configs/continuous_policy.yaml");
  const TensorDict td = model->forward(fresh_states());
  CHECK((td.get({"policy", "action"}) - force(td.get("obs")).tanh()).abs().mean().item<double>() < 0.02);
  CHECK(std::abs(td.get({"policy", "scale"}).mean().item<double>() - 0.05) < 0.01);
}

}  // namespace tensordict::imitation_test
