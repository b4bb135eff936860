#include <tensordict/models/train/mpi_calls.h>
#include <tensordict/models/train/ranks.h>

#include <ATen/ATen.h>

namespace tensordict {
namespace {

template <class Sequence>
Sequence broadcast_sequence(Sequence values, int from) {
  std::uint64_t length = values.size();
  detail::mpi::broadcast(&length, sizeof length, from);
  values.resize(length);
  detail::mpi::broadcast(values.data(), length * sizeof(values[0]), from);
  return values;
}

/// `leaf` matters only on the rank `from`.
at::Tensor broadcast_tensor(const Ranks& ranks, const at::Tensor& leaf, int from) {
  const std::vector<int64_t> sizes = ranks.broadcast(leaf.sizes().vec(), from);
  const auto dtype =
      static_cast<at::ScalarType>(ranks.broadcast(std::vector{static_cast<int64_t>(leaf.scalar_type())}, from)[0]);
  at::Tensor copy = at::empty(sizes, dtype);
  if (ranks.rank() == from) copy.copy_(leaf.detach());
  detail::mpi::broadcast(copy.mutable_data_ptr(), copy.nbytes(), from);
  return copy;
}

Texts broadcast_texts(const Ranks& ranks, const Texts& texts, int from) {
  const std::vector<int64_t> shape = ranks.broadcast(texts.shape().value_or(std::vector<int64_t>()), from);
  std::vector<std::string> strings = texts.strings();
  strings.resize(c10::multiply_integers(shape));
  for (std::string& text : strings) text = ranks.broadcast(std::move(text), from);
  return {std::move(strings), shape};
}

}  // namespace

Ranks Ranks::join() {
  Ranks ranks;
  if (const std::optional<detail::mpi::World> world = detail::mpi::start()) {
    ranks.rank_ = world->rank;
    ranks.size_ = world->size;
    ranks.local_rank_ = world->local_rank;
    ranks.started_mpi_ = world->started_here;
  }
  return ranks;
}

void Ranks::leave() const {
  if (started_mpi_) detail::mpi::finish();
}

at::Tensor Ranks::sum(const at::Tensor& values) const {
  if (size_ == 1) return values;
  const at::Tensor total = at::empty(values.sizes(), at::kFloat).copy_(values.detach());
  detail::mpi::sum(total.data_ptr<float>(), total.numel());
  return total.to(values.scalar_type());
}

void Ranks::sum_gradients(at::TensorList parameters) const {
  if (size_ == 1 || parameters.empty()) return;
  const at::NoGradGuard no_grad;
  std::vector<int64_t> sizes;
  for (const at::Tensor& parameter : parameters) sizes.push_back(parameter.numel());
  // After the gradients comes, for each parameter, whether it has one. A GPU's travel to the host in one copy.
  const int64_t values = c10::sum_integers(sizes);
  const at::Tensor packed = at::empty({values + std::ssize(sizes)}, parameters[0].options().dtype(at::kFloat));
  const std::vector<at::Tensor> slots = packed.narrow(0, 0, values).split_with_sizes(sizes);
  for (std::size_t i = 0; i < slots.size(); ++i) {
    const at::Tensor& grad = parameters[i].grad();
    grad.defined() ? slots[i].view(grad.sizes()).copy_(grad.is_sparse() ? grad.to_dense() : grad) : slots[i].zero_();
  }
  const at::Tensor host = packed.cpu();
  float* const present = host.data_ptr<float>() + values;
  for (std::size_t i = 0; i < slots.size(); ++i) present[i] = parameters[i].grad().defined() ? 1 : 0;
  detail::mpi::sum(host.data_ptr<float>(), host.numel());
  if (!packed.is_cpu()) packed.copy_(host);
  for (std::size_t i = 0; i < slots.size(); ++i) {
    if (present[i] > 0) parameters[i].mutable_grad() = slots[i].view(parameters[i].sizes()).to(parameters[i].options());
  }
}

bool Ranks::any(bool flag) const {
  float count = flag ? 1 : 0;
  if (size_ > 1) detail::mpi::sum(&count, 1);
  return count > 0;
}

std::string Ranks::broadcast(std::string text, int from) const {
  return size_ == 1 ? text : broadcast_sequence(std::move(text), from);
}

std::vector<int64_t> Ranks::broadcast(std::vector<int64_t> numbers, int from) const {
  return size_ == 1 ? numbers : broadcast_sequence(std::move(numbers), from);
}

TensorDict Ranks::broadcast(const TensorDict& td, int from) const {
  if (size_ == 1) return td;
  std::vector<Item> items = td.items();
  enum Sort : std::uint8_t { kTensor, kTexts, kNested };
  std::vector<int64_t> sorts;
  sorts.reserve(items.size());
  for (const auto& [key, value] : items)
    sorts.push_back(value.is_tensor() ? kTensor : value.is_texts() ? kTexts : kNested);
  sorts = broadcast(std::move(sorts), from);
  const bool sends = rank_ == from;
  if (!sends) items.assign(sorts.size(), {"blank", at::empty({0})});
  TensorDict copy({}, broadcast(td.batch_size().vec(), from));
  std::vector<std::string> names = td.names();
  names.resize(copy.dim());
  for (std::string& name : names) name = broadcast(std::move(name), from);
  copy.set_names(names);
  for (std::size_t i = 0; i < sorts.size(); ++i) {
    const Key key = broadcast(items[i].key.back(), from);
    const Value& value = items[i].value;
    if (sorts[i] == kTensor) {
      copy.set(key, broadcast_tensor(*this, value.tensor(), from));
    } else if (sorts[i] == kTexts) {
      copy.set(key, broadcast_texts(*this, sends ? value.texts() : Texts(""), from));
    } else {
      copy.set(key, broadcast(sends ? value.tensordict() : TensorDict({}, {}), from));
    }
  }
  return copy;
}

}  // namespace tensordict
