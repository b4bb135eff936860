// Keys, the handle, and what operator[] allows.

#include <concepts>
#include <random>

#include "core/kinds.h"
#include "support/errors.h"

namespace tensordict::testing::handle_test {

using at::indexing::Slice;

namespace {

using Entry = decltype(std::declval<TensorDict>()["a"]);
using Rows = decltype(std::declval<TensorDict>()[0]);

template <class Proxy>
concept TakesKey = requires { std::declval<Proxy>()["a"]; };
template <class Proxy>
concept TakesRow = requires { std::declval<Proxy>()[0]; };

// A proxy works where it is made. One that was kept in a variable does not.
static_assert(std::convertible_to<Entry, at::Tensor> && !std::convertible_to<Entry&, at::Tensor>);
static_assert(std::convertible_to<Rows, TensorDict> && !std::convertible_to<Rows&, TensorDict>);
static_assert(std::is_assignable_v<Entry, at::Tensor> && !std::is_assignable_v<Entry&, at::Tensor>);
static_assert(std::is_assignable_v<Rows, TensorDict> && !std::is_assignable_v<Rows&, TensorDict>);
static_assert(!std::is_copy_constructible_v<Entry> && !std::is_copy_constructible_v<Rows>);
static_assert(TakesKey<Rows> && !TakesKey<Rows&> && TakesKey<Entry> && !TakesKey<Entry&>);
// These would write to a temporary, or are not what they look like.
static_assert(!std::is_assignable_v<TensorDict, TensorDict> && std::is_assignable_v<TensorDict&, TensorDict>);
static_assert(!std::is_assignable_v<Rows, at::Tensor> && !std::convertible_to<Rows, at::Tensor>);
static_assert(TakesRow<Rows> && !TakesRow<Entry>);

}  // namespace

TEST_CASE("a string is one name, and a list of strings is a path") {
  CHECK(Key("next.obs").size() == 1);
  CHECK(Key::from_dotted("next.obs") == Key{"next", "obs"});
  CHECK((Key("a") / Key{"b", "c"}).str() == "a.b.c");
  CHECK_THROWS_AS(Key(""), KeyError);
  CHECK_THROWS_AS(Key(std::vector<std::string>()), KeyError);
  CHECK_THROWS_AS(Key::from_dotted("a..b"), KeyError);

  const TensorDict td = record(make_ids({2}));
  CHECK(td.select({"id", "x"}).keys() == Keys{"id", "x"});
  CHECK(td.select({{"next", "odd"}}).keys(Scope::Leaves) == Keys{Key{"next", "odd"}});
  CHECK_ERROR(KeyError, "{\"a\", \"b\"} is a nested key", td.get("next.odd"));
  CHECK_ERROR(KeyError, "did you mean \"next.odd\"", td.get({"next", "od"}));
  CHECK_ERROR(TypeError, "get_tensordict", td.get("next"));
  CHECK_ERROR(TypeError, "use get", td.get_tensordict("x"));
}

TEST_CASE("assigning to a key rebinds it and leaves the old tensor alone") {
  TensorDict td = record(make_ids({2}));
  const at::Tensor old = td["id"];
  td["id"] = td["id"] * 2;
  CHECK(old.equal(make_ids({2})));
  CHECK(td.get("id").equal(old * 2));
  td[{"next", "id"}] = td["id"];
  td["later"] = td["next"];
  const at::Tensor read = td["later"]["id"];
  CHECK(read.is_same(td.get("id")));
  CHECK_THROWS_AS(static_cast<at::Tensor>(td["missing"]), KeyError);
  CHECK_FALSE(td.contains("missing"));
}

TEST_CASE("chained brackets write through") {
  at::Tensor ids = make_ids({3, 2});
  TensorDict td = record(ids);
  td[0] = td[2];
  td[at::tensor({2, 1}, at::kLong)][1][Slice(1)] = record(at::full({}, 9, at::kLong));
  ids[0] = ids[2];
  ids[1][1] = 9;
  CHECK(difference(td, ids) == kNothing);
  td[1]["new"] = at::ones({2});
  CHECK(td.get("new").equal(at::tensor({0.F, 0.F, 1.F, 1.F, 0.F, 0.F}).view({3, 2})));
  td.index({1}).set("stays", at::ones({2}));
  CHECK_FALSE(td.contains("stays"));
}

TEST_CASE("inserting a tensordict copies its structure and shares its leaves") {
  TensorDict child = record(make_ids({2}));
  TensorDict parent({{"child", child}}, {2});
  child.set("late", at::zeros({2}));
  CHECK_FALSE(parent.contains({"child", "late"}));
  CHECK(parent.get({"child", "x"}).is_same(child.get("x")));
  CHECK(parent.get_tensordict("child").is_same(parent.get_tensordict("child")));
}

TEST_CASE("many keys keep their order through renaming, erasing and a failed update") {
  TensorDict td({}, {1});
  Keys wanted;
  for (int i = 0; i < 40; ++i) td.set(wanted.emplace_back(c10::str("key", 40 - i)), at::full({1}, i));
  td.rename_key("key30", wanted[10] = "renamed").erase("key39");
  wanted.erase(wanted.begin() + 1);
  CHECK_THROWS_AS(td.update(TensorDict({{"key5", at::ones({1})}, {"z", at::ones({1})}, {"bad", at::ones({2})}}, {})),
                  ShapeError);
  CHECK(td.keys() == wanted);
  CHECK(td.get("renamed").item<int>() == 10);
  CHECK(td.get("key5").item<int>() == 35);
  CHECK_FALSE(td.contains("key30"));
}

TEST_CASE("random changes of keys, some of them undone, agree with a list") {
  std::mt19937 random(0);
  TensorDict td({}, {});
  std::vector<std::pair<std::string, int>> list;
  for (int step = 0; step < 4000; ++step) {
    const bool growing = step / 500 % 2 == 0;
    const std::string name = c10::str("key", random() % 80);
    const auto found = std::ranges::find(list, name, &std::pair<std::string, int>::first);
    const std::string fresh = c10::str("key", random() % 80);
    const unsigned choice = random() % 10;
    if (choice == 0) {
      // Each change fails at the second member, after the first has changed.
      TensorDict both = lazy_stack({td, td.copy().lock_()});
      CHECK_THROWS_AS(both.set("new", at::zeros({2})), LockedError);
      if (found != list.end()) CHECK_THROWS_AS(both.erase(name), LockedError);
      if (found != list.end()) CHECK_THROWS_AS(both.rename_key(name, "new"), LockedError);
      if (found != list.end()) CHECK_THROWS_AS(both.rename_key(name, {"new", "inner"}), LockedError);
    } else if (found == list.end()) {
      if (growing) td.set(list.emplace_back(name, step).first, at::full({}, step));
    } else if (choice < 8 && (!growing || choice < 2)) {
      td.erase(name);
      list.erase(found);
    } else if (!td.contains(fresh)) {
      td.rename_key(name, fresh);
      found->first = fresh;
    }
    std::vector<std::pair<std::string, int>> held;
    for (const auto& [key, value] : td.items()) held.emplace_back(key.str(), value.tensor().item<int>());
    REQUIRE(held == list);
    if (step % 97 == 0) td = td.copy();
    REQUIRE(td.contains(name) == (std::ranges::count(list, name, &std::pair<std::string, int>::first) == 1));
  }
}

TEST_CASE("an error names the operation, the full key, what was expected and what came") {
  TensorDict td({}, {3, 4});
  CHECK_THROWS_WITH(td.set({"next", "obs"}, at::zeros({4, 3})),
                    "set: \"next.obs\" has shape [4, 3], which does not start with batch size [3, 4]");
  CHECK_ERROR(TypeError, "undefined", td.set("a", at::Tensor()));
  CHECK_ERROR(TypeError, "sparse", td.set("a", at::zeros({3, 4}).to_sparse()));
  CHECK_ERROR(KeyError, "twice", TensorDict({{"a", at::zeros({})}, {"a", at::zeros({})}}, {}));
  CHECK_ERROR(KeyError, "at most", td.set(std::vector<std::string>(500, "a"), at::zeros({3, 4})));
  CHECK(td.keys().empty());
}

TEST_CASE("printing shows kinds, keys, shapes and dtypes, and no values") {
  const auto member = [](int64_t width) { return TensorDict({{{"next", "obs"}, at::full({2, width}, 77.0)}}, {2}); };
  CHECK(c10::str(member(5).lock_()) ==
        "TensorDict(batch_size=[2], locked) {\n  next: TensorDict(batch_size=[2], locked) {\n"
        "    obs: float32 [2, 5]\n  }\n}");
  CHECK_THAT(c10::str(lazy_stack({member(5), member(6)})),
             Catch::Matchers::ContainsSubstring("kind=LazyStack") && Catch::Matchers::ContainsSubstring("[2, 2, *]"));
}

TEST_CASE("a lazy kind refuses to be used after its source's batch size has changed") {
  TensorDict td = record(make_ids({2, 3}));
  const std::vector<TensorDict> derived{td.sub({0}), td.view({6}), td.transpose(0, 1), lazy_stack({td, td})};
  td.set_batch_size({2});
  for (const TensorDict& stale : derived) {
    CHECK_ERROR(ShapeError, "changed its batch size", stale.get("x"));
    CHECK_ERROR(ShapeError, "changed its batch size", stale.index({0}));
  }
}

TEST_CASE("inverse views and lazy stacks give back the same tensordicts") {
  const TensorDict td = record(make_ids({2, 3, 4}));
  CHECK(td.permute({2, 0, 1}).permute({1, 2, 0}).is_same(td));
  CHECK(td.transpose(0, 2).transpose(2, 0).is_same(td));
  CHECK(td.view({-1}).view({2, 3, 4}).is_same(td));
  CHECK_ERROR(ShapeError, "use reshape", td.transpose(0, 1).view({-1}));
  const TensorDict other = td.clone();
  const TensorDict lazy = lazy_stack({td, other}, 1);
  CHECK(lazy.index({Slice(), 1}).is_same(other));
  CHECK(lazy.unbind(1)[0].is_same(td));
  CHECK(lazy.split(1, 0)[0].kind() == Kind::LazyStack);
}

}  // namespace tensordict::testing::handle_test
