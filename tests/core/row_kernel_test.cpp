#include <tensordict/core/index/row_kernel.h>

#include <ATen/Parallel.h>
#include <catch2/catch_test_macros.hpp>
#include <torch/types.h>

namespace tensordict::detail::row_kernel_test {

namespace {

/// The output lies between two rows that must stay as they are.
bool gathers_like_index_select(int64_t width, int64_t count) {
  const at::Tensor source = torch::randint(1, 256, {37, width}, at::kByte);
  const at::Tensor rows = torch::randint(37, {count}, at::kLong);
  const at::Tensor tagged = rows + (int64_t{5} << 32);
  const at::Tensor out = torch::zeros({count + 2, width}, at::kByte);
  gather_rows(bytes_for_writing(out) + width, bytes_of(source), width,
              {tagged.const_data_ptr<int64_t>(), count, 0xffffffff});
  return out.equal(torch::constant_pad_nd(source.index_select(0, rows), {0, 0, 1, 1}));
}

}  // namespace

TEST_CASE("the row kernel gathers like index_select at every width") {
  torch::manual_seed(0);
  for (int64_t width = 0; width <= 1100; width += width < 300 ? 1 : 37) {
    for (const int64_t count : {0, 1, 32, 33, 70}) {
      CAPTURE(width, count);
      REQUIRE(gathers_like_index_select(width, count));
    }
  }
}

TEST_CASE("the row kernel gathers like index_select on several threads") {
  torch::manual_seed(0);
  const int threads = at::get_num_threads();
  at::set_num_threads(3);
  for (const int64_t width : {1, 7, 256, 333}) CHECK(gathers_like_index_select(width, 20'011));
  CHECK(gathers_like_index_select(200'003, 5));
  at::set_num_threads(threads);
}

TEST_CASE("the row kernel scatters like index_copy at every width") {
  torch::manual_seed(0);
  for (int64_t width = 0; width <= 300; ++width) {
    const at::Tensor values = torch::randint(1, 256, {20, width}, at::kByte);
    const at::Tensor rows = torch::randperm(37, at::kLong).slice(0, 0, 20);
    const at::Tensor target = torch::zeros({37, width}, at::kByte);
    const at::Tensor expected = target.index_copy(0, rows, values);
    scatter_rows(bytes_for_writing(target), bytes_of(values), width, {rows.const_data_ptr<int64_t>(), 20});
    CAPTURE(width);
    REQUIRE(target.equal(expected));
  }
}

TEST_CASE("a quickly allocated tensor is like one of LibTorch's own") {
  for (const int64_t rows : {0, 1, 3, 1000, 100'000}) {
    CAPTURE(rows);
    const at::Tensor tensor = allocate({rows, 2}, at::kFloat).fill_(7);
    const at::Tensor wanted = torch::full({rows, 2}, 7.F);
    CHECK(reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr()) % 64 == 0);
    CHECK(tensor.key_set() == wanted.key_set());
    CHECK(tensor.strides() == wanted.strides());
    CHECK(at::_lazy_clone(tensor).add_(1).equal(wanted + 1));
    CHECK(tensor.resize_({rows + 50, 2}).slice(0, 0, rows).equal(wanted));
  }
  const c10::InferenceMode inference;
  CHECK(allocate({2}, at::kLong).is_inference());
}

}  // namespace tensordict::detail::row_kernel_test
