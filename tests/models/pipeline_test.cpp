#include <tensordict/models/config/document.h>
#include <tensordict/models/model/weights/checkpoint.h>
#include <tensordict/models/recipe.h>
#include <tensordict/models/recipe/assembler.h>
#include <tensordict/nn/make_module.h>
#include <tensordict/nn/state.h>

#include "support/errors.h"
#include "support/files.h"

namespace tensordict::pipeline_test {

using Strings = std::vector<std::string>;

namespace {

class Scale : public TensorDictModule {
 public:
  Scale(Keys in_keys, Keys out_keys, int64_t width, double gain)
      : TensorDictModule(std::move(in_keys), std::move(out_keys)),
        gain_(register_parameter("gain", torch::full({width}, gain))) {}

 private:
  void compute(TensorDict& td) override { td.set(out_keys()[0], td.get(in_keys()[0]) * gain_); }

  at::Tensor gain_;
};

class Zeros : public DataSource {
 public:
  Specs specs() const override { return {{"obs", {{4}}}, {{"next", "label"}, {{}, at::kLong, 3}}}; }
  TensorDict sample(int64_t rows, at::Generator& /*generator*/) override {
    return TensorDict({{"obs", at::zeros({rows, 4})}, {{"next", "label"}, at::zeros({rows}, at::kLong)}}, {rows});
  }
};

Registry::ModuleFactory function(at::Tensor (*body)(const at::Tensor&)) {
  return [body](const ModuleConfig& config) {
    return make_module([body](const at::Tensor& x) { return body(x); }, config.in_keys(), config.out_keys());
  };
}

Registry own_types() {
  Registry registry = Registry::builtin();
  registry.add_module("gains", [](const ModuleConfig& config) {
    return make_cloneable<Scale>(config.in_keys(), config.out_keys(), config.input_width(0, "width"),
                                 config.get<double>("gain", 1.0));
  });
  registry.add_module("noise", function([](const at::Tensor& x) { return x + at::rand_like(x); }));
  registry.add_module("transpose", function([](const at::Tensor& x) { return x.transpose(1, 2); }));
  registry.add_module("broken", [](const ModuleConfig&) -> ModulePtr { throw std::invalid_argument("no good"); });
  registry.add_loss("total", function([](const at::Tensor& x) { return x.sum(-1); }));
  registry.add_loss("each", function([](const at::Tensor& x) { return x.abs(); }));
  registry.add_data("zeros", [](const Config& config) {
    config.get<std::string>("path");
    return std::make_shared<Zeros>();
  });
  return registry;
}

struct Built {
  ModulePtr model;
  Specs outputs;
};

/// Builds every section that is there.
Built build(const std::string& text, const Strings& overrides = {}) {
  const Registry registry = own_types();
  detail::Assembler assembler(detail::parse_config(text, "c.yaml", overrides), registry);
  if (assembler.root().has("data")) assembler.data();
  const Built built{assembler.model(), assembler.builder().specs()};
  if (assembler.root().has("loss")) assembler.loss();
  return built;
}

/// The warnings of `check`, one a line.
std::string warnings_of(const std::string& text, const Strings& overrides = {}) {
  const testing::TempDir folder;
  std::string warnings;
  const auto warn = [&](const std::string& message) { warnings += message + "\n"; };
  Recipe(folder.write("c.yaml", text), {.overrides = overrides, .warn = warn}, own_types()).check();
  return warnings;
}

void start_training(const std::string& text, const Strings& overrides = {}) {
  const testing::TempDir folder;
  Recipe(folder.write("c.yaml", text), {.overrides = overrides}, own_types()).trainer({});
}

/// A sequence on `obs` [4], whose first step is on line 5.
std::string sequence(const Strings& steps) {
  std::string text = "inputs: {obs: {shape: [4]}}\nmodel:\n  type: sequential\n  modules:\n";
  for (const std::string& step : steps) text += "    - {" + step + "}\n";
  return text;
}

Strings weight_names(const ModulePtr& model) { return model->named_parameters().keys(); }

TensorDict observations() { return TensorDict({{"obs", at::rand({5, 4})}}, {5}); }

constexpr const char* kScale = "type: gains, in_keys: [obs], out_keys: [obs]";
constexpr const char* kTrainable = R"(data: {type: zeros, path: x}
model: {type: gains, in_keys: [obs], out_keys: [y]}
loss: {type: total, name: size, in_keys: [y]}
)";

}  // namespace

TEST_CASE("a user's type is named in YAML, gets its width and takes overrides") {
  const testing::TempDir folder;
  const auto file = folder.write(
      "c.yaml", sequence({"type: linear, in_keys: [obs], out_keys: [hidden], out_features: 8",
                          "type: gains, name: boost, in_keys: [hidden], out_keys: [next.scaled]",
                          "type: linear, name: head, in_keys: [next.scaled], out_keys: [value], out_features: 1"}));
  CHECK_ERROR(ConfigError, "c.yaml:6:14: model.modules.1.type: unknown type \"gains\"", load_pipeline(file));
  CHECK_ERROR(ConfigError, "did you mean \"gain\"", load_pipeline(file, {"model.modules.1.gian=2"}, own_types()));

  const ModulePtr model = load_pipeline(file, {"model.modules.1.gain=2"}, own_types());
  const TensorDict out = model->forward(observations());
  CHECK(out.get({"next", "scaled"}).allclose(out.get("hidden") * 2));
  CHECK(state_dict(*model).get({"head", "weight"}).sizes() == at::IntArrayRef{1, 8});
  CHECK(weight_names(model) == Strings{"0.weight", "0.bias", "boost.gain", "head.weight", "head.bias"});
}

TEST_CASE("a run folder loads with its weights, in evaluation mode") {
  const testing::TempDir folder;
  CHECK_ERROR(ConfigError, "without config.yaml", load_pipeline(folder.path()));
  folder.write(detail::kRunConfig, sequence({kScale}));
  const ModulePtr trained = build(sequence({kScale}), {"model.modules.0.gain=3"}).model;
  detail::write_checkpoint({TensorDict({{"model", state_dict(*trained)}}, {})}, folder / detail::kRunCheckpoint);

  const ModulePtr model = load_pipeline(folder.path(), {}, own_types());
  CHECK(model->parameters()[0].equal(at::full({4}, 3.0F)));
  CHECK_FALSE(model->is_training());
}

TEST_CASE("repeat makes copies with weights of their own, each fitted to what reaches it") {
  const ModulePtr model =
      build(sequence({"type: linear, name: deep, repeat: 3, in_keys: [obs], out_keys: [obs], out_features: 6"})).model;
  CHECK(model->parameters().size() == 6);
  CHECK(model->named_parameters()["deep.0.weight"].size(1) == 4);
  CHECK(model->named_parameters()["deep.2.weight"].size(1) == 6);
  CHECK_ERROR(ConfigError, "from 1 to 1000", build(sequence({kScale}), {"model.repeat=0"}));
  CHECK_ERROR(ConfigError, "from 1 to 1000", build(sequence({kScale}), {"model.repeat=1001"}));
  CHECK_ERROR(ConfigError, "more than 10000 modules",
              build(sequence({kScale}), {"model.repeat=1000", "model.modules.0.repeat=1000"}));
}

TEST_CASE("a named module is used again under other keys, with one set of weights") {
  const std::string text = sequence({"type: gains, name: boost, gain: 2, in_keys: [obs], out_keys: [a]",
                                     "type: shared, module: boost, in_keys: [a], out_keys: [next.b]"});
  const ModulePtr model = build(text).model;
  CHECK(weight_names(model) == Strings{"boost.gain"});
  const TensorDict out = model->forward(observations());
  CHECK(out.get("a").allclose(out.get("obs") * 2));
  CHECK(out.get({"next", "b"}).allclose(out.get("obs") * 4));
  out.get({"next", "b"}).sum().backward();
  CHECK(model->parameters()[0].grad().allclose(out.get("obs").sum(0) * 4));

  const ModulePtr copy = model->deep_copy();
  REQUIRE(copy->parameters().size() == 1);
  copy->parameters()[0].data().fill_(3);
  CHECK(copy->forward(out.select({"obs"})).get({"next", "b"}).allclose(out.get("obs") * 9));

  CHECK_ERROR(ConfigError, "did you mean \"boost\"", build(text, {"model.modules.1.module=bost"}));
  CHECK_ERROR(ConfigError, "no module before this one", build(text, {"model.modules.1.module=model"}));
  CHECK_ERROR(ConfigError, "one key for each of obs, got 2", build(text, {"model.modules.1.in_keys=[a, obs]"}));
  CHECK_ERROR(ConfigError, "another step is named \"boost\"", build(text, {"model.modules.1.name=boost"}));
}

TEST_CASE("following shapes draws no random numbers and leaves the model in training mode") {
  at::manual_seed(3);
  const at::Tensor expected = at::rand({4});
  at::manual_seed(3);
  const Built made = build(sequence({"type: noise, in_keys: [obs], out_keys: [next.obs]", kScale}));
  CHECK(at::rand({4}).equal(expected));
  CHECK(made.outputs.at({"next", "obs"}) == Spec{{4}});
  for (const auto& part : made.model->modules()) CHECK(part->is_training());
  CHECK(at::GradMode::is_enabled());
}

TEST_CASE("a module that cannot be built or run is reported at its line") {
  CHECK_ERROR(ConfigError, "c.yaml:6:7: model.modules.1: broken: no good", build(sequence({kScale, "type: broken"})));
  CHECK_ERROR(ConfigError, "c.yaml:5:7: model.modules.0: transpose cannot run on obs [4]",
              build(sequence({"type: transpose, in_keys: [obs], out_keys: [y]"})));
  CHECK_ERROR(
      ConfigError, "produces \"y\"",
      build(sequence({"type: noise, in_keys: [y], out_keys: [z]", "type: noise, in_keys: [obs], out_keys: [y]"})));
  const std::string text = sequence({kScale});
  CHECK_ERROR(ConfigError, "expected at least 1 key, got 0", build(text, {"model.modules.0.in_keys=[]"}));
  CHECK_ERROR(ConfigError, "has no width", build(text, {"inputs.obs.shape=[]"}));
  CHECK_ERROR(ConfigError, "cannot be negative", build(text, {"inputs.obs.shape=[-1, 4]"}));
  CHECK_ERROR(ConfigError, "one inside the other", build(text, {"inputs={obs: {shape: [4]}, obs.x: {shape: [1]}}"}));
  CHECK_ERROR(ConfigError, "is a loss", build(text, {"model.modules.0.type=total"}));
  CHECK_ERROR(ConfigError, "without dots", build(text, {"model.modules.0.name=a.b"}));
  CHECK_ERROR(ConfigError, "needs an \"inputs\" section", build(text, {"inputs="}));
}

TEST_CASE("a model too large for any machine fails before it fills the memory") {
  const std::string text = sequence({"type: linear, in_keys: [obs], out_keys: [obs], out_features: 4"});
  c10::Allocator* const allocator = c10::GetAllocator(at::kCPU);
  watch_memory(true);
  CHECK_ERROR(ConfigError, "GB of memory", build(text, {"model.modules.0.out_features=4000000000000"}));
  CHECK_ERROR(ConfigError, "GB of memory", build(text, {"inputs.obs.shape=[4000000, 4000000, 4]"}));
  CHECK_ERROR(ConfigError, "out_features: 9000000000000000000 is too large",
              build(text, {"model.modules.0.out_features=9000000000000000000"}));
  CHECK_ERROR(ConfigError, "from 0 to 1000",
              load_pipeline("configs/transformer.yaml", {"model.decoder_layers=1000000"}));
  CHECK(c10::GetAllocator(at::kCPU) == allocator);
  watch_memory(false);
}

TEST_CASE("building a pipeline leaves the allocator of a user's program alone") {
  const testing::TempDir dir;
  const c10::Allocator* during = nullptr;
  Registry registry = Registry::builtin();
  registry.add_module("spy", [&](const ModuleConfig& config) {
    during = c10::GetAllocator(at::kCPU);
    return function([](const at::Tensor& x) { return x; })(config);
  });
  load_pipeline(dir.write("c.yaml", sequence({"type: spy, in_keys: [obs], out_keys: [y]"})), {}, registry);
  CHECK(during == c10::GetAllocator(at::kCPU));
}

TEST_CASE("a section of the user's own holds values that are referred to, and nothing else") {
  const std::string text =
      sequence({"type: gains, in_keys: [obs], out_keys: [y], gain: ${mine.gain}"}) + "mine: {gain: 2}";
  CHECK(build(text, {"mine.gain=3"}).model->parameters()[0][0].item<float>() == 3);
  CHECK(build(text, {"model.modules.0.gain=4"}).model->parameters()[0][0].item<float>() == 4);
  CHECK_ERROR(ConfigError, "mine.gian: nothing refers to this definition; did you mean \"gain\"",
              build(text, {"mine.gian=3"}));
  CHECK_ERROR(ConfigError, "unknown section \"trian\"; did you mean \"train\"", build(text, {"trian.steps=3"}));
  CHECK(build(detail::to_yaml(detail::parse_config(text, "c.yaml"))).model->parameters()[0][0].item<float>() == 2);
}

TEST_CASE("the data supplies the inputs, and the resolved config builds without it") {
  const Registry registry = own_types();
  detail::Assembler made(detail::parse_config(kTrainable, "c.yaml"), registry);
  CHECK((made.inputs() == Zeros().specs()));
  CHECK(made.loss()->out_keys() == Keys{"loss"});

  detail::Assembler again(detail::parse_config(made.resolved_yaml(), "c.yaml"), registry);
  CHECK((again.inputs() == made.inputs()));
  CHECK(again.model() != nullptr);
  CHECK_FALSE(again.has_data());
  CHECK_ERROR(ConfigError, "but the data has [4] float32", build(kTrainable, {"inputs.obs.shape=[5]"}));
  CHECK_ERROR(ConfigError, "did you mean \"obs\"", build(kTrainable, {"inputs.obz.shape=[4]"}));
  CHECK_ERROR(ConfigError, "data: unknown field \"size\"", build(kTrainable, {"data.size=1"}));
}

TEST_CASE("data that waits for its path is asked for, and passed over by a check that has the inputs") {
  CHECK_ERROR(ConfigError, "add data.path=VALUE", build(kTrainable, {"data.path="}));
  const Strings overrides{"data.path=", "inputs.obs.shape=[4]"};
  CHECK_ERROR(ConfigError, "add data.path=VALUE", start_training(kTrainable, overrides));
  CHECK_THAT(warnings_of(kTrainable, overrides), Catch::Matchers::ContainsSubstring("data.path"));
}

TEST_CASE("a loss's first out key is the one that is checked") {
  Registry registry = Registry::builtin();
  registry.add_loss("both", [](const ModuleConfig& config) {
    return make_module([](const at::Tensor& x) { return std::tuple(x.sum(-1), x); }, config.in_keys(),
                       config.out_keys());
  });
  const Config root = detail::parse_config(R"(
inputs: {x: {shape: [4]}}
model: {type: tanh, in_keys: [x]}
loss: {type: both, in_keys: [x], out_keys: [loss, extra]})",
                                           "c.yaml");
  CHECK(detail::Assembler(root, registry).loss()->out_keys() == Keys{"loss", "extra"});
}

TEST_CASE("check warns when a step overwrites a key that nothing has read") {
  const std::string router = "type: linear, name: router, in_keys: [obs], out_keys: [balance], out_features: 1";
  CHECK(warnings_of(sequence({router})).empty());
  const std::string repeated = warnings_of(sequence({router + ", repeat: 3"}));
  CHECK_THAT(repeated,
             Catch::Matchers::StartsWith("model.router.1 overwrites \"balance\", which model.router.0 wrote"));
  CHECK(std::ranges::count(repeated, '\n') == 1);
  // Each of these reads what it replaces.
  CHECK(warnings_of(sequence({"type: tanh, in_keys: [obs], repeat: 3"})).empty());
  CHECK(warnings_of(sequence({"type: residual, in_keys: [obs], repeat: 2, module: {type: tanh, in_keys: [obs]}"}))
            .empty());
  CHECK(warnings_of(sequence({"type: identity, in_keys: [obs], out_keys: [total]",
                              "type: sequential, repeat: 2, modules: [{" + router +
                                  "}, {type: add, in_keys: [total, balance], out_keys: [total]}]"}))
            .empty());
}

TEST_CASE("a registry makes kinds of things that it knows nothing of") {
  struct Sensor {
    int64_t rate;
  };
  Registry registry;
  registry.add<Sensor>("lidar",
                       [](const Config& config) { return std::make_shared<Sensor>(config.get_count("rate")); });
  const auto make = [&](const std::string& yaml) {
    return registry.make<Sensor>(detail::parse_config(yaml, "c.yaml").child("s"));
  };
  CHECK(make("s: {type: lidar, rate: 7}")->rate == 7);
  CHECK(registry.find<Sensor>("radar") == nullptr);
  CHECK(registry.find<Spec>("lidar") == nullptr);
  CHECK_ERROR(ConfigError, "did you mean \"lidar\"", make("s: {type: lidr}"));
  CHECK_ERROR(ConfigError, "unknown field \"range\"", make("s: {type: lidar, rate: 7, range: 1}"));
}

TEST_CASE("a loss writes one number for each row") {
  CHECK_ERROR(ConfigError, "c.yaml:3:7: loss: a loss must write one floating-point number for each row",
              build(kTrainable, {"loss.type=each"}));
  CHECK_ERROR(ConfigError, "is a module, not a loss", build(kTrainable, {"loss.type=gains"}));
  CHECK_ERROR(ConfigError, "no \"loss\" section", start_training(sequence({kScale})));
}

}  // namespace tensordict::pipeline_test
