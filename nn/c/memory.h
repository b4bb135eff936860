#pragma once

// Where the buffers of an export lie: in its arguments, among its constants, or on the stack.

#include <tensordict/nn/plan/planner.h>
#include <tensordict/nn/plan/schedule.h>

#include <map>

namespace tensordict::detail::c {

class Memory {
 public:
  /// `named` has the expression for each buffer that is an input or an output.
  Memory(const PortableSteps& program, std::unordered_map<BufferId, std::string> named);

  /// The operand's values; undefined unless it is a constant.
  at::Tensor values(const Operand& operand) const;
  /// A constant with its dimensions laid out in this order. Any other operand stays as it is.
  Operand rearranged(const Operand& operand, at::IntArrayRef order);

  /// An expression for the operand's first element's address. `now` is the step, which never goes back.
  /// Throws TypeError for a dtype that C lacks, and for memory that is read as a second one.
  std::string address(const Operand& operand, std::size_t now);

  /// Those that `address` has met, each once. The name of the first is `weights_0`.
  const std::vector<at::Tensor>& constants() const { return constants_; }
  /// The declarations of the stack's arrays, one for each dtype, so that no memory changes its type.
  std::string arrays() const;
  int64_t array_bytes() const;

 private:
  struct Place {
    std::string array;
    int64_t start;
    at::ScalarType dtype;
  };
  Place place(const Operand& operand, std::size_t now);

  std::vector<Buffer> buffers_;
  std::vector<std::size_t> last_steps_;
  std::unordered_map<BufferId, std::string> named_;
  std::unordered_map<BufferId, Place> places_;
  std::map<at::ScalarType, ArenaLayout> arenas_;
  std::vector<at::Tensor> constants_;
  std::map<at::ScalarType, std::unordered_map<std::string_view, std::size_t>> constants_by_bytes_;
};

}  // namespace tensordict::detail::c
