// Python's instances as an Environment. What crosses lies in columns that both sides map.

#include <tensordict/core/support/message.h>
#include <tensordict/models/rl/python/types.h>
#include <tensordict/models/rl/python/workers.h>

#include <ATen/Functions.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <mutex>

namespace tensordict::rl {
namespace {

using detail::fail;
using internal::Column;
using internal::PythonSpaces;
using internal::PythonWorkers;
using internal::SharedMemory;

/// An episode whose actions take more is not resumed, so that an endless one does not grow without end.
constexpr std::size_t kMostActionBytes = 1 << 20;

/// NumPy's older generator, and many simulators, take only 32 bits, and some only 31.
int64_t python_seed(std::uint64_t seed) {
  const bool fits = seed <= std::numeric_limits<std::uint32_t>::max();
  return static_cast<int64_t>(fits ? seed : (seed ^ (seed >> 32U)) & std::numeric_limits<std::int32_t>::max());
}

/// Sizes `memory`, and lays columns out in it. Sets `base` to its start.
std::vector<Column> map_columns(const SharedMemory& memory, const Specs& specs, const std::byte*& base) {
  constexpr int64_t kAlignment = 64;
  std::vector<int64_t> offsets{0};
  for (const auto& [key, spec] : specs) {
    double bytes = static_cast<double>(at::elementSize(spec.dtype));
    for (const int64_t size : spec.shape) bytes *= static_cast<double>(size);
    internal::check_room(bytes, c10::str(detail::quote_key(key), " of all instances"));
    offsets.push_back(offsets.back() + (static_cast<int64_t>(bytes) / kAlignment + 1) * kAlignment);
  }
  const std::shared_ptr<std::byte> mapped = memory.map(offsets.back());
  base = mapped.get();
  std::vector<Column> columns;
  for (const auto& [key, spec] : specs) {
    columns.emplace_back(key, at::from_blob(
                                  mapped.get() + offsets[columns.size()], spec.shape, [mapped](void*) {},
                                  at::TensorOptions(spec.dtype)));
  }
  return columns;
}

class PythonEnvironment final : public Environment {
 public:
  /// What is started before the spaces are known.
  struct Launch {
    std::string library;
    PythonOptions options;
    SharedMemory memory{};
    std::unique_ptr<PythonWorkers> workers = std::make_unique<PythonWorkers>(library, options, memory);
  };

  PythonEnvironment(Launch launch, std::shared_ptr<const PythonSpaces> spaces)
      : Environment(launch.options.count, spaces->specs, spaces->actions, spaces->agents),
        python_(std::move(launch)),
        spaces_(std::move(spaces)),
        seats_(std::max<int64_t>(agents(), 1)),
        batch_(agents() > 0 ? std::vector{count(), agents()} : std::vector{count()}),
        columns_(map_columns(python_.memory, column_specs(), base_)),
        chosen_(column("chosen").all<bool>()),
        seeds_(column("seed").all<int64_t>()),
        terminated_(column("terminated").all<bool>()),
        truncated_(column("truncated").all<bool>()),
        shown_({}, batch_),
        episodes_(count()) {
    if (agents() > 0) active_ = column("active").all<bool>();
    for (const Column& one : columns_) {
      if (one.key[0] != "action" && one.key[0] != "chosen" && one.key[0] != "seed") shown_.set(one.key, one.tensor);
    }
    for (const auto& [key, spec] : specs()) {
      if (spec.classes > 0) classed_.emplace_back(&column(key), spec.classes);
    }
    for (const ActionLeaf& leaf : actions().leaves()) {
      parts_.push_back({&column(leaf.key), find_column(columns_, leaf.under("legal")), leaf.space, leaf.space.sizes()});
      action_bytes_ += parts_.back().values->width;
    }
  }

  TensorDict reset(std::span<const Start> starts) override {
    for (const Start& start : starts) check_instance("reset", start.instance);
    std::ranges::fill(chosen_, false);
    for (const auto& [i, seed] : starts) {
      chosen_[i] = true;
      seeds_[i] = python_seed(seed);
      episodes_[i] = {.is_running = true};
    }
    in_python([&](PythonWorkers& workers) {
      workers.reset(chosen_);
      review();
    });
    return shown_;
  }

  TensorDict step(const TensorDict& td) override {
    for (const Part& part : parts_) part.values->read("step", td, part.values->key);
    for (int64_t i = 0; i < count(); ++i) check_actions(i);
    std::ranges::fill(chosen_, true);
    advance();
    return shown_;
  }

  at::Tensor render(int64_t instance) override {
    check_instance("render", instance);
    at::Tensor picture;
    in_python([&](PythonWorkers& workers) { picture = workers.picture(instance); });
    return picture;
  }

  double pictures_per_second() const override { return spaces_->pictures_per_second; }

  TensorDict state() const override {
    std::vector<int64_t> lengths;
    int64_t total = 0;
    for (const Played& episode : episodes_) {
      if (!episode.is_running || std::ssize(episode.actions) != episode.length * action_bytes_) return {{}, {}};
      total += lengths.emplace_back(episode.length);
    }
    const at::Tensor taken = at::empty({total, action_bytes_}, at::kByte);
    auto* next = static_cast<std::byte*>(taken.data_ptr());
    for (const Played& episode : episodes_) next = std::ranges::copy(episode.actions, next).out;
    TensorDict state({{"seeds", column("seed").tensor.clone()}, {"lengths", at::tensor(lengths)}, {"actions", taken}},
                     {});
    for (const auto& entry : specs()) state.set(Key("shown") / entry.first, column(entry.first).tensor.clone());
    return state;
  }

  bool load_state(const TensorDict& state) override {
    const internal::SavedEpisodes saved(state, count(), at::kByte, action_bytes_);
    std::vector<Start> starts;
    starts.reserve(count());
    for (int64_t i = 0; i < count(); ++i) starts.push_back({i, saved.seeds.all<std::uint64_t>()[i]});
    reset(starts);
    const auto is_as_saved = [&](const auto& entry) {
      return state.get(Key("shown") / entry.first).equal(column(entry.first).tensor);
    };
    if (replay(saved.lengths.all<int64_t>(), saved.actions) && std::ranges::all_of(specs(), is_as_saved)) return true;
    TORCH_WARN("the environment did not repeat its episodes from the same seeds and actions, so new episodes begin");
    return false;
  }

 private:
  /// A leaf of the action.
  struct Part {
    const Column* values;
    const Column* legal;  // may be null
    ActionSpace space;
    std::vector<int64_t> sizes;
  };

  /// An instance's episode so far.
  struct Played {
    bool is_running = false;
    int64_t length = 0;
    std::vector<std::byte> actions{};
  };

  /// With the batch in their shapes.
  Specs column_specs() const {
    Specs all = specs();
    all.merge(actions().specs());
    all["reward"] = {};
    all["terminated"] = all["truncated"] = {.dtype = at::kBool};
    if (agents() > 0) all["active"] = {.dtype = at::kBool};
    for (auto& entry : all) entry.second.shape.insert(entry.second.shape.begin(), batch_.begin(), batch_.end());
    all["chosen"] = {{count()}, at::kBool};
    all["seed"] = {{count()}, at::kLong};
    return all;
  }

  const Column& column(const Key& key) const { return *find_column(columns_, key); }

  void check_instance(const char* op, int64_t i) const {
    if (i < 0 || i >= count()) fail<IndexError>(op, ": there is no instance ", i, " among ", count());
  }

  /// Starts Python where that is still to do. A failure ends it, since the other workers may be in mid-step.
  template <class Work>
  void in_python(const Work& work) {
    std::unique_ptr<PythonWorkers>& workers = python_.workers;
    try {
      if (!workers) workers = std::make_unique<PythonWorkers>(python_.library, python_.options, python_.memory);
      if (!workers->is_connected()) {
        if (workers->spaces() != *spaces_) fail<Error>("the environment's spaces differ from one start to the next");
        workers->connect(columns_, base_);
      }
      work(*workers);
    } catch (...) {
      workers.reset();
      for (Played& episode : episodes_) episode.is_running = false;
      throw;
    }
  }

  /// Checks the actions of an instance's agents, and clips their vectors.
  void check_actions(int64_t i) const {
    if (!episodes_[i].is_running) fail<Error>("instance ", i, ": it is in no episode; reset it first");
    for (int64_t seat = i * seats_; seat < (i + 1) * seats_; ++seat) {
      if (agents() > 0 && !active_[seat]) continue;
      for (const Part& part : parts_) check_part(part, seat);
    }
  }

  void check_part(const Part& part, int64_t seat) const {
    const auto refuse = [&](const auto&... words) {
      fail<Error>("instance ", seat / seats_, agents() > 0 ? c10::str(", agent ", seat % seats_) : std::string(), ": ",
                  detail::quote_key(part.values->key), words...);
    };
    const ActionSpace& space = part.space;
    for (std::size_t k = 0; k < space.low.size(); ++k) {
      float& value = part.values->all<float>()[seat * space.low.size() + k];
      if (std::isnan(value)) refuse(" is NaN");
      value = std::clamp(value, space.low[k], space.high[k]);
    }
    const bool* allowed = part.legal != nullptr ? &part.legal->all<bool>()[seat * part.legal->width / seats_] : nullptr;
    for (std::size_t k = 0; k < part.sizes.size(); ++k) {
      const int64_t choice = part.values->all<int64_t>()[seat * part.sizes.size() + k];
      if (choice < 0 || choice >= part.sizes[k])
        refuse(" has ", choice, ", which is none of ", part.sizes[k], " choices");
      if (allowed == nullptr) continue;
      if (!allowed[choice]) refuse(" has ", choice, ", which is not allowed now");
      allowed += part.sizes[k];
    }
  }

  /// Steps the chosen instances with the actions in the columns.
  void advance() {
    in_python([&](PythonWorkers& workers) {
      workers.step(chosen_);
      review();
    });
    for (int64_t i = 0; i < count(); ++i) {
      if (!chosen_[i]) continue;
      Played& episode = episodes_[i];
      for (const Part& part : parts_) {
        const std::span<const std::byte> action = part.values->row<std::byte>(i);
        if (episode.actions.size() < kMostActionBytes)
          episode.actions.insert(episode.actions.end(), action.begin(), action.end());
      }
      const bool is_out_of_time = ++episode.length == python_.options.max_steps;
      if (agents() == 0) {
        truncated_[i] = truncated_[i] || is_out_of_time;
        episode.is_running = !terminated_[i] && !truncated_[i];
        continue;
      }
      episode.is_running = false;
      for (int64_t seat = i * seats_; seat < (i + 1) * seats_; ++seat) {
        if (is_out_of_time && std::exchange(active_[seat], false)) truncated_[seat] = true;
        episode.is_running = episode.is_running || active_[seat];
      }
    }
  }

  /// Checks the discrete observations, and gives a mask that allows nothing its first choice, as Gymnasium does.
  void review() const {
    for (const auto& [values, classes] : classed_) {
      const std::span<const int64_t> all = values->all<int64_t>();
      const auto stray = std::ranges::find_if(all, [most = classes](int64_t x) { return x < 0 || x >= most; });
      if (stray == all.end()) continue;
      fail<Error>("instance ", (stray - all.begin()) / (std::ssize(all) / count()), ": the observation ",
                  detail::quote_key(values->key), " is outside its space: counted from 0 it is ", *stray, ", of ",
                  classes, " values");
    }
    for (const Part& part : parts_) {
      if (part.legal == nullptr) continue;
      for (std::span<bool> rest = part.legal->all<bool>(); !rest.empty();) {
        for (const int64_t size : part.sizes) {
          if (std::ranges::count(rest.first(size), true) == 0) rest[0] = true;
          rest = rest.subspan(size);
        }
      }
    }
  }

  /// Plays each instance's rows of `taken`. Returns whether every episode allowed them, and is still running.
  bool replay(std::span<const int64_t> lengths, const Column& taken) {
    try {
      for (int64_t time = 0, longest = std::ranges::max(lengths); time < longest; ++time) {
        for (int64_t i = 0, first = 0; i < count(); first += lengths[i++]) {
          chosen_[i] = time < lengths[i];
          if (!chosen_[i]) continue;
          const std::byte* next = taken.row<std::byte>(first + time).data();
          for (const Part& part : parts_) {
            std::copy_n(next, part.values->width, part.values->row<std::byte>(i).begin());
            next += part.values->width;
          }
          check_actions(i);
        }
        advance();
      }
    } catch (const Error&) {
      return false;  // An episode that went another way need not allow the same actions.
    }
    return std::ranges::all_of(episodes_, &Played::is_running);
  }

  Launch python_;
  std::shared_ptr<const PythonSpaces> spaces_;
  int64_t seats_;  // of an instance: one for each agent
  std::vector<int64_t> batch_;
  const std::byte* base_ = nullptr;
  std::vector<Column> columns_;
  std::span<bool> chosen_;
  std::span<int64_t> seeds_;
  std::span<bool> terminated_;
  std::span<bool> truncated_;
  std::span<bool> active_;
  TensorDict shown_;
  std::vector<std::pair<const Column*, int64_t>> classed_;
  std::vector<Part> parts_;
  int64_t action_bytes_ = 0;  // of an instance
  std::vector<Played> episodes_;
};

/// An agent makes a second environment to evaluate in. While the first lives, that one need not wait for Python to
/// tell the same spaces again.
std::shared_ptr<const PythonSpaces> spaces_of(const PythonEnvironment::Launch& launch) {
  static std::mutex mutex;
  static std::map<std::vector<std::string>, std::weak_ptr<const PythonSpaces>> known;
  const PythonOptions& o = launch.options;
  const std::vector<std::string> name{launch.library,          o.id, o.make, o.args, o.folder, o.python,
                                      c10::str(o.action_bound)};
  {
    const std::scoped_lock lock(mutex);
    std::erase_if(known, [](const auto& entry) { return entry.second.expired(); });
    if (auto spaces = known[name].lock()) return spaces;
  }
  auto spaces = std::make_shared<const PythonSpaces>(launch.workers->spaces());
  for (const Key& key : spaces->unbounded) {
    TORCH_WARN("the Box of ", detail::quote_key(key), " lacks a bound, so `action_bound` limits it to ",
               o.action_bound);
  }
  const std::scoped_lock lock(mutex);
  known[name] = spaces;
  return spaces;
}

std::shared_ptr<Environment> make_in_python(const std::string& library, PythonOptions options) {
  detail::check_python_options(options);
  options.folder = std::filesystem::absolute(options.folder.empty() ? "." : options.folder).lexically_normal();
  try {
    PythonEnvironment::Launch launch{library, std::move(options)};
    std::shared_ptr<const PythonSpaces> spaces = spaces_of(launch);
    return std::make_shared<PythonEnvironment>(std::move(launch), std::move(spaces));
  } catch (const Error& error) {
    throw ConfigError(error.what());
  }
}

}  // namespace

std::shared_ptr<Environment> make_gymnasium(const PythonOptions& options) {
  return make_in_python("gymnasium", options);
}

std::shared_ptr<Environment> make_pettingzoo(const PythonOptions& options) {
  return make_in_python("pettingzoo", options);
}

}  // namespace tensordict::rl
