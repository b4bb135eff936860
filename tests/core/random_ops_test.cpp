// Seeded random indices and shape operations, valid or not, against a plain tensor of the batch's shape.

#include <catch2/catch_test_macros.hpp>

#include <algorithm>
#include <numeric>
#include <random>

#include "core/kinds.h"

namespace tensordict::testing::random_ops_test {

using at::indexing::Slice;
using at::indexing::TensorIndex;
using Sizes = std::vector<int64_t>;

namespace {

class Dice {
 public:
  explicit Dice(unsigned seed) : engine_(seed) {}

  int64_t between(int64_t low, int64_t high) { return low + static_cast<int64_t>(engine_() % (high - low + 1)); }
  bool one_in(int64_t count) { return between(1, count) == 1; }

  Sizes shape(int64_t most_dims) {
    Sizes sizes(between(0, most_dims));
    for (int64_t& size : sizes) size = one_in(15) ? 0 : between(1, 3);
    return sizes;
  }

  at::Tensor integers(const Sizes& sizes, int64_t low, int64_t high) {
    Sizes values(c10::multiply_integers(sizes));
    for (int64_t& value : values) value = between(low, high);
    return at::tensor(values, at::kLong).reshape(sizes);
  }

  /// A position among `size`, from either end, and now and then out of range.
  int64_t position(int64_t size) { return size == 0 || one_in(20) ? size : between(-size, size - 1); }

  std::vector<TensorIndex> index(at::IntArrayRef batch) {
    std::vector<TensorIndex> items;
    const int64_t count = between(1, std::ssize(batch) + 1);
    bool had_ellipsis = false;
    for (int64_t dim = 0; std::ssize(items) < count;) {
      const int64_t size = dim < std::ssize(batch) ? batch[dim] : 1;
      const int64_t sort = between(0, 10);
      if (sort < 2) {
        items.emplace_back(position(size));
      } else if (sort < 4) {
        items.emplace_back(Slice{between(-4, 2), between(-1, 5), between(1, 2)});
      } else if (sort < 6) {
        // LibTorch checks no bounds when it picks nothing, so picks out of range are left to another test.
        const at::Tensor picks = size > 0 ? integers(shape(2), -size, size - 1) : at::zeros({0}, at::kLong);
        items.emplace_back(one_in(4) ? picks.to(at::kInt) : picks);
      } else if (sort < 8 && dim < std::ssize(batch)) {
        const int64_t dims = between(1, std::ssize(batch) - dim);
        items.emplace_back(integers(batch.slice(dim, dims).vec(), 0, 2).ne(0));
        dim += dims - 1;
      } else if (sort == 8 && !std::exchange(had_ellipsis, true)) {
        items.emplace_back(at::indexing::Ellipsis);
        // Only integers and slices follow, because they suit any dimension.
        while (std::ssize(items) < count) items.push_back(one_in(2) ? TensorIndex(position(1)) : Slice(1));
      } else {
        items.push_back(one_in(5) ? TensorIndex(!one_in(4)) : TensorIndex(at::indexing::None));
        --dim;
      }
      ++dim;
    }
    return items;
  }

  Sizes order(int64_t count) {
    Sizes dims(count);
    std::iota(dims.begin(), dims.end(), 0);
    for (int64_t i = 1; i < count; ++i) std::swap(dims[i], dims[between(0, i)]);
    if (count > 0 && one_in(10)) dims[0] = position(count);
    return dims;
  }

  /// Mostly a shape of `count` elements.
  Sizes factors(int64_t count) {
    Sizes sizes = shape(2);
    const int64_t known = c10::multiply_integers(sizes);
    sizes.insert(sizes.begin() + between(0, std::ssize(sizes)), known == 0 || one_in(2) ? -1 : count / known);
    return sizes;
  }

 private:
  std::mt19937 engine_;
};

/// A tensordict beside the tensor that it should behave like.
struct Pair {
  TensorDict td;
  at::Tensor ids;
  Layout layout;

  /// Applies `op` to both. Returns whether the tensor accepted it.
  template <class Op>
  bool apply(std::string_view name, Op op) {
    CAPTURE(name, td, ids.sizes());
    at::Tensor wanted;
    try {
      wanted = op(ids);
    } catch (const c10::Error&) {
      REQUIRE_THROWS_AS(op(td), Error);
      REQUIRE(difference(td, ids, layout) == kNothing);
      return false;
    }
    td = op(td);
    ids = wanted;
    REQUIRE(difference(td, ids, layout) == kNothing);
    return true;
  }
};

template <class Pieces>
auto piece(const Pieces& pieces, std::size_t place, const typename Pieces::value_type& otherwise) {
  return pieces.empty() ? otherwise : pieces[place % pieces.size()];
}

TensorDict sub_of(const TensorDict& td, Index index) { return td.sub(index); }
at::Tensor sub_of(const at::Tensor& tensor, Index index) { return tensor.index(index); }

#define BOTH(...) pair.apply(#__VA_ARGS__, [&](const auto& x) { return __VA_ARGS__; })

bool random_read(Dice& dice, Pair& pair) {
  const int64_t dims = pair.ids.dim();
  const int64_t a = dice.position(dims);
  const int64_t b = dice.position(dims);
  const int64_t n = dice.between(0, 3);
  const std::vector<TensorIndex> index = dice.index(pair.ids.sizes());
  const Sizes sizes = dice.factors(pair.ids.numel());
  const Sizes order = dice.order(dims);
  const Sizes parts = dice.factors(a < dims ? pair.ids.size(a) : 1);
  Sizes wider = dice.shape(1);
  for (const int64_t size : pair.ids.sizes()) wider.push_back(size == 1 || dice.one_in(10) ? n : -1);
  CAPTURE(a, b, n, index, sizes, order, parts, wider);
  // A dimension that a tensor without any accepts by a special rule is tried only where the library follows that rule.
  switch (dice.between(0, dims == 0 ? 10 : 15)) {
    case 0:
    case 1:
      return BOTH(x.index(index));
    case 2:
      return BOTH(sub_of(x, index));
    case 3:
      return BOTH(x.reshape(sizes));
    case 4:
      return BOTH(x.contiguous().view(sizes));
    case 5:
      return BOTH(x.permute(order));
    case 6:
      return BOTH(x.transpose(a, b));
    case 7:
      return n == 0 ? BOTH(x.squeeze()) : BOTH(x.squeeze(a));
    case 8:
      return BOTH(x.unsqueeze(a));
    case 9:
      return BOTH(x.flatten(a, b));
    case 10:
      return BOTH(x.expand(wider));
    case 11:
      return BOTH(x.unflatten(a, parts));
    case 12:
      return BOTH(piece(x.unbind(a), n, x));
    case 13:
      return BOTH(piece(x.split(n, a), b + dims, x));
    case 14:
      return BOTH(piece(x.chunk(n, a), b + dims, x));
    default:
      return BOTH(x.index(index));
  }
}

/// Element by element, so that the last of repeated positions wins.
void put(at::Tensor& ids, const at::Tensor& places, const at::Tensor& values) {
  const at::Tensor from = values.expand(places.sizes()).contiguous();
  const at::Tensor to = places.contiguous();
  for (int64_t i = 0; i < to.numel(); ++i)
    ids.data_ptr<int64_t>()[to.data_ptr<int64_t>()[i]] = from.data_ptr<int64_t>()[i];
}

bool random_write(Dice& dice, Pair& pair) {
  const std::vector<TensorIndex> index = dice.index(pair.ids.sizes());
  CAPTURE(index, pair.td);
  at::Tensor places;
  try {
    places = make_ids(pair.ids.sizes(), 0).index(index);
  } catch (const c10::Error&) {
    REQUIRE_THROWS_AS(pair.td.index_put_(index, record(make_ids({}), pair.layout)), IndexError);
    return false;
  }
  Sizes sizes = places.sizes().slice(dice.one_in(4) ? dice.between(0, places.dim()) : 0).vec();
  for (int64_t& size : sizes) size = dice.one_in(8) ? 1 : size;
  const at::Tensor values = dice.integers(sizes, 2, 99);
  TensorDict rows = make_subject(kVariants[dice.between(0, 6)], values, pair.layout).td;
  CAPTURE(rows);
  switch (dice.between(0, 5)) {
    case 0:
      rows = rows.exclude({"x"}).set("x", values.to(at::kDouble));
      REQUIRE_THROWS_AS(pair.td.index_put_(index, rows), ShapeError);
      return false;
    case 1:
      pair.td.sub(index).fill_(1);
      put(pair.ids, places, at::ones({}, at::kLong));
      return true;
    case 2:
      pair.td.sub(index).update_(rows);
      break;
    case 3:
      for (const auto& [key, value] : rows.items(Scope::Leaves)) pair.td.set_at_(key, value, index);
      break;
    default:
      pair.td.index_put_(index, rows);
  }
  put(pair.ids, places, values);
  return true;
}

/// Saved kinds sync a file at each write, so they get one round in a hundred.
std::string_view variant_for(int round) { return kVariants[round % 100 == 0 ? 12 + round / 100 % 3 : round % 12]; }

}  // namespace

TEST_CASE("chains of random indices and shape operations do what they do to a tensor") {
  Dice dice(1);
  int accepted = 0;
  for (int round = 0; round < 4000; ++round) {
    CAPTURE(round, variant_for(round));
    const at::Tensor ids = make_ids(dice.shape(4));
    const auto layout = static_cast<Layout>(dice.between(0, 3));
    const Subject subject = make_subject(variant_for(round), ids, layout);
    Pair pair{subject.td, ids, layout};
    for (int step = 0; step < 5; ++step) accepted += random_read(dice, pair) ? 1 : 0;
  }
  CHECK(accepted > 12'000);
  CHECK(accepted < 18'000);
}

TEST_CASE("random writes do what they do to a tensor, and those that fail change nothing") {
  Dice dice(2);
  int accepted = 0;
  for (int round = 0; round < 1250; ++round) {
    CAPTURE(round, variant_for(round));
    const at::Tensor ids = make_ids(dice.shape(4));
    const auto layout = static_cast<Layout>(dice.between(0, 2));
    const Subject subject = make_subject(variant_for(round), ids, layout);
    Pair pair{subject.td, ids, layout};
    for (int step = 0; step < 4; ++step) {
      accepted += random_write(dice, pair) ? 1 : 0;
      REQUIRE(difference(subject.behind(), pair.ids, layout) == kNothing);
    }
  }
  CHECK(accepted > 2000);
  CHECK(accepted < 4500);
}

}  // namespace tensordict::testing::random_ops_test
