#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>

namespace tensordict::detail {

// The streams of randomness in one step. Each rank's dropout has its own, from kFirstRankStream on.
constexpr std::uint64_t kDataStream = 0;
constexpr std::uint64_t kSharedStream = 1;
constexpr std::uint64_t kEvaluationStream = 2;
constexpr std::uint64_t kFirstRankStream = 3;

std::uint64_t seed_of(int64_t seed, int64_t index, std::uint64_t stream);

/// Seeds the default generators of the CPU and of `device`, and later puts them back.
class SeededGenerators {
 public:
  SeededGenerators(std::uint64_t seed, at::Device device);
  SeededGenerators(const SeededGenerators&) = delete;
  SeededGenerators& operator=(const SeededGenerators&) = delete;
  ~SeededGenerators();

 private:
  // The CPU's state as plain values, since a tensor of it would cost several microseconds a step.
  at::CPUGeneratorImpl* cpu_;
  std::unique_lock<std::mutex> lock_;
  at::mt19937 engine_;
  std::optional<float> next_float_;
  std::optional<double> next_double_;
  std::optional<std::pair<at::Generator, at::Tensor>> other_;
};

}  // namespace tensordict::detail
