#include <tensordict/nn/kernels/mark.h>
#include <tensordict/nn/kernels/norm.h>
#include <tensordict/nn/kernels/operands.h>
#include <tensordict/nn/simd/norm.h>

#include <ATen/Parallel.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>

namespace tensordict::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

at::Tensor plain_norm(const at::Tensor& x, const Normalization& norm) {
  const int64_t width = norm.weight.defined() ? norm.weight.size(0) : x.size(-1);
  if (norm.centre) return at::layer_norm(x, {width}, norm.weight, norm.bias, norm.eps);
  const at::Tensor scaled = at::rms_norm(x, {width}, if_defined(norm.weight), norm.eps);
  return norm.bias.defined() ? scaled + norm.bias : scaled;
}

at::Tensor plain_rotation(const at::Tensor& heads, const Rotation& rotation) {
  const std::vector<at::Tensor> halves = heads.chunk(2, -1);
  return at::cat({at::addcmul(halves[0] * rotation.cos, halves[1], rotation.sin, -1),
                  at::addcmul(halves[1] * rotation.cos, halves[0], rotation.sin)},
                 -1);
}

// A norm of whole rows is that of one head of queries, with no keys.
bool is_bare_norm(const HeadPreparation& how) {
  return how.heads == 1 && how.kv_heads == 0 && how.normalizes && !how.rotation.cos.defined();
}

at::Tensor plain_heads(const at::Tensor& packed, const HeadPreparation& how) {
  if (is_bare_norm(how)) return plain_norm(packed, how.query_norm);
  const int64_t count = how.heads + 2 * how.kv_heads;
  std::vector<at::Tensor> parts = packed.unflatten(-1, {count, packed.size(-1) / count})
                                      .split_with_sizes({how.heads, how.kv_heads, how.kv_heads}, -2);
  for (const std::size_t i : {0, 1}) {
    if (how.normalizes) parts[i] = plain_norm(parts[i], i == 0 ? how.query_norm : how.key_norm);
    if (how.rotation.cos.defined()) parts[i] = plain_rotation(parts[i], how.rotation);
  }
  return at::cat(parts, -2).flatten(-2);
}

// In the order in which they follow the input of `PrepareHeads`.
std::array<at::Tensor, 4> norm_parameters(const HeadPreparation& how) {
  return {how.query_norm.weight, how.query_norm.bias, how.key_norm.weight, how.key_norm.bias};
}

bool head_loops_may_read(const at::Tensor& packed, const HeadPreparation& how) {
  const int64_t count = how.heads + 2 * how.kv_heads;
  if (norm_kernels() == nullptr || !kernel_may_read(packed, at::kFloat) || packed.numel() == 0 || packed.dim() == 0 ||
      packed.size(-1) % count != 0) {
    return false;
  }
  const int64_t width = packed.size(-1) / count;
  const auto fits = [&](const at::Tensor& vector) {
    return !vector.defined() || (kernel_may_read(vector, at::kFloat) && vector.sizes().equals({width}));
  };
  const auto turns = [&](const at::Tensor& table) {
    return packed.dim() >= 2 && width % 2 == 0 && kernel_may_read(table, at::kFloat) && !table.requires_grad() &&
           table.sizes().equals({packed.size(-2), 1, width / 2});
  };
  return std::ranges::all_of(norm_parameters(how), fits) &&
         (!how.rotation.cos.defined() || (turns(how.rotation.cos) && turns(how.rotation.sin)));
}

// Takes the positions in chunks of a fixed size, so that sums over them do not depend on the number of threads.
class HeadLoops {
 public:
  HeadLoops(const at::Tensor& packed, const HeadPreparation& how)
      : how_(how),
        in_(packed.const_data_ptr<float>()),
        stride_(packed.size(-1)),
        width_(stride_ / (how.heads + 2 * how.kv_heads)),
        positions_(packed.numel() / stride_),
        length_(how.rotation.cos.defined() ? packed.size(-2) : 1),
        cos_(address(how.rotation.cos)),
        sin_(address(how.rotation.sin)),
        norms_{row_norm(how.query_norm), row_norm(how.key_norm)} {}

  at::Tensor forward(at::IntArrayRef sizes) const {
    at::Tensor output = at::empty(sizes, at::kFloat);
    auto* out = output.data_ptr<float>();
    for_each_run([&](int64_t position, int64_t count) {
      const float* from = in_ + position * stride_;
      float* to = out + position * stride_;
      if (how_.normalizes) {
        dense_kernels()->normalize(norms_[0], from, to, count * how_.heads);
        if (how_.kv_heads > 0) dense_kernels()->normalize(norms_[1], from + keys(), to + keys(), how_.kv_heads);
      }
      turn(position, 1, how_.normalizes ? to : from, to);
      std::copy(from + values(), from + stride_, to + values());
    });
    return output;
  }

  // The gradients of the input, and then of `norm_parameters`.
  variable_list backward(const at::Tensor& output_grad) const {
    const std::array<at::Tensor, 4> parameters = norm_parameters(how_);
    variable_list grads{at::empty(output_grad.sizes(), at::kFloat)};
    std::array<float*, 4> sums{};
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      const bool needed = parameters[i].defined() && parameters[i].requires_grad();
      grads.push_back(needed ? at::zeros({chunks(), width_}, at::kFloat) : at::Tensor());
      if (needed) sums[i] = grads.back().data_ptr<float>();
    }
    const auto* given = output_grad.const_data_ptr<float>();
    auto* out = grads[0].data_ptr<float>();
    for_each_run([&](int64_t position, int64_t count) {
      const float* x = in_ + position * stride_;
      const float* from = given + position * stride_;
      float* to = out + position * stride_;
      std::copy(from + values(), from + stride_, to + values());
      turn(position, -1, from, to);
      if (!how_.normalizes) return;
      if (cos_ != nullptr) from = to;
      const auto sum = [&](std::size_t i) {
        return sums[i] != nullptr ? sums[i] + position / kChunk * width_ : nullptr;
      };
      const auto pass = norm_kernels()->normalize_backward;
      pass(norms_[0], x, from, to, sum(0), sum(1), count * how_.heads);
      if (how_.kv_heads > 0) pass(norms_[1], x + keys(), from + keys(), to + keys(), sum(2), sum(3), how_.kv_heads);
    });
    for (std::size_t i = 1; i < grads.size(); ++i) {
      if (grads[i].defined()) grads[i] = grads[i].sum(0);
    }
    return grads;
  }

 private:
  static constexpr int64_t kChunk = 32;
  static constexpr int64_t kGrainFloats = 16384;

  static const float* address(const at::Tensor& x) { return x.defined() ? x.const_data_ptr<float>() : nullptr; }
  RowNorm row_norm(const Normalization& norm) const {
    return {width_, address(norm.weight), address(norm.bias), static_cast<float>(norm.eps), norm.centre};
  }
  int64_t keys() const { return how_.heads * width_; }
  int64_t values() const { return keys() + how_.kv_heads * width_; }
  int64_t chunks() const { return (positions_ + kChunk - 1) / kChunk; }

  // A run is one position, or for a bare norm a whole chunk.
  template <class Work>
  void for_each_run(const Work& work) const {
    const int64_t run = is_bare_norm(how_) ? kChunk : 1;
    at::parallel_for(0, chunks(), kGrainFloats / kChunk / stride_ + 1, [&](int64_t begin, int64_t end) {
      const int64_t last = std::min(end * kChunk, positions_);
      for (int64_t position = begin * kChunk; position < last; position += run)
        work(position, std::min(run, last - position));
    });
  }

  void turn(int64_t position, float direction, const float* from, float* to) const {
    if (cos_ == nullptr) return;
    const int64_t angles = position % length_ * (width_ / 2);
    norm_kernels()->rotate(cos_ + angles, sin_ + angles, width_ / 2, direction, from, to, how_.heads + how_.kv_heads);
  }

  const HeadPreparation& how_;
  const float* in_;
  int64_t stride_;
  int64_t width_;
  int64_t positions_;
  int64_t length_;
  const float* cos_;
  const float* sin_;
  std::array<RowNorm, 2> norms_;
};

struct PrepareHeads : torch::autograd::Function<PrepareHeads> {
  using Parameter = const std::optional<at::Tensor>&;
  static constexpr std::size_t kInputs = 5;

  // The parameters are those of `how`, where autograd sees them.
  static at::Tensor forward(AutogradContext* context, const at::Tensor& packed, Parameter /*query_weight*/,
                            Parameter /*query_bias*/, Parameter /*key_weight*/, Parameter /*key_bias*/,
                            const HeadPreparation& how) {
    const auto [query_weight, query_bias, key_weight, key_bias] = norm_parameters(how);
    context->save_for_backward(
        {packed, query_weight, query_bias, key_weight, key_bias, how.rotation.cos, how.rotation.sin});
    context->saved_data["settings"] =
        std::tuple(how.heads, how.kv_heads, how.normalizes, how.query_norm.eps, how.query_norm.centre);
    return HeadLoops(packed, how).forward(packed.sizes());
  }

  static HeadPreparation restored(AutogradContext* context, const variable_list& saved) {
    const auto settings = context->saved_data["settings"].toTupleRef().elements().asArrayRef();
    const auto norm = [&](std::size_t i) {
      return Normalization{saved[i], saved[i + 1], settings[3].toDouble(), settings[4].toBool()};
    };
    return {settings[0].toInt(), settings[1].toInt(), settings[2].toBool(), norm(1), norm(3), {saved[5], saved[6]}};
  }

  static variable_list plain_backward(AutogradContext* context, variable_list saved, const at::Tensor& grad) {
    const bool is_recorded = at::GradMode::is_enabled();
    const at::AutoGradMode differentiable(true);
    const auto is_wanted = [&](std::size_t i) { return saved[i].defined() && saved[i].requires_grad(); };
    variable_list wanted;
    for (std::size_t i = 0; i < kInputs; ++i) {
      // An alias, so that an input which depends on another passes nothing on to it here.
      if (is_wanted(i)) wanted.push_back(saved[i] = saved[i].alias());
    }
    const variable_list found = torch::autograd::grad({plain_heads(saved[0], restored(context, saved))}, wanted, {grad},
                                                      is_recorded, is_recorded);
    variable_list result(kInputs);
    for (std::size_t i = 0, next = 0; i < kInputs; ++i) {
      if (is_wanted(i)) result[i] = found[next++];
    }
    return result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const HeadPreparation how = restored(context, saved);
    const at::Tensor grad = grads[0].contiguous();
    const KernelMark mark(is_bare_norm(how) ? "tensordict::norm_backward" : "tensordict::prepare_heads_backward");
    variable_list result = head_loops_may_read(saved[0], how) && kernel_may_read(grad, at::kFloat)
                               ? HeadLoops(saved[0], how).backward(grad)
                               : plain_backward(context, saved, grad);
    result.emplace_back();
    return result;
  }
};

}  // namespace

at::Tensor normalized(const at::Tensor& x, const Normalization& norm) {
  return prepared_heads(x, {.normalizes = true, .query_norm = norm});
}

at::Tensor prepared_heads(const at::Tensor& packed, const HeadPreparation& how) {
  if (!how.normalizes && !how.rotation.cos.defined()) return packed;
  const bool needs_no_graph = head_loops_may_read(packed, how);
  const auto fits_in_function = [&] {
    const at::NoGradGuard no_grad;
    return head_loops_may_read(packed, how);
  };
  if (!needs_no_graph && !fits_in_function()) return plain_heads(packed, how);
  const KernelMark mark(is_bare_norm(how) ? "tensordict::norm" : "tensordict::prepare_heads", 0,
                        is_bare_norm(how) ? how.query_norm.weight : at::Tensor());
  if (needs_no_graph) return HeadLoops(packed, how).forward(packed.sizes());
  const auto [query_weight, query_bias, key_weight, key_bias] = norm_parameters(how);
  return PrepareHeads::apply(packed, if_defined(query_weight), if_defined(query_bias), if_defined(key_weight),
                             if_defined(key_bias), how);
}

}  // namespace tensordict::detail
