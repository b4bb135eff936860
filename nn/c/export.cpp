// Takes a module apart as `compile` does, and writes the steps and their constants as a source file and its header.

#include <tensordict/core/io/files.h>
#include <tensordict/core/support/dtype.h>
#include <tensordict/core/support/message.h>
#include <tensordict/nn/c/formulas.h>
#include <tensordict/nn/c/function.h>
#include <tensordict/nn/c/words.h>
#include <tensordict/nn/compile/sized.h>
#include <tensordict/nn/export_c.h>
#include <tensordict/nn/graph/record.h>
#include <tensordict/nn/support/module_access.h>

#include <ATen/TensorIndexing.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <fstream>

namespace tensordict {
namespace detail::c {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kBanner = "/* Written by tensordict-cpp's export. Changes will be lost at the next one.";

// Each step stays a function of its own, so that the time to compile and the stack grow only with the model.
constexpr std::string_view kPrelude = R"(
#include <math.h>

#ifdef __GNUC__
#define STEP static __attribute__((noinline))
#define INLINE static inline __attribute__((always_inline))
#else
#define STEP static
#define INLINE static inline
#endif

#if defined(__GNUC__) && (defined(__x86_64__) || defined(__aarch64__))
#define ALIGNED __attribute__((aligned(64)))
#else
#define ALIGNED
#endif

)";

/// Runs the steps that only rework constants, such as a convolution's weights, and keeps their results instead.
void fold_constants(PortableSteps& program, const std::vector<bool>& is_bound) {
  std::vector<int> writers(program.buffers.size());
  for (const PlanStep& step : program.steps) {
    for (const Use& use : step.uses) {
      if (use.writes) ++writers[use.buffer];
    }
  }
  std::vector<PlanStep> kept;
  for (PlanStep& step : program.steps) {
    bool folds = step.form && std::holds_alternative<Form::Elements>(step.form->what);
    int64_t growth = 0;
    for (const Use& use : step.uses) {
      if (use.buffer == kNoBuffer) continue;
      const Buffer& buffer = program.buffers[use.buffer];
      folds = folds && (use.writes ? writers[use.buffer] == 1 && !is_bound[use.buffer] : buffer.constant.defined());
      growth += use.writes ? buffer.bytes : -buffer.bytes;
    }
    if (!folds || growth > 0) {
      kept.push_back(std::move(step));
      continue;
    }
    std::vector<std::uintptr_t> addresses;
    for (const Use& use : step.uses) {
      if (use.writes) program.buffers[use.buffer].constant = at::zeros({program.buffers[use.buffer].bytes}, at::kByte);
      const void* start = use.buffer == kNoBuffer ? nullptr : program.buffers[use.buffer].constant.const_data_ptr();
      addresses.push_back(reinterpret_cast<std::uintptr_t>(start) + use.offset);
    }
    step.run(Addresses(addresses.data(), {}), step.rows);
  }
  program.steps = std::move(kept);
}

/// The steps that the outputs need, each of which has a form.
PortableSteps exportable_steps(const SizedTape& sized) {
  std::vector<bool> is_bound = sized.is_bound();
  PortableSteps program = make_portable_steps(sized.tape, is_bound);
  is_bound.resize(program.buffers.size());
  const auto is_draw = [&](const PlanStep& step) {
    return std::ranges::any_of(sized.tape.operations, [&](const Operation& operation) {
      return operation.is_random && operation.name() == step.name;
    });
  };
  // C has no random state for an unused draw to move.
  for (PlanStep& step : program.steps)
    step.is_ordered = step.is_ordered && !(step.is_fallback && std::ranges::any_of(step.uses, &Use::writes));
  program.steps = needed_steps(std::move(program.steps), is_bound);
  for (const PlanStep& step : program.steps) {
    if (step.form) continue;
    fail<Error>(*step.where, step.name, " cannot be exported as C: ",
                is_draw(step)                  ? "it draws random numbers; export a policy whose interaction is mode"
                : element_kernels() == nullptr ? "this build has few kernels, since it lacks Highway"
                                               : "it has no kernel for these arguments");
  }
  fold_constants(program, is_bound);
  return program;
}

/// The entries that a module reads or writes, as a struct.
struct Entries {
  template <class Leaf>
  Entries(const std::vector<Leaf>& leaves, std::vector<Operand> tensors) : operands(std::move(tensors)) {
    for (std::size_t i = 0; i < leaves.size(); ++i) {
      keys.push_back(leaves[i].key.str());
      if (!type_name(operands[i].dtype).empty()) continue;
      fail<TypeError>(quote(keys[i]), " cannot be exported as C: C99 has no ", dtype_name(operands[i].dtype));
    }
    fields = field_names(keys);
  }

  std::string declaration(const std::string& name, int64_t batch_dims) const {
    std::string text = "typedef struct {\n";
    for (std::size_t i = 0; i < keys.size(); ++i) {
      const Operand& operand = operands[i];
      text += c10::str("  ", type_name(operand.dtype), " ", fields[i], "[",
                       std::to_string(std::max<int64_t>(operand.numel(), 1)), "]; /* ", commented(quote(keys[i])),
                       " of shape ", at::IntArrayRef(operand.sizes).slice(batch_dims), " */\n");
    }
    return text + (keys.empty() ? "  char unused;\n} " : "} ") + name + ";\n\n";
  }

  std::vector<std::string> keys;
  std::vector<std::string> fields;
  std::vector<Operand> operands;
};

/// The steps as functions, and the calls of them.
struct Code {
  Code(const std::vector<PlanStep>& steps, Memory& memory) {
    std::unordered_map<std::string, std::string> names;  // Like layers share a function.
    std::string where;
    for (std::size_t now = 0; now < steps.size(); ++now) {
      const PlanStep& step = steps[now];
      Function function(memory, step, now);
      try {
        write_loops(function, *step.form);
      } catch (const TypeError& error) {
        fail<TypeError>(*step.where, step.name, " cannot be exported as C: ", error.what());
      }
      const auto [found, is_new] = names.try_emplace(function.definition(), "step_" + std::to_string(names.size()));
      const auto& [definition, name] = *found;
      if (is_new)
        functions +=
            c10::str("/* ", step.name, " */\nSTEP ", function.can_fail() ? "bool " : "void ", name, definition, "\n");
      if (std::exchange(where, *step.where) != *step.where) calls += "  /* " + commented(where) + "*/\n";
      calls += function.can_fail() ? "  if (!" + name + function.call() + ") goto refuse;\n"
                                   : "  " + name + function.call() + ";\n";
      can_fail = can_fail || function.can_fail();
      array_bytes = std::max(array_bytes, function.array_bytes());
    }
  }

  std::string functions;
  std::string calls;
  bool can_fail = false;
  int64_t array_bytes = 0;
};

std::string refusal(const Entries& outputs) {
  std::string text = "  return;\nrefuse:\n";
  for (std::size_t i = 0; i < outputs.fields.size(); ++i) {
    const at::ScalarType dtype = outputs.operands[i].dtype;
    const std::string value = at::isFloatingType(dtype) ? float_literal(NAN, dtype)
                              : dtype == at::kBool      ? "false"
                              : dtype == at::kByte      ? "255"
                                                        : "-1";
    text += c10::str("  for (long i = 0; i < ", std::to_string(outputs.operands[i].numel()), "; ++i) out->",
                     outputs.fields[i], "[i] = ", value, ";\n");
  }
  return text;
}

void write_constant(FileWriter& writer, std::size_t number, const at::Tensor& values) {
  constexpr int64_t kEachLine = 6;
  constexpr std::size_t kPiece = 1 << 20;
  std::string text = c10::str("static const ", type_name(values.scalar_type()), " weights_", std::to_string(number),
                              "[", std::to_string(values.numel()), "] ALIGNED = {");
  for (int64_t i = 0; i < values.numel(); ++i) {
    text.append(i % kEachLine == 0 ? "\n  " : " ").append(literal(values, i)).append(",");
    if (text.size() > kPiece) writer.write(std::exchange(text, {}));
  }
  writer.write(text + "\n};\n\n");
}

/// The caller named only the source, so a header of someone's own is not ours to replace.
void check_targets(const fs::path& source, const fs::path& header) {
  std::error_code ignored;
  if (fs::is_directory(source, ignored)) fail<IoError>("cannot write ", source.string(), ": it is a folder");
  if (!fs::exists(header, ignored)) return;
  std::string start(kBanner.size(), ' ');
  if (fs::is_regular_file(header, ignored)) std::ifstream(header).read(start.data(), std::ssize(start));
  if (start == kBanner) return;
  fail<IoError>("cannot write ", header.string(),
                ": it exists, and is no export's header; move it or choose another name");
}

/// C has no escapes for the name of an included file.
bool can_be_included(const std::string& file) {
  return std::ranges::none_of(file, [](char letter) {
    return letter < ' ' || letter > '~' || std::string_view("\"'\\?").find(letter) != std::string_view::npos;
  });
}

CFootprint write_files(const Graph& graph, const SizedTape& sized, const fs::path& path) {
  const Entries inputs(graph.inputs, sized.inputs), outputs(graph.outputs, sized.outputs);
  const PortableSteps program = exportable_steps(sized);
  std::unordered_map<BufferId, std::string> named;
  for (const auto& [entries, pointer] : {std::pair(&inputs, "in->"), {&outputs, "out->"}}) {
    for (std::size_t i = 0; i < entries->fields.size(); ++i)
      named[entries->operands[i].buffer] = pointer + entries->fields[i];
  }
  Memory memory(program, std::move(named));
  for (const Entries* entries : {&inputs, &outputs}) {
    for (const Operand& operand : entries->operands) memory.address(operand, 0);  // which settles its dtype
  }
  const Code code(program.steps, memory);
  CFootprint footprint{.stack_bytes = memory.array_bytes() + code.array_bytes};
  for (const at::Tensor& constant : memory.constants())
    footprint.weight_bytes += static_cast<int64_t>(constant.nbytes());

  const std::string name = identifier(path.stem().string() + '_'), guard = "TENSORDICT_EXPORT_" + name + 'H';
  const std::string signature = c10::str("void ", name, "run(const ", name, "input* in, ", name, "output* out)");
  const std::string header_text = c10::str(
      kBanner, "\n *\n * Weights: ", std::to_string(footprint.weight_bytes),
      " bytes, all const.\n * Stack: ", std::to_string(footprint.stack_bytes),
      " bytes of arrays, and what the compiler adds for a few calls.\n */\n#ifndef ", guard, "\n#define ", guard,
      "\n\n#include <stdbool.h>\n#include <stdint.h>\n\n#ifdef __cplusplus\nextern \"C\" {\n#endif\n\n",
      "/* Each array holds one row of its entry, with the last dimension running fastest. */\n",
      inputs.declaration(name + "input", graph.batch_dims), outputs.declaration(name + "output", graph.batch_dims),
      "/* It keeps no state, so threads may call it at once. The two structs must not overlap.",
      code.can_fail
          ? "\n * For an input that the model refuses, such as an index out of range, it gives NaN, -1 and false."
          : "",
      " */\n", signature, ";\n\n#ifdef __cplusplus\n}\n#endif\n\n#endif\n");

  const fs::path header_path = fs::path(path).replace_extension(".h");
  const std::string header_name = header_path.filename().string();
  check_targets(path, header_path);
  Scratch source(path, Scratch::Sort::File), header(header_path, Scratch::Sort::File);
  FileWriter header_writer(header.path(), header_path), writer(source.path(), path);
  header_writer.write(header_text);
  header_writer.finish();
  writer.write(can_be_included(header_name) ? c10::str(kBanner, " */\n#include \"", header_name, "\"\n") : header_text);
  writer.write(kPrelude);
  for (std::size_t i = 0; i < memory.constants().size(); ++i) write_constant(writer, i, memory.constants()[i]);
  writer.write(c10::str(helpers_of(code.functions), code.functions, signature, " {\n", memory.arrays(),
                        "  (void)in;\n  (void)out;\n", code.calls, code.can_fail ? refusal(outputs) : "", "}\n"));
  writer.finish();
  header.publish();
  source.publish();
  return footprint;
}

}  // namespace
}  // namespace detail::c

CFootprint export_c(TensorDictModule& module, const TensorDict& example, const std::filesystem::path& path) {
  using namespace detail;
  if (path.extension() != ".c") fail<IoError>("export_c: the file's name must end in .c, got ", path.string());
  const c10::InferenceMode ordinary(false);
  const at::NoGradGuard no_grad;
  const std::vector<at::indexing::TensorIndex> first(example.dim(), at::indexing::Slice(0, 1));
  const TensorDict row = example.dim() > 0 ? example.index(first) : example;
  const auto graph = std::make_shared<const Graph>(record(module, row));
  if (graph->outputs.empty()) fail<Error>(ModuleAccess::label(module), " writes no tensor, so it cannot be exported");
  std::vector<at::Tensor> inputs;
  for (const Graph::Input& input : graph->inputs) inputs.push_back(row.get(input.key).detach());
  const Snapshot snapshot(graph);
  return c::write_files(*graph, tape_at(*graph, snapshot, inputs, graph->example_sizes()), path);
}

}  // namespace tensordict
