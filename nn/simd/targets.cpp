#include <tensordict/nn/simd/targets.h>

#include <hwy/targets.h>

namespace tensordict::detail {

void for_each_simd_target(const std::function<void(const char*)>& work) {
  struct Restore {
    ~Restore() { hwy::SetSupportedTargetsForTest(0); }
  } const restore;
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    work(hwy::TargetName(target));
  }
}

}  // namespace tensordict::detail
