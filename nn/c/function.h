#pragma once

// One step as a C function. Its sizes are literals and its pointers are `restrict`, which a compiler needs at -O2 to
// vectorise its loops.

#include <tensordict/nn/c/memory.h>

#include <functional>

namespace tensordict::detail::c {

/// An expression for each dimension of an operand.
using Index = std::vector<std::string>;

class Function {
 public:
  /// So many floats fill the widest vector.
  static constexpr int64_t kLanes = 16;

  Function(Memory& memory, const PlanStep& step, std::size_t now) : memory_(memory), step_(step), now_(now) {}

  Memory& memory() { return memory_; }
  /// The element at `index`, and `further` elements on; or its value, if the operand is one constant.
  std::string at(const Operand& operand, const Index& index, const std::string& further = "");

  template <class... Parts>
  void line(const Parts&... parts) {
    body_.append(2 * depth_, ' ');
    (body_.append(parts), ...).append("\n");
  }
  /// Returns from the function, and so from the export's, if the condition holds.
  void fail_if(const std::string& condition);
  /// Declares an array of floats.
  void floats(const std::string& name, int64_t count);
  void block(const std::string& head, const std::function<void()>& body);

  using Body = std::function<void(const std::string& i)>;
  void loop(int64_t begin, int64_t end, int64_t step, const Body& body);
  void loops(at::IntArrayRef sizes, const std::function<void(const Index&)>& body, const Index& outer = {});
  /// An innermost loop, as one over whole vectors and one over the rest.
  void along(int64_t count, const Body& body);
  /// Declares `name`, and joins `count` terms in it: lane by lane, as a compiler may not reorder a sum.
  void reduce(const std::string& name, Reduction kind, at::ScalarType dtype, int64_t count,
              const std::function<std::string(const std::string& i)>& term);

  bool can_fail() const { return can_fail_; }
  int64_t array_bytes() const { return array_bytes_; }
  /// All that follows its name in its definition, and in its call.
  std::string definition() const;
  std::string call() const;

 private:
  Memory& memory_;
  const PlanStep& step_;
  std::size_t now_;
  /// One for each buffer, since two pointers into one could not be `restrict`.
  std::vector<Operand> pointers_;
  std::vector<std::string> arguments_;
  std::string body_;
  std::size_t depth_ = 1;
  bool can_fail_ = false;
  int64_t array_bytes_ = 0;
};

/// `x` and `y`, joined as the reduction joins them.
std::string joined(Reduction kind, at::ScalarType dtype, const std::string& x, const std::string& y);

/// Writes the loops of a form.
void write_loops(Function& function, const Form& form);

}  // namespace tensordict::detail::c
