// Inputs on which similar software gives a wrong result without a word.

#include <tensordict/core/support/dtype.h>

#include "core/kinds.h"
#include "support/errors.h"

namespace tensordict::testing::edge_cases_test {

using at::indexing::Ellipsis;
using at::indexing::None;
using at::indexing::Slice;
using at::indexing::TensorIndex;
using Sizes = std::vector<int64_t>;

namespace {

at::Tensor rows(at::IntArrayRef numbers) { return at::tensor(numbers, at::kLong); }

TensorDict single(const Key& key, const at::Tensor& leaf, at::IntArrayRef batch) { return {{{key, leaf}}, batch}; }

}  // namespace

TEST_CASE("None after an ellipsis and paired index tensors give a tensor's shape") {
  CHECK(record(make_ids({3, 4})).index({1, Ellipsis, None}).batch_size().vec() == Sizes{4, 1});
  CHECK(record(make_ids({2, 2})).index({rows({0}), rows({0})}).batch_size().vec() == Sizes{1});
}

TEST_CASE("an index never reaches the features") {
  const TensorDict td = single("b", at::zeros({3, 2}), {3});
  CHECK_ERROR(IndexError, "out of reach", td.index({0, 0}));
  CHECK_ERROR(IndexError, "out of reach", td.index({at::ones({3, 2}, at::kBool)}));
}

TEST_CASE("a tensordict without entries checks its indices and its batch size") {
  const TensorDict td({}, {3});
  CHECK_ERROR(IndexError, "index 7", td.index({7}));
  CHECK_ERROR(IndexError, "index -4", td.index({rows({0, -4})}));
  CHECK_ERROR(IndexError, "mask", td.index({at::ones({5}, at::kBool)}));
  CHECK_ERROR(TypeError, "float32", td.index({at::ones({1})}));
  CHECK_ERROR(ShapeError, "negative", TensorDict({}, {-2}));
}

TEST_CASE("only batch dimensions broadcast in a write") {
  TensorDict td = single("x", at::zeros({3, 2}), {3});
  td[Slice(1, 2)] = single("x", at::ones({2}), {});
  CHECK(td.get("x").sum(1).equal(at::tensor({0.F, 2.F, 0.F})));
  TensorDict square = single("b", at::zeros({2, 2}), {2});
  CHECK_THROWS_AS(square[Slice()] = single("b", at::ones({2}), {2}), ShapeError);
  CHECK_THROWS_AS(square.set_("b", at::ones({2, 1})), ShapeError);
  CHECK(square.get("b").eq(0).all().item<bool>());
}

TEST_CASE("a write whose second key or second row is bad changes nothing") {
  TensorDict td({{"a", at::zeros({3})}, {"b", at::zeros({3})}}, {3});
  const TensorDict before = td.clone();
  const TensorDict bad({{"a", at::ones({3})}, {"b", at::ones({2})}}, {});
  CHECK_THROWS_AS(td.update(bad), ShapeError);
  CHECK_THROWS_AS(td.update_(TensorDict({{"a", at::ones({3})}, {"b", at::ones({3, 2})}}, {3})), ShapeError);
  CHECK_THROWS_AS(td[0] = TensorDict({{"a", at::ones({})}, {"c", at::ones({})}}, {}), KeyError);
  CHECK_THROWS_AS(td[rows({0, 7})] = single("a", at::ones({2}), {2}), IndexError);
  CHECK(equal(td, before));

  TensorDict blank({}, {3});
  CHECK_THROWS_AS(blank[Slice()] = single("a", at::ones({2}), {2}), ShapeError);
  CHECK(blank.is_empty());
}

TEST_CASE("a leaf that cannot be written is found before any other is") {
  for (const at::Tensor& leaf : {at::zeros({1}).expand({3}), at::zeros({3}).requires_grad_()}) {
    TensorDict td({{"a", at::zeros({3})}, {"b", leaf}}, {3});
    CHECK_ERROR(TypeError, "\"b\"", td.fill_(1));
    CHECK(td.get("a").eq(0).all().item<bool>());
  }
}

TEST_CASE("no write and no join changes a dtype or truncates a value") {
  TensorDict td = single("n", rows({1, 2, 3}), {3});
  const std::vector<TensorIndex> indices{0, Slice(), Ellipsis, None, rows({0}), at::ones({3}, at::kBool)};
  for (const TensorIndex& index : indices) {
    CHECK_THROWS_AS(td.index_put_({index}, single("n", at::full({}, 2.9), {})), TypeError);
    CHECK_THROWS_AS(td.set_at_("n", at::full({}, 2.9), {index}), TypeError);
    CHECK_THROWS_AS(td.sub({index}).fill_(2.9), TypeError);
  }
  CHECK_ERROR(TypeError, "\"n\" is int64", stack({td, single("n", at::zeros({3}), {3})}));
  CHECK_THROWS_AS(cat({td, single("n", at::zeros({3}), {3})}), TypeError);
  CHECK_THROWS_AS(single("n", at::zeros({1}, at::kByte), {1}).fill_(256), TypeError);
  CHECK(td.get("n").equal(rows({1, 2, 3})));
}

TEST_CASE("joining needs the same keys and shapes everywhere") {
  const TensorDict a = single({"next", "a"}, at::zeros({2, 3}), {2});
  CHECK_ERROR(KeyError, "next.b", stack({a, a.copy().set({"next", "b"}, at::zeros({2}))}));
  CHECK_ERROR(KeyError, "\"next\"", cat({a, a.empty()}));
  CHECK_ERROR(ShapeError, "next.a", cat({a, single({"next", "a"}, at::zeros({2, 4}), {2})}));
  CHECK_THROWS_AS(stack({}), ShapeError);
  CHECK_THROWS_AS(cat({a, a}, 1), IndexError);
  CHECK_THROWS_AS(stack_out(a, {a, a}), ShapeError);
}

TEST_CASE("a child keeps its extra batch dimensions when its parent is unbound") {
  const TensorDict parent({{"child", single("a", at::zeros({2, 3}), {2, 3})}}, {2});
  CHECK(parent.unbind(0)[1].get_tensordict("child").batch_size().vec() == Sizes{3});
}

TEST_CASE("a batch of no rows is cut, joined and printed as a tensor is") {
  const at::Tensor ids = make_ids({0});
  const TensorDict td = record(ids);
  CHECK(td.split(2).size() == ids.split(2).size());
  CHECK(td.chunk(3).size() == ids.chunk(3).size());
  CHECK(td.unbind().empty());
  CHECK(difference(td.reshape({2, 0}), ids.reshape({2, 0})) == kNothing);
  CHECK(difference(td.reshape({-1}), ids) == kNothing);
  CHECK(difference(cat({td, record(make_ids({2})), td}), make_ids({2})) == kNothing);
  CHECK_THAT(c10::str(td), Catch::Matchers::ContainsSubstring("x: float64 [0, 3]"));
}

TEST_CASE("keys that would collide are refused") {
  TensorDict td({{"a.a", at::zeros({})}, {{"a", "a"}, at::ones({})}}, {});
  const TensorDict before = td.clone();
  CHECK_ERROR(KeyError, "\"a.a\"", td.flatten_keys());
  CHECK_ERROR(KeyError, "\"a.a\"", td.unflatten_keys());
  CHECK_ERROR(KeyError, "taken", td.rename_key("a.a", {"a", "a"}));
  CHECK_ERROR(KeyError, "is a tensor", td.rename_key("a", {"a.a", "below"}));
  CHECK(equal(td, before));
}

TEST_CASE("a tensordict put inside itself becomes a snapshot") {
  TensorDict td = single({"child", "a"}, at::zeros({2}), {2});
  td.set("self", td);
  td.get_tensordict("child").set("root", td);
  CHECK(td.keys(Scope::Leaves).size() == 4);
  TensorDict member = single("a", at::zeros({1}), {1});
  member.set("stack", lazy_stack({member}));
  CHECK(member.keys(Scope::Leaves) == Keys{"a", {"stack", "a"}});
}

TEST_CASE("a child cannot leave the lock or the batch size of its parent") {
  TensorDict td = record(make_ids({2, 3}));
  TensorDict child = td.get_tensordict("next");
  CHECK_ERROR(ShapeError, "parent", child.set_batch_size({2}));
  CHECK_ERROR(ShapeError, "\"id\"", td.set_batch_size({2, 3, 3}));
  td.lock_();
  CHECK_THROWS_AS(child.unlock_(), LockedError);
  CHECK_THROWS_AS(child.erase("odd"), LockedError);
  CHECK(difference(td, make_ids({2, 3})) == kNothing);
}

TEST_CASE("a lazy stack with a leaf of differing widths works on its other keys") {
  const auto member = [](int64_t width) {
    return TensorDict({{"a", at::ones({2})}, {{"next", "tokens"}, at::ones({2, width})}}, {2});
  };
  TensorDict lazy = lazy_stack({member(3), member(4)});
  lazy.set("b", lazy.get("a") + 1);
  CHECK(lazy.select({"b"}).get("b").equal(at::full({2, 2}, 2.0)));
  CHECK(lazy.clone().index({Slice(), 0}).zero_().index({1}).get({"next", "tokens"}).equal(at::zeros({4})));
  CHECK_ERROR(ShapeError, "next.tokens", lazy.get({"next", "tokens"}));
  CHECK_ERROR(ShapeError, "next.tokens", lazy.contiguous());
}

TEST_CASE("a write to some members of a lazy stack keeps what only the others have") {
  const TensorDict first = single({"next", "a"}, at::full({}, 7.0), {});
  const TensorDict second({}, {});
  TensorDict lazy = lazy_stack({first, second});
  CHECK_ERROR(KeyError, "not in every member", lazy.contiguous());
  const TensorDict row = single({"next", "a"}, at::ones({}), {});
  SECTION("a first row") { lazy[1] = row; }
  SECTION("one key of a row") { lazy[1][{"next", "a"}] = at::ones({}); }
  SECTION("a child of a row") { lazy[1]["next"] = row.get_tensordict("next"); }
  SECTION("a sibling") { lazy.set({"next", "b"}, at::ones({2})); }
  SECTION("an update") { lazy.update(single({"next", "b"}, at::ones({2}), {2})); }
  CHECK(first.get({"next", "a"}).item<float>() == 7);
  CHECK(second.values(Scope::Leaves).at(0).tensor().item<float>() == 1);
}

TEST_CASE("fills and in-place maps reach the members of a lazy stack and the parent of picked rows") {
  for (const std::string_view variant : {"lazy first", "sub by tensor"}) {
    Subject subject = make_subject(variant, make_ids({2, 2}), Layout::Flat);
    const auto total = [&] { return subject.behind().get("id").sum().item<int64_t>(); };
    subject.td.fill_(3);
    CHECK(total() == 12);
    subject.td.apply_([](const at::Tensor& leaf) { return leaf.mul_(2); });
    CHECK(total() == 24);
    subject.td.masked_fill_(at::eye(2).to(at::kBool), 1);
    CHECK(total() == 14);
    subject.td.zero_();
    CHECK(total() == 0);
  }
}

TEST_CASE("keys that swap their tensors in one write get each other's old values") {
  TensorDict td({{"a", rows({1, 2})}, {"b", rows({3, 4})}}, {2});
  td.update_(TensorDict({{"a", td.get("b")}, {"b", td.get("a")}}, {2}));
  CHECK(at::cat({td.get("a"), td.get("b")}).equal(rows({3, 4, 1, 2})));
}

TEST_CASE("a sub keeps its rows when the index tensor changes") {
  const at::Tensor picks = rows({1});
  const TensorDict part = record(make_ids({3})).sub({picks});
  picks.fill_(1'000'000);
  CHECK(difference(part, rows({3})) == kNothing);
}

TEST_CASE("rows of every dtype and width are read, written and filled") {
  for (const std::string& name : tensordict::detail::dtype_names()) {
    for (const int64_t width : {1, 2, 3, 7, 12, 24, 33, 100, 300}) {
      for (const bool strided : {false, true}) {
        CAPTURE(name, width, strided);
        const at::ScalarType dtype = *tensordict::detail::parse_dtype(name);
        const at::Tensor values = make_ids({20, width}).remainder(7).to(dtype);
        const auto wide = [](const at::Tensor& leaf) { return leaf.to(at::kComplexDouble); };
        TensorDict td =
            single("a", strided ? values.t().clone(at::MemoryFormat::Contiguous).t() : values.clone(), {20});
        const at::Tensor picks = make_ids({20}, 0).flip(0);
        CHECK(wide(td.index({picks}).get("a")).equal(wide(values).flip(0)));
        td[picks] = td;
        td.masked_fill_(picks.lt(3), 1);
        CHECK(wide(td.get("a")).equal(wide(values).flip(0).masked_fill(picks.lt(3).unsqueeze(1), 1)));
      }
    }
  }
}

TEST_CASE("a gather large enough for several threads equals index_select") {
  const at::Tensor leaf = make_ids({5000, 24});
  const at::Tensor picks = (make_ids({20'000}) * 7919).remainder(5000);
  CHECK(single("a", leaf, {5000}).index({picks}).get("a").equal(leaf.index_select(0, picks)));
}

TEST_CASE("a shorter mask is taken the one way that it fits, and refused if it fits both") {
  const auto grid = [](at::IntArrayRef batch) {
    return TensorDict({{"a", at::arange(1, c10::multiply_integers(batch) + 1).view(batch)}}, batch);
  };
  const auto check = [&](at::IntArrayRef batch, const at::Tensor& mask, const at::Tensor& spelt_out) {
    const at::Tensor a = grid(batch).get("a");
    CHECK(grid(batch).masked_fill_(mask, 0).get("a").equal(a.masked_fill(spelt_out, 0)));
    CHECK(grid(batch).masked_select(mask).get("a").equal(a.masked_select(spelt_out)));
    CHECK(grid(batch).where(mask, 0).get("a").equal(at::where(spelt_out, a, 0)));
    CHECK(grid(batch).where(mask, grid(batch).zero_()).get("a").equal(at::where(spelt_out, a, 0)));
  };
  const at::Tensor two = at::tensor({1, 0}).eq(1);
  check({2, 3}, two, two.view({2, 1}));
  check({3, 2}, two, two.view({1, 2}));
  check({2, 2, 3}, two, two.view({2, 1, 1}));
  check({2, 2}, two.unsqueeze(-1), two.view({2, 1}));
  check({2, 2}, two.unsqueeze(0), two.view({1, 2}));
  check({2, 2}, two.slice(0, 0, 1), two[0]);
  const char* both = "pass mask.unsqueeze(-1) for the first, or mask.unsqueeze(0) for the last";
  CHECK_ERROR(IndexError, both, grid({2, 2}).masked_fill_(two, 0));
  CHECK_ERROR(IndexError, both, grid({2, 2}).masked_select(two));
  CHECK_ERROR(IndexError, both, grid({2, 2}).where(two, 0));
  CHECK_ERROR(IndexError, "does not broadcast", grid({3, 2, 3}).masked_fill_(two, 0));
}

}  // namespace tensordict::testing::edge_cases_test
