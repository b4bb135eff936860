#include <tensordict/core/support/message.h>
#include <tensordict/models/config/pipeline/steps.h>
#include <tensordict/models/games/self_play/positions.h>

#include <ATen/ATen.h>

namespace tensordict::detail {

PlayedPositions::PlayedPositions(const TensorDict& example, int64_t capacity, const TensorDict& symmetries)
    : specs_(specs_of(example)), buffer_({.capacity = capacity}) {
  constexpr const char* kSource = "TurnBasedGame::symmetries";
  specs_.at("player").classes = example.get("outcomes").size(1);
  if (symmetries.dim() != 1) fail<ShapeError>(kSource, " have batch size ", symmetries.batch_size(), ", not [count]");
  if (symmetries.size(0) == 0) return;
  for (const auto& [key, value] : symmetries.items(Scope::Leaves)) {
    if (!specs_.contains(key)) fail<KeyError>(kSource, " have ", quote_key(key), ", which the positions do not");
    const at::Tensor order = value.tensor().cpu();
    const int64_t elements = c10::multiply_integers(specs_.at(key).shape);
    if (order.scalar_type() != at::kLong || order.sizes() != at::IntArrayRef{symmetries.size(0), elements}) {
      fail<ShapeError>(kSource, " have ", quote_key(key), " as ", order.scalar_type(), " ", order.sizes(),
                       ", not int64 [", symmetries.size(0), ", ", elements, "]");
    }
    if (!(std::get<0>(order.sort(1)) == at::arange(elements, at::kLong)).all().item<bool>()) {
      fail<IndexError>(kSource, " have a ", quote_key(key), " that does not take each of its elements once");
    }
    orders_.emplace_back(key, order);
    if (key == Key("legal")) orders_.emplace_back("policy", order);
  }
}

TensorDict PlayedPositions::sample(int64_t batch_size, at::Generator& generator) {
  if (is_empty()) fail<ConfigError>("self_play has no games to sample until it has played with a model");
  buffer_.seed(at::randint(std::numeric_limits<int64_t>::max(), {}, generator, at::kLong).item<int64_t>());
  TensorDict rows = buffer_.sample(batch_size);
  if (orders_.empty()) return rows;
  const at::Tensor picks = at::randint(orders_.front().second.size(0), {batch_size}, generator, at::kLong);
  for (const auto& [key, order] : orders_) {
    const at::Tensor entry = rows.get(key);
    rows.set(key, entry.view({batch_size, -1}).gather(1, order.index_select(0, picks)).view(entry.sizes()));
  }
  return rows;
}

}  // namespace tensordict::detail
