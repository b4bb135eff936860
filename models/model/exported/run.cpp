#include <tensordict/core/support/message.h>
#include <tensordict/models/model/exported/numbers.h>
#include <tensordict/models/model/exported/operators.h>
#include <tensordict/nn/support/eager.h>

#include <ATen/autocast_mode.h>
#include <ATen/ops/stack.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <list>

namespace tensordict::detail::pt2 {
namespace {

using Values = std::vector<c10::IValue>;

class AutocastRegion {
 public:
  AutocastRegion(at::DeviceType device, const Instruction::Autocast& region)
      : device_(device), before_{at::autocast::is_autocast_enabled(device), at::autocast::get_autocast_dtype(device)} {
    if (region.enabled) stay_eager("it has a region under autocast");
    set(region);
    at::autocast::increment_nesting();
  }
  AutocastRegion(const AutocastRegion&) = delete;
  AutocastRegion& operator=(const AutocastRegion&) = delete;
  ~AutocastRegion() {
    if (at::autocast::decrement_nesting() == 0 && !before_.enabled) at::autocast::clear_cache();
    set(before_);
  }

 private:
  void set(const Instruction::Autocast& state) const {
    at::autocast::set_autocast_enabled(device_, state.enabled);
    at::autocast::set_autocast_dtype(device_, state.dtype);
  }

  at::DeviceType device_;
  Instruction::Autocast before_;
};

/// Shows a profiler which Python submodules the calls are in.
class LayerScopes {
 public:
  explicit LayerScopes(const std::vector<Layer>& layers) : layers_(layers) {}
  LayerScopes(const LayerScopes&) = delete;
  LayerScopes& operator=(const LayerScopes&) = delete;
  ~LayerScopes() { enter(0); }

  void enter(int layer) {
    if (!is_watched_) return;
    std::vector<int> path;
    for (; layer > 0; layer = layers_[layer].parent) path.insert(path.begin(), layer);
    const auto kept = std::ranges::mismatch(path, open_).in1 - path.begin();
    while (std::ssize(scopes_) > kept) scopes_.pop_back();
    for (const int next : std::span(path).subspan(kept)) {
      scopes_.emplace_back(at::RecordScope::USER_SCOPE).before(layers_[next].name.c_str());
    }
    open_ = std::move(path);
  }

 private:
  const std::vector<Layer>& layers_;
  bool is_watched_ = at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE).has_value();
  std::vector<int> open_;
  std::list<at::RecordFunction> scopes_;
};

class Interpreter {
 public:
  Interpreter(const Program& program, Machine machine)
      : program_(program), machine_(std::move(machine)), scopes_(program.layers) {}

  Values run(const Block& block, const Values& inputs = {}) {
    store(block.inputs, inputs);
    for (const Instruction& instruction : block.instructions) {
      if (instruction.when == Instruction::When::Always ||
          (instruction.when == Instruction::When::Training) == machine_.training[instruction.mode_layer]) {
        try {
          step(instruction);
        } catch (const c10::OutOfMemoryError&) {
          throw;
        } catch (const c10::IndexError& error) {
          fail<IndexError>(where(instruction), plain_message(error));
        } catch (const c10::Error& error) {
          fail<Error>(where(instruction), plain_message(error));
        }
      }
      for (const Slot slot : instruction.releases) machine_.slots[slot] = {};
    }
    return values_of(block.outputs, false);
  }

 private:
  std::string where(const Instruction& instruction) const {
    const Layer& layer = program_.layers[instruction.layer];
    return (layer.path.empty() ? "" : c10::str(layer.path, " (", layer.type, "): ")) +
           (instruction.op ? instruction.op->schema().name() + ": " : "");
  }

  c10::IValue value_of(const Operand& operand, bool training) const {
    switch (operand.kind) {
      case Operand::Kind::Value:
        return machine_.slots[operand.slot];
      case Operand::Kind::List:
        return c10::ivalue::Tuple::create(values_of(operand.parts, training));
      case Operand::Kind::ByMode:
        return value_of(operand.parts[training ? 1 : 0], training);
      case Operand::Kind::Device:
        return machine_.device;
      case Operand::Kind::Dtype:
        return operand.literal.toScalarType() == program_.float_dtype ? machine_.float_dtype : operand.literal;
      default:
        return operand.literal;
    }
  }

  Values values_of(const std::vector<Operand>& operands, bool training) const {
    Values values;
    values.reserve(operands.size());
    for (const Operand& operand : operands) values.push_back(value_of(operand, training));
    return values;
  }

  void store(const std::vector<Slot>& slots, const Values& values) {
    std::size_t count = 0;
    const auto put = [&](const c10::IValue& value) {
      if (count < slots.size()) machine_.slots[slots[count]] = value;
      ++count;
    };
    for (const c10::IValue& value : values) {
      value.isList() ? void(std::ranges::for_each(value.toListRef(), put)) : put(value);
    }
    // A call without results may have one that is None.
    if (count != slots.size() && (count > 0 || slots.size() > 1)) {
      fail<ShapeError>("a call gives ", count, " results, and ", program_.file, " was exported with ", slots.size());
    }
  }

  void step(const Instruction& instruction) {
    scopes_.enter(instruction.layer);
    const at::AutoGradMode grad_mode(at::GradMode::is_enabled() && !instruction.no_grad);
    std::optional<AutocastRegion> autocast;
    if (instruction.autocast) autocast.emplace(machine_.device.type(), *instruction.autocast);
    Values values = values_of(instruction.arguments, machine_.training[instruction.mode_layer]);
    switch (instruction.kind) {
      case Instruction::Kind::Call:
        call(instruction, values);
        break;
      case Instruction::Kind::Number:
        values = {instruction.function->apply(values)};
        if (values[0].isNone()) return;
        break;
      case Instruction::Kind::Move:
        break;
      case Instruction::Kind::Store:
        if (!values[0].isSameIdentity(values[1])) values[0].toTensor().copy_(values[1].toTensor());
        return;
      case Instruction::Kind::Cond:
        values = run(instruction.blocks[is_true(values[0]) ? 0 : 1]);
        break;
      case Instruction::Kind::While:
        while (is_true(turn(instruction.blocks[0], values)[0])) values = turn(instruction.blocks[1], values);
        break;
      case Instruction::Kind::Scan:
        values = scan(instruction, values);
        break;
    }
    store(instruction.results, values);
  }

  static void call(const Instruction& instruction, Values& stack) {
    const std::vector<c10::Argument>& formals = instruction.op->schema().arguments();
    for (std::size_t i = 0; i < stack.size(); ++i) {
      if (instruction.arguments[i].kind != Operand::Kind::Literal) stack[i] = fit(std::move(stack[i]), formals[i]);
    }
    prepare_arguments(*instruction.op, stack);
    instruction.op->callBoxed(stack);
    if (instruction.clears) stack.at(0).toTensor().zero_();
  }

  Values turn(const Block& block, const Values& inputs) {
    constexpr int64_t kMostTurns = 1'000'000;
    if (++turns_ > kMostTurns) fail<Error>("its loops have not ended after ", kMostTurns, " turns");
    return run(block, inputs);
  }

  Values scan(const Instruction& instruction, const Values& given) {
    const Block& body = instruction.blocks[0];
    const std::size_t carried = instruction.carried;
    Values state = given;
    std::vector<std::vector<at::Tensor>> rows(body.outputs.size() - carried);
    for (int64_t row = 0; row < given[carried].toTensor().size(0); ++row) {
      for (std::size_t i = carried; i < given.size(); ++i) state[i] = given[i].toTensor().select(0, row);
      const Values results = turn(body, state);
      std::copy_n(results.begin(), carried, state.begin());
      for (std::size_t i = 0; i < rows.size(); ++i) rows[i].push_back(results[carried + i].toTensor());
    }
    state.resize(carried);
    for (const std::vector<at::Tensor>& column : rows) state.emplace_back(at::stack(column));
    return state;
  }

  const Program& program_;
  Machine machine_;
  LayerScopes scopes_;
  int64_t turns_ = 0;
};

}  // namespace

std::vector<c10::IValue> run_program(const Program& program, Machine machine) {
  return Interpreter(program, std::move(machine)).run(program.main);
}

}  // namespace tensordict::detail::pt2
