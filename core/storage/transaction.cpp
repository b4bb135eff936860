#include <tensordict/core/storage/transaction.h>
#include <tensordict/core/support/dtype.h>

#include <ATen/core/Formatting.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <ranges>

namespace tensordict::detail {
namespace {

bool autograd_forbids_writing(const at::Tensor& leaf) {
  const auto* view = torch::autograd::impl::get_view_autograd_meta(leaf);
  if (view != nullptr && view->has_bw_view()) {
    if (view->get_creation_meta() != torch::autograd::CreationMeta::DEFAULT) return true;
    if (leaf.requires_grad() && leaf._base().is_leaf()) return true;
  }
  return leaf.requires_grad() && leaf.is_leaf();
}

}  // namespace

Key Context::key(const std::string& name) const {
  std::vector<std::string> path;
  path.reserve(path_.size() + 1);
  for (const std::string* level : path_) path.push_back(*level);
  path.push_back(name);
  return path;
}

std::string Context::at(const std::string& name) const { return c10::str(op_, ": ", quote_key(key(name))); }

Extent::Extent(const at::Tensor& tensor) {
  if (tensor.numel() == 0 || tensor.is_meta() || tensor._is_zerotensor() || is_text(tensor)) return;
  int64_t elements = tensor.numel();
  if (!tensor.is_contiguous()) {
    elements = 1;
    for (int64_t dim = 0; dim < tensor.dim(); ++dim) elements += (tensor.size(dim) - 1) * tensor.stride(dim);
  }
  begin = reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr());
  end = begin + static_cast<std::uintptr_t>(elements) * tensor.itemsize();
}

void check_holds(const Context& context, const std::string& name, at::ScalarType dtype, const at::Scalar& value) {
  if (!can_hold(dtype, value))
    fail<TypeError>(context.at(name), " is ", dtype_name(dtype), ", which cannot hold ", value);
}

std::string write_obstacle(const at::Tensor& leaf, bool source_requires_grad) {
  if (leaf._is_zerotensor()) return " is one of autograd's zero tensors, which have no memory; clone it first";
  if (!leaf.is_contiguous()) {
    for (int64_t dim = 0; dim < leaf.dim(); ++dim) {
      if (leaf.size(dim) > 1 && leaf.stride(dim) == 0) return " is expanded, so its rows share memory; clone it first";
    }
  }
  if (leaf.is_inference() && !c10::InferenceMode::is_enabled()) {
    return " was made in inference mode and cannot be changed outside it; clone it first";
  }
  if ((source_requires_grad || leaf.requires_grad()) && c10::GradMode::is_enabled() && autograd_forbids_writing(leaf)) {
    return " cannot be changed in place while autograd tracks it; use set, or write under torch::NoGradGuard";
  }
  return {};
}

Transaction::~Transaction() {
  for (const auto& undo : std::views::reverse(undo_)) undo();
}

void Transaction::write(const std::string& name, const at::Tensor& leaf, const BatchIndex& index, Payload payload) {
  const at::Tensor& value = payload.tensor;
  if (payload.number) {
    check_holds(*this, name, leaf.scalar_type(), *payload.number);
  } else {
    if (value.scalar_type() != leaf.scalar_type()) {
      fail<TypeError>(at(name), " is ", dtype_name(leaf.scalar_type()), ", but the value is ",
                      dtype_name(value.scalar_type()));
    }
    const at::IntArrayRef features = leaf.sizes().slice(index.source_dims());
    if (!starts_with(value.sizes(), index.shape()) || value.sizes().slice(index.shape().size()) != features) {
      fail<ShapeError>(at(name), " needs a value of shape ", concat(index.shape(), features), ", but got ",
                       value.sizes());
    }
    if (value.is_meta() && !leaf.is_meta()) fail<TypeError>(at(name), " cannot take values from the meta device");
    if (is_text(leaf)) check_text_write(leaf, value, at(name));
  }
  const std::string obstacle = write_obstacle(leaf, value.defined() && value.requires_grad());
  if (!obstacle.empty()) fail<TypeError>(at(name), obstacle);
  writes_.push_back({leaf, &index, std::move(payload)});
}

void Transaction::copy_overlapping_sources() {
  c10::SmallVector<Extent, 8> targets;
  for (const Write& write : writes_) targets.emplace_back(write.leaf);
  std::ranges::sort(targets, {}, &Extent::begin);
  for (std::size_t i = 1; i < targets.size(); ++i) targets[i].end = std::max(targets[i].end, targets[i - 1].end);
  for (Write& write : writes_) {
    at::Tensor& value = write.payload.tensor;
    if (!value.defined()) continue;
    if (is_text(value)) value = clone_leaf(value);
    const Extent source(value);
    const auto* after = std::ranges::lower_bound(targets, source.end, {}, &Extent::begin);
    if (after != targets.begin() && std::prev(after)->end > source.begin) value = value.clone();
  }
}

void Transaction::commit() {
  copy_overlapping_sources();
  for (const Write& write : writes_) {
    if (write.payload.number) {
      write.index->fill(write.leaf, *write.payload.number);
    } else {
      write.index->write(write.leaf, write.payload.tensor);
    }
  }
  for (const auto& flush : flush_) flush();
  undo_.clear();
  for (const auto& tidy : tidy_) tidy();
}

}  // namespace tensordict::detail
