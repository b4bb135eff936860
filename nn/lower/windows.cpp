// Convolution and pooling, forward and backward. Inside, a picture's channels come last.

#include <tensordict/nn/lower/lower.h>
#include <tensordict/nn/simd/windows.h>

#include <ATen/EmptyTensor.h>
#include <c10/util/accumulate.h>

#include <cmath>
#include <numeric>

namespace tensordict::detail {
namespace {

using Numbers = at::DimVector;

// Beyond this, ATen is faster than a step for each element of a window.
constexpr int64_t kMostTaps = 25;

/// From [batch, channels, positions...] to [batch, positions..., channels].
Operand channels_last(Operand pictures) {
  for (int64_t dim = 1; dim + 1 < pictures.dim(); ++dim) pictures = pictures.transposed(dim, dim + 1);
  return pictures;
}

Operand channels_first(Operand pictures) {
  for (int64_t dim = pictures.dim() - 1; dim > 1; --dim) pictures = pictures.transposed(dim, dim - 1);
  return pictures;
}

Operand with_channels_last(Planner& planner, const Operand& pictures) {
  return channels_first(contiguous(planner, channels_last(pictures)));
}

/// The offset of every index into `sizes`, in order.
Operand offsets(Planner& planner, at::IntArrayRef sizes, at::IntArrayRef strides) {
  const at::Tensor table = at::detail::empty_cpu({c10::multiply_integers(sizes)}, at::kInt);
  auto* next = table.data_ptr<std::int32_t>();
  const Operand shape{0, 0, at::kInt, Numbers(sizes), Numbers(strides)};
  Loop<1>({shape}, shape.dim())(sizes[0], [&](const auto& by) { *next++ = static_cast<std::int32_t>(by[0]); });
  return planner.constant(table);
}

/// How a window moves over the positions of [batch, channels, positions...].
struct Window {
  Numbers size;
  Numbers stride;
  Numbers padding;
  Numbers dilation;

  int64_t dims() const { return std::ssize(size); }
  bool is_padded() const { return std::ranges::count(padding, 0) < dims(); }

  /// New pictures like `in` with room for the padding, and the part of them that is not padding.
  std::pair<Operand, Operand> room(Planner& planner, const Operand& in, double value) const {
    Operand shape = in;
    for (int64_t i = 0; i < dims(); ++i) shape.sizes[i + 2] += 2 * padding[i];
    const Operand all = channels_first(planner.scratch(at::kFloat, channels_last(shape).sizes));
    copy(planner, planner.constant(value), all);
    Operand inside = all;
    for (int64_t i = 0; i < dims(); ++i) inside = inside.narrowed(i + 2, padding[i], in.sizes[i + 2]);
    return {all, inside};
  }

  Operand padded(Planner& planner, const Operand& in, double value = 0) const {
    if (!is_padded()) return in;
    const auto [all, inside] = room(planner, in, value);
    copy(planner, in, inside);
    return all;
  }

  /// What the first element of each window reads, in the shape of `out` but with the channels of `pictures`.
  Operand corners(Operand pictures, const Operand& out) const {
    for (int64_t i = 0; i < dims(); ++i) {
      pictures.sizes[i + 2] = out.sizes[i + 2];
      pictures.strides[i + 2] *= stride[i];
    }
    return pictures;
  }

  /// One window.
  Operand taps(Operand pictures) const {
    for (int64_t i = 0; i < dims(); ++i) {
      pictures.sizes[i + 2] = size[i];
      pictures.strides[i + 2] *= dilation[i];
    }
    return pictures.narrowed(0, 0, 1);
  }

  /// Calls `visit` with what each element of the windows reads, as `corners` gives the first.
  void for_each_tap(const Operand& pictures, const Operand& out,
                    const std::function<void(const Operand&)>& visit) const {
    const Operand window = taps(pictures).narrowed(1, 0, 1);
    Loop<1>({window}, window.dim())(1, [&](const auto& by) {
      Operand tap = corners(pictures, out);
      tap.offset += by[0];
      visit(tap);
    });
  }
};

Numbers per_dim(const Planner& planner, const char* name, int64_t dims, const Numbers& absent) {
  const std::optional<int> place = planner.find(name);
  Numbers numbers = place ? planner.literal(*place).toDimVector() : Numbers();
  if (numbers.empty()) numbers = absent;
  numbers.resize(dims, numbers[0]);
  return numbers;
}

Window window_of(const Planner& planner, const Numbers& size, const Numbers& stride) {
  const int64_t dims = std::ssize(size);
  return {size, per_dim(planner, "stride", dims, stride), per_dim(planner, "padding", dims, {0}),
          per_dim(planner, "dilation", dims, {1})};
}

/// What a convolution works on.
class Convolved {
 public:
  Convolved(Planner& planner, Window window, Operand in, Operand weight, Operand out)
      : planner_(planner),
        in_(std::move(in)),
        weight_(std::move(weight)),
        out_(std::move(out)),
        window_(std::move(window)) {}

 protected:
  Planner& planner_;
  Operand in_;
  Operand weight_;
  Operand out_;  // or its gradient
  Window window_;
};

/// A convolution of one group, as products of its windows, which are read in place, and its weights.
class Convolution : Convolved {
 public:
  using Convolved::Convolved;

  void forward(const Operand& bias) const {
    const Operand pictures = window_.padded(planner_, in_);
    // A window is read in the order of its memory.
    const bool by_channel = pictures.strides[1] > pictures.strides.back();
    const Operand taps = by_channel ? window_.taps(pictures) : channels_last(window_.taps(pictures));
    const Operand weights =
        contiguous(planner_, (by_channel ? weight_ : channels_last(weight_)).permuted(outputs_last()));
    const Operand biases = contiguous(planner_, bias);
    fill_contiguous(planner_, channels_last(out_), [&](const Operand& out) {
      add("convolution", {.depth = depth(), .columns = outputs(), .b_row = outputs()}, positions(),
          {by_rows(pictures),
           whole(corner_offsets(pictures)),
           whole(offsets(planner_, taps.sizes, taps.strides)),
           whole(weights),
           by_rows(out, kWrites),
           {},
           whole(biases)});
      Operand windows = window_.corners(pictures, out_).selected(1, 0);
      windows.sizes.append(taps.sizes.begin() + 1, taps.sizes.end());
      windows.strides.append(taps.strides.begin() + 1, taps.strides.end());
      planner_.describe(Form::Product{windows, weights, biases, out});
    });
  }

  void weight_grad(const Operand& result) const {
    const Operand pictures = window_.padded(planner_, in_), grad = contiguous(planner_, channels_last(out_));
    fill_contiguous(planner_, channels_last(result).permuted(outputs_last()), [&](const Operand& out) {
      add("convolution_weight_back", {.depth = in_.sizes[0] * positions(), .columns = outputs(), .b_row = outputs()}, 0,
          {whole(pictures),
           by_rows(tap_offsets(pictures)),
           whole(corner_offsets(pictures)),
           whole(grad),
           by_rows(out.viewed({depth(), outputs()}), kWrites),
           {},
           {}});
    });
  }

  /// Each run of a window that is contiguous in the result takes one product, which adds to it.
  void input_grad(const Operand& result) const {
    const auto [all, inside] = window_.room(planner_, in_, 0);
    const Operand grad = contiguous(planner_, channels_last(out_)),
                  weights = contiguous(planner_, channels_last(weight_));
    const Operand rows = offsets(planner_, {in_.sizes[0] * positions()}, {outputs()});
    const Operand channels = offsets(planner_, {outputs()}, {1}), places = corner_offsets(all);
    const int64_t joined = window_.dilation.back() == 1 ? window_.size.back() : 1, run = joined * in_.sizes[1];
    int64_t tap = 0;
    window_.for_each_tap(all, out_, [&](const Operand& corners) {
      if (tap++ % joined != 0) return;
      Use target = by_rows(all, kWrites), factors = whole(weights);
      for (const auto& [use, shift] : {std::pair(&target, corners.offset), {&factors, (tap - 1) * in_.sizes[1]}}) {
        use->offset += shift * all.element_bytes();
        use->span -= shift * all.element_bytes();
      }
      add("convolution_input_back", {.depth = outputs(), .columns = run, .b_row = depth()}, positions(),
          {by_rows(grad), whole(rows), whole(channels), factors, target, whole(places), {}});
    });
    copy(planner_, inside, result);
  }

 private:
  int64_t outputs() const { return weight_.sizes[0]; }
  int64_t depth() const { return weight_.numel() / outputs(); }
  int64_t positions() const { return out_.numel() / out_.sizes[0] / outputs(); }
  Numbers outputs_last() const {
    Numbers order(weight_.dim());
    std::iota(order.begin(), order.end(), 1);
    order.back() = 0;
    return order;
  }
  Operand corner_offsets(const Operand& pictures) const {
    const Operand corners = window_.corners(pictures, out_).selected(1, 0);
    return offsets(planner_, corners.sizes, corners.strides);
  }
  Operand tap_offsets(const Operand& pictures) const {
    const Operand taps = channels_last(window_.taps(pictures));
    return offsets(planner_, taps.sizes, taps.strides);
  }

  /// The uses are those of IndexedProduct's pointers. A row of the step is a picture, which is `each` rows of the
  /// product; or if that is 0, one of the product's own.
  void add(const char* name, const IndexedProduct& shape, int64_t each, std::vector<Use> uses) const {
    const int64_t rows = each > 0 ? in_.sizes[0] : depth(), times = std::max<int64_t>(each, 1);
    constexpr int64_t kLeastRows = 48;
    planner_.add({.name = step_name(name, {rows * times, shape.depth, shape.columns}),
                  .rows = rows,
                  .uses = std::move(uses),
                  .run =
                      [multiply = window_kernels()->multiply, shape, times](Addresses at, int64_t count) {
                        multiply({count * times, shape.depth, shape.columns, at[0], at.get<std::int32_t>(1),
                                  at.get<std::int32_t>(2), at[3], shape.b_row, at[4], at.get<std::int32_t>(5), at[6]});
                      },
                  .flops = 2 * static_cast<double>(rows * times * shape.depth * shape.columns),
                  .least_rows = each > 0 ? (kLeastRows - 1) / each + 1 : rows});
  }
};

/// A convolution in which each channel is a group, as a formula for each element of the window.
class Depthwise : Convolved {
 public:
  using Convolved::Convolved;

  void forward(const Operand& bias) const {
    const Algebra a(planner_);
    Operand total = bias ? by_channel(bias) : bias;
    int64_t next = 0;
    window_.for_each_tap(padded_input(), out_, [&](const Operand& tap) {
      const Operand factor = factors(next++);
      const Algebra::Term term = total ? a.mul_add(tap, factor, total) : a.mul(tap, factor);
      if (next == taps()) return term.into(out_);
      total = term.value();
    });
  }

  void weight_grad(const Operand& result) const {
    const Algebra a(planner_);
    const Operand grad = with_channels_last(planner_, out_), sums = planner_.scratch(at::kFloat, {taps(), channels()});
    Numbers dims(out_.dim() - 1);
    std::iota(dims.begin(), dims.end(), 1);
    dims[0] = 0;
    int64_t next = 0;
    window_.for_each_tap(padded_input(), out_,
                         [&](const Operand& tap) { a.sum(a.mul(grad, tap), dims, sums.selected(0, next++)); });
    copy(planner_, sums.transposed().viewed(result.sizes), result);
  }

  void input_grad(const Operand& result) const {
    const Operand grad = with_channels_last(planner_, out_);
    const auto [all, inside] = window_.room(planner_, in_, 0);
    int64_t next = 0;
    window_.for_each_tap(all, out_,
                         [&](const Operand& tap) { Algebra(planner_).mul_add(grad, factors(next++), tap).into(tap); });
    copy(planner_, inside, result);
  }

 private:
  int64_t channels() const { return weight_.sizes[0]; }
  int64_t taps() const { return weight_.numel() / channels(); }
  Operand padded_input() const { return with_channels_last(planner_, window_.padded(planner_, in_)); }
  Operand by_channel(Operand numbers) const {
    while (numbers.dim() + 1 < out_.dim()) numbers = numbers.unsqueezed(1);
    return numbers;
  }
  Operand factors(int64_t tap) const {
    return by_channel(
        contiguous(planner_, reshaped(planner_, weight_, {channels(), taps()}).transposed()).selected(0, tap));
  }
};

bool lower_convolution(Planner& planner) {
  const bool is_backward = planner.name().ends_with("backward");
  const Operand in = planner.tensor(*planner.find("input")), weight = planner.tensor(*planner.find("weight"));
  const Operand out = is_backward ? planner.tensor(0) : planner.result();
  const int64_t groups = planner.literal(*planner.find("groups")).toInt();
  const bool is_depthwise = groups > 1 && in.sizes[1] == groups && out.sizes[1] == groups;
  constexpr int64_t kMostBytes = 1 << 30;  // for offsets of 32 bits, with room for padding
  // A narrow group leaves most of a vector idle, which only a small layer can afford.
  constexpr int64_t kMostGroups = 16, kWide = 16, kSmall = 1 << 24;
  const bool fills_vectors = groups == 1 || out.sizes[1] / groups >= kWide;
  const bool is_small = out.numel() * (weight.numel() / out.sizes[1]) <= kSmall;
  const bool beats_aten =
      is_depthwise ? weight.numel() / groups <= kMostTaps : groups <= kMostGroups && (fills_vectors || is_small);
  if (!planner.is_all_floats() || planner.literal(*planner.find("transposed")).toBool() ||
      std::max(in.span_bytes(), out.span_bytes()) > kMostBytes || (!beats_aten && !planner.is_portable())) {
    return false;
  }
  const Window window = window_of(planner, Numbers(weight.sizes.begin() + 2, weight.sizes.end()), {1});
  const int64_t parts = is_depthwise ? 1 : groups;
  for (int64_t index = 0; index < parts; ++index) {
    const auto part = [&](const Operand& all, int64_t dim) {
      return all ? all.narrowed(dim, index * (all.sizes[dim] / parts), all.sizes[dim] / parts) : all;
    };
    const auto add_steps = [&](const auto& convolution) {
      if (!is_backward) return convolution.forward(part(planner.tensor(2), 0));
      if (planner.result(0)) convolution.input_grad(part(planner.result(0), 1));
      if (planner.result(1)) convolution.weight_grad(part(planner.result(1), 0));
    };
    is_depthwise ? add_steps(Depthwise(planner, window, in, weight, out))
                 : add_steps(Convolution(planner, window, part(in, 1), part(weight, 0), part(out, 1)));
  }
  if (is_backward && planner.result(2)) {
    const Operand grad = contiguous(planner, channels_last(out));
    Algebra(planner).sum(grad.viewed({grad.numel() / out.sizes[1], out.sizes[1]}), 0, planner.result(2));
  }
  return true;
}

/// The window of a pooling over pictures, if it stays within them and their padding.
std::optional<Window> pooling_window(const Planner& planner, const Operand& in, const Operand& out) {
  const Numbers size = per_dim(planner, "kernel_size", 2, {1});
  Window window = window_of(planner, size, size);
  const bool has_few_steps = size[0] * size[1] <= kMostTaps || planner.is_portable();
  if (in.dtype != at::kFloat || in.dim() != 4 || !has_few_steps || in.span_bytes() > 1 << 30) return std::nullopt;
  for (const int i : {0, 1}) {
    const int64_t reach = (out.sizes[i + 2] - 1) * window.stride[i] + (size[i] - 1) * window.dilation[i];
    if (reach >= in.sizes[i + 2] + 2 * window.padding[i]) return std::nullopt;
  }
  return window;
}

bool lower_average_pooling(Planner& planner) {
  const bool is_backward = planner.name().ends_with("backward");
  const Operand in = planner.tensor(is_backward ? 1 : 0), out = is_backward ? planner.tensor(0) : planner.result();
  const std::optional<Window> window = pooling_window(planner, in, out);
  if (!window || !planner.literal(*planner.find("divisor_override")).isNone() ||
      (window->is_padded() && !planner.literal(*planner.find("count_include_pad")).toBool())) {
    return false;
  }
  const Algebra a(planner);
  const double share = 1 / static_cast<double>(window->size[0] * window->size[1]);
  if (is_backward) {
    const Operand grad = with_channels_last(planner, out);
    const auto [all, inside] = window->room(planner, in, 0);
    window->for_each_tap(all, out, [&](const Operand& tap) { a.add(tap, grad, share).into(tap); });
    copy(planner, inside, planner.result());
    return true;
  }
  Operand total;
  window->for_each_tap(with_channels_last(planner, window->padded(planner, in)), out,
                       [&](const Operand& tap) { total = total ? a.add(total, tap).value() : tap; });
  a.mul(total, share).into(out);
  return true;
}

bool lower_max_pooling(Planner& planner) {
  const Operand in = planner.tensor(0), out = planner.result();
  const std::optional<Window> window = pooling_window(planner, in, out);
  if (!window || in.sizes[2] * in.sizes[3] > 1 << 24) return false;
  // Each position's number travels with its value, as a float. The padding has -1, and gives way to all.
  const at::Tensor numbers = at::detail::empty_cpu({1, 1, in.sizes[2], in.sizes[3]}, at::kFloat);
  std::iota(numbers.data_ptr<float>(), numbers.data_ptr<float>() + numbers.numel(), 0.F);
  std::vector<Operand> places;
  window->for_each_tap(window->padded(planner, planner.constant(numbers), -1), out,
                       [&](const Operand& tap) { places.push_back(tap); });
  const Algebra a(planner);
  Operand best, place;
  auto next = places.begin();
  window->for_each_tap(
      with_channels_last(planner, window->padded(planner, in, -INFINITY)), out, [&](const Operand& tap) {
        const Operand& number = *next++;
        if (best) {
          // As in ATen, the first of the largest, or the last NaN.
          Operand wins = a.add(a.less(best, tap), a.of(Formula::Unequal, tap, tap)).value();
          if (window->is_padded()) wins = a.add(wins, a.less(place, 0)).value();
          place = a.where(wins, number, place).value();
        }
        std::tie(best, place) =
            best ? std::pair(a.of(Formula::Maximum, best, tap).value(), place) : std::pair(tap, number);
      });
  copy(planner, best, out);
  copy(planner, place, planner.result(1));
  return true;
}

bool lower_max_pooling_backward(Planner& planner) {
  const Operand grad = planner.tensor(0);
  if (grad.dtype != at::kFloat || grad.dim() != 4) return false;
  const int64_t planes = grad.sizes[0] * grad.sizes[1], count = grad.numel() / planes;
  const auto by_plane = [&](const Operand& x) { return contiguous(planner, x).viewed({planes, x.numel() / planes}); };
  fill_contiguous(planner, planner.result(), [&](const Operand& out) {
    copy(planner, planner.constant(0), out);
    planner.add(
        {.name = step_name("max_pool_back", grad.sizes),
         .rows = planes,
         .uses = {by_rows(by_plane(grad)), by_rows(by_plane(planner.tensor(7))), by_rows(by_plane(out), kWrites)},
         .run = [count, size = out.numel() / planes](Addresses at, int64_t rows) {
           for (int64_t i = 0; i < rows * count; i += count) {
             float* const plane = at[2] + i / count * size;
             for (int64_t k = i; k < i + count; ++k) {
               if (const int64_t place = at.get<int64_t>(1)[k]; place >= 0 && place < size) plane[place] += at[0][k];
             }
           }
         }});
  });
  return true;
}

}  // namespace

void add_windows(Lowerings& table) {
  table["convolution"] = table["convolution_backward"] = lower_convolution;
  table["avg_pool2d"] = table["avg_pool2d_backward"] = lower_average_pooling;
  table["max_pool2d_with_indices"] = lower_max_pooling;
  table["max_pool2d_with_indices_backward"] = lower_max_pooling_backward;
}

}  // namespace tensordict::detail
