#include <tensordict/core/support/message.h>
#include <tensordict/models/model/exported/nodes.h>
#include <tensordict/models/model/exported/numbers.h>
#include <tensordict/models/model/exported/operators.h>
#include <tensordict/nn/support/listening.h>

#include <algorithm>
#include <cmath>
#include <numeric>

namespace tensordict::detail::pt2 {
namespace {

constexpr std::string_view kHigherOrder = "torch.ops.higher_order.";

double float_from(const Json& value) {
  if (!value.is_string()) return value.get<double>();
  return text(value) == "Infinity" ? INFINITY : text(value) == "-Infinity" ? -INFINITY : NAN;
}

at::MemoryFormat format_from(const Json& code) {
  using enum at::MemoryFormat;
  constexpr std::array kFormats{Contiguous, ChannelsLast, ChannelsLast3d, Preserve};
  if (integer(code) < 1 || integer(code) > 4) fail<IoError>("it has an unknown memory format");
  return kFormats[integer(code) - 1];
}

c10::IValue sample_for(const std::string& tag) {
  if (tag == "as_tensor") return at::Tensor();
  return tag == "as_sym_int" ? c10::IValue(0) : tag == "as_sym_float" ? c10::IValue(0.0) : c10::IValue(false);
}

/// The tag of a list's elements; empty for any other tag.
std::string element_tag(const std::string& tag) {
  if (tag == "as_nested_tensors") return "as_tensors";
  if (tag.ends_with("_lists")) return tag.substr(0, tag.size() - 6) + "s";
  return tag.ends_with('s') ? tag.substr(0, tag.size() - 1) : "";
}

/// The name in a tensor or in a symbolic number, if it has one.
const Json* name_in(const std::string& tag, const Json& value) {
  if (tag == "as_tensor") return &value.at("name");
  return tag.starts_with("as_sym_") && value.contains("as_name") ? &value.at("as_name") : nullptr;
}

void for_each_name(const std::string& tag, const Json& value,
                   const std::function<void(const std::string& name, const std::string& tag)>& visit) {
  if (const std::string inner = element_tag(tag); !inner.empty()) {
    for (const Json& element : list(value)) for_each_name(inner, element, visit);
  } else {
    const Json* const name = name_in(tag, value);
    visit(name != nullptr ? text(*name) : "", tag);
  }
}

/// An empty name for each that has none.
std::vector<std::string> names_in(const Json& arguments) {
  std::vector<std::string> names;
  for (const Json& argument : list(arguments)) {
    const auto [tag, value] = variant(argument);
    for_each_name(tag, value, [&](const std::string& name, const std::string&) { names.push_back(name); });
  }
  return names;
}

void bind_names(const Json& arguments, const std::vector<Operand>& values, Names& names) {
  const std::vector<std::string> all = names_in(arguments);
  if (values.empty() && all == std::vector<std::string>{""}) return;
  if (all.size() != values.size()) fail<IoError>("a graph has ", all.size(), " names for ", values.size(), " values");
  for (std::size_t i = 0; i < all.size(); ++i) names[all[i]] = values[i];
}

/// A value of the operand's type, which is the operand's own value if it is a literal.
c10::IValue sample_of(const Operand& operand) {
  if (operand.kind != Operand::Kind::List) return operand.literal;
  std::vector<c10::IValue> parts;
  std::ranges::transform(operand.parts, std::back_inserter(parts), sample_of);
  return c10::ivalue::Tuple::create(std::move(parts));
}

bool is_literal(const Operand& operand) {
  return operand.kind == Operand::Kind::List ? std::ranges::all_of(operand.parts, is_literal)
                                             : operand.kind == Operand::Kind::Literal;
}

/// LibTorch takes dtypes, layouts and memory formats as integers, and does not check them.
void check_enumeration(const c10::Argument& formal, const std::string& tag) {
  c10::TypePtr type = formal.real_type();
  if (type->kind() == c10::TypeKind::OptionalType) type = type->containedType(0);
  const char* const expected = type->kind() == c10::TypeKind::ScalarTypeType     ? "as_scalar_type"
                               : type->kind() == c10::TypeKind::LayoutType       ? "as_layout"
                               : type->kind() == c10::TypeKind::MemoryFormatType ? "as_memory_format"
                                                                                 : nullptr;
  if (expected != nullptr && tag != expected && tag != "as_none") {
    fail<TypeError>("the argument ", quote(formal.name()), " is given ", tag, ", not ", expected);
  }
}

/// The paths and the classes in `key,path,class;key,path,class`. A path may have commas in brackets.
std::vector<std::pair<std::string, std::string>> modules_in(const std::string& stack) {
  std::vector<std::pair<std::string, std::string>> modules;
  std::vector<std::string> fields(1);
  int depth = 0;
  for (const char letter : stack + ';') {
    depth += letter == '(' ? 1 : letter == ')' ? -1 : 0;
    if (letter != ';') {
      letter == ',' && depth == 0 ? void(fields.emplace_back()) : fields.back().push_back(letter);
      continue;
    }
    if (fields.size() == 3 && !fields[1].starts_with("_empty_nn_module_stack")) {
      modules.emplace_back(fields[1], fields[2].substr(fields[2].rfind('.') + 1));
    }
    fields.assign(1, "");
  }
  return modules;
}

/// What follows a `squeeze` was written for the dimensions that the example kept, so one that varies, as the batch's
/// does, must stay even when it is 1.
void keep_varying_dims(Instruction& squeeze, const Json::array_t& sizes) {
  const Operand* const asked = squeeze.find("dim");
  if (asked != nullptr && asked->kind != Operand::Kind::Literal) return;
  const int64_t rank = std::ssize(sizes);
  std::vector<int64_t> dims(rank);
  std::iota(dims.begin(), dims.end(), 0);
  if (asked != nullptr)
    dims = asked->literal.isInt() ? std::vector{asked->literal.toInt()} : asked->literal.toIntVector();
  const auto varies = [&](int64_t dim) {
    if (dim < -rank || dim >= rank) return false;
    const auto [tag, size] = variant(sizes[dim < 0 ? dim + rank : dim]);
    return tag != "as_int" && (size.at("hint").is_null() || integer(size.at("hint").at("as_int")) != 1);
  };
  if (std::erase_if(dims, varies) == 0) return;
  squeeze.op = c10::Dispatcher::singleton().findSchemaOrThrow("aten::squeeze", "dims");
  squeeze.arguments = {squeeze.arguments[0], Operand::of(dims)};
}

}  // namespace

int NodeReader::layer_at(const std::string& path) {
  if (const auto known = layers_.find(path); known != layers_.end()) return known->second;
  constexpr std::size_t kLongest = 1000, kMostLayers = 100'000;
  constexpr int64_t kDeepest = 50;
  if (path.size() > kLongest || std::ranges::count(path, '.') > kDeepest || layers_.size() > kMostLayers) {
    fail<IoError>("its modules are too many, or nested too deep, at ", quote(path.substr(0, 100)));
  }
  const std::size_t dot = path.rfind('.');
  Layer layer{dot == std::string::npos ? 0 : layer_at(path.substr(0, dot)), path.substr(dot + 1), path};
  if (layer.name.empty() || dot == 0) fail<IoError>("the module ", quote(path), " has an empty name");
  program_.layers.push_back(std::move(layer));
  return layers_[path] = static_cast<int>(program_.layers.size()) - 1;
}

std::vector<Operand> NodeReader::define(const Json& argument, Names& names) {
  std::vector<Operand> values;
  const auto [outer_tag, value] = variant(argument);
  for_each_name(outer_tag, value, [&](const std::string& name, const std::string& tag) {
    values.push_back(names[name] = Operand::in(program_.slots++, sample_for(tag)));
  });
  return values;
}

Operand NodeReader::read_argument(const Json& argument, const Names& names) const {
  const auto [tag, value] = variant(argument);
  return read_value(tag, value, names);
}

Operand NodeReader::read_value(const std::string& tag, const Json& value, const Names& names) const {
  if (const std::string inner = element_tag(tag); !inner.empty()) {
    Operand whole{.kind = Operand::Kind::List};
    for (const Json& element : list(value)) whole.parts.push_back(read_value(inner, element, names));
    return whole;
  }
  if (const Json* name = name_in(tag, value)) {
    const auto found = names.find(text(*name));
    if (found == names.end()) fail<IoError>(quote(text(*name)), " is read before anything has computed it");
    return found->second;
  }
  if (tag.starts_with("as_sym_") || tag == "as_optional_tensor") return read_argument(value, names);
  if (tag == "as_none") return {};
  if (tag == "as_int") return Operand::of(integer(value));
  if (tag == "as_float") return Operand::of(float_from(value));
  if (tag == "as_bool") return Operand::of(value.get<bool>());
  if (tag == "as_string") return Operand::of(text(value));
  if (tag == "as_complex") {
    return Operand::of(c10::complex<double>(float_from(value.at("real")), float_from(value.at("imag"))));
  }
  if (tag == "as_scalar_type") return {Operand::Kind::Dtype, dtype_from(value)};
  if (tag == "as_memory_format") return Operand::of(format_from(value));
  if (constexpr int64_t kStrided = 7; tag == "as_layout" && integer(value) == kStrided)
    return Operand::of(at::kStrided);
  if (tag == "as_device") {
    // Beside weights on a GPU, the CPU is meant as such.
    const bool stays = archive_.left_the_cpu() && text(value.at("type")) == "cpu";
    return {stays ? Operand::Kind::Literal : Operand::Kind::Device, at::Device(at::kCPU)};
  }
  fail<IoError>(tag == "as_layout" ? "it makes a tensor that is not dense" : "it has an argument of the sort " + tag);
}

std::vector<Operand> NodeReader::read_graph(const Json& graph, Names names, Block& block) {
  const Setting innermost(graph_, &graph);
  for (const Json& node : list(graph.at("nodes"))) read_node(node, names, block);
  std::vector<Operand> outputs;
  for (const Json& output : list(graph.at("outputs"))) outputs.push_back(read_argument(output, names));
  return outputs;
}

void NodeReader::read_place(const Json& node, Instruction& instruction) {
  const Json& metadata = node.at("metadata");
  for (const auto& [path, type] : modules_in(metadata.value("nn_module_stack", ""))) {
    instruction.layer = instruction.mode_layer = layer_at(path);
    program_.layers[instruction.layer].type = type;
  }
  instruction.source = metadata.value("torch_fn", "");
  instruction.no_grad = no_grad_;
  instruction.autocast = autocast_;
}

void NodeReader::read_node(const Json& node, Names& names, Block& block) {
  const std::string& target = text(node.at("target"));
  if (is_annotation(target)) return;
  const std::string higher = target.starts_with(kHigherOrder) ? target.substr(kHigherOrder.size()) : "";
  if (higher.starts_with("wrap_with_")) return read_region(node, higher, names, block);

  Instruction instruction;
  read_place(node, instruction);
  instruction.function = find_number_function(target);
  if (!higher.empty()) {
    read_control(node, higher, names, instruction);
  } else if (instruction.function != nullptr) {
    instruction.kind = Instruction::Kind::Number;
    for (const Json& input : list(node.at("inputs")))
      instruction.arguments.push_back(read_argument(input.at("arg"), names));
    if (instruction.arguments.size() != instruction.function->arity) {
      fail<IoError>(target, " is given ", instruction.arguments.size(), " arguments");
    }
  } else {
    try {
      read_call(node, names, instruction);
    } catch (const TypeError& error) {
      fail<IoError>(target, ": ", error.what());
    }
  }
  if (instruction.results.empty()) {
    for (const Json& output : list(node.at("outputs"))) {
      for (const Operand& result : define(output, names)) instruction.results.push_back(result.slot);
    }
  }
  block.instructions.push_back(std::move(instruction));
}

void NodeReader::read_call(const Json& node, Names& names, Instruction& call) {
  const std::string& target = text(node.at("target"));
  const Operator found = find_operator(target);
  call.op = found.handle;
  const std::vector<c10::Argument>& formals = found.handle.schema().arguments();
  std::vector<std::optional<Operand>> given(formals.size());
  for (const auto& [name, value] : found.presets) {
    given[found.handle.schema().argumentIndexWithName(name).value()] = Operand::of(value);
  }
  for (const Json& input : list(node.at("inputs"))) {
    const std::string& name = text(input.at("name"));
    const auto place =
        found.handle.schema().argumentIndexWithName(call.calls("aten::reshape") && name == "size" ? "shape" : name);
    if (!place) fail<TypeError>("this LibTorch does not know its argument ", quote(name));
    check_enumeration(formals[*place], variant(input.at("arg")).first);
    given[*place] = read_argument(input.at("arg"), names);
    if (given[*place]->literal.isScalar()) call.op = taking_number(*call.op, *place);
  }
  for (std::size_t i = 0; i < given.size(); ++i) {
    const c10::Argument& formal = call.op->schema().arguments()[i];
    if (!given[i] && !formal.default_value()) fail<TypeError>("the argument ", quote(formal.name()), " is missing");
    if (!given[i]) {
      call.arguments.push_back(Operand::of(*formal.default_value()));
      continue;
    }
    c10::IValue fitted = fit(sample_of(*given[i]), formal);
    call.arguments.push_back(is_literal(*given[i]) ? Operand::of(std::move(fitted)) : std::move(*given[i]));
  }
  call.clears = call.op->schema().name().find("empty") != std::string::npos;
  if (call.calls("aten::squeeze")) {
    const Json& input = node.at("inputs").at(0).at("arg").at("as_tensor").at("name");
    keep_varying_dims(call, list(graph_->at("tensor_values").at(text(input)).at("sizes")));
  }
  if (!found.gives_first) return;
  const Json::array_t& outputs = list(node.at("outputs"));
  if (outputs.size() < 2) fail<TypeError>("it has too few results");
  if (target.find("_functional") != std::string::npos) {
    // The statistics now change in place.
    bind_names(Json::array({outputs[outputs.size() - 2], outputs.back()}),
               {*call.find("running_mean"), *call.find("running_var")}, names);
  }
  for (const Operand& result : define(outputs[0], names)) call.results.push_back(result.slot);
}

std::vector<Operand> NodeReader::read_inner(const Json& argument, std::size_t own, const std::vector<Operand>& given,
                                            Block& block) {
  const Json& graph = argument.at("arg").at("as_graph").at("graph");
  std::vector<Operand> values;
  Names names;
  for (std::size_t i = 0; i < own; ++i) {
    values.push_back(define(graph.at("inputs").at(i), names).at(0));
    block.inputs.push_back(values.back().slot);
  }
  values.insert(values.end(), given.begin(), given.end());
  bind_names(graph.at("inputs"), values, names);
  return read_graph(graph, std::move(names), block);
}

/// A region's nodes join those around it.
void NodeReader::read_region(const Json& node, const std::string& name, Names& names, Block& block) {
  const Json& inputs = node.at("inputs");
  const auto setting = [&](std::size_t position, const char* tag) { return inputs.at(position).at("arg").at(tag); };
  const Setting keep_grad(no_grad_, no_grad_);
  const Setting keep_autocast(autocast_, autocast_);
  std::size_t graph = 1;
  if (name == "wrap_with_set_grad_enabled") {
    no_grad_ = !setting(0, "as_bool").get<bool>();
  } else if (name == "wrap_with_autocast") {
    graph = 4;
    const bool on_cpu = text(setting(0, "as_string")) == "cpu";
    const Json& dtype = inputs.at(1).at("arg");
    if (on_cpu != archive_.left_the_cpu()) {
      autocast_ = {setting(2, "as_bool").get<bool>(), !dtype.contains("as_none")
                                                          ? dtype_from(dtype.at("as_scalar_type"))
                                                      : on_cpu ? at::kBFloat16
                                                               : at::kHalf};
    }
  } else {
    fail<IoError>("it uses the higher-order operator ", name, ", which is not supported");
  }
  std::vector<Operand> given;
  for (std::size_t i = graph + 1; i < list(inputs).size(); ++i)
    given.push_back(read_argument(inputs.at(i).at("arg"), names));
  bind_names(node.at("outputs"), read_inner(inputs.at(graph), 0, given, block), names);
}

void NodeReader::read_control(const Json& node, const std::string& name, const Names& names, Instruction& control) {
  const Json& inputs = node.at("inputs");
  const auto argument = [&](std::size_t position) { return read_argument(inputs.at(position).at("arg"), names); };
  const auto add_block = [&](std::size_t position, std::size_t own, std::size_t others) {
    Block block;
    block.outputs = read_inner(inputs.at(position), own, argument(others).parts, block);
    control.blocks.push_back(std::move(block));
  };
  if (name == "cond") {
    control.kind = Instruction::Kind::Cond;
    control.arguments = {argument(0)};
    for (const std::size_t branch : {1, 2}) add_block(branch, 0, 3);
  } else if (name == "while_loop") {
    control.kind = Instruction::Kind::While;
    control.arguments = argument(2).parts;
    for (const std::size_t part : {0, 1}) add_block(part, control.arguments.size(), 3);
    if (control.blocks[0].outputs.size() != 1) fail<IoError>("a loop has no condition");
  } else if (name == "scan" || name == "map_impl") {
    control.kind = Instruction::Kind::Scan;
    const std::size_t rows = name == "scan" ? 2 : 1;
    if (rows == 2) control.arguments = argument(1).parts;
    control.carried = control.arguments.size();
    std::ranges::move(argument(rows).parts, std::back_inserter(control.arguments));
    add_block(0, control.arguments.size(), rows + 1);
    if (control.carried == control.arguments.size() || control.blocks[0].outputs.size() < control.carried) {
      fail<IoError>("a loop has no rows, or loses what it carries");
    }
  } else {
    fail<IoError>("it uses the higher-order operator ", name, ", which is not supported");
  }
}

Operand* Instruction::find(std::string_view argument) {
  const std::optional<int> place = op ? op->schema().argumentIndexWithName(argument) : std::nullopt;
  return place ? &arguments[*place] : nullptr;
}

}  // namespace tensordict::detail::pt2
