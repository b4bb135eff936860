#include <tensordict/models/config/pipeline/steps.h>
#include <tensordict/models/modules.h>
#include <tensordict/nn/distributions.h>

#include <support/errors.h>

namespace tensordict::losses_test {

using at::Tensor;

namespace {

/// All that a loss writes for two rows.
TensorDict results(const std::string& fields, c10::ArrayRef<Item> items) {
  const TensorDict td(items, {2});
  return parse_module("{type: " + fields + "}", tensordict::detail::specs_of(td))->deep_copy()->forward(td);
}

Tensor loss(const std::string& fields, c10::ArrayRef<Item> items) { return results(fields, items).get("loss"); }

bool close(const Tensor& a, const Tensor& b) { return a.sizes() == b.sizes() && a.allclose(b, 1e-4, 1e-5); }

/// ATen's loss at each position of `logits` [2, positions, classes].
Tensor reference(const Tensor& logits, const Tensor& target, double smoothing = 0) {
  return at::cross_entropy_loss(logits.flatten(0, 1), target.flatten(0, 1), {}, at::Reduction::None, -100, smoothing)
      .view({2, -1});
}

/// Keeps two positions of the first row, and none of the second.
Tensor padding_mask() { return torch::tensor({{true, true, false}, {false, false, false}}); }

}  // namespace

TEST_CASE("cross-entropy matches ATen on labels and on soft targets") {
  const Tensor x = torch::randn({2, 3, 5});
  for (const Tensor& y : {torch::randint(5, {2, 3}, at::kLong), torch::rand({2, 3, 5}).softmax(-1)}) {
    CHECK(close(loss("cross_entropy, in_keys: [x, y]", {{"x", x}, {"y", y}}), reference(x, y).mean(1)));
    CHECK(close(loss("cross_entropy, in_keys: [x, y], label_smoothing: 0.1", {{"x", x}, {"y", y}}),
                reference(x, y, 0.1).mean(1)));
    CHECK(close(loss("nll, in_keys: [x, y]", {{"x", x.log_softmax(-1)}, {"y", y}}), reference(x, y).mean(1)));
  }
}

TEST_CASE("masked positions have no effect on any loss or its gradient, whatever they hold") {
  at::manual_seed(0);
  const Tensor mask = padding_mask();
  const Tensor padded = ~mask.unsqueeze(-1);
  const Tensor labels = torch::randint(5, {2, 3}, at::kLong);
  const Tensor target = torch::rand({2, 3, 5});
  using Reference = std::function<Tensor(const Tensor&, const Tensor&)>;  // at each position
  const std::vector<std::pair<std::string, Reference>> cases{
      {"cross_entropy, in_keys: [x, labels, m]", [&](const Tensor& x, const Tensor&) { return reference(x, labels); }},
      {"cross_entropy, in_keys: [x, y, m]", [&](const Tensor& x, const Tensor&) { return reference(x, target); }},
      {"mse, in_keys: [x, y, m]", [&](const Tensor& x, const Tensor&) { return (x - target).square().mean(2); }},
      {"mae, in_keys: [x, y, m]", [&](const Tensor& x, const Tensor&) { return (x - target).abs().mean(2); }},
      {"mean, in_keys: [x, m]", [&](const Tensor& x, const Tensor&) { return x.mean(2); }},
      {"nll, in_keys: [x, s, y, m], distribution: normal",
       [&](const Tensor& x, const Tensor& s) { return -Normal(x, s).log_prob(target).sum(2); }},
      {"nll, in_keys: [x, s, y, m], distribution: tanh_normal",
       [&](const Tensor& x, const Tensor& s) { return -TanhNormal(x, s).log_prob(target).sum(2); }}};
  for (const auto& [fields, by_position] : cases) {
    for (const double padding : {0.0, -3.0, double{NAN}, double{INFINITY}}) {
      INFO(fields << ", padded with " << padding);
      const Tensor x = torch::randn({2, 3, 5}).requires_grad_();
      const Tensor s = (torch::rand({2, 3, 5}) + 0.5).requires_grad_();
      const Tensor expected = (by_position(x, s) * mask).sum(1) / 2;
      expected.sum().backward();

      const auto spoilt = [&](const Tensor& clean) { return clean.detach().masked_fill(padded, padding); };
      const Tensor bad_x = spoilt(x).requires_grad_();
      const Tensor bad_s = spoilt(s).requires_grad_();
      const Tensor got = loss(fields, {{"x", bad_x},
                                       {"s", bad_s},
                                       {"y", spoilt(target)},
                                       {"labels", labels.masked_fill(~mask, -100)},
                                       {"m", mask}});
      CHECK(close(got, expected));
      got.sum().backward();
      CHECK(close(bad_x.grad(), x.grad()));
      if (s.grad().defined()) CHECK(close(bad_s.grad(), s.grad()));
    }
  }
}

TEST_CASE("a mask as large as the logits rules classes out") {
  const Tensor x = torch::randn({2, 1, 5}).requires_grad_();
  const Tensor allowed = (torch::arange(5) < 3).expand({2, 1, 5});
  const Tensor y = (torch::rand({2, 1, 3})).softmax(-1);
  const Tensor losses = loss("cross_entropy, in_keys: [x, y, m], label_smoothing: 0.1",
                             {{"x", x}, {"y", at::pad(y, {0, 2})}, {"m", allowed}});
  CHECK(close(losses, reference(x.slice(2, 0, 3), y, 0.1).mean(1)));
  losses.sum().backward();
  CHECK(x.grad().isfinite().all().item<bool>());
}

TEST_CASE("the negative log-likelihood sums over an action's components") {
  const Tensor x = torch::randn({2, 3});
  const Tensor s = torch::rand({2, 3}) + 0.5;
  const Tensor y = torch::rand({2, 3});
  CHECK(close(loss("nll, in_keys: [x, s, y], distribution: normal", {{"x", x}, {"s", s}, {"y", y}}),
              -Normal(x, s).log_prob(y).sum(1)));
  CHECK(close(loss("nll, in_keys: [x, s, y], distribution: tanh_normal, high: 2", {{"x", x}, {"s", s}, {"y", y}}),
              -TanhNormal(x, s, -1, 2).log_prob(y).sum(1)));
}

TEST_CASE("a weighted sum adds its terms, and a last dimension of 1 does not broadcast") {
  const Tensor x = torch::randn({2, 1});
  const Tensor y = torch::randn({2});
  const Tensor z = torch::randn({2, 1});
  CHECK(close(loss("weighted_sum, terms: [{type: mse, in_keys: [x, y], weight: 3}, {type: mse, in_keys: [x, z]}]",
                   {{"x", x}, {"y", y}, {"z", z}}),
              3 * (x.squeeze(1) - y).square() + (x - z).square().squeeze(1)));
}

TEST_CASE("a weighted sum shows each term by its name, key or type, and hides no entry from a later term") {
  const Tensor x = torch::randn({2});
  const Tensor y = torch::randn({2});
  const TensorDict out = results(
      "weighted_sum, terms: [{type: mse, name: x, in_keys: [x, y], weight: 3}, {type: mean, in_keys: [x]}, "
      "{type: mean, in_keys: [y]}, {type: weighted_sum, out_keys: [rest], terms: [{type: mae, in_keys: [x, y]}]}]",
      {{"x", x}, {"y", y}});
  const TensorDict terms = out.get_tensordict("loss_terms");
  REQUIRE(terms.keys() == Keys{"x", "mean", "mean_2", "rest", "rest.mae"});
  CHECK(close(terms.get("x"), (x - y).square()));
  CHECK(close(terms.get("mean"), x));
  CHECK(close(terms.get("rest.mae"), (x - y).abs()));
  CHECK(close(out.get("loss"), 3 * (x - y).square() + x + y + (x - y).abs()));
}

TEST_CASE("accuracy counts the positions at which scores or labels are right") {
  const Tensor labels = torch::tensor({{0, 1, 1}, {1, 1, 1}});
  const Tensor scores = at::one_hot(torch::tensor({{0, 0, 1}, {1, 1, 1}})).to(at::kFloat);
  CHECK(close(loss("accuracy, in_keys: [x, y]", {{"x", scores}, {"y", labels}}), torch::tensor({2.F / 3, 1.F})));
  CHECK(close(loss("accuracy, in_keys: [x, y, m]", {{"x", scores.argmax(-1)}, {"y", labels}, {"m", padding_mask()}}),
              torch::tensor({0.5F, 0.F})));
  CHECK_ERROR(ConfigError, "scores of several classes",
              loss("accuracy, in_keys: [x, y]", {{"x", torch::ones({2, 1})}, {"y", torch::ones({2}, at::kLong)}}));
}

TEST_CASE("a target that does not fit is an error") {
  const Tensor x = torch::randn({2, 5});
  CHECK_ERROR(ConfigError, "the target has shape",
              loss("mse, in_keys: [x, y]", {{"x", x}, {"y", torch::ones({2, 1})}}));
  CHECK_ERROR(ConfigError, "[logits, target] or", loss("cross_entropy, in_keys: [x]", {{"x", x}}));
  CHECK_ERROR(ConfigError, "at least one", loss("weighted_sum, terms: []", {{"x", x}}));
  CHECK_ERROR(IndexError, R"("y" holds the label 5, but there are 5 classes)",
              loss("cross_entropy, in_keys: [x, y]", {{"x", x}, {"y", torch::tensor({0, 5})}}));
}

}  // namespace tensordict::losses_test
