#include <tensordict/models/config/support/raw.h>
#include <tensordict/models/games/search/turns.h>

namespace tensordict::detail {
namespace {

at::Tensor entry_of(const TensorDict& states, const char* key, const char* source) {
  at::Tensor entry = states.get(key, {});
  if (entry.defined()) return entry;
  fail<KeyError>(source, " have no ", quote(key), suggest(key, dotted_names(states.keys())));
}

at::Tensor shaped_entry(const TensorDict& states, const char* key, at::IntArrayRef shape, at::ScalarType dtype,
                        const char* source) {
  const at::Tensor entry = entry_of(states, key, source);
  if (entry.sizes() != shape)
    fail<ShapeError>(source, " have ", quote(key), " of shape ", entry.sizes(), ", not ", shape);
  if (dtype != at::kFloat && entry.scalar_type() != dtype) {
    fail<TypeError>(source, " have ", quote(key), " of dtype ", entry.scalar_type(), ", not ",
                    dtype == at::kBool ? "bool" : "int64");
  }
  return readable(entry, dtype);
}

}  // namespace

TurnReader::TurnReader(const Game& game, const TensorDict& sample, const char* source) {
  if (sample.dim() != 1 || sample.size(0) == 0) {
    fail<ShapeError>(source, " have batch size ", sample.batch_size(), ", not one dimension of at least 1");
  }
  actions_ = entry_of(sample, "legal", source).size(-1);
  if (const auto* turn_based = dynamic_cast<const TurnBasedGame*>(&game)) {
    is_turn_based_ = true;
    players_ = turn_based->players();
    if (players_ < 1 || players_ > kMostPlayers) {
      fail<ConfigError>("TurnBasedGame::players must be from 1 to ", kMostPlayers, ", not ", players_);
    }
    if (!(game.discount() >= 0 && game.discount() <= 1)) {
      fail<ConfigError>("TurnBasedGame::discount must be from 0 to 1, not ", game.discount());
    }
  }
}

Turns TurnReader::read(const TensorDict& states, int64_t count, const char* source) const {
  if (states.batch_size() != at::IntArrayRef(count)) {
    fail<ShapeError>(source, " have batch size ", states.batch_size(), ", not [", count, "]");
  }
  const std::array<int64_t, 2> rewards{count, players_};
  Turns turns{shaped_entry(states, "legal", {count, actions_}, at::kBool, source),
              shaped_entry(states, "reward", {rewards.data(), is_turn_based_ ? 2U : 1U}, at::kFloat, source)};
  check_rewards({turns.reward.const_data_ptr<float>(), static_cast<std::size_t>(count * players_)}, source);
  if (is_turn_based_) read_players(states, turns, source);
  return turns;
}

void TurnReader::read_players(const TensorDict& states, Turns& turns, const char* source) const {
  const int64_t count = states.size(0);
  const auto width = static_cast<std::size_t>(actions_);
  turns.player = shaped_entry(states, "player", {count}, at::kLong, source);
  const auto* player = turns.player.const_data_ptr<int64_t>();
  const auto* all_legal = turns.legal.const_data_ptr<bool>();
  for (int64_t i = 0; i < count; ++i) {
    const std::span legal(all_legal + i * actions_, width);
    if (!any_of(legal)) continue;
    check_player(player[i], players_, source);
    if (player[i] != TurnBasedGame::kChance) continue;
    if (!turns.chance.defined()) turns.chance = shaped_entry(states, "chance", {count, actions_}, at::kFloat, source);
    check_chance({turns.chance.const_data_ptr<float>() + i * actions_, width}, legal, source);
  }
}

void check_chance(std::span<const float> chance, std::span<const bool> legal, const char* source) {
  // Wide enough for probabilities that were rounded to three digits.
  constexpr double kTolerance = 5e-3;
  double sum = 0;
  for (std::size_t a = 0; a < chance.size(); ++a) {
    if (!(chance[a] >= 0) || (chance[a] > 0 && !legal[a])) {
      fail<Error>(source, " have a \"chance\" of ", chance[a], " for outcome ", a,
                  chance[a] > 0 ? ", which is not \"legal\"" : ", which is no probability");
    }
    sum += chance[a];
  }
  if (std::abs(sum - 1) > kTolerance)
    fail<Error>(source, " have a \"chance\" whose probabilities sum to ", sum, ", not 1");
}

}  // namespace tensordict::detail
