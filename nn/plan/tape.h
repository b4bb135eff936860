#pragma once

// What some ATen code did to memory at one size: its calls below autograd, with composite ones taken apart. Views are
// not calls but operands, and a call in place is one that writes to a buffer that exists.

#include <tensordict/core/error.h>
#include <tensordict/nn/plan/operand.h>
#include <tensordict/nn/plan/stretch.h>
#include <tensordict/nn/support/seal.h>

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <functional>
#include <memory>
#include <string>
#include <unordered_map>

namespace tensordict::detail {

/// A module, as errors begin: `step "actor.net" (MLP(4, 2)): `.
using Where = std::shared_ptr<const std::string>;

/// Says why something cannot be recorded.
class Unrecordable : public Error {
 public:
  using Error::Error;
};

struct Operation {
  struct Argument {
    c10::IValue literal;                     ///< None for a tensor, and an empty list for a list of them.
    c10::SmallVector<Operand, 1> tensors{};  ///< An absent one in a list has no buffer.
    bool is_written = false;
  };

  c10::OperatorHandle op;
  std::vector<Argument> arguments{};
  std::vector<Operand> results{};  ///< With lists laid out flat.
  Where where{};
  bool is_random = false;
  bool grad_mode = false;

  /// `add` for any overload of `aten::add` and `aten::add_`.
  std::string_view name() const;
  /// Whether an argument is in the buffer.
  bool touches(BufferId buffer) const;

  template <class Visit>
  void for_each_operand(const Visit& visit) {
    for (Argument& argument : arguments) {
      for (Operand& operand : argument.tensors) visit(operand);
    }
    for (Operand& operand : results) visit(operand);
  }
};

struct Buffer {
  int64_t bytes = 0;
  at::Tensor constant{};  ///< Defined if its contents are known. Its first element starts the buffer.
  int input = -1;         ///< Its number among `Recorder::input`'s tensors.
  bool has_rows = false;  ///< In a plan for any number of rows, whether it grows with them.
};

struct Tape {
  std::vector<Buffer> buffers;
  std::vector<Operation> operations;
  int64_t recorded_rows = 0;  ///< Unless it is 0, the tape stands for any number of rows.
};

/// Whether the call draws from a generator, and whether it writes to its argument at `place`.
bool draws(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);
bool writes_to(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments, std::size_t place);

/// Writes a tape of calls that it lets run on stand-ins, so that they change no input and move no generator.
class Recorder {
 public:
  Recorder() = default;
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  ~Recorder() = default;

  /// A stand-in for `tensor`, whose buffer starts at its first element. With `is_constant`, plans may keep its address.
  at::Tensor input(const at::Tensor& tensor, bool is_constant = false);
  /// Notes the calls that `work` makes on this thread. Throws Unrecordable if what they do follows from a value.
  void record(const std::function<void()>& work);
  /// Notes the call as one operation, whatever it does inside.
  void record_whole(const c10::OperatorHandle& op, torch::jit::Stack& stack);
  Operand describe(const at::Tensor& tensor);

  Tape tape;
  /// Gives the module of the call that is being noted.
  std::function<Where()> where;
  Where latest = std::make_shared<const std::string>();  ///< That of the last call that was heard.

 private:
  struct Memory {
    c10::weak_intrusive_ptr<c10::StorageImpl> handle;  // lets the memory go, but keeps its address from coming again
    Buffer described;
    BufferId buffer = kNoBuffer;  // given at its first use, so that it does not matter when inputs are named
    bool is_borrowed = false;
  };

  static void hear(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack);
  void note(const c10::OperatorHandle& op, torch::jit::Stack& stack, const std::function<void()>& run);
  Memory& memory_of(const at::Tensor& tensor, bool is_result);
  Operation::Argument describe(const c10::IValue& value);

  std::unordered_map<const c10::StorageImpl*, Memory> memory_;
  int inputs_ = 0;
};

}  // namespace tensordict::detail
