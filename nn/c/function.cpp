#include <tensordict/nn/c/function.h>
#include <tensordict/nn/c/words.h>

#include <c10/util/StringUtil.h>

#include <algorithm>

namespace tensordict::detail::c {

std::string Function::at(const Operand& operand, const Index& index, const std::string& further) {
  if (further.empty() && operand.span_bytes() == operand.element_bytes() && !type_name(operand.dtype).empty()) {
    if (const at::Tensor value = memory_.values(operand); value.defined()) return literal(value, 0);
  }
  const std::string address = memory_.address(operand, now_);
  const std::size_t place = std::ranges::find(pointers_, operand.buffer, &Operand::buffer) - pointers_.begin();
  if (place == pointers_.size()) {
    pointers_.push_back(operand);
    arguments_.push_back(address);
  }
  std::vector<std::string> terms;
  for (int64_t dim = 0; dim < operand.dim(); ++dim) {
    const std::string& i = index[dim];
    const int64_t stride = operand.strides[dim];
    if (stride == 0 || i == "0") continue;
    const bool is_sum = i.find(' ') != std::string::npos;
    terms.push_back(stride == 1 ? i : (is_sum ? '(' + i + ')' : i) + " * " + std::to_string(stride));
  }
  if (!further.empty()) terms.push_back(further);
  const int64_t offset = operand.offset - pointers_[place].offset;
  if (offset != 0 || terms.empty()) terms.push_back(std::to_string(offset));
  return 'p' + std::to_string(place) + '[' + c10::Join(" + ", terms) + ']';
}

void Function::fail_if(const std::string& condition) {
  can_fail_ = true;
  line("if (", condition, ") return false;");
}

void Function::floats(const std::string& name, int64_t count) {
  array_bytes_ += count * static_cast<int64_t>(sizeof(float));
  line("float ", name, "[", std::to_string(count), "];");
}

void Function::block(const std::string& head, const std::function<void()>& body) {
  line(head, head.empty() ? "{" : " {");
  ++depth_;
  body();
  --depth_;
  line("}");
}

void Function::loop(int64_t begin, int64_t end, int64_t step, const Body& body) {
  if (begin >= end) return;
  if (begin + step >= end) return block("", [&] { body(std::to_string(begin)); });
  const std::string i = 'i' + std::to_string(depth_);
  const std::string advance = step == 1 ? "++" + i : i + " += " + std::to_string(step);
  block(
      c10::str("for (long ", i, " = ", std::to_string(begin), "; ", i, " < ", std::to_string(end), "; ", advance, ")"),
      [&] { body(i); });
}

void Function::loops(at::IntArrayRef sizes, const std::function<void(const Index&)>& body, const Index& outer) {
  if (sizes.empty()) return body(outer);
  const auto inner = [&](const std::string& i) {
    Index index = outer;
    index.push_back(i);
    loops(sizes.slice(1), body, index);
  };
  sizes[0] == 1 ? inner("0") : loop(0, sizes[0], 1, inner);
}

void Function::along(int64_t count, const Body& body) {
  loop(0, count / kLanes * kLanes, 1, body);
  loop(count / kLanes * kLanes, count, 1, body);
}

void Function::reduce(const std::string& name, Reduction kind, at::ScalarType dtype, int64_t count,
                      const std::function<std::string(const std::string& i)>& term) {
  const auto join = [&](const std::string& total, const std::string& more) {
    line(total, " = ", joined(kind, dtype, total, more), ";");
  };
  const int64_t whole = dtype == at::kFloat ? count / kLanes * kLanes : 0;
  if (whole > 0) {
    const std::string lanes = name + "_lanes";
    const auto lane = [&](const std::string& i) { return lanes + '[' + i + ']'; };
    floats(lanes, kLanes);
    along(kLanes, [&](const std::string& j) { line(lane(j), " = ", term(j), ";"); });
    loop(kLanes, whole, kLanes, [&](const std::string& i) {
      along(kLanes, [&](const std::string& j) { join(lane(j), term(i + " + " + j)); });
    });
    for (int64_t half = kLanes / 2; half > 0; half /= 2) {
      along(half, [&](const std::string& j) { join(lane(j), lane(j + " + " + std::to_string(half))); });
    }
  }
  line(type_name(dtype), " ", name, " = ", whole > 0 ? name + "_lanes[0]" : term("0"), ";");
  loop(std::max<int64_t>(whole, 1), count, 1, [&](const std::string& i) { join(name, term(i)); });
}

std::string Function::definition() const {
  std::vector<std::string> parameters;
  for (const Operand& pointer : pointers_) {
    const bool is_written =
        std::ranges::any_of(step_.uses, [&](const Use& use) { return use.writes && use.buffer == pointer.buffer; });
    parameters.push_back(c10::str(is_written ? "" : "const ", type_name(pointer.dtype), "* restrict p",
                                  std::to_string(parameters.size())));
  }
  return c10::str("(", parameters.empty() ? "void" : c10::Join(", ", parameters), ") {\n", body_,
                  can_fail_ ? "  return true;\n" : "", "}\n");
}

std::string Function::call() const { return '(' + c10::Join(", ", arguments_) + ')'; }

std::string joined(Reduction kind, at::ScalarType dtype, const std::string& x, const std::string& y) {
  if (kind == Reduction::Sum) {
    return dtype == at::kLong ? c10::str("(int64_t)((uint64_t)", x, " + (uint64_t)", y, ")") : x + " + " + y;
  }
  const bool largest = kind == Reduction::Largest;
  if (dtype == at::kFloat) return c10::str(largest ? "greater(" : "lesser(", x, ", ", y, ")");
  return c10::str(x, largest ? " > " : " < ", y, dtype == at::kLong ? "" : " || isnan(" + x + ")", " ? ", x, " : ", y);
}

}  // namespace tensordict::detail::c
