// The types that run a cell over a forest.

#include <tensordict/core/support/message.h>
#include <tensordict/models/config/pipeline/builder.h>
#include <tensordict/models/config/support/sizes.h>
#include <tensordict/models/modules/builtin.h>
#include <tensordict/models/modules/fields.h>
#include <tensordict/nn/fold.h>
#include <tensordict/nn/linear.h>
#include <tensordict/nn/sequential.h>

namespace tensordict::detail {
namespace {

// The child-sum Tree-LSTM of Tai, Socher and Manning (2015). Its cell is a sequence, so that the fold multiplies all
// inputs at once.

const Key kGates = "input_gates", kForget = "input_forget", kKept = "kept_memory";

/// The part of the gates that follows from a node's input.
class TreeLstmInput final : public TensorDictModule {
 public:
  TreeLstmInput(const Key& input, int64_t width, int64_t hidden)
      : TensorDictModule({input}, {kGates, kForget}),
        gates_(register_module("gates", std::make_shared<Linear>(width, size_of_parts(3, hidden)))),
        forget_(register_module("forget", std::make_shared<Linear>(width, hidden))) {}
  bool pure() const override { return true; }

 private:
  void compute(TensorDict& td) override {
    const at::Tensor x = td.get(in_keys()[0]);
    td.set(kGates, gates_->forward(x)).set(kForget, forget_->forward(x));
  }

  std::shared_ptr<Linear> gates_;  // input, output and update
  std::shared_ptr<Linear> forget_;
};

class TreeLstmState final : public TensorDictModule {
 public:
  TreeLstmState(const Key& h, const Key& c, int64_t hidden)
      : TensorDictModule({kGates}, {h, c}, {"children" / h, "children" / kKept}),
        gates_(register_module("gates",
                               std::make_shared<Linear>(hidden, size_of_parts(3, hidden), /*with_bias=*/false))) {}
  bool pure() const override { return true; }

 private:
  void compute(TensorDict& td) override {
    const bool has_children = td.contains(optional_keys()[0]);
    const at::Tensor own = td.get(kGates);
    const auto gates = (has_children ? own + gates_->forward(td.get(optional_keys()[0])) : own).chunk(3, -1);
    at::Tensor memory = gates[0].sigmoid() * gates[2].tanh();
    if (has_children) memory = memory + td.get(optional_keys()[1]);
    td.set(out_keys()[0], gates[1].sigmoid() * memory.tanh()).set(out_keys()[1], memory);
  }

  std::shared_ptr<Linear> gates_;
};

/// Passes on a child's `h`, with what its parent keeps of its memory.
class TreeLstmEdge final : public TensorDictModule {
 public:
  TreeLstmEdge(const Key& h, const Key& c, int64_t hidden)
      : TensorDictModule({h, c, "parent" / kForget}, {h, kKept}),
        forget_(register_module("forget", std::make_shared<Linear>(hidden, hidden, /*with_bias=*/false))) {}
  bool pure() const override { return true; }

 private:
  void compute(TensorDict& td) override {
    const at::Tensor gate = forget_->forward(td.get(in_keys()[0])) + td.get(in_keys()[2]);
    td.set(kKept, gate.sigmoid() * td.get(in_keys()[1]));
  }

  std::shared_ptr<Linear> forget_;
};

Fields tree_lstm_fields(int64_t& hidden) {
  return {Field("hidden_size", hidden, "The width of `h` and `c`.").at_least(1).required(),
          Field("input_size", "If given, it must agree.").otherwise("the input's width")};
}

ModulePtr build_tree_lstm(const ModuleConfig& config) {
  const Key input = expect_keys(config, "in_keys", config.in_keys(), {1}, "[input]")[0];
  const Keys out = expect_keys(config, "out_keys", config.out_keys(), {1, 2}, "[h] or [h, c]");
  const Key memory = out.size() > 1 ? out[1] : "cell_memory";
  const int64_t width = float_width(config, "input_size"), hidden = read_fields(config, tree_lstm_fields);
  const auto cell = std::make_shared<SequentialTensorDict>(
      std::vector<SequentialTensorDict::Step>{{"input", make_cloneable<TreeLstmInput>(input, width, hidden)},
                                              {"state", make_cloneable<TreeLstmState>(out[0], memory, hidden)}});
  return std::make_shared<FoldUp>(
      cell, FoldOptions{.edge = make_cloneable<TreeLstmEdge>(out[0], memory, hidden), .out_keys = out});
}

Fields fold_fields() {
  return {Field("cell", "Any module.").required(), Field("zeros",
                                                         "For a cell that requires what it is sent, the shape of the "
                                                         "zeros that it gets where nothing is: `{h: [64]}`.")
                                                       .otherwise("none")};
}

Fields fold_up_fields(FoldOptions& o) {
  return fold_fields() +
         Fields{Field("edge",
                      "A module that writes messages from a child's entries and outputs and, under `parent`, its "
                      "parent's entries.")
                    .otherwise("none"),
                Field("reduce", o.reduce, "How the children's messages become one.").choices("sum mean max")};
}

/// Builds the cell, which is shown the `zeros` under `sender`. Only the fold itself sees "parent" as a tensor.
ModulePtr build_fold_cell(const ModuleConfig& config, const Key& sender, FoldOptions& options) {
  Builder& builder = Builder::of(config);
  builder.require("parent", config);
  Specs specs = builder.specs();
  specs.erase(sender);
  const Config zeros = config.section("zeros");
  for (const std::string& name : zeros.fields()) {
    const Key key = Key::from_dotted(name);
    read_fields(zeros, {Field(name.c_str(), options.zeros[key], "").at_least(1)});
    specs[sender / key] = {options.zeros[key]};
  }
  builder.set_specs(std::move(specs));
  options.out_keys = config.get<Keys>("out_keys", {});
  return config.build(config.child("cell"));
}

ModulePtr build_fold_up(const ModuleConfig& config) {
  Builder& builder = Builder::of(config);
  const Specs entries = builder.specs();
  FoldOptions options = read_fields(config, fold_up_fields);
  const ModulePtr cell = build_fold_cell(config, "children", options);
  if (config.has("edge")) {
    Specs specs = builder.specs();
    std::erase_if(specs, [](const auto& spec) { return spec.first[0] == "parent" || spec.first[0] == "children"; });
    for (const auto& [key, spec] : Specs(specs)) specs["parent" / key] = entries.contains(key) ? entries.at(key) : spec;
    builder.set_specs(std::move(specs));
    options.edge = config.build(config.child("edge"));
  }
  return std::make_shared<FoldUp>(cell, std::move(options));
}

ModulePtr build_fold_down(const ModuleConfig& config) {
  FoldOptions options;
  const ModulePtr cell = build_fold_cell(config, "parent", options);
  return std::make_shared<FoldDown>(cell, std::move(options));
}

}  // namespace

void register_folds(Registry& registry) {
  registry.add_module("fold_up", build_fold_up,
                      {"Runs `cell` on every node of a [forest](folds.md), from the leaves up. Under `children` the "
                       "cell reads its children's outputs, or what `edge` writes from them. `out_keys` are those of "
                       "the cell's that are kept; by default, all.",
                       fold_up_fields,
                       "inputs: {x: {shape: [8]}, parent: {shape: [], dtype: int64}}\n"
                       "model:\n"
                       "  type: fold_up\n"
                       "  zeros: {h: [16]}\n"
                       "  reduce: max\n"
                       "  cell:\n"
                       "    type: sequential\n"
                       "    modules:\n"
                       "      - {type: concat, in_keys: [x, children.h], out_keys: [h]}\n"
                       "      - {type: mlp, in_keys: [h], hidden: [32], out_features: 16}"});
  registry.add_module(
      "fold_down", build_fold_down,
      {"Runs `cell` on every node of a [forest](folds.md), from the roots down. Under `parent` the cell reads its "
       "parent's outputs. `out_keys` are those of the cell's that are kept; by default, all.",
       fold_fields(),
       "inputs: {x: {shape: [8]}, parent: {shape: [], dtype: int64}}\n"
       "model:\n"
       "  type: fold_down\n"
       "  cell: {type: gru, in_keys: [x], state_keys: [parent.h], out_keys: [y, h], hidden_size: 16}"});
  registry.add_module("tree_lstm", build_tree_lstm,
                      {"The child-sum Tree-LSTM of Tai, Socher and Manning (2015), over a [forest](folds.md). "
                       "`in_keys` is each node's input, and `out_keys` its `h` and then, if it is wanted, its `c`.",
                       tree_lstm_fields,
                       "inputs: {x: {shape: [8]}, parent: {shape: [], dtype: int64}}\n"
                       "model: {type: tree_lstm, in_keys: [x], out_keys: [h], hidden_size: 16}"});
}

}  // namespace tensordict::detail
