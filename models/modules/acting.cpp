#include <tensordict/models/modules/acting.h>
#include <tensordict/models/modules/heads.h>

namespace tensordict::detail {
namespace {

bool are_same_bounds(const std::vector<double>& a, const std::vector<double>& b) {
  if (a.size() != b.size() && a.size() != 1 && b.size() != 1) return false;
  return at::tensor(a, at::kFloat).eq(at::tensor(b, at::kFloat)).all().item<bool>();
}

}  // namespace

bool Acting::has_bounds(const std::vector<double>& other_low, const std::vector<double>& other_high) const {
  return are_same_bounds(low, other_low) && are_same_bounds(high, other_high);
}

Acting acting_of(const ProbabilisticModule& sampler, const TensorDictModule* next) {
  const ProbabilisticOptions& options = sampler.options();
  if (options.family != Family::TanhNormal) return {.family = options.family, .several = options.several};
  const auto* bounds = dynamic_cast<const ActionBounds*>(next);
  if (bounds == nullptr || !bounds->stretches()) return {options.family, {options.low}, {options.high}};
  return {options.family, bounds->low(), bounds->high()};
}

std::optional<Acting> find_acting(const std::vector<ModulePtr>& steps, const Key& key) {
  for (std::size_t i = steps.size(); i-- > 0;) {
    const auto* sampler = dynamic_cast<const ProbabilisticModule*>(steps[i].get());
    if (std::ranges::count(steps[i]->out_keys(), key) > 0) break;
    if (sampler == nullptr || sampler->in_keys()[0] != key) continue;
    return acting_of(*sampler, i + 1 < steps.size() ? steps[i + 1].get() : nullptr);
  }
  return std::nullopt;
}

const char* family_name(Family family) {
  return family == Family::TanhNormal ? "tanh_normal" : family == Family::Normal ? "normal" : "categorical";
}

}  // namespace tensordict::detail
