// A sketch whose passages serve any number of rows. The module sees its true sizes. Its calls are written down, and
// rehearsed, as if it had the recorded number; what that could falsify is refused.

#include <tensordict/core/support/message.h>
#include <tensordict/nn/accelerate/sketch.h>
#include <tensordict/nn/graph/graph.h>

#include <algorithm>

namespace tensordict::detail {
namespace {

constexpr const char* kMovesRows = " does not keep the rows, whose number varies";
constexpr const char* kLikeRows = "one of its sizes cannot be told from the number of rows";

bool is_one_of(std::string_view name, std::initializer_list<std::string_view> starts) {
  return std::ranges::any_of(starts, [&](std::string_view start) { return name.starts_with(start); });
}

Operand operand_like(const TensorLayout& layout) {
  return {0, 0, layout.dtype.toScalarType(), layout.sizes, layout.strides};
}

std::string_view bare_name(const ScriptCall& call) {
  const std::string_view name = call.op.schema().name();
  return name.substr(name.rfind(':') + 1);
}

}  // namespace

TensorLayout Sketch::intake_layout(const at::Tensor& tensor) const {
  TensorLayout layout(tensor);
  if (!stretch_) return layout;
  const bool has_rows = std::ranges::any_of(td_->values(Scope::Tensors),
                                            [&](const Value& input) { return input.tensor().is_same(tensor); });
  if (std::ranges::any_of(tensor.sizes().slice(has_rows ? 1 : 0), [&](int64_t size) { return stretch_.grows(size); })) {
    fail<Unrecordable>(kLikeRows);
  }
  if (has_rows) layout.sizes[0] = stretch_.recorded;
  if (!stretch_.fits(operand_like(layout))) fail<Unrecordable>("the rows of an input do not lie one after another");
  return layout;
}

bool Sketch::has_rows(Ref ref) const {
  if (ref < 0) return is_external(ref) && has_rows_[external(ref)] != 0;
  const Passage& maker = maker_of(ref);
  const at::DimVector& sizes = maker.made[ref - maker.first_result].layout.sizes;
  return !sizes.empty() && stretch_.grows(sizes[0]);
}

// Whether a size is the number of rows is a guess, which each later call confirms or leaves for another passage.
void Sketch::write_for_any_rows(ScriptCall& call) const {
  using Kind = ScriptCall::Argument::Kind;
  const bool is_view = is_one_of(bare_name(call), {"view", "reshape", "_unsafe_view"});
  const auto follows_rows = [&](int64_t size) {
    return is_view ? has_rows(call.arguments[0].refs[0]) && size > 0 && size % stretch_.rows == 0
                   : size == stretch_.rows;
  };
  for (std::size_t i = 0; i < call.arguments.size(); ++i) {
    ScriptCall::Argument& argument = call.arguments[i];
    if (argument.kind != Kind::Literal) continue;
    const std::string& name = call.op.schema().arguments()[i].name();
    const bool is_shape = argument.literal.isIntList() && (name == "size" || name == "shape");
    if (at::DimVector sizes = is_shape ? argument.literal.toDimVector() : at::DimVector();
        !sizes.empty() && follows_rows(sizes[0])) {
      sizes[0] = sizes[0] / stretch_.rows * stretch_.recorded;
      argument = {Kind::Sizes, at::IntArrayRef(sizes)};
    } else if (stretch_.has_growing(argument.literal)) {
      fail<Unrecordable>(kLikeRows);
    }
  }
}

void Sketch::check_for_any_rows(const ScriptCall& call, const std::vector<at::Tensor>& results) const {
  const std::string_view name = bare_name(call);
  const bool takes_rows = std::ranges::any_of(call.arguments, [&](const ScriptCall::Argument& argument) {
    return std::ranges::any_of(argument.refs, [&](Ref ref) { return has_rows(ref); });
  });
  const bool makes_rows =
      std::ranges::count(call.arguments, ScriptCall::Argument::Kind::Sizes, &ScriptCall::Argument::kind) > 0;
  // Other results without rows, such as a mean, may have the number of rows in their formula or their derivative's.
  const bool may_drop_rows = is_one_of(name, {"new_", "type_as", "sum", "all", "any", "amax", "amin"});
  for (const at::Tensor& result : results) {
    if (!result.defined()) continue;
    const Operand operand = operand_like(TensorLayout(result));
    const auto growing = std::ranges::find_if(operand.sizes, [&](int64_t size) { return stretch_.grows(size); });
    if (growing != operand.sizes.end() && !takes_rows && !makes_rows) fail<Unrecordable>(kLikeRows);
    if (growing == operand.sizes.end() ? takes_rows && !may_drop_rows
                                       : growing != operand.sizes.begin() || !stretch_.fits(operand)) {
      fail<Unrecordable>(name, kMovesRows);
    }
  }
  // These stop at a length of their own, which may lie beyond the recorded rows.
  if (!takes_rows || !is_one_of(name, {"slice", "split", "unsafe_split", "tensor_split", "vsplit", "hsplit", "diag"}))
    return;
  const std::optional<int> dim = call.op.schema().argumentIndexWithName("dim");
  if (!dim || c10::maybe_wrap_dim(call.arguments[*dim].literal.toInt(), results[0].dim()) == 0) {
    fail<Unrecordable>(name, kMovesRows);
  }
}

void Sketch::give_externals(Rehearsal& rehearsal) const {
  std::vector<at::Tensor> given = externals_;
  for (std::size_t place = rehearsal.cast.externals.size(); place < given.size(); ++place) {
    if (has_rows_[place] != 0) given[place] = with_repeated_rows(given[place], stretch_.recorded);
  }
  rehearsal.take(given);
}

}  // namespace tensordict::detail
