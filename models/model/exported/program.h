#pragma once

// A program of `torch.export`, ready to run. It never changes, so the copies of a module share it.

#include <tensordict/core/key.h>

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/ivalue.h>

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace tensordict::detail::pt2 {

/// Where a run keeps a tensor or a number.
using Slot = int;
constexpr Slot kNoSlot = -1;

struct Operand {
  enum class Kind : std::uint8_t {
    Literal,
    Value,   ///< What `slot` holds. `literal` is a sample of its type.
    List,    ///< Of the `parts`.
    ByMode,  ///< `parts[0]` in evaluation, and `parts[1]` in training.
    Device,  ///< The one that the module is on.
    Dtype,   ///< `literal`, or what the module's weights of that dtype have been cast to.
  };
  Kind kind = Kind::Literal;
  c10::IValue literal{};
  Slot slot = kNoSlot;
  std::vector<Operand> parts{};

  static Operand of(c10::IValue literal) { return {.literal = std::move(literal)}; }
  static Operand in(Slot slot, c10::IValue sample = at::Tensor()) { return {Kind::Value, std::move(sample), slot}; }
};

/// Python's arithmetic on sizes.
struct NumberFunction {
  std::size_t arity;
  c10::IValue (*apply)(std::span<const c10::IValue>);
};

struct Instruction;

struct Block {
  std::vector<Slot> inputs{};  ///< Those that change from one turn of a loop to the next.
  std::vector<Instruction> instructions;
  std::vector<Operand> outputs{};
};

struct Instruction {
  enum class Kind : std::uint8_t {
    Call,    ///< Of `op`, with all of its schema's arguments.
    Number,  ///< Of `function`.
    Move,    ///< Its result is its argument.
    Store,   ///< Copies the second argument into the first, unless they are the same tensor.
    Cond,    ///< Runs the first block if its argument is true, and otherwise the second.
    While,   ///< Has a block for the condition, and one for the body.
    Scan,    ///< Runs its block on the first `carried` arguments, and on each row of the others.
  };
  enum class When : std::uint8_t { Always, Training, Evaluation };
  struct Autocast {
    bool enabled;
    at::ScalarType dtype;
  };

  Kind kind = Kind::Call;
  std::optional<c10::OperatorHandle> op{};
  const NumberFunction* function = nullptr;
  std::vector<Operand> arguments{};
  std::vector<Slot> results{};  ///< With lists laid out flat.
  std::vector<Block> blocks{};
  std::size_t carried = 0;

  int layer = 0;       ///< The submodule that made the call.
  int mode_layer = 0;  ///< The one whose mode it goes by.
  When when = When::Always;
  bool no_grad = false;
  std::optional<Autocast> autocast{};
  bool clears = false;           ///< Whether its result would hold whatever was in its memory.
  std::string source{};          ///< The Python call that it came of, such as `dropout2d_1`.
  std::vector<Slot> releases{};  ///< What nothing after it reads.

  /// Null unless it is a Call whose schema has that argument.
  Operand* find(std::string_view argument);
  bool calls(std::string_view name) const { return op && op->schema().name() == name; }
};

/// A Python submodule. The first is the whole, and each comes after its parent.
struct Layer {
  int parent = -1;
  std::string name{};
  std::string path{};
  std::string type{};  ///< Its class, if it was called.
};

struct Weight {
  enum class Sort : std::uint8_t { Parameter, Buffer, Constant };  ///< A constant is in no state dict.
  Sort sort;
  int layer;
  std::string name;  ///< Within its layer.
  Slot slot;         ///< Tied weights have the same. These slots are the first ones.
};

struct Size {
  int64_t example = 0;
  std::string formula{};  ///< Empty if the size is fixed.
  int64_t least = 0;
  int64_t most = std::numeric_limits<int64_t>::max();
};

/// An input or an output.
struct Port {
  Key key;
  Operand value;
  at::ScalarType dtype = at::kLong;
  std::vector<Size> sizes{};
  int batch_dim = -1;
  bool has_merged_rows = false;  ///< Of an output whose first size is a multiple of the batch's.
  bool is_written = false;       ///< Of an input that the program changes in place.
  Slot table = kNoSlot;          ///< The embedding that an input is looked up in.
  std::string source{};          ///< An input, as Python's guards call it: `L['seen']['words']`.
};

/// What Python's code assumed of the inputs' sizes, in postfix order.
struct Guard {
  struct Term {
    const NumberFunction* function = nullptr;
    c10::IValue number{};
    int input = -1;
    int dim = 0;
  };
  std::string text;
  std::vector<Term> terms{};
};

struct Program {
  std::string file;
  std::vector<Layer> layers;
  std::vector<Weight> weights;
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::vector<Guard> guards;
  Block main;
  int slots = 0;
  int64_t fixed_batch = 0;     ///< 0 if any will do.
  std::string dynamic_shapes;  ///< The Python that frees the batch size.
  /// The first weight of a floating-point dtype, and that dtype.
  Slot float_slot = kNoSlot;
  at::ScalarType float_dtype = at::kFloat;
};

struct Loaded {
  std::shared_ptr<const Program> program;
  std::vector<at::Tensor> tensors;  ///< By the weights' slots.
};

/// Throws IoError, naming the file and the cause.
Loaded read_program(const std::filesystem::path& path);

/// Makes batch norm and dropout go by their layers' modes.
void follow_modes(Program& program);
/// Notes which inputs are written to, and when each value can be let go.
void follow_values(Program& program);

struct Machine {
  std::vector<c10::IValue> slots;
  std::vector<bool> training;  ///< By layer.
  at::Device device;
  at::ScalarType float_dtype;
};

/// The outputs, given a machine with the weights and the inputs in their slots.
std::vector<c10::IValue> run_program(const Program& program, Machine machine);

}  // namespace tensordict::detail::pt2
