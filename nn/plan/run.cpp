#include <tensordict/nn/plan/plan.h>

#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>

#include <chrono>
#include <cstdlib>

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace tensordict {
namespace detail {
namespace {

/// All plans of a thread share it, so it stays in the cache.
struct KeptArena {
  c10::DataPtr memory{};
  int64_t bytes = 0;
  int64_t idle_runs = 0;
};
thread_local KeptArena kept_arena;

c10::DataPtr allocate_bytes(int64_t bytes) { return c10::GetDefaultCPUAllocator()->allocate(bytes); }

int64_t times_outgrown(const Stretch& stretch) { return stretch ? (stretch.rows - 1) / stretch.recorded : 0; }

/// From `relu [502, 8]` to `relu [2 x rows, 8]`.
std::string name_for_any_rows(const std::string& name, const Stretch& stretch) {
  std::string named;
  for (std::size_t start = 0, end = 0; start < name.size(); start = end) {
    end = std::max(std::min(name.find_first_not_of("0123456789", start), name.size()), start + 1);
    const std::string word = name.substr(start, end - start);
    const int64_t size = std::strtoll(word.c_str(), nullptr, 10);
    named += !stretch.grows(size)       ? word
             : size == stretch.recorded ? "rows"
                                        : c10::str(size / stretch.recorded, " x rows");
  }
  return named;
}

C10_NOINLINE void run_timed(const PlanStep& step, Addresses at, int64_t rows, bool is_first) {
  const auto start = std::chrono::steady_clock::now();
  step.run(at, rows);
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  PlanProfile::State::current->add(step, rows, at.stretch(), is_first, taken.count());
}

}  // namespace

void Plan::run_tile(const Pass& pass, const Bases& bases, int64_t first, int64_t count) {
  const bool is_timed = PlanProfile::State::current != nullptr;
  const std::array<void*, 3> fixed{nullptr, bases.arena, bases.tile};
  const int64_t outgrown = times_outgrown(bases.stretch);
  c10::SmallVector<std::uintptr_t, 16> addresses;
  for (const auto& [step, places, rows_per_unit] : pass.steps) {
    addresses.resize_for_overwrite(places.size());
    std::uintptr_t* to = addresses.data();
    for (const Place& place : places) {
      void* base = place.base == Place::Base::Bound ? bases.bound[place.buffer] : fixed[static_cast<int>(place.base)];
      *to++ = reinterpret_cast<std::uintptr_t>(base) + place.offset + first * place.row + outgrown * place.spread;
    }
    const Addresses at(addresses.data(), bases.stretch);
    const int64_t rows = count * bases.stretch(rows_per_unit);
    is_timed ? run_timed(step, at, rows, first == 0) : step.run(at, rows);
  }
}

void Plan::run_in_threads(const Pass& pass, const Bases& bases) {
  // A step alone is cut only for the threads, at whole tiles of its kernel.
  constexpr int64_t kWholeTiles = 48;
  const int64_t units = bases.stretch(pass.units), share = (units - 1) / at::get_num_threads() + 1;
  const int64_t tile = std::min(pass.tile, share < kWholeTiles ? share : ((share - 1) / kWholeTiles + 1) * kWholeTiles);
  at::parallel_for(0, (units - 1) / tile + 1, 1, [&](int64_t begin, int64_t end) {
    const c10::DataPtr own = allocate_bytes(pass.tile_bytes);
    for (int64_t first = begin * tile; first < end * tile; first += tile) {
      run_tile(pass, {bases.bound, bases.arena, own.get(), bases.stretch}, first, std::min(tile, units - first));
    }
  });
}

void Plan::run(std::span<void* const> addresses, void* arena, bool may_use_threads, const Stretch& stretch) const {
  const Bases bases{addresses, arena, arena, stretch};  // The tile is the arena's start.
  for (const Pass& pass : passes_) {
    // A profile times this thread.
    if (pass.suits_threads && may_use_threads && stretch.rows >= pass.rows_for_threads && at::get_num_threads() > 1 &&
        PlanProfile::State::current == nullptr) {
      run_in_threads(pass, bases);
      continue;
    }
    for (int64_t first = 0, units = stretch(pass.units); first < units; first += pass.tile) {
      run_tile(pass, bases, first, std::min(pass.tile, units - first));
    }
  }
}

void Plan::run(std::span<void* const> addresses, const Stretch& stretch) const {
  const int64_t bytes = arena_bytes_ + times_outgrown(stretch) * growing_bytes_;
  // Taken meanwhile, as a user's operator may run another plan.
  KeptArena arena = std::exchange(kept_arena, {});
  // One large call does not leave its memory behind for good.
  constexpr int64_t kSmall = 16 << 20, kPatience = 4096;
  arena.idle_runs = arena.bytes > kSmall && arena.bytes > 4 * bytes ? arena.idle_runs + 1 : 0;
  if (arena.bytes < bytes || arena.idle_runs > kPatience) {
    arena = {};
#ifdef __GLIBC__
    // The recording has freed about as much in small pieces, which the heap would keep beside the arena.
    if (constexpr int64_t kLarge = 32 << 20; bytes > kLarge) malloc_trim(0);
#endif
    arena = {allocate_bytes(bytes), bytes};
  }
  run(addresses, arena.memory.get(), true, stretch);
  kept_arena = std::move(arena);
}

void release_arena() { kept_arena = {}; }

}  // namespace detail

void PlanProfile::State::add(const detail::PlanStep& step, int64_t rows, const detail::Stretch& stretch, bool is_first,
                             double seconds) {
  const std::string name = stretch ? detail::name_for_any_rows(step.name, stretch) : step.name;
  const auto [found, is_new] = places.try_emplace({name, *step.where}, kernels.size());
  if (is_new) kernels.push_back({name, *step.where});
  if (is_new && step.is_fallback && !step.is_ordered) detail::add_once(fallbacks, *step.where + step.name);
  Kernel& kernel = kernels[found->second];
  double share = static_cast<double>(rows) / static_cast<double>(step.rows);
  if (step.sums_rows) share *= static_cast<double>(stretch.rows) / static_cast<double>(stretch.recorded);
  kernel.calls += is_first ? 1 : 0;
  kernel.seconds += seconds;
  kernel.flops += step.flops * share;
  kernel.bytes += step.bytes() * share;
}

PlanProfile::PlanProfile() : state_(std::make_unique<State>()) {
  state_->outer = std::exchange(State::current, state_.get());
}

PlanProfile::~PlanProfile() { State::current = state_->outer; }

std::vector<PlanProfile::Kernel> PlanProfile::kernels() const { return state_->kernels; }

std::vector<std::string> PlanProfile::fallbacks() const { return state_->fallbacks; }

}  // namespace tensordict
