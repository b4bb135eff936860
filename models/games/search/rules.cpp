// What games.h declares for all games: the batches of a game of plain states, and symmetries.

#include <tensordict/core/index/row_kernel.h>
#include <tensordict/models/config/support/raw.h>
#include <tensordict/models/games/search/plain_rules.h>

#include <ATen/ATen.h>

namespace tensordict {

TensorDict TurnBasedGame::symmetries() const { return TensorDict({}, {0}); }

std::string TurnBasedGame::show(const TensorDict& state) const {
  std::string text;
  for (const auto& [key, value] : state.exclude({"player", "legal", "reward", "chance"}).items(Scope::Leaves)) {
    const at::Tensor numbers = detail::readable(value.tensor(), at::kDouble);
    text += c10::str(key.str(), ": ", at::ArrayRef(numbers.const_data_ptr<double>(), numbers.numel()), "\n");
  }
  return text;
}

at::Tensor grid_symmetries(int64_t rows, int64_t columns) {
  if (rows < 1 || columns < 1)
    detail::fail<ConfigError>("grid_symmetries: there is no grid of ", rows, " by ", columns);
  const at::Tensor cells = at::arange(rows * columns, at::kLong).view({rows, columns});
  const at::Tensor mirrored = at::stack({cells, cells.flip(1), cells.flip(0), cells.flip({0, 1})});
  return (rows == columns ? at::cat({mirrored, mirrored.transpose(1, 2)}) : mirrored).flatten(1);
}

namespace detail {
namespace {

std::byte* first_byte(const at::Tensor& bytes) { return static_cast<std::byte*>(bytes.mutable_data_ptr()); }

}  // namespace

PlainGame::PlainGame(GameShape shape, std::size_t size, std::size_t alignment)
    : shape_(std::move(shape)), size_(size), alignment_(alignment) {
  if (shape_.players < 1 || shape_.players > kMostPlayers || shape_.actions < 1 || shape_.board.empty() ||
      std::ranges::min(shape_.board) < 1) {
    fail<ConfigError>("Rules: a game needs from 1 to ", kMostPlayers, " players, an action and a board, not ",
                      shape_.players, " players, ", shape_.actions, " actions and the board ",
                      at::IntArrayRef(shape_.board));
  }
}

TensorDict PlainGame::from_bytes(std::span<const std::byte> states) const {
  const auto count = static_cast<int64_t>(states.size() / size_);
  const at::Tensor bytes = allocate({count, static_cast<int64_t>(size_)}, at::kByte);
  std::ranges::copy(states, first_byte(bytes));
  return PlainRules(*this).describe(bytes, at::zeros({count, players()}, at::kFloat));
}

TensorDict PlainGame::start(int64_t count) const {
  if (count < 0) fail<ShapeError>("Rules::start: the count is ", count, ", which is negative");
  std::vector<std::byte> states(count * size_);
  for (int64_t i = 0; i < count; ++i) first_bytes(&states[i * size_]);
  return from_bytes(states);
}

TensorDict PlainGame::step(const TensorDict& states, const at::Tensor& actions) const {
  PlainRules rules(*this);
  const at::Tensor before = rules.bytes_in(states);
  const int64_t count = before.size(0);
  if (actions.sizes() != at::IntArrayRef(count)) {
    fail<ShapeError>("Rules::step: the actions have shape ", actions.sizes(), ", not [", count, "]");
  }
  if (actions.scalar_type() != at::kLong) {
    fail<TypeError>("Rules::step: the actions have dtype ", actions.scalar_type(), ", not int64");
  }
  const at::Tensor moves = readable(actions, at::kLong);
  const at::Tensor after = allocate(before.sizes(), at::kByte);
  const at::Tensor rewards = allocate({count, players()}, at::kFloat);
  const auto* move = moves.const_data_ptr<int64_t>();
  const std::byte* from = bytes_of(before);
  std::byte* to = first_byte(after);
  auto* reward = rewards.data_ptr<float>();
  for (int64_t i = 0; i < count; ++i, from += size_, to += size_, reward += players()) {
    if (!rules.look(from) || move[i] < 0 || move[i] >= shape_.actions || !rules.legal()[move[i]]) {
      fail<IndexError>("Rules::step: action ", move[i], " is not legal in state ", i);
    }
    rules.play(from, move[i], to, reward);
  }
  return rules.describe(after, rewards);
}

std::string PlainGame::show(const TensorDict& state) const {
  const std::string drawn = draw_bytes(bytes_of(PlainRules(*this).bytes_in(state.unsqueeze(0))));
  return drawn.empty() ? TurnBasedGame::show(state.select({"board"})) : drawn;
}

PlainRules::PlainRules(const PlainGame& game)
    : game_(&game), features_(c10::multiply_integers(game.shape_.board)), legal_(actions()), chance_(actions()) {}

void PlainRules::look_at_chance(const std::byte* state) {
  const float each = 1 / static_cast<float>(std::ranges::count(legal_, true));
  std::ranges::transform(legal_, chance_.begin(), [&](bool allowed) { return allowed ? each : 0; });
  game_->chance_bytes(state, chance_);
  check_chance(chance_, {legal_.data(), legal_.size()}, kSource);
}

at::Tensor PlainRules::bytes_in(const TensorDict& states) const {
  const at::Tensor bytes = states.get("state");
  if (states.dim() != 1 || bytes.dim() != 2 || bytes.size(1) != size() || bytes.scalar_type() != at::kByte) {
    fail<ShapeError>("Rules: states of batch size ", states.batch_size(), " whose \"state\" is ", bytes.scalar_type(),
                     " ", bytes.sizes(), " are not this game's, which has uint8 [count, ", size(), "]");
  }
  const at::Tensor raw = readable(bytes, at::kByte);
  return reinterpret_cast<std::uintptr_t>(raw.const_data_ptr()) % alignment() == 0 ? raw : raw.clone();
}

TensorDict PlainRules::describe(const at::Tensor& bytes, const at::Tensor& rewards) {
  const int64_t count = bytes.size(0);
  at::DimVector board_shape{count};
  board_shape.append(game_->shape_.board.begin(), game_->shape_.board.end());
  const at::Tensor boards = allocate(board_shape, at::kFloat);
  const at::Tensor movers = allocate({count}, at::kLong);
  const at::Tensor legal = allocate({count, actions()}, at::kBool);
  const at::Tensor chances = allocate({count, actions()}, at::kFloat);
  const std::byte* state = bytes_of(bytes);
  auto* board = boards.data_ptr<float>();
  auto* mover = movers.data_ptr<int64_t>();
  auto* allowed = legal.data_ptr<bool>();
  auto* chance = chances.data_ptr<float>();
  std::fill_n(chance, count * actions(), 0);
  for (int64_t i = 0; i < count; ++i, state += size()) {
    observe(state, board + i * features_);
    const std::optional<int64_t> player = look(state);
    // A final board too is seen from someone's side.
    mover[i] = player.value_or(std::clamp<int64_t>(named_player_, 0, players() - 1));
    std::ranges::copy(legal_, allowed + i * actions());
    if (mover[i] == TurnBasedGame::kChance) std::ranges::copy(chance_, chance + i * actions());
  }
  return TensorDict({{"board", boards},
                     {"player", movers},
                     {"legal", legal},
                     {"reward", rewards},
                     {"chance", chances},
                     {"state", bytes}},
                    {count});
}

}  // namespace detail
}  // namespace tensordict
