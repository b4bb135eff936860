#include <tensordict/models/transformer.h>

#include <ATen/Parallel.h>

#include <cmath>

#include "models/training.h"

namespace tensordict::muon_test {

using testing::Regression;
using Type = OptimizerOptions::Type;

namespace {

/// What five Newton-Schulz steps make of a matrix, worked out on its singular values.
at::Tensor orthogonalized_by_svd(const at::Tensor& matrix) {
  auto [u, s, v] = at::linalg_svd(matrix, false);
  s = s / std::max(s.norm().item<double>(), 1e-7);
  for (int step = 0; step < 5; ++step) s = 3.4445 * s - 4.775 * s.pow(3) + 2.0315 * s.pow(5);
  return (u * s).mm(v);
}

/// For each weight that is trained, whether Muon takes it.
std::map<std::string, bool> taken_by_muon(const torch::nn::Module& model, const std::vector<ParameterGroup>& groups) {
  const TensorDict state = Optimizer(model, {.type = Type::Muon, .groups = groups}).state();
  std::map<std::string, bool> taken;
  for (const auto& item : model.named_parameters()) {
    const bool has_momentum = state.contains(Key(std::to_string(taken.size())) / "momentum_buffer");
    taken[item.key()] = has_momentum;
  }
  return taken;
}

}  // namespace

TEST_CASE("Muon matches its definition, for matrices of every shape, few or many") {
  const std::vector<std::vector<int64_t>> shapes{{24, 7}, {7, 24}, {1, 9}, {9, 1}, {6, 2, 3, 3}, {33, 50}, {2, 2}};
  for (const at::ScalarType dtype : {at::kDouble, at::kFloat}) {
    for (const bool nesterov : {true, false}) {
      at::manual_seed(0);
      Optimizer::Weights weights;
      std::vector<at::Tensor> first, expected, momenta;
      // With many, each thread takes whole matrices.
      for (int i = 0; i < (nesterov ? 7 * at::get_num_threads() : 1); ++i) {
        first.push_back(at::randn(shapes[i % shapes.size()], dtype).to(at::kDouble));
        weights.insert(std::to_string(i), first.back().to(dtype, false, true).requires_grad_());
        expected.push_back(first.back());
        momenta.push_back(at::zeros_like(first.back()));
      }
      Optimizer muon(weights, {.type = Type::Muon,
                               .lr = 0.1,
                               .schedule = OptimizerOptions::Schedule::Constant,
                               .clip = 20,
                               .nesterov = nesterov});
      for (int step = 0; step < 4; ++step) {
        double squares = 0;
        for (const auto& item : weights) {
          item->mutable_grad() = at::randn_like(*item) * step;  // The first is all zeros.
          squares += item->grad().square().sum().item<double>();
        }
        for (std::size_t i = 0; i < first.size(); ++i) {
          const at::Tensor grad = weights[i]->grad().to(at::kDouble) / std::max(1.0, (std::sqrt(squares) + 1e-6) / 20);
          momenta[i] = 0.95 * momenta[i] + 0.05 * grad;
          const at::Tensor change = (nesterov ? 0.05 * grad + 0.95 * momenta[i] : momenta[i]).flatten(1);
          const double rate = 0.1 * std::sqrt(std::max(1.0, static_cast<double>(change.size(0)) / change.size(1)));
          expected[i] = expected[i] * (1 - 0.1 * 0.1) - rate * orthogonalized_by_svd(change).view_as(grad);
        }
        muon.step(step, 4);
      }
      for (std::size_t i = 0; i < first.size(); ++i) {
        CAPTURE(dtype, nesterov, first[i].sizes());
        const at::Tensor error = (*weights[i] - expected[i]).norm() / (expected[i] - first[i]).norm();
        CHECK(error.item<double>() < (dtype == at::kDouble ? 1e-9 : 0.06));  // bfloat16 has 8 bits
      }
    }
  }
}

TEST_CASE("Muon leaves vectors, tables and the head to AdamW, unless a group says otherwise") {
  const Transformer model({.width = 8, .heads = 2, .decoder_layers = 1, .vocab_size = 5, .tie_head = false});
  for (const auto& [name, taken] : taken_by_muon(model, {})) {
    CAPTURE(name);
    CHECK(taken == (name.ends_with("qkv.weight") || name.ends_with("out.weight") || name.ends_with("up.weight") ||
                    name.ends_with("down.weight")));
  }
  for (const auto& [name, taken] :
       taken_by_muon(model, {{.pattern = "head", .type = Type::Muon}, {.pattern = "*", .type = Type::AdamW}})) {
    CAPTURE(name);
    CHECK(taken == (name == "head.weight"));
  }
}

TEST_CASE_METHOD(Regression, "what Muon leaves to AdamW trains as under AdamW, at adamw_lr") {
  const OptimizerOptions muon{
      .type = Type::Muon, .lr = 1, .groups = {{.pattern = "*", .type = Type::AdamW}}, .adamw_lr = 0.25};
  CHECK(equal(trained({.steps = 1, .optimizer = muon}), trained({.steps = 1, .optimizer = {.lr = 0.25}})));
}

TEST_CASE_METHOD(Regression, "a run with Muon learns, and resumes exactly but not with other options") {
  TrainOptions options{.steps = 150, .optimizer = {.type = Type::Muon, .lr = 0.05}, .out = dir / "run", .resume = true};
  const double before = trainer({}).evaluate().at("val_loss");
  trainer(options).run(testing::until(10));
  Trainer second = trainer(options);
  CHECK(second.steps_done() == 10);
  second.run();
  CHECK(second.evaluate().at("val_loss") < before / 4);
  CHECK(equal(state_dict(*second.model()), trained({.steps = 150, .optimizer = options.optimizer})));
  options.optimizer.momentum = 0.8;
  CHECK_ERROR(ConfigError, "optimizer.momentum was 0.95 and is now 0.8", trainer(options));
}

TEST_CASE("Muon's options are refused where they mean nothing") {
  const auto make = [](const OptimizerOptions& options) { return Optimizer(*Regression::make_model(), options); };
  CHECK_ERROR(ConfigError, "optimizer.adamw_lr: only the type muon", make({.adamw_lr = 0.1}));
  CHECK_ERROR(ConfigError, "optimizer.adamw_lr: must be at least 0", make({.type = Type::Muon, .adamw_lr = -1}));
  CHECK_ERROR(ConfigError, "optimizer.momentum: must be below 1", make({.type = Type::Muon, .momentum = 1}));
  CHECK_ERROR(ConfigError, "has a type", make({.groups = {{.pattern = "head", .type = Type::Muon}}}));
  CHECK_ERROR(ConfigError, "has a type",
              make({.type = Type::Muon, .groups = {{.pattern = "head", .type = Type::Sgd}}}));
  CHECK_NOTHROW(make({.type = Type::Muon, .momentum = 0}));
}

}  // namespace tensordict::muon_test
