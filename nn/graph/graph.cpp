#include <tensordict/core/support/message.h>
#include <tensordict/nn/graph/graph.h>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/grad_mode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>
#include <bit>

namespace tensordict::detail {

int64_t SymbolicInt::at(c10::ArrayRef<int64_t> sizes) const {
  int64_t product = factor;
  for (const int symbol : symbols) product *= sizes[symbol];
  return product + offset;
}

bool Argument::is_symbolic() const {
  return std::ranges::any_of(ints, [](const SymbolicInt& number) { return !number.symbols.empty(); });
}

std::string_view Call::name() const {
  constexpr std::string_view kAten = "aten::";
  const std::string_view full = op.schema().name();
  return full.starts_with(kAten) ? full.substr(kAten.size()) : full;
}

const Argument* Call::find(std::string_view argument) const {
  const std::optional<int> place = op.schema().argumentIndexWithName(argument);
  return place ? &arguments[*place] : nullptr;
}

std::vector<ValueId> Call::operands() const {
  std::vector<ValueId> all;
  for (const Argument& argument : arguments) all.insert(all.end(), argument.values.begin(), argument.values.end());
  std::erase(all, kNoValue);
  return all;
}

std::vector<int64_t> Graph::example_sizes() const {
  std::vector<int64_t> sizes(symbols.size());
  std::ranges::transform(symbols, sizes.begin(), &Symbol::example);
  return sizes;
}

bool Graph::is_constant_call(const Call& call) const {
  return !call.is_random && std::ranges::none_of(call.arguments, &Argument::is_symbolic) &&
         std::ranges::all_of(call.operands(), [&](ValueId value) -> bool { return is_constant[value]; });
}

std::vector<at::Generator> Graph::generators() const {
  std::vector<at::Generator> all{at::detail::getDefaultCPUGenerator()};
  for (const Call& call : calls) {
    for (const Argument& argument : call.arguments) {
      if (argument.literal.isGenerator()) all.push_back(argument.literal.toGenerator());
    }
  }
  return all;
}

c10::IValue bind(const Argument& argument, const std::vector<at::Tensor>& tensors, c10::ArrayRef<int64_t> sizes) {
  using Kind = Argument::Kind;
  if (argument.kind == Kind::Literal) return argument.literal;
  if (argument.kind == Kind::Tensor) return tensors[argument.values[0]];
  if (argument.kind == Kind::Int) return argument.ints[0].at(sizes);
  if (argument.kind == Kind::Ints) {
    c10::List<int64_t> list;
    for (const SymbolicInt& number : argument.ints) list.push_back(number.at(sizes));
    return list;
  }
  // The literal of a list of tensors is an empty list of its type.
  c10::impl::GenericList list(argument.literal.toList().elementType());
  for (const ValueId value : argument.values) list.push_back(value == kNoValue ? c10::IValue() : tensors[value]);
  return list;
}

void call_in(const std::string& where, const c10::OperatorHandle& op, torch::jit::Stack& stack,
             const std::function<void(torch::jit::Stack&)>& invoke) {
  try {
    invoke ? invoke(stack) : op.callBoxed(stack);
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::IndexError& error) {
    fail<IndexError>(where, plain_message(error));
  } catch (const c10::Error& error) {
    fail<Error>(where, plain_message(error));
  }
}

void evaluate(const Call& call, std::vector<at::Tensor>& tensors, c10::ArrayRef<int64_t> sizes,
              const std::function<void(torch::jit::Stack&)>& invoke) {
  const at::NoGradGuard no_grad;
  const c10::impl::ExcludeDispatchKeyGuard full_precision(c10::autocast_dispatch_keyset);
  torch::jit::Stack stack;
  stack.reserve(call.arguments.size());
  for (const Argument& argument : call.arguments) stack.push_back(detail::bind(argument, tensors, sizes));
  call_in(call.where, call.op, stack, invoke);
  const std::vector<at::Tensor> results = tensors_in(stack);
  if (results.size() != call.results.size()) {
    fail<ShapeError>(call.where, call.name(), " gives ", results.size(), " tensors at this size, but gave ",
                     call.results.size(), " when it was recorded");
  }
  for (std::size_t i = 0; i < results.size(); ++i) tensors[call.results[i]] = results[i];
}

std::vector<at::Tensor> evaluate(const Graph& graph, const std::vector<at::Tensor>& inputs,
                                 c10::ArrayRef<int64_t> sizes, bool keep_all) {
  std::vector<at::Tensor> tensors(graph.is_constant.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) tensors[graph.inputs[i].value] = inputs[i];
  for (const Graph::Weight& weight : graph.weights) tensors[weight.value] = weight.tensor.detach();
  const std::vector<std::size_t> last = last_uses(graph);
  for (std::size_t i = 0; i < graph.calls.size(); ++i) {
    evaluate(graph.calls[i], tensors, sizes);
    for (const ValueId value : graph.calls[i].operands()) {
      if (!keep_all && last[value] == i) tensors[value].reset();
    }
  }
  return tensors;
}

std::vector<std::size_t> last_uses(const Graph& graph) {
  std::vector<std::size_t> last(graph.is_constant.size());
  for (std::size_t i = 0; i < graph.calls.size(); ++i) {
    for (const ValueId value : graph.calls[i].operands()) last[value] = i;
    for (const ValueId value : graph.calls[i].results) last[value] = i;
  }
  for (const Graph::Output& output : graph.outputs) last[output.value] = graph.calls.size();
  return last;
}

bool same_literal(const c10::IValue& a, const c10::IValue& b) {
  if (a.isNone()) return b.isNone();
  if (a.isInt()) return b.isInt() && a.toInt() == b.toInt();
  if (a.isBool()) return b.isBool() && a.toBool() == b.toBool();
  if (a.isDouble()) return b.isDouble() && std::bit_cast<int64_t>(a.toDouble()) == std::bit_cast<int64_t>(b.toDouble());
  if (a.isList()) return b.isList() && std::ranges::equal(a.toListRef(), b.toListRef(), same_literal);
  if (a.isGenerator()) return b.isGenerator() && a.toGenerator() == b.toGenerator();
  if (a.isComplexDouble()) return b.isComplexDouble() && a.toComplexDouble() == b.toComplexDouble();
  if (a.isTensor()) return b.isTensor() && a.toTensor().is_same(b.toTensor());
  return a == b;
}

std::vector<at::Tensor> tensors_in(c10::ArrayRef<c10::IValue> values) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& value : values) {
    for (const c10::IValue& part : value.isList() ? value.toListRef() : c10::ArrayRef<c10::IValue>(value)) {
      if (part.isTensor()) tensors.push_back(part.toTensor());
    }
  }
  return tensors;
}

}  // namespace tensordict::detail
