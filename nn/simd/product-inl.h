// The product of dense.h: how b is packed, and how each shape is cut into tiles.

#if defined(TENSORDICT_SIMD_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TENSORDICT_SIMD_PRODUCT_INL_H
#undef TENSORDICT_SIMD_PRODUCT_INL_H
#else
#define TENSORDICT_SIMD_PRODUCT_INL_H
#endif

#include <tensordict/nn/simd/tile-inl.h>

HWY_BEFORE_NAMESPACE();
namespace tensordict::detail::HWY_NAMESPACE {

// A block of a stays in the second cache while the panels of b pass it.
inline constexpr int64_t kBlockRows = 48 * kTileRows;
inline constexpr int64_t kBlockDepth = 256;
// From so many rows on, a product repays copying parts of b.
inline constexpr int64_t kManyRows = 16;
inline constexpr int64_t kNearColumns = 4 * kPanel;

// Packed, b is a sequence of panels [depth, kPanel]. The last is padded with zeros only to whole vectors.
inline int64_t packed_size(int64_t depth, int64_t columns) { return depth * round_up(columns, kLanes); }
HWY_INLINE int64_t panel_row(int64_t columns_left) { return std::min(kPanel, round_up(columns_left, kLanes)); }

inline void pack(const float* b, int64_t b_row, int64_t b_column, int64_t depth, int64_t columns, float* out) {
  for (int64_t column = 0; column < columns; column += kLanes) {
    const int64_t panel = column / kPanel * kPanel;
    const int64_t to_row = panel_row(columns - panel);
    const int64_t width = std::min(kLanes, columns - column);
    const float* from = b + column * b_column;
    float* to = out + panel * depth + column - panel;
    int64_t k = 0;
    if (b_column == 1) {
      for (; k < depth; ++k) store(to + k * to_row, load(from + k * b_row, width));
    } else if (b_row == 1) {
      for (; k < depth; k += kLanes)
        transpose_part(from + k, b_column, to + k * to_row, to_row, width, std::min(kLanes, depth - k), kLanes);
    }
    for (; k < depth; ++k) {
      store(to + k * to_row, all(0));
      for (int64_t i = 0; i < width; ++i) to[k * to_row + i] = from[k * b_row + i * b_column];
    }
  }
}

// Each of `kLanes` rows of a times one contiguous column.
HWY_INLINE Floats dot_products(const float* a, int64_t a_row, const float* column, int64_t depth) {
  std::array<Floats, kLanes> sums;
#pragma GCC unroll 16
  for (int64_t r = 0; r < kLanes; ++r) sums[r] = all(0);
  for (int64_t k = 0; k < depth; k += kLanes) {
    const Floats factor = load(column + k);
#pragma GCC unroll 16
    for (int64_t r = 0; r < kLanes; ++r) sums[r] = hn::MulAdd(load(a + r * a_row + k, depth - k), factor, sums[r]);
  }
  return sum_each(sums);
}

// A few columns would leave most lanes of a tile idle. These products put the rows of c in the lanes instead.
HWY_INLINE bool is_narrow(const DenseProduct& p) {
  if (p.columns > kLanes / 2 || p.rows < kLanes) return false;
  constexpr int64_t kCostOfSum = 8;  // across lanes, in multiply-adds
  return p.a_row == 1 || (p.a_column == 1 && p.columns * (p.depth / kLanes + kCostOfSum) < p.depth);
}

inline void multiply_narrow(const DenseProduct& p, const float* b, int64_t b_row) {
  HWY_ALIGN std::array<float, kLanes / 2 * kBlockRows> sums;  // c, transposed
  if (p.a_row == 1) {
    const DenseProduct swapped{.rows = p.columns,
                               .depth = p.depth,
                               .columns = p.rows,
                               .a = b,
                               .a_row = 1,
                               .a_column = b_row,
                               .c = sums.data(),
                               .c_row = kBlockRows};
    for (int64_t row = 0; row < p.rows; row += kPanel) multiply_panel(swapped, row, p.a + row, p.a_column);
  } else {
    HWY_ALIGN std::array<float, kBlockDepth> factors;
    for (int64_t column = 0; column < p.columns; ++column) {
      store(&factors[(p.depth - 1) / kLanes * kLanes], all(0));
      for (int64_t k = 0; k < p.depth; ++k) factors[k] = b[k * b_row + column];
      for (int64_t next = 0; next < p.rows; next += kLanes) {
        const int64_t row = std::min(next, p.rows - kLanes);
        store(&sums[column * kBlockRows + row], dot_products(p.a + row * p.a_row, p.a_row, factors.data(), p.depth));
      }
    }
  }
  for (int64_t column = 0; column < p.columns; ++column) {
    const float bias = p.bias != nullptr ? p.bias[column] : 0;
    for (int64_t row = 0; row < p.rows; ++row) {
      float& c = p.c[row * p.c_row + column];
      c = sums[column * kBlockRows + row] + bias + (p.accumulate ? c : 0);
      if (p.relu && c < 0) c = 0;
    }
  }
}

// `p` is a block, from `first` of a whole product's `depth`. Its b is still that of the whole.
inline void multiply_block(const DenseProduct& p, int64_t first, int64_t depth) {
  const bool packed = p.b_row == DenseProduct::kPacked;
  HWY_ALIGN std::array<float, kBlockDepth * kPanel> copy;
  for (int64_t column = 0; column < p.columns; column += kPanel) {
    const int64_t b_row = packed ? panel_row(p.columns - column) : p.b_row;
    const float* b = p.b + (packed ? column * depth : column * p.b_column) + first * b_row;
    const bool is_turned = !packed && p.b_column != 1;
    // Rows that lie far apart compete for the same few lines of the cache.
    const bool is_copied = is_turned || (b_row > kNearColumns && p.rows >= kManyRows);
    if (is_copied)
      pack(b, b_row, is_turned ? p.b_column : 1, p.depth, std::min(kPanel, p.columns - column), copy.data());
    const int64_t row = is_copied ? panel_row(p.columns - column) : b_row;
    if (is_narrow(p)) return multiply_narrow(p, is_copied ? copy.data() : b, row);
    multiply_panel(p, column, is_copied ? copy.data() : b, row);
  }
}

HWY_NOINLINE inline void multiply_in_blocks(const DenseProduct& p) {
  const int64_t parts = std::max<int64_t>((p.depth + kBlockDepth - 1) / kBlockDepth, 1);
  for (int64_t row = 0; row < p.rows; row += kBlockRows) {
    DenseProduct block = p;
    block.rows = std::min(kBlockRows, p.rows - row);
    block.c += row * p.c_row;
    for (int64_t part = 0; part < parts; ++part) {
      const int64_t first = part * kBlockDepth;
      block.depth = std::min(kBlockDepth, p.depth - first);
      block.a = p.a + row * p.a_row + first * p.a_column;
      block.relu = p.relu && part == parts - 1;
      multiply_block(block, first, p.depth);
      block.bias = nullptr;
      block.accumulate = true;
    }
  }
}

// For a few rows, copying a b whose columns are contiguous would cost more than the product. So each element of c is
// a dot product, and a vector's worth of them are added up at once.
template <int64_t kRows>
HWY_NOINLINE void multiply_by_dots(const DenseProduct& p, int64_t first) {
  constexpr int64_t kColumns = kLanes / kRows;
  std::array<const float*, kRows> rows{};
  for (int64_t r = 0; r < kRows; ++r) rows[r] = p.a + std::min(first + r, p.rows - 1) * p.a_row;
  for (int64_t column = 0; column < p.columns; column += kColumns) {
    const int64_t width = std::min(kColumns, p.columns - column);
    std::array<Floats, kLanes> sums;
#pragma GCC unroll 16
    for (Floats& sum : sums) sum = all(0);
    const auto add = [&](int64_t k, int64_t left) HWY_ATTR {
#pragma GCC unroll 16
      for (int64_t i = 0; i < kLanes; ++i) {
        const float* b = p.b + (column + std::min(i % kColumns, width - 1)) * p.b_column;
        sums[i] = hn::MulAdd(load(rows[i / kColumns] + k, left), load(b + k, left), sums[i]);
      }
    };
    int64_t k = 0;
    for (; k + kLanes <= p.depth; k += kLanes) add(k, kLanes);
    if (k < p.depth) add(k, p.depth - k);
    const Floats all_sums = sum_each(sums);
    for (int64_t r = 0; r < kRows && first + r < p.rows; ++r) {
      float* const c = p.c + (first + r) * p.c_row + column;
      Floats own = hn::TableLookupLanes(
          all_sums, hn::IndicesFromVec(kFloats, hn::And(hn::Iota(hn::RebindToSigned<decltype(kFloats)>(), r * kColumns),
                                                        hn::Set(hn::RebindToSigned<decltype(kFloats)>(), kLanes - 1))));
      if (p.bias != nullptr) own += load(p.bias + column, width);
      if (p.accumulate) own += load(c, width);
      store(c, p.relu ? relu(own) : own, width);
    }
  }
}

inline void multiply(const DenseProduct& p) {
  if (p.rows <= DenseProduct::kFewRows && p.b_row == 1 && p.b_column != 1 && p.a_column == 1) {
    constexpr int64_t kMostRows = kLanes / 4;
    for (int64_t row = 0; row < p.rows; row += kMostRows) {
      // NOLINTNEXTLINE(misc-redundant-expression): they differ for vectors of more than four lanes.
      p.rows - row == 1 ? multiply_by_dots<1>(p, row) : multiply_by_dots<kMostRows>(p, row);
    }
    return;
  }
  if (p.rows < 1 || p.rows > kTileRows || p.b_row != DenseProduct::kPacked) return multiply_in_blocks(p);
  // One row of tiles reads b once, from end to end.
  for (int64_t column = 0; column < p.columns; column += kPanel)
    multiply_panel(p, column, p.b + column * p.depth, panel_row(p.columns - column));
}

}  // namespace tensordict::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
