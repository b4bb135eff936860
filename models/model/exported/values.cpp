#include <tensordict/models/model/exported/program.h>

#include <algorithm>
#include <ranges>

namespace tensordict::detail::pt2 {
namespace {

using VisitSlot = std::function<void(Slot)>;

void for_each_slot(const Operand& operand, const VisitSlot& visit) {
  if (operand.kind == Operand::Kind::Value) visit(operand.slot);
  for (const Operand& part : operand.parts) for_each_slot(part, visit);
}

/// All that it or its blocks read or write.
void for_each_slot(const Instruction& instruction, const VisitSlot& visit) {
  for (const Operand& argument : instruction.arguments) for_each_slot(argument, visit);
  std::ranges::for_each(instruction.results, visit);
  for (const Block& block : instruction.blocks) {
    for (const Instruction& inner : block.instructions) for_each_slot(inner, visit);
    for (const Operand& output : block.outputs) for_each_slot(output, visit);
  }
}

/// `viewed` has, for each slot, the input whose memory it may share.
void find_writes(const Block& block, std::vector<Port*>& viewed) {
  for (const Instruction& call : block.instructions) {
    for (const Block& inner : call.blocks) find_writes(inner, viewed);
    for (std::size_t i = 0; i < call.arguments.size(); ++i) {
      const c10::AliasInfo* const alias = call.op ? call.op->schema().arguments()[i].alias_info() : nullptr;
      // Dropout hands back its input in evaluation, though its schema does not say so.
      const bool passes = alias != nullptr || call.kind == Instruction::Kind::Move ||
                          (call.op && call.op->schema().name().ends_with("dropout"));
      for_each_slot(call.arguments[i], [&](Slot slot) {
        if (viewed[slot] == nullptr || !passes) return;
        if (alias != nullptr && alias->isWrite()) viewed[slot]->is_written = true;
        for (const Slot result : call.results) viewed[result] = viewed[slot];
      });
    }
  }
}

}  // namespace

void follow_values(Program& program) {
  std::vector<Port*> viewed(program.slots);
  for (Port& input : program.inputs) viewed[input.value.slot] = &input;
  find_writes(program.main, viewed);

  std::vector<bool> is_needed(program.slots);
  for (const Operand& output : program.main.outputs) for_each_slot(output, [&](Slot slot) { is_needed[slot] = true; });
  for (Instruction& instruction : std::views::reverse(program.main.instructions)) {
    for_each_slot(instruction, [&](Slot slot) {
      if (!is_needed[slot]) instruction.releases.push_back(slot);
      is_needed[slot] = true;
    });
    if (!instruction.calls("aten::embedding") || instruction.arguments[1].slot == kNoSlot) continue;
    if (Port* const input = viewed[instruction.arguments[1].slot]) input->table = instruction.arguments[0].slot;
  }
}

}  // namespace tensordict::detail::pt2
