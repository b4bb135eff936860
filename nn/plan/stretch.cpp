#include <tensordict/core/support/message.h>
#include <tensordict/nn/plan/planner.h>

#include <algorithm>

namespace tensordict::detail {
namespace {

/// Only sizes are known to follow the rows. A derivative's shift or offset may equal their number by chance.
bool has_number_like_rows(const Operation& operation, const Stretch& stretch) {
  for (std::size_t i = 0; i < operation.arguments.size(); ++i) {
    if (!stretch.has_growing(operation.arguments[i].literal)) continue;
    const std::string& name = operation.op.schema().arguments()[i].name();
    const bool is_size = name.find("size") != std::string::npos || name.ends_with("shape") || name == "N";
    if (!is_size && name != "num_weights") return true;
  }
  return false;
}

}  // namespace

bool Stretch::has_growing(const c10::IValue& literal) const {
  if (literal.isInt()) return grows(literal.toInt());
  return literal.isIntList() && std::ranges::any_of(literal.toDimVector(), [&](int64_t size) { return grows(size); });
}

bool Stretch::fits(const Operand& operand) const {
  Operand row = operand;
  int64_t step = 0, growing = 0;
  for (int64_t dim = 0; dim < operand.dim(); ++dim) {
    if (operand.sizes[dim] > 1 && grows(operand.strides[dim])) return false;
    if (!grows(operand.sizes[dim])) continue;
    ++growing;
    step = operand.strides[dim];
    row.sizes[dim] = 1;
  }
  return growing <= 1 && (step == 0 || row.offset + row.span_bytes() / row.element_bytes() <= step);
}

bool Stretch::has_rows(const Operand& operand) const {
  for (int64_t dim = 0; dim < operand.dim(); ++dim) {
    if (grows(operand.sizes[dim]) && operand.strides[dim] != 0) return true;
  }
  return false;
}

at::DimVector Stretch::sizes(at::IntArrayRef recorded_sizes) const {
  at::DimVector all(recorded_sizes);
  for (int64_t& size : all) size = (*this)(size);
  return all;
}

Operand Stretch::operand(Operand recorded_operand) const {
  recorded_operand.sizes = sizes(recorded_operand.sizes);
  return recorded_operand;
}

c10::IValue Stretch::literal(const c10::IValue& recorded_literal) const {
  if (!*this || !has_growing(recorded_literal)) return recorded_literal;
  if (recorded_literal.isInt()) return (*this)(recorded_literal.toInt());
  return at::IntArrayRef(sizes(recorded_literal.toDimVector()));
}

void Planner::find_rows() {
  for (Operation& operation : operations_) {
    if (has_number_like_rows(operation, stretch_)) {
      fail<Unrecordable>("a number that ", operation.name(), " is given cannot be told from that of the rows");
    }
    operation.for_each_operand([&](const Operand& operand) {
      if (operand && stretch_.has_rows(operand)) buffers_[operand.buffer].has_rows = true;
    });
  }
  for (Operation& operation : operations_) {
    operation.for_each_operand([&](const Operand& operand) {
      if (!operand) return;
      const Buffer& buffer = buffers_[operand.buffer];
      const bool is_whole = stretch_.has_rows(operand) && !buffer.constant.defined() &&
                            (buffer.input >= 0 || stretch_.grows(buffer.bytes));
      if (stretch_.fits(operand) && (!buffer.has_rows || is_whole)) return;
      fail<Unrecordable>(operation.name(), " has a tensor whose rows do not lie one after another");
    });
  }
}

bool Planner::keep_if_stretching(std::size_t first_step) {
  const auto stretches = [&](const PlanStep& step) {
    return std::ranges::all_of(step.uses, [&](const Use& use) {
      if (use.buffer == kNoBuffer) return true;
      const Buffer& buffer = buffers_[use.buffer];
      if (!buffer.has_rows) return use.row == 0 || !stretch_.grows(step.rows);
      const bool is_by_rows = stretch_.grows(step.rows) && use.offset + use.span <= use.row;
      return !buffer.constant.defined() && (is_by_rows || step.sums_rows);
    });
  };
  if (!stretch_ || std::all_of(steps_.begin() + static_cast<int64_t>(first_step), steps_.end(), stretches)) return true;
  const auto is_fused = [&](std::size_t other) -> bool { return is_done_[other] && other > now_; };
  if (!operation().results.empty() && result() && std::ranges::any_of(touching_[result().buffer], is_fused)) {
    fail<Unrecordable>(name(), " has a tensor whose rows do not lie one after another");
  }
  steps_.resize(first_step);
  remembered_.clear();
  return false;
}

}  // namespace tensordict::detail
