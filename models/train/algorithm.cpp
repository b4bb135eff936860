#include <tensordict/core/support/hash.h>
#include <tensordict/models/train/algorithm.h>
#include <tensordict/models/train/seeding.h>

#include <ATen/CPUGeneratorImpl.h>

namespace tensordict {

std::uint64_t detail::seed_of(int64_t seed, int64_t index, std::uint64_t stream) {
  return mix_bits(mix_bits(mix_bits(static_cast<std::uint64_t>(seed) + 1) + static_cast<std::uint64_t>(index)) +
                  stream);
}

detail::SeededGenerators::SeededGenerators(std::uint64_t seed, at::Device device)
    : cpu_(at::detail::getDefaultCPUGenerator().get<at::CPUGeneratorImpl>()),
      lock_(cpu_->mutex_),
      engine_(cpu_->engine()),
      next_float_(cpu_->next_float_normal_sample()),
      next_double_(cpu_->next_double_normal_sample()) {
  cpu_->set_current_seed(seed);
  lock_.unlock();
  if (device.is_cpu()) return;
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  other_.emplace(generator, generator.get_state());
  generator.set_current_seed(seed);
}

detail::SeededGenerators::~SeededGenerators() {
  if (other_) {
    const std::scoped_lock lock(other_->first.mutex());
    other_->first.set_state(other_->second);
  }
  const std::scoped_lock lock(cpu_->mutex_);
  cpu_->set_engine(engine_);
  cpu_->set_next_float_normal_sample(next_float_);
  cpu_->set_next_double_normal_sample(next_double_);
}

struct TrainStep::Seeded : detail::SeededGenerators {
  using SeededGenerators::SeededGenerators;
};

TrainStep::TrainStep(int64_t index, int64_t steps, int64_t seed, at::Device device, const Ranks& ranks)
    : index_(index),
      steps_(steps),
      seed_(seed),
      device_(device),
      ranks_(ranks),
      generator_(at::detail::createCPUGenerator(detail::seed_of(seed, index, detail::kDataStream))),
      seeded_(std::make_unique<Seeded>(
          detail::seed_of(seed, index, detail::kFirstRankStream + static_cast<std::uint64_t>(ranks.rank())), device)) {}

TrainStep::~TrainStep() = default;

void TrainStep::alike_on_all_ranks(const std::function<void()>& action) {
  // Each call has a stream of its own, far beyond the ranks'.
  const Seeded shared(detail::seed_of(seed_, index_, detail::kSharedStream + (shared_streams_++ << 32U)), device_);
  action();
}

Algorithm::Algorithm(ModulePtr model) : model_(std::move(model)) {
  if (model_ == nullptr) throw ConfigError("the model to train is null");
}

}  // namespace tensordict
