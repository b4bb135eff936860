// Search with dice, any order of turns, Gumbel's policy and several leaves at once.

#include <tensordict/core/ops.h>
#include <tensordict/models/arena.h>
#include <tensordict/models/modules/mlp.h>
#include <tensordict/nn/compile.h>
#include <tensordict/nn/sequential.h>

#include <numeric>
#include <random>
#include <set>

#include "games.h"

namespace tensordict::testing::turn_search_test {
namespace {

using Policy = SearchOptions::Policy;
using Place = TabledGame::Place;
using Numbers = std::vector<double>;
constexpr int64_t kChance = TurnBasedGame::kChance;
constexpr int64_t kPlayers = 3;

/// A random game of three players, solved as it is made. Each player's best action leads the others by `gap`.
struct RandomTree {
  struct Options {
    int depth;
    int64_t actions;
    double dice = 0;  // the share of places at which chance moves
    double gap = 0;
    float scale = 1;  // of the rewards
  };
  static constexpr double kDiscount = 0.9;

  RandomTree(std::uint32_t seed, const Options& given) : options(given), random(seed) { grow(options.depth); }

  double uniform() { return static_cast<double>(random()) * 0x1p-32; }

  /// What an action at `index` is worth to a player.
  double gain(int32_t index, std::size_t action, int64_t player) const {
    const int32_t child = places[index].next[action];
    return places[child].reward[player] + (places[index].player == kChance ? 1 : kDiscount) * worth[child][player];
  }

  int32_t grow(int depth) {
    const auto index = static_cast<int32_t>(places.size());
    while (!try_to_grow(index, depth)) {
    }
    return index;
  }

  bool try_to_grow(int32_t index, int depth) {
    places.resize(index);
    worth.resize(index);
    Place place{.player = index > 0 && uniform() < options.dice ? kChance : static_cast<int64_t>(random() % kPlayers)};
    for (int64_t p = 0; p < kPlayers; ++p) place.reward.push_back(static_cast<float>(uniform() - 0.5) * options.scale);
    places.push_back(place);
    worth.emplace_back(kPlayers);
    if (depth == 0 || (index > 0 && uniform() < 0.1)) return true;
    const std::size_t count = 2 + random() % (options.actions - 1);
    for (std::size_t a = 0; a < count; ++a) place.next.push_back(grow(depth - 1));
    places[index] = place;

    Numbers shares(count);
    if (place.player == kChance) {
      std::ranges::generate(shares, [&] { return 0.2 + uniform(); });
      const double sum = std::reduce(shares.begin(), shares.end());
      for (double& share : shares) places[index].chance.push_back(static_cast<float>(share /= sum));
    } else {
      std::vector<std::size_t> order(count);
      std::iota(order.begin(), order.end(), 0);
      const auto own = [&](std::size_t a) { return gain(index, a, place.player); };
      std::ranges::sort(order, std::greater(), own);
      if (own(order[0]) - own(order[1]) < options.gap * options.scale) return false;
      shares[order[0]] = 1;
      if (index == 0) best = static_cast<int64_t>(order[0]);
    }
    for (std::size_t a = 0; a < count; ++a) {
      for (int64_t p = 0; p < kPlayers; ++p) worth[index][p] += shares[a] * gain(index, a, p);
    }
    return true;
  }

  std::shared_ptr<TurnBasedGame> game() const {
    return std::make_shared<TabledGame>(kPlayers, options.actions, places, kDiscount);
  }

  Options options;
  std::mt19937 random;
  std::vector<Place> places;
  std::vector<Numbers> worth;
  int64_t best = 0;  // at the first place
};

/// A network that looks its outputs up by the place.
ModulePtr looking_up(const at::Tensor& logits, const at::Tensor& values) {
  return make_module(
      [=](const at::Tensor& board) {
        const at::Tensor rows = board.squeeze(1).to(at::kLong);
        return std::pair(logits.index_select(0, rows), values.index_select(0, rows));
      },
      {"board"}, {"logits", "value"});
}

Numbers numbers_of(const at::Tensor& tensor) {
  const at::Tensor flat = tensor.to(at::kDouble).contiguous();
  return {flat.const_data_ptr<double>(), flat.const_data_ptr<double>() + flat.numel()};
}

/// Gumbel search without noise, as Danihelka et al. describe it, by recursion.
struct PaperSearch {
  static constexpr double kVisit = 5, kScale = 0.2;

  const std::vector<Place>& places;
  at::Tensor logits, values;
  Numbers visits = Numbers(places.size());  // of the action that leads to a place
  Numbers sums = Numbers(places.size());    // of its returns

  /// Each action's logit plus the sigma of its completed Q.
  Numbers scores(int32_t index) const {
    const Place& place = places[index];
    Numbers result = numbers_of(logits[index].slice(0, 0, std::ssize(place.next)));
    double total = 0, most = 0, seen = 0, weighted = 0;
    for (std::size_t a = 0; a < result.size(); ++a) {
      const int32_t child = place.next[a];
      if (visits[child] == 0) continue;
      total += visits[child];
      most = std::max(most, visits[child]);
      seen += std::exp(result[a]);
      weighted += std::exp(result[a]) * sums[child] / visits[child];
    }
    const double mixed =
        (values[index][place.player].item<double>() + (total > 0 ? total * weighted / seen : 0)) / (1 + total);
    for (std::size_t a = 0; a < result.size(); ++a) {
      const int32_t child = place.next[a];
      result[a] += (kVisit + most) * kScale * (visits[child] > 0 ? sums[child] / visits[child] : mixed);
    }
    return result;
  }

  Numbers visit(int32_t index, std::size_t action) {
    const int32_t child = places[index].next[action];
    const std::vector<int32_t>& next = places[child].next;
    Numbers returns = next.empty() ? Numbers(kPlayers) : numbers_of(values[child]);
    if (!next.empty() && visits[child] > 0) {
      Numbers due = numbers_of(at::tensor(scores(child)).softmax(0));
      for (std::size_t a = 0; a < due.size(); ++a) due[a] -= visits[next[a]] / visits[child];
      returns = visit(child, std::ranges::max_element(due) - due.begin());
    }
    for (int64_t p = 0; p < kPlayers; ++p) returns[p] = places[child].reward[p] + RandomTree::kDiscount * returns[p];
    ++visits[child];
    sums[child] += returns[places[index].player];
    return returns;
  }

  /// Sequential halving at the first place.
  void run(int64_t simulations, int64_t considered) {
    std::vector<std::size_t> left(places[0].next.size());
    std::iota(left.begin(), left.end(), 0);
    considered = std::min<int64_t>(considered, std::ssize(left));
    const auto phases = static_cast<int64_t>(std::ceil(std::log2(considered)));
    for (int64_t budget = simulations;; considered = std::max<int64_t>(considered / 2, 2)) {
      for (int64_t pass = 0; pass < std::max<int64_t>(1, simulations / (phases * considered)); ++pass) {
        for (int64_t i = 0; i < considered; ++i) {
          if (budget-- == 0) return;
          const Numbers now = scores(0);
          std::iter_swap(left.begin() + i,
                         std::ranges::max_element(left.begin() + i, left.end(), {}, [&](auto a) { return now[a]; }));
          visit(0, left[i]);
        }
        left.resize(considered);
      }
    }
  }
};

ModulePtr connect_four_network() {
  at::manual_seed(0);
  return std::make_shared<SequentialTensorDict>(
      std::make_shared<Mlp>("board", "logits", MlpOptions{.in_features = 84, .hidden = {16}, .out_features = 7}),
      std::make_shared<Mlp>("board", "value", MlpOptions{.in_features = 84, .out_features = 1}));
}

}  // namespace

TEST_CASE("on random trees with dice and three players, search agrees with brute force") {
  const std::vector<SearchOptions> ways{
      {}, {.parallel = 8}, {.normalize = true}, {.policy = Policy::Gumbel, .c_scale = 0.01, .gumbel_scale = 0}};
  for (std::uint32_t seed = 0; seed < 12; ++seed) {
    for (std::size_t way = 0; way < ways.size(); ++way) {
      CAPTURE(seed, way);
      const float scale = ways[way].normalize ? 1000 : 1;
      const RandomTree tree(seed, {.depth = 4, .actions = 3, .dice = 0.35, .gap = 0.15, .scale = scale});
      Search search(tree.game(), tree.game()->start(1), ways[way]);
      CHECK(search.run(*blank_network(kPlayers), 40'000, seeded(seed)).action.item<int64_t>() == tree.best);
      const Numbers values = numbers_of(search.action_values()[0][tree.best]);
      for (int64_t p = 0; p < kPlayers; ++p) CHECK(std::abs(values[p] - tree.worth[0][p]) < 0.04 * scale);
    }
  }
}

TEST_CASE("search takes the greatest prize, in any unit") {
  // The worst comes first, and leads all that have not been tried.
  const std::vector<std::vector<float>> tables{
      {50, 100}, {-100, -50}, {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 30}};
  for (const std::vector<float>& prizes : tables) {
    for (const float unit : {1.F, 1e-6F, 1e6F}) {
      std::vector<Place> places(1);
      for (const float prize : prizes) {
        places[0].next.push_back(static_cast<int32_t>(places.size()));
        places.push_back({.reward = {prize * unit}});
      }
      const auto game = std::make_shared<TabledGame>(1, prizes.size(), places);
      const ModulePtr network = looking_up(at::arange(0, -std::ssize(prizes), -1).unsqueeze(0) * 0.05, at::zeros({1}));
      for (const SearchOptions& options : {SearchOptions{}, {.parallel = 4}, {.policy = Policy::Gumbel}}) {
        CAPTURE(prizes, unit, options.policy, options.parallel);
        const SearchResult found = Search(game, game->start(1), options).run(*network, 800, seeded(0));
        CHECK(found.action.item<int64_t>() == std::ssize(prizes) - 1);
        CHECK(found.policy.argmax().item<int64_t>() == std::ssize(prizes) - 1);
      }
    }
  }
}

TEST_CASE("scaling the rewards and the values of a search changes none of its visits") {
  const std::vector<SearchOptions> ways{{},
                                        {.noise = 0.25, .parallel = 4},
                                        {.normalize = true},
                                        {.policy = Policy::Gumbel},
                                        {.policy = Policy::Gumbel, .normalize = true, .parallel = 4}};
  for (std::uint32_t seed = 0; seed < 8; ++seed) {
    for (std::size_t way = 0; way < ways.size(); ++way) {
      const auto search = [&](float scale) {
        const RandomTree tree(seed, {.depth = 4, .actions = 4, .dice = 0.25, .scale = scale});
        const int64_t places = std::ssize(tree.places);
        const ModulePtr network =
            looking_up(at::randn({places, 4}, seeded(seed)), at::randn({places, kPlayers}, seeded(seed + 1)) * scale);
        return Search(tree.game(), tree.game()->start(3), ways[way]).run(*network, 60, seeded(seed));
      };
      const SearchResult expected = search(1);
      for (const float scale : {0x1p-30F, 0.003F, 7.F, 0x1p30F}) {
        CAPTURE(seed, way, scale);
        const SearchResult found = search(scale);
        CHECK(found.visits.equal(expected.visits));
        CHECK(found.action.equal(expected.action));
        CHECK(found.policy.allclose(expected.policy, 0, 1e-3));
        CHECK((found.value / scale).allclose(expected.value, 0, 1e-4));
      }
    }
  }
}

TEST_CASE("every root gets noise, however spiky") {
  constexpr int64_t kRoots = 3000;
  const auto game = std::make_shared<TabledGame>(2, 4, std::vector<Place>{{0, {1, 1, 1}}, {}});
  for (const double alpha : {0.05, 1e-4, 1e-300}) {
    CAPTURE(alpha);
    // Without rewards, the visits follow the priors.
    const at::Tensor shares = Search(game, game->start(kRoots), {.noise = 1, .noise_alpha = alpha})
                                  .run(*blank_network(2), 99, seeded(0))
                                  .policy;
    // The mean and the variance of Dirichlet's distribution.
    CHECK(shares.mean(0).allclose(at::tensor({1.F, 1.F, 1.F, 0.F}) / 3, 0, 0.03));
    CHECK(std::abs(shares.slice(1, 0, 3).var().item<double>() - 2.0 / 9 / (3 * alpha + 1)) < 0.005);
  }
}

TEST_CASE("Gumbel search follows the paper visit for visit") {
  for (std::uint32_t seed = 0; seed < 12; ++seed) {
    CAPTURE(seed);
    const RandomTree tree(seed, {.depth = 3, .actions = 11});
    const int64_t places = std::ssize(tree.places);
    PaperSearch paper{tree.places, at::randn({places, 11}, seeded(seed)), at::rand({places, kPlayers}, seeded(seed))};
    const int64_t simulations = 3 + 9 * seed;
    const int64_t considered = seed % 2 == 0 ? 16 : 5;
    paper.run(simulations, considered);

    const SearchResult found = Search(tree.game(), tree.game()->start(1),
                                      {.policy = Policy::Gumbel,
                                       .considered = considered,
                                       .c_visit = PaperSearch::kVisit,
                                       .c_scale = PaperSearch::kScale,
                                       .gumbel_scale = 0,
                                       .normalize = false})
                                   .run(*looking_up(paper.logits, paper.values), simulations);
    Numbers visits;
    for (const int32_t child : tree.places[0].next) visits.push_back(paper.visits[child]);
    const at::Tensor scores = at::tensor(paper.scores(0));
    CHECK(numbers_of(found.visits[0].slice(0, 0, scores.size(0))) == visits);
    CHECK(found.policy[0].slice(0, 0, scores.size(0)).allclose(scores.softmax(0).to(at::kFloat), 0, 1e-5));
    CHECK(found.action[0].equal((scores + 1000 * at::tensor(visits)).argmax()));
  }
}

TEST_CASE("Gumbel's noise draws actions from the prior, and a die is thrown by its probabilities") {
  constexpr int64_t kRoots = 4000;
  const std::vector<float> shares{0.1F, 0.6F, 0.3F};
  const ModulePtr network = looking_up(at::tensor(shares).log().unsqueeze(0), at::zeros({1}));
  for (const int64_t player : {int64_t{0}, kChance}) {
    const auto game = std::make_shared<TabledGame>(2, 3, std::vector<Place>{{player, {1, 1, 1}, {}, shares}, {}});
    const SearchResult found =
        Search(game, game->start(kRoots), {.policy = Policy::Gumbel}).run(*network, 1, seeded(0));
    CHECK((found.visits.sum(0) / kRoots).allclose(at::tensor(shares), 0, 0.025));
  }
}

TEST_CASE("plain rules are searched as their tensordicts are, also after rerooting, and fill the same tree") {
  const auto game = make_pig({.players = 3, .goal = 12});
  const ModulePtr network = blank_network(3);
  for (SearchOptions options : {SearchOptions{}, {.policy = Policy::Gumbel, .parallel = 3}}) {
    options.unit = game->unit();
    Search plain(game, game->start(3), options);
    Search batched(std::make_shared<ByTensors>(game), game->start(3), options);
    for (int move = 0; move < 12; ++move) {
      const SearchResult found = plain.run(*network, 30, seeded(move));
      REQUIRE(found.visits.equal(batched.run(*network, 30, seeded(move)).visits));
      REQUIRE(plain.action_values().equal(batched.action_values()));
      if (move >= 4) REQUIRE(plain.tree().size() == batched.tree().size());
      plain.reroot(found.action);
      batched.reroot(found.action);
      REQUIRE(equal(plain.states().exclude({"state"}), batched.states().exclude({"state"})));
    }
  }
}

TEST_CASE("parallel leaves take fewer calls of the network, for the same number of visits") {
  const auto game = make_k_in_a_row({6, 7, 4, true});
  for (const Policy policy : {Policy::Puct, Policy::Gumbel}) {
    std::vector<int64_t> batches;
    const ModulePtr network = make_module(
        [&](const at::Tensor& legal) {
          batches.push_back(legal.size(0));
          return std::pair(at::zeros(legal.sizes()), at::zeros({legal.size(0)}));
        },
        {"legal"}, {"logits", "value"});
    Search search(game, game->start(1), {.policy = policy, .parallel = 8});
    CHECK(search.run(*network, 203).visits.sum().item<int64_t>() == 203);
    CHECK(std::ranges::max(batches) == 8);
    CHECK(batches.size() < 50);
    CHECK(std::reduce(batches.begin(), batches.end()) == search.tree().size());
  }
}

TEST_CASE("a compiled network gives the search of its original, whatever size it was compiled for") {
  const auto game = make_k_in_a_row({6, 7, 4, true});
  const ModulePtr network = connect_four_network();
  // Sums of such weights are exact in any order.
  for (const at::Tensor& weight : network->parameters()) weight.detach().copy_(at::randint_like(weight, -4, 5) / 16);
  // Some leaves of late positions are final, so batches are of many sizes.
  at::Generator generator = seeded(0);
  TensorDict roots = game->start(200);
  for (int move = 0; move < 14; ++move) {
    roots = game->step(roots, random_player()(roots, generator));
    roots = roots.index({roots.get("legal").any(1)});
  }
  roots = roots.index({at::arange(16)});
  std::set<int64_t> sizes;
  const auto note = [&](const at::Tensor& value) { return sizes.insert(value.size(0)), value; };
  SequentialTensorDict watched(network, make_module(note, {"value"}, {"value"}));
  const SearchResult expected = Search(game, roots, {.accelerate = false}).run(watched, 50);
  REQUIRE(sizes.size() > 2);
  REQUIRE_FALSE(Search(game, roots).run(*connect_four_network(), 50).visits.equal(expected.visits));
  // Each batch then finds the compiled one just right, and a row too large.
  for (int64_t rows = *sizes.begin() - 1; rows <= 17; ++rows) {
    CAPTURE(rows);
    const SearchResult found = Search(game, roots).run(*compile(*network, game->start(rows)), 50);
    CHECK(found.visits.equal(expected.visits));
    CHECK(found.value.equal(expected.value));
  }
}

TEST_CASE("a search that goes on follows the weights as they change, and another network") {
  const auto game = make_k_in_a_row({6, 7, 4, true});
  const ModulePtr network = connect_four_network();
  const ModulePtr other = connect_four_network();
  Search fast(game, game->start(5));
  Search plain(game, game->start(5), {.accelerate = false});
  for (const ModulePtr& called : {network, network, other}) {
    CHECK(fast.run(*called, 100).value.allclose(plain.run(*called, 100).value, 0, 1e-4));
    const at::NoGradGuard no_grad;
    for (const at::Tensor& weight : network->parameters()) weight.neg_();
  }
}

TEST_CASE("a drawing has the visited nodes with their visits and values, and names stay text") {
  struct Named : TabledGame {
    using TabledGame::TabledGame;
    std::string action_name(int64_t action) const override { return action == 0 ? "say \"go\"" : "wait"; }
  };
  const auto game = std::make_shared<Named>(2, 2, std::vector<Place>{{1, {1}}, {kChance, {2}}, {.reward = {-1, 1}}});
  Search search(game, game->start(1));
  search.run(*blank_network(2, 0.25), 5);
  for (const char* part : {"player 1", "5 visits", "network +0.250", R"(say \"go\")", "Q +1.000", "chance", "end"}) {
    CHECK_THAT(search.dot(), Catch::Matchers::ContainsSubstring(part));
  }
  CHECK_THAT(search.dot(0, 1), !Catch::Matchers::ContainsSubstring("end"));
  CHECK_ERROR(IndexError, "the root must be from 0 to 0", search.dot(1));
}

TEST_CASE("search names what is wrong with a game or a network") {
  const auto pig = make_pig();
  const auto search = [](const std::shared_ptr<TurnBasedGame>& game, const ModulePtr& network = blank_network(2)) {
    Search(game, game->start(2)).run(*network, 4);
  };
  const auto with = [&](const char* key, const std::function<at::Tensor(const at::Tensor&)>& change) {
    search(std::make_shared<ByTensors>(pig, [&](TensorDict& states) { states.set(key, change(states.get(key))); }));
  };
  CHECK_ERROR(ShapeError, "\"reward\" of shape [2], not [2, 2]", with("reward", [](auto& t) { return t.sum(1); }));
  CHECK_ERROR(ShapeError, "\"legal\" of shape [2, 7]", with("legal", [](auto& t) { return t.slice(1, 1); }));
  CHECK_ERROR(TypeError, "\"player\" of dtype Float", with("player", [](auto& t) { return t * 1.0; }));
  CHECK_ERROR(IndexError, "\"player\" 2", with("player", [](auto& t) { return t + 3; }));
  CHECK_ERROR(Error, "sum to 0.5, not 1", with("chance", [](auto& t) { return t / 2; }));
  CHECK_ERROR(Error, "which is not \"legal\"", with("chance", [](auto& t) { return t.roll(1, 1); }));
  CHECK_ERROR(KeyError, "no \"chance\"",
              search(std::make_shared<ByTensors>(pig, [](TensorDict& td) { td = td.exclude({"chance"}); })));

  const auto tabled = [](std::vector<Place> places) { return std::make_shared<TabledGame>(2, 2, std::move(places)); };
  CHECK_ERROR(Error, "sum to 1.5, not 1", search(tabled({{0, {1}}, {kChance, {2, 2}, {}, {0.75, 0.75}}, {}})));
  CHECK_ERROR(Error, "\"reward\" that is not finite", search(tabled({{0, {1}}, {.reward = {NAN, 0}}})));
  CHECK_ERROR(Error, "has no end", search(tabled({{0, {1}}, {kChance, {1}}})));

  CHECK_ERROR(Error, "\"value\" is not finite", search(pig, blank_network(2, NAN)));
  CHECK_ERROR(ShapeError, "[2, 1], not [2, 8] and [2, 3]", search(make_pig({.players = 3}), blank_network(1)));
  const ModulePtr broken = connect_four_network();
  broken->parameters()[0].data().fill_(NAN);
  CHECK_ERROR(Error, "\"logits\" is not finite", search(make_k_in_a_row({6, 7, 4, true}), broken));
  CHECK_ERROR(ConfigError, "parallel: must be at least 1", Search(pig, pig->start(1), {.parallel = 0}));
}

}  // namespace tensordict::testing::turn_search_test
