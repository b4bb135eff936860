#include <tensordict/core/support/dtype.h>
#include <tensordict/core/tree/state.h>

#include <ostream>

namespace tensordict {

using namespace detail;

namespace {

constexpr int kOutlinedNodes = 20;

void print_body(std::ostream& stream, const TreeState& state, Row top) {
  stream << ", batch_size=" << state.node_batch() << ") {";
  for (const auto& [key, value] : wrap(state.source).items(Scope::Leaves)) {
    const at::Tensor& field = Access::tensor(value);
    stream << "\n  " << key.str() << ": " << dtype_name(field.scalar_type()) << ' ' << field.sizes().slice(1);
    if (!field.is_cpu()) stream << " on " << field.device();
  }
  stream << "\n}";
  const Topology& topology = state.topology;
  int printed = 0;
  for (Row row = topology.next_within(top, top); row != kNoRow; row = topology.next_within(top, row)) {
    if (++printed > kOutlinedNodes) {
      stream << "\n...";
      break;
    }
    stream << '\n'
           << std::string(2 * (topology.depth(row) - topology.depth(top) - 1), ' ') << "- " << topology.label(row);
  }
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Tree& tree) {
  const TreeState& state = TreeAccess::state(tree);
  stream << "Tree(size=" << tree.size() << ", capacity=" << tree.capacity();
  print_body(stream, state, state.topology.root());
  return stream;
}

std::ostream& operator<<(std::ostream& stream, const Node& node) {
  const Tree tree = node.tree();
  stream << "Node(id=" << node.id();
  if (!tree.contains(node.id())) return stream << ", erased)";
  stream << ", depth=" << tree.depth(node.id());
  print_body(stream, TreeAccess::state(tree), Topology::row_of(node.id()));
  return stream;
}

std::ostream& operator<<(std::ostream& stream, const Label& label) { return stream << label.str(); }

}  // namespace tensordict
