// Each text spells the id of its row, so a tensor that goes through the same operations is the oracle.

#include <tensordict/core/index/text_leaf.h>
#include <tensordict/core/io.h>
#include <tensordict/core/numpy.h>
#include <tensordict/core/storage/storage.h>
#include <tensordict/core/tree.h>

#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>

#include <atomic>
#include <thread>

#include "core/kinds.h"
#include "support/errors.h"
#include "support/libzip.h"

namespace tensordict::testing::texts_test {

using at::indexing::Slice;
using Strings = std::vector<std::string>;

namespace {

Strings spell(const at::Tensor& ids) {
  Strings names;
  for (const at::Tensor& id : ids.flatten().unbind()) {
    names.push_back(id.item<int64_t>() == 0 ? "" : c10::str("row ", id.item<int64_t>()));
  }
  return names;
}

TensorDict with_names(TensorDict td) { return td.set({"about", "name"}, Texts(spell(td.get("id")))); }
TensorDict named(const at::Tensor& ids) { return with_names(record(ids, Layout::Flat)); }
Strings names_in(const TensorDict& td) { return td.get_texts({"about", "name"}); }

#define CHECK_NAMES(...)                                \
  do {                                                  \
    const TensorDict result = __VA_ARGS__;              \
    CHECK(names_in(result) == spell(result.get("id"))); \
  } while (false)

const Strings kAwkward{"Kyōto 🌸", "", "\"quoted\" \\", "two\nlines", std::string("a\0b", 3), "NaN"};

/// What tests/fixtures/make_texts.py gives to Python and to NumPy.
TensorDict sample() {
  return {{{"x", make_ids({2, 3}, 0)}, {"grid", Texts(kAwkward)}, {{"next", "tag"}, Texts("cat")}}, {2, 3}};
}

}  // namespace

TEST_CASE("texts take the shape of their batch, and one fills it") {
  TensorDict td({{"one", Texts("a")}, {"all", Texts({"a", "b", "c", "d"})}}, {2, 2});
  CHECK(td.get_texts("one") == Strings(4, "a"));
  CHECK(td.index({Slice(), 1}).get_texts("all") == Strings{"b", "d"});
  td.set_at_("one", Texts("z"), {0}).set_at_("all", Texts({"x", "y"}), {Slice(), 0});
  CHECK(td.get_texts("one") == Strings{"z", "z", "a", "a"});
  CHECK(td.get_texts("all") == Strings{"x", "b", "y", "d"});
  CHECK_ERROR(ShapeError, "\"few\" has shape [3]", td.set("few", Texts({"a", "b", "c"})));
  CHECK_ERROR(ShapeError, "cannot have the shape [3]", Texts({"a", "b"}, {3}));
  CHECK(TensorDict({{"tag", Texts("a")}}, {}).set_batch_size({2}).get_texts("tag") == Strings{"a", "a"});
  CHECK(td.set_batch_size({2}).index({1}).get_texts("all") == Strings{"y", "d"});
  CHECK(c10::str(td.select({"all"})) == "TensorDict(batch_size=[2]) {\n  all: text [2, 2]\n}");
}

TEST_CASE("texts are never taken for numbers, nor numbers for texts") {
  TensorDict td({{"name", Texts({"a", "b"})}, {"x", at::ones({2})}}, {2});
  const TensorDict swapped({{"x", Texts({"a", "b"})}, {"name", at::ones({2})}}, {2});
  CHECK_ERROR(TypeError, "use get_texts", td.get("name"));
  CHECK_ERROR(TypeError, "use get_texts", td.get("name", at::ones({2})));
  CHECK_ERROR(TypeError, "use get", td.get_texts("x"));
  CHECK_ERROR(TypeError, "is texts", td.values()[0].tensor());
  CHECK_ERROR(TypeError, "\"name\" is text", td.fill_("name", 0));
  CHECK_ERROR(TypeError, "text", td.update_(swapped));
  CHECK_ERROR(TypeError, "text", stack({td, swapped}));
  CHECK_ERROR(TypeError, "only some", td.apply(swapped, [](const at::Tensor& a, const at::Tensor&) { return a; }));
  CHECK_FALSE(allclose(td, swapped));
  CHECK(td.keys(Scope::Leaves) == Keys{"name", "x"});
  CHECK(td.keys(Scope::Tensors) == Keys{"x"});
  CHECK(td.values()[0].texts().strings() == Strings{"a", "b"});
}

TEST_CASE("texts follow their rows on every kind") {
  const std::string_view variant = GENERATE(from_range(kVariants));
  CAPTURE(variant);
  const at::Tensor ids = make_ids({2, 3});
  const at::Tensor mask = ids.remainder(3).eq(0);
  const Subject subject = make_subject(variant, ids, Layout::Flat);
  TensorDict td = with_names(subject.td);
  const TensorDict other = named(ids + 10);
  CHECK(equal(td, named(ids)));
  CHECK_FALSE(equal(td, named(ids).set({"about", "name"}, Texts("other"))));

  CHECK_NAMES(td.index({1, Slice(1)}));
  CHECK_NAMES(td.index({Slice(), at::tensor({2, 0, 2})}));
  CHECK_NAMES(td.index({at::tensor({1, 0}), at::tensor({2, 1})}));
  CHECK_NAMES(td.masked_select(mask));
  CHECK_NAMES(td.gather(1, ids.remainder(2)));
  CHECK_NAMES(td.transpose(0, 1).reshape({6}));
  CHECK_NAMES(td.expand({2, 2, 3}).contiguous());
  CHECK_NAMES(td.where(mask, other));
  CHECK_NAMES(stack({td, other}, 1));
  CHECK_NAMES(cat({other, td}));
  CHECK_NAMES(cat_out(TensorDict({}, {2, 6}), {td, other}, 1));
  CHECK_NAMES(pad(td, {1, 0, 0, 2}));
  CHECK_NAMES(pad_sequence({td, other.index({Slice(1)})}).values);

  const auto twice = [](const at::Tensor& leaf) { return leaf * 2; };
  for (const TensorDict& passed : {td.apply(twice), td.to(at::kFloat), td.to(at::kMeta), td.where(mask, 7), td.detach(),
                                   td.clone().fill_(1), td.to_tensordict().apply_(twice).masked_fill_(mask, 1)}) {
    CHECK(names_in(passed) == spell(ids));
  }

  const TensorDict before = td.clone();
  td.index_put_({Slice(), at::tensor({2, 0, 2})}, other);
  td.index_put_({mask}, named(at::scalar_tensor(50, at::kLong)));
  td.index_put_({0, Slice(1)}, td.index({0, Slice(0, 2)}));
  CHECK_NAMES(subject.behind());
  CHECK(names_in(td) != names_in(before));
  CHECK(names_in(before) == spell(ids));
}

TEST_CASE("members that differ keep their texts") {
  const TensorDict td = with_names(record(at::tensor({2L, 102L, 203L}), Layout::OwnShapes));
  CHECK_NAMES(td.index({at::tensor({2, 0})}));
  CHECK_NAMES(pad(td, {1, 1}));
  CHECK_NAMES(cat({td, td}).apply_([](const at::Tensor& leaf) { return leaf.clone(); }));
  const TempDir folder;
  CHECK(equal(td.to_saved(folder / "data"), td));
}

TEST_CASE("a slice shares its texts, and writes that swap two entries read before they write") {
  TensorDict td({{"a", Texts({"1", "2"})}, {"b", Texts({"3", "4"})}}, {2});
  td.index({Slice(1)}).set_("a", Texts("longer"));
  td.update_(TensorDict({{"a", td["b"]}, {"b", td["a"]}}, {2}));
  CHECK(td.get_texts("a") == Strings{"3", "4"});
  CHECK(td.get_texts("b") == Strings{"1", "longer"});
}

TEST_CASE("a text is freed with the last row that has it") {
  TensorDict buffer({}, {4});
  buffer[0] = TensorDict({{"name", Texts("first")}}, {});
  const std::weak_ptr first = tensordict::detail::cells_of(tensordict::detail::storage_of(buffer).read("name"))[0];
  std::optional<TensorDict> drawn = buffer.index({at::tensor({0, 3})});
  buffer[0] = TensorDict({{"name", Texts("second")}}, {});
  CHECK(drawn->get_texts("name") == Strings{"first", ""});
  drawn.reset();
  CHECK(first.expired());
}

TEST_CASE("threads read and write the same texts") {
  TensorDict td({{"name", Texts(std::string(40, 'a'))}}, {8});
  std::atomic<int> torn = 0;
  std::vector<std::thread> threads;
  for (const char letter : {'a', 'b', 'c'}) {
    threads.emplace_back([&, letter] {
      for (int64_t turn = 0; turn < 200; ++turn) {
        td.set_at_("name", Texts(std::string(40, letter)), {turn % 8});
        for (const std::string& name : td.get_texts("name")) torn += name != std::string(40, name[0]) ? 1 : 0;
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  CHECK(torn == 0);
}

TEST_CASE("a tree's nodes hold texts") {
  Tree tree(named(at::scalar_tensor(1, at::kLong)), 4);
  const at::Tensor children = tree.add_children(tree.root().id(), at::tensor({0L, 1L}), named(make_ids({2})));
  const NodeId deep = tree.add_child(children[0].item<NodeId>(), "deep", named(at::scalar_tensor(9, at::kLong)));
  tree.reserve(10);
  tree.scatter_(children.flip(0), named(make_ids({2}, 20)));
  const at::Tensor all = tree.nodes();
  CHECK(tree.root().get_texts({"0", "deep", "about", "name"}) == Strings{"row 9"});
  CHECK_NAMES(tree.gather(all));
  CHECK_NAMES(tree.gather_out(named(make_ids({4}, 70)), all));
  CHECK_NAMES(tree.gather_paths(all).values);
  CHECK_NAMES(tree.clone().gather_children(all).values);
  CHECK_NAMES(tree.root().to_nested().get_tensordict({"0", "deep"}));
  CHECK_ERROR(TypeError, "use get_texts", tree.root().get({"about", "name"}));
  CHECK_ERROR(TypeError, "use get_texts", tree.root().get_multiple_items({{"about", "name"}}));
  CHECK_ERROR(TypeError, "cannot be added to", tree.scatter_add_(all, tree.gather(all)));

  tree.node(deep).set({"about", "name"}, Texts("renamed"));
  tree.root().apply_([](const at::Tensor& field) { return field + 1; });
  const TempDir folder;
  for (const char* name : {"tree", "tree.safetensors"}) {
    save(tree, folder / name);
    CHECK(names_in(load_tree(folder / name).gather(all)) == Strings{"row 1", "row 21", "renamed", "row 20"});
  }
}

TEST_CASE("texts come back from a file as they were") {
  const TempDir folder;
  const std::filesystem::path path = folder / GENERATE("data", "data.safetensors");
  for (const TensorDict& td : {sample(), sample().index({0, 0}), sample().index({Slice(), Slice(0, 0)}),
                               sample().set_batch_size({}), sample().index({Slice(0, 0)}).set_batch_size({0}),
                               TensorDict({{"long", Texts({std::string(17 << 20, 'x'), "y"})}}, {2})}) {
    save(td, path);
    CHECK(equal(load(path), td));
  }
  CHECK_ERROR(IoError, "\"bad\"", save(TensorDict({{"bad", Texts("\xFF")}}, {}), path));
  CHECK(load(path).contains("long"));
}

TEST_CASE("saved texts load, whether this library or Python wrote them") {
  for (const char* name : {"ours", "ours.safetensors", "python"}) {
    CHECK(equal(load(std::string("tests/fixtures/texts/") + name), sample()));
  }
  Strings skipped;
  CHECK(load("tests/fixtures/texts/objects", {.skipped = &skipped}).keys().empty());
  CHECK(skipped == Strings{"mixed", "list", "pickled"});
}

TEST_CASE_METHOD(WithLibzip, "NumPy's arrays of strings are texts") {
  CHECK(equal(load("tests/fixtures/texts/numpy.npz"), sample().set_batch_size({}).flatten_keys().unflatten_keys()));
  save_npz(sample(), dir / "a.npz");
  CHECK(equal(load(dir / "a.npz"), sample()));
  CHECK_ERROR(IoError, "zero byte", save_npz(TensorDict({{"a", Texts(std::string(1, '\0'))}}, {}), dir / "a.npz"));
}

TEST_CASE("writes to the texts of a memmap folder reach it, and are refused where they would be lost") {
  const TempDir folder;
  TensorDict first = named(make_ids({3})).memmap_(folder / "data");
  TensorDict second = load(folder / "data", {.write_through = true});
  first[0] = named(at::scalar_tensor(30, at::kLong));
  second[2] = named(at::scalar_tensor(40, at::kLong));
  const TensorDict wanted = named(at::tensor({30L, 3L, 40L}));
  CHECK_ERROR(IoError, "UTF-8", first.update_(named(make_ids({3})).set({"about", "name"}, Texts("\xFF"))));
  CHECK((equal(first, wanted) && equal(second, wanted) && equal(load(folder / "data"), wanted)));

  save(named(make_ids({3}, 60)), folder / "data");
  CHECK(equal(first, wanted));
  first[1] = named(at::scalar_tensor(50, at::kLong));
  CHECK_NAMES(first.copy());
  CHECK(equal(load(folder / "data"), named(make_ids({3}, 60))));

  save(wanted, folder / "data.safetensors");
  for (TensorDict shared :
       {load(folder / "data.safetensors", {.write_through = true}), wanted.clone().share_memory_()}) {
    CHECK_ERROR(TypeError, "other processes", shared.update_(named(make_ids({3}))));
    CHECK(equal(shared, wanted));
    CHECK(names_in(shared.zero_()) == names_in(wanted));
  }
}

}  // namespace tensordict::testing::texts_test
