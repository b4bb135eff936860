// Scoring, recording and imitating agents; sweeps; and comparing over seeds.

#include <tensordict/models/modules.h>
#include <tensordict/models/rl.h>
#include <tensordict/models/runs.h>

#include <ATen/Parallel.h>
#include <catch2/catch_approx.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <cmath>
#include <numeric>

#include "support/errors.h"
#include "tools/process.h"
#include "tools/training.h"

namespace tensordict::testing::experiments_test {

using Catch::Approx;
using Catch::Matchers::ContainsSubstring;
using Json = nlohmann::json;
namespace fs = std::filesystem;

namespace {

/// Three doors, of which one is locked, pay what is written on them. Agent a stays for 2 + seed % 4 + a steps.
class Doors : public rl::Environment {
 public:
  explicit Doors(int64_t count, int64_t agents = 0, std::function<void()> on_step = {})
      : Environment(count, {{{"obs", "pay"}, {{3}}}, {{"obs", "left"}, {{1}}}, {"legal", {{3}, at::kBool}}},
                    {.choices = 3}, agents),
        each_(std::max<int64_t>(agents, 1)),
        randoms_(count * each_, rl::Random(0)),
        on_step_(std::move(on_step)) {}

  TensorDict reset(std::span<const rl::Start> starts) override {
    for (const auto& [instance, seed] : starts) {
      for (int64_t agent = 0; agent < each_; ++agent) {
        const int64_t row = instance * each_ + agent;
        randoms_[row] = rl::Random(seed * each_ + agent);
        left_[row] = 2 + static_cast<int64_t>(seed % 4) + agent;
        deal(row);
      }
    }
    return show(at::zeros({rows()}));
  }
  TensorDict step(const TensorDict& td) override {
    if (on_step_) on_step_();
    const at::Tensor reward = pay_.gather(1, td.get("action").reshape({-1, 1})).flatten();
    left_ -= 1;
    for (int64_t row = 0; row < rows(); ++row) deal(row);
    return show(reward);
  }
  /// White, with a row whose red tells the steps that are left.
  at::Tensor render(int64_t instance) override {
    const at::Tensor picture = at::full({4, 6, 3}, 255, at::kByte);
    picture[0].copy_(at::tensor({41 * left_[instance * each_].item<int>(), 3, 7}));
    return picture;
  }

 private:
  int64_t rows() const { return count() * each_; }
  void deal(int64_t row) {
    for (float& pay : std::span(pay_.data_ptr<float>() + 3 * row, 3))
      pay = static_cast<float>(randoms_[row].uniform(-1, 1));
    locked_[row] = randoms_[row].below(3);
  }
  TensorDict show(const at::Tensor& reward) const {
    TensorDict shown({{"legal", at::arange(3) != locked_},
                      {"reward", reward},
                      {"terminated", left_.flatten() <= 0},
                      {"truncated", at::zeros({rows()}, at::kBool)}},
                     {rows()});
    shown.set({"obs", "pay"}, pay_).set({"obs", "left"}, left_);
    return agents() > 0 ? shown.set("active", left_.flatten() > 0).reshape({count(), agents()}) : shown;
  }

  int64_t each_;
  std::vector<rl::Random> randoms_;
  std::function<void()> on_step_;
  at::Tensor pay_ = at::zeros({rows(), 3});
  at::Tensor left_ = at::zeros({rows(), 1});
  at::Tensor locked_ = at::zeros({rows(), 1}, at::kLong);
};

/// `on_step` is told the environment's `note`.
Registry with_doors(const std::function<void(const std::string&)>& on_step = [](const std::string&) {}) {
  Registry registry = Registry::builtin();
  registry.add<rl::Environment>("doors", [on_step](const Config& config) {
    return std::make_shared<Doors>(config.get_count("count", 4), config.get<int64_t>("agents", 0),
                                   [on_step, note = config.get<std::string>("note", "")] { on_step(note); });
  });
  return registry;
}

struct DoorsConfig {
  CliResult eval(const Arguments& more, const Registry& types = with_doors()) const {
    return cli(Arguments{"eval", config, "--json"} + more, types);
  }
  CliResult sweep(const Arguments& more, const Registry& types = with_doors()) const {
    return cli(Arguments{"sweep", config, "--out", out, "--json"} + more, types);
  }
  int64_t count_files() const { return std::distance(fs::directory_iterator(dir.path()), fs::directory_iterator()); }

  TempDir dir;
  fs::path out = dir / "sweep";
  std::string config = dir.write("doors.yaml", R"(
env: {type: doors}
model:
  type: sequential
  modules:
    - {type: discrete_actor, name: actor, in_keys: [obs]}
    - {type: value_head, in_keys: [obs]}
train: {algorithm: {type: ppo, rollout: 8, epochs: 1, eval_episodes: 5}, steps: 4, batch_size: 32, threads: 1, accelerate: false}
)");
};

Json parse_result(const CliResult& result) {
  INFO(result.err);
  REQUIRE(result.status == 0);
  return Json::parse(result.out);
}

/// What a GIF's blocks say, without decoding its pixels.
struct GifBlocks {
  explicit GifBlocks(const std::string& bytes) {
    const auto byte = [&](std::size_t at) -> int { return static_cast<unsigned char>(bytes.at(at)); };
    REQUIRE(bytes.starts_with("GIF89a"));
    size = {byte(6), byte(8)};
    std::size_t at = 13;
    for (; bytes.at(at) != ';'; ++at) {
      if (bytes[at] == ',') {
        palettes.push_back(bytes.substr(at + 10, 768));
        at += 10 + 768 + 1;
      } else {
        if (byte(at + 1) == 0xF9) delays.push_back(byte(at + 4));
        at += 2;
      }
      while (byte(at) != 0) at += byte(at) + 1;
    }
    CHECK(at + 1 == bytes.size());
  }

  std::vector<int> size;
  std::vector<int> delays;
  std::vector<std::string> palettes;
};

}  // namespace

TEST_CASE("the interval of a mean is Student's") {
  // scipy.stats.t.ppf(0.975, count - 1)
  const auto [count, t] = GENERATE(table<int, double>({{2, 12.706204736},
                                                       {3, 4.302652730},
                                                       {4, 3.182446305},
                                                       {5, 2.776445105},
                                                       {31, 2.042272456},
                                                       {100, 1.984216952},
                                                       {1001, 1.962339081},
                                                       {1002, 1.962336705},
                                                       {100000, 1.959987708}}));
  std::vector<double> values(count);
  std::iota(values.begin(), values.end(), 1);
  const Estimate estimate = estimate_mean(values);
  CHECK(estimate.mean == (count + 1) / 2.0);
  CHECK((estimate.high - estimate.mean) / std::sqrt((count + 1) / 12.0) == Approx(t).epsilon(1e-8));
  CHECK(estimate.mean - estimate.low == Approx(estimate.high - estimate.mean));
  CHECK(std::isnan(estimate_mean(std::span(values).first(1)).low));
}

TEST_CASE_METHOD(DoorsConfig, "eval saves the episodes that it scores, whatever the number of instances") {
  const int64_t agents = GENERATE(1, 2);
  const Arguments how{"--episodes", "10", "--seed", "7", agents > 1 ? "env.agents=2" : "env.agents=0"};
  const Json scores = parse_result(eval(how + Arguments{"--output", dir / "a.safetensors"}));
  CHECK(parse_result(eval(how + Arguments{"env.count=1", "--output", dir / "b"}))["return"].get<double>() ==
        Approx(scores["return"].get<double>()));
  const TensorDict steps = load(dir / "a.safetensors");
  CHECK(equal(steps, load(dir / "b")));

  const at::Tensor action = steps.get("action").unsqueeze(1);
  const at::Tensor reward = steps.get({"next", "reward"});
  CHECK(reward.equal(steps.get({"obs", "pay"}).gather(1, action).flatten()));
  CHECK(steps.get("legal").gather(1, action).all().item<bool>());
  CHECK(steps.get({"next", "obs", "left"}).equal(steps.get({"obs", "left"}) - 1));
  const at::Tensor returns = at::zeros({10}, at::kDouble);
  int64_t row = 0;
  for (int64_t episode = 0; episode < 10; ++episode) {
    for (int64_t agent = 0; agent < agents; ++agent) {
      const int64_t length = 2 + (7 + episode) % 4 + agent;
      const auto sum = reward.narrow(0, row, length).sum().item<double>();
      CHECK(steps.get("episode").narrow(0, row, length).eq(episode).all().item<bool>());
      CHECK(steps.get("is_init")[row].item<bool>());
      CHECK(steps.get("return")[row].item<double>() == Approx(sum).margin(1e-5));
      returns[episode] += sum / static_cast<double>(agents);
      row += length;
    }
  }
  CHECK(row == steps.size(0));
  CHECK(scores["episodes"] == 10);
  const auto mean = returns.mean().item<double>();
  const double half = 2.262157 * returns.std().item<double>() / std::sqrt(10);
  CHECK(scores["return_low"].get<double>() == Approx(mean - half).margin(1e-5));
  CHECK(scores["return_high"].get<double>() == Approx(mean + half).margin(1e-5));
}

TEST_CASE_METHOD(DoorsConfig, "a pupil learns the saved episodes, and then acts in the environment") {
  const bool is_discrete = GENERATE(true, false);
  const Arguments teacher{"eval", is_discrete ? config : "configs/ppo_pendulum.yaml", "--json"};
  const Arguments episodes{"--episodes", is_discrete ? "300" : "6"};
  const Json taught =
      parse_result(cli(teacher + episodes + Arguments{"--output", dir / "steps.safetensors"}, with_doors()));
  const std::string model =
      is_discrete
          ? "model: {type: discrete_actor, in_keys: [obs, legal], out_keys: [pupil.action, pupil.log_prob, "
            "pupil.logits], actions: 3, hidden: [32]}\nloss: {type: nll, in_keys: [pupil.logits, action]}\n"
          : "model: {type: continuous_actor, in_keys: [obs], out_keys: [pupil.action, pupil.log_prob, pupil.loc, "
            "pupil.scale], actions: 1, low: -2, high: 2, hidden: [32]}\n"
            "loss: {type: nll, in_keys: [pupil.loc, pupil.scale, action]}\n";
  const fs::path pupil = dir.write("pupil.yaml", model +
                                                     "data: {type: tensordict, path: steps.safetensors}\n"
                                                     "optimizer: {lr: 0.02}\ntrain: {steps: 250, threads: 1}");
  REQUIRE(cli({"train", pupil, "--out", dir / "pupil"}).err.empty());
  const TensorDict steps = load_pipeline(dir / "pupil")->forward(load(dir / "steps.safetensors").clone());
  const at::Tensor action = steps.get("action").to(at::kFloat);
  CHECK((steps.get({"pupil", "action"}) - action).abs().mean().item<double>() < 0.2 * action.std().item<double>());

  const Arguments acting{"eval", dir / "pupil", "--json", is_discrete ? "env.type=doors" : "env.type=pendulum"};
  check_refused(cli(acting, with_doors()), "action");
  const Json scores = parse_result(cli(acting + episodes + Arguments{"model.out_keys=null"}, with_doors()));
  CHECK(scores["return"] > taught["return_low"]);
  CHECK(scores["return"] < taught["return_high"]);
  check_refused(cli({"eval", dir / "pupil", "--episodes", "3"}), "has no env");
}

TEST_CASE_METHOD(DoorsConfig, "a video shows the first episode from its start to its end, in its own colours") {
  const CliResult result = eval({"--video", dir / "a.gif", "--seed", "3", "--episodes", "20"});
  if (result.err.find("no giflib") != std::string::npos) SKIP("built without giflib");
  REQUIRE(result.err.empty());
  const GifBlocks gif(read_text(dir / "a.gif"));
  CHECK(gif.size == std::vector{6, 4});
  CHECK(gif.delays == std::vector{3, 4, 3, 3, 4, 3});
  for (int picture = 0; picture < 6; ++picture) {
    CHECK(gif.palettes.at(picture).find({static_cast<char>(41 * (5 - picture)), 3, 7}) != std::string::npos);
    CHECK(gif.palettes.at(picture).find("\xFF\xFF\xFF") != std::string::npos);
  }

  const std::string before = read_text(dir / "a.gif");
  int steps = 0;
  const Registry failing = with_doors([&](const std::string&) {
    if (++steps == 8) throw std::runtime_error("stuck");
  });
  check_refused(eval({"--video", dir / "a.gif", "--output", dir / "steps", "--episodes", "40"}, failing), "stuck");
  check_refused(eval({"--video", dir / "a.gif", "--output", fs::path(config) / "steps"}), "doors.yaml");
  CHECK(read_text(dir / "a.gif") == before);
  CHECK(count_files() == 2);
}

TEST_CASE_METHOD(DoorsConfig, "eval refuses what it cannot do before it plays") {
  const Registry unplayable = with_doors([](const std::string&) { throw std::runtime_error("played"); });
  check_refused(eval({"--video", dir / "a.mp4"}, unplayable), ".gif");
  check_refused(eval({"--output", dir / "a.json"}, unplayable), "a.json");
  check_refused(eval({"--output", config}, unplayable), "would replace");
  check_refused(eval({"--episodes", "0"}, unplayable), "episodes must be");
  check_refused(eval({"--seed", "-1"}, unplayable), "--seed");
  check_refused(eval({"env.type=cart_pole", "--video", dir / "a.gif"}), "cannot draw");
  CHECK(count_files() == 1);
}

TEST_CASE("a sweep's values are parted by the commas outside brackets and quotes") {
  CHECK(split_override("k=1, 2,null") == Arguments{"k=1", "k=2", "k=null"});
  CHECK(split_override("k=[1,[2,3]],{a: ']', b: it's}") == Arguments{"k=[1,[2,3]]", "k={a: ']', b: it's}"});
  CHECK(split_override(R"(k="a\",b",'c'',d',it's,x[1)") == Arguments{R"(k="a\",b")", "k='c'',d'", "k=it's", "k=x[1"});
  CHECK_ERROR(ConfigError, "no partner", split_override("k=[1,2"));
  CHECK_ERROR(ConfigError, "empty", split_override("k=1,"));
  CHECK_ERROR(ConfigError, "twice", split_override("k=1,1"));
}

TEST_CASE_METHOD(DoorsConfig, "a sweep trains what train would, and later only what is new") {
  const Json first = parse_result(sweep({"optimizer.lr=0.1,0.2", "train.steps=3", "--seeds", "2", "--jobs", "2"}));
  REQUIRE(first.size() == 4);
  const Arguments alone{"train", config, "optimizer.lr=0.2", "train.steps=3", "train.seed=1", "--out", dir / "alone"};
  REQUIRE(cli(alone, with_doors()).status == 0);
  CHECK(equal(read_model(dir / "alone"), read_model(out / "optimizer.lr=0.2/seed=1")));

  const auto written = [&] { return fs::last_write_time(out / "optimizer.lr=0.1/seed=0.log"); };
  const auto before = written();
  const Json more = parse_result(sweep({"train.steps=3", "optimizer.lr=0.3,0.1", "--seeds", "3"}));
  CHECK(written() == before);
  REQUIRE(more.size() == 8);
  CHECK(more[0]["results"] == first[0]["results"]);
  CHECK(more == parse_result(cli({"compare", out, "--json", "--output", dir / "all.svg"})));

  std::vector<double> returns(3);
  for (int seed = 0; seed < 3; ++seed)
    returns[seed] = read_summary(out / c10::str("optimizer.lr=0.1/seed=", seed))["return"];
  const at::Tensor three = at::tensor(returns, at::kDouble);
  const Json estimate = more[2]["group"]["results"]["return"];
  CHECK(estimate["n"] == 3);
  CHECK(estimate["high"].get<double>() ==
        Approx((three.mean() + 4.302653 * three.std() / std::sqrt(3)).item<double>()));
  CHECK_THAT(read_text(out / "compare.svg"), ContainsSubstring("<polygon") && ContainsSubstring("lr=0.2 (n = 2)"));

  // An unfinished run is left out of the means, and one that is given twice is no further seed.
  fs::remove(out / "optimizer.lr=0.1/seed=2/summary.json");
  CHECK_THAT(cli({"compare", out, "--output", dir / "all.svg"}).out, ContainsSubstring("2 (and 1 unfinished)"));
  CHECK(parse_result(cli(
            {"compare", dir / "alone", dir / "alone", "--json", "--output", dir / "all.svg"}))[0]["group"]["n"] == 1);

  dir.write("doors.yaml", read_text(config) + "optimizer: {clip: 0.1}");
  check_refused(sweep({"train.steps=3", "optimizer.lr=0.1"}), "optimizer.clip");
}

TEST_CASE_METHOD(DoorsConfig, "a sweep checks every combination before it writes anything") {
  check_refused(sweep({"optimizer.lr=0.1,fast"}), "fast");
  check_refused(sweep({"model.modules.actor.in_keys=[obs],[ob]"}), "with model.modules.actor.in_keys=[ob]");
  check_refused(sweep({"train.seed=1,2", "--seeds", "2"}), "not both");
  check_refused(sweep({"optimizer.lr=0.1", "optimizer.lr=0.2"}), "twice");
  check_refused(sweep({"--seeds", "0"}), "--seeds");
  check_refused(sweep({"--jobs", "0"}), "--jobs");
  check_refused(cli({"sweep", config, "--out", dir.path()}), "other files");
  CHECK(count_files() == 1);
}

TEST_CASE_METHOD(DoorsConfig, "a sweep reports the runs that fail or crash, and keeps the others in plain folders") {
  const Registry types = with_doors([](const std::string& note) {
    if (note == "throws") throw std::runtime_error("stuck");
    if (note == "dies") raise(SIGKILL);
    if (at::get_num_threads() >= 500) throw std::runtime_error("too many threads");
  });
  const CliResult result = sweep({"env.note=throws,../<a>,dies,../>A<", "train.threads=500", "--jobs", "2"}, types);
  CHECK(result.status == 1);
  CHECK_THAT(result.err, ContainsSubstring("2 of 4 runs failed") && ContainsSubstring("env.note=dies"));
  CHECK_THAT(read_text(out / "env.note=throws/seed=0.log"), ContainsSubstring("stuck"));
  CHECK(fs::exists(out / "env.note=..__a_/seed=0/summary.json"));
  CHECK(fs::exists(out / "env.note=..__A_~2/seed=0/summary.json"));
  CHECK(Json::parse(result.out)[1]["config"]["env.note"] == "../<a>");
}

TEST_CASE_METHOD(DoorsConfig, "a sweep that is interrupted saves its runs, leaves no process, and goes on") {
  const int number = GENERATE(SIGINT, SIGTERM);
  int steps = 0;
  const Registry interrupting = with_doors([&, sweeper = getpid()](const std::string& note) {
    if (++steps == 12 && note == "a") kill(sweeper, number);
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  });
  const Arguments how{"env.note=a,b", "train.steps=40"};
  const CliResult stopped = sweep(how, interrupting);
  CHECK(stopped.status == 1);
  CHECK_THAT(stopped.err, ContainsSubstring("interrupted with 2 of 2"));
  CHECK(waitpid(-1, nullptr, WNOHANG) == -1);
  const int64_t saved = saved_step(out / "env.note=a/seed=0");
  CHECK(saved >= 2);

  CHECK(parse_result(sweep(how))[1]["results"]["steps"] == 40);
  CHECK_THAT(read_text(out / "env.note=a/seed=0.log"), ContainsSubstring(c10::str(" for ", 40 - saved, " steps")));
}

TEST_CASE("a sweep of a supervised config works in a process that has used its threads") {
  const TempDir dir;
  at::set_num_threads(2);
  CHECK(at::ones({1 << 20}).exp().sum().item<float>() > 0);
  const Json runs = parse_result(cli({"sweep", write_classifier(dir), "train.threads=2", "train.steps=6",
                                      "train.batch_size=4096", "train.seed=3,5", "--out", dir / "s", "--json"}));
  at::set_num_threads(1);
  CHECK(runs[1]["config"] == Json{{"train.seed", "5"}});
  CHECK(runs[1]["group"]["results"]["val_loss"]["n"] == 2);
}

}  // namespace tensordict::testing::experiments_test
