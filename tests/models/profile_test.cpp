#include <tensordict/core/ops.h>
#include <tensordict/models/profile.h>
#include <tensordict/nn/make_module.h>
#include <tensordict/nn/sequential.h>
#include <tensordict/nn/state.h>

#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>

#include "support/errors.h"

namespace tensordict::profile_test {

namespace {

constexpr double kNoTimeLimit = 1e6;

/// Node i holds i, in 4 floats and one int64.
Tree counting_tree() {
  const at::Tensor numbers = torch::arange(50);
  const TensorDict rows({{"x", numbers.unsqueeze(1).repeat({1, 4}).to(at::kFloat)}, {{"stats", "n"}, numbers}}, {50});
  Tree tree(rows.index({0}), 64);
  tree.add_children(tree.root().id(), numbers.slice(0, 1), rows.index({at::indexing::Slice(1)}));
  return tree;
}

std::shared_ptr<SequentialTensorDict> nested_model() {
  using Steps = std::vector<SequentialTensorDict::Step>;
  const auto trunk =
      std::make_shared<SequentialTensorDict>(Steps{{"in", make_module(torch::nn::Linear(4, 8), {"x"}, {"h"})},
                                                   {"norm", make_module(torch::nn::BatchNorm1d(8), {"h"}, {"h"})}});
  return std::make_shared<SequentialTensorDict>(
      Steps{{"trunk", trunk}, {"head", make_module(torch::nn::Linear(8, 1), {"h"}, {"y"})}});
}

std::vector<double> durations_of(const Profile& result, const std::string& name) {
  std::vector<double> durations;
  for (const Profile::Span& span : result.spans) {
    if (span.name == name) durations.push_back(span.duration_us);
  }
  std::ranges::sort(durations);
  return durations;
}

}  // namespace

TEST_CASE("a profile covers each batch size and each step of nested sequences") {
  const ModulePtr loss = make_module([](const at::Tensor& y) { return y.square(); }, {"y"}, {"loss"});
  const Profile result = profile(counting_tree(), *nested_model(),
                                 {.batch_sizes = {2, 70}, .repeats = 4, .seconds = kNoTimeLimit, .loss = loss});
  CHECK(result.nodes == 50);
  REQUIRE(result.gather.size() == 2);
  CHECK(result.gather[1].bytes == 70 * (4 * 4 + 8));
  CHECK(std::abs(result.gather[1].rows_per_s * result.gather[1].tree.median_us / 1e6 - 70) < 1e-6);
  CHECK(std::abs(result.gather[1].gb_per_s * 1e9 / result.gather[1].rows_per_s - 24) < 1e-6);
  std::vector<std::string> names;
  double shares = 0;
  for (const Profile::Module& module : result.modules) {
    if (module.batch_size != 70) continue;
    names.push_back(module.name);
    shares += module.share;
  }
  CHECK(names == std::vector<std::string>{"trunk.in", "trunk.norm", "head", "loss"});
  CHECK(std::abs(shares - 1) < 1e-9);
  CHECK(result.passes.at(1).backward.value_or(Profile::Timing{}).samples == 4);
  CHECK(to_table(result).find("(backward)") != std::string::npos);
}

TEST_CASE("a timing is the median and the 99th percentile of its samples") {
  const ModulePtr model = make_module([](const at::Tensor& x) { return x; }, {"x"}, {"y"});
  const Profile result =
      profile(counting_tree(), *model, {.batch_sizes = {3}, .repeats = 201, .seconds = kNoTimeLimit});
  const std::vector<double> sorted = durations_of(result, "stack");
  REQUIRE(sorted.size() == 201);
  CHECK(result.gather[0].stack.median_us == sorted[100]);
  CHECK(result.gather[0].stack.p99_us == sorted[198]);
  CHECK_FALSE(result.passes[0].backward.has_value());
  CHECK(profile(counting_tree(), *model, {.seconds = 0}).modules[0].forward.samples == 3);
}

TEST_CASE("the profiled model sees gathered nodes, or the batches that it is given") {
  std::vector<at::Tensor> seen;
  const ModulePtr model =
      make_module([&](const at::Tensor& n) { return seen.emplace_back(n); }, {{"stats", "n"}}, {"y"});
  profile(counting_tree(), *model, {.batch_sizes = {2000}, .repeats = 1});
  REQUIRE(seen.size() >= 2);
  CHECK(seen[1].bincount().gt(0).equal(torch::ones({50}, at::kBool)));
  const auto make_batch = [](int64_t size) { return TensorDict({{{"stats", "n"}, torch::full({size}, -1)}}, {size}); };
  profile(counting_tree(), *model, {.batch_sizes = {5}, .repeats = 1, .make_batch = make_batch});
  CHECK(seen.back().equal(torch::full({5}, -1)));
}

TEST_CASE("the profiler runs matrix products in bfloat16 if asked") {
  at::ScalarType dtype = at::kFloat;
  const auto square = [&](const at::Tensor& x) {
    at::Tensor product = x.mm(x.t());
    dtype = product.scalar_type();
    return product;
  };
  profile(counting_tree(), *make_module(square, {"x"}, {"y"}), {.batch_sizes = {2}, .repeats = 1, .bfloat16 = true});
  CHECK(dtype == at::kBFloat16);
}

TEST_CASE("profiling leaves weights, gradients and buffers as they were") {
  const auto model = nested_model();
  const TensorDict before = state_dict(*model).clone();
  profile(counting_tree(), *model, {.batch_sizes = {8}, .repeats = 2});
  CHECK(equal(state_dict(*model), before));
  for (const at::Tensor& weight : model->parameters()) CHECK_FALSE(weight.grad().defined());
}

TEST_CASE("the profiler refuses options out of range, and a model that needs other keys") {
  const Tree tree = counting_tree();
  const ModulePtr model = make_module([](const at::Tensor& x) { return x; }, {"z"}, {"y"});
  CHECK_ERROR(ConfigError, "[4, 0]", profile(tree, *model, {.batch_sizes = {4, 0}}));
  CHECK_ERROR(ConfigError, "at least one", profile(tree, *model, {.batch_sizes = {}}));
  CHECK_ERROR(ConfigError, "repeats", profile(tree, *model, {.repeats = 0}));
  CHECK_ERROR(ConfigError, "seconds", profile(tree, *model, {.seconds = -1}));
  CHECK_ERROR(KeyError, "\"z\"", profile(tree, *model));
}

}  // namespace tensordict::profile_test
