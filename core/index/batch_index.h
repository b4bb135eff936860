#pragma once

#include <tensordict/core/support/shape.h>
#include <tensordict/core/tensordict.h>

#include <string_view>
#include <vector>

namespace tensordict::detail {

/// An index that has been checked against a batch size, and then serves every leaf with that batch size.
/// It keeps its own copy of any index tensor, so later changes to one cannot lead it out of bounds.
class BatchIndex {
 public:
  /// What happens to one dimension, from the front. Dimensions past the last step are kept.
  struct Step {
    enum class Type : std::uint8_t { Select, Slice, NewAxis, Pick, PickNewAxis };
    Type type;
    int64_t start = 0;     // Select, Slice
    int64_t length = 1;    // Slice
    int64_t stride = 1;    // Slice
    at::Tensor picks{};    // Pick, PickNewAxis: contiguous int64 on the CPU, within bounds
    bool is_mask = false;  // Pick: whether the picks are the true places of one

    static Step select(int64_t position) { return {Type::Select, position}; }
    static Step slice(int64_t start, int64_t length) { return {Type::Slice, start, length}; }
    static Step pick(const at::Tensor& positions) { return {Type::Pick, 0, 1, 1, positions.contiguous()}; }
    bool consumes_dim() const { return type != Type::NewAxis && type != Type::PickNewAxis; }
  };
  using Steps = c10::SmallVector<Step, 3>;

  /// Takes steps that are known to be within bounds; none selects the whole batch.
  explicit BatchIndex(at::IntArrayRef batch, Steps steps = {}, std::string_view op = "index");
  /// Throws IndexError or TypeError if `index` does not fit `batch`.
  static BatchIndex parse(std::string_view op, at::IntArrayRef batch, Index index);
  /// One step on dimension `dim`.
  static BatchIndex along(at::IntArrayRef batch, int64_t dim, Step step);

  /// The batch size of the result.
  at::IntArrayRef shape() const { return shape_; }
  /// The number of batch dimensions of what is indexed.
  std::size_t source_dims() const { return source_.size(); }
  const Steps& steps() const { return steps_; }
  /// Where the dimensions of the index tensors stand in the result.
  int64_t picks_at() const { return rows_at_; }
  /// Whether `read` returns a view.
  bool is_basic() const { return picked_dims_.empty(); }
  /// Whether it selects everything, as it is.
  bool is_whole() const { return steps_.empty(); }

  at::Tensor read(const at::Tensor& leaf) const;
  /// `value` has exactly the shape and dtype of `read(leaf)` and does not overlap `leaf`. The last repeat wins.
  void write(const at::Tensor& leaf, const at::Tensor& value) const;
  void fill(const at::Tensor& leaf, const at::Scalar& value) const;

 private:
  void merge_picks(std::string_view op, const Shape& viewed);
  /// Applies all but the picks.
  at::Tensor view_of(const at::Tensor& leaf) const;
  /// The view of `leaf` with its picked dimensions moved to the front.
  at::Tensor picked_first(const at::Tensor& leaf) const;
  /// One tensor of positions for each picked dimension.
  c10::List<std::optional<at::Tensor>> unravel(const at::Tensor& rows) const;

  Shape source_;
  Steps steps_;
  Shape shape_;
  Shape picked_dims_;    // in the view
  Shape picked_sizes_;   // of those dimensions
  at::Tensor rows_;      // the picks, broadcast together and numbered through the picked dimensions
  int64_t rows_at_ = 0;  // where the dimensions of `rows_` stand in the result
};

/// For each dimension of `batch`, a tensor of that shape which holds each element's position along it.
std::vector<at::Tensor> coordinates_of(at::IntArrayRef batch);

}  // namespace tensordict::detail
