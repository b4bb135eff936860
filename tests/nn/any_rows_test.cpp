// On a forest, one plan serves any number of rows.

#include <tensordict/nn/make_module.h>

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>

#include "differences.h"

namespace tensordict::testing::any_rows_test {

namespace {

struct RowsCase {
  const char* name;
  Custom::Function function;
};

/// Below, at and beyond the number that is recorded; a multiple of that; the width; and one that broadcasts.
void check_at_many_sizes(const RowsCase& one, const std::function<void(const Twins&)>& then) {
  INFO(one.name);
  for (const bool is_pure : {false, true}) {
    Twins twins([&] {
      return std::make_shared<Custom>(one.function, std::vector<std::vector<int64_t>>{{6, 6}, {6}}, is_pure);
    });
    twins.gives_forests = true;
    const std::vector<int64_t> sizes =
        is_pure ? std::vector<int64_t>{700, 3} : std::vector<int64_t>{7, 2, 251, 502, 6, 1, 333};
    for (const int64_t rows : sizes) {
      for (const Way way : {Way::Backward, Way::Autograd, Way::Inference})
        twins.check(at::randn({rows, 6}).requires_grad_(), way);
    }
    then(twins);
  }
}

Tensor classes_of(const Tensor& x) { return x.argmax(-1); }

}  // namespace

TEST_CASE("What keeps to its rows has kernels at any number of them") {
  const std::vector<RowsCase> cases{
      {"layers", [](const Tensor& x, Custom& m) { return at::linear(at::linear(x, m.w[0], m.w[1]).relu(), m.w[0]); }},
      {"gates",
       [](const Tensor& x, Custom& m) {
         const auto parts = at::cat({x.matmul(m.w[0]), x * m.w[1]}, 1).chunk(3, 1);
         return parts[0].sigmoid() * parts[1].tanh() + parts[2].slice(1, 0, 1);
       }},
      {"norms", [](const Tensor& x,
                   Custom& m) { return at::layer_norm(x, {6}, m.w[1], m.w[1]).softmax(-1) / x.norm(2, -1, true); }},
      {"gru",
       [](const Tensor& x, Custom& m) {
         return at::gru_cell(x, x.new_zeros({x.size(0), 2}) + x.slice(1, 2, 4), m.w[0], m.w[0].slice(1, 0, 2), m.w[1],
                             m.w[1]);
       }},
      {"shapes",
       [](const Tensor& x, Custom& m) {
         return (x.view({x.size(0) * 2, 3}).mm(m.w[0].slice(0, 0, 3)).reshape({x.size(0), 2, 6}).sum(1) +
                 m.w[1].expand({x.size(0), 6}));
       }},
      {"look-ups",
       [](const Tensor& x, Custom& m) {
         return (at::embedding(m.w[0], classes_of(x)) * x).log_softmax(-1).gather(1, classes_of(-x).unsqueeze(1));
       }},
      {"cross entropy",
       [](const Tensor& x, Custom& m) {
         return at::cross_entropy_loss(x * m.w[1], classes_of(-x), {}, at::Reduction::None);
       }},
      {"draws",
       [](const Tensor& x, Custom& m) {
         return at::dropout(x * m.w[1], 0.5, true) + at::rand({x.size(0), 6}) * at::randn_like(x);
       }},
      {"a sum of all", [](const Tensor& x, Custom& m) { return x * (x * m.w[1]).sum(0) / x.size(0); }}};
  for (const RowsCase& one : cases) {
    check_at_many_sizes(one, [&](const Twins& twins) { twins.check_planned(); });
  }
}

TEST_CASE("What mixes, counts or cuts its rows is right at any number of them") {
  const std::vector<RowsCase> cases{
      {"batch norm",
       [](const Tensor& x, Custom& m) {
         return at::batch_norm(x, m.w[1], {}, m.mean, m.variance, x.size(0) > 1, 0.1, 0.1, false);
       }},
      {"mean", [](const Tensor& x, Custom& m) { return (x - x.mean(0)) * m.w[1] + x.var(0, false); }},
      {"along rows",
       [](const Tensor& x, Custom& m) { return (x * m.w[1]).softmax(0) + x.flip(0).roll(1, 0).cumsum(0); }},
      {"first rows", [](const Tensor& x, Custom& m) { return x * m.w[1] + x.slice(0, 0, 300).sum(0) + x[0]; }},
      {"pieces", [](const Tensor& x, Custom&) { return x * static_cast<int64_t>(x.split(300).size()); }},
      {"twice the rows", [](const Tensor& x, Custom& m) { return at::cat({x, x * m.w[1]}).tanh().chunk(2)[1]; }},
      {"pairs", [](const Tensor& x, Custom& m) { return x.mm(x.t()).softmax(-1).mm(x.mm(m.w[0])); }},
      {"other rows",
       [](const Tensor& x, Custom& m) { return (x * m.w[1]).index_select(0, classes_of(x).clamp_max(x.size(0) - 1)); }},
      {"positions", [](const Tensor& x, Custom& m) { return x * m.w[1] * at::arange(x.size(0)).unsqueeze(1); }},
      {"a size like the rows", [](const Tensor& x, Custom& m) { return x.mm(m.w[0] + at::ones({6, 6})); }},
      {"a width like the rows",
       [](const Tensor& x, Custom& m) { return (x * m.w[1]).sum(1, true).expand({-1, 251}).cumsum(1); }},
      {"a constant as long as the recording",
       [](const Tensor& x, Custom& m) { return x * m.w[1] * at::cat({at::ones({200}), at::ones({51})}).sum() / 99; }},
      {"a shift back by as many as the recording has",
       [](const Tensor& x, Custom& m) { return (x * m.w[1]).roll(-251, 1); }},
      {"convolution", [](const Tensor& x, Custom& m) { return at::conv1d(x.unsqueeze(1), m.w[1].view({2, 1, 3})); }},
      {"a branch on the rows", [](const Tensor& x, Custom& m) { return x.size(0) > 100 ? x * m.w[1] : x.mm(m.w[0]); }},
      {"in place",
       [](const Tensor& x, Custom& m) { return (x + m.mean.add_(x.detach().amax(0))).mul_(m.w[1].detach()); }}};
  for (const RowsCase& one : cases) check_at_many_sizes(one, [](const Twins&) {});
}

TEST_CASE("A step that looks up rows by their numbers takes more of them than were recorded") {
  const Tensor weight = at::randn({6}).requires_grad_();
  for (const at::ScalarType dtype : {at::kLong, at::kInt}) {
    const auto look_up = [&](const Tensor& x, const Tensor& row) { return (x * weight).index_select(0, row).tanh(); };
    for (const std::vector<int64_t>& sizes : {std::vector<int64_t>{7, 700}, {700}}) {
      const auto fast = accelerate(make_module(look_up, {"x", "row"}, {"y"}));
      for (const int64_t rows : sizes) {
        CAPTURE(dtype, sizes, rows);
        const Tensor x = at::randn({rows, 6}).requires_grad_(), row = at::arange(rows, dtype).flip(0);
        const TensorDict forest({{"x", x}, {"row", row}, {"parent", at::full({rows}, -1, at::kLong)}}, {rows});
        // Asking for fewer gradients plans the backward pass again.
        const std::vector<Tensor> leaves = rows == 7 ? std::vector{x, weight} : std::vector{x};
        check_near(torch::autograd::grad({fast->forward(forest.copy()).get("y").sum()}, leaves)[0],
                   torch::autograd::grad({look_up(x, row).sum()}, leaves)[0]);
      }
      const std::string fallbacks = c10::Join("; ", fast->fallbacks());
      CHECK_THAT(fallbacks, !Catch::Matchers::ContainsSubstring("out of range"));
      if (dtype == at::kLong) CHECK_THAT(fallbacks, !Catch::Matchers::ContainsSubstring("number of rows"));
    }
  }
}

TEST_CASE("A table with a column named parent is planned for its own size, like any other") {
  const auto fast = accelerate(std::make_shared<Custom>([](const Tensor& x, Custom&) { return x - x.mean(0); }));
  for (const Tensor& parent : {at::arange(8), at::arange(8) * 9 - 1}) {
    const Tensor x = at::randn({8, 6});
    check_near(fast->forward({{{"x", x}, {"parent", parent}}, {8}}).get("y"), x - x.mean(0));
  }
  if (tensordict::detail::element_kernels() != nullptr) CHECK(c10::Join("; ", fast->fallbacks()).empty());
}

TEST_CASE("One plan serves more sizes than are kept, on any number of threads, and gives the same bits each time") {
  const int threads = at::get_num_threads();
  const auto restore = c10::make_scope_exit([&] { at::set_num_threads(threads); });
  at::set_num_threads(2);
  Twins twins([] {
    return std::make_shared<Custom>([](const Tensor& x, Custom& m) { return at::linear(x, m.w[0], m.w[1]).tanh() * x; },
                                    std::vector<std::vector<int64_t>>{{64, 64}, {64}});
  });
  twins.gives_forests = true;
  const Tensor x = at::randn({9000, 64});
  const auto run = [&](int64_t rows) {
    const at::NoGradGuard no_grad;
    return twins.fast->forward({{{"x", x.narrow(0, 0, rows)}, {"parent", at::full({rows}, -1, at::kLong)}}, {rows}})
        .get("y");
  };
  const Tensor first = run(40);
  twins.check(x.clone().requires_grad_(), Way::Autograd);
  for (int64_t rows = 2; rows < 1100; ++rows) run(rows);
  const PlanProfile profile;
  CHECK(run(40).equal(first));
  twins.check_planned();
  const auto is_product = [](const PlanProfile::Kernel& kernel) {
    return kernel.name == "product [rows, 64, 64]" && std::lround(kernel.flops) == 2 * 40 * 64 * 64;
  };
  if (tensordict::detail::element_kernels() != nullptr) CHECK(std::ranges::any_of(profile.kernels(), is_product));
}

}  // namespace tensordict::testing::any_rows_test
