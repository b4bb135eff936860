#pragma once

#include <ATen/core/ivalue.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tensordict::detail {

struct PartLabel {
  std::string name{};
  std::string type{};

  bool operator==(const PartLabel&) const = default;
};

/// The layers that lead from a part down to something inside it.
using Route = std::vector<PartLabel>;

/// The layers that both pass through.
inline Route shared_route(Route a, const Route& b) {
  a.erase(std::ranges::mismatch(a, b).in1, a.end());
  return a;
}

/// One run of a part or an operation, or in a backward pass of one of autograd's nodes.
struct Event {
  bool is_operation = false;
  PartLabel label{};
  /// From the event around it, if a weight that it read or its place among the submodules tells that.
  std::optional<Route> route{};
  double start_us = 0;
  double end_us = 0;
  /// Autograd numbers its nodes as it makes them. These are the next number at the start and at the end.
  std::uint64_t first_node = 0;
  std::uint64_t end_node = 0;
  std::uint64_t node = 0;  ///< Of a node, its own.
  double flops = 0;
  int64_t allocations = 0;
  int64_t allocated_bytes = 0;
  std::vector<int64_t> shape{};
  std::vector<Event> inner{};  ///< None in an operation.
};

/// An operation's floating-point operations, as far as its inputs tell them.
struct Flops {
  double fixed = 0;
  double per_output = 0;  ///< For each element of its first output.
};

/// Two for each multiply-add of a matrix product, a convolution, attention or a recurrent layer, whether a mask hides
/// it or not. Nothing for any other ATen operation, which may call these.
std::optional<Flops> flops_of(std::string_view name, c10::ArrayRef<const c10::IValue> inputs);

}  // namespace tensordict::detail
