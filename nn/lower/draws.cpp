// Dropout's masks: the numbers that ATen would draw, many at a time.

#include <tensordict/nn/lower/lower.h>
#include <tensordict/nn/support/listening.h>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/rand.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <mutex>

namespace tensordict::detail {
namespace {

constexpr int kStateWords = at::MERSENNE_STATE_N;

/// The Mersenne Twister's next state, in loops that a compiler vectorises.
void twist(std::array<std::uint32_t, kStateWords>& state) {
  constexpr int kAhead = at::MERSENNE_STATE_M, kLast = kStateWords - 1;
  const auto mixed = [](std::uint32_t own, std::uint32_t next) {
    return (((own & at::UMASK) | (next & at::LMASK)) >> 1) ^ ((0U - (next & 1)) & at::MATRIX_A);
  };
  for (int i = 0; i < kStateWords - kAhead; ++i) state[i] = state[i + kAhead] ^ mixed(state[i], state[i + 1]);
  for (int i = kStateWords - kAhead; i < kLast; ++i)
    state[i] = state[i + kAhead - kStateWords] ^ mixed(state[i], state[i + 1]);
  state[kLast] = state[kAhead - 1] ^ mixed(state[kLast], state[0]);
}

/// What so many calls of the engine give. Its `left_` is one more than the words that remain.
void draw_words(at::mt19937_data_pod& engine, std::uint32_t* out, int count) {
  while (count > 0) {
    if (engine.left_ == 1) {
      twist(engine.state_);
      engine.left_ = kStateWords + 1;
      engine.next_ = 0;
    }
    const int taken = std::min(count, engine.left_ - 1);
    const std::uint32_t* const state = &engine.state_[engine.next_];
    for (int i = 0; i < taken; ++i) {
      std::uint32_t word = state[i] ^ (state[i] >> 11);
      word ^= (word << 7) & 0x9d2c5680;
      word ^= (word << 15) & 0xefc60000;
      out[i] = word ^ (word >> 18);
    }
    engine.left_ -= taken;
    engine.next_ += taken;
    out += taken;
    count -= taken;
  }
}

/// ATen makes a double from the last 53 bits of two words, and asks whether it is below `chance`.
void draw_flags(const at::Generator& generator, double chance, float* out, int64_t count) {
  constexpr int kBits = 53;
  constexpr int64_t kAtOnce = 512;
  const auto bound = static_cast<std::uint64_t>(std::ceil(std::ldexp(chance, kBits)));
  auto& source = *generator.get<at::CPUGeneratorImpl>();
  const std::scoped_lock lock(source.mutex_);
  at::mt19937 engine = source.engine();
  at::mt19937_data_pod data = engine.data();
  std::array<std::uint32_t, 2 * kAtOnce> words{};
  for (int64_t first = 0; first < count; first += kAtOnce) {
    const int64_t some = std::min(kAtOnce, count - first);
    draw_words(data, words.data(), static_cast<int>(2 * some));
    for (int64_t i = 0; i < some; ++i) {
      const std::uint64_t high = words[2 * i] & ((1U << (kBits - 32)) - 1);
      out[first + i] = static_cast<float>(static_cast<int>(((high << 32 | words[2 * i + 1]) - bound) >> 63));
    }
  }
  engine.set_data(data);
  source.set_engine(engine);
}

/// Some builds of LibTorch leave these draws to MKL.
bool draws_as_aten() {
  constexpr int64_t kCount = 1000;
  constexpr double kChance = 0.3;
  const at::Generator ours = at::detail::createCPUGenerator(1), theirs = at::detail::createCPUGenerator(1);
  const at::Tensor flags = at::empty({kCount}, at::kFloat);
  draw_flags(ours, kChance, flags.data_ptr<float>(), kCount);
  return flags.equal(at::empty({kCount}, at::kFloat).bernoulli_(kChance, theirs)) &&
         at::rand({2}, ours).equal(at::rand({2}, theirs));
}

bool lower_bernoulli(Planner& planner) {
  const Operand out = planner.result();
  if (planner.is_portable() || planner.operation().op.schema().overload_name() != "float" || out.dtype != at::kFloat ||
      !out.is_contiguous()) {
    return false;
  }
  if (static const bool is_alike = draws_as_aten(); !is_alike) return false;
  const c10::IValue& given = planner.literal(2);
  planner.add(
      {.name = "bernoulli",
       .uses = {whole(out, kWrites)},
       .run = [generator = generator_among(given), chance = planner.number(1), count = out.numel()](
                  Addresses at, int64_t /*rows*/) { draw_flags(generator, chance, at[0], at.stretch()(count)); },
       .is_ordered = true,
       .is_fallback = true,  // It takes the generator's lock.
       .sums_rows = planner.stretch().has_rows(out)});
  return true;
}

}  // namespace

void add_draws(Lowerings& table) { table["bernoulli"] = lower_bernoulli; }

}  // namespace tensordict::detail
