#include <tensordict/models/games/search/selection.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <span>

namespace tensordict::detail {
namespace {

using FloatLanes = float __attribute__((vector_size(4 * kLanes)));
using IntLanes = int32_t __attribute__((vector_size(4 * kLanes)));

template <class Lanes>
Lanes load_lanes(const void* from) {
  Lanes lanes;
  std::memcpy(&lanes, from, sizeof lanes);
  return lanes;
}

/// The first place of the highest `mean + weight * prior / (1 + visits)`, with `untried` added where there are no
/// visits. It has no branch that depends on them.
int32_t highest_bound(const float* mean, const float* prior, const int32_t* visits, int64_t lanes, float weight,
                      float untried) {
  FloatLanes best = FloatLanes{} - kInfinity;
  FloatLanes where{};
  FloatLanes place{0, 1, 2, 3};
  for (int64_t a = 0; a < lanes; a += kLanes, place += kLanes) {
    const FloatLanes tried = __builtin_convertvector(load_lanes<IntLanes>(visits + a) + 1, FloatLanes);
    const FloatLanes value = load_lanes<FloatLanes>(mean + a) + (tried == 1 ? FloatLanes{} + untried : FloatLanes{});
    const FloatLanes bound = value + weight * load_lanes<FloatLanes>(prior + a) / tried;
    where = bound > best ? place : where;
    best = bound > best ? bound : best;
  }
  const float top = std::max({best[0], best[1], best[2], best[3]});
  where = best == top ? where : place;
  return static_cast<int32_t>(std::min({where[0], where[1], where[2], where[3]}));
}

/// The first place of the highest score.
template <class Score>
int32_t highest_score(int64_t actions, const Score& score) {
  int32_t best = 0;
  float highest = -kInfinity;
  for (int32_t a = 0; a < actions; ++a) {
    const float value = score(a);
    best = value > highest ? a : best;
    highest = std::max(highest, value);
  }
  return best;
}

}  // namespace

Halving::Halving(int64_t considered, int64_t simulations)
    : considered_(std::max<int64_t>(considered, 1)),
      simulations_(simulations),
      phases_(std::max<int64_t>(std::bit_width(static_cast<std::uint64_t>(considered_ - 1)), 1)),
      passes_left_(passes()) {}

void Halving::advance() {
  has_just_halved_ = false;
  if (++position_ < considered_) return;
  position_ = 0;
  ++level_;
  if (--passes_left_ > 0) return;
  has_just_halved_ = considered_ > 2;
  if (has_just_halved_) considered_ = std::max<int64_t>(considered_ / 2, 2);
  passes_left_ = passes();
}

Selector::Selector(const Slots& slots, const SearchOptions& options)
    : slots_(slots),
      exploration_(static_cast<float>(options.exploration)),
      c_visit_(static_cast<float>(options.c_visit)),
      c_scale_(static_cast<float>(options.c_scale)),
      normalize_(options.normalize),
      has_pending_(options.parallel > 1),
      numbers_(slots.lanes()),
      counts_(slots.lanes()) {}

Selector::Scale Selector::scale_of(const ValueRange& range) const {
  if (normalize_ == false) return {};
  const float middle = range.low <= range.high ? range.low / 2 + range.high / 2 : 0;
  // Values that differ only by rounding are not stretched apart.
  constexpr float kNarrowest = 0x1p-14F;
  const float unit =
      normalize_ == true ? std::max(range.high / 2 - range.low / 2, kNarrowest * range.largest) : range.largest;
  // While every value is 0, any unit gives the same.
  return {middle, unit > 0 ? unit : 1};
}

int32_t Selector::count_visits(int32_t index) {
  const int32_t* visits = slots_.edges(index).visits;
  int32_t total = 0;
  for (int64_t a = 0; a < slots_.lanes(); ++a) {
    total += counts_[a] = visits[a] + (has_pending_ ? slots_.pending(index)[a] : 0);
  }
  return total;
}

int32_t Selector::by_puct(int32_t index, const float* priors, const ValueRange& range) {
  const Edges edges = slots_.edges(index);
  const Scale scale = scale_of(range);
  const auto weight = [&](int32_t total) { return exploration_ * std::sqrt(static_cast<float>(total + 1)); };
  if (!has_pending_) {
    return highest_bound(edges.mean, priors, edges.visits, slots_.lanes(), weight(slots_[index].visits) * scale.unit,
                         scale.middle);
  }
  const int32_t total = count_visits(index);
  for (int64_t a = 0; a < slots_.lanes(); ++a) {
    const auto done = static_cast<float>(edges.visits[a]);
    const auto losses = static_cast<float>(counts_[a] - edges.visits[a]);
    const float mean = done > 0 ? (edges.mean[a] - scale.middle) / scale.unit : edges.mean[a];
    numbers_[a] = losses > 0 ? (mean * done - losses) / (done + losses) : mean;
  }
  return highest_bound(numbers_.data(), priors, counts_.data(), slots_.lanes(), weight(total), 0);
}

float* Selector::scaled_values(int32_t index, const ValueRange& range) {
  const Edges edges = slots_.edges(index);
  float seen = 0;
  float weighted = 0;
  int32_t most = 0;
  for (int64_t a = 0; a < slots_.actions(); ++a) {
    const bool is_visited = edges.visits[a] > 0;
    seen += is_visited ? edges.prior[a] : 0;
    weighted += edges.prior[a] * (is_visited ? edges.mean[a] : 0);
    most = std::max(most, edges.visits[a]);
  }
  const auto visits = static_cast<float>(slots_[index].visits);
  const float mixed = (slots_[index].value + (seen > 0 ? visits * (weighted / seen) : 0)) / (visits + 1);
  const Scale scale = scale_of(range);
  const float weight = (c_visit_ + static_cast<float>(most)) * c_scale_ / scale.unit;
  for (int64_t a = 0; a < slots_.actions(); ++a) {
    numbers_[a] = edges.legal(a) ? weight * ((edges.visits[a] > 0 ? edges.mean[a] : mixed) - scale.middle) : -kInfinity;
  }
  return numbers_.data();
}

const float* Selector::improved_policy(int32_t index, const ValueRange& range) {
  const std::span shares(scaled_values(index, range), slots_.actions());
  const Edges edges = slots_.edges(index);
  const float largest = std::ranges::max(shares);
  float sum = 0;
  for (int64_t a = 0; a < slots_.actions(); ++a) {
    // No prior is below 1e-30, so a smaller factor adds nothing to the sum.
    constexpr float kNegligible = -87;
    const float exponent = shares[a] - largest;
    sum += shares[a] = exponent > kNegligible ? edges.prior[a] * std::exp(exponent) : 0;
  }
  for (float& share : shares) share /= sum;
  return shares.data();
}

int32_t Selector::by_improved_policy(int32_t index, const ValueRange& range) {
  const Edges edges = slots_.edges(index);
  const float* shares = slots_[index].visits > 0 ? improved_policy(index, range) : edges.prior;
  const auto total = static_cast<float>(count_visits(index) + 1);
  return highest_score(slots_.actions(), [&](int32_t a) {
    return edges.legal(a) ? shares[a] - static_cast<float>(counts_[a]) / total : -kInfinity;
  });
}

int32_t Selector::by_halving(int32_t index, const float* scores, const int32_t* counts, int32_t level,
                             const ValueRange& range) {
  const float* values = scaled_values(index, range);
  return highest_score(slots_.actions(),
                       [&](int32_t a) { return counts[a] == level ? scores[a] + values[a] : -kInfinity; });
}

int32_t Selector::by_chance(int32_t index, double uniform) {
  const float* chances = slots_.edges(index).prior;
  const double due = (count_visits(index) + 1) / std::accumulate(chances, chances + slots_.actions(), 0.0);
  const auto shortfall = [&](int32_t a) { return std::max(chances[a] * due - counts_[a], 0.0); };
  double sum = 0;
  for (int32_t a = 0; a < slots_.actions(); ++a) sum += shortfall(a);
  double left = uniform * sum;
  int32_t chosen = 0;
  for (int32_t a = 0; a < slots_.actions() && left >= 0; ++a) {
    if (shortfall(a) > 0) chosen = a;
    left -= shortfall(a);
  }
  return chosen;
}

}  // namespace tensordict::detail
