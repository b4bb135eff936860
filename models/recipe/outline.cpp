#include <tensordict/models/config/support/dot.h>
#include <tensordict/models/config/support/table.h>
#include <tensordict/models/recipe/assembler.h>

#include <algorithm>
#include <set>
#include <span>

namespace tensordict::detail {
namespace {

/// The families directly inside one. Copies that all look alike are shown as the first of them.
struct Inside {
  std::vector<StepFamily> shown;
  std::size_t times = 1;
};

Inside inside(StepFamily family) {
  std::vector<StepFamily> all = split_families(family.subspan(1));
  const auto alike = [&](StepFamily copy) {
    return copy[0].inputs == all[0][0].inputs && copy[0].outputs == all[0][0].outputs;
  };
  if (!family[0].is_repeat || !std::ranges::all_of(all, alike)) return {all};
  return {{all[0]}, all.size()};
}

int64_t parameter_count(const TensorDictModule& module) {
  int64_t count = 0;
  for (const at::Tensor& weight : module.parameters()) count += weight.numel();
  return count;
}

std::string with_commas(int64_t number) {
  std::string text = std::to_string(number);
  for (std::size_t at = text.size(); at > 3; at -= 3) text.insert(at - 3, 1, ',');
  return text;
}

std::string count_parameters(int64_t count) { return with_commas(count) + (count == 1 ? " parameter" : " parameters"); }

std::string show(const std::pair<Key, Spec>& entry) { return entry.first.str() + " " + describe(entry.second); }

void add_rows(StepFamily family, std::vector<TableRow>& rows) {
  const BuiltStep& step = family[0];
  const Inside inner = inside(family);
  const int64_t count = parameter_count(*step.module);
  const std::size_t first = rows.size();
  rows.push_back({std::string(2 * static_cast<std::size_t>(step.depth), ' ') + step.name,
                  step.is_repeat ? "repeat " + std::to_string(std::max(inner.times, inner.shown.size())) : step.type,
                  count == 0 ? "" : with_commas(count), "", ""});
  if (!step.is_sequence) {
    // One key a line keeps the table narrow.
    rows.resize(first + std::max({std::size_t{1}, step.inputs.size(), step.outputs.size()}),
                TableRow(rows.back().size()));
    for (std::size_t i = 0; i < step.inputs.size(); ++i) rows[first + i][3] = show(step.inputs[i]);
    for (std::size_t i = 0; i < step.outputs.size(); ++i) rows[first + i][4] = show(step.outputs[i]);
  }
  for (const StepFamily part : inner.shown) add_rows(part, rows);
}

class Drawing {
 public:
  std::string draw(const Specs& inputs, std::span<const BuiltStep> steps) {
    for (const auto& entry : inputs) {
      latest_.insert_or_assign(entry.first, Source{add_entry(entry), entry.second, true});
    }
    for (const StepFamily family : split_families(steps)) add_family(family);
    for (const auto& [key, source] : latest_) {
      if (!source.is_input && !read_.contains({source.node, key})) edges_[{source.node, add_entry({key, source.spec})}];
    }
    for (const auto& [ends, labels] : edges_) {
      body_ += "  n" + std::to_string(ends.first) + " -> n" + std::to_string(ends.second) +
               (labels.empty() ? "" : " [label=" + dot_text(labels) + "]") + ";\n";
    }
    return R"(digraph pipeline {
  graph [fontname="Helvetica", fontsize=11, fontcolor="#555555", color="#bbbbbb", style=rounded, labeljust=l,
         ranksep=0.25];
  node [fontname="Helvetica", fontsize=11, shape=box, style="rounded,filled", color="#4c78a8", fillcolor="#e8f0f9"];
  edge [fontname="Helvetica", fontsize=10, fontcolor="#444444", color="#888888", arrowsize=0.7];
)" + body_ +
           "}\n";
  }

 private:
  struct Source {
    int node;
    Spec spec;
    bool is_input = false;
  };
  using Sources = std::map<Key, Source>;

  int add_node(const std::vector<std::string>& lines, const std::string& style) {
    body_ += "  n" + std::to_string(nodes_) + " [label=" + dot_text(lines) + style + "];\n";
    return nodes_++;
  }

  int add_entry(const std::pair<Key, Spec>& entry) {
    return add_node({show(entry)}, R"(, shape=ellipse, color="#888888", fillcolor="#f4f4f4")");
  }

  void connect(const Key& key, const Sources& sources, int node) {
    const Source& source = sources.at(key);
    std::vector<std::string>& labels = edges_[{source.node, node}];
    if (!source.is_input) labels.push_back("  " + show({key, source.spec}));
    read_.emplace(source.node, key);
  }

  static bool is_named(const BuiltStep& step) {
    return step.name != step.type && step.name != "module" &&
           step.name.find_first_not_of("0123456789") != std::string::npos;
  }

  int add_step(const BuiltStep& step, const std::vector<std::string>& lines) {
    return add_node(lines, step.is_loss ? R"(, color="#e08a2e", fillcolor="#fdf0e0")" : "");
  }

  void add_leaf(const BuiltStep& step, const std::string& times) {
    std::vector<std::string> lines{(is_named(step) ? step.name + ": " : "") + step.type + times};
    if (const int64_t count = parameter_count(*step.module); count > 0) lines.push_back(count_parameters(count));
    const int node = add_step(step, lines);
    for (const auto& entry : step.inputs) connect(entry.first, latest_, node);
    set_outputs(step, node);
  }

  void add_family(StepFamily family) {
    const BuiltStep& step = family[0];
    const Inside inner = inside(family);
    const std::string times = inner.times > 1 ? " × " + std::to_string(inner.times) : "";
    if (inner.shown.empty() || (inner.times > 1 && inner.shown[0].size() == 1)) {
      add_leaf(step, times);
      return;
    }
    const bool framed = step.is_repeat || (step.depth > 0 && is_named(step));
    if (framed) {
      body_ += "  subgraph cluster" + std::to_string(frames_++) +
               " {\n  label=" + dot_text({(is_named(step) ? step.name : step.type) + times}) + ";\n";
    }
    const Sources before = latest_;
    std::vector<Sources> results;
    for (const StepFamily part : inner.shown) {
      add_family(part);
      Sources& written = results.emplace_back();
      for (const auto& entry : part[0].outputs) written.insert(*latest_.find(entry.first));
    }
    if (!step.is_sequence) add_join(step, before, results);
    if (framed) body_ += "  }\n";
  }

  /// A step with others inside takes what they leave, and its own inputs too, as a residual does. A sum of losses
  /// only hands its inputs on.
  void add_join(const BuiltStep& step, const Sources& before, const std::vector<Sources>& results) {
    const int node = add_step(step, {step.type});
    for (const auto& entry : step.inputs) {
      if (!step.is_loss) connect(entry.first, before, node);
    }
    for (const Sources& written : results) {
      for (const auto& [key, source] : written) {
        if (!read_.contains({source.node, key})) connect(key, written, node);
      }
    }
    latest_ = before;
    set_outputs(step, node);
  }

  void set_outputs(const BuiltStep& step, int node) {
    for (const auto& [key, spec] : step.outputs) latest_.insert_or_assign(key, Source{node, spec});
  }

  Sources latest_;  // who wrote each key last
  std::set<std::pair<int, Key>> read_;
  std::map<std::pair<int, int>, std::vector<std::string>> edges_;
  std::string body_;
  int nodes_ = 0;
  int frames_ = 0;
};

}  // namespace

std::string outline_table(std::span<const BuiltStep> steps) {
  std::vector<TableRow> rows{{"step", "type", "parameters", "reads", "writes"}};
  for (const StepFamily family : split_families(steps)) add_rows(family, rows);
  return format_table(rows, "<<><<") + "\n" + count_parameters(parameter_count(*steps[0].module)) +
         ". Shapes leave the batch out.\n";
}

std::string outline_dot(const Specs& inputs, std::span<const BuiltStep> steps) { return Drawing().draw(inputs, steps); }

}  // namespace tensordict::detail
