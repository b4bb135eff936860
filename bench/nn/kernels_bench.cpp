// The vector kernels in each instruction set that this processor runs, beside ATen, on one thread.

#include <tensordict/nn/kernels/attention.h>
#include <tensordict/nn/kernels/pointwise.h>
#include <tensordict/nn/simd/dense.h>
#include <tensordict/nn/simd/targets.h>

#include <ATen/Parallel.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/allclose.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <torch/csrc/autograd/autograd.h>

#include "../interleave.h"

namespace {

namespace bench = tensordict::bench;
using namespace tensordict::detail;

constexpr auto kGelu = FusedActivation::Gelu;

/// A linear layer whose weight is packed beforehand.
void product(benchmark::State& state, int64_t rows, int64_t depth, int64_t columns) {
  const DenseKernels& kernels = *dense_kernels();
  const at::Tensor x = at::randn({rows, depth});
  const at::Tensor weight = at::randn({columns, depth}).t();
  const at::Tensor bias = at::randn({columns});
  const at::Tensor packed = at::empty({kernels.packed_size(depth, columns)});
  const at::Tensor ours = at::empty({rows, columns});
  at::Tensor theirs = at::addmm(bias, x, weight);
  kernels.pack(weight.const_data_ptr<float>(), 1, depth, depth, columns, packed.data_ptr<float>());
  const DenseProduct layer{.rows = rows,
                           .depth = depth,
                           .columns = columns,
                           .a = x.const_data_ptr<float>(),
                           .a_row = depth,
                           .b = packed.const_data_ptr<float>(),
                           .b_row = DenseProduct::kPacked,
                           .c = ours.data_ptr<float>(),
                           .c_row = columns,
                           .bias = bias.const_data_ptr<float>()};
  bench::compare(
      state, [&](std::size_t) { return at::addmm_out(theirs, bias, x, weight).const_data_ptr(); },
      [&](std::size_t) {
        kernels.multiply(layer);
        return layer.c;
      });
  if (!at::allclose(ours, theirs, 1e-4, 1e-3)) state.SkipWithError("the sides differ");
}

/// Causal, forward and backward, in 4 heads.
void attention(benchmark::State& state, int64_t sequences, int64_t length, int64_t head_width) {
  constexpr int64_t kHeads = 4;
  const at::Tensor packed = at::randn({sequences, length, 3 * kHeads * head_width}).requires_grad_();
  const at::Tensor grad = at::randn({sequences, length, kHeads * head_width});
  const auto backward = [&](const at::Tensor& output) { return torch::autograd::grad({output}, {packed}, {grad})[0]; };
  const auto theirs = [&](std::size_t) {
    const auto parts = packed.unflatten(2, {3 * kHeads, head_width}).transpose(1, 2).chunk(3, 1);
    return backward(
        at::scaled_dot_product_attention(parts[0], parts[1], parts[2], {}, 0, true).transpose(1, 2).flatten(2));
  };
  const auto ours = [&](std::size_t) { return backward(packed_attention(packed, kHeads, {}, true)); };
  if (!at::allclose(ours(0), theirs(0), 1e-4, 1e-4)) return state.SkipWithError("the sides differ");
  bench::compare(state, theirs, ours);
}

void gelu_pass(benchmark::State& state, int64_t sequences, int64_t length, int64_t width) {
  const at::Tensor x = at::randn({sequences, length, width});
  const auto theirs = [&](std::size_t) { return at::gelu(x); };
  const auto ours = [&](std::size_t) { return rounded_activation(kGelu, x, at::kFloat); };
  if (!at::allclose(ours(0), theirs(0), 1e-5, 1e-5)) return state.SkipWithError("the sides differ");
  bench::compare(state, theirs, ours);
}

template <class Run>
void add(const char* name, Run run, int64_t a, int64_t b, int64_t c) {
  for_each_simd_target([&](const std::string& target) {
    benchmark::RegisterBenchmark(c10::str(name, "/", a, "x", b, "x", c, "/", target), [=](benchmark::State& state) {
      for_each_simd_target([&](const char* current) {
        if (current == target) run(state, a, b, c);
      });
    })->Iterations(7);
  });
}

}  // namespace

int main(int count, char** words) {
  at::set_num_threads(1);
  for (const int64_t rows : {1, 16, 256}) {
    add("product", product, rows, 64, 64);
    add("product", product, rows, 512, 256);
  }
  add("attention", attention, 12, 64, 32);
  add("attention", attention, 32, 10, 8);
  add("attention", attention, 32, 3, 4);
  add("attention", attention, 1, 256, 24);
  add("attention", attention, 1, 2048, 64);
  add("gelu", gelu_pass, 12, 64, 512);
  benchmark::Initialize(&count, words);
  benchmark::RunSpecifiedBenchmarks();
}
