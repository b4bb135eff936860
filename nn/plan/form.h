#pragma once

// What a step computes, without how: enough to write its loops in another language.

#include <tensordict/nn/plan/operand.h>
#include <tensordict/nn/simd/elements.h>

#include <optional>
#include <variant>

namespace tensordict::detail {

struct Form {
  /// The operands have one shape. A `Copy` may change the dtype.
  struct Elements {
    Formula formula;
    Operand out;
    Operand x;
    Operand y{};
    Operand z{};
    double a = 0;
  };
  /// From [blocks, count, width] to [blocks, width].
  struct Reduce {
    Reduction kind;
    double scale;
    Operand in;
    Operand out;
  };
  /// out [rows..., columns] = a [rows..., depth...] times b [rows..., depth..., columns], plus bias [columns].
  /// `b` broadcasts.
  struct Product {
    Operand a;
    Operand b;
    Operand bias;
    Operand out;
    bool adds = false;  ///< Whether what `out` holds counts as part of the sum.
    bool relu = false;
  };
  /// For each index, the element of `near` at its own place meets that of `far`, moved on by `stride` times the index.
  /// The three operands have one shape.
  struct Indexed {
    enum class Move : std::uint8_t { Take, Put, Add } move;
    Operand near;
    Operand indices;
    Operand far;
    int64_t stride;
    int64_t size;        ///< What every index must be less than.
    bool wraps = false;  ///< Whether a negative one counts from the end.
    std::optional<int64_t> skipped{};
  };
  /// From [rows, width] to [rows].
  struct PlaceOfExtreme {
    bool largest;
    Operand in;
    Operand out;
  };
  /// `in` and `out` are [rows, width]; the weight and the bias are [1, width], and the statistics [rows, 1].
  struct LayerNorm {
    double eps;
    Operand in;
    Operand weight;
    Operand bias;
    Operand out;
    Operand means;
    Operand scales;
  };
  /// Of [rows, width].
  struct Softmax {
    bool logarithm;
    Operand in;
    Operand out;
  };
  /// Each operand is [sequences, heads, positions, width]. The mask, if there is one, is added to the scores.
  struct Attention {
    double scale;
    bool causal;
    Operand query;
    Operand key;
    Operand value;
    Operand mask;
    Operand out;
  };
  /// From [rows] to two of [rows, 1]: each label and 1, or for one that is ignored two zeros.
  struct Labels {
    int64_t ignored;
    Operand given;
    Operand labels;
    Operand counts;
  };
  struct Check {
    Operand flag;
  };

  using What =
      std::variant<Elements, Reduce, Product, Indexed, PlaceOfExtreme, LayerNorm, Softmax, Attention, Labels, Check>;
  What what;
};

}  // namespace tensordict::detail
