// Arithmetic on the leaves, which are matched by key.

#include <tensordict/core/index/row_kernel.h>
#include <tensordict/core/ops/arithmetic_kernel.h>
#include <tensordict/core/storage/uneven.h>
#include <tensordict/core/support/dtype.h>

#include <ATen/ExpandUtils.h>
#include <c10/core/GradMode.h>

#include <array>

namespace tensordict {

using namespace detail;

namespace {

/// One side of an operation: a tensordict, a tensor, or else a number.
struct Side {
  explicit Side(const TensorDict& td) : value(td) {}
  explicit Side(const Broadcastable& given) : value(Access::value(given)), number(&Access::number(given)) {}

  bool is_tensordict() const { return value && !value->is_leaf(); }
  at::IntArrayRef batch() const {
    if (!value) return {};
    return is_tensordict() ? Access::nested(*value)->batch() : Access::tensor(*value).sizes();
  }

  std::optional<Value> value;
  const at::Scalar* number = nullptr;
};
/// The first is a tensordict, and gives the result its keys, names and texts.
using Sides = c10::SmallVector<Side, 3>;

/// A tensor spreads over the batch, and never adds to it: a reward of [rows, 1] would give a batch of [rows, rows].
void check_spreads(std::string_view op, at::IntArrayRef shape, at::IntArrayRef batch) {
  if (!at::is_expandable_to(shape, batch)) {
    fail<ShapeError>(op, ": a tensor of shape ", shape, " does not broadcast to batch size ", batch,
                     shape.size() > batch.size() && shape.back() == 1 ? "; pass tensor.squeeze(-1)" : "");
  }
  const bool varies = std::ranges::any_of(shape, [](int64_t size) { return size != 1; });
  if (varies && shape.size() < batch.size() && shape == batch.slice(0, shape.size())) {
    fail<ShapeError>(op, ": a tensor of shape ", shape, " fits both the first and the last dimensions of batch size ",
                     batch, "; unsqueeze it to say which");
  }
}

/// Expands the sides to one batch size. As in Python, a later one without batch dimensions is left as it is, and its
/// leaves line up with the last dimensions of the first one's.
void broadcast_sides(std::string_view op, Sides& sides) {
  Shape batch;
  for (const Side& side : sides) {
    if (!side.is_tensordict()) continue;
    Access::nested(*side.value)->check();
    if (!at::are_expandable(batch, side.batch())) {
      fail<ShapeError>(op, ": batch size ", side.batch(), " does not broadcast with batch size ", batch);
    }
    batch = at::infer_size_dimvector(batch, side.batch());
  }
  for (const Side& side : sides) {
    if (!side.value || side.is_tensordict()) continue;
    const at::Tensor& tensor = Access::tensor(*side.value);
    if (!tensor.defined() || side.value->is_texts() || tensor.is_nested() || tensor.layout() != at::kStrided) {
      fail<TypeError>(op, ": an operand is texts, or an undefined, sparse or nested tensor");
    }
    check_spreads(op, tensor.sizes(), batch);
  }
  for (Side& side : sides) {
    if (side.batch() == at::IntArrayRef(batch) || (side.batch().empty() && &side != &sides[0])) continue;
    side.value = side.is_tensordict() ? Value(side.value->tensordict().expand(batch))
                                      : Value(side.value->tensor().expand(batch));
  }
}

bool are_sides_even(const Sides& sides) {
  return std::ranges::all_of(
      sides, [](const Side& side) { return !side.is_tensordict() || is_even(*Access::nested(*side.value)); });
}

constexpr const char* kTensorKey = "tensor";

/// The sides that have a batch, as tensordicts that can be cut into parts together.
std::vector<TensorDict> to_cut(const Sides& sides) {
  std::vector<TensorDict> inputs;
  for (const Side& side : sides) {
    if (side.batch().empty()) continue;
    if (side.is_tensordict()) {
      inputs.push_back(side.value->tensordict());
    } else {
      inputs.push_back(TensorDict({}, side.batch()).set(kTensorKey, *side.value));
    }
  }
  return inputs;
}

/// `sides` with one part of what `to_cut` gave.
Sides with_parts(Sides sides, c10::ArrayRef<TensorDict> parts) {
  const TensorDict* part = parts.begin();
  for (Side& side : sides) {
    if (side.batch().empty()) continue;
    side.value = side.is_tensordict() ? Value(*part) : Value(part->get(kTensorKey));
    ++part;
  }
  return sides;
}

/// Visits each tensor of the first side with what the others have for it. Texts, and levels without tensors, need no
/// counterpart. The sides are even.
class Matcher {
 public:
  using Visitor = c10::function_ref<void(const std::string& name, LeafArguments& arguments)>;

  Matcher(Context& context, const Sides& sides) : context_(context), sides_(sides) {
    for (std::size_t i = 0; i < sides.size(); ++i) {
      if (sides[i].is_tensordict()) roots_[i] = as_plain_or_snapshot(sides[i].value->tensordict());
    }
  }

  const PlainStorage& first() const { return *roots_[0]; }
  void run(Visitor visit) { match({roots_[0].get(), roots_[1].get(), roots_[2].get()}, visit); }

 private:
  /// Null for a side that has no such level.
  using Levels = std::array<const PlainStorage*, 3>;

  void match(const Levels& levels, Visitor visit) {
    std::array<std::size_t, 3> matched{};
    for (const Entry& entry : levels[0]->entries()) {
      if (entry.value.is_texts()) continue;
      std::array<const Value*, 3> found{&entry.value};
      for (std::size_t i = 1; i < sides_.size(); ++i) {
        if (levels[i] == nullptr) continue;
        const EntryTable& entries = levels[i]->entries();
        const std::size_t place = entries.place_of(entry.name, levels[0]->entries().place_of(entry));
        if (place == EntryTable::kMissing) continue;
        if (!entry.value.is_leaf() && entries[place].is_texts()) continue;
        check_same_sort(entry, entries[place], i);
        found[i] = &entries[place];
        ++matched[i];
      }
      if (entry.value.is_leaf()) {
        LeafArguments arguments = arguments_for(entry.name, found, levels);
        visit(entry.name, arguments);
        continue;
      }
      Levels below{};
      for (std::size_t i = 0; i < sides_.size(); ++i) below[i] = found[i] != nullptr ? plain_child(*found[i]) : nullptr;
      const Context::Descent descent(context_, entry.name);
      match(below, visit);
    }
    for (std::size_t i = 1; i < sides_.size(); ++i) {
      if (levels[i] != nullptr && matched[i] < levels[i]->entries().size()) check_no_others(levels[0], *levels[i], i);
    }
  }

  void check_same_sort(const Entry& entry, const Value& other, std::size_t side) const {
    if (entry.value.is_tensor() != other.is_tensor()) {
      fail<TypeError>(context_.at(entry.name), " is a tensor in only one of tensordicts 0 and ", side);
    }
  }

  /// Throws if `other` has a tensor below a name that `first`, which may be null, lacks or has for texts.
  void check_no_others(const PlainStorage* first, const PlainStorage& other, std::size_t side) {
    for (const auto& [name, value] : other.entries()) {
      const Value* own = first != nullptr ? first->find(name) : nullptr;
      if (value.is_texts() || (own != nullptr && !own->is_texts())) continue;
      if (value.is_leaf())
        fail<KeyError>(context_.at(name), " is a tensor in tensordict ", side, " but not in tensordict 0");
      const Context::Descent descent(context_, name);
      check_no_others(nullptr, *plain_child(value), side);
    }
  }

  LeafArguments arguments_for(const std::string& name, const std::array<const Value*, 3>& found,
                              const Levels& levels) const {
    LeafArguments arguments;
    bool alike = true;
    for (std::size_t i = 0; i < sides_.size(); ++i) {
      if (!sides_[i].value) {
        arguments.push_back({.number = sides_[i].number});
        continue;
      }
      const Value* value = roots_[i] ? found[i] : &*sides_[i].value;
      if (value == nullptr) fail<KeyError>(context_.at(name), " is in tensordict 0 but not in tensordict ", i);
      arguments.push_back({Access::tensor(*value)});
      alike = alike && arguments[i].tensor.sizes() == arguments[0].tensor.sizes();
    }
    if (!alike) line_up(name, arguments, levels);
    return arguments;
  }

  /// Gives a tensor with fewer dimensions the missing ones after its batch, so that features meet only features.
  void line_up(const std::string& name, LeafArguments& arguments, const Levels& levels) const {
    int64_t rank = 0;
    for (const LeafArgument& argument : arguments) {
      if (argument.tensor.defined()) rank = std::max(rank, argument.tensor.dim());
    }
    const at::Tensor first = arguments[0].tensor;
    Shape shape;
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      at::Tensor& tensor = arguments[i].tensor;
      if (!tensor.defined() || tensor.dim() == 0) continue;
      const Shape given(tensor.sizes());
      if (tensor.dim() < rank && sides_[i].batch() == sides_[0].batch()) {
        Shape sizes = given;
        sizes.insert(sizes.begin() + (levels[i] != nullptr ? levels[i]->batch().size() : given.size()),
                     rank - tensor.dim(), 1);
        tensor = tensor.view(sizes);
      }
      const bool expands = at::are_expandable(shape, tensor.sizes());
      if (expands) shape = at::infer_size_dimvector(shape, tensor.sizes());
      if (!expands || !starts_with(shape, levels[0]->batch())) {
        fail<ShapeError>(context_.at(name), " has shape ", first.sizes(), ", which does not broadcast with ", given);
      }
    }
  }

  Context& context_;
  const Sides& sides_;
  std::array<PlainPtr, 3> roots_;
};

at::Tensor calculate_leaf(const Context& context, const std::string& name, LeafFormula formula,
                          const LeafArguments& arguments) {
  // Past this, ATen's wider instructions make up for its call.
  constexpr int64_t kMostForKernel = 4096;
  const at::Tensor& like = arguments[arguments[0].number != nullptr ? 1 : 0].tensor;
  if (like.numel() <= kMostForKernel && fits_arithmetic_kernel(like, arguments)) {
    at::Tensor result = allocate(like.sizes(), like.scalar_type());
    run_arithmetic_kernel(formula, arguments, result);
    return result;
  }
  return for_leaf(context, name, like, [&] { return calculate_with_aten(formula, arguments); });
}

/// If `swapped`, the formula takes the two sides in the other order.
TensorDict calculate_even(std::string_view op, LeafFormula formula, const Sides& sides, bool swapped) {
  Context context(op);
  Matcher matcher(context, sides);
  std::vector<at::Tensor> results;
  results.reserve(matcher.first().entries().size());
  matcher.run([&](const std::string& name, LeafArguments& arguments) {
    if (swapped) std::swap(arguments[0], arguments[1]);
    results.push_back(calculate_leaf(context, name, formula, arguments));
  });
  auto next = results.begin();
  return wrap(map_leaves(matcher.first(), matcher.first().batch(), [&](const at::Tensor& leaf) {
    return is_text(leaf) ? clone_leaf(leaf) : std::move(*next++);
  }));
}

TensorDict calculate(std::string_view op, LeafFormula formula, Sides sides) {
  const bool swapped = !sides[0].is_tensordict();
  if (swapped) std::swap(sides[0], sides.back());
  if (!sides[0].is_tensordict()) fail<TypeError>(op, ": no operand is a tensordict");
  broadcast_sides(op, sides);
  if (are_sides_even(sides)) return calculate_even(op, formula, sides, swapped);
  return map_parts(to_cut(sides), [&](c10::ArrayRef<TensorDict> parts) {
    return calculate_even(op, formula, with_parts(sides, parts), swapped);
  });
}

/// Whether a write into the first argument of one job would change what any job reads at another place.
bool jobs_interfere(const std::vector<LeafArguments>& jobs) {
  std::vector<Extent> targets;
  targets.reserve(jobs.size());
  for (const LeafArguments& job : jobs) targets.emplace_back(job[0].tensor);
  std::ranges::sort(targets, {}, &Extent::begin);
  if (std::ranges::adjacent_find(targets, &Extent::overlaps) != targets.end()) return true;
  for (const LeafArguments& job : jobs) {
    for (const auto& [tensor, number] : c10::ArrayRef<LeafArgument>(job).slice(1)) {
      if (number != nullptr || tensor.const_data_ptr() == job[0].tensor.const_data_ptr()) continue;
      const Extent source(tensor);
      const auto after = std::ranges::lower_bound(targets, source.end, {}, &Extent::begin);
      if (after != targets.begin() && std::prev(after)->overlaps(source)) return true;
    }
  }
  return false;
}

/// Calculates straight into the leaves, if the kernel can do that for all of them. Otherwise changes nothing.
bool calculate_directly(std::string_view op, LeafFormula formula, const Sides& sides) {
  if (!Access::nested(*sides[0].value)->shares_memory() || !are_sides_even(sides)) return false;
  Context context(op);
  Matcher matcher(context, sides);
  std::vector<LeafArguments> jobs;
  jobs.reserve(matcher.first().entries().size());
  bool fits = true;
  matcher.run([&](const std::string& /*name*/, LeafArguments& arguments) {
    const at::Tensor& leaf = arguments[0].tensor;
    fits = fits && fits_arithmetic_kernel(leaf, arguments) && write_obstacle(leaf, false).empty();
    jobs.push_back(std::move(arguments));
  });
  if (!fits || jobs_interfere(jobs)) return false;
  for (const LeafArguments& job : jobs) run_arithmetic_kernel(formula, job, job[0].tensor);
  return true;
}

/// Queues the writes of the results into the first side.
void write_results(Transaction& tx, LeafFormula formula, const Sides& sides) {
  const StoragePtr& target = Access::nested(*sides[0].value);
  const BatchIndex& all = tx.keep(BatchIndex(target->batch()));
  Matcher(tx, sides).run([&](const std::string& name, LeafArguments& arguments) {
    const at::ScalarType dtype = arguments[0].tensor.scalar_type();
    const auto is_tracked = [](const LeafArgument& argument) {
      return argument.tensor.defined() && argument.tensor.requires_grad();
    };
    // Autograd keeps the arguments for the way back, and the write would change them.
    if (c10::GradMode::is_enabled() && std::ranges::any_of(arguments, is_tracked)) {
      for (LeafArgument& argument : arguments) {
        if (argument.tensor.defined()) argument.tensor = argument.tensor.clone();
      }
    }
    const at::Tensor result = calculate_leaf(tx, name, formula, arguments);
    if (!at::canCast(result.scalar_type(), dtype)) {
      fail<TypeError>(tx.at(name), " is ", dtype_name(dtype), ", which cannot hold a result of ",
                      dtype_name(result.scalar_type()));
    }
    find_parent(target, tx.key(name))->write(tx, name, all, {result.to(dtype)});
  });
}

TensorDict& calculate_in_place(std::string_view op, LeafFormula formula, TensorDict& td, Sides sides) {
  sides.insert(sides.begin(), Side(td));
  broadcast_sides(op, sides);
  if (sides[0].batch() != td.batch_size()) {
    fail<ShapeError>(op, ": batch size ", td.batch_size(), " cannot hold a result of batch size ", sides[0].batch());
  }
  if (calculate_directly(op, formula, sides)) return td;
  Transaction tx(op, storage_of(td));
  if (are_sides_even(sides)) {
    write_results(tx, formula, sides);
  } else {
    for_each_part(to_cut(sides),
                  [&](c10::ArrayRef<TensorDict> parts) { write_results(tx, formula, with_parts(sides, parts)); });
  }
  tx.commit();
  return td;
}

}  // namespace

TensorDict operator+(const Broadcastable& a, const Broadcastable& b) {
  return calculate("operator+", LeafFormula::Add, {Side(a), Side(b)});
}

TensorDict operator-(const Broadcastable& a, const Broadcastable& b) {
  return calculate("operator-", LeafFormula::Subtract, {Side(a), Side(b)});
}

TensorDict operator*(const Broadcastable& a, const Broadcastable& b) {
  return calculate("operator*", LeafFormula::Multiply, {Side(a), Side(b)});
}

TensorDict operator/(const Broadcastable& a, const Broadcastable& b) {
  return calculate("operator/", LeafFormula::Divide, {Side(a), Side(b)});
}

TensorDict operator-(const Broadcastable& a) { return calculate("operator-", LeafFormula::Negate, {Side(a)}); }

TensorDict& TensorDict::operator+=(const Broadcastable& other) {
  return calculate_in_place("operator+=", LeafFormula::Add, *this, {Side(other)});
}

TensorDict& TensorDict::operator-=(const Broadcastable& other) {
  return calculate_in_place("operator-=", LeafFormula::Subtract, *this, {Side(other)});
}

TensorDict& TensorDict::operator*=(const Broadcastable& other) {
  return calculate_in_place("operator*=", LeafFormula::Multiply, *this, {Side(other)});
}

TensorDict& TensorDict::operator/=(const Broadcastable& other) {
  return calculate_in_place("operator/=", LeafFormula::Divide, *this, {Side(other)});
}

TensorDict& TensorDict::lerp_(const Broadcastable& end, const Broadcastable& weight) {
  return calculate_in_place("lerp_", LeafFormula::Lerp, *this, {Side(end), Side(weight)});
}

TensorDict TensorDict::clamp(const std::optional<Broadcastable>& min, const std::optional<Broadcastable>& max) const {
  if (!min && !max) fail<TypeError>("clamp: at least one bound is needed");
  const TensorDict raised = min ? calculate("clamp", LeafFormula::AtLeast, {Side(*this), Side(*min)}) : *this;
  return max ? calculate("clamp", LeafFormula::AtMost, {Side(raised), Side(*max)}) : raised;
}

}  // namespace tensordict
