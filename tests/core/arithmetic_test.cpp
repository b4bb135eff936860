// Arithmetic and dimension names. LibTorch on each leaf is the oracle for the first, and Python for the second.

#include <tensordict/core/io.h>
#include <tensordict/core/tree.h>

#include <cmath>

#include "core/kinds.h"
#include "support/errors.h"

namespace tensordict::testing::arithmetic_test {

using at::indexing::Ellipsis;
using at::indexing::None;
using at::indexing::Slice;

namespace {

using Names = std::vector<std::string>;
using Leaf = const at::Tensor&;

/// Every kind with batch size [2, 3], also where its rows differ.
void for_each_subject(const std::function<void(Subject&, const at::Tensor& ids, Layout)>& test) {
  for (const std::string_view variant : kVariants) {
    for (const Layout layout : {Layout::Nested, Layout::OwnShapes}) {
      if (!can_hold(variant, layout)) continue;
      CAPTURE(variant, layout);
      const at::Tensor ids = make_ids({2, 3}) + kSort * make_ids({2, 1}, 0);
      Subject subject = make_subject(variant, ids, layout);
      test(subject, ids, layout);
    }
  }
}

TensorDict holding(const at::Tensor& leaf, int64_t dims = 1) {
  return {{{{"next", "a"}, leaf}}, leaf.sizes().slice(0, dims)};
}
at::Tensor held(const TensorDict& td) { return td.get({"next", "a"}); }

}  // namespace

TEST_CASE("arithmetic does to each leaf what LibTorch does") {
  at::manual_seed(0);
  for (const at::ScalarType dtype : {at::kFloat, at::kDouble, at::kHalf, at::kInt}) {
    for (const int64_t width : {0, 1, 100, 20'000}) {
      CAPTURE(dtype, width);
      const at::Tensor x = (at::randn({3, width}) * 9).to(dtype);
      const at::Tensor y = (at::randn({3, width}) * 9).to(dtype);
      const at::Tensor rows = at::rand({3});
      const TensorDict a = holding(x);
      const TensorDict b = holding(y);
      const auto same = [](const TensorDict& td, Leaf wanted) {
        return allclose(td, holding(wanted), 1e-6, 1e-5, true);
      };
      CHECK(same(a + b, x + y));
      CHECK(same(a - b, x - y));
      CHECK(same(a * b, x * y));
      CHECK(same(a / b, x / y));
      CHECK(same(-a, -x));
      CHECK(same(a + 1, x + 1));
      CHECK(same(0.5 * a, x * 0.5));
      CHECK(same(2 - a, at::rsub(x, 2)));
      CHECK(same(4 / a, x.reciprocal() * 4));
      CHECK(same(a * rows, x * rows.unsqueeze(1)));
      CHECK(same(rows - a, rows.unsqueeze(1) - x));
      CHECK(same(a.clamp(-1, 2.5), x.clamp(-1, 2.5)));
      CHECK(same(a.clamp(b, std::nullopt), x.clamp_min(y)));
      CHECK(same(a.clamp(std::nullopt, rows), x.clamp_max(rows.unsqueeze(1))));
      CHECK(same(((a.clone() += b) *= 3) -= b, (x + y) * 3 - y));
      CHECK(same(a.sum(0, true), x.sum(0, true)));
      CHECK(same(a.amin(-1, true), x.amin(0, true)));
      CHECK(held(a.amax(0)).equal(x.amax(0)));
      if (dtype == at::kInt || width == 0) continue;
      CHECK(same(a.clone() /= b, x / y));
      for (const double weight : {0.1, 0.9}) CHECK(same(a.clone().lerp_(b, weight), x.lerp(y, weight)));
      CHECK(equal(a.clone().lerp_(b, 1), b));
      CHECK(same(a.clone().lerp_(1, rows.to(dtype)), x.lerp(at::ones_like(x), rows.to(dtype).unsqueeze(1))));
      CHECK(held(a.mean(0)).equal(x.mean(0)));
      CHECK(held(a.std(0)).equal(x.std(0)));
      CHECK(held(a.std(0, false)).equal(x.std(0, false)));
    }
  }
  const TensorDict gap = holding(at::tensor({NAN, 1.F}));
  CHECK(held(gap.clamp(0, 2)).isnan().equal(held(gap).isnan()));
  CHECK(held((gap * 0 + 1).clamp(NAN, 2)).isnan().all().item<bool>());
}

TEST_CASE("arithmetic works on every kind, and writes through it") {
  for_each_subject([](Subject& subject, const at::Tensor& ids, Layout layout) {
    subject.td.erase({"next", "odd"});
    const TensorDict plain = record(ids, layout).exclude({{"next", "odd"}});
    const auto times = [&](int64_t factor) { return plain.apply([&](Leaf leaf) { return leaf * factor; }); };
    const at::Tensor twos = at::full({3}, 2, at::kInt);
    CHECK(equal(subject.td + plain, times(2)));
    CHECK(equal(twos * subject.td - subject.td * 5, times(-3)));
    CHECK(equal(subject.td.amax(1), plain.index({Slice(), 2})));
    CHECK(subject.td.sum(1).get("id").equal(ids.sum(1)));
    CHECK_THROWS_AS(subject.td /= 2, TypeError);
    CHECK(equal(subject.behind(), plain));
    (subject.td *= twos) += subject.td;
    CHECK(equal(subject.behind(), times(4)));
  });
}

TEST_CASE("batch sizes broadcast, and features meet only features") {
  const at::Tensor x = make_ids({3, 3}).to(at::kFloat);
  const TensorDict td = holding(x);
  CHECK(held(td - td.mean(0)).equal(x - x.mean(0)));
  CHECK(held(td[0] + td).equal(x[0] + x));
  CHECK(held(td * holding(x[0])).equal(x * x[0].unsqueeze(1)));
  CHECK(held(td + holding(x, 0)).equal(x + x));
  CHECK_ERROR(ShapeError, "pass tensor.squeeze(-1)", td * at::ones({3, 1}));
  CHECK_ERROR(ShapeError, "both the first and the last", holding(x, 2) * x[0]);
  CHECK(held(holding(x, 2) * x[0].unsqueeze(1)).equal(x * x[0].unsqueeze(1)));
  CHECK(held(holding(x.slice(0, 1), 2) * x[0]).equal(x.slice(0, 1) * x[0]));

  const TensorDict target = td.clone();
  target[at::tensor({true, true, false}, at::kInt).to(at::kBool)] *= 2;
  target[2] += td[2];
  CHECK(equal(target, td * 2));
  const TensorDict flat({{"a", x}, {"w", x[0]}}, {3});
  STATIC_CHECK(std::is_same_v<decltype(flat["a"] * 2), at::Tensor>);
  CHECK((flat / flat["w"]).get("a").equal(x / x[0].unsqueeze(1)));
}

TEST_CASE("arithmetic that fails names the key and changes nothing") {
  TensorDict td({{"a", at::ones({2})}, {{"next", "b"}, at::ones({2, 3})}}, {2});
  const TensorDict before = td.clone();
  const auto with = [&](const Key& key, const Value& value) { return before.copy().set(key, value); };
  CHECK_ERROR(KeyError, "\"next.b\" is in tensordict 0 but not", td += td.select({"a"}));
  CHECK_ERROR(KeyError, "\"more.c\" is a tensor in tensordict 1", td += with({"more", "c"}, at::ones({2})));
  CHECK_ERROR(TypeError, "\"next\" is a tensor in only one", td += with("next", at::ones({2})));
  CHECK_ERROR(ShapeError, "\"next.b\" has shape [2, 3]", td += with({"next", "b"}, at::ones({2, 4})));
  CHECK_ERROR(ShapeError, "\"next.b\" needs", td += with({"next", "b"}, at::ones({2, 4, 3})));
  CHECK_ERROR(TypeError, "\"next.b\" is float32", td += with({"next", "b"}, at::ones({2, 3}, at::kComplexFloat)));
  CHECK_ERROR(ShapeError, "a tensor of shape [3]", td *= at::ones({3}));
  CHECK_ERROR(ShapeError, "cannot hold a result of batch size [4, 2]", td *= before.expand({4, 2}));
  CHECK_ERROR(TypeError, "undefined", td *= at::Tensor());
  CHECK_ERROR(TypeError, "\"z\" is expanded", with("z", at::ones({1}).expand({2})) += 1);
  CHECK_ERROR(TypeError, "autograd", with("z", at::ones({2}).requires_grad_()) += 1);
  CHECK_ERROR(TypeError, "\"z\" is bool", with("z", at::ones({2}, at::kBool)) -= 1);
  CHECK_ERROR(TypeError, "mean: \"z\" is int64", with("z", at::ones({2}, at::kLong)).mean(0));
  CHECK_ERROR(TypeError, "one bound", td.clamp(std::nullopt, std::nullopt));
  CHECK_ERROR(IndexError, "sum: dimension 1", td.sum(1));
  CHECK_ERROR(ShapeError, "is empty", td.index({Slice(0, 0)}).amax(0));
  CHECK(equal(td, before));
  CHECK(before.get("a").equal(at::ones({2})));
}

TEST_CASE("in-place arithmetic reads everything before it writes") {
  const at::Tensor x = make_ids({4}).to(at::kFloat);
  TensorDict td({{"a", x.clone()}, {"b", x * 10}}, {4});
  td += TensorDict({{"a", td.get("b")}, {"b", td.get("a")}}, {4});
  CHECK((td.get("a").equal(x * 11) && td.get("b").equal(x * 11)));

  const TensorDict shifted = holding(x.clone());
  shifted[Slice(1)] -= shifted[Slice(0, 3)];
  CHECK(held(shifted).slice(0, 1).equal(x.diff()));

  const at::Tensor tied = x.clone();
  TensorDict({{"a", tied}, {"b", tied}}, {4}) *= 2;
  CHECK(tied.equal(x * 2));
}

TEST_CASE("gradients flow through arithmetic, also in place") {
  const at::Tensor x = make_ids({2, 3}).to(at::kDouble).requires_grad_();
  const at::Tensor w = at::tensor({0.25, 0.5}).requires_grad_();
  TensorDict td = 1 / holding(x) - holding(x).clamp(3, 6);
  (td *= td).lerp_(holding(x), w) /= w;
  held(td.std(0)).sum().backward();
  const at::Tensor x_grad = std::exchange(x.mutable_grad(), {});
  const at::Tensor w_grad = std::exchange(w.mutable_grad(), {});
  ((x.reciprocal() - x.clamp(3, 6)).square().lerp(x, w.unsqueeze(1)) / w.unsqueeze(1)).std(0).sum().backward();
  CHECK((x_grad.allclose(x.grad()) && w_grad.allclose(w.grad())));

  // Autograd hears of a write by the kernel.
  const at::Tensor factor = at::ones({2, 3}, at::kDouble);
  const at::Tensor product = (x * factor).sum();
  holding(factor) += 1;
  CHECK_THROWS(product.backward());
}

TEST_CASE("texts pass through arithmetic") {
  TensorDict td({{"city", Texts({"Oslo", "Oslo", "Lima", "Lima"})},
                 {{"note", "id"}, Texts({"a", "b", "c", "c"})},
                 {"x", at::ones({2, 2})}},
                {2, 2});
  const TensorDict numbers = td.select({"x"}) * 2;
  TensorDict total = td + numbers;
  CHECK(total.get_texts("city") == td.get_texts("city"));
  total.set_("city", Texts("Bern"));
  CHECK((td += numbers).get_texts("city")[0] == "Oslo");
  CHECK(equal(numbers * td, numbers * 3));
  CHECK(td.sum(1).get_texts("city") == Names{"Oslo", "Lima"});
  CHECK(td.mean(1).get_texts({"note", "id"}) == Names{"", "c"});
  CHECK(td.amax(0, true).get_texts("city") == Names{"", ""});
}

TEST_CASE("dimension names follow their dimensions on every kind") {
  const at::Tensor picks = at::tensor({1, 0}, at::kLong);
  const at::Tensor mask = make_ids({2, 3}).gt(3);
  for_each_subject([&](Subject& subject, const at::Tensor& ids, Layout layout) {
    TensorDict& td = subject.td;
    CHECK((!td.has_names() && td.names() == Names{"", ""}));
    td.set_names({"env", "time"});
    CHECK(td.dim("time") == 1);
    CHECK(equal(td, record(ids, layout)));
    int number = 0;
    const auto check = [&](const TensorDict& result, Names wanted) {
      CAPTURE(++number);
      CHECK(result.names() == wanted);
      wanted.emplace_back();
      CHECK(result.get_tensordict({"next", "agents"}).names() == wanted);
    };
    for (const TensorDict& same :
         {td, td.clone(), td.copy(), td.detach(), td.cpu(), td * 2, td.select({"next"}), td.exclude({"x"}),
          td.reshape({2, 3}), td.index({picks}), td.sub({Slice(), picks}), td.split(1, 1)[0], cat({td, td}, 1),
          pad(td, {1, 0}), td.where(mask, 0), td.gather(0, picks.view({2, 1})), td.amax(1, true),
          td.index({picks.view({2, 1}), picks})}) {
      check(same, {"env", "time"});
    }
    check(td.index({1}), {"time"});
    check(td.sum(1), {"env"});
    check(td.index({Ellipsis, None, 0}), {"env", ""});
    check(td.index({mask}), {""});
    check(td.index({picks, picks}), {""});
    check(td.index({picks.view({1, 2})}), {"", "env", "time"});
    check(td.index({picks.expand({2, 2})}), {"", "", "time"});
    check(td.transpose(0, 1), {"time", "env"});
    check(td.transpose(0, 1).copy(), {"time", "env"});
    check(td.unsqueeze(1), {"env", "", "time"});
    check(td.index({Slice(0, 1)}).squeeze(), {"time"});
    check(td.reshape({3, 2}), {"", ""});
    check(td.unflatten(1, {3, 1}), {"env", "", "time"});
    check(td.flatten(0, 0), {"", "time"});
    check(td.expand({1, 2, 3}), {"", "env", "time"});
    check(stack({td, td}, 1), {"env", "", "time"});
    check(lazy_stack({td, td}), {"", "env", "time"});
    check(stack({td, record(ids, layout)}), {"", "", ""});
    const TempDir folder;
    save(td, folder / "folder");
    check(load(folder / "folder"), {"env", "time"});
    CHECK(td.empty().names() == td.names());
    check(td.set_names({}), {"", ""});
  });
}

TEST_CASE("the names after a mask do not depend on how many places it picks") {
  TensorDict td({}, {3, 3});
  td.set_names({"env", "time"});
  for (const int64_t count : {0, 1, 2}) {
    const at::Tensor mask = at::arange(3) < count;
    CHECK(td.index({mask, at::arange(3) < 1}).names() == std::vector<std::string>{""});
    CHECK(td.index({mask, at::tensor({1L})}).names() == std::vector<std::string>{"env"});
  }
}

TEST_CASE("nested tensordicts share the names of the dimensions that they share") {
  TensorDict agents({{"y", at::ones({2, 2, 4})}}, {2, 2, 4});
  agents.set_names({"env", "", "agent"});
  TensorDict td({{{"next", "agents"}, agents}}, {2, 2});
  CHECK(td.names() == Names{"env", ""});
  td.set_names({"env", "time"}).set({"more", "x"}, at::ones({2, 2}));
  CHECK(td.get_tensordict("more").names() == Names{"env", "time"});
  CHECK(agents.names() == Names{"env", "", "agent"});
  const auto inner = [](const TensorDict& outer) { return outer.get_tensordict({"next", "agents"}).names(); };
  CHECK(inner(td.flatten()) == Names{"", "agent"});
  CHECK(td.empty().set_names({}).update(td).names() == td.names());
  CHECK(td.copy().set_batch_size({2}).names() == Names{"env"});
  CHECK(make_tree(td.get_tensordict("more"), 2).to_nested().names() == td.names());
  CHECK(c10::str(td).starts_with("TensorDict(batch_size=[2, 2], names=[env, time])"));

  CHECK_ERROR(ShapeError, "one name for each", td.set_names({"env"}));
  CHECK_ERROR(ShapeError, "\"a\" twice", td.set_names({"a", "a"}));
  CHECK_ERROR(ShapeError, "\"next.agents\" already has", td.set_names({"a", "agent"}));
  CHECK_ERROR(ShapeError, "parent's names", td.get_tensordict("more").set_names({"a", "b"}));
  CHECK_ERROR(ShapeError, "[time, env]", td.set("turned", td.transpose(0, 1)));
  CHECK_ERROR(IndexError, "the names are [env, time]", td.dim("agent"));
  CHECK(inner(td) == Names{"env", "time", "agent"});

  const TempDir folder;
  for (const char* name : {"a.safetensors", "folder"}) {
    td.to_saved(folder / name).set_names({"", "step"});
    CHECK(inner(load(folder / name)) == Names{"", "step", "agent"});
  }
}

TEST_CASE("undoing a view keeps the names that it was given") {
  const TensorDict td = record(make_ids({2, 3})).set_names({"a", "b"});
  CHECK(td.transpose(0, 1).transpose(0, 1).is_same(td));
  CHECK(td.transpose(0, 1).set_names({"y", "x"}).transpose(0, 1).names() == std::vector<std::string>{"x", "y"});
  CHECK(td.unsqueeze(0).set_names({"", "x", "y"}).squeeze(0).names() == std::vector<std::string>{"x", "y"});
}

}  // namespace tensordict::testing::arithmetic_test
