#include <tensordict/nn/simd/short_attention.h>

#include <algorithm>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tensordict/nn/simd/short_attention.cpp"
#include <hwy/foreach_target.h>
// This must follow it.
#include <tensordict/nn/simd/math-inl.h>

HWY_BEFORE_NAMESPACE();
namespace tensordict::detail::HWY_NAMESPACE {
namespace {

constexpr int64_t kTile = 4;

// A matrix of vectors, with room for whole tiles.
struct Stacked {
  float* data;
  int64_t row;
  int64_t column = kLanes;

  float* at(int64_t r, int64_t c) const { return data + r * row + c * column; }
  Stacked transposed() const { return {data, column, row}; }
};

// Lane by lane, c = a b times `scale`. What lies beyond `rows` and `columns` is computed too, and never read.
HWY_NOINLINE void multiply_lanes(Stacked c, Stacked a, Stacked b, int64_t rows, int64_t depth, int64_t columns,
                                 float scale) {
  constexpr int64_t kColumns = kRegisters / 8;
  for (int64_t row = 0; row < rows; row += kTile) {
    for (int64_t column = 0; column < columns; column += kColumns) {
      std::array<Floats, kTile * kColumns> sums;
#pragma GCC unroll 16
      for (Floats& sum : sums) sum = all(0);
      const float *left = a.at(row, 0), *right = b.at(0, column);
      for (int64_t k = 0; k < depth; ++k, left += a.column, right += b.row) {
#pragma GCC unroll 16
        for (int64_t i = 0; i < kTile * kColumns; ++i)
          sums[i] = hn::MulAdd(load(left + i / kColumns * a.row), load(right + i % kColumns * b.column), sums[i]);
      }
#pragma GCC unroll 16
      for (int64_t i = 0; i < kTile * kColumns; ++i)
        store(c.at(row + i / kColumns, column + i % kColumns), sums[i] * all(scale));
    }
  }
}

int64_t short_scratch_size(const ShortAttention& p) {
  const int64_t positions = round_up(std::max(p.length, p.key_length), kTile);
  return (5 * round_up(p.width, kTile) + 2 * positions) * positions * kLanes;
}

// Works through `kLanes` heads at a time.
class LaneWorker {
 public:
  LaneWorker(const ShortAttention& problem, float* scratch) : p_(problem) {
    std::fill_n(scratch, short_scratch_size(p_), 0.F);  // The padding might otherwise hold numbers that are slow.
    const int64_t positions = round_up(std::max(p_.length, p_.key_length), kTile);
    const auto take = [&](int64_t columns) {
      return Stacked{std::exchange(scratch, scratch + positions * columns * kLanes), columns * kLanes};
    };
    for (Stacked* part : {&queries_, &keys_, &values_, &given_, &result_}) *part = take(round_up(p_.width, kTile));
    for (Stacked* part : {&weights_, &others_}) *part = take(positions);
  }

  void forward() {
    for (int64_t first = 0; first < p_.sequences * p_.heads; first += kLanes) {
      weigh(first);
      multiply_lanes(result_, weights_, values_, p_.length, p_.key_length, p_.width, 1);
      scatter(p_.output, p_.length);
    }
  }

  void backward(const HeadRows* grads) {
    for (int64_t first = 0; first < p_.sequences * p_.heads; first += kLanes) {
      weigh(first);
      gather(p_.output, given_, p_.length, p_.width);
      multiply_lanes(others_, given_, values_.transposed(), p_.length, p_.width, p_.key_length, 1);
      for (int64_t i = 0; i < p_.length; ++i) {
        Floats mean = all(0);
        for (int64_t j = 0; j < p_.key_length; ++j)
          mean = hn::MulAdd(load(weights_.at(i, j)), load(others_.at(i, j)), mean);
        for (int64_t j = 0; j < p_.key_length; ++j)
          store(others_.at(i, j), (load(others_.at(i, j)) - mean) * load(weights_.at(i, j)));
      }
      multiply_lanes(result_, others_, keys_, p_.length, p_.key_length, p_.width, p_.scale);
      scatter(grads[0], p_.length);
      multiply_lanes(result_, others_.transposed(), queries_, p_.key_length, p_.length, p_.width, p_.scale);
      scatter(grads[1], p_.key_length);
      multiply_lanes(result_, weights_.transposed(), given_, p_.key_length, p_.length, p_.width, 1);
      scatter(grads[2], p_.key_length);
    }
  }

 private:
  std::array<float*, kLanes> starts(const HeadRows& rows) const {
    std::array<float*, kLanes> found{};
    for (int64_t lane = 0; lane < kLanes; ++lane)
      found[lane] = rows.data + sequence_[lane] * rows.sequence + head_[lane] * rows.head;
    return found;
  }

  void gather(const HeadRows& from, Stacked to, int64_t positions, int64_t width) const {
    const std::array<float*, kLanes> heads = starts(from);
    for (int64_t i = 0; i < positions; ++i) {
      for (int64_t k = 0; k < width; k += kLanes) {
        const int64_t at = i * from.position + k, left = std::min(kLanes, width - k);
        transpose_rows([&](int64_t lane) HWY_ATTR { return load(heads[lane] + at, left); }, kLanes,
                       [&](int64_t j, Floats lanes) HWY_ATTR { store(to.at(i, k + j), lanes); }, left);
      }
    }
  }

  void scatter(const HeadRows& to, int64_t positions) const {
    const std::array<float*, kLanes> heads = starts(to);
    for (int64_t i = 0; i < positions; ++i) {
      for (int64_t k = 0; k < p_.width; k += kLanes) {
        const int64_t at = i * to.position + k, left = std::min(kLanes, p_.width - k);
        transpose_rows([&](int64_t j) HWY_ATTR { return load(result_.at(i, k + j)); }, left,
                       [&](int64_t lane, Floats row) HWY_ATTR { store(heads[lane] + at, row, left); }, kLanes);
      }
    }
  }

  // Fetches the heads from `first`, and sets `weights_`. Lanes beyond the last head repeat it.
  void weigh(int64_t first) {
    int64_t sequence = first / p_.heads, head = first % p_.heads;
    for (int64_t lane = 0; lane < kLanes; ++lane) {
      sequence_[lane] = sequence;
      head_[lane] = head;
      if (first + lane + 1 >= p_.sequences * p_.heads || ++head < p_.heads) continue;
      head = 0;
      ++sequence;
    }
    gather(p_.queries, queries_, p_.length, p_.width);
    gather(p_.keys, keys_, p_.key_length, p_.width);
    gather(p_.values, values_, p_.key_length, p_.width);
    const bool masked = p_.mask.data != nullptr;
    if (masked) gather(p_.mask, others_, p_.length, p_.key_length);
    multiply_lanes(weights_, queries_, keys_.transposed(), p_.length, p_.width, p_.key_length, p_.scale);
    for (int64_t i = 0; i < p_.length; ++i) {
      const int64_t seen = p_.causal ? std::min(i + 1, p_.key_length) : p_.key_length;
      Floats best = all(-kInfinity), total = all(0);
      for (int64_t j = 0; j < seen; ++j) {
        if (masked) store(weights_.at(i, j), load(weights_.at(i, j)) + load(others_.at(i, j)));
        best = hn::Max(best, load(weights_.at(i, j)));  // A NaN that this misses still reaches the total.
      }
      best = hn::IfThenZeroElse(best == all(-kInfinity), best);
      for (int64_t j = 0; j < seen; ++j) {
        const Floats weight = exp_of_negative(load(weights_.at(i, j)) - best);
        total += weight;
        store(weights_.at(i, j), weight);
      }
      const Floats share = hn::IfThenZeroElse(total == all(0), all(1) / total);
      for (int64_t j = 0; j < p_.key_length; ++j)
        store(weights_.at(i, j), j < seen ? load(weights_.at(i, j)) * share : all(0));
    }
  }

  const ShortAttention& p_;
  Stacked queries_{}, keys_{}, values_{}, given_{}, result_{}, weights_{}, others_{};
  std::array<int64_t, kLanes> sequence_{};
  std::array<int64_t, kLanes> head_{};
};

void short_forward(const ShortAttention& problem, float* scratch) { LaneWorker(problem, scratch).forward(); }
void short_backward(const ShortAttention& problem, const HeadRows* grads, float* scratch) {
  LaneWorker(problem, scratch).backward(grads);
}

const ShortAttentionKernels* short_attention_table() {
  static constexpr ShortAttentionKernels kTable{short_scratch_size, short_forward, short_backward};
  return &kTable;
}

}  // namespace
}  // namespace tensordict::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensordict::detail {

HWY_EXPORT(short_attention_table);
const ShortAttentionKernels* short_attention_kernels() { return HWY_DYNAMIC_DISPATCH(short_attention_table)(); }

}  // namespace tensordict::detail
#endif
