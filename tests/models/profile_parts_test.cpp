// What the profiler finds inside a model.

#include <tensordict/models/modules/mlp.h>
#include <tensordict/models/profile.h>
#include <tensordict/models/transformer.h>
#include <tensordict/nn/kernels/linear.h>
#include <tensordict/nn/kernels/product.h>
#include <tensordict/nn/linear.h>
#include <tensordict/nn/make_module.h>

#include <ATen/record_function.h>
#include <catch2/catch_approx.hpp>
#include <nlohmann/json.hpp>
#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/linear.h>

#include <thread>

#include "support/errors.h"

namespace tensordict::profile_parts_test {

using Catch::Approx;
using Names = std::vector<std::string>;
using Part = Profile::Part;
using Sizes = std::vector<int64_t>;

namespace {

Profile profile_on(TensorDictModule& model, const TensorDict& batch, ProfileOptions options = {}) {
  options.batch_sizes = {batch.size(0)};
  options.repeats = 3;
  options.make_batch = [&](int64_t /*size*/) { return batch; };
  return profile(model, options);
}

TensorDict batch_of(const Sizes& shape) { return TensorDict({{"x", torch::rand(shape)}}, {shape[0]}); }

void list_parts(const std::vector<Part>& parts, std::vector<const Part*>& all) {
  for (const Part& part : parts) {
    all.push_back(&part);
    list_parts(part.parts, all);
  }
}

std::vector<const Part*> all_parts(const Profile& result) {
  std::vector<const Part*> all;
  list_parts(result.parts, all);
  return all;
}

Names names_in(const Profile& result) {
  Names names;
  for (const Part* part : all_parts(result)) names.push_back(part->name);
  return names;
}

Part part_named(const Profile& result, const std::string& name) {
  const std::vector<const Part*> all = all_parts(result);
  const auto found = std::ranges::find(all, name, &Part::name);
  INFO(name << " among " << c10::Join(", ", names_in(result)));
  REQUIRE(found != all.end());
  return **found;
}

double calls_of(const Profile::Work& work, const std::string& operation) {
  const auto found = std::ranges::find(work.operations, operation, &Profile::Operation::name);
  return found != work.operations.end() ? found->calls : 0;
}

/// Plain LibTorch, which knows nothing of tensordicts.
struct Gate : torch::nn::Module {
  at::Tensor forward(const at::Tensor& x) { return down(up(x).sigmoid()); }

  torch::nn::Linear up = register_module("up", torch::nn::Linear(4, 16));
  torch::nn::Linear down = register_module("down", torch::nn::Linear(16, 4));
};

class Mine : public TensorDictModule {
 public:
  explicit Mine(std::chrono::milliseconds wait = {}) : TensorDictModule({"x"}, {"y"}), wait_(wait) {}

 private:
  void compute(TensorDict& td) override {
    at::Tensor x = td.get("x");
    for (const auto& gate : *gates_) x = x + gate->as<Gate>()->forward(x);
    {
      RECORD_USER_SCOPE("mix");
      x = x.mm(x.t()).mm(x);
      std::this_thread::sleep_for(wait_);
    }
    head_->forward(td.set("h", x));
  }

  std::chrono::milliseconds wait_;
  torch::nn::ModuleList gates_ =
      register_module("gates", torch::nn::ModuleList(std::make_shared<Gate>(), std::make_shared<Gate>()));
  ModulePtr head_ = register_module("head", std::make_shared<Mlp>("h", "y", MlpOptions{4, {}, 2}));
};

/// Runs the fused kernels, which `Linear` and the Transformer choose only on some processors.
class Fused : public TensorDictModule {
 public:
  Fused() : TensorDictModule({"x"}, {"y"}) {}

 private:
  void compute(TensorDict& td) override {
    const at::Tensor x = tensordict::detail::onednn_linear(td.get("x"), in_->weight, in_->bias, at::kFloat);
    RECORD_USER_SCOPE("gate");
    td.set("y", tensordict::detail::onednn_feed_forward(x, gate_->up->weight, {}, gate_->down->weight, {}, at::kFloat));
  }

  std::shared_ptr<Linear> in_ = register_module("in", std::make_shared<Linear>(3, 4));
  std::shared_ptr<Gate> gate_ = register_module("gate", std::make_shared<Gate>());
};

}  // namespace

TEST_CASE("a subclass's plain layers, scopes and modules are parts, with their own FLOPs in both directions") {
  Mine model;
  const Profile result = profile_on(model, batch_of({5, 4}));
  CHECK(names_in(result) == Names{"model", "gates", "gates.0", "gates.0.up", "gates.0.down", "gates.1", "gates.1.up",
                                  "gates.1.down", "mix", "head", "head.0"});
  const Part up = part_named(result, "gates.0.up");
  CHECK(up.type == "LinearImpl");
  CHECK(up.shape == Sizes{5, 16});
  CHECK(up.forward.flops == 2 * 5 * 4 * 16);
  // The batch needs no gradient, so the first layer has one product to do and the others two.
  CHECK(up.backward.value().flops == up.forward.flops);
  CHECK(part_named(result, "gates.1.up").backward.value().flops == 2 * up.forward.flops);
  CHECK(part_named(result, "mix").forward.flops == 2 * (2 * 5 * 4 * 5));
  CHECK(part_named(result, "mix").backward.value().flops == 4 * (2 * 5 * 4 * 5));
  CHECK(result.parts[0].forward.flops == 4 * 640 + 400 + 2 * 5 * 4 * 2);
  CHECK(result.parts[0].shape == Sizes{5, 2});

  const Part gate = part_named(result, "gates.1");
  CHECK(calls_of(gate.forward, "aten::sigmoid") == 1);
  CHECK(calls_of(gate.backward.value(), "aten::sigmoid_backward") == 1);
  CHECK(calls_of(gate.forward, "aten::add") == 0);
  CHECK(calls_of(up.forward, "aten::sigmoid") == 0);
  CHECK(gate.forward.allocations == 3);
  CHECK(gate.forward.allocated_bytes == 4 * 5 * (16 + 16 + 4));
  CHECK(part_named(result, "mix").type == "scope");
}

TEST_CASE("parts add up to their parent, and to the times that were taken without an observer") {
  Mine model;
  const ModulePtr loss = make_module([](const at::Tensor& y) { return y.square(); }, {"y"}, {"loss"});
  const Profile result = profile_on(model, batch_of({5, 4}), {.loss = loss});
  for (const Part* part : all_parts(result)) {
    double forward = part->forward.own_us;
    double backward = part->backward.value().own_us;
    for (const Part& inner : part->parts) {
      forward += inner.forward.median_us;
      backward += inner.backward.value().median_us;
    }
    CHECK(forward == Approx(part->forward.median_us));
    CHECK(backward == Approx(part->backward->median_us));
  }
  REQUIRE(result.parts.size() == 2);
  for (const int i : {0, 1}) CHECK(result.parts[i].forward.median_us == Approx(result.modules[i].forward.median_us));
  CHECK(result.parts[0].backward->median_us + result.parts[1].backward->median_us ==
        Approx(result.passes[0].backward.value().median_us));
}

TEST_CASE("the closing line names a part that waits, or a batch or an optimizer that does") {
  constexpr std::chrono::milliseconds kWait(40);
  const auto summary = [](const Profile& result) {
    const std::string line = nlohmann::json::parse(to_json(result)).at("summary");
    CHECK(to_table(result).ends_with("\n" + line + "\n"));
    return line;
  };
  const auto wait = [&] { std::this_thread::sleep_for(kWait); };
  const auto slow_split = [&](const TensorDict& batch) {
    wait();
    return std::vector<TensorDict>(1, batch);
  };
  Mine slow(kWait);
  Mine quick;
  using Catch::Matchers::ContainsSubstring;
  CHECK_THAT(summary(profile_on(slow, batch_of({5, 4}))), ContainsSubstring("the costliest part is mix"));
  CHECK_THAT(summary(profile_on(quick, batch_of({5, 4}), {.split = slow_split})),
             ContainsSubstring("; building the batch"));
  CHECK_THAT(summary(profile_on(quick, batch_of({5, 4}), {.update = wait})), ContainsSubstring("; the optimizer"));
}

TEST_CASE("a Transformer's blocks show their attention and feed-forward layers, on every path of attention") {
  constexpr int64_t kRows = 3 * 5;
  // The packed kernel takes heads of 16 and ATen's fused one heads of 4; with dropout, there are plain products.
  for (const auto& [heads, dropout] : {std::pair{2, 0.0}, {8, 0.0}, {2, 0.1}}) {
    CAPTURE(heads, dropout);
    TransformerOptions options{.width = 32, .heads = heads};
    options.vocab_size = 7;
    options.context = 5;
    options.decoder_layers = 2;
    options.dropout = dropout;
    Transformer model(options);
    const Profile result = profile_on(model, TensorDict({{"tokens", torch::randint(7, {3, 5}, at::kLong)}}, {3}));
    const auto check_flops = [&](const std::string& name, int64_t multiply_adds) {
      const Part part = part_named(result, name);
      CHECK(part.forward.flops == 2 * multiply_adds);
      CHECK(part.backward.value().flops == 4 * multiply_adds);
    };
    for (const std::string block : {"decoder.0", "decoder.1"}) {
      check_flops(block + ".attention", kRows * (32 * 96 + 2 * 5 * 32 + 32 * 32));
      check_flops(block + ".attention.qkv", kRows * 32 * 96);
      check_flops(block + ".feed_forward", kRows * 2 * 32 * 128);
    }
    check_flops("head", kRows * 32 * 7);
    check_flops("decoder.embedding", 0);
  }
}

TEST_CASE("kernels outside ATen are operations, with the FLOPs that they declare") {
  const auto cube = [](const at::Tensor& x) {
    RECORD_USER_SCOPE_WITH_INPUTS("cube", std::vector<c10::IValue>{2.0 * x.numel()});
    return x * x * x;
  };
  const Part part = profile_on(*make_module(cube, {"x"}, {"y"}), batch_of({5, 4})).parts.at(0);
  CHECK(part.forward.flops == 40);
  CHECK(calls_of(part.forward, "cube") == 1);
  CHECK_FALSE(part.backward.has_value());

  if (!tensordict::detail::onednn_supports(at::kFloat)) return;
  Fused model;
  const Profile result = profile_on(model, batch_of({5, 3}));
  CHECK(names_in(result) == Names{"model", "in", "gate"});
  CHECK(part_named(result, "in").forward.flops == 2 * 5 * 3 * 4);
  CHECK(part_named(result, "in").backward.value().flops == 2 * 5 * 3 * 4);
  const Part gate = part_named(result, "gate");
  CHECK(gate.type == "Gate");
  CHECK(gate.forward.flops == 2 * 640);
  CHECK(gate.backward.value().flops == 4 * 640);
  CHECK(calls_of(gate.forward, "tensordict::gelu") == 1);
  CHECK(calls_of(gate.backward.value(), "tensordict::matrix_product") == 4);
}

TEST_CASE("a part on tuned kernels has the shape of its result, and not of their scratch memory") {
  if (!tensordict::detail::onednn_supports(at::kFloat)) SKIP("this build has no oneDNN");
  Fused model;
  const Profile result = profile_on(model, batch_of({20, 10, 3}));
  CHECK(part_named(result, "in").shape == Sizes{20, 10, 4});
  CHECK(part_named(result, "gate").shape == Sizes{20, 10, 4});
}

TEST_CASE("a convolution's FLOPs follow its stride and its groups") {
  const torch::nn::Conv2d plain(torch::nn::Conv2dOptions(4, 6, 3).stride(2).groups(2));
  const Part part = profile_on(*make_module(plain, {"x"}, {"y"}), batch_of({2, 4, 7, 7})).parts.at(0);
  CHECK(part.forward.flops == 2 * (2 * 6 * 3 * 3) * (2 * 3 * 3));
  CHECK(part.backward.value().flops == part.forward.flops);
  const torch::nn::ConvTranspose2d transposed(4, 6, 3);
  const auto spread = [&](const at::Tensor& x) { return at::conv_transpose2d(x, transposed->weight); };
  CHECK(profile_on(*make_module(spread, {"x"}, {"y"}), batch_of({2, 4, 7, 7})).parts.at(0).forward.flops ==
        2 * (2 * 4 * 7 * 7) * (6 * 3 * 3));
}

TEST_CASE("padding is counted in the pieces that run, and memory at its peak") {
  const at::Tensor mask = torch::arange(10).lt(torch::tensor({10, 2, 1, 3}).unsqueeze(1));
  const at::Tensor holes = torch::arange(10).remainder(2).eq(0).expand({4, 10});
  const TensorDict batch({{"x", torch::rand({4, 10})}, {"mask", mask}, {"action_mask", holes}}, {4});
  const auto chain = [](const at::Tensor& x) {
    at::Tensor y = x;
    for (int i = 0; i < 3; ++i) y = y.exp().neg_().view_as(x);
    return y;
  };
  const ModulePtr model = make_module(chain, {"x"}, {"y"});
  const auto entry = [](const Profile& result, const std::string& name) {
    return *std::ranges::find(result.passes[0].entries, name, &Profile::Entry::name);
  };
  const Profile whole = profile_on(*model, batch);
  CHECK(entry(whole, "mask").padding.value() == Approx(24.0 / 40));
  CHECK_FALSE(entry(whole, "action_mask").padding.has_value());
  CHECK(entry(whole, "x").shape == Sizes{4, 10});
  CHECK(whole.passes[0].memory.batch == 160 + 40 + 40);
  CHECK(whole.parts[0].forward.allocations == 3);
  CHECK(whole.passes[0].memory.peak == 2 * 160);

  const auto split = [&](const TensorDict& rows) {
    const TensorDict rest({{"x", torch::rand({3, 3})}, {"mask", mask.slice(0, 1).slice(1, 0, 3)}}, {3});
    return std::vector<TensorDict>{rows.index({at::indexing::Slice(0, 1)}), rest};
  };
  const Profile cut = profile_on(*model, batch, {.split = split});
  CHECK(entry(cut, "mask").padding.value() == Approx(3.0 / 19));
  CHECK(cut.passes[0].pieces == 2);
  CHECK(entry(cut, "x").shape == cut.parts[0].shape);
  CHECK(cut.passes[0].forward.samples == 3);
  CHECK(calls_of(cut.parts[0].forward, "aten::exp") == 6);
}

TEST_CASE("the trace nests from a pass down to its operations") {
  Mine model;
  const auto events = nlohmann::json::parse(to_chrome_trace(profile_on(model, batch_of({5, 4})))).at("traceEvents");
  std::vector<std::pair<std::string, double>> open;  // with the time of its end
  Names paths;
  for (const nlohmann::json& event : events) {
    const double start = event.at("ts");
    const double end = start + event.at("dur").get<double>();
    if (event.at("tid") != 1 || end == start) continue;
    while (!open.empty() && open.back().second <= start) open.pop_back();
    CHECK((open.empty() || end <= open.back().second));
    open.emplace_back((open.empty() ? "" : open.back().first + "/") + event.at("name").get<std::string>(), end);
    paths.push_back(open.back().first);
  }
  CHECK(std::ranges::count(paths, "forward/model/gates/gates.1/gates.1.up/aten::addmm") == 1);
  CHECK(std::ranges::count(paths, "backward/model/mix/aten::mm") == 4);
}

TEST_CASE("a model that throws under the observer leaves nothing watching") {
  int calls = 0;
  const auto flaky = [&](const at::Tensor& x) { return ++calls > 5 ? x.mm(x) : x; };
  CHECK_ERROR(Error, "cannot be multiplied", profile_on(*make_module(flaky, {"x"}, {"y"}), batch_of({5, 4})));
  CHECK_FALSE(at::hasThreadLocalCallbacks());
  Mine model;
  CHECK_ERROR(ConfigError, "make_batch", profile(model, {}));
}

}  // namespace tensordict::profile_parts_test
