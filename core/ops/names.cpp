// The names of batch dimensions.

#include <tensordict/core/storage/plain.h>
#include <tensordict/core/storage/transaction.h>

namespace tensordict {

using namespace detail;

std::vector<std::string> TensorDict::names() const {
  DimNames names = storage_->dim_names();
  names.resize(batch_size().size());
  return names;
}

bool TensorDict::has_names() const { return !storage_->dim_names().empty(); }

TensorDict& TensorDict::set_names(const std::vector<std::string>& names) {
  if (!names.empty() && names.size() != batch_size().size()) {
    fail<ShapeError>("set_names: batch size ", batch_size(), " needs one name for each dimension, but got ",
                     show_names(names));
  }
  for (const std::string& name : names) {
    if (!name.empty() && std::ranges::count(names, name) > 1) {
      fail<ShapeError>("set_names: ", show_names(names), " has ", quote(name), " twice");
    }
  }
  if (const PlainStorage* plain = as_plain(*storage_); plain != nullptr && plain->parent() != nullptr) {
    const DimNames shared = plain->parent()->dim_names();
    if (resize_names(names, shared.size()) != shared) {
      fail<ShapeError>("set_names: ", show_names(names), " does not start with the parent's names ",
                       show_names(shared));
    }
  }
  Transaction tx("set_names", *storage_);
  storage_->set_dim_names(tx, resize_names(names, names.size()));
  tx.commit();
  return *this;
}

int64_t TensorDict::dim(std::string_view name) const {
  const DimNames known = names();
  const auto found = std::ranges::find(known, name);
  if (name.empty() || found == known.end()) {
    fail<IndexError>("dim: no dimension is named ", quote(name), "; the names are ", show_names(known));
  }
  return found - known.begin();
}

}  // namespace tensordict
