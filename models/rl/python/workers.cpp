#include <tensordict/core/io/json.h>
#include <tensordict/core/support/dtype.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/rl/python/workers.h>

#include <ATen/Functions.h>

#include <sched.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <thread>

namespace tensordict::rl::internal {
namespace {

using detail::Json;

constexpr std::string_view kSpacesScript =
#include <embedded/bridge_spaces.py.inc>
    ;
constexpr std::string_view kInstancesScript =
#include <embedded/bridge_instances.py.inc>
    ;

int64_t usable_cores() {
#ifdef __linux__
  if (cpu_set_t cores; sched_getaffinity(0, sizeof(cores), &cores) == 0) return CPU_COUNT(&cores);
#endif
  return std::thread::hardware_concurrency();
}

/// The part of `space` at `key`, which begins with "action". It is added if it is new.
ActionSpace& part_at(ActionSpace& space, const Key& key, std::size_t depth = 1) {
  if (depth == key.size()) return space;
  if (space.parts.empty() || space.parts.back().name != key[depth]) space.parts.push_back({key[depth], {}});
  return part_at(space.parts.back().space, key, depth + 1);
}

/// Reads the first worker's description, as `Batch.make` gives it.
PythonSpaces read_spaces(const Json& description) {
  const Json& given = description.at("spaces");
  PythonSpaces spaces{.agents = given.at("agents"), .pictures_per_second = description.at("pictures_per_second")};
  for (const Json& leaf : given.at("leaves")) {
    const Key key(leaf.at("key").get<std::vector<std::string>>());
    if (key[0] == "obs") {
      spaces.specs[key] = {leaf.at("shape").get<std::vector<int64_t>>(),
                           detail::parse_dtype(leaf.at("dtype").get<std::string>()).value(), leaf.at("classes")};
      continue;
    }
    part_at(spaces.actions, key) = {leaf.value("choices", int64_t{0}), leaf.value("low", std::vector<float>()),
                                    leaf.value("high", std::vector<float>()),
                                    leaf.value("several", std::vector<int64_t>())};
    if (leaf.value("unbounded", false)) spaces.unbounded.push_back(key);
  }
  if (given.at("masked").get<bool>() || description.at("info_has_mask").get<bool>()) {
    spaces.specs.merge(spaces.actions.masks());
  }
  return spaces;
}

}  // namespace

void SpinPolicy::note(bool succeeded) {
  constexpr double kLongestPause = 2048;
  constexpr double kForgetting = 0.99;
  if (!succeeded) pause_ = static_cast<int64_t>(next_pause_);
  next_pause_ = succeeded ? kForgetting * next_pause_ : std::min(2 * next_pause_ + 1, kLongestPause);
}

PythonWorkers::PythonWorkers(const std::string& library, const PythonOptions& options, const SharedMemory& memory)
    : count_(options.count),
      workers_(std::min(options.workers, options.count)),
      timeout_(options.timeout),
      has_spare_core_(workers_ < usable_cores()) {
  Json setup{{"library", library},
             {"modules", Json::array({Json::array({"bridge_spaces", kSpacesScript}),
                                      Json::array({"bridge_instances", kInstancesScript})})},
             {"id", options.id},
             {"make", options.make},
             {"args", options.args},
             {"folder", options.folder},
             {"has_max_steps", options.max_steps.has_value()},
             {"action_bound", options.action_bound}};
  for (int64_t worker = 0; worker < workers_; ++worker) {
    setup["first"] = first_of(worker);
    setup["end"] = first_of(worker + 1);
    processes_.emplace_back(options.python, memory).send(detail::dump_json(setup));
  }
}

PythonWorkers::~PythonWorkers() {
  for (PythonProcess& process : processes_) process.dismiss();
}

const PythonSpaces& PythonWorkers::spaces() {
  if (spaces_) return *spaces_;
  for (PythonProcess& process : processes_) process.order('m');
  const Json first = Json::parse(processes_[0].receive(time_to_start()));
  for (std::size_t worker = 1; worker < processes_.size(); ++worker) {
    if (Json::parse(processes_[worker].receive(time_to_start())).at("spaces") == first.at("spaces")) continue;
    detail::fail<Error>("instance ", first_of(worker), ": its spaces differ from those of instance 0");
  }
  return spaces_.emplace(read_spaces(first));
}

void PythonWorkers::connect(const std::vector<Column>& columns, const std::byte* base) {
  Json layout = Json::array();
  for (const Column& column : columns) {
    layout.push_back({{"key", std::vector(column.key.begin(), column.key.end())},
                      {"shape", column.tensor.sizes().vec()},
                      {"dtype", detail::dtype_name(column.tensor.scalar_type())},
                      {"offset", column.width > 0 ? column.data - base : 0}});
  }
  for (PythonProcess& process : processes_) {
    process.order('c');
    process.send(detail::dump_json(layout));
  }
  for (PythonProcess& process : processes_) process.receive(time_to_start());
  is_connected_ = true;
}

at::Tensor PythonWorkers::picture(int64_t instance) {
  std::size_t worker = 0;
  while (first_of(worker + 1) <= instance) ++worker;
  processes_[worker].order('p');
  processes_[worker].send(std::to_string(instance));
  const std::string reply = processes_[worker].receive(time_to_start());  // The first loads what draws.
  std::array<int64_t, 2> size{};
  if (reply.size() <= sizeof(size)) return {};
  std::memcpy(size.data(), reply.data(), sizeof(size));
  const at::Tensor pixels = at::empty({static_cast<int64_t>(reply.size() - sizeof(size))}, at::kByte);
  std::memcpy(pixels.data_ptr(), reply.data() + sizeof(size), pixels.nbytes());
  return pixels.view({size[0], size[1], 3});
}

int64_t PythonWorkers::first_of(std::size_t worker) const { return count_ * static_cast<int64_t>(worker) / workers_; }

double PythonWorkers::time_to_start() const {
  constexpr double kLeastSeconds = 30;
  return timeout_ > 0 ? std::max(timeout_, kLeastSeconds) : 0;
}

void PythonWorkers::run(char letter, char letter_to_stay_awake, std::span<const bool> chosen) {
  // Beside a longer step, waking does not matter. The gap is within the time for which a child stays awake.
  constexpr std::chrono::microseconds kLongestSpin(1000);
  constexpr std::chrono::microseconds kShortGap(250);
  const auto now = PythonProcess::Clock::now();
  const bool spins = has_spare_core_ && spin_.should_try();
  at_work_.clear();
  for (std::size_t worker = 0; worker < processes_.size(); ++worker) {
    const auto own = chosen.first(first_of(worker + 1)).subspan(first_of(worker));
    if (std::ranges::find(own, true) == own.end()) continue;
    processes_[worker].order(spins && now - last_reply_ < kShortGap ? letter_to_stay_awake : letter);
    at_work_.push_back(&processes_[worker]);
  }
  if (spins) {
    const auto replies = [&](const PythonProcess* process) { return process->spin_until(now + kLongestSpin); };
    // A child that took this core has answered too, but with no gain.
    spin_.note(std::ranges::all_of(at_work_, replies) && PythonProcess::Clock::now() < now + kLongestSpin);
  }
  for (PythonProcess* process : at_work_) process->receive(timeout_);
  last_reply_ = PythonProcess::Clock::now();
}

}  // namespace tensordict::rl::internal
