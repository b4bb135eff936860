// Attention and recurrent layers.

#include <tensordict/nn/onnx/site.h>

#include <ATen/ATen.h>

namespace tensordict::detail::onnx {
namespace {

/// What is added to the scores: minus infinity for a key that the query does not see. Undefined if it sees all.
Value attention_bias(const Site& site) {
  const Value hidden = site.number(-kInfinity);
  Value bias;
  if (site.has("attn_mask")) {
    const Value mask = site["attn_mask"];
    bias = mask.dtype == at::kBool ? where(mask, site.number(0), hidden) : site.promoted("attn_mask");
  }
  if (!site.flag("is_causal")) return bias;
  const Value pairs = concat({shape_of(site["query"], -2, -1), shape_of(site["key"], -2, -1)});
  const Value later = op("Trilu", {expand(hidden, pairs), pairs.number(1)});
  return bias.defined() ? bias + later : later;
}

/// `result`, with zeros and not the softmax's NaN for a query whose `scores` are all minus infinity.
Value zero_if_blind(const Value& result, const Value& scores, int64_t axis) {
  return where(any_along(!equals(scores, -kInfinity), {axis}, true), result, result.number(0));
}

Value safe_softmax(const Site& site) {
  const int64_t axis = site.axis("dim");
  return zero_if_blind(op("Softmax", {site.promoted(0)}, {{"axis", axis}}), site.promoted(0), axis);
}

/// The keys or the values, with a head for each of the queries'.
Value for_each_query_head(const Site& site, const char* name) {
  const Value x = site.promoted(name);
  if (!site.flag("enable_gqa")) return x;
  const Value heads = shape_of(site["query"], -3, -2);
  return gather(x, -3, range(squeeze(heads, {0})) / (heads / shape_of(x, -3, -2)));
}

Value attend(const Site& site) {
  if (site.real("dropout_p") != 0) site.refuse("with dropout");
  const Value query = site.promoted("query");
  const Value scaled =
      site.has("scale") ? query * site.real("scale") : query / op("Sqrt", {shape_of(query, -1).to(query.dtype)});
  Axes order = axes_between(0, site.rank("key"));
  std::swap(order.back(), order[order.size() - 2]);
  const Value scores = op("MatMul", {scaled, transpose(for_each_query_head(site, "key"), order)});
  const Value bias = attention_bias(site);
  const Value shares = op("Softmax", {bias.defined() ? scores + bias : scores});
  const Value mixed = op("MatMul", {shares, for_each_query_head(site, "value")});
  return site.has("attn_mask") ? zero_if_blind(mixed, bias, -1) : mixed;
}

/// W, R and perhaps B of one layer. `weights` has the two or four of each direction, in PyTorch's order.
Values recurrent_weights(const Site& site, at::TensorList weights, const Axes& gate_order) {
  const std::size_t each = site.flag("has_biases") ? 4 : 2;
  const auto stacked = [&](std::size_t part) {
    std::vector<at::Tensor> directions;
    for (std::size_t i = part; i < weights.size(); i += each) {
      const at::Tensor gates = weights[i].cpu().unflatten(0, {std::ssize(gate_order), -1});
      directions.push_back(gates.index_select(0, at::tensor(gate_order, at::kLong)).flatten(0, 1));
    }
    return at::stack(directions).to(widened(site.result().scalar_type()));
  };
  return {site.constant(stacked(0)), site.constant(stacked(1)),
          each == 4 ? site.constant(at::cat({stacked(2), stacked(3)}, 1)) : Value()};
}

/// `states` are each [layers * directions, batch, hidden].
Values recur(const Site& site, const char* type, const Values& states, const Axes& gate_order, Attributes attributes) {
  if (site.has("batch_sizes")) site.refuse("on packed sequences");
  if (site.flag("train") && site.real("dropout") != 0) site.refuse("with dropout");
  const std::vector<at::Tensor> weights = site.constants("params");
  const int64_t layers = site.integer("num_layers");
  const int64_t directions = site.flag("bidirectional") ? 2 : 1;
  const int64_t per_layer = directions * (site.flag("has_biases") ? 4 : 2);
  if (std::ssize(weights) != layers * per_layer) site.refuse("with projections");
  const int64_t hidden = weights[1].size(1);
  attributes.emplace_back("hidden_size", hidden);
  attributes.emplace_back("direction", directions == 2 ? "bidirectional" : "forward");

  const auto swap_batch = [&](const Value& x) { return site.flag("batch_first") ? transpose(x, {1, 0, 2}) : x; };
  Value x = swap_batch(site.promoted(0));
  std::vector<Values> finals(states.size());
  for (int64_t layer = 0; layer < layers; ++layer) {
    Values inputs = recurrent_weights(site, at::TensorList(weights).slice(layer * per_layer, per_layer), gate_order);
    inputs.insert(inputs.begin(), x);
    inputs.emplace_back();  // the sequences' lengths
    for (const Value& state : states) {
      inputs.push_back(slice(widened(state), 0, x.ints(layer * directions), x.ints((layer + 1) * directions)));
    }
    const Values results = multiple_op(type, 1 + states.size(), inputs, attributes);
    // From [time, directions, batch, hidden].
    x = reshape(transpose(results[0], {0, 2, 1, 3}), concat({shape_of(x, 0, 2), x.ints(directions * hidden)}));
    for (std::size_t i = 0; i < states.size(); ++i) finals[i].push_back(results[i + 1]);
  }
  Values results{swap_batch(x)};
  for (const Values& parts : finals) results.push_back(concat(parts));
  return results;
}

}  // namespace

void add_sequences(Table& table) {
  table.add({"_safe_softmax"}, safe_softmax);
  table.add({"scaled_dot_product_attention"}, attend);
  // PyTorch's gates are input, forget, cell, output, and reset, update, new.
  // ONNX's are input, output, forget, cell, and update, reset, new.
  table.add({"lstm"}, [](const Site& site) { return recur(site, "LSTM", site.list("hx"), {0, 3, 1, 2}, {}); });
  table.add({"gru"},
            [](const Site& site) { return recur(site, "GRU", {site["hx"]}, {1, 0, 2}, {{"linear_before_reset", 1}}); });
}

}  // namespace tensordict::detail::onnx
