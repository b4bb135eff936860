// Typed records, ragged reads, and the smaller operations that Python's tensordict has.

#include <tensordict/core/fields.h>

#include <ATen/ATen.h>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>

#include "core/kinds.h"
#include "support/errors.h"

namespace tensordict::testing::keyed_operations_test {

using Strings = std::vector<std::string>;

namespace {

struct Outcome {
  at::Tensor reward;
  std::optional<at::Tensor> done;
};
TENSORDICT_FIELDS(Outcome, reward, done);

struct Move {
  at::Tensor obs;
  Strings name;
  Outcome next;
  std::optional<Outcome> last;
  std::optional<TensorDict> extra;
  int unlisted = 7;
};
TENSORDICT_FIELDS(Move, obs, name, next, last, extra);

TensorDict tokens(const at::Tensor& values) { return {{{{"text", "tokens"}, values}}, {}}; }

}  // namespace

TEST_CASE("a struct becomes a tensordict that shares its tensors, and comes back") {
  const Move move{at::rand({2, 3}), {"a", "b"}, {at::rand({2}), {}}, {}, TensorDict({{"x", at::rand({2})}}, {2})};
  const TensorDict td = to_tensordict(move, {2});
  CHECK(td.keys(Scope::Leaves) == Keys{"obs", "name", {"next", "reward"}, {"extra", "x"}});
  const Move back = td.as<Move>();
  CHECK(back.next.reward.is_same(move.next.reward));
  CHECK(back.name == move.name);
  CHECK((!back.next.done && !back.last && back.unlisted == 7));
  CHECK(equal(back.extra.value(), move.extra.value()));
  CHECK(td.index({1}).as<Move>().name == Strings{"b"});

  CHECK_ERROR(KeyError, "reward", td.exclude({{"next", "reward"}}).as<Move>());
  CHECK_ERROR(ShapeError, "\"obs\"", to_tensordict(move, {3}));
  CHECK_ERROR(TypeError, "\"reward\"", to_tensordict(Outcome(), {}));
}

TEST_CASE("the small operations work on every kind") {
  const std::string_view variant = GENERATE(from_range(kVariants));
  CAPTURE(variant);
  const at::Tensor ids = make_ids({2, 3});
  Subject subject = make_subject(variant, ids, Layout::Nested);
  TensorDict& td = subject.td;

  const at::Tensor counts = at::tensor({2L, 0L, 1L});
  CHECK(difference(td.repeat_interleave(counts, -1), ids.repeat_interleave(counts, -1)) == kNothing);
  CHECK(difference(td.repeat_interleave(2), ids.repeat_interleave(2)) == kNothing);
  CHECK(difference(zeros_like(td), at::zeros_like(ids)) == kNothing);
  CHECK(td.select({"id", "absent", {"id", "below"}}, /*strict=*/false).keys() == Keys{"id"});
  CHECK(td.get_padded("id").equal(ids));
  CHECK(td.get_list("id").front().equal(ids.select(td.get_list("id").size() == 2 ? 0 : 1, 0)));
  Keys seen;
  CHECK(equal(td.named_apply([&](const Key& key, const at::Tensor& leaf) { return seen.push_back(key), leaf; }), td));
  CHECK(seen == td.keys(Scope::Leaves));
  CHECK(difference(subject.behind(), ids) == kNothing);

  CHECK(td.set_default("id", ids + 1).equal(ids));
  td.update_(record(ids + 1), {"id", "absent"});
  CHECK(subject.behind().get("id").equal(ids + 1));
  CHECK(equal(subject.behind().exclude({"id"}), record(ids).exclude({"id"})));
  td.update(TensorDict({{"a", ids}, {"b", ids}}, {2, 3}), {"a"});
  CHECK((td.contains("a") && !td.contains("b") && td.set_default("b", -ids).equal(-ids)));
}

TEST_CASE("a ragged entry is read as a list, or padded") {
  const TensorDict row = lazy_stack({tokens(at::ones({1, 2})), tokens(at::full({2, 1}, 2.F))});
  const Key key{"text", "tokens"};
  CHECK(row.get_list(key)[1].equal(at::full({2, 1}, 2.F)));
  CHECK(row.get_padded(key, -1).equal(at::tensor({1.F, 1.F, -1.F, -1.F, 2.F, -1.F, 2.F, -1.F}).view({2, 2, 2})));

  const TensorDict grid = lazy_stack({row, stack({tokens(at::ones({3, 1})), tokens(at::ones({3, 1}))})}, 1);
  CHECK(grid.get_padded(key).sizes().equals({2, 2, 3, 2}));
  CHECK(grid.get_padded(key).sum({2, 3}).equal(at::tensor({2.F, 3.F, 4.F, 3.F}).view({2, 2})));
  CHECK(grid.transpose(0, 1).get_padded(key).equal(grid.get_padded(key).transpose(0, 1)));

  CHECK_ERROR(KeyError, "get_list", row.get_list("absent"));
  CHECK_ERROR(ShapeError, "adds no dimensions",
              lazy_stack({tokens(at::ones({1})), tokens(at::ones({1, 1}))}).get_padded(key));
  CHECK_ERROR(TypeError, "int64",
              lazy_stack({tokens(at::ones({1})), tokens(at::ones({2}, at::kLong))}).get_padded(key));
}

TEST_CASE("a result of numbers has texts of its own") {
  const TensorDict td({{"x", at::ones({2})}, {"name", Texts({"a", "b"})}}, {2});
  zeros_like(td).index_put_({0}, td.index({1}));
  CHECK(td.get_texts("name") == Strings{"a", "b"});
}

TEST_CASE("counts and shapes that do not fit are refused") {
  const TensorDict td = record(make_ids({3}));
  CHECK_ERROR(ShapeError, "negative", td.repeat_interleave(-1));
  CHECK_ERROR(ShapeError, "each of 3 rows", td.repeat_interleave(at::ones({2}, at::kLong)));
  CHECK_ERROR(TypeError, "integers", td.repeat_interleave(at::ones({3})));
  CHECK(expand_as_right(at::arange(2), at::empty({2, 2})).equal(at::tensor({0L, 0L, 1L, 1L}).view({2, 2})));
  CHECK_ERROR(ShapeError, "not the start", expand_as_right(at::arange(3), at::empty({2, 3})));
}

}  // namespace tensordict::testing::keyed_operations_test
