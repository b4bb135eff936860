#include <tensordict/core/index/row_kernel.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/config/support/raw.h>
#include <tensordict/models/rl/replay_buffer.h>
#include <tensordict/models/rl/ring.h>
#include <tensordict/models/rl/sum_tree.h>

#include <cmath>
#include <limits>
#include <ranges>

namespace tensordict::rl {
namespace {

using detail::fail;
using internal::Column;

void check_share(const char* name, double value) {
  if (value >= 0 && value <= 1) return;
  fail<ConfigError>("ReplayBuffer: ", name, " must be from 0 to 1, got ", value);
}

ReplayOptions checked(const ReplayOptions& options) {
  if (options.capacity < 1) fail<ConfigError>("ReplayBuffer: capacity must be at least 1, got ", options.capacity);
  if (options.n_step < 1) fail<ConfigError>("ReplayBuffer: n_step must be at least 1, got ", options.n_step);
  if (options.n_step > 1 && !options.gamma) fail<ConfigError>("ReplayBuffer: an n_step above 1 needs gamma");
  check_share("alpha", options.alpha);
  check_share("beta", options.beta);
  check_share("gamma", options.gamma.value_or(0));
  if (options.alpha > 0) {
    internal::check_room(5 * static_cast<double>(options.capacity),
                         c10::str("a replay buffer of ", options.capacity, " rows"));
  }
  return options;
}

}  // namespace

struct ReplayBuffer::State {
  explicit State(const ReplayOptions& given)
      : options(checked(given)), random(given.seed), ring(given.capacity), tree(given.alpha > 0 ? given.capacity : 1) {
    if (is_prioritised()) added.insert(added.end(), {index, weight});
    if (options.gamma) added.push_back(discount);
  }

  bool is_prioritised() const { return options.alpha > 0; }

  /// Takes a ring that has been allocated, if its rows fit the options. If it throws, nothing has changed.
  void adopt(internal::Ring made, const TensorDict& rows) {
    for (const Column& column : added) {
      if (!rows.contains(column.key)) continue;
      fail<KeyError>("ReplayBuffer: with these options a sample gets ", detail::quote_key(column.key),
                     ", so the rows cannot have that key");
    }
    if (ring.is_marked()) made.mark();
    const auto require = [&](const Key& key, at::ScalarType dtype, const char* what) {
      const Column* column = internal::find_column(made.columns(), key);
      if (column == nullptr || column->tensor.scalar_type() != dtype || column->tensor.numel() != options.capacity) {
        fail<KeyError>("ReplayBuffer: with gamma, each row needs one ", what, " at ", detail::quote_key(key));
      }
      return column;
    };
    if (options.n_step > 1 && !made.knows_episodes()) {
      fail<KeyError>(R"(ReplayBuffer: with an n_step above 1, the rows need "next.done" or "is_init")");
    }
    if (options.gamma) {
      const Column* rewards = require({"next", "reward"}, at::kFloat, "float32");
      terminated = require({"next", "terminated"}, at::kBool, "bool")->all<bool>();
      reward = rewards->all<float>();
    }
    ring = std::move(made);
  }

  void check_can_draw(std::string_view op, int64_t count, int64_t length = 1) const {
    if (ring.size() == 0) fail<Error>(op, ": the replay buffer is empty");
    if (count < 0) fail<ShapeError>(op, ": the count must be at least 0, got ", count);
    double bytes = sizeof(int64_t);
    for (const Column& column : ring.columns()) bytes += static_cast<double>(column.width);
    internal::check_room(bytes * static_cast<double>(count) * static_cast<double>(length), "the sample");
  }

  /// Fills `targets` with the memory of `out`: the ring's columns, then `extra`.
  void find_targets(const TensorDict& out, const std::vector<Column>& extra) {
    targets.clear();
    for (const auto* columns : {&ring.columns(), &extra}) {
      for (const Column& column : *columns) targets.push_back(column.target_in("sample_out", out));
    }
  }

  void gather(const TensorDict& out, const std::vector<int64_t>& next_slots) const {
    ring.gather_texts(out, slots, next_slots);
    ring.gather(targets, slots, next_slots);
  }

  /// Follows each of `slots` for up to n steps, to `last_slots`, with the sum of the rewards in `sums`.
  void follow(double gamma, float* discounts) {
    last_slots = slots;
    sums.resize(slots.size());
    for (std::size_t i = 0; i < slots.size(); ++i) {
      int64_t& last = last_slots[i];
      double sum = reward[last];
      double factor = gamma;
      for (int64_t step = 1; step < options.n_step && !terminated[last]; ++step, factor *= gamma) {
        const int64_t next = ring.next_slot(last);
        if (next < 0) break;
        last = next;
        sum += factor * reward[last];
      }
      sums[i] = static_cast<float>(sum);
      discounts[i] = terminated[last] ? 0 : static_cast<float>(factor);
    }
  }

  void weigh(int64_t* positions, float* weights) {
    float least = std::numeric_limits<float>::max();
    for (const int64_t slot : slots) least = std::min(least, tree.weights()[slot]);
    for (std::size_t i = 0; i < slots.size(); ++i) {
      positions[i] = ring.position_of(slots[i]);
      weights[i] = std::pow(least / tree.weights()[slots[i]], static_cast<float>(options.beta));
    }
  }

  bool starts_slice(int64_t slot, int64_t length) const {
    for (int64_t step = 1; step < length && slot >= 0; ++step) slot = ring.next_slot(slot);
    return slot >= 0;
  }

  /// Guesses first, which is quick unless slices are rare. Then it lists all of them, once, in `starts`.
  int64_t draw_slice(int64_t length, std::vector<int64_t>& starts) {
    constexpr int kGuesses = 64;
    for (int guess = 0; starts.empty() && guess < kGuesses; ++guess) {
      if (const int64_t slot = random.below(ring.size()); starts_slice(slot, length)) return slot;
    }
    if (starts.empty()) {
      std::vector<int64_t> ahead(ring.size());  // how many steps of its episode begin at each slot
      for (int64_t position = ring.written() - 1; ring.holds(position); --position) {
        const int64_t slot = position % options.capacity;
        const int64_t next = ring.next_slot(slot);
        ahead[slot] = 1 + (next < 0 ? 0 : ahead[next]);
        if (ahead[slot] >= length) starts.push_back(slot);
      }
    }
    if (starts.empty()) fail<Error>("sample_slices: the replay buffer has no ", length, " steps of one episode");
    return starts[random.below(std::ssize(starts))];
  }

  /// Call this before the priority at `slot` changes.
  void keep_priority(int64_t slot) {
    if (mark) old_priorities.emplace_back(slot, tree.weights()[slot]);
  }

  struct Mark {
    Random random;
    float highest;
    double beta;
  };

  ReplayOptions options;
  Random random;
  internal::Ring ring;
  internal::SumTree tree;  // of the priorities to the power alpha
  float highest = 1;       // of those, so far
  std::span<const float> reward;
  std::span<const bool> terminated;
  std::optional<Mark> mark;
  std::vector<std::pair<int64_t, float>> old_priorities;  // by slot, since then

  // What samples get besides the rows. These columns have no rows: they only give the keys and the dtypes.
  Column index{"index", 0, {.dtype = at::kLong}};
  Column weight{"weight", 0, {}};
  Column discount{"discount", 0, {}};
  std::vector<Column> added;

  // Of the sample being drawn.
  std::vector<std::byte*> targets;
  std::vector<double> masses;
  std::vector<int64_t> slots;
  std::vector<int64_t> last_slots;
  std::vector<float> sums;
};

ReplayBuffer::ReplayBuffer(const ReplayOptions& options) : state_(std::make_unique<State>(options)) {}
ReplayBuffer::ReplayBuffer(ReplayBuffer&&) noexcept = default;
ReplayBuffer& ReplayBuffer::operator=(ReplayBuffer&&) noexcept = default;
ReplayBuffer::~ReplayBuffer() = default;

int64_t ReplayBuffer::size() const { return state_->ring.size(); }
int64_t ReplayBuffer::capacity() const { return state_->options.capacity; }
TensorDict ReplayBuffer::rows() const { return state_->ring.held(); }
void ReplayBuffer::seed(std::uint64_t seed) { state_->random = Random(seed); }

void ReplayBuffer::set_beta(double beta) {
  check_share("beta", beta);
  state_->options.beta = beta;
}

void ReplayBuffer::extend(const TensorDict& rows) {
  State& s = *state_;
  if (rows.dim() != 1 && rows.dim() != 2) {
    fail<ShapeError>("extend: the batch size is ", rows.batch_size(), ", expected [steps] or [streams, steps]");
  }
  if (rows.numel() == 0) return;
  if (size() == 0) {
    internal::Ring ring(capacity());
    ring.allocate(rows, rows.dim() == 2 ? rows.size(0) : 1);
    s.adopt(std::move(ring), rows);
  }
  s.ring.write(rows);
  if (!s.is_prioritised()) return;
  for (int64_t left = std::min(rows.numel(), capacity()); left > 0;) {
    const int64_t slot = (s.ring.written() - left) % capacity();
    const int64_t count = std::min(left, capacity() - slot);
    for (int64_t i = 0; s.mark && i < count; ++i) s.keep_priority(slot + i);
    std::ranges::fill(s.tree.weights().subspan(slot, count), s.highest);
    s.tree.update(slot, slot + count);
    left -= count;
  }
}

TensorDict ReplayBuffer::sample(int64_t count) {
  state_->check_can_draw("sample", count);
  TensorDict out = state_->ring.empty_rows(count);
  for (const Column& column : state_->added) out.set(column.key, detail::allocate(count, column.tensor.scalar_type()));
  sample_out(out);
  return out;
}

void ReplayBuffer::sample_out(const TensorDict& out) {
  State& s = *state_;
  const int64_t held = size();
  if (held == 0) fail<Error>("sample_out: the replay buffer is empty");
  s.find_targets(out, s.added);
  s.slots.resize(out.numel());
  if (s.is_prioritised()) {
    s.masses.resize(s.slots.size());
    for (double& mass : s.masses) mass = s.random.uniform(0, s.tree.total());
    s.tree.find(s.masses, s.slots);
    const std::size_t first = s.ring.columns().size();
    s.weigh(reinterpret_cast<int64_t*>(s.targets[first]), reinterpret_cast<float*>(s.targets[first + 1]));
  } else {
    for (int64_t& slot : s.slots) slot = s.random.below(held);
  }
  if (!s.options.gamma) return s.gather(out, s.slots);
  s.follow(*s.options.gamma, reinterpret_cast<float*>(s.targets.back()));
  s.gather(out, s.last_slots);
  for (std::size_t k = 0; k < s.ring.columns().size(); ++k) {
    const bool is_reward = s.ring.columns()[k].all<float>().data() == s.reward.data();
    if (is_reward) std::ranges::copy(s.sums, reinterpret_cast<float*>(s.targets[k]));
  }
}

TensorDict ReplayBuffer::sample_slices(int64_t count, int64_t length) {
  State& s = *state_;
  if (length < 1) fail<ShapeError>("sample_slices: the length must be at least 1, got ", length);
  s.check_can_draw("sample_slices", count, length);
  std::vector<int64_t> starts;
  s.slots.clear();
  for (int64_t i = 0; i < count; ++i) {
    s.slots.push_back(s.draw_slice(length, starts));
    for (int64_t step = 1; step < length; ++step) s.slots.push_back(s.ring.next_slot(s.slots.back()));
  }
  TensorDict out = s.ring.empty_rows({count, length});
  s.find_targets(out, {});
  s.gather(out, s.slots);
  return out;
}

void ReplayBuffer::update_priorities(const at::Tensor& index, const at::Tensor& priorities) {
  State& s = *state_;
  if (!s.is_prioritised()) fail<ConfigError>("update_priorities: this replay buffer's alpha is 0");
  if (index.scalar_type() != at::kLong) fail<TypeError>("update_priorities: the index must be a sample's, of int64");
  if (index.numel() != priorities.numel()) {
    fail<ShapeError>("update_priorities: there are ", priorities.numel(), " priorities for ", index.numel(), " rows");
  }
  const at::Tensor index_values = detail::readable(index, at::kLong);
  const at::Tensor priority_values = detail::readable(priorities.detach(), at::kDouble);
  const std::span positions(index_values.const_data_ptr<int64_t>(), index.numel());
  const std::span given(priority_values.const_data_ptr<double>(), index.numel());
  for (std::size_t i = 0; i < positions.size(); ++i) {
    if (positions[i] < 0 || positions[i] >= s.ring.written()) {
      fail<IndexError>("update_priorities: no row has had the index ", positions[i]);
    }
    if (!std::isfinite(given[i]) || given[i] < 0) {
      fail<Error>("update_priorities: a priority must be finite and at least 0, got ", given[i]);
    }
  }
  // So that every row can be drawn, and has a finite weight.
  constexpr double kLeast = 1e-8;
  constexpr double kMost = 1e30;
  for (std::size_t i = 0; i < positions.size(); ++i) {
    if (!s.ring.holds(positions[i])) continue;
    const int64_t slot = positions[i] % capacity();
    s.keep_priority(slot);
    s.tree.weights()[slot] = static_cast<float>(std::pow(std::clamp(given[i], kLeast, kMost), s.options.alpha));
    s.tree.update(slot, slot + 1);
    s.highest = std::max(s.highest, s.tree.weights()[slot]);
  }
}

void ReplayBuffer::mark() {
  State& s = *state_;
  s.ring.mark();
  s.mark = {s.random, s.highest, s.options.beta};
  s.old_priorities.clear();
}

void ReplayBuffer::rewind() {
  State& s = *state_;
  if (!s.mark) fail<Error>("rewind: the replay buffer has no mark");
  s.ring.rewind();
  for (const auto& [slot, priority] : std::views::reverse(s.old_priorities)) {
    s.tree.weights()[slot] = priority;
    s.tree.update(slot, slot + 1);
  }
  s.old_priorities.clear();
  s.random = s.mark->random;
  s.highest = s.mark->highest;
  s.options.beta = s.mark->beta;
}

TensorDict ReplayBuffer::state() const {
  State& s = *state_;
  TensorDict state({{"generator", internal::save_random(s.random)},
                    {"capacity", at::scalar_tensor(capacity(), at::kLong)},
                    {"written", at::scalar_tensor(s.ring.written(), at::kLong)},
                    {"streams", at::scalar_tensor(size() > 0 ? s.ring.streams() : 1, at::kLong)}},
                   {});
  if (size() > 0) s.ring.save(state);
  if (s.is_prioritised()) {
    state.set("priorities", at::tensor(at::ArrayRef<float>(s.tree.weights().data(), size())));
    state.set("highest", at::scalar_tensor(s.highest, at::kFloat));
    state.set("beta", at::scalar_tensor(s.options.beta, at::kDouble));
  }
  return state;
}

void ReplayBuffer::load_state(const TensorDict& state) {
  const auto number = [&](const Key& key) { return internal::saved_entry(state, key, at::kLong, {}).item<int64_t>(); };
  if (number("capacity") != capacity()) {
    fail<ShapeError>("load_state: the replay buffer had a capacity of ", number("capacity"), ", not ", capacity());
  }
  const int64_t written = number("written");
  const int64_t streams = number("streams");
  constexpr int64_t kMostRows = std::numeric_limits<int64_t>::max() / 4;
  if (written < 0 || written > kMostRows || streams < 1 || streams > std::max<int64_t>(written, 1)) {
    fail<Error>("load_state: the replay buffer's counts are damaged");
  }
  auto loaded = std::make_unique<State>(state_->options);
  loaded->random = internal::load_random(state.get("generator"));
  const int64_t held = std::min(written, capacity());
  if (held > 0) {
    internal::Ring ring(capacity());
    ring.restore(state, streams, written);
    loaded->adopt(std::move(ring), state.get_tensordict("rows"));
  }
  if (loaded->is_prioritised()) {
    const at::Tensor priorities = internal::saved_entry(state, "priorities", at::kFloat, held);
    loaded->highest = internal::saved_entry(state, "highest", at::kFloat, {}).item<float>();
    loaded->options.beta = internal::saved_entry(state, "beta", at::kDouble, {}).item<double>();
    const bool sound = (priorities.gt(0) & priorities.le(loaded->highest)).all().item<bool>();
    if (!sound || !std::isnormal(loaded->highest)) {
      fail<Error>("load_state: the replay buffer's priorities are damaged");
    }
    std::copy_n(priorities.const_data_ptr<float>(), held, loaded->tree.weights().begin());
    loaded->tree.update(0, held);
  }
  state_ = std::move(loaded);
}

}  // namespace tensordict::rl
