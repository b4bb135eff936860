#include <tensordict/core/support/message.h>
#include <tensordict/nn/kernels/linear.h>

#ifdef TENSORDICT_HAS_ONEDNN

#include <ATen/Parallel.h>
#include <oneapi/dnnl/dnnl.hpp>
#include <torch/csrc/autograd/custom_function.h>

#include <array>
#include <map>

namespace tensordict::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Below this many multiply-adds the call costs more than it saves.
constexpr int64_t kMinWork = 1 << 20;
constexpr std::size_t kMaxPlans = 1024;

const dnnl::engine& engine() {
  static const dnnl::engine cpu(dnnl::engine::kind::cpu, 0);
  return cpu;
}

bool is_transposed(const at::Tensor& matrix) { return !matrix.is_contiguous(); }

dnnl::memory::desc describe(const at::Tensor& matrix) {
  using Memory = dnnl::memory;
  return {{matrix.size(0), matrix.size(1)},
          matrix.scalar_type() == at::kBFloat16 ? Memory::data_type::bf16 : Memory::data_type::f32,
          is_transposed(matrix) ? Memory::format_tag::ba : Memory::format_tag::ab};
}

// The compiled product for one set of shapes, with memory objects that are pointed at each call's tensors.
struct Plan {
  dnnl::matmul primitive;
  std::unordered_map<int, dnnl::memory> arguments;
};

Plan make_plan(const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias, const at::Tensor& out) {
  dnnl::primitive_attr attributes;
  attributes.set_deterministic(true);
  const dnnl::memory::desc bias_desc = bias.defined() ? describe(bias.unsqueeze(0)) : dnnl::memory::desc();
  Plan plan{dnnl::matmul({engine(), describe(a), describe(b), bias_desc, describe(out), attributes}), {}};
  const auto add = [&](int role, const dnnl::memory::desc& desc) {
    plan.arguments.emplace(role, dnnl::memory(desc, engine(), DNNL_MEMORY_NONE));
  };
  add(DNNL_ARG_SRC, describe(a));
  add(DNNL_ARG_WEIGHTS, describe(b));
  add(DNNL_ARG_DST, describe(out));
  if (bias.defined()) add(DNNL_ARG_BIAS, bias_desc);
  return plan;
}

// a [M, K] times b [K, N] plus bias [N], in float32. Each factor is contiguous or the transpose of a contiguous one.
at::Tensor matrix_product(const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias = {}) {
  using Signature = std::array<int64_t, 8>;
  thread_local std::map<Signature, Plan> plans;
  thread_local dnnl::stream stream(engine());

  at::Tensor out = at::empty({a.size(0), b.size(1)}, a.options().dtype(at::kFloat));
  const Signature signature{a.size(0),        a.size(1),      b.size(1),        is_transposed(a),
                            is_transposed(b), bias.defined(), a.element_size(), at::get_num_threads()};
  auto found = plans.find(signature);
  if (found == plans.end()) {
    if (plans.size() >= kMaxPlans) plans.clear();
    found = plans.emplace(signature, make_plan(a, b, bias, out)).first;
  }
  auto& [primitive, arguments] = found->second;
  arguments.at(DNNL_ARG_SRC).set_data_handle(a.data_ptr());
  arguments.at(DNNL_ARG_WEIGHTS).set_data_handle(b.data_ptr());
  arguments.at(DNNL_ARG_DST).set_data_handle(out.data_ptr());
  if (bias.defined()) arguments.at(DNNL_ARG_BIAS).set_data_handle(bias.data_ptr());
  primitive.execute(stream, arguments);
  stream.wait();
  return out;
}

at::Tensor as_rows(const at::Tensor& tensor) { return tensor.reshape({-1, tensor.size(-1)}); }

// Not a view, so that the caller may change it in place.
at::Tensor shaped_like(const at::Tensor& rows, const at::Tensor& model) {
  at::DimVector sizes(model.sizes());
  sizes.back() = rows.size(1);
  return at::_unsafe_view(rows, sizes);
}

// Takes contiguous tensors.
struct Product : torch::autograd::Function<Product> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input, const at::Tensor& weight,
                            const std::optional<at::Tensor>& bias, at::ScalarType product) {
    const at::Tensor x = input.to(product);
    const at::Tensor w = weight.to(product);
    context->save_for_backward({x, w});
    context->saved_data["bias"] = bias.has_value();
    return shaped_like(matrix_product(as_rows(x), w.t(), bias.value_or(at::Tensor())), input);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& x = saved[0];
    const at::Tensor& w = saved[1];
    const at::Tensor grad = as_rows(grads[0]).contiguous();
    const at::Tensor g = grad.to(w.scalar_type());
    // A second derivative needs products that autograd can follow.
    const bool recording = at::GradMode::is_enabled();
    if (recording && w.scalar_type() != at::kFloat) fail<TypeError>("linear: second derivatives need float32");
    const auto times = [&](const at::Tensor& a, const at::Tensor& b) {
      return recording ? a.mm(b) : matrix_product(a, b);
    };

    variable_list result(4);
    if (context->needs_input_grad(0)) result[0] = shaped_like(times(g, w), x);
    if (context->needs_input_grad(1)) result[1] = times(g.t(), as_rows(x));
    if (context->saved_data["bias"].toBool() && context->needs_input_grad(2)) result[2] = grad.sum(0);
    return result;
  }
};

bool mkl_is_tuned_here() {
#if defined(__x86_64__) && defined(__GNUC__)
  return at::hasMKL() && __builtin_cpu_is("intel");
#else
  return true;  // Unmeasured, so left to LibTorch.
#endif
}

}  // namespace

bool onednn_supports(at::ScalarType product) {
  constexpr auto kNativeBFloat16 = static_cast<unsigned>(dnnl::cpu_isa::avx512_core_bf16);
  static const bool bfloat16 =
      (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & kNativeBFloat16) == kNativeBFloat16;
  return product == at::kFloat || (product == at::kBFloat16 && bfloat16);
}

bool onednn_is_faster(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                      at::ScalarType product) {
  if (input.numel() * weight.size(0) < kMinWork) return false;
  const auto holds = [](const at::Tensor& tensor, at::ScalarType dtype) {
    return tensor.is_cpu() && tensor.layout() == at::kStrided && tensor.scalar_type() == dtype;
  };
  return (holds(input, at::kFloat) || holds(input, product)) && holds(weight, at::kFloat) &&
         (!bias.defined() || (holds(bias, at::kFloat) && bias.sizes().equals({weight.size(0)}))) &&
         onednn_supports(product) && (product != at::kFloat || !mkl_is_tuned_here());
}

at::Tensor onednn_linear(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                         at::ScalarType product) {
  return Product::apply(input.contiguous(), weight.contiguous(),
                        bias.defined() ? std::optional(bias.contiguous()) : std::nullopt, product);
}

}  // namespace tensordict::detail

#else

namespace tensordict::detail {

bool onednn_supports(at::ScalarType) { return false; }

bool onednn_is_faster(const at::Tensor&, const at::Tensor&, const at::Tensor&, at::ScalarType) { return false; }

at::Tensor onednn_linear(const at::Tensor&, const at::Tensor&, const at::Tensor&, at::ScalarType) {
  fail<TypeError>("linear: this build has no oneDNN");
}

}  // namespace tensordict::detail

#endif
