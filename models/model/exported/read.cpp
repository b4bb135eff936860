// What a program takes and gives: its weights, and the keys and sizes of its inputs and outputs.

#include <tensordict/core/support/message.h>
#include <tensordict/models/model/exported/nodes.h>
#include <tensordict/models/model/exported/numbers.h>

#include <algorithm>
#include <set>

namespace tensordict::detail::pt2 {
namespace {

/// A leaf of Python's nested arguments or results.
struct Leaf {
  std::vector<std::string> path;
  std::string source;
};

/// Python's description of nested containers.
class Nesting {
 public:
  Nesting(const Json& module, const char* name) : module_(module) {
    const Json& signature = module.at("module_call_graph").at(0).at("signature");
    root_ = parse_json_object("{\"spec\":" + text(signature.at(name)) + "}").value.at("spec").at(1);
  }

  const Json& root() const { return root_; }
  static const Json::array_t& children(const Json& spec) { return list(spec.at("children_spec")); }
  static bool is_leaf(const Json& spec) { return spec.at("type").is_null(); }

  /// Of its children, if it is a dict or has fields.
  std::vector<std::string> names(const Json& spec) const {
    Json found = spec.at("context");
    if (spec.at("type") == "collections.namedtuple") {
      found = module_.at("treespec_namedtuple_fields").at(text(found)).at("field_names");
    } else if (found.is_string() && text(found).starts_with('[')) {
      found = parse_json_object("{\"names\":" + text(found) + "}").value.at("names");
    }
    if (found.contains("dict_context")) found = Json(found.at("dict_context"));
    // A dataclass lists its fields, and then those that are None.
    if (found.is_array() && !found.empty() && found[0].is_array()) found = Json(found[0]);
    if (!found.is_array() || found.size() != children(spec).size()) return {};
    std::vector<std::string> all;
    for (const Json& name : found) all.push_back(name.is_string() ? text(name) : name.dump());
    return all;
  }

  /// Adds the leaves, and gives the `dynamic_shapes` of `spec`, in which leaf `i` has what `shape(i)` gives.
  std::string walk(const Json& spec, const Leaf& place, std::vector<Leaf>& leaves,
                   const std::function<std::string(std::size_t)>& shape) const {
    if (is_leaf(spec)) {
      leaves.push_back(place);
      return shape(leaves.size() - 1);
    }
    const std::vector<std::string> all = names(spec);
    const bool is_dict = text(spec.at("type")).ends_with("ict");
    std::vector<std::string> shapes;
    for (std::size_t i = 0; i < children(spec).size(); ++i) {
      Leaf inner = place;
      inner.path.push_back(!all.empty() ? all[i] : (place.path.empty() ? "output_" : "") + std::to_string(i));
      inner.source += all.empty() ? c10::str('[', i, ']') : is_dict ? "['" + all[i] + "']" : "." + all[i];
      if (constexpr std::size_t kLongest = 1000; inner.source.size() > kLongest) fail<IoError>("a key is too long");
      shapes.push_back((is_dict && !all.empty() ? quote(all[i]) + ": " : "") +
                       walk(children(spec)[i], inner, leaves, shape));
    }
    const std::string joined = c10::Join(", ", shapes);
    return is_dict                               ? "{" + joined + "}"
           : spec.at("type") == "builtins.tuple" ? "(" + joined + ",)"
                                                 : "[" + joined + "]";
  }

 private:
  const Json& module_;
  Json root_;
};

Key key_of(Leaf leaf) {
  // Configs and commands could not name a key with a dot in it.
  for (std::string& name : leaf.path) std::ranges::replace(name, '.', '_');
  return leaf.path.empty() ? Key("output") : Key(leaf.path);
}

class ProgramReader {
 public:
  ProgramReader(Archive& archive, Program& program)
      : archive_(archive),
        module_(archive.model().at("graph_module")),
        graph_(module_.at("graph")),
        program_(program),
        nodes_(program, archive) {}

  std::vector<at::Tensor> read() {
    program_.layers.emplace_back();
    const Json& signature = module_.at("signature");
    std::vector<const Json*> arguments;
    for (const Json& spec : list(signature.at("input_specs"))) {
      const auto [sort, input] = variant(spec);
      if (sort == "user_input" || sort == "constant_input") {
        arguments.push_back(sort == "user_input" ? &input.at("arg") : nullptr);
      } else {
        read_weight(sort, input);
      }
    }
    check_names();
    read_inputs(arguments);
    const Json::array_t& outputs = list(signature.at("output_specs"));
    for (const Json& spec : outputs) {
      if (spec.contains("buffer_mutation")) keep_old_value(text(spec.at("buffer_mutation").at("buffer_name")));
    }
    read_outputs(outputs, nodes_.read_graph(graph_, names_, program_.main));
    const Json guards = archive_.model().value("guards_code", Json::array());
    for (const Json& code : list(guards)) {
      if (auto guard = parse_guard(text(code), program_.inputs)) program_.guards.push_back(std::move(*guard));
    }
    return std::move(tensors_);
  }

 private:
  void read_weight(const std::string& sort, const Json& input) {
    if (sort != "parameter" && sort != "buffer" && sort != "tensor_constant") {
      fail<IoError>("it has an input of the sort ", sort, ", which only Python can supply");
    }
    const std::string& path = text(input.at(sort + "_name"));
    const at::Tensor tensor = archive_.tensor(path);
    const auto [known, is_new] = slots_.emplace(tensor.unsafeGetTensorImpl(), program_.slots);
    if (is_new) {
      tensors_.push_back(tensor.requires_grad_(tensor.requires_grad() && sort == "parameter"));
      ++program_.slots;
    }
    if (program_.float_slot == kNoSlot && sort == "parameter" && tensor.is_floating_point()) {
      program_.float_slot = known->second;
      program_.float_dtype = tensor.scalar_type();
    }
    const std::size_t dot = path.rfind('.');
    const Weight weight{sort == "parameter"                                      ? Weight::Sort::Parameter
                        : sort == "buffer" && input.at("persistent").get<bool>() ? Weight::Sort::Buffer
                                                                                 : Weight::Sort::Constant,
                        dot == std::string::npos ? 0 : nodes_.layer_at(path.substr(0, dot)), path.substr(dot + 1),
                        known->second};
    const std::string& name = text(input.at("arg").at("name"));
    if (weight.name.empty() || dot == 0 || !weights_.emplace(path, std::pair(weight.slot, name)).second) {
      fail<IoError>("the name of the weight ", quote(path), " is empty or taken");
    }
    program_.weights.push_back(weight);
    names_[name] = Operand::in(weight.slot);
  }

  void check_names() const {
    for (const Layer& layer : program_.layers) {
      if (weights_.contains(layer.path)) fail<IoError>(quote(layer.path), " is both a weight and a module");
    }
  }

  /// A decomposed program gives a buffer's new value at its end, when gradients may still need the old one.
  void keep_old_value(const std::string& path) {
    if (path.ends_with("running_mean") || path.ends_with("running_var") || path.ends_with("num_batches_tracked"))
      return;
    const auto& [slot, name] = weight_at(path);
    names_[name] = Operand::in(program_.slots++);
    program_.main.instructions.push_back({.op = c10::Dispatcher::singleton().findSchemaOrThrow("aten::clone", ""),
                                          .arguments = {Operand::in(slot), {}},
                                          .results = {names_[name].slot}});
  }

  const std::pair<Slot, std::string>& weight_at(const std::string& path) const {
    if (!weights_.contains(path)) fail<IoError>("it changes ", quote(path), ", which is not among its weights");
    return weights_.at(path);
  }

  Size read_size(const Json& given) const {
    const auto [tag, value] = variant(given);
    if (tag == "as_int") return {integer(value)};
    const Json& hint = value.at("hint");
    Size size{hint.is_null() ? 0 : integer(hint.at("as_int")), text(value.at("expr_str"))};
    if (!size.formula.starts_with("Symbol('")) return size;
    const std::string symbol = size.formula.substr(8, size.formula.find('\'', 8) - 8);
    const Json& ranges = archive_.model().at("range_constraints");
    if (!ranges.contains(symbol)) return size;
    const Json &least = ranges.at(symbol).at("min_val"), &most = ranges.at(symbol).at("max_val");
    // The exporter assumes 2 of any size, and Python too lets 0 and 1 pass.
    if (!least.is_null() && integer(least) > 2) size.least = integer(least);
    if (!most.is_null()) size.most = integer(most);
    return size;
  }

  Port read_port(const Leaf& leaf, Operand value, const Json& argument) const {
    Port port{.key = key_of(leaf), .value = std::move(value), .source = leaf.source};
    if (!argument.contains("as_tensor")) return port;
    const Json& meta = graph_.at("tensor_values").at(text(argument.at("as_tensor").at("name")));
    port.dtype = dtype_from(meta.at("dtype"));
    if (list(meta.at("sizes")).size() > kMostDims) fail<IoError>(quote_key(port.key), " has too many dimensions");
    for (const Json& size : list(meta.at("sizes"))) port.sizes.push_back(read_size(size));
    return port;
  }

  void read_inputs(const std::vector<const Json*>& arguments) {
    const Nesting nesting(module_, "in_spec");
    const Json &positional = Nesting::children(nesting.root()).at(0), &named = Nesting::children(nesting.root()).at(1);
    const Json& declared = module_.at("module_call_graph").at(0).at("signature").value("forward_arg_names", Json());
    std::vector<Leaf> leaves;
    std::vector<std::string> shapes;
    const auto walk = [&](const std::string& name, const Json& spec) {
      const auto shape = [&](std::size_t i) {
        const bool is_tensor = i < arguments.size() && arguments[i] != nullptr && arguments[i]->contains("as_tensor");
        return is_tensor ? "{0: torch.export.Dim.AUTO}" : "None";
      };
      shapes.push_back(quote(name) + ": " + nesting.walk(spec, {{name}, "L['" + name + "']"}, leaves, shape));
    };
    for (std::size_t i = 0; i < Nesting::children(positional).size(); ++i) {
      walk(declared.is_null() ? c10::str("arg_", i) : text(declared.at(i)), Nesting::children(positional)[i]);
    }
    const std::vector<std::string> keywords = nesting.names(named);
    for (std::size_t i = 0; i < keywords.size(); ++i) walk(keywords[i], Nesting::children(named)[i]);
    program_.dynamic_shapes = "dynamic_shapes={" + c10::Join(", ", shapes) + "}";
    if (leaves.size() != arguments.size()) fail<IoError>("its signature and its graph differ in their inputs");
    if (leaves.size() > kMostPorts) fail<IoError>("it has more than ", kMostPorts, " inputs");

    for (std::size_t i = 0; i < leaves.size(); ++i) {
      if (arguments[i] == nullptr) continue;
      program_.inputs.push_back(read_port(leaves[i], nodes_.define(*arguments[i], names_).at(0), *arguments[i]));
      const std::vector<Size>& sizes = program_.inputs.back().sizes;
      if (std::ranges::any_of(sizes, [](const Size& size) { return size.example < 0; })) {
        fail<IoError>(quote_key(program_.inputs.back().key), " has a negative size");
      }
      if (!batch_ && !sizes.empty()) batch_ = sizes[0];
    }
    if (!batch_) return;
    if (batch_->formula.empty()) program_.fixed_batch = batch_->example;
    batch_formulas_.insert(batch_->formula);
    // Two inputs that the program never joins have a symbol each.
    for (Port& input : program_.inputs) {
      find_batch(input);
      if (input.batch_dim >= 0 || input.sizes.empty() || input.sizes[0].example != batch_->example) continue;
      input.batch_dim = 0;
      if (input.sizes[0].formula.empty()) program_.fixed_batch = batch_->example;
      if (!input.sizes[0].formula.empty()) batch_formulas_.insert(input.sizes[0].formula);
    }
  }

  void find_batch(Port& port) const {
    if (!batch_) return;
    const auto found = std::ranges::find_if(port.sizes, [&](const Size& size) {
      // The exporter may leave a formula unsimplified, such as rows * length // length.
      const auto is_part = [&](const std::string& rows) {
        return rows.empty() ? size.formula.empty() : size.formula.find(rows) != std::string::npos;
      };
      return size.example == batch_->example && std::ranges::any_of(batch_formulas_, is_part);
    });
    if (found != port.sizes.end()) port.batch_dim = static_cast<int>(found - port.sizes.begin());
    port.has_merged_rows = port.batch_dim < 0 && !port.sizes.empty() && !batch_->formula.empty() &&
                           port.sizes[0].formula.starts_with("Mul(") &&
                           port.sizes[0].formula.find(batch_->formula) != std::string::npos;
  }

  void read_outputs(const Json::array_t& specs, const std::vector<Operand>& values) {
    const Nesting nesting(module_, "out_spec");
    std::vector<Leaf> leaves;
    nesting.walk(nesting.root(), {}, leaves, [](std::size_t) { return ""; });
    const auto is_result = [](const Json& spec) { return spec.contains("user_output"); };
    if (specs.size() != values.size() || std::ranges::count_if(specs, is_result) != std::ssize(leaves)) {
      fail<IoError>("its signature and its graph differ in their outputs");
    }
    if (leaves.size() > kMostPorts) fail<IoError>("it has more than ", kMostPorts, " outputs");
    auto leaf = leaves.begin();
    for (std::size_t i = 0; i < specs.size(); ++i) {
      const auto [sort, output] = variant(specs[i]);
      if (sort == "user_output") {
        const Leaf& place = *leaf++;
        if (!values[i].literal.isTensor() && !values[i].literal.isScalar()) continue;
        find_batch(program_.outputs.emplace_back(read_port(place, values[i], output.at("arg"))));
        program_.main.outputs.push_back(values[i]);
      } else if (sort == "buffer_mutation" || sort == "parameter_mutation") {
        const Slot target = weight_at(text(output.at(sort.substr(0, sort.find('_')) + "_name"))).first;
        program_.main.instructions.push_back(
            {.kind = Instruction::Kind::Store, .arguments = {Operand::in(target), values[i]}, .no_grad = true});
      } else if (sort != "user_input_mutation") {
        fail<IoError>("it has an output of the sort ", sort, "; export the forward pass alone");
      }
    }
  }

  static constexpr std::size_t kMostPorts = 2000;

  Archive& archive_;
  const Json& module_;
  const Json& graph_;
  Program& program_;
  NodeReader nodes_;
  Names names_;
  std::vector<at::Tensor> tensors_;
  std::unordered_map<const void*, Slot> slots_;
  std::map<std::string, std::pair<Slot, std::string>> weights_;  // by path: the slot, and the name in the graph
  std::optional<Size> batch_;                                    // the first size of the first input
  std::set<std::string> batch_formulas_;
};

}  // namespace

Loaded read_program(const std::filesystem::path& path) {
  try {
    Archive archive(path);
    const auto program = std::make_shared<Program>();
    program->file = path.filename().string();
    std::vector<at::Tensor> tensors = ProgramReader(archive, *program).read();
    follow_modes(*program);
    follow_values(*program);
    return {program, std::move(tensors)};
  } catch (const Error& error) {
    fail<IoError>(path.string(), ": ", error.what());
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();
    fail<IoError>(path.string(), ": it is damaged: ", message.substr(message.find("] ") + 2));
  } catch (const std::out_of_range&) {
    fail<IoError>(path.string(), ": it is damaged: a list is too short");
  } catch (const c10::Error& error) {
    fail<IoError>(path.string(), ": it is damaged: ", plain_message(error));
  }
}

}  // namespace tensordict::detail::pt2
