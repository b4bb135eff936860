// Lazy stacks whose members differ in their keys or in their shapes, behind every kind.

#include <tensordict/core/io.h>
#include <tensordict/core/tree.h>

#include "core/kinds.h"
#include "support/errors.h"

namespace tensordict::testing::kinds_uneven_test {

using at::indexing::Ellipsis;
using at::indexing::None;
using at::indexing::Slice;
using Catch::Matchers::ContainsSubstring;

namespace {

struct Case : Subject {
  at::Tensor ids;
  at::Tensor sorts;  // the ids as they were at first
  Layout layout;

  TensorDict like(const at::Tensor& other) const { return record(other, layout); }
};

/// The sort changes along both dimensions.
void for_each_case(const std::function<void(Case&)>& test) {
  const at::Tensor ids = make_ids({2, 3}) + kSort * at::tensor({0, 1, 2, 1, 1, 0}, at::kLong).view({2, 3});
  for (const std::string_view variant : kVariants) {
    for (const Layout layout : {Layout::OwnKeys, Layout::OwnShapes}) {
      if (!can_hold(variant, layout)) continue;
      CAPTURE(variant, layout);
      Case current{make_subject(variant, ids, layout), ids.clone(), ids, layout};
      test(current);
    }
  }
}

at::Tensor longs(at::IntArrayRef numbers) { return at::tensor(numbers, at::kLong); }

}  // namespace

#define CHECK_SHOWS(td, ids) CHECK(difference(td, ids, c.layout) == kNothing)
#define CHECK_LIKE_TENSOR(...) CHECK_SHOWS(c.td.__VA_ARGS__, c.ids.__VA_ARGS__)
#define CHECK_HOLDS_SORTS()                                      \
  CHECK(difference(c.td, c.ids, c.layout, c.sorts) == kNothing); \
  CHECK(difference(c.behind(), c.ids, c.layout, c.sorts) == kNothing)

TEST_CASE("excluding a key keeps one that only one member has") {
  const TensorDict with_b({{"a", longs({1})}, {"b", longs({2})}}, {});
  const TensorDict rest = lazy_stack({with_b, TensorDict({{"a", longs({3})}}, {})}).exclude({"a"});
  CHECK(rest.index({0}).keys() == Keys{"b"});
  CHECK(rest.index({0}).get("b", longs({})).is_same(with_b.get("b")));
  CHECK(rest.index({1}).keys().empty());
  CHECK_FALSE(rest.is_empty());
}

TEST_CASE("a leaf whose width differs between members can be selected") {
  const auto member = [](int64_t width) { return TensorDict({{"a", make_ids({width})}, {"b", longs({1})}}, {}); };
  const TensorDict lazy = lazy_stack({member(2), member(3)});
  const TensorDict chosen = lazy.select({"a"});
  CHECK(chosen.keys() == Keys{"a"});
  CHECK(chosen.index({0}).get("a").equal(make_ids({2})));
  CHECK(chosen.index({1}).get("a").equal(make_ids({3})));
  CHECK(lazy.select({"b"}).kind() == Kind::Plain);
}

TEST_CASE("members that differ list what they share, and print the rest") {
  for_each_case([](Case& c) {
    CHECK_HOLDS_SORTS();
    const bool by_keys = c.layout == Layout::OwnKeys;
    CHECK(c.td.keys(Scope::Leaves).size() == (by_keys ? 4 : 6));
    CHECK(c.td.contains({"next", "team", "z"}) == !by_keys);
    CHECK_FALSE(c.td.contains("b"));
    CHECK_THAT(c10::str(c.td), ContainsSubstring(by_keys ? "(only in some members: b)" : "z: int64 [2, 3, *, 2]"));
    CHECK(c.td.get("id").equal(c.ids));
  });
}

TEST_CASE("members that differ are never made into one with something left out") {
  const TempDir folder;
  for_each_case([&](Case& c) {
    CHECK_THROWS_AS(c.td.contiguous(), Error);
    CHECK_THROWS_AS(c.td.to_tensordict(), Error);
    CHECK_THROWS_AS(c.td.get_tensordict("next").contiguous(), Error);
    CHECK_THROWS_AS(c.td.empty().set("child", c.td), Error);
    CHECK_THROWS_AS(c.td.empty().update(c.td), Error);
    CHECK_THROWS_AS(Tree(c.td, 2), Error);
    CHECK_THROWS_AS(c.td.apply([](const at::Tensor& leaf) { return leaf; }, {2}), Error);
    CHECK_ERROR(Error, "a folder can", save(c.td, folder / "file.safetensors"));
  });
}

TEST_CASE("members that differ keep their own entries when keys are chosen or flattened") {
  for_each_case([](Case& c) {
    const TensorDict chosen = c.td.select({"next", "id"});
    const TensorDict rest = c.td.exclude({"x", {"next", "odd"}});
    const TensorDict flat = c.td.flatten_keys();
    for (int64_t i = 0; i < c.ids.numel(); ++i) {
      const std::vector<at::indexing::TensorIndex> place{i / 3, i % 3};
      const TensorDict own = c.like(c.ids.index(place));
      CHECK(equal(chosen.index(place), own.select({"next", "id"})));
      CHECK(equal(rest.index(place), own.exclude({"x", {"next", "odd"}})));
      CHECK(equal(flat.index(place), own.flatten_keys()));
      CHECK(equal(flat.unflatten_keys().index(place), own.flatten_keys().unflatten_keys()));
    }
    CHECK(c.td.exclude({"a", "b", {"next", "c"}, {"next", "team"}}).kind() == Kind::Plain);
    CHECK_ERROR(KeyError, "\"b\"", c.td.select({"b"}));
  });
}

TEST_CASE("members that differ are picked, reshaped and joined as a tensor is") {
  for_each_case([](Case& c) {
    const at::Tensor mask = c.ids.remainder(2).eq(0);
    CHECK_LIKE_TENSOR(index({longs({1, 0, 1}), longs({2, 2, 0})}));
    CHECK_LIKE_TENSOR(index({None, Slice(), longs({2, 0, 1, 1}).view({2, 2})}));
    CHECK_LIKE_TENSOR(masked_select(mask));
    CHECK_LIKE_TENSOR(masked_select(mask.logical_and(mask.logical_not())));
    CHECK_LIKE_TENSOR(gather(0, c.ids.remainder(2)));
    CHECK_LIKE_TENSOR(reshape({3, 2}));
    CHECK_LIKE_TENSOR(transpose(0, 1).flatten());
    CHECK_LIKE_TENSOR(expand({2, 2, 3}));
    CHECK_SHOWS(c.td.where(mask, c.like(c.ids + 10)), c.ids.where(mask, c.ids + 10));
    for (const int64_t dim : {0, 1}) {
      CHECK_SHOWS(stack({c.td, c.like(c.ids + 10)}, dim + 1), at::stack({c.ids, c.ids + 10}, dim + 1));
      CHECK_SHOWS(cat({c.td, c.like(c.ids + 10)}, dim), at::cat({c.ids, c.ids + 10}, dim));
    }
    for (TensorDict copy : {c.td.masked_select(mask), cat({c.td, c.td}), stack({c.td}), c.td.clone()}) copy.zero_();
    CHECK_HOLDS_SORTS();
  });
}

TEST_CASE("padding has the entries of the nearest member") {
  for_each_case([](Case& c) {
    const at::Tensor mask = c.ids.remainder(2).eq(0);
    CHECK(difference(c.td.where(mask, 1), at::where(mask, c.ids, 1), c.layout, c.ids) == kNothing);
    CHECK(difference(pad(c.td, {0, 0, 1, 2}, 1), at::constant_pad_nd(c.ids, {1, 2}, 1), c.layout,
                     c.ids.index_select(1, longs({0, 0, 1, 2, 2, 2}))) == kNothing);
    const Padded padded = pad_sequence({c.td, c.td.index({Slice(1)})});
    CHECK(difference(padded.values, at::pad_sequence({c.ids, c.ids.slice(0, 1)}, true), c.layout,
                     c.ids.index({longs({0, 1, 1, 1}).view({2, 2})})) == kNothing);
    CHECK(padded.mask.equal(longs({1, 1, 1, 0}).view({2, 2}).eq(1)));
  });
}

TEST_CASE("a write reaches every entry of each member that it names") {
  for_each_case([](Case& c) {
    const at::Tensor picks = longs({2, 0});
    c.td.index_put_({Slice(), picks}, c.like(c.ids.index_select(1, picks) + 10));
    c.ids.index_put_({Slice(), picks}, c.ids.index_select(1, picks) + 10);
    CHECK_HOLDS_SORTS();
    c.td.index_put_({Ellipsis, 1}, c.like(c.ids[0][1] + 20));
    c.ids.select(1, 1).fill_(c.ids[0][1] + 20);
    CHECK_HOLDS_SORTS();
    for (const auto& [key, value] : c.like(c.ids[0][2] += 1).items(Scope::Leaves)) c.td.set_at_(key, value, {0, 2});
    for (const auto& [key, value] : c.like(c.ids[1][0] += 1).items()) c.td[1][0][key] = value;
    CHECK_HOLDS_SORTS();
    c.td.update_(c.like(c.ids += 1));
    CHECK_HOLDS_SORTS();
    c.td.update(c.like(c.ids += 1));
    CHECK_HOLDS_SORTS();
    const at::Tensor mask = c.ids.remainder(2).eq(0);
    c.td.masked_fill_(mask, 1);
    c.ids.masked_fill_(mask, 1);
    CHECK_HOLDS_SORTS();
    c.td.set_("next", c.like(c.sorts).get_tensordict("next"));
    CHECK(equal(c.behind().select({"next"}), c.like(c.sorts).select({"next"})));
    c.td.fill_("next", 0);
    CHECK(equal(c.behind().select({"next"}), c.like(c.sorts).zero_().select({"next"})));
    c.td.zero_();
    c.ids.zero_();
    CHECK_HOLDS_SORTS();
  });
}

TEST_CASE("the last of a repeated index wins in members that differ") {
  const at::Tensor ids = make_ids({2, 2}) + kSort * make_ids({2}, 0);
  const at::Tensor values = longs({10, 11 + kSort, 12, 13, 14 + kSort, 15}).view({2, 3});
  TensorDict td = record(ids, Layout::OwnKeys);
  td.index_put_({longs({1, 0, 0, 0, 0, 1}).view({2, 3}), longs({0, 1, 0})}, record(values, Layout::OwnKeys));
  CHECK(difference(td, longs({13, 14 + kSort, 15, 5 + kSort}).view({2, 2}), Layout::OwnKeys) == kNothing);
}

TEST_CASE("a write that does not fit the last member changes no other") {
  for_each_case([](Case& c) {
    at::Tensor other = c.ids + 10;
    other[1][2] += kSort;
    CHECK_THROWS_AS(c.td.update_(c.like(other)), Error);
    CHECK_HOLDS_SORTS();
  });
}

TEST_CASE("a child whose members differ is set in, renamed in and erased from each member") {
  for_each_case([](Case& c) {
    c.td.set("child", c.like(c.ids + 10)).rename_key("child", {"next", "child"});
    CHECK_SHOWS(c.behind().get_tensordict({"next", "child"}), c.ids + 10);
    c.td.erase({"next", "child"});
    CHECK_HOLDS_SORTS();
  });
}

TEST_CASE("a sub shows the entries of the members that hold its rows") {
  for_each_case([](Case& c) {
    const TensorDict column = c.td.sub({Slice(), 1});
    CHECK(column.keys(Scope::Leaves) == c.like(c.ids.select(1, 1)).keys(Scope::Leaves));
    CHECK(equal(column.contiguous(), c.like(c.ids.select(1, 1))));
    const char* own = c.layout == Layout::OwnKeys ? "b" : "a";
    CHECK(column.get(own).equal(c.like(c.ids.select(1, 1)).get(own)));
    c.td.sub({0, 1}).rename_key(own, "renamed").erase("renamed");
    CHECK_FALSE(c.td.index({0, 1}).contains(own));
  });
}

TEST_CASE("a function is applied to the leaves of each member") {
  for_each_case([](Case& c) {
    const auto second = [](const at::Tensor& /*first*/, const at::Tensor& leaf) { return leaf; };
    const auto ones = [](const at::Tensor& leaf) { return at::ones_like(leaf); };
    CHECK(difference(c.td.apply(ones), at::ones_like(c.ids), c.layout, c.sorts) == kNothing);
    CHECK_SHOWS(c.td.apply(c.like(c.ids + 10), second), c.ids + 10);
    c.td.apply_(c.like(c.ids += 5), second);
    CHECK_HOLDS_SORTS();
  });
}

TEST_CASE("members that differ are cast, moved, compared and saved with all their entries") {
  for_each_case([](Case& c) {
    for (const TensorDict& same :
         {c.td.copy(), c.td.clone(), c.td.detach(), c.td.cpu(), c.td.to(at::kFloat).to(at::kDouble)}) {
      CHECK_SHOWS(same, c.ids);
    }
    const char* own = c.layout == Layout::OwnKeys ? "b" : "a";
    CHECK(c.td.to("meta").index({0, 1}).get(own).is_meta());
    CHECK(c.td.to(at::kFloat).index({0, 1}).get(own).scalar_type() == at::kFloat);

    const TensorDict other = c.like(c.ids);
    CHECK((equal(c.td, other) && allclose(other, c.td)));
    other.index({0, 1}).get(own).add_(1000);
    CHECK_FALSE((equal(c.td, other) || allclose(other, c.td)));
    CHECK_FALSE(equal(c.td, c.td.exclude({own})));

    const TempDir folder;
    save(c.td, folder / "folder");
    CHECK_SHOWS(load(folder / "folder"), c.ids);
    c.td.to_saved(folder / "folder").update_(c.like(c.ids + 1));
    CHECK_SHOWS(load(folder / "folder"), c.ids + 1);
  });
}

TEST_CASE("members that differ in a dtype keep it") {
  const TensorDict lazy = lazy_stack({TensorDict({{"a", longs({1})}}, {}), TensorDict({{"a", at::ones({1})}}, {})});
  CHECK(lazy.select({"a"}).reshape({1, 2}).index({0, 1}).get("a").scalar_type() == at::kFloat);
  CHECK_THROWS_AS(lazy.contiguous(), TypeError);
}

TEST_CASE("nodes are gathered into the keys that each member has") {
  Tree tree(TensorDict({{"a", longs({1})}, {"b", longs({2})}}, {}), 1);
  const TensorDict first({{"a", longs({0})}}, {});
  const TensorDict second({{"a", longs({0})}, {"b", longs({0})}}, {});
  tree.gather_out(lazy_stack({first, second}), tree.nodes().expand({2}));
  CHECK(at::cat({first.get("a"), second.get("a"), second.get("b")}).equal(longs({1, 1, 2})));
}

TEST_CASE("a long chain of subs takes no time that doubles with its length") {
  for (const Layout layout : {Layout::Nested, Layout::OwnKeys}) {
    const at::Tensor ids = longs({2, 3 + kSort});
    TensorDict td = make_subject("lazy first", ids, layout).td;
    for (int i = 0; i < 30; ++i) td = td.sub({longs({1, 0})});
    CHECK(difference(td, ids, layout) == kNothing);
  }
}

}  // namespace tensordict::testing::kinds_uneven_test
