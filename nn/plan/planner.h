#pragma once

// What turns the operations of a tape into the steps of a plan.

#include <tensordict/nn/plan/form.h>
#include <tensordict/nn/plan/plan.h>

namespace tensordict::detail {

/// Gives the packed form of a constant matrix, which outlives the plan; or an undefined tensor.
using Packer = std::function<at::Tensor(const at::Tensor& memory, const Operand& matrix)>;

/// Plans the tape's operations from `begin` to `end`. The `is_bound` buffers are given at each run, and what is written
/// to them is the plan's result.
Plan make_plan(const Tape& tape, std::size_t begin, std::size_t end, std::vector<bool> is_bound,
               const Packer& packer = {});

/// All of a tape as steps with their forms, for an export: nothing in them is laid out for this processor, and no
/// operation is left to ATen only because that would be faster.
struct PortableSteps {
  std::vector<PlanStep> steps;
  std::vector<Buffer> buffers;
};
PortableSteps make_portable_steps(const Tape& tape, std::vector<bool> is_bound);

/// Gives buffers that are not bound the layouts that save copies.
void choose_layouts(std::vector<Operation>& operations, const std::vector<Buffer>& buffers,
                    const std::vector<bool>& is_bound);

/// All of an operand, which each row of a step uses; and one whose first dimension is the step's rows.
Use whole(const Operand& operand, bool writes = false);
Use by_rows(const Operand& operand, bool writes = false);
constexpr bool kWrites = true;

class Planner {
 public:
  Planner(const Tape& tape, std::size_t begin, std::size_t end, std::vector<bool> is_bound, const Packer& packer);
  Plan plan();
  PortableSteps portable_steps();
  bool is_portable() const { return is_portable_; }

  /// For a plan that takes any number of rows, tells which sizes follow them.
  const Stretch& stretch() const { return stretch_; }

  /// The operation that is being planned.
  const Operation& operation() const { return operations_[now_]; }
  std::string_view name() const { return operation().name(); }
  std::size_t count() const { return operation().arguments.size(); }
  const c10::IValue& literal(std::size_t argument) const { return operation().arguments[argument].literal; }
  double number(std::size_t argument) const { return literal(argument).toScalar().toDouble(); }
  /// The place of the argument that the schema calls so.
  std::optional<int> find(std::string_view argument) const;
  /// Absent if the argument is no tensor.
  Operand tensor(std::size_t argument) const;
  Operand result(std::size_t place = 0) const { return operation().results[place]; }
  /// Whether all of its tensors hold float32.
  bool is_all_floats() const;

  /// New contiguous memory.
  Operand scratch(at::ScalarType dtype, at::IntArrayRef sizes);
  /// New memory with the dimensions in the order of `like`'s.
  Operand scratch_like(const Operand& like, at::ScalarType dtype);
  Operand constant(const at::Tensor& contiguous);
  Operand constant(const at::Scalar& value, at::ScalarType dtype = at::kFloat);
  /// The packed form of a constant matrix, if there is one.
  Operand packed_constant(const Operand& matrix);

  /// What was made from `source` in some `way`, unless its buffer has been written to since.
  Operand recall(std::string_view way, const Operand& source) const;
  Operand remember(std::string_view way, const Operand& source, Operand made);
  /// Notes that `floats` holds the truth of all of the bools' buffer, element for element; and finds them again.
  void note_truth(const Operand& bools, const Operand& floats);
  Operand truth_as_floats(const Operand& bools) const;

  /// If all that happens to the result is a ReLU, or being added to a sum, that counts as done, and these give where
  /// the result then goes. They are absent otherwise.
  Operand fuse_relu();
  Operand fuse_sum();

  void add(PlanStep step);
  /// Gives the step that was added last its form, without which it cannot be exported.
  void describe(Form::What what);

 private:
  void lower_all();
  void fall_back();
  /// Marks the buffers that grow. Throws Unrecordable if one's layout does too.
  void find_rows();
  /// Takes back the steps from `first_step` on, unless they all take any number of rows.
  bool keep_if_stretching(std::size_t first_step);
  /// The next operation that touches the result, if that takes it whole and nothing else needs it as it is.
  std::optional<std::size_t> sole_reader() const;
  bool is_touched(BufferId buffer, std::size_t after, std::size_t before) const;

  std::vector<Buffer> buffers_;
  std::vector<Operation> operations_;
  std::vector<bool> is_bound_;
  const Packer& packer_;
  Stretch stretch_;
  bool is_portable_ = false;
  std::size_t now_ = 0;
  std::vector<bool> is_done_;
  std::vector<std::vector<std::size_t>> touching_;  ///< For each of the tape's buffers, its operations in order.
  struct Remembered {
    std::string_view way;
    Operand source;
    Operand made;
  };
  std::unordered_multimap<BufferId, Remembered> remembered_;
  std::vector<PlanStep> steps_;
};

}  // namespace tensordict::detail
