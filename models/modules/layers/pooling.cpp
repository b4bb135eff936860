#include <tensordict/models/modules/layers/layers.h>

#include <algorithm>

namespace tensordict::detail {
namespace {

struct PoolOptions {
  int64_t kernel_size = 0;
  int64_t stride = 0;
  int64_t padding = 0;
};

Fields pool_fields(PoolOptions& o) {
  return {Field("kernel_size", o.kernel_size, "One number, for every spatial dimension.")
              .at_least(1)
              .otherwise("all positions"),
          Field("stride", o.stride, "Likewise.").at_least(1).otherwise("`kernel_size`"),
          Field("padding", o.padding, "Likewise, and at most half of `kernel_size`. An average counts it as zeros.")
              .at_least(0)};
}

/// `x` is [rows, channels, positions...]. It is pooled as pictures, which have kernels and translations.
at::Tensor pooled(const at::Tensor& x, const PoolOptions& o, bool is_max) {
  const auto pool = [&](const at::Tensor& pictures, bool across) {
    const std::array size{o.kernel_size, across ? o.kernel_size : 1}, stride{o.stride, across ? o.stride : 1};
    const std::array padding{o.padding, across ? o.padding : 0};
    return is_max ? at::max_pool2d(pictures, size, stride, padding) : at::avg_pool2d(pictures, size, stride, padding);
  };
  if (x.dim() == 3) return pool(x.unsqueeze(3), false).squeeze(3);
  if (x.dim() == 4) return pool(x, true);
  const at::Tensor slices = pool(x.flatten(1, 2), true).unflatten(1, x.sizes().slice(1, 2));
  return pool(slices.flatten(3), false).unflatten(3, slices.sizes().slice(3));
}

template <bool kIsMax>
ModulePtr build_pool(const ModuleConfig& config) {
  const UnaryKeys keys = unary_keys(config);
  const int64_t rank = spatial_rank(config);
  const char* const label = kIsMax ? "max_pool" : "avg_pool";
  PoolOptions o = read_fields(config, pool_fields);
  if (o.kernel_size == 0) {
    if (o.stride != 0) config.fail("stride", "stride needs a kernel_size");
    if (o.padding != 0) config.fail("padding", "padding needs a kernel_size");
    return make_unary(keys, label, [rank](const at::Tensor& x) {
      return kIsMax ? x.flatten(-rank).amax(-1) : x.flatten(-rank).mean(-1);
    });
  }
  if (o.stride == 0) o.stride = o.kernel_size;
  if (o.padding > o.kernel_size / 2) {
    config.fail("padding",
                c10::str("padding is ", o.padding, ", which is more than half of kernel_size ", o.kernel_size));
  }
  const at::IntArrayRef positions = at::IntArrayRef(config.input_shape(0)).slice(1);
  if (o.kernel_size - 2 * o.padding > std::ranges::min(positions)) {
    config.fail("kernel_size",
                c10::str("a window of ", o.kernel_size, " does not fit the input's positions ", positions));
  }
  return make_unary(keys, label, [rank, o](const at::Tensor& x) {
    return on_rows(x, rank + 1, [&](const at::Tensor& rows) { return pooled(rows, o, kIsMax); });
  });
}

}  // namespace

void register_pooling(Registry& registry) {
  const char* const about =
      "Take the largest or the mean of each window of `[channels, ...]`, over 1, 2 or 3 spatial dimensions. Without "
      "`kernel_size` they pool all positions, and give `[channels]`.";
  registry.add_module(
      "max_pool", build_pool<true>,
      {about, pool_fields,
       "inputs: {planes: {shape: [8, 6, 7]}}\nmodel: {type: max_pool, in_keys: [planes], kernel_size: 2}"});
  registry.add_module(
      "avg_pool", build_pool<false>,
      {about, pool_fields, "inputs: {planes: {shape: [8, 6, 7]}}\nmodel: {type: avg_pool, in_keys: [planes]}"});
}

}  // namespace tensordict::detail
