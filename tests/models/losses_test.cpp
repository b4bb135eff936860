#include <tensordict/models/config/assemble.h>
#include <tensordict/models/config/document.h>
#include <tensordict/nn/distributions.h>

#include <support/errors.h>

using namespace tensordict;
using at::Tensor;

namespace {

/// Only describes a batch.
class Shapes : public DataSource {
 public:
  explicit Shapes(TensorDict batch) : batch_(std::move(batch)) {}
  Specs specs() const override {
    Specs specs;
    for (const auto& [key, value] : batch_.items()) {
      specs[key] = {value.tensor().sizes().slice(1).vec(), value.tensor().scalar_type()};
    }
    return specs;
  }
  TensorDict sample(int64_t /*batch_size*/, at::Generator& /*generator*/) override { return batch_; }

 private:
  TensorDict batch_;
};

/// The loss of each of two rows, which hold at least `x`.
Tensor loss(const std::string& fields, c10::ArrayRef<Item> items) {
  const TensorDict td(items, {2});
  Registry registry = Registry::builtin();
  registry.add_data("shapes", [&](const Config&) { return std::make_shared<Shapes>(td); });
  const Config config = tensordict::detail::parse_config(
      "{data: {type: shapes}, model: {type: identity, in_keys: [x]}, loss: {type: " + fields + "}}", "loss.yaml");
  return tensordict::detail::assemble(config, registry, tensordict::detail::Purpose::Training)
      .loss->deep_copy()
      ->forward(td)
      .get("loss");
}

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

TEST_CASE("masked positions have no effect on a loss or its gradient, whatever they hold") {
  const Tensor mask = padding_mask();
  const Tensor clean = torch::randn({2, 3, 5});
  const Tensor x = clean.masked_fill(~mask.unsqueeze(-1), NAN).requires_grad_();
  const Tensor labels = torch::randint(5, {2, 3}, at::kLong);
  const auto kept = [&](const Tensor& losses) { return (losses * mask).sum(1) / 2; };

  const Tensor entropy =
      loss("cross_entropy, in_keys: [x, y, m]", {{"x", x}, {"y", labels.masked_fill(~mask, -100)}, {"m", mask}});
  CHECK(close(entropy, kept(reference(clean, labels))));
  const Tensor squared = loss("mse, in_keys: [x, y, m]", {{"x", x}, {"y", torch::ones({2, 3, 5})}, {"m", mask}});
  CHECK(close(squared, kept((clean - 1).square().mean(2))));
  (entropy + squared).sum().backward();
  CHECK(x.grad().ne(0).any(2).equal(mask));
  CHECK(x.grad().isfinite().all().item<bool>());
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

TEST_CASE("a target that does not fit is an error") {
  const Tensor x = torch::randn({2, 5});
  CHECK_ERROR(ConfigError, "the target has shape",
              loss("mse, in_keys: [x, y]", {{"x", x}, {"y", torch::ones({2, 1})}}));
  CHECK_ERROR(ConfigError, "[logits, target] or", loss("cross_entropy, in_keys: [x]", {{"x", x}}));
  CHECK_ERROR(ConfigError, "at least one", loss("weighted_sum, terms: []", {{"x", x}}));
  CHECK_ERROR(IndexError, R"("y" holds the label 5, but there are 5 classes)",
              loss("cross_entropy, in_keys: [x, y]", {{"x", x}, {"y", torch::tensor({0, 5})}}));
}
