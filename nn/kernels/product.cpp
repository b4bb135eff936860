#include <tensordict/core/support/message.h>
#include <tensordict/nn/kernels/mark.h>
#include <tensordict/nn/kernels/operands.h>
#include <tensordict/nn/kernels/product.h>

#if defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

bool tensordict::detail::processor_has_bfloat16() {
#if defined(__aarch64__) && defined(__linux__)
  return (getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0;
#elif defined(__x86_64__) && defined(__GNUC__) && !defined(TENSORDICT_HAS_ONEDNN)
  return __builtin_cpu_supports("avx512bf16");
#else
  return onednn_supports(at::kBFloat16);
#endif
}

#ifdef TENSORDICT_HAS_ONEDNN

#include <ATen/Parallel.h>
#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/empty.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <oneapi/dnnl/dnnl.hpp>

#include <array>
#include <map>

namespace tensordict::detail {
namespace {

using Memory = dnnl::memory;

constexpr std::size_t kMaxPlans = 1024;

const dnnl::engine& engine() {
  // Never destroyed, since the plans of OpenMP's threads may outlive it.
  static const auto* const cpu = new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return *cpu;
}

Memory::desc describe(const Factor& matrix) {
  return {{matrix.rows(), matrix.columns()},
          matrix.tensor.scalar_type() == at::kBFloat16 ? Memory::data_type::bf16 : Memory::data_type::f32,
          matrix.transposed ? Memory::format_tag::ba : Memory::format_tag::ab};
}

// The compiled product for one set of shapes, with memory objects that are pointed at each call's tensors.
struct Plan {
  dnnl::matmul primitive;
  std::unordered_map<int, Memory> arguments;
};

Plan make_plan(const Factor& a, const Factor& b, const at::Tensor& bias, const at::Tensor& out) {
  dnnl::primitive_attr attributes;
  attributes.set_deterministic(true);
  const Memory::desc bias_desc = bias.defined() ? describe({bias}) : Memory::desc();
  Plan plan{dnnl::matmul({engine(), describe(a), describe(b), bias_desc, describe({out}), attributes}), {}};
  const auto add = [&](int role, const Memory::desc& desc) {
    plan.arguments.emplace(role, Memory(desc, engine(), DNNL_MEMORY_NONE));
  };
  add(DNNL_ARG_SRC, describe(a));
  add(DNNL_ARG_WEIGHTS, describe(b));
  add(DNNL_ARG_DST, describe({out}));
  if (bias.defined()) add(DNNL_ARG_BIAS, bias_desc);
  return plan;
}

bool onednn_may_read(const Factor& a, const Factor& b, const at::Tensor& bias) {
  const at::ScalarType dtype = a.tensor.scalar_type();
  return onednn_supports(dtype) && kernel_may_read(a.tensor, dtype) && kernel_may_read(b.tensor, dtype) &&
         (!bias.defined() || (kernel_may_read(bias, at::kFloat) && bias.sizes().equals({b.columns()})));
}

at::Tensor plain_product(const Factor& a, const Factor& b, const at::Tensor& bias) {
  const c10::impl::ExcludeDispatchKeyGuard full_precision(c10::autocast_dispatch_keyset);
  const auto matrix = [](const Factor& factor) {
    const at::Tensor rows = factor.tensor.to(at::kFloat).reshape({-1, factor.tensor.size(-1)});
    return factor.transposed ? rows.t() : rows;
  };
  return bias.defined() ? at::addmm(bias, matrix(a), matrix(b)) : matrix(a).mm(matrix(b));
}

}  // namespace

bool onednn_supports(at::ScalarType dtype) {
  constexpr auto kNativeBFloat16 = static_cast<unsigned>(dnnl::cpu_isa::avx512_core_bf16);
  static const bool bfloat16 =
      (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & kNativeBFloat16) == kNativeBFloat16;
  return dtype == at::kFloat || (dtype == at::kBFloat16 && bfloat16);
}

at::Tensor matrix_product(const Factor& a, const Factor& b, const at::Tensor& bias) {
  using Signature = std::array<int64_t, 8>;
  thread_local std::map<Signature, Plan> plans;
  thread_local dnnl::stream stream(engine());

  if (a.columns() != b.rows()) fail<ShapeError>("linear: cannot multiply ", a.tensor.sizes(), " by ", b.tensor.sizes());
  at::DimVector sizes = a.transposed ? at::DimVector{a.rows(), 0} : at::DimVector(a.tensor.sizes());
  sizes.back() = b.columns();
  if (!onednn_may_read(a, b, bias)) return at::_unsafe_view(plain_product(a, b, bias), sizes);
  const KernelMark mark("tensordict::matrix_product", 2 * a.tensor.numel() * b.columns());
  at::Tensor out = at::empty(sizes, at::kFloat);

  const Signature signature{a.rows(),
                            a.columns(),
                            b.columns(),
                            a.transposed,
                            b.transposed,
                            bias.defined(),
                            a.tensor.element_size(),
                            at::in_parallel_region() ? 0 : at::get_num_threads()};
  auto found = plans.find(signature);
  if (found == plans.end()) {
    if (plans.size() >= kMaxPlans) plans.clear();
    found = plans.emplace(signature, make_plan(a, b, bias, out)).first;
  }
  auto& [primitive, arguments] = found->second;
  arguments.at(DNNL_ARG_SRC).set_data_handle(a.tensor.data_ptr());
  arguments.at(DNNL_ARG_WEIGHTS).set_data_handle(b.tensor.data_ptr());
  arguments.at(DNNL_ARG_DST).set_data_handle(out.data_ptr());
  if (bias.defined()) arguments.at(DNNL_ARG_BIAS).set_data_handle(bias.data_ptr());
  primitive.execute(stream, arguments);
  stream.wait();
  return out;
}

}  // namespace tensordict::detail

#else

namespace tensordict::detail {

bool onednn_supports(at::ScalarType) { return false; }

at::Tensor matrix_product(const Factor&, const Factor&, const at::Tensor&) {
  fail<TypeError>("linear: this build has no oneDNN");
}

}  // namespace tensordict::detail

#endif
