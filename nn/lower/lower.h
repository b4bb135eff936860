#pragma once

// Each operation that has a kernel, as steps. Most are written over three things: copies, formulas and reductions.

#include <tensordict/nn/plan/planner.h>
#include <tensordict/nn/simd/elements.h>

namespace tensordict::detail {

/// Adds the steps of `planner.operation()`, or adds none that anything needs and returns false.
bool lower(Planner& planner);

using Lowering = std::function<bool(Planner&)>;
/// By `Operation::name`.
using Lowerings = std::unordered_map<std::string_view, Lowering>;
void add_arithmetic(Lowerings& table);
void add_attention(Lowerings& table);
void add_copies(Lowerings& table);
void add_draws(Lowerings& table);
void add_indexing(Lowerings& table);
void add_products(Lowerings& table);
void add_reductions(Lowerings& table);
void add_rows(Lowerings& table);
void add_windows(Lowerings& table);

/// `kind [2, 3]`
std::string step_name(std::string_view kind, at::IntArrayRef sizes);

bool can_copy(at::ScalarType from, at::ScalarType to);
/// `from` broadcasts to `to`.
void copy(Planner& planner, const Operand& from, const Operand& to);
/// These give `from` itself if it is as asked, and otherwise a copy that is.
Operand converted(Planner& planner, const Operand& from, at::ScalarType dtype);
Operand contiguous(Planner& planner, const Operand& from);
/// `from` in another shape of as many elements.
Operand reshaped(Planner& planner, const Operand& from, at::IntArrayRef shape);
/// Has `fill` write a contiguous operand: `out`, or else one that is then copied there.
void fill_contiguous(Planner& planner, const Operand& out, const std::function<void(const Operand&)>& fill);

/// out = a b + bias, for float32 matrices. `out` has contiguous rows; the bias is contiguous or absent.
struct ProductExtras {
  Operand bias{};
  bool adds = false;  ///< Whether what `out` holds counts as part of the sum.
  bool relu = false;
};
void multiply(Planner& planner, const Operand& a, const Operand& b, const Operand& out,
              const ProductExtras& extras = {});

/// Formulas in one dtype. Their operands broadcast, and are converted to it.
class Algebra {
 public:
  class Term;

  /// A number, an operand, or a term that is computed when it is first used as one.
  struct Factor : Operand {
    Factor() = default;
    Factor(Operand operand) : Operand(std::move(operand)) {}
    Factor(const Term& term);
    Factor(double number) : number(number) {}
    Factor(const at::Scalar& number) : number(number) {}

    std::optional<at::Scalar> number;
  };

  class Term {
   public:
    Operand value() const;
    void into(const Operand& out) const;

   private:
    friend class Algebra;
    Term(Planner& planner, Formula formula, std::array<Operand, 3> inputs, double a)
        : planner_(planner), formula_(formula), inputs_(std::move(inputs)), a_(a) {}

    Planner& planner_;
    Formula formula_;
    std::array<Operand, 3> inputs_;
    double a_;
  };

  explicit Algebra(Planner& planner, at::ScalarType dtype = at::kFloat) : planner_(planner), dtype_(dtype) {}

  /// Whether the dtype has every formula. int64 and float64 have those of plain arithmetic and comparison.
  bool is_complete() const { return dtype_ == at::kFloat && element_kernels() != nullptr; }

  Term of(Formula formula, const Factor& x, const Factor& y = {}, const Factor& z = {}, double a = 0) const;
  Term add(const Factor& x, const Factor& y, double a = 1) const { return of(Formula::Add, x, y, {}, a); }
  Term sub(const Factor& x, const Factor& y) const { return add(x, y, -1); }
  Term mul(const Factor& x, const Factor& y) const { return of(Formula::Multiply, x, y); }
  Term div(const Factor& x, const Factor& y) const { return of(Formula::Divide, x, y); }
  Term mul_add(const Factor& x, const Factor& y, const Factor& z) const { return of(Formula::MultiplyAdd, x, y, z); }
  Term less(const Factor& x, const Factor& y) const { return of(Formula::Less, x, y); }
  Term where(const Factor& x, const Factor& y, const Factor& z) const { return of(Formula::Choose, x, y, z); }
  Term rsqrt(const Factor& x) const { return div(1, of(Formula::Sqrt, x)); }

  /// Reduces the dimensions in `dims` to a size of 1. The result goes to `out`, of any shape, if that is given.
  Operand reduce(Reduction kind, const Factor& x, at::IntArrayRef dims, double scale = 1,
                 const Operand& out = {}) const;
  Operand sum(const Factor& x, at::IntArrayRef dims, const Operand& out = {}) const {
    return reduce(Reduction::Sum, x, dims, 1, out);
  }
  Operand mean(const Factor& x, at::IntArrayRef dims, const Operand& out = {}) const;

 private:
  Planner& planner_;
  at::ScalarType dtype_;
};

/// Into how many equal parts a sum down so many rows is cut, for threads and tiles. It does not depend on the threads.
int64_t parts_of_sum(int64_t rows, int64_t width);

/// The dtype in which Algebra computes a result of `dtype` and `numel`, if there is one.
std::optional<at::ScalarType> working_dtype(const Planner& planner, at::ScalarType dtype, int64_t numel);

}  // namespace tensordict::detail
