#pragma once

// A graph's nodes, as instructions.

#include <tensordict/models/model/exported/archive.h>
#include <tensordict/models/model/exported/program.h>

#include <unordered_map>

namespace tensordict::detail::pt2 {

/// What each name of one graph stands for.
using Names = std::unordered_map<std::string, Operand>;

/// Adds slots and layers to a program. Throws IoError, and Json's exceptions, for what is damaged.
class NodeReader {
 public:
  NodeReader(Program& program, const Archive& archive) : program_(program), archive_(archive) {}

  /// The layer at a dotted path, which is made if it is new.
  int layer_at(const std::string& path);
  /// Appends the instructions of the graph's nodes, and gives its outputs. `names` has its inputs.
  std::vector<Operand> read_graph(const Json& graph, Names names, Block& block);
  /// Gives a new slot to each name in an argument.
  std::vector<Operand> define(const Json& argument, Names& names);

 private:
  Operand read_argument(const Json& argument, const Names& names) const;
  Operand read_value(const std::string& tag, const Json& value, const Names& names) const;
  void read_place(const Json& node, Instruction& instruction);
  void read_node(const Json& node, Names& names, Block& block);
  void read_call(const Json& node, Names& names, Instruction& call);
  void read_region(const Json& node, const std::string& name, Names& names, Block& block);
  void read_control(const Json& node, const std::string& name, const Names& names, Instruction& control);
  /// Its inputs are the `own`, which get slots, and then the `given`.
  std::vector<Operand> read_inner(const Json& argument, std::size_t own, const std::vector<Operand>& given,
                                  Block& block);

  Program& program_;
  const Archive& archive_;
  const Json* graph_ = nullptr;  // the innermost that is being read
  std::unordered_map<std::string, int> layers_{{"", 0}};
  bool no_grad_ = false;
  std::optional<Instruction::Autocast> autocast_;
};

}  // namespace tensordict::detail::pt2
