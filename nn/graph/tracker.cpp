#include <tensordict/core/support/message.h>
#include <tensordict/nn/graph/tracker.h>
#include <tensordict/nn/support/seal.h>

#include <c10/util/accumulate.h>

#include <algorithm>

namespace tensordict::detail {
namespace {

constexpr const char* kUnseen =
    "a read of a tensor's memory, as by data_ptr or accessor, cannot be recorded; use ATen's operations";

void set_seal(c10::StorageImpl& memory, bool sealed) { detail::seal(memory, sealed ? kUnseen : nullptr); }

std::string_view bytes_of(const at::Tensor& tensor) {
  return {static_cast<const char*>(tensor.storage().data()), tensor.storage().nbytes()};
}

}  // namespace

Tracker::~Tracker() {
  for (const auto& [address, block] : blocks_) {
    if (const auto memory = block.handle.lock(); memory && !block.is_weight) set_seal(*memory, false);
  }
}

bool Tracker::is_weight(const at::Tensor& tensor) const {
  const auto found = blocks_.find(memory_of(tensor));
  return found != blocks_.end() ? found->second.is_weight : registered_.contains(memory_of(tensor));
}

void Tracker::seal(const at::Tensor& tensor, bool sealed) const {
  const auto found = blocks_.find(memory_of(tensor));
  if (found == blocks_.end() || found->second.is_weight || found->second.source == Source::Numbers) return;
  set_seal(*tensor.storage().unsafeGetStorageImpl(), sealed);
}

Tracker::Known& Tracker::remember(const at::Tensor& tensor, ValueId value, int64_t writes) {
  Known known{.handle = decltype(Known::handle)(tensor.getIntrusivePtr()), .value = value, .writes = writes};
  return *(holders_[value] = &tensors_.emplace(tensor.unsafeGetTensorImpl(), std::move(known)).first->second);
}

ValueId Tracker::value_of(const at::Tensor& tensor) {
  const auto found = tensors_.find(tensor.unsafeGetTensorImpl());
  const auto memory = blocks_.find(memory_of(tensor));
  if (found == tensors_.end() && (memory == blocks_.end() || memory->second.is_weight)) {
    const ValueId value = writer_.add_weight(tensor);
    if (!registered_.contains(memory_of(tensor))) copies_[value] = tensor.clone();
    blocks_.emplace(memory_of(tensor), Block{.handle = tensor.storage().getWeakStorageImpl(),
                                             .base = &remember(tensor, value, 0),
                                             .source = Source::Weights,
                                             .is_weight = true});
    return value;
  }
  // `torch::tensor` and `data()` give another tensor on the whole of the same memory.
  if (found == tensors_.end() && tensor.storage_offset() == 0 && tensor.sizes().equals(memory->second.sizes) &&
      tensor.strides().equals(memory->second.strides)) {
    Known& base = *memory->second.base;
    holders_[base.value] = &base;
    made(tensor, writer_.emit("detach", {tensor_argument(base.value)}), memory->second.source);
    return value_of(tensor);
  }
  if (found == tensors_.end() || memory == blocks_.end()) {
    fail<Error>("a tensor that took another's memory outside ATen, as by set_data(), cannot be recorded");
  }
  Block& block = memory->second;
  if (block.source == Source::Numbers && block.bytes != bytes_of(tensor)) {
    block.bytes = bytes_of(tensor);
    block.base->value = writer_.add_weight(tensor.as_strided(block.sizes, block.strides, 0).clone());
    block.base->writes = ++block.writes;
  }
  Known& known = found->second;
  if (known.writes != block.writes) known.value = view_again(known, block.base->value);
  known.writes = block.writes;
  holders_[known.value] = &known;
  return known.value;
}

ValueId Tracker::view_again(const Known& known, ValueId base) {
  if (known.parent == nullptr) return base;
  Call call = *known.view;
  const ValueId parent = view_again(*known.parent, base);
  for (Argument& argument : call.arguments) std::ranges::replace(argument.values, known.parent_value, parent);
  return writer_.append(call, call.results.size())[known.result];
}

void Tracker::made(const at::Tensor& tensor, ValueId value, Source source) {
  if (tensors_.contains(tensor.unsafeGetTensorImpl())) return;
  const auto memory = blocks_.find(memory_of(tensor));
  if (memory == blocks_.end()) {
    blocks_.emplace(memory_of(tensor), Block{.handle = tensor.storage().getWeakStorageImpl(),
                                             .base = &remember(tensor, value, 0),
                                             .source = source,
                                             .sizes = at::DimVector(tensor.sizes()),
                                             .strides = at::DimVector(tensor.strides()),
                                             .bytes = std::string(source == Source::Numbers ? bytes_of(tensor) : "")});
    return;
  }
  Known& known = remember(tensor, value, memory->second.writes);
  if (memory->second.is_weight) return;  // Nothing writes to it, so no view of it is made again.
  const Call& call = graph_.calls.back();
  const auto root = [](const Known* view) {
    while (view->parent != nullptr) view = view->parent;
    return view;
  };
  for (const ValueId operand : call.operands()) {
    if (known.parent != nullptr || root(holders_.at(operand)) != memory->second.base) continue;
    known.parent = holders_.at(operand);
    known.parent_value = operand;
  }
  known.view = call;
  known.result = std::ranges::find(call.results, value) - call.results.begin();
}

void Tracker::written(const at::Tensor& tensor, ValueId value, Source source) {
  Block& block = blocks_.at(memory_of(tensor));
  Known& known = tensors_.at(tensor.unsafeGetTensorImpl());
  if (&known != block.base) {
    const at::IntArrayRef sizes = block.sizes;
    const ValueId flat = writer_.emit("arange", {plain_argument(c10::multiply_integers(sizes))});
    const ValueId positions = writer_.emit("reshape", {tensor_argument(flat), plain_argument(sizes)});
    block.base->value = writer_.scatter(block.base->value, sizes, view_again(known, positions), value);
  }
  known.value = value;
  known.writes = block.base->writes = ++block.writes;
  block.source = std::max(block.source, source);
  block.bytes = block.source == Source::Numbers ? bytes_of(tensor) : "";
}

}  // namespace tensordict::detail
