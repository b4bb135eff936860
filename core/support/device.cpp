#include <tensordict/core/support/device.h>
#include <tensordict/core/support/message.h>

#include <torch/cuda.h>

namespace tensordict::detail {

void check_available(std::string_view op, at::Device device) {
  if (!device.is_cuda()) return;
  const c10::DeviceIndex count = torch::cuda::device_count();
  if (count == 0) fail<TypeError>(op, ": there is no GPU, or this LibTorch was built without CUDA");
  if (device.index() >= count) fail<TypeError>(op, ": there is no device ", device, "; the number of GPUs is ", +count);
}

}  // namespace tensordict::detail
