#include <tensordict/core/support/hash.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/config/support/raw.h>
#include <tensordict/models/data/all_rows.h>
#include <tensordict/models/data/held_out.h>
#include <tensordict/models/data/sources.h>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include <unordered_set>

namespace tensordict::detail {
namespace {

/// Whether equal rows come together, in two runs or more that have two rows or more on average.
bool is_in_runs(const at::Tensor& values) {
  constexpr std::size_t kFirstRuns = 1024;
  const auto count = static_cast<std::size_t>(values.size(0));
  const std::size_t width = values.nbytes() / count;
  const std::string_view bytes(static_cast<const char*>(values.const_data_ptr()), values.nbytes());
  std::unordered_set<std::string_view> seen;
  for (std::size_t i = 0; i < count; ++i) {
    const std::string_view row = bytes.substr(i * width, width);
    if (i > 0 && row == bytes.substr((i - 1) * width, width)) continue;
    if (!seen.insert(row).second || (seen.size() > kFirstRuns && 2 * seen.size() > i)) return false;
  }
  return seen.size() > 1 && 2 * seen.size() <= count;
}

/// Whether one real number a row only rises or only falls. Whole numbers that do are taken for the rows' ids.
bool is_monotonic(const at::Tensor& values) {
  if (!values.is_floating_point() || values.numel() != values.size(0)) return false;
  const at::Tensor steps = values.flatten().to(at::kDouble).diff();
  return (steps >= 0).all().item<bool>() != (steps <= 0).all().item<bool>();
}

}  // namespace

Fields split_fields(DataOptions& o) {
  return {validation_field(),
          Field("split", o.split, "[Which rows](training.md#held-out-rows) those are.").choices("auto random last"),
          Field("seed", o.seed, "Draws them.").at_least(0)};
}

DataOptions read_split(const DataConfig& config) {
  return read_fields(config, split_fields, {.validation = held_out_share(config)});
}

DataOptions options_from_cpp(const char* name, DataOptions options) {
  if (!(options.validation >= 0 && options.validation <= 1))
    fail<ConfigError>(name, ": validation must be from 0 to 1, got ", options.validation);
  if (options.validation > 0 && options.validation < 1 && AllRows::grant()) options.validation = 1;
  return options;
}

void move_random_to_end(std::span<int64_t> rows, int64_t count, int64_t seed) {
  const std::size_t total = rows.size();
  const auto wanted = static_cast<std::size_t>(count);
  std::vector<int64_t> chosen;
  chosen.reserve(wanted);
  const std::uint64_t stream = mix_bits(static_cast<std::uint64_t>(seed) + 1);
  for (std::size_t start = 0, kept = 0, carry = 0; chosen.size() < wanted;) {
    carry += total;
    const std::size_t length = carry / wanted;
    carry %= wanted;
    const std::size_t pick = start + mix_bits(stream + static_cast<std::uint64_t>(rows[start])) % length;
    chosen.push_back(rows[pick]);
    for (const std::size_t stop = start + length; start < stop; ++start) {
      if (start != pick) rows[kept++] = rows[start];
    }
  }
  std::ranges::copy(chosen, rows.last(wanted).begin());
}

at::Tensor draw_rows(int64_t size, int64_t count, at::Generator& generator, const at::Tensor& order) {
  constexpr int64_t kOneWord = 1 << 28;  // from here on, ATen draws two words for each
  if (size >= kOneWord || count < 0 || !generator.defined() || !generator.device().is_cpu()) {
    const at::Tensor places = at::randint(size, {count}, generator, at::kLong);
    return order.defined() ? order.take(places) : places;
  }
  at::Tensor rows = at::detail::empty_cpu({count}, at::kLong);
  const int64_t* const of_place = order.defined() ? order.const_data_ptr<int64_t>() : nullptr;
  auto* const source = generator.get<at::CPUGeneratorImpl>();
  const std::scoped_lock lock(generator.mutex());
  at::mt19937 engine = source->engine();
  for (int64_t& row : std::span(rows.data_ptr<int64_t>(), count)) {
    const std::uint32_t place = engine() % static_cast<std::uint32_t>(size);
    row = of_place != nullptr ? of_place[place] : place;
  }
  source->set_engine(engine);
  return rows;
}

std::optional<Key> sorting_entry(const TensorDict& rows) {
  constexpr int64_t kFewestRows = 10;  // fewer are too often in order by chance
  constexpr int64_t kWidestLabel = 1024;
  constexpr std::array kOfSeries{"done", "terminated", "truncated", "episode", "traj_ids", "step", "time", "timestamp"};
  if (rows.dim() != 1 || rows.size(0) < kFewestRows) return std::nullopt;
  const std::vector<Item> entries = rows.items(Scope::Tensors);
  const auto is_of_series = [&](const Item& entry) { return std::ranges::count(kOfSeries, entry.key.back()) > 0; };
  if (std::ranges::any_of(entries, is_of_series)) return std::nullopt;
  for (const auto& [key, value] : entries) {
    const at::Tensor& values = value.tensor();
    if (values.numel() == 0 || values.numel() / values.size(0) > kWidestLabel) continue;
    if (is_in_runs(readable(values, values.scalar_type())) || is_monotonic(values)) return key;
  }
  return std::nullopt;
}

}  // namespace tensordict::detail
