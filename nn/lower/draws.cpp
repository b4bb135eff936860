// Dropout's masks: the numbers that ATen would draw, without its calls and its branch for each element.

#include <tensordict/nn/lower/lower.h>
#include <tensordict/nn/support/listening.h>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/rand.h>

#include <cmath>
#include <mutex>

namespace tensordict::detail {
namespace {

/// ATen makes a double from 53 bits of two words, and asks whether it is below `chance`.
void draw_flags(const at::Generator& generator, double chance, float* out, int64_t count) {
  constexpr int kBits = 53;
  const auto bound = static_cast<int64_t>(std::ceil(std::ldexp(chance, kBits)));
  auto& source = *generator.get<at::CPUGeneratorImpl>();
  const std::scoped_lock lock(source.mutex_);
  at::mt19937 engine = source.engine();
  for (int64_t i = 0; i < count; ++i) {
    const int64_t high = engine() & ((1U << (kBits - 32)) - 1);
    out[i] = static_cast<float>(static_cast<std::uint64_t>((high << 32 | engine()) - bound) >> 63);
  }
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
