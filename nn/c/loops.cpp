// Each form as loops. The innermost runs along memory and carries nothing from one turn to the next.

#include <tensordict/nn/c/formulas.h>
#include <tensordict/nn/c/function.h>
#include <tensordict/nn/c/words.h>

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <cmath>
#include <numeric>

namespace tensordict::detail::c {
namespace {

using Text = const std::string&;

Index operator+(Index index, Text more) {
  index.push_back(more);
  return index;
}

at::IntArrayRef all_but_last(const Operand& operand) {
  return at::IntArrayRef(operand.sizes).slice(0, operand.dim() - 1);
}

std::string cast(Text value, at::ScalarType from, at::ScalarType to) {
  if (from == to) return value;
  if (to == at::kBool) return value + " != 0";
  if (to == at::kLong && at::isFloatingType(from)) return "integer_of((double)" + value + ")";
  return c10::str("(", type_name(to), ")", value);
}

void write(Function& f, const Form::Elements& form) {
  const auto& [formula, out, x, y, z, a] = form;
  const std::string type(type_name(x.dtype));
  const bool has_parameter = formula == Formula::Add || formula == Formula::LeakyRelu || formula == Formula::Elu ||
                             formula == Formula::ThresholdBack;
  if (has_parameter) {
    f.line("const ", type,
           " a = ", x.dtype == at::kLong ? integer_literal(static_cast<int64_t>(a)) : float_literal(a, x.dtype), ";");
  }
  f.loops(all_but_last(out), [&](const Index& row) {
    f.along(out.sizes.back(), [&](Text i) {
      const std::string result = f.at(out, row + i);
      if (formula == Formula::Copy) return f.line(result, " = ", cast(f.at(x, row + i), x.dtype, out.dtype), ";");
      for (const auto& [name, input] : {std::pair("x", &x), {"y", &y}, {"z", &z}}) {
        if (*input) f.line("const ", type, " ", name, " = ", f.at(*input, row + i), ";");
      }
      f.line(result, " = ", expression(formula, x.dtype), ";");
    });
  });
}

void write(Function& f, const Form::Reduce& form) {
  const auto& [kind, scale, in, out] = form;
  const int64_t count = in.sizes[1], width = in.sizes[2];
  const std::string scaling = scale == 1 ? "" : " * " + float_literal(scale, in.dtype);
  f.loop(0, in.sizes[0], 1, [&](Text block) {
    const auto total = [&](Text i) { return f.at(out, {block, i}); };
    if (width == 1) {
      f.reduce("total", kind, in.dtype, count, [&](Text k) { return f.at(in, {block, k, "0"}); });
      return f.line(total("0"), " = total", scaling, ";");
    }
    f.along(width, [&](Text i) { f.line(total(i), " = ", f.at(in, {block, "0", i}), ";"); });
    f.loop(1, count, 1, [&](Text k) {
      f.along(width,
              [&](Text i) { f.line(total(i), " = ", joined(kind, in.dtype, total(i), f.at(in, {block, k, i})), ";"); });
    });
    if (scale != 1) f.along(width, [&](Text i) { f.line(total(i), " = ", total(i), scaling, ";"); });
  });
}

/// Pairs first, so that few additions wait for one another.
std::string sum_of(c10::ArrayRef<std::string> terms) {
  if (terms.size() == 1) return terms[0];
  return '(' + sum_of(terms.slice(0, terms.size() / 2)) + " + " + sum_of(terms.slice(terms.size() / 2)) + ')';
}

/// Adds `factor(k) * row(k, i)` to `total(i)`. It takes several k at a time, as the totals may not fit in registers.
void add_rows(Function& f, int64_t depth, int64_t width, const std::function<std::string(Text i)>& total,
              const std::function<std::string(Text k)>& factor, const std::function<std::string(Text k, Text i)>& row) {
  const auto add = [&](int64_t begin, int64_t end, int64_t together) {
    f.loop(begin, end, together, [&](Text first) {
      const auto k = [&](int64_t j) { return j == 0 ? first : first + " + " + std::to_string(j); };
      for (int64_t j = 0; j < together; ++j) f.line("const float a", std::to_string(j), " = ", factor(k(j)), ";");
      f.along(width, [&](Text i) {
        std::vector<std::string> terms(together);
        for (int64_t j = 0; j < together; ++j) terms[j] = 'a' + std::to_string(j) + " * " + row(k(j), i);
        f.line(total(i), " += ", sum_of(terms), ";");
      });
    });
  };
  constexpr int64_t kTogether = 8;
  add(0, depth - depth % kTogether, kTogether);
  add(depth - depth % kTogether, depth, depth % kTogether);
}

/// Gives `a` and `b` one shape but for the columns, with as few dimensions of depth as their strides allow.
void join_depths(Operand& a, Operand& b, int64_t row_dims) {
  at::DimVector shape = a.sizes;
  shape.push_back(b.sizes.back());
  b = b.expanded(shape);
  for (int64_t dim = a.dim() - 1; dim > row_dims; --dim) {
    const auto joins = [&](const Operand& x) { return x.strides[dim - 1] == x.strides[dim] * x.sizes[dim]; };
    const bool is_single = a.sizes[dim] == 1;
    if (!is_single && a.sizes[dim - 1] != 1 && !(joins(a) && joins(b))) continue;
    for (Operand* x : {&a, &b}) {
      x->sizes[dim] *= x->sizes[dim - 1];
      if (is_single) x->strides[dim] = x->strides[dim - 1];
      *x = x->selected(dim - 1, 0);
    }
  }
}

void write(Function& f, const Form::Product& form) {
  const Operand& out = form.out;
  Operand a = form.a, b = form.b;
  const int64_t row_dims = out.dim() - 1, columns = out.sizes.back();
  join_depths(a, b, row_dims);
  const int64_t last = a.dim() - 1, depth = a.sizes[last];
  // Vectors run along the columns, unless those are few or are not neighbours.
  const bool is_constant = f.memory().values(b).defined();
  const bool is_dots = depth >= Function::kLanes && a.strides[last] == 1 &&
                       (is_constant ? columns < Function::kLanes / 2 : b.strides[last] == 1);
  at::DimVector order(b.dim());
  std::iota(order.begin(), order.end(), 0);
  if (is_dots) std::swap(order[last], order[last + 1]);
  b = f.memory().rearranged(b, order);

  f.loops(all_but_last(out), [&](const Index& row) {
    const auto total = [&](Text i) { return f.at(out, row + i); };
    if (form.bias || !form.adds) {
      f.along(columns, [&](Text i) {
        f.line(total(i), form.adds ? " += " : " = ", form.bias ? f.at(form.bias, {i}) : "0.0f", ";");
      });
    }
    const auto add_run = [&](const Index& run) {
      if (!is_dots) {
        return add_rows(
            f, depth, columns, total, [&](Text k) { return f.at(a, run + k); },
            [&](Text k, Text i) { return f.at(b, run + k + i); });
      }
      f.loop(0, columns, 1, [&](Text i) {
        f.reduce("dot", Reduction::Sum, at::kFloat, depth,
                 [&](Text k) { return f.at(a, run + k) + " * " + f.at(b, run + k + i); });
        f.line(total(i), " += dot;");
      });
    };
    f.loops(all_but_last(a).slice(row_dims), add_run, row);
    if (form.relu) f.along(columns, [&](Text i) { f.line(total(i), " = relu_of(", total(i), ");"); });
  });
}

void write(Function& f, const Form::Indexed& form) {
  using enum Form::Indexed::Move;
  const at::IntArrayRef sizes = form.near.sizes;
  // An index is read and checked outside the loops along which it stays the same.
  std::size_t outer = sizes.size();
  while (outer > 0 && form.indices.strides[outer - 1] == 0) --outer;
  const std::string size = std::to_string(form.size);
  const auto move = [&](const Index& index) {
    const std::string near = f.at(form.near, index),
                      far = f.at(form.far, index, "(long)place * " + std::to_string(form.stride));
    form.move == Take ? f.line(near, " = ", far, ";") : f.line(far, form.move == Add ? " += " : " = ", near, ";");
  };
  f.loops(sizes.slice(0, outer), [&](const Index& index) {
    Index padded = index;
    padded.resize(sizes.size(), "0");
    f.line("int64_t place = ", f.at(form.indices, padded), ";");
    f.block(form.skipped ? "if (place != " + integer_literal(*form.skipped) + ")" : "", [&] {
      if (form.wraps) f.line("if (place < 0) place += ", size, ";");
      f.fail_if("place < 0 || place >= " + size);
      f.loops(sizes.slice(outer), move, index);
    });
  });
}

// As in ATen, the first of the extremes, and a NaN counts as beyond all.
void write(Function& f, const Form::PlaceOfExtreme& form) {
  f.loop(0, form.in.sizes[0], 1, [&](Text row) {
    f.line("long best = 0;");
    f.loop(1, form.in.sizes[1], 1, [&](Text i) {
      f.line("const float old = ", f.at(form.in, {row, "best"}), ";");
      f.line("if (old == old && !(", f.at(form.in, {row, i}), form.largest ? " <= " : " >= ", "old)) best = ", i, ";");
    });
    f.line(f.at(form.out, {row}), " = best;");
  });
}

void write(Function& f, const Form::LayerNorm& form) {
  const int64_t width = form.in.sizes[1];
  const std::string count = float_literal(static_cast<double>(width));
  f.loop(0, form.in.sizes[0], 1, [&](Text row) {
    const auto apart = [&](Text i) { return '(' + f.at(form.in, {row, i}) + " - mean)"; };
    f.reduce("total", Reduction::Sum, at::kFloat, width, [&](Text i) { return f.at(form.in, {row, i}); });
    f.line("const float mean = total / ", count, ";");
    f.reduce("squares", Reduction::Sum, at::kFloat, width, [&](Text i) { return apart(i) + " * " + apart(i); });
    f.line("const float scale = 1.0f / sqrtf(squares / ", count, " + ", float_literal(form.eps), ");");
    f.line(f.at(form.means, {row, "0"}), " = mean;");
    f.line(f.at(form.scales, {row, "0"}), " = scale;");
    f.along(width, [&](Text i) {
      f.line(f.at(form.out, {row, i}), " = ", apart(i), " * scale",
             form.weight ? " * " + f.at(form.weight, {"0", i}) : "", form.bias ? " + " + f.at(form.bias, {"0", i}) : "",
             ";");
    });
  });
}

/// Sets each `weight(i)` to e^(score(i) - best), and declares their `total`.
void write_weights(Function& f, int64_t count, const std::function<std::string(Text i)>& score,
                   const std::function<std::string(Text i)>& weight) {
  f.along(count, [&](Text i) { f.line(weight(i), " = exp_of(", score(i), " - best);"); });
  f.reduce("total", Reduction::Sum, at::kFloat, count, weight);
}

void write(Function& f, const Form::Softmax& form) {
  const int64_t width = form.in.sizes[1];
  f.loop(0, form.in.sizes[0], 1, [&](Text row) {
    const auto in = [&](Text i) { return f.at(form.in, {row, i}); };
    const auto out = [&](Text i) { return f.at(form.out, {row, i}); };
    f.reduce("best", Reduction::Largest, at::kFloat, width, in);
    write_weights(f, width, in, out);
    if (form.logarithm) f.line("total = logf(total);");
    f.along(width,
            [&](Text i) { f.line(out(i), form.logarithm ? " = (" + in(i) + " - best) - total;" : " /= total;"); });
  });
}

void write(Function& f, const Form::Attention& form) {
  const int64_t keys = form.key.sizes[2], width = form.query.sizes[3];
  const auto score = [](Text k) { return "scores[" + k + "]"; };
  f.floats("scores", keys);
  f.loops(all_but_last(form.query), [&](const Index& query) {
    const Index head{query[0], query[1]};
    const auto out = [&](Text i) { return f.at(form.out, query + i); };
    f.loop(0, keys, 1, [&](Text k) {
      if (form.causal) f.line(score(k), " = -INFINITY;");
      f.block(form.causal ? "if (" + k + " <= " + query[2] + ")" : "", [&] {
        f.reduce("dot", Reduction::Sum, at::kFloat, width,
                 [&](Text i) { return f.at(form.query, query + i) + " * " + f.at(form.key, head + k + i); });
        f.line(score(k), " = dot * ", float_literal(form.scale), form.mask ? " + " + f.at(form.mask, query + k) : "",
               ";");
      });
    });
    f.reduce("best", Reduction::Largest, at::kFloat, keys, score);
    f.along(width, [&](Text i) { f.line(out(i), " = 0.0f;"); });
    // A query that sees no key gets zeros.
    f.block("if (best != -INFINITY)", [&] {
      write_weights(f, keys, score, score);
      add_rows(f, keys, width, out, score, [&](Text k, Text i) { return f.at(form.value, head + k + i); });
      f.along(width, [&](Text i) { f.line(out(i), " /= total;"); });
    });
  });
}

void write(Function& f, const Form::Labels& form) {
  f.loop(0, form.given.sizes[0], 1, [&](Text row) {
    f.line("const int64_t label = ", f.at(form.given, {row}), ";");
    f.line("const bool counts = label != ", integer_literal(form.ignored), ";");
    f.line(f.at(form.labels, {row, "0"}), " = counts ? label : 0;");
    f.line(f.at(form.counts, {row, "0"}), " = counts;");
  });
}

void write(Function& f, const Form::Check& form) {
  const std::string flag = f.at(form.flag, Index(form.flag.dim(), "0"));
  if (flag != "1") f.fail_if('!' + flag);
}

}  // namespace

void write_loops(Function& function, const Form& form) {
  std::visit([&](const auto& what) { write(function, what); }, form.what);
}

}  // namespace tensordict::detail::c
