// ATen's layouts serve its own kernels. A buffer that is only ever used whole can have any other.

#include <tensordict/nn/plan/planner.h>

#include <algorithm>
#include <ranges>

namespace tensordict::detail {
namespace {

bool is_among(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

/// The sizes and strides of the dimensions that matter, by stride.
c10::SmallVector<std::pair<int64_t, int64_t>, 6> extents(const Operand& operand) {
  c10::SmallVector<std::pair<int64_t, int64_t>, 6> all;
  for (int64_t dim = 0; dim < operand.dim(); ++dim) {
    if (operand.sizes[dim] != 1) all.emplace_back(operand.strides[dim], operand.sizes[dim]);
  }
  std::ranges::sort(all);
  return all;
}

class Layouts {
 public:
  Layouts(std::vector<Operation>& operations, const std::vector<Buffer>& buffers, const std::vector<bool>& is_bound)
      : operations_(operations), buffers_(buffers), is_bound_(is_bound), uses_(buffers.size()) {
    for (Operation& operation : operations) {
      operation.for_each_operand([&](Operand& operand) {
        if (operand) uses_[operand.buffer].push_back({&operation, &operand});
      });
    }
  }

  /// Pictures stay with their channels last from one convolution to the next.
  void keep_channels_last() {
    std::vector<bool> is_turned(buffers_.size());
    for (Operation& operation : operations_) {
      if (operation.results.empty()) continue;
      const Operand made = operation.results[0];
      if (!made || made.dim() < 3 || made.dtype != at::kFloat || operation.touches(made.buffer)) continue;
      const auto is_alike = [&](const Operand& other) {
        return other && is_turned[other.buffer] && other.dim() == made.dim() && other.sizes[1] == made.sizes[1];
      };
      const std::string_view name = operation.name();
      const bool follows = (operation.op.hasTag(at::Tag::pointwise) || name.starts_with("native_batch_norm") ||
                            name == "threshold_backward" || name.find("pool2d") != std::string_view::npos) &&
                           std::ranges::any_of(operation.arguments, [&](const Operation::Argument& argument) {
                             return std::ranges::any_of(argument.tensors, is_alike);
                           });
      if ((!follows && !is_among(name, {"convolution", "convolution_backward"})) || !is_free(made)) continue;
      Operand turned = made;
      int64_t stride = made.sizes[1];
      turned.strides[1] = 1;
      for (int64_t dim = made.dim() - 1; dim > 1; --dim)
        turned.strides[dim] = std::exchange(stride, stride * made.sizes[dim]);
      turned.strides[0] = stride;
      move(made, turned);
      is_turned[made.buffer] = true;
    }
  }

  /// What is made only to be copied is made where the copy would go.
  void write_in_place() {
    for (Operation& operation : std::views::reverse(operations_)) {
      const std::string_view name = operation.name();
      if (!is_among(name, {"clone", "cat", "stack"}) || operation.op.schema().is_mutable()) continue;
      const Operand out = operation.results[0];
      const int64_t dim = name == "clone" ? 0 : c10::maybe_wrap_dim(operation.arguments[1].literal.toInt(), out.dim());
      int64_t start = 0;
      for (const Operand& part : operation.arguments[0].tensors) {
        if (part.numel() == 0) continue;
        const Operand place = name == "clone"   ? out
                              : name == "stack" ? out.selected(dim, start)
                                                : out.narrowed(dim, start, part.sizes[dim]);
        start += name == "cat" ? part.sizes[dim] : 1;
        if (part.dtype != out.dtype || uses_[part.buffer].size() != 2 || !is_free(part)) continue;
        const Operation& maker = *uses_[part.buffer][0].operation;
        const bool takes_any_strides =
            is_among(maker.name(), {"clone", "cat", "stack"}) || maker.name().starts_with("_scaled_dot_product_flash");
        if (takes_any_strides && !maker.touches(part.buffer)) move(Operand(part), place);
      }
    }
  }

 private:
  struct Mention {
    const Operation* operation;
    Operand* operand;
  };

  /// Whether the plan alone has the buffer, and every use is of all of it, in some order of `whole`'s dimensions.
  bool is_free(const Operand& whole) const {
    const Buffer& buffer = buffers_[whole.buffer];
    return !is_bound_[whole.buffer] && !buffer.constant.defined() && whole.numel() > 0 && whole.is_dense() &&
           whole.span_bytes() == buffer.bytes &&
           std::ranges::all_of(uses_[whole.buffer], [&, own = extents(whole)](const Mention& use) {
             return use.operand->buffer == whole.buffer && use.operand->dtype == whole.dtype &&
                    extents(*use.operand) == own;
           });
  }

  /// `from` and `to` have one shape.
  void move(const Operand& from, const Operand& to) {
    for (const auto& [operation, operand] : uses_[from.buffer]) {
      for (int64_t dim = 0; dim < operand->dim(); ++dim) {
        int64_t same = 0;
        while (same < from.dim() && (from.sizes[same] == 1 || from.strides[same] != operand->strides[dim])) ++same;
        if (operand->sizes[dim] != 1) operand->strides[dim] = to.strides[same];
      }
      operand->buffer = to.buffer;
      operand->offset = to.offset;
    }
  }

  std::vector<Operation>& operations_;
  const std::vector<Buffer>& buffers_;
  const std::vector<bool>& is_bound_;
  std::vector<std::vector<Mention>> uses_;
};

}  // namespace

void choose_layouts(std::vector<Operation>& operations, const std::vector<Buffer>& buffers,
                    const std::vector<bool>& is_bound) {
  Layouts layouts(operations, buffers, is_bound);
  layouts.keep_channels_last();
  layouts.write_in_place();
}

}  // namespace tensordict::detail
