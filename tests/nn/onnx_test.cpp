// ONNX Runtime runs what export_onnx writes, at other sizes than the example's.

#include <tensordict/nn/compile.h>
#include <tensordict/nn/linear.h>
#include <tensordict/nn/make_module.h>
#include <tensordict/nn/onnx.h>
#include <tensordict/nn/probabilistic.h>
#include <tensordict/nn/sequential.h>

#include "nn/onnx_functions.h"
#include "support/errors.h"

namespace tensordict::testing::onnx_test {

using at::Tensor;
using at::indexing::Slice;

namespace {

using Names = std::vector<std::string>;

/// `x` is [batch, length, 4].
void check_on_sequences(Functions::List list) {
  at::manual_seed(0);
  Functions module(std::move(list));
  OnnxModel model = exported(module, noise({1, 6, 4}));
  REQUIRE(model.input_shape(0) == "[batch, x_length, 4]");
  model.check_agrees(module, noise({1, 5, 4}));
  model.check_agrees(module, noise({3, 9, 4}));
}

Tensor whole(const Tensor& x) { return (x * 9).to(at::kLong); }
Tensor places(const Tensor& x) { return x.argsort(int64_t{-1}); }

Tensor changed(const Tensor& x, const std::function<void(Tensor&)>& change) {
  Tensor y = x.clone();
  change(y);
  return y;
}

}  // namespace

TEST_CASE("exported arithmetic and logic agree with ATen") {
  check_on_sequences({OF_X(x.abs().sqrt() + x.exp() - x.square().log1p() * x.sign() / (x.cosh() + 1)),
                      OF_X(x.sin() + x.cos() + x.tanh().tan() + x.atan() + x.sinh() + x.asinh() + x.erf() + x.expm1()),
                      OF_X(x.tanh().asin() + x.sin().div(2).acos() + x.sin().div(2).atanh() + x.abs().add(2).acosh()),
                      OF_X(x.abs().log() + x.abs().log2() + x.abs().log10() + x.exp().rsqrt() + x.exp().reciprocal()),
                      OF_X(x.floor() + 2 * x.ceil() + 4 * x.round() + 8 * x.trunc() + x.round(1)),
                      OF_X(x.to(at::kDouble).cos()),
                      OF_X(at::add(x, x.neg(), 3) + at::sub(x, 2, 0.5) + at::rsub(x, 1, 2) + (1 - x) + 2 / x.exp()),
                      OF_X(x.pow(3) + at::pow(2, x) + x.abs().pow(x)),
                      OF_X(x / x.size(1) + x.size(0) * x.size(1)),
                      OF_X(whole(x) / 2),
                      OF_X(at::div(whole(x), -4, "floor") + 10 * at::div(whole(x), 4, "trunc") + whole(x).relu()),
                      OF_X(at::div(x, 0.3, "trunc") + at::floor_divide(x, 0.7)),
                      OF_X(x.remainder(-0.7) + x.fmod(0.3) + whole(x).remainder(3)),
                      OF_X(at::atan2(x, x.flip(-1)) + at::atan2(x.relu(), x.flip(-1).relu())),
                      OF_X(x.clamp(-0.5, 1) + x.clamp_min(0.1) + x.clamp_max(0.2) + x.clamp(x.sin(), x.cos())),
                      OF_X(at::maximum(x, x.cos()) + at::minimum(x, x.sin()) + at::max(x, -x)),
                      OF_X(x.addcmul(x, x, 2) + x.addcdiv(x, x.exp()) + x.lerp(x.cos(), 0.3)),
                      OF_X(x.relu().log().nan_to_num(1, 2, 3) + x.log().nan_to_num()),
                      OF_X(((x > 0) & (x <= 1)) | ~(x >= -1)),
                      OF_X((whole(x) == 1) ^ (whole(x) != 2) ^ (whole(x) < 0.5)),
                      OF_X(at::logical_and(x.relu(), whole(x)).logical_not().logical_or(x > 1).logical_xor(x < 0)),
                      OF_X((whole(x) & 5) | ~whole(x)),
                      OF_X(x.log().isnan() + 2 * x.relu().log().isinf() + 4 * x.log().isfinite()),
                      OF_X(x.relu().log().isneginf() + 2 * x.relu().reciprocal().isposinf()),
                      OF_X((x > 0) + (x > 1) * (x < 2)),
                      OF_X(whole(x).abs().to(at::kByte) * 40),
                      OF_X(at::where(x > 0, x < 1, x < -1)),
                      OF_X(at::where(x > 0, whole(x), 0.5) + x.masked_fill(x < 0, -2))});
}

TEST_CASE("exported activations agree with ATen") {
  check_on_sequences({OF_X(x.relu() + x.sigmoid() + at::silu(x) + at::mish(x) + at::log_sigmoid(x) + at::selu(x)),
                      OF_X(at::gelu(x) + 10 * at::gelu(x, "tanh")),
                      OF_X(at::elu(x, 0.5) + at::celu(x, 2) + at::leaky_relu(x, 0.2) + at::threshold(x, 0.1, -3)),
                      OF_X(at::softplus(100 * x) + at::softplus(x, 2, 1)),
                      OF_X(at::relu6(9 * x) + at::hardtanh(x) + at::hardsigmoid(3 * x) + at::hardswish(3 * x)),
                      OF_X(at::prelu(x.mT(), at::arange(4.0) / 4)), OF_X(at::glu(x)),
                      OF_X(x.softmax(1) + x.log_softmax(-1))});
}

TEST_CASE("exported reductions agree with ATen") {
  check_on_sequences(
      {OF_X(x.sum(1) + x.mean(1) + x.prod(1) + x.amax(1) + x.amin(1) + x.logsumexp(1)),
       OF_X(x + x.sum() + x.mean({0, 2}, true) + x.max() + x.min() + x.argmax() + x.norm() + x.var()),
       OF_X((x > 0).sum(-1) + (x > 1).any(-1) + 2 * (x > -1).all(-1)),
       OF_X(x.argmax(1, true) + 10 * whole(x).argmin(1, true)), OF_X(std::get<0>(x.max(1)) + std::get<1>(x.min(1))),
       OF_X(x.var(1, false) + x.std({1, 2}).unsqueeze(1) + x.var(2, std::optional<at::Scalar>(2)).mean(1, true)),
       OF_X(x.norm(1, 1) + x.norm(3, 1) + x.norm(INFINITY, 1) + at::linalg_vector_norm(x, 2, 1)),
       OF_X(at::cosine_similarity(x, x.cos(), -1)), OF_X(x.cumsum(1) + (x > 0).cumsum(1)),
       OF_X(std::get<0>(x.topk(2)) + std::get<1>(x.topk(2, -1, false))),
       OF_X(std::get<0>(x.sort(1, true)) + places(x))});
}

TEST_CASE("exported shapes follow the batch and the length") {
  check_on_sequences(
      {OF_X(x.flatten(1)), OF_X(x.flatten(0, 1).view({x.size(0), -1, 2})), OF_X(x.unflatten(-1, {2, 2}).flatten(1, 2)),
       OF_X(x.flatten().view_as(x) + x.detach().clone().contiguous()),
       OF_X(x.sum(2, true).squeeze(2).unsqueeze(1).squeeze({1, -1}).flatten(1).unsqueeze(1)),
       OF_X(x.permute({2, 0, 1}).movedim(0, -1).transpose(1, 2).mT().swapaxes(1, 2)),
       OF_X(x.unsqueeze(2).expand({-1, -1, 3, 4})),
       OF_X(x.sum(1, true).expand_as(x) + at::broadcast_tensors({x.sum(-1, true), x})[0]), OF_X(x.repeat({1, 2, 3})),
       OF_X(x.tile({2}) + x.repeat_interleave(2, -1)), OF_X(x.repeat_interleave(3, 1)), OF_X(at::cat({x, whole(x)}, 1)),
       OF_X(at::stack({x, -x}, -2)),
       OF_X(x.chunk(3, -1)[1] + x.split(3, -1)[1] + x.split({1, 3}, -1)[0] + x.unbind(-1)[2].unsqueeze(-1)),
       OF_X(at::pad(x, {1, 2, 0, 3}, "constant", 7)),
       OF_X(at::pad(x, {1, 2}, "reflect") + at::pad(x, {2, 1}, "replicate")),
       OF_X(at::zeros_like(x) + at::ones({x.size(1), 1}) + x.new_full({x.size(0), 1, 1}, 3)),
       OF_X(x + at::arange(1, 2 * x.size(1) + 1, 2, at::kFloat).unsqueeze(1)),
       OF_X(at::eye(x.size(1)).matmul(x).type_as(whole(x)))});
}

TEST_CASE("exported indexing agrees with ATen, also where it writes") {
  const Tensor pair = at::tensor({3, 0}, at::kLong);
  const auto rows = [](const Tensor& x) { return at::arange(x.size(0)); };
  check_on_sequences(
      {OF_X(x.index({Slice(), Slice(1, {}, 2)})),
       OF_X(x.select(1, -1) + x.select(1, x.size(1) - 1) + x.narrow(-1, -2, 2).sum({1, 2}).unsqueeze(1)),
       OF_X(x.flip({1, 2}) + x.roll({1, -7}, {1, 2}) + x.tril(1) + x.triu()),
       OF_X(x.index_select(2, pair) + x.index({Slice(), Slice(), pair})),
       OF_X(x.gather(2, places(x)) + at::take_along_dim(x, x.argmax(1, true), 1)),
       OF_X(x.index({rows(x), x.sum(2).argmax(1)})), OF_X(x.index({rows(x).unsqueeze(1), Slice(), pair})),
       OF_X(x.unflatten(2, {2, 2}).index({Slice(), Slice(), pair % 2, 1 - pair % 2})),
       OF_X(at::embedding(at::arange(12.0).view({4, 3}), places(x))), OF_X(at::one_hot(x.argmax(-1), 4)),
       OF_X(x.scatter(2, places(x).narrow(2, 0, 2), -x) + x.scatter(2, x.argmax(2, true), 5)),
       OF_X(x.scatter_add(2, places(x) % 2, x)),
       OF_X(changed(x, [](Tensor& y) { y.mul_(2).relu_().select(2, 1).fill_(4); })),
       OF_X(changed(x, [&](Tensor& y) { y.index_put_({Slice(), Slice(), Slice(0, 2)}, x.narrow(2, 2, 2)); })),
       OF_X(changed(x, [&](Tensor& y) { y.index_put_({x.sum(2) > 0}, 1); })),
       OF_X(changed(x, [&](Tensor& y) { y.index_put_({rows(x), x.sum(2).argmin(1)}, x.sum(1)); }))});
}

TEST_CASE("exported products, norms and attention agree with ATen") {
  at::manual_seed(1);
  const Tensor w = at::randn({3, 4});
  const Tensor scale = at::rand({4}) + 1;
  const Tensor shift = at::randn({4});
  const auto attend = [](const Tensor& x, const std::optional<Tensor>& mask, bool causal) {
    return at::scaled_dot_product_attention(x, x.cos(), x.sin(), mask, 0, causal);
  };
  const auto in_groups = [](const Tensor& x) {
    const Tensor two = at::stack({x.cos(), x.sin()}, 1);
    return at::scaled_dot_product_attention(at::cat({two, -two}, 1), two, two.exp(), {}, 0, true, 0.7, true);
  };
  check_on_sequences(
      {OF_X(at::linear(x, w, shift.narrow(0, 0, 3)) + at::linear(x, shift).unsqueeze(-1)),
       OF_X(at::linear(x.sum(1), w) + at::addmm(w.sum(1), x.sum(1), w.t(), 2, 3)),
       OF_X(at::linear(x, at::outer(x.mean({0, 1}), shift))),
       OF_X(x.bmm(x.mT()) + at::einsum("bid, bjd -> bij", {x, x.cos()})),
       OF_X(at::layer_norm(x, {4}) + at::layer_norm(x, {4}, scale, shift, 0.1) + at::rms_norm(x, {4}, scale)),
       OF_X(at::batch_norm(x.mT(), scale, {}, shift, scale, false, 0.1, 0.01, false)),
       OF_X(at::group_norm(x.mT(), 2, scale, shift)),
       OF_X(at::instance_norm(at::cat({x, x.cos()}, 1).mT(), {}, {}, {}, {}, true, 0.1, 1e-5, false)),
       OF_X(attend(x, {}, false) + attend(x, {}, true) + attend(x, x.bmm(x.mT()), false)), OF_X(in_groups(x)),
       // Many of these queries see no key.
       OF_X(attend(x, x.bmm(x.cos().mT()) > 0.5, false)), OF_X(at::_safe_softmax(x.relu().log(), -1))});
}

TEST_CASE("exported recurrent layers agree with ATen") {
  at::manual_seed(1);
  const auto weights = [](int64_t gates, at::IntArrayRef input_widths) {
    std::vector<Tensor> all;
    for (const int64_t width : input_widths) {
      all.insert(all.end(), {at::randn({gates, width}), at::randn({gates, 3}), at::randn({gates}), at::randn({gates})});
    }
    return all;
  };
  const std::vector<Tensor> lstm = weights(12, {4, 4, 6, 6});
  const std::vector<Tensor> gru = weights(9, {4});
  const auto state = [](const Tensor& x) { return x.mean(1).narrow(1, 0, 3); };
  const auto both_ways = [&](const Tensor& x) {
    const Tensor h = state(x).repeat({4, 1, 1});
    const auto [y, last_h, last_c] = at::lstm(x, {h, -h}, lstm, true, 2, 0, false, true, true);
    return at::cat({y.flatten(1), at::cat({last_h, last_c}).transpose(0, 1).flatten(1)}, 1);
  };
  const auto time_first = [&](const Tensor& x) {
    return at::gru(x.transpose(0, 1), state(x).unsqueeze(0), {gru[0], gru[1]}, false, 1, 0, false, false, false);
  };
  check_on_sequences({OF_X(both_ways(x)), OF_X(std::get<0>(time_first(x)).transpose(0, 1)),
                      OF_X(at::gru_cell(x.sum(1), state(x), gru[0], gru[1], gru[2], gru[3]))});
}

TEST_CASE("exported convolutions and pools agree with ATen") {
  at::manual_seed(1);
  const Tensor w = at::randn({4, 2, 2, 3});
  const Tensor b = at::randn({4});
  Functions module(
      {OF_X(at::conv2d(x, w, b, {2, 1}, at::IntArrayRef{1, 2}, {1, 2}, 2)), OF_X(at::conv2d(x, w, {}, 1, "same", 1, 2)),
       OF_X(at::conv_transpose2d(x, w, b, 2, 1, 1, 2)), OF_X(at::conv1d(x.flatten(2), w.flatten(1).view({2, 4, 6}))),
       OF_X(at::max_pool2d(x, 2) + at::avg_pool2d(x, 2)),
       OF_X(at::max_pool2d(x, 3, 2, 1) + at::avg_pool2d(x, 3, 2, 1, false, false)),
       OF_X(at::avg_pool1d(x.flatten(2), 3, 1, 1) + at::max_pool1d(x.flatten(2), 2, 1, 1, 2)),
       OF_X(at::max_pool3d(x, 2)), OF_X(at::adaptive_avg_pool2d(x, {1, 1})), OF_X(at::adaptive_avg_pool2d(x, {4, 9})),
       OF_X(at::max_pool2d(x, 3, 2, 0, 1, true)),
       OF_X(at::max_pool2d(x, 2, 3, 1, 1, true) + at::avg_pool2d(x, 2, 3, 1, true, false)),
       OF_X(at::avg_pool2d(x, 3, 2, 1, true)), OF_X(at::avg_pool2d(x, 2, 2, 0, true)),
       OF_X(at::pixel_unshuffle(at::pixel_shuffle(x, 2).slice(2, 2), 2)), OF_X(at::diff(x, 2, 2, x)),
       OF_X(x.tensor_split({1, -2}, 3)[1]), OF_X(at::upsample_nearest2d(x, std::nullopt, std::vector<double>{2, 3})),
       OF_X(at::upsample_bilinear2d(x, {9, 4}, false) + at::upsample_bilinear2d(x, {9, 4}, true))});
  OnnxModel model = exported(module, noise({2, 4, 6, 7}));
  for (const int64_t rows : {1, 3}) model.check_agrees(module, noise({rows, 4, 6, 7}));
}

TEST_CASE("exported draws have their distributions") {
  const Tensor chances = at::tensor({0.2F, 0.0F, 0.8F});
  const auto choose = [&](const Tensor& x) {
    return ProbabilisticModule({"logits"}, {"action"}, {.interaction = Interaction::Sample})
        .forward(TensorDict({{"logits", x + chances.log()}}, {x.size(0)}))
        .get("action");
  };
  Functions module({{"normal", [](const Tensor& x) { return at::normal(x + 1, 2) - at::randn_like(x); }},
                    {"uniform", [](const Tensor& x) { return at::empty_like(x).uniform_(2, 8); }},
                    {"exponential", [](const Tensor& x) { return at::empty_like(x).exponential_(2); }},
                    {"bernoulli", [](const Tensor& x) { return at::bernoulli(x + 0.2); }},
                    {"dropout", [](const Tensor& x) { return at::dropout(x + 1, 0.2, true); }},
                    {"multinomial", [&](const Tensor& x) { return (x + chances).multinomial(1); }},
                    {"categorical", choose}});
  const auto zeros = [](int64_t rows) { return TensorDict({{"x", at::zeros({rows, 1})}}, {rows}); };
  const auto draws = exported(module, zeros(1)).run(zeros(100'000));
  const std::map<std::string, std::pair<double, double>> moments{
      {"normal", {1, 5}},     {"uniform", {5, 3}},          {"exponential", {0.5, 0.25}}, {"bernoulli", {0.2, 0.16}},
      {"dropout", {1, 0.25}}, {"multinomial", {1.6, 0.64}}, {"categorical", {1.6, 0.64}}};
  for (const auto& [name, wanted] : moments) {
    CAPTURE(name);
    // Over ten standard errors, since ONNX Runtime seeds itself.
    const Tensor values = draws.at(name).to(at::kDouble);
    CHECK(std::abs(values.mean().item<double>() / wanted.first - 1) < 0.1);
    CHECK(std::abs(values.var().item<double>() / wanted.second - 1) < 0.1);
  }
}

TEST_CASE("an exported model fails on the inputs that its module refuses") {
  const auto rows = [](float last) { return TensorDict({{"x", at::tensor({0.F, 1.F, 2.F, last}).view({2, 2})}}, {2}); };
  ProbabilisticModule chooser({"x"}, {"action"}, {});
  OnnxModel policy = exported(chooser, rows(1));
  policy.check_agrees(chooser, rows(3));
  CHECK_THROWS(chooser.forward(rows(NAN)));
  CHECK_THROWS(policy.run(rows(NAN)));

  const Tensor table = at::randn({3, 3});
  for (const auto& entry : Functions::List{
           OF_X(at::embedding(table, x.to(at::kLong))), OF_X(table.index_select(0, x.to(at::kLong).select(1, 1))),
           OF_X(x.repeat({1, 2}).narrow(1, 0, 3).gather(1, x.to(at::kLong))), OF_X(at::one_hot(x.to(at::kLong), 3))}) {
    INFO(entry.first);
    Functions module({entry});
    OnnxModel model = exported(module, rows(1));
    model.check_agrees(module, rows(2));
    for (const float index : {-1.F, 3.F}) CHECK_THROWS(model.run(rows(index)));
  }
}

TEST_CASE("exported inputs and outputs are named by their dotted keys") {
  const auto same = [](const Tensor& x) { return x; };
  SequentialTensorDict module(make_module(same, {"x"}, {"before"}),
                              make_module(std::make_shared<Linear>(4, 2), {"x"}, {"x"}),
                              make_module(same, {"x"}, {Key{"next", "x"}}), make_module(same, {"x"}, {"twin"}));
  OnnxModel model = exported(module, noise({1, 4}));
  CHECK(module.is_training());
  CHECK(model.inputs() == Names{"x"});
  CHECK(model.outputs() == Names{"before", "x_out", "next.x", "twin"});
  CHECK(model.output_shape(1) == "[batch, 2]");
  model.check_agrees(module, noise({3, 4}));

  for (const std::vector<int64_t>& batch : {std::vector<int64_t>{}, {2, 3}}) {
    const TensorDict rows = noise({c10::multiply_integers(batch), 4}).reshape(batch);
    OnnxModel shaped = exported(module, rows);
    CHECK(shaped.input_shape(0) == (batch.empty() ? "[4]" : "[batch, batch_1, 4]"));
    shaped.check_agrees(module, batch.empty() ? rows : rows.permute({1, 0}));
  }
}

TEST_CASE("a compiled module is exported as its original") {
  const ModulePtr module = make_module(std::make_shared<Linear>(4, 2), {"x"}, {"y"});
  exported(*compile(*module, noise({1, 4})), noise({1, 4})).check_agrees(*module, noise({3, 4}));
}

TEST_CASE("exporting leaves the random sequence where it was") {
  Functions module({OF_X(x + at::rand_like(x))});
  const TensorDict example = noise({1, 4});
  at::manual_seed(0);
  const Tensor next = at::rand({3});
  at::manual_seed(0);
  exported(module, example);
  CHECK(at::rand({3}).equal(next));
}

TEST_CASE("a weight that is used in several ways is exported once") {
  const Tensor w = at::randn({300, 100});
  Functions module({OF_X(at::linear(at::embedding(w, x.argmax(-1)), w)), OF_X(x.matmul(w.t().contiguous()))});
  const TempDir dir;
  export_onnx(module, noise({1, 2, 100}), dir / "model.onnx");
  CHECK(std::filesystem::file_size(dir / "model.onnx") < w.nbytes() + 2000);
  OnnxModel(dir / "model.onnx").check_agrees(module, noise({2, 3, 100}), 1e-3);
}

TEST_CASE("an exported module keeps its precision") {
  for (const at::ScalarType dtype : {at::kDouble, at::kHalf, at::kBFloat16}) {
    at::manual_seed(0);
    const ModulePtr module = make_module(std::make_shared<Linear>(4, 2), {"x"}, {"y"});
    module->to(dtype);
    exported(*module, noise({1, 4}).to(dtype))
        .check_agrees(*module, noise({3, 4}).to(dtype), dtype == at::kDouble ? 1e-12 : 0.05);
  }
}

TEST_CASE("what cannot be exported is named with its module, and the file stays as it was") {
  const TempDir dir;
  const auto path = dir.write("model.onnx", "earlier");
  const auto refuses = [&](const Function& function, const std::string& cause) {
    SequentialTensorDict module({{"odd", make_module([&](const Tensor& x) { return function(x); }, {"x"}, {"y"})}});
    CHECK_ERROR(Error, cause, export_onnx(module, noise({2, 3, 4}), path));
    CHECK_ERROR(Error, R"(step "odd")", export_onnx(module, noise({2, 3, 4}), path));
  };
  refuses([](const Tensor& x) { return x.lgamma(); }, "aten::lgamma cannot be exported to ONNX");
  refuses([](const Tensor& x) { return at::avg_pool2d(x, 2, 2, 0, false, true, 3); }, "with a divisor");
  refuses([](const Tensor& x) { return x.to(at::kComplexFloat); }, "complex64");
  refuses([](const Tensor& x) { return x * x.sum().item<float>(); }, "cannot be recorded");

  Functions huge({OF_X(at::ones({1}).expand({1 << 29}).index({places(x)}))});
  CHECK_ERROR(Error, "2 GiB", export_onnx(huge, noise({1, 4}), path));
  Functions silent(Functions::List{});
  CHECK_ERROR(Error, "writes no tensor", export_onnx(silent, noise({1, 4}), path));
  CHECK(read_text(path) == "earlier");
  CHECK(std::distance(std::filesystem::directory_iterator(dir.path()), {}) == 1);

  Functions fine({OF_X(x.relu())});
  CHECK_ERROR(IoError, "model.onnx", export_onnx(fine, noise({1, 4}), path / "inside.onnx"));
}

}  // namespace tensordict::testing::onnx_test
