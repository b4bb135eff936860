// Every operation, over every kind and layout. What members that differ do otherwise is in kinds_uneven_test.cpp.

#include "core/kinds.h"

#include <tensordict/core/io.h>

#include "support/errors.h"

namespace tensordict::testing::kinds_test {

using at::indexing::Ellipsis;
using at::indexing::None;
using at::indexing::Slice;

namespace {

struct Case : Subject {
  at::Tensor ids;
  Layout layout;

  bool has_entries() const { return layout != Layout::NoEntries; }
  bool is_even() const { return !is_uneven(layout); }
  TensorDict like(const at::Tensor& other) const { return record(other, layout); }
};

void for_each_even_case(const std::function<void(Case&)>& test) {
  const std::vector<std::pair<Layout, int64_t>> layouts{
      {Layout::Flat, 2}, {Layout::Nested, 2}, {Layout::Strided, 2}, {Layout::Nested, 0}, {Layout::NoEntries, 2}};
  for (const std::string_view variant : kVariants) {
    for (const auto& [layout, rows] : layouts) {
      CAPTURE(variant, layout, rows);
      const at::Tensor ids = make_ids({rows, 3});
      Case current{make_subject(variant, ids, layout), ids, layout};
      test(current);
    }
  }
}

/// Also lazy stacks whose two rows differ in their keys, or in their shapes.
void for_each_case(const std::function<void(Case&)>& test) {
  for_each_even_case(test);
  for (const std::string_view variant : kVariants) {
    for (const Layout layout : {Layout::OwnKeys, Layout::OwnShapes}) {
      if (!can_hold(variant, layout)) continue;
      CAPTURE(variant, layout);
      const at::Tensor ids = make_ids({2, 3}) + kSort * make_ids({2, 1}, 0);
      Case current{make_subject(variant, ids, layout), ids, layout};
      test(current);
    }
  }
}

}  // namespace

#define CHECK_SHOWS(td, ids) CHECK(difference(td, ids, c.layout) == kNothing)
/// Does the same to the tensordict and to its ids.
#define CHECK_LIKE_TENSOR(...) CHECK_SHOWS(c.td.__VA_ARGS__, c.ids.__VA_ARGS__)
/// The tensordict and whatever it writes to both show the ids.
#define CHECK_HOLDS_IDS()   \
  CHECK_SHOWS(c.td, c.ids); \
  CHECK_SHOWS(c.behind(), c.ids)

TEST_CASE("every kind reports its batch and lists its entries") {
  for_each_even_case([](Case& c) {
    CHECK_HOLDS_IDS();
    CHECK(c.td.dim() == 2);
    CHECK(c.td.size(-1) == 3);
    CHECK(c.td.numel() == c.ids.numel());
    CHECK(c.td.is_empty() == !c.has_entries());
    CHECK(c.td.contains("x") == c.has_entries());
    CHECK_FALSE(c.td.contains({"x", "below"}));
    CHECK(c.td.get("missing", c.ids).is_same(c.ids));
    CHECK_ERROR(KeyError, "\"missing\"", c.td.get("missing"));
    CHECK(c.td.keys() == c.like(c.ids).keys());
    CHECK(c.td.values().size() == c.td.keys().size());
    const auto wanted = leaves_for(c.ids, c.layout);
    const std::vector<Item> items = c.td.items(Scope::Leaves);
    REQUIRE(items.size() == wanted.size());
    for (std::size_t i = 0; i < items.size(); ++i) {
      CHECK(items[i].key == wanted[i].first);
      CHECK(items[i].value.tensor().equal(wanted[i].second));
    }
    CHECK((c10::str(c.td).find(c10::str("x: float64 [", c.ids.size(0), ", 3, 3]")) != std::string::npos) ==
          c.has_entries());
  });
}

TEST_CASE("every kind binds, renames and removes entries in what lies behind it") {
  for_each_case([](Case& c) {
    c.td.set({"new", "a"}, c.ids * 2);
    c.td["child"] = record(c.ids);
    c.td.get_tensordict("new").set("b", c.ids * 3);
    c.td.update(TensorDict({{{"new", "a"}, c.ids * 4}, {"c", c.ids * 5}}, c.ids.sizes()));
    c.td.rename_key("c", {"new", "deep", "c"});
    const TensorDict behind = c.behind();
    CHECK(behind.get({"new", "a"}).equal(c.ids * 4));
    CHECK(behind.get({"new", "b"}).equal(c.ids * 3));
    CHECK(behind.get({"new", "deep", "c"}).equal(c.ids * 5));
    CHECK(difference(behind.get_tensordict("child"), c.ids).empty());
    CHECK(c.td.pop({"new", "b"}).equal(c.ids * 3));
    CHECK_ERROR(KeyError, "new.b", c.td.erase({"new", "b"}));
    CHECK_ERROR(ShapeError, "batch size", c.td.set({"other", "bad"}, at::zeros({7})));
    c.td.erase("new").erase("child");
    CHECK_HOLDS_IDS();
    CHECK_FALSE(c.td.contains("other"));
  });
}

TEST_CASE("every kind gives tensordicts of chosen or flattened keys") {
  for_each_case([](Case& c) {
    CHECK_SHOWS(c.td.copy(), c.ids);
    if (c.is_even()) CHECK_SHOWS(c.td.select(c.td.keys(Scope::Leaves)), c.ids);
    CHECK_SHOWS(c.td.exclude({"missing"}), c.ids);
    CHECK(c.td.exclude(c.td.keys()).is_empty() == (c.layout != Layout::OwnKeys));
    CHECK(c.td.empty().batch_size() == c.ids.sizes());
    CHECK(c.td.empty().keys().empty());
    const TensorDict flat = c.td.flatten_keys("/");
    for (const auto& [key, leaf] : leaves_for(c.ids, c.layout)) {
      CHECK(flat.unflatten_keys("/").get(key).equal(leaf));
      CHECK(c.td.unflatten_keys().get(key).equal(leaf));
      CHECK(c.td.flatten_keys().get(key.str()).equal(leaf));
    }
    c.td.copy().set("extra", c.ids);
    CHECK_HOLDS_IDS();
  });
}

TEST_CASE("every kind can be locked, and then only written in place") {
  for_each_case([](Case& c) {
    CHECK(c.td.lock_().is_locked());
    CHECK_THROWS_AS(c.td.set("new", c.ids), LockedError);
    if (c.has_entries()) CHECK_THROWS_AS(c.td.erase("x"), LockedError);
    if (c.has_entries()) CHECK_THROWS_AS(c.td.rename_key("x", "z"), LockedError);
    CHECK_FALSE(c.td.clone().is_locked());
    c.td.update_(c.like(c.ids += 10));
    CHECK_HOLDS_IDS();
    CHECK(c.td.unlock_().set("new", c.ids).contains("new"));
  });
}

TEST_CASE("every kind reads rows as a tensor does") {
  for_each_case([](Case& c) {
    const at::Tensor picks = at::tensor({2, 0, 2}, at::kLong);
    const at::Tensor mask = c.ids.remainder(3).ne(0);
    CHECK_LIKE_TENSOR(index({Ellipsis, -1}));
    CHECK_LIKE_TENSOR(index({Slice(1), None, Slice(None, None, 2)}));
    CHECK_LIKE_TENSOR(index({Slice(), picks}));
    CHECK_LIKE_TENSOR(index({mask}));
    CHECK_LIKE_TENSOR(masked_select(mask));
    CHECK_LIKE_TENSOR(masked_select(picks.eq(2)));
    CHECK_LIKE_TENSOR(gather(1, c.ids.remainder(2)));
    CHECK_SHOWS(c.td.sub({Slice(), picks}), c.ids.index({Slice(), picks}));
    CHECK_SHOWS(c.td.where(mask, c.like(c.ids + 10)), c.ids.where(mask, c.ids + 10));
    if (c.is_even()) CHECK_SHOWS(c.td.where(mask, 1), at::where(mask, c.ids, 1));
    CHECK_THROWS_AS(c.td.index({Slice(), 3}), IndexError);
    CHECK_THROWS_AS(c.td.index({Slice(), 0, 0}), IndexError);
  });
}

TEST_CASE("every kind writes rows into what lies behind it") {
  for_each_even_case([](Case& c) {
    const at::Tensor picks = at::tensor({2, 0}, at::kLong);
    const at::Tensor values = make_ids({c.ids.size(0), 2}, 20);
    c.td.index_put_({Slice(), picks}, c.like(values));
    c.ids.index_put_({Slice(), picks}, values);
    CHECK_HOLDS_IDS();
    c.td[Slice(1)] = c.like(make_ids({3}, 30));
    c.ids.index_put_({Slice(1)}, make_ids({3}, 30));
    CHECK_HOLDS_IDS();
    for (const auto& [key, leaf] : leaves_for(values.select(1, 0), c.layout)) c.td.set_at_(key, leaf, {Ellipsis, 1});
    c.ids.index_put_({Ellipsis, 1}, values.select(1, 0));
    CHECK_HOLDS_IDS();
    const at::Tensor mask = c.ids.remainder(2).eq(0);
    c.td.masked_fill_(mask, 1);
    c.ids.masked_fill_(mask, 1);
    CHECK_HOLDS_IDS();
    for (const auto& [key, value] : c.like(c.ids += 5).items()) c.td.set_(key, value);
    CHECK_HOLDS_IDS();
    for (const Key& key : c.td.keys()) c.td.fill_(key, 1);
    c.ids.fill_(1);
    CHECK_HOLDS_IDS();
    c.td.zero_();
    c.ids.zero_();
    CHECK_HOLDS_IDS();
  });
}

TEST_CASE("every kind reads a source that overlaps its target first") {
  for_each_case([](Case& c) {
    c.td.index_put_({Slice(), Slice(1)}, c.td.sub({Slice(), Slice(0, 2)}));
    c.ids.index_put_({Slice(), Slice(1)}, c.ids.slice(1, 0, 2).clone());
    CHECK_HOLDS_IDS();
  });
}

TEST_CASE("every kind without entries takes its keys from its first row") {
  for_each_case([](Case& c) {
    if (c.has_entries()) return;
    c.td[1] = record(c.ids[1]);
    c.ids[0] = 0;
    CHECK(difference(c.behind(), c.ids).empty());
    CHECK_ERROR(KeyError, "late", c.td[0] = TensorDict({{"late", c.ids[0]}}, {3}));
  });
}

TEST_CASE("every kind changes shape as a tensor does") {
  for_each_case([](Case& c) {
    CHECK_LIKE_TENSOR(view({c.ids.size(0), 1, 3}));
    CHECK_LIKE_TENSOR(reshape({-1}));
    CHECK_LIKE_TENSOR(flatten());
    CHECK_LIKE_TENSOR(unflatten(1, {3, 1}));
    CHECK_LIKE_TENSOR(permute({1, 0}));
    CHECK_LIKE_TENSOR(transpose(0, -1));
    CHECK_LIKE_TENSOR(unsqueeze(1));
    CHECK_LIKE_TENSOR(unsqueeze(0).unsqueeze(-1).squeeze());
    CHECK_LIKE_TENSOR(expand({2, -1, 3}));
    CHECK_LIKE_TENSOR(unbind(1)[2]);
    CHECK_LIKE_TENSOR(split(2, 1)[1]);
    CHECK_LIKE_TENSOR(chunk(2)[1]);
    CHECK_SHOWS(c.td.split({1, 0, 2}, 1)[2], c.ids.slice(1, 1));
    CHECK(c.td.unsqueeze(2).squeeze(2).is_same(c.td));
    if (c.td.kind() != Kind::Plain) CHECK_THROWS_AS(c.td.set_batch_size({}), TypeError);
  });
}

TEST_CASE("every kind joins with others, and takes the result") {
  for_each_case([](Case& c) {
    const at::Tensor more = c.ids + 10;
    for (const int64_t dim : {0, 1, -1}) {
      CHECK_SHOWS(stack({c.td, c.like(more)}, dim), at::stack({c.ids, more}, dim));
      CHECK_SHOWS(lazy_stack({c.td, c.like(more)}, dim), at::stack({c.ids, more}, dim));
      CHECK_SHOWS(cat({c.like(more), c.td}, dim), at::cat({more, c.ids}, dim));
    }
    stack_out(c.td, c.like(c.ids += 3).unbind(1), 1);
    CHECK_HOLDS_IDS();
    cat_out(c.td, c.like(c.ids += 3).split(2, 1), 1);
    CHECK_HOLDS_IDS();

    if (!c.is_even()) return;
    CHECK_SHOWS(pad(c.td, {0, 0, 1, 2}, 1), at::constant_pad_nd(c.ids, {1, 2}, 1));
    const at::Tensor longest = make_ids({3, 3});
    const Padded padded = pad_sequence({c.td, c.like(longest)});
    CHECK_SHOWS(padded.values, at::pad_sequence({c.ids, longest}, true));
    CHECK(padded.mask.equal(at::pad_sequence({c.ids, longest}, true).select(2, 0).ne(0)));
  });
}

TEST_CASE("every kind maps functions over its leaves") {
  for_each_even_case([](Case& c) {
    const TensorDict other = c.like(c.ids + 10);
    const auto flip = [](const at::Tensor& leaf) { return leaf.flip(1); };
    CHECK_SHOWS(c.td.apply(flip), c.ids.flip(1));
    CHECK_SHOWS(c.td.apply([](const at::Tensor& leaf) { return leaf.select(1, 2); }, {c.ids.size(0)}),
                c.ids.select(1, 2));
    const auto second = [](const at::Tensor& /*first*/, const at::Tensor& leaf) { return leaf; };
    const auto last = [](at::TensorList leaves) { return leaves.back(); };
    CHECK_SHOWS(other.apply(c.td, second), c.ids);
    CHECK_SHOWS(c.td.apply({c.td, other}, last), c.ids + 10);
    CHECK_HOLDS_IDS();
    c.td.apply_(other, second).apply_(flip);
    c.ids = c.ids.flip(1) + 10;
    CHECK_HOLDS_IDS();
    c.td.apply_({other, c.like(c.ids += 1)}, last);
    CHECK_HOLDS_IDS();
  });
}

TEST_CASE("every kind is copied, cast, moved, compared and saved") {
  for_each_even_case([](Case& c) {
    const bool keeps_kind = c.td.kind() == Kind::LazyStack || c.td.kind() == Kind::Saved;
    CHECK(c.td.clone().kind() == (keeps_kind ? c.td.kind() : Kind::Plain));
    for (TensorDict copy : {c.td.clone(), c.td.to_tensordict()}) {
      CHECK_SHOWS(copy, c.ids);
      copy.zero_();
    }
    CHECK_HOLDS_IDS();
    for (const TensorDict& dense : {c.td.to_tensordict(), c.td.contiguous()}) {
      CHECK(dense.kind() == Kind::Plain);
      for (const Value& value : dense.values(Scope::Leaves)) CHECK(value.tensor().is_contiguous());
    }
    CHECK_SHOWS(c.td.detach(), c.ids);
    CHECK_SHOWS(c.td.cpu(), c.ids);
    CHECK_SHOWS(c.td.to(at::kFloat).to(at::kDouble), c.ids);
    CHECK(c.td.to("meta").device() == at::Device(at::kMeta));
    for (const Value& value : c.td.to("meta").values(Scope::Leaves)) CHECK(value.tensor().is_meta());

    const bool has_values = c.has_entries() && c.ids.numel() > 0;
    CHECK(equal(c.td, c.like(c.ids)));
    CHECK(allclose(c.like(c.ids), c.td));
    CHECK(equal(c.td, c.like(c.ids + 1)) == !has_values);
    CHECK(allclose(c.td, c.like(c.ids + 1)) == !has_values);
    CHECK(equal(c.td, c.td.to(at::kFloat)) == !c.has_entries());

    const TempDir folder;
    for (const char* name : {"file.safetensors", "folder"}) {
      save(c.td, folder / name);
      CHECK_SHOWS(load(folder / name), c.ids);
      CHECK_SHOWS(c.td.to_saved(folder / name), c.ids);
    }
  });
}

TEST_CASE("every kind keeps track of shapes on the meta device") {
  const at::Tensor ids = make_ids({2, 3});
  const at::Tensor mask = ids.gt(3);
  const TensorDict meta = record(ids).to("meta");
  for (TensorDict td : {meta, lazy_stack(meta.unbind()), meta.sub({make_ids({2}, 0)}), meta.view({2, 3})}) {
    td.index_put_({mask}, td.index({mask})).masked_fill_(mask, 1).zero_();
    const TensorDict joined = cat({td.clone(), td.gather(0, ids.remainder(2)), td.where(mask, td), td.where(mask, 0)});
    const TensorDict result = pad_sequence({pad(joined, {1, 0}), td}).values.flatten();
    CHECK(result.get("x").is_meta());
    CHECK(result.get("x").sizes().equals({54, 3}));
  }
}

TEST_CASE("every kind is unchanged by a write whose last key is bad") {
  for_each_case([](Case& c) {
    if (!c.has_entries()) return;
    const TensorDict good = c.like(c.ids + 10);
    const TensorDict wrong_dtype = good.exclude({"x"}).set("x", good.get("x").to(at::kFloat));
    const TensorDict wrong_shape = good.exclude({"x"}).set("x", good.get("x").slice(2, 0, 1));
    CHECK_THROWS_AS(c.td.update_(wrong_dtype), TypeError);
    CHECK_THROWS_AS(c.td.update_(wrong_shape), ShapeError);
    CHECK_THROWS_AS(c.td.update_(good.copy().set("unknown", c.ids)), KeyError);
    CHECK_THROWS_AS(c.td.index_put_({c.ids.gt(3)}, wrong_dtype.index({c.ids.gt(3)})), TypeError);
    TensorDict too_long = good.select({"id", "x"}).set("new", c.ids);
    CHECK_THROWS_AS(c.td.update(too_long.set_batch_size({}).set("bad", at::zeros({7}))), ShapeError);
    CHECK_THROWS_AS(c.td.fill_(2.5), TypeError);
    CHECK_THROWS_AS(c.td.apply_([](const at::Tensor& leaf) { return leaf.to(at::kLong) * 0; }), TypeError);
    CHECK_HOLDS_IDS();
  });
}

}  // namespace tensordict::testing::kinds_test
