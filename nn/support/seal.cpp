#include <tensordict/nn/support/seal.h>

#include <torch/version.h>

namespace tensordict::detail {
namespace {

#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 14
// These versions have no call that lifts a seal. An explicit instantiation may name the private flag.
bool& seal_flag(c10::StorageImpl& memory);
template <bool c10::StorageImpl::* kFlag>
struct SealFlag {
  friend bool& seal_flag(c10::StorageImpl& memory) { return memory.*kFlag; }
};
template struct SealFlag<&c10::StorageImpl::throw_on_immutable_data_ptr_>;
void lift_seal(c10::StorageImpl& memory) { seal_flag(memory) = false; }
#else
void lift_seal(c10::StorageImpl& memory) { memory.clear_data_ptr_access_error_msg_(); }
#endif

}  // namespace

void seal(c10::StorageImpl& memory, const char* message) {
  if (message == nullptr) return lift_seal(memory);
  memory.release_data_and_set_meta_custom_data_ptr_error_msg_(message);  // which releases nothing
}

}  // namespace tensordict::detail
