#include <tensordict/nn/simd/ancestors.h>

#include <algorithm>
#include <cmath>
#include <vector>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tensordict/nn/simd/ancestors.cpp"
#include <hwy/foreach_target.h>
// This must follow it.
#include <tensordict/nn/simd/math-inl.h>

HWY_BEFORE_NAMESPACE();
namespace tensordict::detail::HWY_NAMESPACE {
namespace {

// Takes one node at a time, with its ancestors in the lanes. Each step is done for all heads before the next, since the
// steps of one head would wait for each other.
class PathWorker {
 public:
  explicit PathWorker(const AncestorHeads& some)
      : p_(some),
        stride_((some.heads + 2 * some.kv_heads) * some.head_width),
        scale_(1 / std::sqrt(static_cast<float>(some.head_width))) {
    for (int64_t head = 0; head < p_.heads; ++head)
      keys_.push_back((p_.heads + head / (p_.heads / p_.kv_heads)) * p_.head_width);
  }

  void forward(float* output) {
    for (int64_t node = p_.first_node; node < p_.end_node; ++node) {
      weigh(node);
      for (int64_t head = p_.first_head; head < p_.end_head; ++head) {
        drop(node, head, weights(head));
        mix(weights(head), values(head), output + (node * p_.heads + head) * p_.head_width);
      }
    }
  }

  void backward(const float* output_grad, float* grad) {
    for (int64_t node = p_.first_node; node < p_.end_node; ++node) {
      weigh(node);
      const float* const given = output_grad + node * p_.heads * p_.head_width;
      for (int64_t head = p_.first_head; head < p_.end_head; ++head) {
        compare(given + head * p_.head_width, values(head), slopes(head));
        drop(node, head, slopes(head));
      }
      for (int64_t head = p_.first_head; head < p_.end_head; ++head) {
        through_softmax(weights(head), slopes(head));
        drop(node, head, weights(head));
      }
      for (int64_t head = p_.first_head; head < p_.end_head; ++head) {
        const int64_t query = node * stride_ + head * p_.head_width;
        mix(slopes(head), keys_[head], grad + query);
        spread(slopes(head), p_.packed + query, grad + keys_[head]);
        spread(weights(head), given + head * p_.head_width, grad + values(head));
      }
    }
  }

 private:
  int64_t values(int64_t head) const { return keys_[head] + p_.kv_heads * p_.head_width; }
  float* weights(int64_t head) { return numbers_.data() + 2 * head * room_; }
  float* slopes(int64_t head) { return weights(head) + room_; }

  // Finds the node's path, and sets `weights`.
  void weigh(int64_t node) {
    length_ = p_.depths[node] + 1;
    if (length_ > room_) {
      room_ = round_up(2 * length_, kLanes);
      path_.resize(room_);
      numbers_.resize(2 * p_.heads * room_);
    }
    for (int64_t row = node, k = length_; k-- > 0; row = p_.parents[row]) path_[k] = row * stride_;
    for (int64_t head = p_.first_head; head < p_.end_head; ++head)
      compare(p_.packed + node * stride_ + head * p_.head_width, keys_[head], weights(head));
    for (int64_t head = p_.first_head; head < p_.end_head; ++head) softmax(weights(head));
  }

  // The products of `vector` with what lies at `column` in each row of the path, and zeros after them.
  HWY_INLINE void compare(const float* vector, int64_t column, float* products) const {
    const float* const rows = p_.packed + column;
    for (int64_t first = 0; first < length_; first += kLanes) {
      const int64_t* const path = path_.data() + first;
      store(products + first,
            sum_rows(length_ - first, p_.head_width, [=](int64_t k, int64_t i, int64_t left) HWY_ATTR {
              return load(vector + i, left) * load(rows + path[k] + i, left);
            }));
    }
  }

  HWY_INLINE void softmax(float* scores) const {
    const auto score = [&](int64_t k) HWY_ATTR {
      return first_lanes(load(scores + k) * all(scale_), length_ - k, all(-kInfinity));
    };
    Floats best = score(0), total = all(0);
    // A NaN that this misses still reaches the total.
    for (int64_t k = kLanes; k < length_; k += kLanes) best = hn::Max(best, score(k));
    best = hn::MaxOfLanes(kFloats, best);
    for (int64_t k = 0; k < length_; k += kLanes) {
      const Floats weight = exp_of_negative(score(k) - best);
      total += weight;
      store(scores + k, weight);
    }
    total = hn::SumOfLanes(kFloats, total);
    for (int64_t k = 0; k < length_; k += kLanes) store(scores + k, load(scores + k) / total);
  }

  // Turns the gradient of the weights into that of the products.
  HWY_INLINE void through_softmax(const float* shares, float* grad) const {
    Floats mean = all(0);
    for (int64_t k = 0; k < length_; k += kLanes) mean = hn::MulAdd(load(shares + k), load(grad + k), mean);
    mean = hn::SumOfLanes(kFloats, mean);
    for (int64_t k = 0; k < length_; k += kLanes)
      store(grad + k, (load(grad + k) - mean) * load(shares + k) * all(scale_));
  }

  HWY_INLINE void drop(int64_t node, int64_t head, float* numbers) const {
    if (p_.kept == nullptr) return;
    const auto factor = static_cast<float>(1 / (1 - p_.dropout));
    for (int64_t k = 0; k < length_; ++k) numbers[k] *= p_.kept[(p_.starts[node] + k) * p_.heads + head] ? factor : 0;
  }

  // The weighted sum of what lies at `column` in the rows of the path.
  HWY_INLINE void mix(const float* factors, int64_t column, float* sum) const {
    for (int64_t i = 0; i < p_.head_width; i += kLanes) {
      const int64_t left = p_.head_width - i;
      const float* const rows = p_.packed + column + i;
      Floats total = all(0);
      for (int64_t k = 0; k < length_; ++k) total = hn::MulAdd(all(factors[k]), load(rows + path_[k], left), total);
      store(sum + i, total, left);
    }
  }

  // Adds a multiple of `vector` to each of the `rows` of the path.
  HWY_INLINE void spread(const float* factors, const float* vector, float* rows) const {
    const int64_t* const path = path_.data();
    const int64_t length = length_, width = p_.head_width;
    for (int64_t i = 0; i < width; i += kLanes) {
      const int64_t left = width - i;
      const Floats part = load(vector + i, left);
      for (int64_t k = 0; k < length; ++k) {
        float* const to = rows + path[k] + i;
        store(to, hn::MulAdd(all(factors[k]), part, load(to, left)), left);
      }
    }
  }

  AncestorHeads p_;
  int64_t stride_;
  float scale_;
  std::vector<int64_t> keys_;  // where in a row each head finds them
  int64_t length_ = 0;
  int64_t room_ = 0;
  std::vector<int64_t> path_;  // where each of its rows begins
  std::vector<float> numbers_;
};

void ancestors_forward(const AncestorHeads& some, float* output) { PathWorker(some).forward(output); }
void ancestors_backward(const AncestorHeads& some, const float* output_grad, float* packed_grad) {
  PathWorker(some).backward(output_grad, packed_grad);
}

const AncestorKernels* ancestor_table() {
  static constexpr AncestorKernels kTable{ancestors_forward, ancestors_backward};
  return &kTable;
}

}  // namespace
}  // namespace tensordict::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensordict::detail {

HWY_EXPORT(ancestor_table);
const AncestorKernels* ancestor_kernels() { return HWY_DYNAMIC_DISPATCH(ancestor_table)(); }

}  // namespace tensordict::detail
#endif
