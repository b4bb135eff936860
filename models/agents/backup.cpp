#include <tensordict/core/index/row_kernel.h>
#include <tensordict/models/agents/backup.h>

#include <algorithm>

namespace tensordict::detail {

void Backup::take(const TensorDict& state) {
  const at::NoGradGuard no_grad;
  originals_ = state.values(Scope::Leaves);
  copies_.resize(originals_.size());
  for (std::size_t i = 0; i < copies_.size(); ++i) {
    const at::Tensor& original = originals_[i].tensor();
    at::Tensor& copy = copies_[i];
    const bool fits = copy.defined() && copy.dtype() == original.dtype() && copy.sizes() == original.sizes();
    if (fits && is_raw(original) && is_raw(copy)) {
      std::copy_n(bytes_of(original), original.nbytes(), bytes_for_writing(copy));
    } else {
      copy = original.clone();
    }
  }
}

void Backup::put_back() const {
  const at::NoGradGuard no_grad;
  for (std::size_t i = 0; i < copies_.size(); ++i) originals_[i].tensor().copy_(copies_[i]);
}

}  // namespace tensordict::detail
