// From steps to a plan: which are needed, which run together, and where their buffers lie.

#include <tensordict/nn/plan/schedule.h>

#include <algorithm>
#include <numeric>
#include <ranges>

namespace tensordict::detail {
namespace {

using Steps = std::vector<PlanStep>;

// A tile's widest operand takes so many bytes, and a step that is smaller gains nothing from tiles.
constexpr int64_t kTileBytes = 12 << 10;
// More than this, read again for each tile, would push the tile out of the cache.
constexpr int64_t kMostSharedBytes = 160 << 10;
constexpr std::size_t kMostFused = 48;
constexpr int64_t kFewestUnits = 4;

/// Whether `test` holds for two uses of one buffer, of which one writes.
template <class Test>
bool any_dependence(const PlanStep& a, const PlanStep& b, const Test& test) {
  return std::ranges::any_of(a.uses, [&](const Use& x) {
    return std::ranges::any_of(
        b.uses, [&](const Use& y) { return x.buffer == y.buffer && (x.writes || y.writes) && test(x, y); });
  });
}

bool must_follow(const PlanStep& step, const Steps& earlier) {
  return std::ranges::any_of(earlier, [&](const PlanStep& other) {
    return (step.is_ordered && other.is_ordered) || any_dependence(step, other, [](auto&, auto&) { return true; });
  });
}

bool suits_tiles(const PlanStep& step) {
  int64_t widest = 0;
  for (const Use& use : step.uses) {
    if (use.row == 0 && use.span > kMostSharedBytes) return false;
    if (use.row > 0) widest = std::max(widest, use.span * step.rows);
  }
  return step.rows >= std::max(2 * step.least_rows, kFewestUnits) && widest > kTileBytes;
}

/// Whether each row of the step keeps to its own part of the buffer.
bool keeps_to_rows(const Use& use) { return use.offset + use.span <= use.row; }

int64_t units_of(const Steps& steps) {
  return std::accumulate(steps.begin(), steps.end(), int64_t{0},
                         [](int64_t units, const PlanStep& step) { return std::gcd(units, step.rows); });
}

bool can_join(const PlanStep& step, const Steps& pass, const Stretch& stretch) {
  if (!pass.empty() && stretch.grows(step.rows) != stretch.grows(pass[0].rows)) return false;
  if (pass.size() >= kMostFused || std::gcd(units_of(pass), step.rows) < kFewestUnits) return false;
  return std::ranges::none_of(pass, [&](const PlanStep& other) {
    return any_dependence(step, other, [&](const Use& x, const Use& y) {
      return !keeps_to_rows(x) || !keeps_to_rows(y) || x.row * step.rows != y.row * other.rows;
    });
  });
}

/// A step that cannot be tiled goes before the pass that is forming, or waits until after it.
std::vector<Steps> form_passes(Steps steps, const Stretch& stretch) {
  std::vector<Steps> passes;
  Steps forming, waiting;
  const auto alone = [&](PlanStep& step) { passes.emplace_back().push_back(std::move(step)); };
  const auto close = [&] {
    if (!forming.empty()) passes.push_back(std::exchange(forming, {}));
    for (PlanStep& step : std::exchange(waiting, {})) alone(step);
  };
  for (PlanStep& step : steps) {
    const bool waits = must_follow(step, waiting);
    if (suits_tiles(step) && !step.sums_rows) {
      if (waits || !can_join(step, forming, stretch)) close();
      forming.push_back(std::move(step));
    } else if (waits || must_follow(step, forming)) {
      waiting.push_back(std::move(step));
      if (waiting.size() >= kMostFused) close();
    } else {
      alone(step);
    }
  }
  close();
  return passes;
}

int64_t tile_of(const Steps& pass, int64_t units) {
  if (pass.size() == 1) return units;
  int64_t widest = 1, least = 1;
  for (const PlanStep& step : pass) {
    const int64_t rows = step.rows / units;
    least = std::max(least, (step.least_rows - 1) / rows + 1);
    for (const Use& use : step.uses) widest = std::max(widest, use.row > 0 ? use.span * rows : 0);
  }
  int64_t tile = std::max(least, kTileBytes / widest);
  for (const int64_t whole : {48, 24, 6, 2}) {
    if (tile >= whole) return std::min((tile + whole / 2) / whole * whole, units);
  }
  return tile;
}

struct Lifetime {
  std::size_t first_pass = SIZE_MAX;
  std::size_t last_pass = 0;
  std::size_t last_step = 0;
  int64_t all_rows = 0;  ///< What each use's rows come to, if all keep to their rows; otherwise -1.
  int64_t start = -1;
  bool is_written = false;
};

std::vector<Lifetime> find_lifetimes(const std::vector<Steps>& passes, std::size_t buffers) {
  std::vector<Lifetime> lives(buffers);
  for (std::size_t p = 0; p < passes.size(); ++p) {
    for (std::size_t s = 0; s < passes[p].size(); ++s) {
      for (const Use& use : passes[p][s].uses) {
        if (use.buffer == kNoBuffer) continue;
        Lifetime& life = lives[use.buffer];
        const int64_t all_rows = use.row * passes[p][s].rows;
        const bool agrees = keeps_to_rows(use) && (life.all_rows == 0 || life.all_rows == all_rows);
        life = {std::min(life.first_pass, p), p, s, agrees ? all_rows : -1, -1, life.is_written || use.writes};
      }
    }
  }
  return lives;
}

}  // namespace

Steps needed_steps(Steps steps, std::vector<bool> is_needed) {
  Steps kept;
  for (PlanStep& step : std::views::reverse(steps)) {
    const auto serves = [&](const Use& use) -> bool { return use.writes && is_needed[use.buffer]; };
    if (!step.is_ordered && std::ranges::none_of(step.uses, serves)) continue;
    for (const Use& use : step.uses) {
      if (use.buffer != kNoBuffer) is_needed[use.buffer] = true;
    }
    kept.push_back(std::move(step));
  }
  std::ranges::reverse(kept);
  return kept;
}

int64_t ArenaLayout::take(int64_t bytes, std::size_t now, std::size_t until) {
  bytes = aligned(std::max<int64_t>(bytes, 1));
  std::erase_if(taken_, [&](const Taken& taken) { return taken.until < now; });
  int64_t start = 0;
  auto next = taken_.begin();
  for (; next != taken_.end() && next->start - start < bytes; ++next) start = next->end;
  taken_.insert(next, {start, start + bytes, until});
  size_ = std::max(size_, start + bytes);
  return start;
}

double PlanStep::bytes() const {
  double total = 0;
  for (const Use& use : uses) total += static_cast<double>(use.span * (use.row > 0 ? rows : 1));
  return total;
}

Plan::Plan(Steps all, const std::vector<Buffer>& buffers, const std::vector<bool>& is_bound, int64_t recorded_rows)
    : buffers_(buffers) {
  const Stretch stretch{recorded_rows, recorded_rows};
  all = needed_steps(std::move(all), is_bound);
  for (const PlanStep& step : all) {
    if (!step.is_fallback) continue;
    add_once(fallbacks_, *step.where + step.name);
    if (step.is_ordered) continue;
    add_once(missing_kernels_, *step.where + step.name);
    share_of_fallbacks_ += 1 / static_cast<double>(all.size());
  }
  std::vector<Steps> passes = form_passes(std::move(all), stretch);
  std::vector<Lifetime> lives = find_lifetimes(passes, buffers.size());
  for (BufferId buffer = 0; buffer < std::ssize(buffers); ++buffer) {
    if (lives[buffer].first_pass == SIZE_MAX) continue;
    if (is_bound[buffer]) bound_.push_back({buffer, lives[buffer].is_written});
  }

  ArenaLayout arena, growing;
  int64_t tile_bytes = 0;
  for (std::size_t p = 0; p < passes.size(); ++p) {
    const int64_t units = units_of(passes[p]);
    Pass pass{
        .steps = {}, .units = units, .tile = tile_of(passes[p], units), .tile_bytes = 0, .suits_threads = units > 1};
    ArenaLayout tile;
    double work = 0;
    for (PlanStep& step : passes[p]) {
      const int64_t rows = step.rows / units;
      std::vector<Place> places;
      for (const Use& use : step.uses) {
        Place& place = places.emplace_back(Place{Place::Base::Zero, use.buffer, use.offset, use.row * rows});
        if (use.buffer == kNoBuffer) continue;
        Lifetime& life = lives[use.buffer];
        if (const at::Tensor& constant = buffers[use.buffer].constant; constant.defined()) {
          place.offset += reinterpret_cast<std::intptr_t>(constant.const_data_ptr());
        } else if (is_bound[use.buffer]) {
          place.base = Place::Base::Bound;
        } else if (life.first_pass == life.last_pass && life.all_rows > 0 && pass.tile < units) {
          if (life.start < 0) life.start = tile.take(place.row * pass.tile, pass.steps.size(), life.last_step);
          place = {Place::Base::Tile, use.buffer, life.start + use.offset, 0};
        } else {
          const Buffer& buffer = buffers[use.buffer];
          if (life.start < 0) life.start = (buffer.has_rows ? growing : arena).take(buffer.bytes, p, life.last_pass);
          if (buffer.has_rows) place.spread = life.start;
          place.base = Place::Base::Arena;
          place.offset += life.start;
        }
      }
      constexpr double kFlopsOfAByte = 4;
      work += step.flops + kFlopsOfAByte * step.bytes();
      pass.suits_threads = pass.suits_threads && !step.is_serial;
      pass.steps.push_back({std::move(step), std::move(places), rows});
    }
    constexpr double kThreadWork = 1 << 23;  // what pays for waking a thread
    if (stretch.grows(units) || pass.steps[0].step.sums_rows) {
      pass.rows_for_threads =
          static_cast<int64_t>(kThreadWork / std::max(work, 1.0) * static_cast<double>(recorded_rows));
    } else {
      pass.suits_threads = pass.suits_threads && work >= kThreadWork;
    }
    pass.tile_bytes = tile.size();
    tile_bytes = std::max(tile_bytes, tile.size());
    // Steps that are alone follow one another in one pass of one unit, which costs less to go through.
    if (pass.steps.size() == 1 && !pass.suits_threads) {
      pass.steps[0].rows_per_unit = pass.units;
      pass.units = pass.tile = 1;
      if (!passes_.empty() && passes_.back().units == 1) {
        passes_.back().steps.push_back(std::move(pass.steps[0]));
        continue;
      }
    }
    passes_.push_back(std::move(pass));
  }
  for (Pass& pass : passes_) {
    for (Placed& placed : pass.steps) {
      for (Place& place : placed.places) {
        if (place.base == Place::Base::Arena)
          place.offset += tile_bytes + (buffers[place.buffer].has_rows ? arena.size() : 0);
      }
    }
  }
  growing_bytes_ = growing.size();
  arena_bytes_ = tile_bytes + arena.size() + growing_bytes_;
}

}  // namespace tensordict::detail
