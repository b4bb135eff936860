// Chooses the sizes at which to trace a module, and checks the graph that comes of them.

#include <tensordict/core/support/message.h>
#include <tensordict/nn/graph/merge.h>
#include <tensordict/nn/graph/record.h>
#include <tensordict/nn/support/module_access.h>
#include <tensordict/nn/support/scopes.h>

#include <ATen/ATen.h>

#include <algorithm>
#include <bit>
#include <list>
#include <numeric>

namespace tensordict::detail {
namespace {

/// A dimension that may vary. It is traced at two sizes above 1, since a size of 1 broadcasts and has any stride.
struct Axis {
  Symbol symbol;
  int64_t dim;
  Keys keys;  ///< The inputs that have it; none for a dimension of the batch.
  int64_t base;
  int64_t other;
};
using Sizes = std::vector<int64_t>;

std::vector<at::Tensor> leaves_of(const Graph& graph, const TensorDict& td) {
  std::vector<at::Tensor> leaves;
  leaves.reserve(graph.inputs.size());
  for (const Graph::Input& input : graph.inputs) leaves.push_back(td.get(input.key));
  return leaves;
}

bool agree(const at::Tensor& a, const at::Tensor& b) {
  if (a.sizes() != b.sizes() || a.dtype() != b.dtype()) return false;
  if (!a.is_floating_point()) return a.equal(b);
  const double tolerance = a.element_size() < 4 ? 2e-2 : 1e-4;
  const double scale = a.numel() > 0 ? a.nan_to_num(0, 0, 0).abs().max().item<double>() : 0;
  return b.allclose(a, tolerance, tolerance * scale, /*equal_nan=*/true);
}

/// `td`, which lies under `outer`, with the positions `picks` of the inputs that have `axis`. A nested tensordict such
/// as a path has that dimension in its batch size, so this throws unless all of its entries have the axis.
TensorDict pick_positions(const TensorDict& td, const Axis& axis, const at::Tensor& picks,
                          const std::optional<Key>& outer = {}) {
  std::vector<Item> items = td.items();
  at::DimVector batch_size(td.batch_size());
  for (Item& item : items) {
    const Key key = outer ? *outer / item.key : item.key;
    if (std::ranges::none_of(axis.keys, [&](const Key& input) { return input.starts_with(key); })) continue;
    item.value = item.value.is_tensor() ? Value(item.value.tensor().index_select(axis.dim, picks))
                                        : Value(pick_positions(item.value.tensordict(), axis, picks, key));
    if (td.dim() > axis.dim) batch_size[axis.dim] = picks.numel();
  }
  return {items, batch_size, td.device()};
}

/// Whether `graph`, on `inputs` at `sizes`, gives the outputs of `traced`, whose batch may have another shape.
bool reproduces(const Graph& graph, const TensorDict& inputs, c10::ArrayRef<int64_t> sizes, const Trace& traced,
                at::IntArrayRef batch_size) {
  std::list<KeepRandomState> random_states;
  for (const at::Generator& generator : graph.generators()) random_states.emplace_back(generator);
  try {
    const std::vector<at::Tensor> values = evaluate(graph, leaves_of(graph, inputs), sizes, /*keep_all=*/false);
    return std::ranges::equal(graph.outputs, traced.outputs,
                              [&](const Graph::Output& output, const at::Tensor& wanted) {
                                at::DimVector shape(batch_size);
                                const at::IntArrayRef found = values[output.value].sizes();
                                if (std::ssize(found) < inputs.dim()) return false;
                                shape.append(found.begin() + inputs.dim(), found.end());
                                return agree(wanted, values[output.value].reshape(shape));
                              });
  } catch (const std::exception&) {
    return false;
  }
}

class Prober {
 public:
  Prober(TensorDictModule& module, TensorDict example) : module_(module), example_(std::move(example)) {}

  Graph record() {
    throw_fault(trace(module_, example_));
    find_batch_axes();
    const std::size_t batch_axes = axes_.size();
    find_lengths();
    if (axes_.size() > batch_axes) {
      try {
        return fit_and_check();
      } catch (const Error&) {
        axes_.erase(axes_.begin() + static_cast<int64_t>(batch_axes),
                    axes_.end());  // It holds at the example's lengths.
      }
    }
    return fit_and_check();
  }

 private:
  static void throw_fault(const Trace& traced) {
    if (!traced.fault.empty()) fail<Error>(traced.fault);
  }

  /// The example with its rows and positions repeated, which are values that the module takes.
  TensorDict resized(const Sizes& sizes) const {
    TensorDict td = example_.copy();
    for (std::size_t i = 0; i < axes_.size(); ++i) {
      const Axis& axis = axes_[i];
      const at::Tensor picks = at::arange(sizes[i]).remainder(axis.symbol.example);
      if (!axis.keys.empty()) {
        td = pick_positions(td, axis, picks);
        continue;
      }
      std::vector<at::indexing::TensorIndex> index(axis.dim, at::indexing::Slice());
      index.emplace_back(picks);
      td = td.index(index);
    }
    return td;
  }

  Sizes base_sizes() const {
    Sizes sizes(axes_.size());
    std::ranges::transform(axes_, sizes.begin(), &Axis::base);
    return sizes;
  }

  Sizes with(std::size_t axis, int64_t size) const {
    Sizes sizes = base_sizes();
    sizes[axis] = size;
    return sizes;
  }

  /// Empty if the module refuses the inputs, as it may any that the caller did not give.
  std::optional<Trace> try_trace(const std::function<TensorDict()>& inputs) const {
    try {
      return trace(module_, inputs());
    } catch (const std::exception&) {
      return std::nullopt;
    }
  }

  bool takes(const Sizes& sizes) const {
    return try_trace([&] { return resized(sizes); }).has_value();
  }

  void find_batch_axes() {
    for (int64_t dim = 0; dim < example_.dim(); ++dim) {
      axes_.push_back({{dim == 0 ? "batch" : c10::str("batch_", dim), example_.size(dim), true}, dim, {}, 2, 5});
    }
    for (std::size_t i = 0; i < axes_.size(); ++i) {
      if (!takes(base_sizes()) || !takes(with(i, axes_[i].other))) axes_.clear();
    }
  }

  bool try_length(const Keys& keys, int64_t length) {
    constexpr int64_t kShort = 16;
    for (const int64_t base : {std::clamp<int64_t>(length, 2, kShort), length}) {
      const int64_t other = base > 2 ? (base + 1) / 2 : 3;
      axes_.push_back({{keys[0].str() + "_length", length}, example_.dim(), keys, base, other});
      if (takes(with(axes_.size() - 1, other)) && takes(base_sizes())) return true;
      axes_.pop_back();
      if (length <= kShort) break;
    }
    return false;
  }

  /// A sequence is the first dimension after the batch of tokens, masks or vectors, if the module lets it vary. Inputs
  /// share a length only if they must, so the smallest group that can change it is looked for.
  void find_lengths() {
    constexpr std::size_t kMostPartners = 5;
    const int64_t dim = example_.dim();
    Keys open = example_.keys(Scope::Leaves);
    std::erase_if(open,
                  [&](const Key& key) { return example_.get(key).dim() == dim || example_.get(key).numel() == 0; });
    for (const Key& first : Keys(open)) {
      const at::Tensor tensor = example_.get(first);
      if ((tensor.is_floating_point() && tensor.dim() == dim + 1) || std::erase(open, first) == 0) continue;
      Keys partners = open;
      std::erase_if(partners, [&](const Key& key) { return example_.get(key).size(dim) != tensor.size(dim); });
      std::vector<unsigned> groups(1U << std::min(partners.size(), kMostPartners));
      std::iota(groups.begin(), groups.end(), 0U);
      std::ranges::stable_sort(groups, {}, [](unsigned group) { return std::popcount(group); });
      for (const unsigned group : groups) {
        Keys keys{first};
        for (std::size_t i = 0; i < partners.size(); ++i) {
          if (((group >> std::min(i, kMostPartners - 1)) & 1U) != 0) keys.push_back(partners[i]);
        }
        if (!try_length(keys, tensor.size(dim))) continue;
        for (const Key& key : keys) std::erase(open, key);
        break;
      }
    }
  }

  /// Other values, near enough to the example's to be of their kind.
  TensorDict disturbed(const TensorDict& td) {
    return td.apply([&](const at::Tensor& leaf) {
      if (!leaf.is_floating_point()) return leaf;
      return leaf * (at::rand(leaf.sizes(), noise_, leaf.options()) + 0.5) +
             at::rand(leaf.sizes(), noise_, leaf.options());
    });
  }

  void check(const Graph& graph, const Sizes& sizes) {
    TensorDict inputs = disturbed(resized(sizes));
    std::optional<Trace> traced = try_trace([&] { return inputs; });
    if (!traced) traced = try_trace([&] { return inputs = resized(sizes); });
    if (!traced) return;
    throw_fault(*traced);
    if (reproduces(graph, inputs, sizes, *traced, inputs.batch_size())) return;
    fail<Error>(find_departure(graph, sizes, *traced).value_or(ModuleAccess::label(module_) + ": "),
                "its recording gives another result for a batch of ", inputs.batch_size(),
                "; it branches on a size, keeps state, or computes outside ATen");
  }

  bool flattens(const Graph& graph) {
    if (example_.dim() != 1 || axes_.empty() || !axes_[0].keys.empty()) return false;
    for (const Sizes& shape : {Sizes{}, Sizes{2, 3}}) {
      const Sizes sizes = with(0, c10::multiply_integers(shape));
      const TensorDict rows = disturbed(resized(sizes));
      const std::optional<Trace> traced = try_trace([&] { return rows.reshape(shape); });
      if (traced && !reproduces(graph, rows, sizes, *traced, shape)) return false;
    }
    return true;
  }

  Graph fit_and_check() {
    std::vector<Probe> probes;
    std::vector<Symbol> symbols;
    const auto probe = [&](const Sizes& sizes) {
      probes.push_back({sizes, trace(module_, resized(sizes))});
      throw_fault(probes.back().trace);
      probes.back().trace.outputs.clear();
    };
    probe(base_sizes());
    for (std::size_t i = 0; i < axes_.size(); ++i) {
      probe(with(i, axes_[i].other));
      symbols.emplace_back(axes_[i].symbol).traced = axes_[i].base;
    }
    if (axes_.empty()) probe({});  // Two calls tell what lasts from what is made anew.
    Graph graph = merge(probes, std::move(symbols));
    graph.batch_dims = example_.dim();

    check(graph, graph.example_sizes());
    for (std::size_t i = 0; i < axes_.size(); ++i) {
      // As large as is cheap, to find a branch on the size.
      constexpr int64_t kCheapElements = 1 << 20;
      const int64_t cheap = kCheapElements / (probes[0].trace.elements + 1) * axes_[i].base;
      const int64_t large = std::clamp<int64_t>(cheap, axes_[i].base + 1, axes_[i].keys.empty() ? 4099 : 67);
      for (const int64_t size : {int64_t{1}, axes_[i].base + 1, large}) check(graph, with(i, size));
    }
    graph.flattens = flattens(graph);
    prune(graph);
    return graph;
  }

  TensorDictModule& module_;
  TensorDict example_;
  std::vector<Axis> axes_;
  at::Generator noise_ = at::detail::createCPUGenerator(0);
};

}  // namespace

void check_recording(TensorDictModule& module, const Graph& graph, const TensorDict& inputs,
                     c10::ArrayRef<int64_t> sizes) {
  const Evaluating evaluating(module);
  const Trace traced = trace(module, inputs);
  if (!traced.fault.empty()) fail<Error>(traced.fault);
  Graph whole;
  whole.calls = graph.all_calls;
  const std::optional<std::string> departure = find_departure(whole, sizes, traced);
  // At a size of 1, ATen's own calls differ: anything is contiguous, for one.
  const bool may_depart = std::ranges::any_of(sizes, [](int64_t size) { return size <= 1; });
  const bool has_same_outputs =
      std::ranges::equal(graph.outputs, traced.graph.outputs, {}, &Graph::Output::value, &Graph::Output::value);
  if ((may_depart || (!departure && has_same_outputs)) && reproduces(graph, inputs, sizes, traced, inputs.batch_size()))
    return;
  fail<Error>(departure.value_or(ModuleAccess::label(module) + ": "), "for a batch of ", inputs.batch_size(),
              " it now does something else than was recorded: it branches on a size, or uses a number that it read ",
              "from a weight; compile again, with an example of this size");
}

Graph record(TensorDictModule& module, const TensorDict& example) {
  Keys present;
  for (const Keys* keys : {&module.in_keys(), &module.optional_keys()}) {
    std::ranges::copy_if(*keys, std::back_inserter(present), [&](const Key& key) { return example.contains(key); });
  }
  if (example.numel() == 0)
    fail<ShapeError>("the example has the batch size ", example.batch_size(), ", and so no rows");
  const TensorDict inputs = example.select(present).detach().to_tensordict();
  for (const Item& item : inputs.items(Scope::Leaves)) {
    if (item.value.is_texts())
      fail<TypeError>("the module reads the texts ", quote_key(item.key), ", and only tensors are recorded");
    if (item.value.tensor().is_cpu()) continue;
    fail<TypeError>("the example's ", quote_key(item.key), " is on ", item.value.tensor().device(),
                    ", but a module is recorded on the CPU; move both there");
  }
  const Evaluating evaluating(module);
  return Prober(module, inputs).record();
}

}  // namespace tensordict::detail
