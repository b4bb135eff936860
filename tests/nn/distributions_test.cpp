#include <tensordict/core/io.h>
#include <tensordict/nn/probabilistic.h>
#include <tensordict/nn/support/scopes.h>

#include <ATen/CPUGeneratorImpl.h>
#include <torch/csrc/autograd/autograd.h>

#include <support/errors.h>

#include <cmath>
#include <limits>
#include <numbers>

namespace tensordict::distributions_test {

using at::Tensor;

namespace {

/// Written by tests/fixtures/make_distributions.py.
TensorDict reference(const Key& key) { return load("tests/fixtures/distributions.safetensors").get_tensordict(key); }

Tensor leaf(const Tensor& tensor) { return tensor.clone().requires_grad_(); }
bool close(const Tensor& a, const Tensor& b) { return a.sizes() == b.sizes() && a.allclose(b, 1e-4, 1e-5); }
bool finite(const Tensor& tensor) { return tensor.isfinite().all().item<bool>(); }
at::Generator seeded() { return at::detail::createCPUGenerator(7); }

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr float kInf = std::numeric_limits<float>::infinity();

/// Ones [3, width], with `value` at the end of the middle row.
Tensor ones_but(float value, int64_t width = 3) {
  Tensor ones = torch::ones({3, width});
  ones[1][width - 1] = value;
  return ones;
}

}  // namespace

TEST_CASE("Categorical matches PyTorch, with and without a mask") {
  for (const char* name : {"categorical", "masked"}) {
    const TensorDict expected = reference(name);
    const Tensor logits = leaf(expected.get("logits"));
    const Categorical distribution(logits, expected.get("mask", {}));
    const Tensor log_prob = distribution.log_prob(expected.get("value"));
    CHECK(close(log_prob, expected.get("log_prob")));
    CHECK(close(distribution.entropy(), expected.get("entropy")));
    CHECK(distribution.mode().equal(expected.get("mode")));
    (log_prob + distribution.entropy()).sum().backward();
    CHECK(close(logits.grad(), expected.get("logits_grad")));
  }
}

TEST_CASE("Normal and TanhNormal match PyTorch") {
  for (const bool squashed : {false, true}) {
    const TensorDict expected = reference(squashed ? "tanh_normal" : "normal");
    const Tensor loc = leaf(expected.get("loc"));
    const Tensor scale = leaf(expected.get("scale"));
    const Tensor value = expected.get("value");
    const Tensor log_prob =
        squashed ? TanhNormal(loc, scale, -1, 3).log_prob(value) : Normal(loc, scale).log_prob(value);
    CHECK(close(log_prob, expected.get("log_prob")));
    log_prob.sum().backward();
    CHECK(close(loc.grad(), expected.get("loc_grad")));
    CHECK(close(scale.grad(), expected.get("scale_grad")));
    if (!squashed) CHECK(close(Normal(loc, scale).entropy(), expected.get("entropy")));
  }
}

TEST_CASE("a masked action is never sampled, and the others follow their probabilities") {
  const Tensor logits = torch::tensor({0.0F, 1e9F, 1.0F, -1.0F}).expand({50000, 4});
  const Tensor counts = Categorical(logits, torch::tensor({true, false, true, true})).sample(seeded()).bincount();
  CHECK(counts[1].item<int64_t>() == 0);
  CHECK((counts.index_select(0, torch::tensor({0, 2, 3})) / 50000.0)
            .allclose(torch::tensor({0.0F, 1.0F, -1.0F}).softmax(0), 0, 0.01));
}

TEST_CASE("Normal samples have its moments, and only rsample has a gradient") {
  const Tensor loc = leaf(torch::full({50000}, 2.0));
  const Normal normal(loc, torch::tensor(3.0F));
  const Tensor sample = normal.sample(seeded());
  CHECK(std::abs(sample.mean().item<double>() - 2) < 0.05);
  CHECK(std::abs(sample.std().item<double>() - 3) < 0.05);
  CHECK(!sample.requires_grad());
  CHECK(normal.rsample(seeded()).equal(sample));
  normal.rsample().sum().backward();
  CHECK(loc.grad().equal(torch::ones({50000})));
}

TEST_CASE("TanhNormal has a finite log-probability and gradient at its bounds") {
  const Tensor loc = leaf(torch::tensor({0.0F, 0.0F, 50.0F, -50.0F}));
  const Tensor scale = leaf(torch::ones({4}));
  const Tensor bounds = leaf(torch::tensor({-2.0F, 0.1F, 0.1F, -2.0F}));
  const TanhNormal distribution(loc, scale, -2, 0.1);
  const auto [value, log_prob] = distribution.draw(Distribution::Pick::Reparameterized, seeded());
  CHECK(((value >= -2) & (value <= 0.1)).all().item<bool>());
  CHECK(close(log_prob.slice(0, 0, 2), distribution.log_prob(value).slice(0, 0, 2)));
  const Tensor total = log_prob + distribution.log_prob(bounds);
  total.sum().backward();
  for (const Tensor& tensor : {total, loc.grad(), scale.grad(), bounds.grad()}) CHECK(finite(tensor));
}

TEST_CASE("distributions refuse what they cannot mean") {
  const Tensor ones = torch::ones({2, 3});
  CHECK_ERROR(Error, "allows no choice", Categorical(ones, torch::zeros({3}, at::kBool)));
  CHECK_ERROR(TypeError, "must be bool", Categorical(ones, ones));
  CHECK_ERROR(ShapeError, "does not fit", Categorical(ones, torch::ones({2}, at::kBool)));
  CHECK_ERROR(IndexError, "from 0 to 2", Categorical(ones).log_prob(torch::tensor({0, 3})));
  CHECK_ERROR(TypeError, "use sample", Categorical(ones).rsample());
  CHECK_ERROR(Error, "negative", Normal(ones, -ones));
  CHECK_ERROR(Error, "low below high", TanhNormal(ones, ones, 1, 1));
  CHECK_ERROR(TypeError, "no closed form", TanhNormal(ones, ones).entropy());
  CHECK_ERROR(KeyError, "[loc, scale]", ProbabilisticModule({"loc"}, {"action"}, {.family = Family::Normal}));
}

TEST_CASE("Categorical refuses logits that have no softmax, and says where") {
  const Tensor mask = torch::tensor({false, true, true});
  CHECK_ERROR(Error, "nan at [1]", Categorical(torch::tensor({0.0F, kNan, 1.0F}), mask));
  for (const int64_t width : {1, 3, 64, 40001}) {
    for (const at::ScalarType dtype : {at::kHalf, at::kFloat, at::kDouble}) {
      CHECK_ERROR(Error, c10::str("nan at [1, ", width - 1), Categorical(ones_but(kNan, width).to(dtype)));
      CHECK_ERROR(Error, c10::str("is inf at [1, ", width - 1), Categorical(ones_but(kInf, width).to(dtype)));
    }
  }
  CHECK_ERROR(Error, "logit of -inf, at [1]", Categorical(ones_but(-kInf, 1)));
  CHECK_ERROR(Error, "logit of -inf", Categorical(torch::tensor({0.0F, -kInf, -kInf}), mask));
  CHECK_ERROR(Error, "allows no choice, at [1]", Categorical(torch::ones({3, 2}), ones_but(0, 1).to(at::kBool)));
  CHECK(Categorical(ones_but(-kInf)).probs()[1].equal(torch::tensor({0.5F, 0.5F, 0.0F})));
  CHECK(Categorical(torch::ones({0, 3}), mask).sample().numel() == 0);
}

TEST_CASE("the logit of a masked choice has no effect on any result or gradient") {
  const auto results = [](float masked) {
    const Tensor logits = leaf(torch::tensor({masked, 0.5F, 1.0F}));
    const Categorical distribution(logits, torch::tensor({false, true, true}));
    const auto [value, log_prob] = distribution.draw(Distribution::Pick::Sample, seeded());
    (log_prob + distribution.entropy()).backward();
    return at::cat({at::stack({value, distribution.mode(), log_prob, distribution.entropy()}), logits.grad()});
  };
  for (const float masked : {kNan, kInf, -kInf}) CHECK(results(masked).equal(results(0)));
}

TEST_CASE("Normal and TanhNormal refuse a loc or scale that is not finite, and bounds that their dtype cannot hold") {
  const Tensor one = torch::ones({});
  for (const int64_t width : {3, 40001}) {
    for (const float bad : {kNan, kInf, -kInf}) {
      CHECK_ERROR(Error, c10::str("Normal: a loc must be finite, but is ", bad), Normal(ones_but(bad, width), one));
      CHECK_ERROR(Error, c10::str(bad, " at [1, ", width - 1, "]"), Normal(one, ones_but(bad, width)));
      CHECK_ERROR(Error, "TanhNormal: a loc", TanhNormal(ones_but(bad, width), one));
      CHECK_ERROR(Error, "TanhNormal: a scale", TanhNormal(one, ones_but(bad, width)));
    }
  }
  CHECK_ERROR(Error, "nan at []", Normal(one * kNan, one));
  CHECK_ERROR(Error, "must be finite", TanhNormal(one, one, kNan, 1));
  CHECK_ERROR(Error, "too large or too close", TanhNormal(one, one, 0, 1e39));
  CHECK_ERROR(Error, "too large or too close", TanhNormal(one, one, 1, 1 + 1e-12));
  CHECK_NOTHROW(TanhNormal(one.to(at::kDouble), one, 0, 1e39));
}

TEST_CASE("a scale of 0 has a sample and a mode, but no density") {
  const Tensor loc = ones_but(2), scale = torch::zeros({3, 3});
  const Normal normal(loc, scale);
  CHECK(normal.sample().equal(loc));
  CHECK(TanhNormal(loc, scale).sample().equal(loc.tanh()));
  CHECK_ERROR(Error, "needs a positive scale, but one is 0 at [1, 2]", Normal(loc, ones_but(0)).log_prob(loc));
  CHECK_ERROR(Error, "positive scale", normal.entropy());
  CHECK_ERROR(Error, "positive scale", normal.draw(Distribution::Pick::Mode));
  CHECK_ERROR(Error, "TanhNormal: a log-probability", TanhNormal(loc, scale).log_prob(scale));

  const TensorDict td({{"loc", loc}, {"scale", scale}}, {3});
  const ProbabilisticOptions options{.family = Family::Normal};
  CHECK(ProbabilisticModule({"loc", "scale"}, {"action"}, options).forward(td).get("action").equal(loc));
  CHECK_ERROR(Error, "positive scale", ProbabilisticModule({"loc", "scale"}, {"action", "p"}, options).forward(td));
}

TEST_CASE("a run that only finds shapes may give distributions made-up values") {
  const Tensor zeros = torch::zeros({2, 3});
  {
    const tensordict::detail::LenientDistributions lenient;
    CHECK(TanhNormal(zeros.log(), zeros).draw(Distribution::Pick::Mode).log_prob.sizes() == zeros.sizes());
    CHECK(Categorical(zeros / zeros).draw(Distribution::Pick::Sample).log_prob.numel() == 2);
    CHECK_ERROR(Error, "negative", Normal(zeros, zeros - 1));
  }
  CHECK_ERROR(Error, "positive scale", Normal(zeros, zeros).entropy());
}

TEST_CASE("draw keeps the log-probability of a saturated TanhNormal exact") {
  const Tensor loc = torch::zeros({2000}), scale = torch::full({2000}, 5.0);
  const auto [value, log_prob] = TanhNormal(loc, scale).draw(Distribution::Pick::Sample, seeded());
  const Tensor raw = (at::randn({2000}, seeded()) * 5).to(at::kDouble);
  const Tensor exact = -(raw / 5).square() / 2 - std::log(5 * std::sqrt(2 * std::numbers::pi)) + 2 * raw.cosh().log();
  CHECK((value.abs() == 1).any().item<bool>());
  CHECK(close(log_prob, exact.to(at::kFloat)));
}

TEST_CASE("a probabilistic module samples in training and takes the mode in evaluation") {
  const Tensor loc = leaf(torch::randn({4, 2, 3}));
  const TensorDict td({{"loc", loc}, {"scale", torch::ones({4, 2, 3})}}, {4, 2});
  const Normal normal(loc, td.get("scale"));
  ProbabilisticModule module({"loc", "scale"}, {"action", "log_prob"},
                             {.family = Family::Normal, .generator = seeded()});
  const ModulePtr copy = module.deep_copy();

  module.forward(td);
  CHECK(td.get("action").equal(normal.sample(seeded())));
  CHECK(td.get("action").requires_grad());
  CHECK(close(td.get("log_prob"), normal.log_prob(td.get("action")).sum(-1)));
  CHECK(copy->forward(td.copy()).get("action").equal(td.get("action")));

  module.eval();
  CHECK(module.forward(td).get("action").equal(loc));
  module.set_interaction(Interaction::Sample);
  CHECK(!module.forward(td).get("action").equal(loc));
}

TEST_CASE("without a generator, a probabilistic module follows LibTorch's seed") {
  ProbabilisticModule module({"logits"}, {"action"});
  const auto draw = [&](uint64_t seed) {
    at::manual_seed(seed);
    return module.forward(TensorDict({{"logits", torch::zeros({64, 5})}}, {64})).get("action");
  };
  CHECK(draw(1).equal(draw(1)));
  CHECK(!draw(1).equal(draw(2)));
}

TEST_CASE("MultiCategorical is one Categorical over every combination of its choices") {
  const std::vector<int64_t> sizes{2, 2, 3, 1, 2};
  at::Generator generator = seeded();
  const Tensor logits = leaf(at::randn({3, 10}, generator));
  const Tensor mask = at::ones({3, 10}, at::kBool);
  mask[0][5] = mask[1][0] = mask[1][6] = false;

  const Tensor combinations =
      at::cartesian_prod({at::arange(2), at::arange(2), at::arange(3), at::arange(1), at::arange(2)});
  const Tensor places = combinations + at::tensor({0, 2, 4, 7, 8});
  const auto of_each = [&](const Tensor& all) { return all.index({at::indexing::Slice(), places}); };
  const Categorical joint(of_each(logits).sum(-1), of_each(mask).all(-1));
  const MultiCategorical several(logits, sizes, mask);
  const Tensor log_probs = several.log_prob(combinations.unsqueeze(1)).t();
  CHECK(close(log_probs, joint.logits()));
  CHECK(close(several.entropy(), joint.entropy()));
  CHECK(several.mode().equal(combinations.index({joint.mode()})));
  const auto gradient = [&](const Tensor& log_prob, const Tensor& entropy) {
    return torch::autograd::grad({(log_prob.select(1, 23) + entropy).slice(0, 2).sum()}, {logits})[0];
  };
  CHECK(close(gradient(log_probs, several.entropy()), gradient(joint.logits(), joint.entropy())));

  const MultiCategorical many(logits.expand({5000, 3, 10}), sizes, mask);
  const auto [samples, their_log_probs] = many.draw(Distribution::Pick::Sample, generator);
  CHECK(finite(their_log_probs));
  CHECK(samples.unsqueeze(2).eq(combinations).all(-1).to(at::kFloat).mean(0).allclose(joint.probs(), 0, 0.025));

  CHECK_ERROR(ShapeError, "add up", MultiCategorical(logits, {4, 5}));
  CHECK_ERROR(ShapeError, "must be positive", MultiCategorical(logits, {10, 0}));
  CHECK_ERROR(ShapeError, "[..., 5]", several.log_prob(at::zeros({3}, at::kLong)));
  CHECK_ERROR(IndexError, "from 0 to 1", several.log_prob(at::tensor({0, 2, 0, 0, 0})));
  CHECK_ERROR(Error, "allows no choice", MultiCategorical(logits, sizes, at::arange(10) != 7));
}

}  // namespace tensordict::distributions_test
