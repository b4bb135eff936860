// Small networks on one thread: compiled and exported as C, beside bare LibTorch under InferenceMode and ONNX Runtime.

#include <tensordict/models/modules.h>
#include <tensordict/models/predictions.h>
#include <tensordict/nn/compile.h>
#include <tensordict/nn/export_c.h>
#include <tensordict/nn/onnx.h>

#include <ATen/Parallel.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/randn.h>
#include <c10/util/tempfile.h>
#include <torch/nn/modules/rnn.h>

#include <dlfcn.h>
#include <onnxruntime_cxx_api.h>

#include <cstdlib>
#include <functional>

#include "../interleave.h"
#include "fixed_mlp.h"

namespace {

using namespace tensordict;

/// An exported module, with its inputs and outputs bound ahead, which is ONNX Runtime's fastest way.
class OnnxSession {
 public:
  OnnxSession(TensorDictModule& module, const TensorDict& inputs)
      : outputs_(module.forward(inputs.clone()).detach().clone()) {
    const c10::TempFile file = c10::make_tempfile();
    export_onnx(module, inputs, file.name);
    Ort::SessionOptions options;
    options.SetIntraOpNumThreads(1);
    session_ = Ort::Session(environment_, file.name.c_str(), options);
    binding_ = Ort::IoBinding(session_);
    for (const std::string& name : session_.GetInputNames()) binding_.BindInput(name.c_str(), share(inputs.get(name)));
    for (const std::string& name : session_.GetOutputNames()) {
      binding_.BindOutput(name.c_str(), share(outputs_.get(name).zero_()));
    }
  }

  void run() { session_.Run(options_, binding_); }
  at::Tensor output(const Key& key) const { return outputs_.get(key); }

 private:
  static Ort::Value share(const at::Tensor& x) {
    return Ort::Value::CreateTensor(Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault),
                                    x.data_ptr<float>(), x.numel(), x.sizes().data(), x.dim());
  }

  TensorDict outputs_;
  Ort::Env environment_{ORT_LOGGING_LEVEL_ERROR};
  Ort::Session session_{nullptr};
  Ort::IoBinding binding_{nullptr};
  Ort::RunOptions options_;
};

/// An export of one input and one output, compiled by $CC and loaded.
class CExport {
 public:
  CExport(TensorDictModule& module, const TensorDict& inputs, const Key& y)
      : in_(inputs.get(module.in_keys()[0])), out_(module.forward(inputs.clone()).get(y).detach().clone().zero_()) {
    const c10::TempDir folder = c10::make_tempdir();
    const std::filesystem::path source = folder.name + "/net.c", library = folder.name + "/net.so";
    export_c(module, inputs, source);
    const std::string command = c10::str("${CC:-cc} -O2 -march=native -shared -fPIC ", source, " -o ", library, " -lm");
    TORCH_CHECK(std::system(command.c_str()) == 0, command, " failed");  // NOLINT(*-env33-c, *-command-processor)
    run_ = reinterpret_cast<decltype(run_)>(dlsym(dlopen(library.c_str(), RTLD_NOW), "net_run"));
    for (const char* file : {"/net.c", "/net.h", "/net.so"}) std::filesystem::remove(folder.name + file);
  }

  std::function<void()> call() const {
    return [run = run_, in = in_.data_ptr(), out = out_.data_ptr()] { run(in, out); };
  }
  at::Tensor output() const { return out_; }

 private:
  at::Tensor in_;
  at::Tensor out_;
  void (*run_)(const void* in, void* out) = nullptr;
};

struct Side {
  std::string name;
  std::function<void()> call;
  std::function<at::Tensor()> result;
  std::vector<double> means{};
  std::vector<double> singles{};
};

/// A median comes from calls timed together. The 99th percentile is of single calls, so it includes reading the clock.
void take_turn(Side& side) {
  constexpr int kCalls = 32;
  side.call();
  side.means.push_back(bench::microseconds([&] {
                         for (int i = 0; i < kCalls; ++i) side.call();
                       }) /
                       kCalls);
  for (int i = 0; i < kCalls; ++i) side.singles.push_back(bench::microseconds(std::cref(side.call)));
}

/// Adds the compiled module and ONNX Runtime to `sides`, and times them all. Each must agree on the output `y`.
void race(benchmark::State& state, TensorDictModule& module, const TensorDict& inputs, std::vector<Side> sides,
          const Key& y = "y") {
  const std::shared_ptr<CompiledModule> compiled = compile(module, inputs);
  OnnxSession onnx(module, inputs);
  const TensorDict td = inputs.copy();
  const auto compiled_y = [&] {
    const std::span<const float> values = compiled->output<float>(y);
    return at::tensor(at::ArrayRef(values.data(), values.size()));
  };
  sides.push_back({"compiled", [&] { compiled->run(); }, compiled_y});
  sides.push_back({"forward", [&] { compiled->forward(td); }, [&] { return td.get(y); }});
  sides.push_back({"onnx", [&] { onnx.run(); }, [&] { return onnx.output(y); }});

  const bool has_c = inputs.numel() == 1 && inputs.keys().size() == 1;
  if (has_c) {
    const CExport exported(module, inputs, y);
    sides.push_back({"c", exported.call(), [exported] { return exported.output(); }});
  }

  const c10::InferenceMode inference;
  for (Side& side : sides) {
    side.call();
    if (!side.result().flatten().allclose(sides[0].result().flatten(), 1e-4, 1e-5)) {
      return state.SkipWithError(side.name + " differs");
    }
  }
  for ([[maybe_unused]] auto turn : state) std::ranges::for_each(sides, take_turn);
  for (Side& side : sides) {
    std::ranges::sort(side.singles);
    state.counters[side.name + "_us"] = bench::median(side.means);
    state.counters[side.name + "_p99"] = side.singles[side.singles.size() * 99 / 100];
  }
  for (const std::string name : {"libtorch", "onnx"}) {
    state.counters["speedup_on_" + name] = state.counters[name + "_us"] / state.counters["compiled_us"];
  }
  if (has_c) state.counters["c_speedup_on_onnx"] = state.counters["onnx_us"] / state.counters["c_us"];
}

template <int kIn, int... kWidths>
void mlp(benchmark::State& state) {
  at::set_num_threads(1);
  const int64_t rows = state.range(0);
  std::vector<int64_t> hidden{kWidths...};
  const int64_t out_features = hidden.back();
  hidden.pop_back();
  const ModulePtr module = parse_module(c10::str("{type: mlp, in_keys: [x], out_keys: [y], activation: relu, hidden: [",
                                                 c10::Join(", ", hidden), "], out_features: ", out_features, "}"),
                                        {{"x", {{kIn}, at::kFloat}}});
  module->eval();
  const std::vector<at::Tensor> weights = module->parameters();
  const at::Tensor x = at::randn({rows, kIn});

  at::Tensor y;
  const auto bare = [&] {
    y = x;
    for (std::size_t i = 0; i < weights.size(); i += 2) {
      y = at::linear(y, weights[i], weights[i + 1]);
      if (i + 2 < weights.size()) y.relu_();
    }
  };
  std::vector<Side> sides{{"libtorch", bare, [&] { return y; }}};
  const auto fixed = std::make_unique<bench::FixedMlp<kIn, kWidths...>>(weights);
  at::Tensor fixed_y = at::empty({out_features});
  if (rows == 1 && bench::has_fixed_mlp()) {
    sides.push_back({"floor", [&, in = x.data_ptr<float>(), out = fixed_y.data_ptr<float>()] { fixed->run(in, out); },
                     [&] { return fixed_y; }});
  }
  race(state, *module, TensorDict({{"x", x}}, {rows}), std::move(sides));
}

void lstm_step(benchmark::State& state) {
  at::set_num_threads(1);
  constexpr int64_t kWidth = 128;
  const ModulePtr module =
      parse_module("{type: lstm, in_keys: [x], state_keys: [h, c], out_keys: [y, next_h, next_c], hidden_size: 128}",
                   {{"x", {{kWidth}, at::kFloat}}});
  module->eval();
  torch::nn::LSTMCell cell(kWidth, kWidth);
  for (std::size_t i = 0; i < cell->parameters().size(); ++i) {
    cell->parameters()[i].detach().copy_(module->parameters()[i].detach());
  }
  const at::Tensor x = at::randn({1, kWidth}), h = at::randn({1, kWidth}), c = at::randn({1, kWidth});
  const TensorDict inputs({{"x", x}, {"h", h.unsqueeze(1)}, {"c", c.unsqueeze(1)}}, {1});
  const TensorDict td = inputs.copy();
  at::Tensor y;
  race(state, *module, inputs,
       {{"libtorch", [&] { y = std::get<0>(cell(x, std::tuple(h, c))); }, [&] { return y; }},
        {"uncompiled", [&] { module->forward(td); }, [&] { return td.get("y"); }}});
}

/// The sample's policy, from an observation to an action, as `export --keys action` writes it.
void pendulum(benchmark::State& state) {
  at::set_num_threads(1);
  const Model model = select_outputs(open_model(TENSORDICT_CONFIGS "/ppo_pendulum.yaml"), {"action"});
  const ModulePtr module = model.module;
  module->eval();
  const TensorDict inputs = example_inputs(model), td = inputs.copy();
  race(state, *module, inputs, {{"libtorch", [&] { module->forward(td); }, [&] { return td.get("action"); }}},
       "action");
}

BENCHMARK(pendulum);
BENCHMARK(mlp<4, 64, 64, 16>)->Name("4-64-64-16")->ArgName("batch")->Arg(1)->Arg(16)->Arg(256);
BENCHMARK(mlp<48, 512, 256, 128, 16>)->Name("48-512-256-128-16")->ArgName("batch")->Arg(1)->Arg(16)->Arg(256);
BENCHMARK(lstm_step);

}  // namespace

BENCHMARK_MAIN();
