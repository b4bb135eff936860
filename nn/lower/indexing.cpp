// Look-ups, gathers and scatters. Every index is checked.

#include <tensordict/core/support/message.h>
#include <tensordict/nn/lower/lower.h>

#include <ATen/core/Reduction.h>
#include <c10/util/accumulate.h>

#include <cstring>

namespace tensordict::detail {
namespace {

/// Checks an index into a dimension of `size`.
class Bounds {
 public:
  Bounds(const Planner& planner, int64_t size, bool wraps = false)
      : size_(size), wraps_(wraps), where_(planner.operation().where), name_(planner.name()) {}

  int64_t operator()(int64_t index) const {
    const int64_t place = wraps_ && index < 0 ? index + size_ : index;
    if (place < 0 || place >= size_)
      fail<IndexError>(*where_, name_, ": index ", index, " is outside 0 to ", size_ - 1);
    return place;
  }

 private:
  int64_t size_;
  bool wraps_;
  Where where_;
  std::string_view name_;
};

Operand flat_indices(Planner& planner, const Operand& indices) {
  return contiguous(planner, converted(planner, indices, at::kLong)).viewed({indices.numel()});
}

/// As [before `dim`, `count` along it, after].
std::array<int64_t, 3> around(const Operand& operand, int64_t dim, int64_t count) {
  const int64_t before = c10::multiply_integers(operand.sizes.begin(), operand.sizes.begin() + dim);
  return {before, count, operand.numel() / before / operand.sizes[dim]};
}

using Move = Form::Indexed::Move;

/// `near` is [blocks, indices, width], and `far` is [blocks, rows, width].
Form::Indexed between_rows(Move move, const Operand& near, const Operand& indices, const Operand& far, bool wraps,
                           std::optional<int64_t> skipped = {}) {
  return {move,
          near,
          indices.unsqueezed(1).expanded(near.sizes),
          far.narrowed(1, 0, 1).expanded(near.sizes),
          far.strides[1],
          far.sizes[1],
          wraps,
          skipped};
}

bool take_rows(Planner& planner, const Operand& source, int64_t dim, const Operand& given, bool wraps) {
  if (source.dim() == 0) return false;
  const Operand indices = flat_indices(planner, given);
  const Operand table = reshaped(planner, source, around(source, dim, source.sizes[dim]));
  const Operand from = table.sizes[2] == 1 || table.strides[2] == 1 ? table : contiguous(planner, table);
  fill_contiguous(planner, planner.result(), [&](const Operand& out) {
    const Operand to = out.viewed(around(source, dim, indices.numel())).transposed();
    planner.add({.name = step_name("take_rows", out.sizes),
                 .rows = indices.numel(),
                 .uses = {whole(from), by_rows(indices), by_rows(to, kWrites)},
                 .run = [bounds = Bounds(planner, from.sizes[1], wraps), from, to](Addresses at, int64_t rows) {
                   const int64_t bytes = from.element_bytes();
                   for (int64_t block = 0; block < from.sizes[0]; ++block) {
                     for (int64_t i = 0; i < rows; ++i) {
                       const int64_t row = bounds(at.get<int64_t>(1)[i]);
                       std::memcpy(at.get<std::byte>(2) + (block * to.strides[1] + i * to.strides[0]) * bytes,
                                   at.get<std::byte>(0) + (block * from.strides[0] + row * from.strides[1]) * bytes,
                                   from.sizes[2] * bytes);
                     }
                   }
                 }});
    planner.describe(between_rows(Move::Take, to.transposed(), indices, from, wraps));
  });
  return true;
}

/// The result is `base` with the rows of `source` added at the indices, but for those at `skipped`.
bool add_to_rows(Planner& planner, const Operand& base, int64_t dim, const Operand& given, const Operand& source,
                 bool wraps, std::optional<int64_t> skipped = {}) {
  const Operand result = planner.result();
  if (result.dim() == 0 || result.dtype != at::kFloat || element_kernels() == nullptr) return false;
  const Operand indices = flat_indices(planner, given);
  const std::array shape = around(result, dim, indices.numel());
  if (source.numel() != c10::multiply_integers(shape)) return false;
  const Operand from = contiguous(planner, source);
  fill_contiguous(planner, result, [&](const Operand& out) {
    copy(planner, base, out);
    planner.add({.name = step_name("add_rows", shape),
                 .uses = {whole(from), whole(indices), whole(out, kWrites)},
                 .run =
                     [apply = element_kernels()->apply, bounds = Bounds(planner, out.sizes[dim], wraps), shape,
                      size = out.sizes[dim], skipped](Addresses at, int64_t /*rows*/) {
                       const auto [blocks, count, width] = shape;
                       const ElementRows how{Formula::Add, 1, width, size * width, {size * width}, {count * width}};
                       for (int64_t i = 0, end = at.stretch()(count); i < end; ++i) {
                         if (at.get<int64_t>(1)[i] == skipped) continue;
                         float* const row = at[2] + bounds(at.get<int64_t>(1)[i]) * width;
                         apply(how, row, row, at[0] + i * width, nullptr, blocks);
                       }
                     },
                 .flops = static_cast<double>(from.numel()),
                 .sums_rows = shape[0] == 1 && planner.stretch().grows(shape[1]) && !planner.stretch().has_rows(out)});
    planner.describe(between_rows(Move::Add, from.viewed(shape), indices, out.viewed(around(out, dim, out.sizes[dim])),
                                  wraps, skipped));
  });
  return true;
}

/// Among `index`'s and `index_put`'s indices, the one that is given, and its dimension.
std::optional<std::pair<Operand, int64_t>> sole_index(const Planner& planner) {
  const auto& indices = planner.operation().arguments[1].tensors;
  const auto is_given = [](const Operand& index) { return static_cast<bool>(index); };
  const auto* found = std::ranges::find_if(indices, is_given);
  if (std::ranges::count_if(indices, is_given) != 1 || found->dtype != at::kLong) return std::nullopt;
  return std::pair(*found, found - indices.begin());
}

int64_t dim_of(const Planner& planner) {
  return c10::maybe_wrap_dim(planner.literal(1).toInt(), planner.tensor(0).dim());
}

/// For each index, the element of `near` at its own place meets that of `far` at the place it names.
template <class T, Move kMove>
void add_by_index(Planner& planner, Operand near, Operand indices, Operand far, int64_t dim) {
  const bool writes_far = kMove != Move::Take;
  const int64_t size = far.sizes[dim];
  const Use all_of_far = whole(far, writes_far);
  const Bounds bounds(planner, size);
  const int64_t stride = std::exchange(far.strides[dim], 0);
  near.sizes = far.sizes = indices.sizes;
  collapse({&near, &indices, &far});
  const bool is_along_rows = planner.stretch().grows(near.sizes[0]) && !planner.stretch().grows(size);
  planner.add({.name = step_name(planner.name(), indices.sizes),
               .uses = {whole(near, !writes_far), whole(indices), all_of_far},
               .run =
                   [loop = Loop<3>({near, indices, far}, near.dim()), count = near.sizes[0], bounds, stride](
                       Addresses at, int64_t /*rows*/) {
                     loop(at.stretch()(count), [&](const auto& by) {
                       T& own = at.get<T>(0)[by[0]];
                       T& named = at.get<T>(2)[by[2] + bounds(at.get<int64_t>(1)[by[1]]) * stride];
                       if constexpr (kMove == Move::Take) {
                         own = named;
                       } else {
                         named = kMove == Move::Add ? named + own : own;
                       }
                     });
                   },
               .sums_rows = is_along_rows});
  planner.describe(Form::Indexed{kMove, near, indices, far, stride, size});
}

template <class T>
void add_gather(Planner& planner, const Operand& out, const Operand& indices, const Operand& source, int64_t dim) {
  add_by_index<T, Move::Take>(planner, out, indices, source, dim);
}

template <class T>
void add_scatter(Planner& planner, const Operand& source, const Operand& indices, const Operand& out, int64_t dim) {
  add_by_index<T, Move::Put>(planner, source, indices, out, dim);
}

bool lower_gather(Planner& planner) {
  const Operand source = planner.tensor(0), indices = converted(planner, planner.tensor(2), at::kLong);
  if (source.dim() == 0 || indices.dim() == 0 || (source.dtype != at::kFloat && source.dtype != at::kLong))
    return false;
  (source.dtype == at::kFloat ? add_gather<float> : add_gather<int64_t>)(planner, planner.result(), indices, source,
                                                                         dim_of(planner));
  return true;
}

bool lower_scatter(Planner& planner) {
  const Operand out = planner.result(), indices = converted(planner, planner.tensor(2), at::kLong);
  const bool adds = planner.name() == "scatter_add";
  if (out.dim() == 0 || indices.dim() == 0 || planner.find("reduce") ||
      (out.dtype != at::kFloat && (adds || out.dtype != at::kLong))) {
    return false;
  }
  const Operand source = planner.tensor(3)
                             ? planner.tensor(3)
                             : planner.constant(planner.literal(3).toScalar(), out.dtype).expanded(indices.sizes);
  if (source.dim() != out.dim()) return false;
  copy(planner, planner.tensor(0), out);
  if (adds) {
    add_by_index<float, Move::Add>(planner, source, indices, out, dim_of(planner));
  } else {
    (out.dtype == at::kFloat ? add_scatter<float> : add_scatter<int64_t>)(planner, source, indices, out,
                                                                          dim_of(planner));
  }
  return true;
}

bool lower_one_hot(Planner& planner) {
  const Operand out = planner.result(), indices = planner.tensor(0).unsqueezed(out.dim() - 1);
  copy(planner, planner.constant(0, at::kLong), out);
  add_scatter<int64_t>(planner, planner.constant(1, at::kLong).expanded(indices.sizes), indices, out, out.dim() - 1);
  return true;
}

/// The arguments are the gradient if it is the derivative, the input, the labels, the classes' weights, the reduction,
/// the label to ignore, and for the derivative the total weight.
bool lower_likelihood(Planner& planner) {
  const Algebra a(planner);
  const std::size_t first = planner.name().ends_with("backward") ? 1 : 0;
  const Operand in = planner.tensor(first), given = planner.tensor(first + 1);
  if (!a.is_complete() || in.dtype != at::kFloat || in.dim() != 2 || given.dtype != at::kLong) return false;
  const Operand flat = contiguous(planner, given);
  const int64_t ignored = planner.literal(first + 4).toInt();
  const Operand labels = planner.scratch(at::kLong, {in.sizes[0], 1}),
                counts = planner.scratch(at::kFloat, labels.sizes);
  planner.add({.name = step_name("labels", given.sizes),
               .rows = in.sizes[0],
               .uses = {by_rows(flat), by_rows(labels, kWrites), by_rows(counts, kWrites)},
               .run = [ignored](Addresses at, int64_t rows) {
                 for (int64_t row = 0; row < rows; ++row) {
                   const int64_t label = at.get<int64_t>(0)[row];
                   at.get<int64_t>(1)[row] = label == ignored ? 0 : label;
                   at[2][row] = label == ignored ? 0 : 1;
                 }
               }});
  planner.describe(Form::Labels{ignored, flat, labels, counts});
  const auto picked = [&](const Operand& source) {
    Operand out = planner.scratch(at::kFloat, labels.sizes);
    add_gather<float>(planner, out, labels, source.expanded(in.sizes), 1);
    return out;
  };
  const Operand weights =
      planner.tensor(first + 2) ? a.where(counts, picked(planner.tensor(first + 2)), 0).value() : counts;
  const int64_t reduction = planner.literal(first + 3).toInt();
  const auto weighed = [&](const Operand& x) { return a.where(counts, a.mul(a.mul(x, -1), weights), 0); };
  const Operand out = planner.result();
  if (first == 1) {
    Operand grad = planner.tensor(0).unsqueezed(planner.tensor(0).dim());
    if (reduction == at::Reduction::Mean) grad = a.div(grad, planner.tensor(6)).value();
    copy(planner, planner.constant(0), out);
    add_scatter<float>(planner, weighed(grad).value(), labels, out, 1);
  } else if (reduction == at::Reduction::None) {
    weighed(picked(in)).into(out.unsqueezed(1));
    copy(planner, planner.constant(0), planner.result(1));
  } else {
    const Operand total = a.sum(weighed(picked(in)), {0, 1}), weight = a.sum(weights, {0, 1}, planner.result(1));
    (reduction == at::Reduction::Mean ? a.div(total, weight) : a.of(Formula::Copy, total)).into(out.viewed({1, 1}));
  }
  return true;
}

}  // namespace

void add_indexing(Lowerings& table) {
  table["embedding"] = [](Planner& p) { return take_rows(p, p.tensor(0), 0, p.tensor(1), false); };
  table["index_select"] = [](Planner& p) { return take_rows(p, p.tensor(0), dim_of(p), p.tensor(2), false); };
  table["index"] = [](Planner& p) {
    const auto index = sole_index(p);
    return index && take_rows(p, p.tensor(0), index->second, index->first, true);
  };
  table["embedding_dense_backward"] = [](Planner& p) {
    return !p.literal(4).toBool() &&
           add_to_rows(p, p.constant(0), 0, p.tensor(1), p.tensor(0), false, p.literal(3).toInt());
  };
  table["index_add"] = [](Planner& p) {
    return p.number(4) == 1 && add_to_rows(p, p.tensor(0), dim_of(p), p.tensor(2), p.tensor(3), false);
  };
  table["index_put"] = table["_index_put_impl"] = [](Planner& p) {
    const auto index = sole_index(p);
    return index && p.literal(3).toBool() &&
           add_to_rows(p, p.tensor(0), index->second, index->first, p.tensor(2), true);
  };
  table["gather"] = lower_gather;
  table["scatter"] = table["scatter_add"] = lower_scatter;
  table["one_hot"] = lower_one_hot;
  table["nll_loss_forward"] = table["nll_loss_backward"] = lower_likelihood;
}

}  // namespace tensordict::detail
