// Prints what steps.cpp does. Before that come, for each of its workloads, `first NAME SECONDS` for the steps that
// record and plan it, and `flops NAME COUNT` for one step; and after it `peak FLOP/S`, on large products.

#include <tensordict/models/profile.h>
#include <tensordict/nn/linear.h>

#include <chrono>

// That file is a whole program, as a user would write it.
// clang-format off
#define main unused(); void print_step_times
#include "steps.cpp"  // NOLINT(bugprone-suspicious-include)
#undef main
// clang-format on

namespace {

template <class Action>
double seconds_of(const Action& action) {
  const auto start = std::chrono::steady_clock::now();
  action();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

template <class Work>
void print_costs(const char* name, at::IntArrayRef x, at::IntArrayRef y) {
  const TensorDict rows({{"x", torch::randn(x)}, {"y", torch::randn(y)}}, {x[0]});
  const auto loss = std::make_shared<MseLoss>("guess", "y");
  Trainer trainer(std::make_shared<Work>(), loss, make_data(rows, {.validation = 0}), {.batch_size = x[0]});
  std::printf("first %s %.4f\n", name, seconds_of([&] {
                for (int step = 0; step < 5; ++step) trainer.step();
              }));
  const auto batch = [&](int64_t /*size*/) { return rows.copy(); };
  const Profile found =
      profile(*trainer.model(), {.batch_sizes = {x[0]}, .repeats = 1, .make_batch = batch, .loss = loss});
  const Profile::Part& model = found.parts[0];
  std::printf("flops %s %.0f\n", name, model.forward.flops + (model.backward ? model.backward->flops : 0));
}

double peak_rate() {
  constexpr int64_t kSide = 768;
  const Tensor matrix = torch::randn({kSide, kSide});
  double least = INFINITY;
  for (int round = 0; round < 10; ++round) {
    least = std::min({least, seconds_of([&] { matrix.mm(matrix); }), seconds_of([&] { fast_linear(matrix, matrix); })});
  }
  return 2.0 * kSide * kSide * kSide / least;
}

}  // namespace

int main() {
  at::set_num_threads(1);
  print_costs<NormedMlp>("mlp", {256, 17}, {256, 6});
  print_costs<ResidualMlp>("residual", {32, 17}, {32, 6});
  print_costs<UnrolledGru>("gru", {16, 16, 17}, {16, 16, 6});
  print_costs<Pixels>("pixels", {128, 4, 10, 10}, {128, 6});
  print_costs<Entities>("entities", {64, 12, 8}, {64, 6});
  print_step_times();
  std::printf("peak %.0f\n", peak_rate());
}
