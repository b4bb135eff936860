#include <tensordict/core/support/message.h>
#include <tensordict/nn/kernels/attention.h>
#include <tensordict/nn/kernels/avx512.h>
#include <tensordict/nn/kernels/dot_product.h>
#include <tensordict/nn/kernels/mark.h>
#include <tensordict/nn/kernels/operands.h>

#ifdef TENSORDICT_AVX512

#include <ATen/Parallel.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

namespace tensordict::detail {
namespace {

using avx512::all;
using avx512::Floats;
using avx512::kLanes;
using avx512::load;
using avx512::store;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Beyond this, a head no longer stays in the cache, and ATen's blocked kernel takes over.
constexpr int64_t kMaxHeadFloats = int64_t{1024} * 64;

// The left factor of a product, which is read one number at a time and so may lie either way round.
struct Left {
  const float* data;
  int64_t row_stride;
  int64_t inner_stride;
};

// One tile of `product`, held in sixteen registers.
template <int64_t kRows, int64_t kVectors>
TENSORDICT_AVX512 inline void tile(float* out, Left left, const float* right, int64_t columns, int64_t inner,
                                   bool add) {
  std::array<Floats, kRows * kVectors> sums;
#pragma GCC unroll 16
  for (int64_t i = 0; i < kRows * kVectors; ++i) {
    sums[i] = add ? load(out + i / kVectors * columns + i % kVectors * kLanes) : all(0);
  }
  for (int64_t k = 0; k < inner; ++k) {
#pragma GCC unroll 16
    for (int64_t i = 0; i < kRows * kVectors; ++i) {
      sums[i] = avx512::fma(all(left.data[i / kVectors * left.row_stride + k * left.inner_stride]),
                            load(right + k * columns + i % kVectors * kLanes), sums[i]);
    }
  }
#pragma GCC unroll 16
  for (int64_t i = 0; i < kRows * kVectors; ++i) store(out + i / kVectors * columns + i % kVectors * kLanes, sums[i]);
}

// out [rows, columns] = or += left [rows, inner] times right [inner, columns]. Rows and columns are multiples of 16.
TENSORDICT_AVX512 inline void product(float* out, Left left, const float* right, int64_t rows, int64_t columns,
                                      int64_t inner, bool add) {
  for (int64_t row = 0; row < rows; row += 8, out += 8 * columns, left.data += 8 * left.row_stride) {
    int64_t column = 0;
    for (; column + 2 * kLanes <= columns; column += 2 * kLanes)
      tile<8, 2>(out + column, left, right + column, columns, inner, add);
    if (column < columns) tile<8, 1>(out + column, left, right + column, columns, inner, add);
  }
}

struct Problem {
  const float* packed;
  const bool* mask;
  int64_t length;
  int64_t heads;
  int64_t head_width;
  bool causal;
};

// Works through one head at a time, sixteen queries at a time. Their scores lie as [keys, 16], one query a lane, so
// the softmax needs no sum across lanes. The backward pass computes them again, which is cheaper than keeping them.
class Worker {
 public:
  explicit Worker(const Problem& problem)
      : problem_(problem),
        d_(problem.head_width),
        width_(problem.heads * d_),
        padded_((problem.length + kLanes - 1) / kLanes * kLanes),
        scale_(1 / std::sqrt(static_cast<float>(d_))),
        memory_(at::empty({4 * padded_ * d_ + 2 * padded_ * kLanes + 4 * kLanes * d_}, at::kFloat)) {
    auto* next = memory_.data_ptr<float>();
    const auto take = [&](int64_t count) { return std::exchange(next, next + count); };
    for (float** part : {&keys_, &values_, &key_grads_, &value_grads_}) *part = take(padded_ * d_);
    for (float** part : {&weights_, &score_grads_}) *part = take(padded_ * kLanes);
    for (float** part : {&queries_, &output_grads_, &transposed_, &result_}) *part = take(kLanes * d_);
  }

  // `task` counts through the heads of each sequence.
  TENSORDICT_AVX512 void forward(int64_t task, float* output) {
    start(task);
    prefetch(output + offset(0, width_), width_);
    for (int64_t first = 0; first < padded_; first += kLanes) {
      const int64_t seen = weigh(first);
      product(result_, {weights_, 1, kLanes}, values_, kLanes, d_, seen, false);
      scatter(result_, output + offset(first, width_), width_, block_rows(first));
    }
  }

  TENSORDICT_AVX512 void backward(int64_t task, const float* output_grad, float* packed_grad) {
    start(task);
    prefetch(output_grad + offset(0, width_), width_);
    for (int64_t part = 0; part < 3; ++part) prefetch(packed_grad + offset(0, 3 * width_) + part * width_, 3 * width_);
    std::fill_n(key_grads_, padded_ * d_, 0.F);
    std::fill_n(value_grads_, padded_ * d_, 0.F);
    for (int64_t first = 0; first < padded_; first += kLanes) {
      const int64_t seen = weigh(first);
      gather(output_grad + offset(first, width_), width_, block_rows(first), output_grads_, kLanes);
      transpose(output_grads_);
      product(score_grads_, {values_, d_, 1}, transposed_, seen, kLanes, d_, false);
      Floats mean = all(0);
      for (int64_t i = 0; i < seen * kLanes; i += kLanes)
        mean = avx512::fma(load(weights_ + i), load(score_grads_ + i), mean);
      for (int64_t i = 0; i < seen * kLanes; i += kLanes) {
        store(score_grads_ + i, load(weights_ + i) * (load(score_grads_ + i) - mean) * scale_);
      }
      product(value_grads_, {weights_, kLanes, 1}, output_grads_, seen, d_, kLanes, true);
      product(key_grads_, {score_grads_, kLanes, 1}, queries_, seen, d_, kLanes, true);
      product(result_, {score_grads_, 1, kLanes}, keys_, kLanes, d_, seen, false);
      scatter(result_, packed_grad + offset(first, 3 * width_), 3 * width_, block_rows(first));
    }
    scatter(key_grads_, packed_grad + offset(0, 3 * width_) + width_, 3 * width_, problem_.length);
    scatter(value_grads_, packed_grad + offset(0, 3 * width_) + 2 * width_, 3 * width_, problem_.length);
  }

 private:
  int64_t block_rows(int64_t first) const { return std::min(kLanes, problem_.length - first); }
  // Of this head's part of a position, in a tensor whose rows are `stride` wide.
  int64_t offset(int64_t position, int64_t stride) const {
    return (sequence_ * problem_.length + position) * stride + head_ * d_;
  }

  // A head's rows lie too far apart for the CPU to fetch them ahead by itself.
  C10_ALWAYS_INLINE void prefetch(const float* rows, int64_t stride) const {
    for (int64_t row = 0; row < problem_.length; ++row) {
      for (int64_t i = 0; i < d_; i += kLanes) __builtin_prefetch(rows + row * stride + i, 0, 2);
    }
  }

  // Copies `rows` rows and pads them with zeros.
  TENSORDICT_AVX512 void gather(const float* from, int64_t stride, int64_t rows, float* to, int64_t padded_rows) const {
    for (int64_t row = 0; row < padded_rows; ++row) {
      for (int64_t i = 0; i < d_; i += kLanes)
        store(to + row * d_ + i, row < rows ? load(from + row * stride + i) : all(0));
    }
  }

  TENSORDICT_AVX512 void scatter(const float* from, float* to, int64_t stride, int64_t rows) const {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t i = 0; i < d_; i += kLanes) store(to + row * stride + i, load(from + row * d_ + i));
    }
  }

  TENSORDICT_AVX512 void transpose(const float* block) {
    for (int64_t i = 0; i < d_; ++i) {
      for (int64_t row = 0; row < kLanes; ++row) transposed_[i * kLanes + row] = block[row * d_ + i];
    }
  }

  TENSORDICT_AVX512 void start(int64_t task) {
    sequence_ = task / problem_.heads;
    head_ = task % problem_.heads;
    const float* queries = problem_.packed + offset(0, 3 * width_);
    prefetch(queries, 3 * width_);
    gather(queries + width_, 3 * width_, problem_.length, keys_, padded_);
    gather(queries + 2 * width_, 3 * width_, problem_.length, values_, padded_);
  }

  // Fills `queries_` and `weights_` for the queries from `first`, and returns how many keys have a weight.
  TENSORDICT_AVX512 int64_t weigh(int64_t first) {
    const int64_t seen = problem_.causal ? first + kLanes : padded_;
    gather(problem_.packed + offset(first, 3 * width_), 3 * width_, block_rows(first), queries_, kLanes);
    transpose(queries_);
    product(weights_, {keys_, d_, 1}, transposed_, seen, kLanes, d_, false);

    const Floats hidden = all(-std::numeric_limits<float>::infinity());
    Floats best = all(std::numeric_limits<float>::lowest());
    for (int64_t key = 0; key < seen; ++key) {
      const bool real =
          key < problem_.length && (problem_.mask == nullptr || problem_.mask[sequence_ * problem_.length + key]);
      const int64_t earlier_queries = problem_.causal ? std::max<int64_t>(key - first, 0) : 0;
      const auto visible = static_cast<__mmask16>(real ? 0xFFFFU << earlier_queries : 0U);
      const Floats score = _mm512_mask_blend_ps(visible, hidden, load(weights_ + key * kLanes) * scale_);
      store(weights_ + key * kLanes, score);
      best = score > best ? score : best;
    }
    Floats total = all(0);
    for (int64_t i = 0; i < seen * kLanes; i += kLanes) {
      const Floats weight = avx512::exp_of_negative(load(weights_ + i) - best);
      store(weights_ + i, weight);
      total += weight;
    }
    const Floats share = total == 0 ? all(0) : 1 / total;
    for (int64_t i = 0; i < seen * kLanes; i += kLanes) store(weights_ + i, load(weights_ + i) * share);
    return seen;
  }

  Problem problem_;
  int64_t d_;
  int64_t width_;
  int64_t padded_;  // the length, rounded up
  float scale_;
  at::Tensor memory_;
  int64_t sequence_ = 0;
  int64_t head_ = 0;
  float *keys_{}, *values_{}, *key_grads_{}, *value_grads_{};  // [padded, d]
  float *weights_{}, *score_grads_{};                          // [padded, 16]
  float *queries_{}, *output_grads_{}, *result_{};             // [16, d]
  float* transposed_{};                                        // [d, 16]
};

// One thread does all of a head, so the result does not depend on the number of threads.
template <class Work>
void for_each_head(const at::Tensor& packed, int64_t heads, const at::Tensor& mask, bool causal, const Work& work) {
  const Problem problem{.packed = packed.const_data_ptr<float>(),
                        .mask = mask.defined() ? mask.const_data_ptr<bool>() : nullptr,
                        .length = packed.size(-2),
                        .heads = heads,
                        .head_width = packed.size(-1) / 3 / heads,
                        .causal = causal};
  at::parallel_for(0, packed.numel() / packed.size(-1) / problem.length * heads, 1, [&](int64_t begin, int64_t end) {
    Worker worker(problem);
    for (int64_t task = begin; task < end; ++task) work(worker, task);
  });
}

bool worker_may_read(const at::Tensor& packed, const at::Tensor& mask) {
  return kernel_may_read(packed, at::kFloat) && (!mask.defined() || kernel_may_read(mask, at::kBool));
}

// Between [..., T, heads * width] and [..., heads, T, width].
at::Tensor heads_apart(const at::Tensor& x, int64_t heads) { return x.unflatten(-1, {heads, -1}).transpose(-2, -3); }
at::Tensor heads_together(const at::Tensor& x) { return x.transpose(-2, -3).flatten(-2); }

AttentionInputs unpack(const at::Tensor& packed, int64_t heads, const at::Tensor& mask, bool causal) {
  const std::vector<at::Tensor> parts = heads_apart(packed, 3 * heads).chunk(3, -3);
  return {parts[0], parts[1], parts[2], mask.defined() ? mask.unsqueeze(-2).unsqueeze(-2) : mask, causal};
}

struct PackedAttention : torch::autograd::Function<PackedAttention> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& packed, int64_t heads,
                            const std::optional<at::Tensor>& given_mask, bool causal) {
    const at::Tensor mask = given_mask.value_or(at::Tensor());
    context->save_for_backward({packed, mask});
    context->saved_data["heads"] = heads;
    context->saved_data["causal"] = causal;
    const KernelMark mark("tensordict::attention", 4 * packed.numel() / 3 * packed.size(-2));
    at::DimVector sizes(packed.sizes());
    sizes.back() /= 3;
    at::Tensor output = at::empty(sizes, packed.options());
    auto* data = output.data_ptr<float>();
    for_each_head(packed, heads, mask, causal, [&](Worker& worker, int64_t task) { worker.forward(task, data); });
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const auto& [packed, mask] = std::tie(saved[0], saved[1]);
    const int64_t heads = context->saved_data["heads"].toInt();
    const bool causal = context->saved_data["causal"].toBool();
    const at::Tensor output_grad = grads[0].contiguous();
    if (!worker_may_read(packed, mask) || !kernel_may_read(output_grad, at::kFloat)) {
      const auto parts = plain_attention_backward(heads_apart(output_grad, heads), unpack(packed, heads, mask, causal));
      return {heads_together(at::cat(parts, -3)), {}, {}, {}};
    }
    const KernelMark mark("tensordict::attention_backward", 8 * packed.numel() / 3 * packed.size(-2));
    const at::Tensor packed_grad = at::empty_like(packed);
    const auto* from = output_grad.const_data_ptr<float>();
    auto* to = packed_grad.data_ptr<float>();
    for_each_head(packed, heads, mask, causal, [&](Worker& worker, int64_t task) { worker.backward(task, from, to); });
    return {packed_grad, {}, {}, {}};
  }
};

}  // namespace

bool packed_attention_supports(const at::Tensor& packed, int64_t heads) {
  const int64_t head_width = packed.size(-1) / 3 / heads;
  return has_avx512() && packed.is_cpu() && packed.scalar_type() == at::kFloat && packed.numel() > 0 &&
         head_width % kLanes == 0 && packed.size(-2) * head_width <= kMaxHeadFloats;
}

at::Tensor packed_attention(const at::Tensor& packed, int64_t heads, const at::Tensor& mask, bool causal) {
  if (mask.defined() && (!mask.is_cpu() || mask.sizes() != packed.sizes().slice(0, packed.dim() - 1))) {
    fail<ShapeError>("attention: a mask of shape ", mask.sizes(), " on ", mask.device(), " does not fit ",
                     packed.sizes());
  }
  const at::Tensor rows = packed.contiguous();
  // A copy, as in ATen, so that the caller may reuse the mask before the backward pass.
  const at::Tensor seen = mask.defined() ? mask.clone(at::MemoryFormat::Contiguous) : mask;
  const auto fits = [&] {
    const at::NoGradGuard no_grad;  // as inside the Function
    return worker_may_read(rows, seen);
  };
  if (!fits()) return heads_together(plain_attention(unpack(rows, heads, seen, causal)));
  return PackedAttention::apply(rows, heads, seen.defined() ? std::optional(seen) : std::nullopt, causal);
}

}  // namespace tensordict::detail

#else

namespace tensordict::detail {

bool packed_attention_supports(const at::Tensor&, int64_t) { return false; }

at::Tensor packed_attention(const at::Tensor&, int64_t, const at::Tensor&, bool) {
  fail<TypeError>("attention: the packed kernel needs AVX-512");
}

}  // namespace tensordict::detail

#endif
