#include <tensordict/core/support/message.h>
#include <tensordict/models/config/field_access.h>
#include <tensordict/models/config/support/sizes.h>
#include <tensordict/models/modules/layers/features.h>

#include <ATen/autocast_mode.h>

namespace tensordict::detail {
namespace {

struct RecurrentOptions {
  bool lstm = false;
  bool sequence = false;  // whether the input has a time dimension
  int64_t input_size = 0;
  int64_t hidden_size = 0;
  int64_t num_layers = 1;
};

/// A GRU or an LSTM. The state comes from the in keys after the first, or from the optional keys.
class Recurrent : public TensorDictModule {
 public:
  Recurrent(const Keys& in_keys, Keys out_keys, const Keys& optional_keys, const RecurrentOptions& options)
      : TensorDictModule(in_keys, std::move(out_keys), optional_keys),
        options_(options),
        state_keys_(in_keys.size() > 1 ? Keys(in_keys.begin() + 1, in_keys.end()) : optional_keys) {
    const int64_t hidden = options.hidden_size;
    const int64_t gates = size_of_parts(options.lstm ? 4 : 3, hidden);
    for (int64_t layer = 0; layer < options.num_layers; ++layer) {
      const auto add = [&](const char* name, at::IntArrayRef shape) {
        weights_.push_back(register_parameter(c10::str(name, layer), uniform_weight(shape, hidden)));
      };
      add("weight_ih_l", {gates, layer == 0 ? options.input_size : hidden});
      add("weight_hh_l", {gates, hidden});
      add("bias_ih_l", {gates});
      add("bias_hh_l", {gates});
    }
  }
  bool pure() const override { return true; }

 private:
  using State = std::vector<at::Tensor>;  // each [rows, layers, hidden]

  void compute(TensorDict& td) override {
    // Under autocast, cuDNN runs these layers in float16 whichever dtype was asked for, and unscaled gradients vanish.
    const bool widened = weights_[0].is_cuda() && at::autocast::is_autocast_enabled(at::kCUDA);
    const c10::impl::ExcludeDispatchKeyGuard full_precision(c10::DispatchKey::AutocastCUDA);
    const auto read = [&](const Key& key) { return widened ? td.get(key).to(weights_[0].dtype()) : td.get(key); };
    const at::Tensor input = read(in_keys()[0]);
    const int64_t leading = input.dim() - (options_.sequence ? 2 : 1);
    // LibTorch's fused kernels do not check the width.
    if (leading < 0 || input.size(-1) != options_.input_size) {
      fail<ShapeError>(quote_key(in_keys()[0]), " has shape ", input.sizes(), ", expected [..., ",
                       options_.sequence ? "time, " : "", options_.input_size, "]");
    }
    at::DimVector state_shape(input.sizes().slice(0, leading));
    state_shape.append({options_.num_layers, options_.hidden_size});

    const auto as_rows = [&](const at::Tensor& x) { return leading == 1 ? x : x.unsqueeze(0).flatten(0, leading); };
    State state;
    for (std::size_t i = 0; i < (options_.lstm ? 2U : 1U); ++i) {
      const bool given = i < state_keys_.size() && td.contains(state_keys_[i]);
      const at::Tensor part = given ? read(state_keys_[i]) : input.new_zeros(state_shape);
      if (part.sizes() != at::IntArrayRef(state_shape)) {
        fail<ShapeError>(quote_key(state_keys_[i]), " has shape ", part.sizes(), ", expected ",
                         at::IntArrayRef(state_shape), ": the batch, layers and hidden size");
      }
      state.push_back(as_rows(part));
    }

    const at::Tensor y = options_.sequence ? run_sequence(as_rows(input), state) : run_step(as_rows(input), state);
    at::DimVector shape(input.sizes());
    shape.back() = options_.hidden_size;
    td.set(out_keys()[0], leading == 1 ? y : y.reshape(shape));
    for (std::size_t i = 1; i < out_keys().size(); ++i) {
      td.set(out_keys()[i], leading == 1 ? state[i - 1] : state[i - 1].reshape(state_shape));
    }
  }

  /// `rows` is [rows, time, input].
  at::Tensor run_sequence(const at::Tensor& rows, State& state) const {
    for (at::Tensor& part : state) part = part.transpose(0, 1).contiguous();
    at::Tensor y;
    const bool keep_for_backward = at::GradMode::is_enabled();
    if (options_.lstm) {
      std::tie(y, state[0], state[1]) = at::lstm(rows, state, weights_, /*has_biases=*/true, options_.num_layers, 0.0,
                                                 keep_for_backward, /*bidirectional=*/false, /*batch_first=*/true);
    } else {
      std::tie(y, state[0]) = at::gru(rows, state[0], weights_, /*has_biases=*/true, options_.num_layers, 0.0,
                                      keep_for_backward, /*bidirectional=*/false, /*batch_first=*/true);
    }
    for (at::Tensor& part : state) part = part.transpose(0, 1).contiguous();
    return y;
  }

  /// `x` is [rows, input]. The cells are several times faster than a sequence of one, which repacks its weights.
  at::Tensor run_step(at::Tensor x, State& state) const {
    std::vector<std::vector<at::Tensor>> layers(state.size());
    for (int64_t layer = 0; layer < options_.num_layers; ++layer) {
      const at::Tensor* w = &weights_[4 * layer];
      const at::Tensor h = state[0].select(1, layer);
      if (options_.lstm) {
        std::tie(x, layers[1].emplace_back()) =
            at::lstm_cell(x, {h, state[1].select(1, layer)}, w[0], w[1], w[2], w[3]);
      } else {
        x = at::gru_cell(x, h, w[0], w[1], w[2], w[3]);
      }
      layers[0].push_back(x);
    }
    // The state does not share the output's memory, which a later step may change in place.
    state[0] = at::stack(layers[0], 1);
    if (options_.lstm) state[1] = options_.num_layers == 1 ? layers[1][0].unsqueeze(1) : at::stack(layers[1], 1);
    return x;
  }

  std::string label() const override {
    return c10::str(options_.lstm ? "LSTM(" : "GRU(", options_.input_size, ", ", options_.hidden_size, ")");
  }

  RecurrentOptions options_;
  Keys state_keys_;
  std::vector<at::Tensor> weights_;
};

Fields recurrent_fields(RecurrentOptions& o) {
  return {Field("hidden_size", o.hidden_size, "The width of the state and the output.").required().at_least(1),
          Field("num_layers", o.num_layers, "").within(1, kMaxDepth),
          Field("state_keys", "Where to read the state if it is there. A missing state is zero."),
          inferred_width("input_size")};
}

template <bool kLstm>
ModulePtr build_recurrent(const ModuleConfig& config) {
  const std::size_t parts = kLstm ? 2 : 1;
  const std::string state = kLstm ? "h, c]" : "h]";
  Keys in = expect_keys(config, "in_keys", config.in_keys(), {1, 1 + parts}, "[input] or [input, " + state);
  const Keys out = expect_keys(config, "out_keys", config.out_keys(), {1, 1 + parts}, "[output] or [output, " + state);
  const Keys optional = expect_keys(config, "state_keys", config.get<Keys>("state_keys", {}), {0, parts}, "[" + state);
  if (in.size() > 1 && !optional.empty()) config.fail("state_keys", "the state is in in_keys already");
  const VectorInput input(config, out[0], false, "input_size");
  const Spec* spec = config.find_input(in[0]);
  const bool is_sequence = spec != nullptr && at::isFloatingType(spec->dtype) && spec->shape.size() > 1;
  in[0] = input.key();
  const RecurrentOptions given{kLstm, is_sequence, input.width()};
  return input.feeding(make_cloneable<Recurrent>(in, out, optional, read_fields(config, recurrent_fields, given)));
}

}  // namespace

void register_recurrent(Registry& registry) {
  const TypeInfo info{
      "An input of shape `[width]` is one step, and one of `[time, width]` a sequence. The state is `h` for a GRU and "
      "`h, c` for an LSTM, each of shape `[num_layers, hidden_size]`. `in_keys` is the input and then, if it must be "
      "present, the state. `out_keys` is the output and then, if it is wanted, the final state. The weights have "
      "PyTorch's names.",
      recurrent_fields,
      "inputs: {obs: {shape: [4]}}\nmodel: {type: lstm, in_keys: [obs], state_keys: [h, c], out_keys: [hidden, next.h, "
      "next.c], hidden_size: 16}"};
  registry.add_module("gru", build_recurrent<false>, info).add_module("lstm", build_recurrent<true>, info);
}

}  // namespace tensordict::detail
