#include <tensordict/models/data/table/rounding.h>

#include <spdlog/fmt/fmt.h>

#include <algorithm>

namespace tensordict::detail {

void Rounding::add(double number) {
  if (!(std::abs(number) <= std::numeric_limits<float>::max())) return;
  constexpr double kNoise = 1e-14;  // 0.1 + 0.2 is no change from 0.3.
  if (std::abs(number - last_) > kNoise * std::abs(number)) {
    ++changes_;
    merged_ += static_cast<float>(number) == static_cast<float>(last_) ? 1 : 0;
  }
  least_ = std::min(least_, number);
  most_ = std::max(most_, number);
  error_ = std::max(error_, std::abs(number - static_cast<float>(number)));
  last_ = number;
}

std::optional<std::string> Rounding::damage() const {
  constexpr double kShareOfRange = 0.003;  // about a hundredth of the standard deviation
  constexpr int64_t kFewest = 8;           // A few close neighbours may be chance.
  if (changes_ == 0) return std::nullopt;
  if (error_ <= kShareOfRange * (most_ - least_) && merged_ <= std::max(changes_ / 2, kFewest)) return std::nullopt;
  return fmt::format(
      "float32 rounds numbers such as {0} by up to {1:.2g}, which blurs their differences; subtract a constant "
      "near {0} from all of them",
      last_, error_);
}

}  // namespace tensordict::detail
