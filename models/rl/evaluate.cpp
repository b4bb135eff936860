#include <tensordict/core/support/message.h>
#include <tensordict/models/predictions.h>
#include <tensordict/models/rl/episode_steps.h>
#include <tensordict/models/rl/evaluate.h>
#include <tensordict/models/rl/gif.h>
#include <tensordict/models/rl/stepper.h>
#include <tensordict/nn/support/scopes.h>

namespace tensordict::rl {

using detail::fail;

namespace {

void check_evaluation(const EvaluationOptions& options) {
  if (options.episodes < 1 || options.episodes > EvaluationOptions::kMostEpisodes) {
    fail<ConfigError>("evaluate: episodes must be from 1 to ", EvaluationOptions::kMostEpisodes, ", got ",
                      options.episodes);
  }
  if (options.max_steps < 1) fail<ConfigError>("evaluate: max_steps must be at least 1, got ", options.max_steps);

  internal::check_room(static_cast<double>(options.episodes) * sizeof(Episode), "evaluate: that many episodes");
  if (!options.video.empty() && (options.video.extension() != ".gif" || std::filesystem::is_directory(options.video))) {
    fail<ConfigError>("evaluate: a video is a file whose name ends in .gif, got ", options.video.string());
  }
  if (options.output.empty()) return;
  if (options.output.extension() == ".gif") {
    fail<ConfigError>("evaluate: the output holds the steps, and ", options.output.string(),
                      " is a name for the video");
  }
  check_output_format(options.output);
}

/// A layer takes stored int64 as classes, so observed integers that have none are saved in another dtype.
TensorDict with_amounts_narrowed(TensorDict steps, const Specs& observed) {
  for (const auto& [key, spec] : observed) {
    const Key next = Key("next") / key;
    if (spec.dtype != at::kLong || spec.classes > 0 || !steps.contains(key) || !steps.contains(next)) continue;
    const auto fits = [&](const Key& one) { return steps.get(one).to(at::kInt).to(at::kLong).equal(steps.get(one)); };
    const at::ScalarType dtype = fits(key) && fits(next) ? at::kInt : at::kDouble;
    for (const Key& one : {key, next}) steps.set(one, steps.get(one).to(dtype));
  }
  return steps;
}

}  // namespace

std::vector<Episode> evaluate(Environment& environment, const ModulePtr& policy, const EvaluationOptions& options) {
  check_evaluation(options);

  // Once all episodes have begun, an instance that is free plays further ones, which do not count.
  std::vector<int64_t> playing(environment.count());
  int64_t begun = 0;
  const auto seed_for = [&](int64_t instance, const Random& /*random*/) {
    playing[instance] = begun++;
    return options.seed + static_cast<std::uint64_t>(playing[instance]);
  };
  internal::Stepper s(environment, policy,
                      {.seed = options.seed, .explore = false, .keys = Keys{}, .accelerate = options.accelerate},
                      seed_for);
  const detail::Modes::Held acting = s.actor->acting();
  const detail::KeepRandomState random_state;

  std::optional<internal::GifWriter> video;
  if (!options.video.empty()) {
    const at::Tensor picture = environment.render(0);
    if (!picture.defined()) fail<ConfigError>("evaluate: this environment cannot draw, so there can be no video");
    video.emplace(options.video, environment.pictures_per_second()).add(picture);
  }
  std::optional<internal::EpisodeSteps> steps;
  if (!options.output.empty()) steps.emplace(s);

  std::vector<Episode> episodes(options.episodes);
  int64_t frames = 0;
  bool has_warned = false;
  try {
    for (int64_t left = options.episodes; left > 0; frames += s.count) {
      s.step(0, [&](std::size_t first, std::size_t end) {
        if (steps) steps->record(first, end, playing, options.episodes);
      });
      if (video && playing[0] == 0) video->add(environment.render(0));
      for (int64_t i = 0; i < s.instances; ++i) {
        if (!s.is_over(i) && s.running[i].length < options.max_steps) continue;
        if (playing[i] < options.episodes) {
          if (!s.is_over(i) && options.max_steps == EvaluationOptions().max_steps && !std::exchange(has_warned, true)) {
            TORCH_WARN("an episode of the evaluation had not ended after ", options.max_steps,
                       " steps, and was cut off; for a quicker one, set a time limit, such as env.max_steps");
          }
          episodes[playing[i]] = s.running[i];
          --left;
        }
        s.starts.push_back({i, seed_for(i, s.random)});
      }
      s.begin();
    }
  } catch (const std::exception& error) {
    fail<Error>("evaluate: at frame ", frames, ", ", detail::plain_message(error));
  }
  if (video) video->finish();
  if (steps) save_as(with_amounts_narrowed(steps->take(), environment.specs()), options.output);
  if (video) video->publish();
  return episodes;
}

Metrics mean_results(const std::vector<Episode>& episodes) {
  Metrics metrics;
  for (const Episode& episode : episodes) {
    metrics["return"] += episode.total_reward;
    metrics["episode_length"] += static_cast<double>(episode.length);
  }
  for (auto& entry : metrics) entry.second /= static_cast<double>(episodes.size());
  return metrics;
}

}  // namespace tensordict::rl
