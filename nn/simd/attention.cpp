#include <tensordict/nn/simd/attention.h>

#include <algorithm>
#include <cmath>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tensordict/nn/simd/attention.cpp"
#include <hwy/foreach_target.h>
// These must follow it.
#include <tensordict/nn/simd/math-inl.h>

HWY_BEFORE_NAMESPACE();
namespace tensordict::detail::HWY_NAMESPACE {
namespace {

// So many queries are taken at a time.
constexpr int64_t kBlock = 16;

// The left factor of a product, which is read one number at a time and so may lie either way round.
struct Left {
  const float* data;
  int64_t row_stride;
  int64_t inner_stride;
};

// One tile of `product`, held in half of the registers.
template <int64_t kRows, int64_t kVectors>
HWY_INLINE void tile(float* out, Left left, const float* right, int64_t columns, int64_t inner, bool add) {
  std::array<Floats, kRows * kVectors> sums;
#pragma GCC unroll 16
  for (int64_t i = 0; i < kRows * kVectors; ++i)
    sums[i] = add ? load(out + i / kVectors * columns + i % kVectors * kLanes) : all(0);
  for (int64_t k = 0; k < inner; ++k) {
#pragma GCC unroll 16
    for (int64_t i = 0; i < kRows * kVectors; ++i) {
      sums[i] = hn::MulAdd(all(left.data[i / kVectors * left.row_stride + k * left.inner_stride]),
                           load(right + k * columns + i % kVectors * kLanes), sums[i]);
    }
  }
#pragma GCC unroll 16
  for (int64_t i = 0; i < kRows * kVectors; ++i) store(out + i / kVectors * columns + i % kVectors * kLanes, sums[i]);
}

// out [rows, columns] = or += left [rows, inner] times right [inner, columns], for whole blocks of rows and whole
// vectors of columns. Inlined, it knows most of its strides, which the general product of dense.h cannot.
HWY_INLINE void product(float* out, Left left, const float* right, int64_t rows, int64_t columns, int64_t inner,
                        bool add) {
  constexpr int64_t kRows = kRegisters / 4;
  for (int64_t row = 0; row < rows; row += kRows, out += kRows * columns, left.data += kRows * left.row_stride) {
    int64_t column = 0;
    for (; column + 2 * kLanes <= columns; column += 2 * kLanes)
      tile<kRows, 2>(out + column, left, right + column, columns, inner, add);
    if (column < columns) tile<kRows, 1>(out + column, left, right + column, columns, inner, add);
  }
}

constexpr hn::RebindToUnsigned<decltype(kFloats)> kWords;
using Words = hn::Vec<decltype(kWords)>;

// Wellons's lowbias32: a permutation in which every bit of the result depends on every bit of x.
HWY_INLINE Words scramble(Words x) {
  x = (x ^ hn::ShiftRight<16>(x)) * hn::Set(kWords, 0x7FEB352DU);
  x = (x ^ hn::ShiftRight<15>(x)) * hn::Set(kWords, 0x846CA68BU);
  return x ^ hn::ShiftRight<16>(x);
}
HWY_INLINE Words low_word(std::uint64_t value) { return hn::Set(kWords, static_cast<std::uint32_t>(value)); }

// Works through one head at a time, a block of queries at a time. Their scores lie as [keys, block], one query a lane,
// so the softmax needs no sum across lanes. The backward pass computes them again, which is cheaper than keeping them.
class Worker {
 public:
  static int64_t scratch_size(int64_t key_length, int64_t head_width) {
    const int64_t d = round_up(head_width, kLanes);
    return round_up(key_length, kBlock) * (4 * d + 3 * kBlock) + 4 * kBlock * d;
  }

  explicit Worker(const AttentionHeads& problem)
      : problem_(problem),
        d_(round_up(problem.head_width, kLanes)),
        width_(problem.heads * problem.head_width),
        values_offset_(problem.kv_heads * problem.head_width),
        group_(problem.heads / problem.kv_heads),
        padded_(round_up(problem.key_length, kBlock)),
        scale_(1 / std::sqrt(static_cast<float>(problem.head_width))) {
    float* next = problem.scratch;
    for (float** part : {&keys_, &values_, &key_grads_, &value_grads_})
      *part = std::exchange(next, next + padded_ * d_);
    for (float** part : {&weights_, &score_grads_, &kept_}) *part = std::exchange(next, next + padded_ * kBlock);
    for (float** part : {&queries_, &output_grads_, &transposed_, &result_})
      *part = std::exchange(next, next + kBlock * d_);
  }

  void forward(int64_t task, float* output) {
    start(task);
    for (int64_t first = 0; first < problem_.length; first += kBlock) {
      prefetch(output + offset(first, width_), width_, block_rows(first));
      const int64_t seen = weigh(first);
      drop(weights_, seen);
      product(result_, {weights_, 1, kBlock}, values_, kBlock, d_, seen, false);
      scatter(result_, output + offset(first, width_), width_, block_rows(first));
    }
  }

  void backward(int64_t task, const float* output_grad, float* query_grad, float* key_grad) {
    const int64_t stride = problem_.query_stride;
    start(task);
    if (task % group_ == 0) std::fill_n(key_grads_, 2 * padded_ * d_, 0.F);  // and those of the values
    for (int64_t first = 0; first < problem_.length; first += kBlock) {
      prefetch(output_grad + offset(first, width_), width_, block_rows(first));
      prefetch(query_grad + offset(first, stride), stride, block_rows(first));
      const int64_t seen = weigh(first);
      prefetch_keys(key_grad + key_offset(), first);
      gather(output_grad + offset(first, width_), width_, block_rows(first), output_grads_, kBlock);
      multiply_transposed(score_grads_, values_, seen, output_grads_);
      drop(score_grads_, seen);
      for (int64_t query = 0; query < kBlock; query += kLanes) softmax_backward(query, seen);
      drop(weights_, seen);
      product(value_grads_, {weights_, kBlock, 1}, output_grads_, seen, d_, kBlock, true);
      product(key_grads_, {score_grads_, kBlock, 1}, queries_, seen, d_, kBlock, true);
      product(result_, {score_grads_, 1, kBlock}, keys_, kBlock, d_, seen, false);
      scatter(result_, query_grad + offset(first, stride), stride, block_rows(first));
    }
    if ((task + 1) % group_ != 0) return;
    scatter(key_grads_, key_grad + key_offset(), problem_.key_stride, problem_.key_length);
    scatter(value_grads_, key_grad + key_offset() + values_offset_, problem_.key_stride, problem_.key_length);
  }

  void spell_out_kept(int64_t task, bool* kept) {
    task_ = task;
    for (int64_t first = 0; first < problem_.length; first += kBlock) {
      draw(first, padded_);
      for (int64_t query = 0; query < block_rows(first); ++query) {
        bool* row = kept + (task * problem_.length + first + query) * problem_.key_length;
        for (int64_t key = 0; key < problem_.key_length; ++key) row[key] = kept_[key * kBlock + query] != 0;
      }
    }
  }

 private:
  int64_t block_rows(int64_t first) const { return std::min(kBlock, problem_.length - first); }
  // Of this head's part of a position, in a tensor whose rows are `stride` wide.
  int64_t offset(int64_t position, int64_t stride) const {
    return (sequence_ * problem_.length + position) * stride + head_ * problem_.head_width;
  }
  int64_t key_offset() const { return key_offset(task_); }
  int64_t key_offset(int64_t task) const {
    return task / problem_.heads * problem_.key_length * problem_.key_stride +
           task % problem_.heads / group_ * problem_.head_width;
  }

  // A head's rows lie too far apart for the CPU to fetch them ahead by itself. A few at a time do not hold it up.
  HWY_INLINE void prefetch(const float* from, int64_t stride, int64_t rows) const {
    constexpr int64_t kLineFloats = 16;
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t i = 0; i < problem_.head_width; i += kLineFloats) __builtin_prefetch(from + row * stride + i, 0, 2);
    }
  }

  // A block of keys, and its values.
  HWY_INLINE void prefetch_keys(const float* keys, int64_t first) const {
    const int64_t rows = std::min(kBlock, problem_.key_length - first);
    if (rows <= 0) return;
    for (const int64_t part : {int64_t{0}, values_offset_})
      prefetch(keys + first * problem_.key_stride + part, problem_.key_stride, rows);
  }

  // Copies `rows` rows, and pads them with zeros both ways.
  void gather(const float* from, int64_t stride, int64_t rows, float* to, int64_t padded_rows) const {
    const int64_t width = problem_.head_width;
    const int64_t d = d_;
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t i = 0; i < width; i += kLanes) store(to + row * d + i, load(from + row * stride + i, width - i));
    }
    std::fill(to + rows * d, to + padded_rows * d, 0.F);
  }

  void scatter(const float* from, float* to, int64_t stride, int64_t rows) const {
    const int64_t width = problem_.head_width;
    const int64_t d = d_;
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t i = 0; i < width; i += kLanes) store(to + row * stride + i, load(from + row * d + i), width - i);
    }
  }

  // out [rows, block] = left [rows, d] times the transpose of `block`.
  void multiply_transposed(float* out, const float* left, int64_t rows, const float* block) {
    for (int64_t row = 0; row < kBlock; row += kLanes) {
      for (int64_t i = 0; i < d_; i += kLanes)
        transpose_square(block + row * d_ + i, d_, transposed_ + i * kBlock + row, kBlock);
    }
    product(out, {left, d_, 1}, transposed_, rows, kBlock, problem_.head_width, false);
  }

  void start(int64_t task) {
    task_ = task;
    sequence_ = task / problem_.heads;
    head_ = task % problem_.heads;
    prefetch(problem_.queries + offset(0, problem_.query_stride), problem_.query_stride, block_rows(0));
    if (task != problem_.begin && task % group_ != 0) return;  // The keys are those of the head before.
    const float* keys = problem_.keys + key_offset();
    gather(keys, problem_.key_stride, problem_.key_length, keys_, padded_);
    gather(keys + values_offset_, problem_.key_stride, problem_.key_length, values_, padded_);
  }

  // Fills `queries_`, `weights_` and `kept_` for the queries from `first`, and returns how many keys have a weight.
  int64_t weigh(int64_t first) {
    const int64_t seen = problem_.causal ? first + kBlock : padded_;
    const int64_t stride = problem_.query_stride;
    gather(problem_.queries + offset(first, stride), stride, block_rows(first), queries_, kBlock);
    if (const int64_t next = first + kBlock; next < problem_.length)
      prefetch(problem_.queries + offset(next, stride), stride, block_rows(next));
    multiply_transposed(weights_, keys_, seen, queries_);
    if (task_ + 1 < problem_.end) prefetch_keys(problem_.keys + key_offset(task_ + 1), first);
    for (int64_t query = 0; query < kBlock; query += kLanes) softmax(weights_ + query, first + query, seen);
    if (problem_.dropout > 0) draw(first, seen);
    return seen;
  }

  // Fills `kept_` with what dropout multiplies each weight by.
  void draw(int64_t first, int64_t seen) {
    const auto gain = static_cast<float>(1 / (1 - problem_.dropout));
    if (problem_.kept != nullptr) {
      std::fill_n(kept_, seen * kBlock, 0.F);
      for (int64_t query = 0; query < block_rows(first); ++query) {
        const bool* row = problem_.kept + (task_ * problem_.length + first + query) * problem_.key_length;
        for (int64_t key = 0; key < std::min(seen, problem_.key_length); ++key)
          kept_[key * kBlock + query] = gain * static_cast<float>(row[key]);
      }
      return;
    }
    const Words least = low_word(static_cast<std::uint64_t>(problem_.dropout * 0x1p32));
    const Words head = scramble(low_word(problem_.seed) + low_word(task_));
    for (int64_t query = 0; query < kBlock; query += kLanes) {
      // Each query counts through the keys from a start and by an odd step of its own.
      Words count = scramble(head + hn::Iota(kWords, static_cast<std::uint32_t>(first + query)));
      const Words step = scramble(count ^ low_word((problem_.seed >> 32U) + task_)) | low_word(1);
      for (int64_t key = 0; key < seen; ++key, count += step) {
        const auto dropped = hn::RebindMask(kFloats, scramble(count) < least);
        store(kept_ + key * kBlock + query, hn::IfThenZeroElse(dropped, all(gain)));
      }
    }
  }

  void drop(float* block, int64_t seen) const {
    if (problem_.dropout == 0) return;
    for (int64_t i = 0; i < seen * kBlock; i += kLanes) store(block + i, load(block + i) * load(kept_ + i));
  }

  // Turns the scores of one vector of queries, from the position `first`, into weights.
  void softmax(float* scores, int64_t first, int64_t seen) const {
    const int64_t length = problem_.key_length;
    const bool* mask = problem_.mask != nullptr ? problem_.mask + sequence_ * length : nullptr;
    const int64_t before_all = problem_.causal ? first : seen;  // the keys up to here come after no query
    const Floats scale = all(scale_);
    const Floats hidden = all(-kInfinity);
    Floats best = all(std::numeric_limits<float>::lowest());
    for (int64_t key = 0; key < seen; ++key) {
      Floats score = load(scores + key * kBlock) * scale;
      if (key >= length || (mask != nullptr && !mask[key])) {
        score = hidden;
      } else if (key > before_all) {
        score = hn::IfThenElse(hn::FirstN(kFloats, key - first), hidden, score);
      }
      store(scores + key * kBlock, score);
      best = hn::Max(best, score);  // a NaN that this misses still reaches the total
    }
    Floats total = all(0);
    for (int64_t i = 0; i < seen * kBlock; i += kBlock) {
      const Floats weight = exp_of_negative(load(scores + i) - best);
      store(scores + i, weight);
      total += weight;
    }
    const Floats share = hn::IfThenZeroElse(total == all(0), all(1) / total);
    for (int64_t i = 0; i < seen * kBlock; i += kBlock) store(scores + i, load(scores + i) * share);
  }

  // Turns the gradients of one vector of queries' weights into those of their scores.
  void softmax_backward(int64_t query, int64_t seen) {
    const float* weights = weights_ + query;
    float* grads = score_grads_ + query;
    const Floats scale = all(scale_);
    Floats mean = all(0);
    for (int64_t i = 0; i < seen * kBlock; i += kBlock) mean = hn::MulAdd(load(weights + i), load(grads + i), mean);
    for (int64_t i = 0; i < seen * kBlock; i += kBlock)
      store(grads + i, load(weights + i) * (load(grads + i) - mean) * scale);
  }

  AttentionHeads problem_;
  int64_t d_;  // the head width, rounded up
  int64_t width_;
  int64_t values_offset_;  // from the keys
  int64_t group_;
  int64_t padded_;  // the number of keys, rounded up
  float scale_;
  int64_t task_ = 0;
  int64_t sequence_ = 0;
  int64_t head_ = 0;
  float *keys_{}, *values_{}, *key_grads_{}, *value_grads_{};  // [padded, d]
  float *weights_{}, *score_grads_{}, *kept_{};                // [padded, block]
  float *queries_{}, *output_grads_{}, *result_{};             // [block, d]
  float* transposed_{};                                        // [d, block]
};

void forward(const AttentionHeads& heads, float* output) {
  Worker worker(heads);
  for (int64_t task = heads.begin; task < heads.end; ++task) worker.forward(task, output);
}

void backward(const AttentionHeads& heads, const float* output_grad, float* query_grad, float* key_grad) {
  Worker worker(heads);
  for (int64_t task = heads.begin; task < heads.end; ++task) worker.backward(task, output_grad, query_grad, key_grad);
}

void spell_out_kept(const AttentionHeads& heads, bool* kept) {
  Worker worker(heads);
  for (int64_t task = heads.begin; task < heads.end; ++task) worker.spell_out_kept(task, kept);
}

const AttentionKernels* attention_table() {
  static constexpr AttentionKernels kTable{Worker::scratch_size, forward, backward, spell_out_kept};
  return &kTable;
}

}  // namespace
}  // namespace tensordict::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensordict::detail {

HWY_EXPORT(attention_table);
const AttentionKernels* attention_kernels() { return HWY_DYNAMIC_DISPATCH(attention_table)(); }

}  // namespace tensordict::detail
#endif
