#include <tensordict/nn/graph/writer.h>
#include <tensordict/nn/support/module_access.h>

#include <algorithm>

namespace tensordict::detail {
namespace {

c10::OperatorHandle aten_operator(std::string_view name) {
  const std::size_t dot = std::min(name.find('.'), name.size());
  const std::string overload(name.substr(std::min(dot + 1, name.size())));
  return c10::Dispatcher::singleton().findSchemaOrThrow(c10::str("aten::", name.substr(0, dot)).c_str(),
                                                        overload.c_str());
}

/// The operation that takes the same arguments as one that works in place or has an `out`, and returns its result.
std::optional<c10::OperatorHandle> twin_of(const c10::FunctionSchema& schema) {
  std::string stem = schema.name();
  if (stem.ends_with('_')) stem.pop_back();
  std::vector<c10::Argument> wanted = schema.arguments();
  std::erase_if(wanted, [](const c10::Argument& argument) { return argument.is_out(); });
  const auto same = [](const c10::Argument& a, const c10::Argument& b) { return *a.type() == *b.type(); };
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  const auto fitting = [&](const c10::OperatorName& name) -> std::optional<c10::OperatorHandle> {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    const bool fits = op && !op->schema().is_mutable() && op->schema().returns().size() == 1 &&
                      std::ranges::equal(op->schema().arguments(), wanted, same);
    return fits ? op : std::nullopt;
  };
  // `normal` has another meaning than `normal_`.
  for (const std::string& name : {stem + "_functional", stem}) {
    if (const auto op = fitting({name, schema.overload_name()})) return op;
  }
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (const auto op = name.name == stem ? fitting(name) : std::nullopt) return op;
  }
  return std::nullopt;
}

bool is_set(const Argument* flag) {
  return flag != nullptr && flag->literal.isScalar() && flag->literal.toScalar().toBool();
}

}  // namespace

// ATen marks whatever has a dropout as random, even where that is off.
bool draws(const Call& call) {
  if (!call.op.hasTag(at::Tag::nondeterministic_seeded)) return false;
  return std::ranges::all_of(std::array{"dropout", "dropout_p", "train", "training"},
                             [&](const char* name) { return call.find(name) == nullptr || is_set(call.find(name)); });
}

Argument tensor_argument(ValueId value) { return {.kind = Argument::Kind::Tensor, .values = {value}}; }

Argument plain_argument(const c10::IValue& value) {
  if (value.isInt()) return {.kind = Argument::Kind::Int, .ints = {{.offset = value.toInt()}}};
  if (!value.isIntList()) return {.literal = value};
  Argument list{.kind = Argument::Kind::Ints};
  for (const int64_t number : value.toIntVector()) list.ints.push_back({.offset = number});
  return list;
}

ValueId GraphWriter::new_value() {
  graph_.is_constant.push_back(false);
  return static_cast<ValueId>(graph_.is_constant.size()) - 1;
}

ValueId GraphWriter::add_weight(at::Tensor tensor) {
  graph_.weights.push_back({new_value(), std::move(tensor)});
  return graph_.weights.back().value;
}

std::vector<ValueId> GraphWriter::append(Call call, std::size_t count) {
  call.results.resize(count);
  std::ranges::generate(call.results, [&] { return new_value(); });
  call.is_random = draws(call);
  return graph_.calls.emplace_back(std::move(call)).results;
}

std::vector<ValueId> GraphWriter::emit(std::string_view name, std::vector<Argument> arguments, std::size_t count) {
  const c10::OperatorHandle op = aten_operator(name);
  const std::vector<c10::Argument>& formal = op.schema().arguments();
  while (arguments.size() < formal.size())
    arguments.push_back(plain_argument(*formal[arguments.size()].default_value()));
  return append({.op = op, .arguments = std::move(arguments), .where = ModuleAccess::running()}, count);
}

std::vector<ValueId> GraphWriter::append_plain(Call call, std::size_t count) {
  const std::string_view name = call.name();
  std::vector<Argument>& arguments = call.arguments;
  if (name == "lstm_cell" || name == "gru_cell") return append_cell(call);
  // A graph does not keep strides, so what was a view may need a copy.
  if (name == "view" && arguments[1].kind == Argument::Kind::Ints) return emit("reshape", arguments, 1);
  if (name == "view_as") return emit("reshape_as", arguments, 1);
  if (name == "empty_like") return emit("zeros_like", arguments, 1);
  if (name == "new_empty") return emit("new_zeros", arguments, 1);
  if (name == "empty") return emit("zeros", {arguments.begin(), arguments.begin() + 5}, 1);
  return append(std::move(call), count);
}

std::optional<ValueId> GraphWriter::append_twin(Call call, at::ScalarType dtype) {
  const std::optional<c10::OperatorHandle> twin = twin_of(call.op.schema());
  if (!twin) return std::nullopt;
  call.op = *twin;
  call.arguments.resize(twin->schema().arguments().size());
  const bool keeps_dtype = call.name() == "copy" || call.name() == "fill" || call.name() == "zero";
  const ValueId result = append(std::move(call), 1)[0];
  return keeps_dtype ? result : emit("to.dtype", {tensor_argument(result), plain_argument(dtype)});
}

ValueId GraphWriter::scatter(ValueId base, at::IntArrayRef sizes, ValueId positions, ValueId values) {
  const auto reshaped = [&](ValueId value, at::IntArrayRef shape) {
    return emit("reshape", {tensor_argument(value), plain_argument(shape)});
  };
  const auto flat = [&](ValueId value) { return tensor_argument(reshaped(value, {-1})); };
  return reshaped(emit("scatter.src", {flat(base), plain_argument(0), flat(positions), flat(values)}), sizes);
}

void GraphWriter::expect(ValueId value, const at::Tensor& tensor, const std::string& message) {
  const ValueId same = emit("isclose", {tensor_argument(value), tensor_argument(add_weight(tensor.clone())),
                                        plain_argument(0.0), plain_argument(0.0), plain_argument(true)});
  emit("_assert_async.msg", {tensor_argument(emit("all", {tensor_argument(same)})), plain_argument(message)}, 0);
}

// The arguments are the input, the state, and the weights and then the biases of those two.
std::vector<ValueId> GraphWriter::append_cell(const Call& call) {
  const bool lstm = call.name() == "lstm_cell";
  const auto unary = [&](const char* name, ValueId x) { return emit(name, {tensor_argument(x)}); };
  const auto binary = [&](const char* name) {
    return [this, name](ValueId a, ValueId b) { return emit(name, {tensor_argument(a), tensor_argument(b)}); };
  };
  const auto add = binary("add.Tensor"), subtract = binary("sub.Tensor"), multiply = binary("mul.Tensor");
  const auto gates = [&](ValueId all) {
    const int count = lstm ? 4 : 3;
    return emit("chunk", {tensor_argument(all), plain_argument(count), plain_argument(1)}, count);
  };
  const std::vector<Argument>& arguments = call.arguments;
  const std::vector<ValueId>& state = arguments[1].values;
  const ValueId from_input = emit("linear", {arguments[0], arguments[2], arguments[4]});
  const ValueId from_state = emit("linear", {tensor_argument(state[0]), arguments[3], arguments[5]});
  if (lstm) {
    const std::vector<ValueId> gate = gates(add(from_state, from_input));  // input, forget, cell, output
    const ValueId kept = multiply(unary("sigmoid", gate[1]), state[1]);
    const ValueId admitted = unary("sigmoid", gate[0]);
    const ValueId cell = add(kept, multiply(admitted, unary("tanh", gate[2])));
    const ValueId shown = unary("sigmoid", gate[3]);
    return {multiply(shown, unary("tanh", cell)), cell};
  }
  const std::vector<ValueId> x = gates(from_input), h = gates(from_state);  // reset, update, new
  const ValueId reset = unary("sigmoid", add(h[0], x[0]));
  const ValueId update = unary("sigmoid", add(h[1], x[1]));
  const ValueId fresh = unary("tanh", add(x[2], multiply(h[2], reset)));
  return {add(multiply(subtract(state[0], fresh), update), fresh)};
}

}  // namespace tensordict::detail
