#include <tensordict/core/index/row_kernel.h>
#include <tensordict/core/support/memory.h>
#include <tensordict/core/support/message.h>
#include <tensordict/core/support/shape.h>
#include <tensordict/models/model/weights/parts.h>
#include <tensordict/models/rl/frame_pool.h>

#include <ATen/Parallel.h>
#include <c10/util/accumulate.h>

#include <cstring>

namespace tensordict::rl::internal {
namespace {

int64_t bytes_of_observation(const Spec& spec) {
  return c10::multiply_integers(spec.shape) * static_cast<int64_t>(at::elementSize(spec.dtype));
}

}  // namespace

int64_t part_length(int64_t count, int64_t width) {
  constexpr int64_t kLeastBytes = 1 << 20;
  constexpr int64_t kMostParts = 2048;
  return std::max<int64_t>({kLeastBytes / std::max<int64_t>(width, 1), count / kMostParts, 1});
}

int64_t count_frames(const Spec& observation) {
  constexpr int64_t kLeastBytes = 512;
  constexpr int64_t kLeastFrameBytes = 128;
  const int64_t bytes = bytes_of_observation(observation);
  if (bytes < kLeastBytes) return 0;
  // A first dimension of many thin slices is rather a picture's height.
  const int64_t first = observation.shape[0];
  return bytes / first >= std::max(kLeastFrameBytes, 32 * first) ? first : 1;
}

FramePool::FramePool(const Spec& observation, int64_t capacity)
    : observation_(observation),
      frames_(count_frames(observation)),
      width_(bytes_of_observation(observation) / frames_),
      block_length_(part_length(capacity, width_)) {}

FramePool::FramePool(const TensorDict& state) {
  const auto check = [](bool sound) {
    if (!sound) detail::fail<Error>("load_state: the replay buffer's frames are damaged");
  };
  const at::Tensor like = state.get("like");
  const at::Tensor newest = state.get("newest");
  block_length_ = saved_entry(state, "block_length", at::kLong, {}).item<int64_t>();
  end_ = first_ = saved_entry(state, "first", at::kLong, {}).item<int64_t>();
  check(like.dim() > 1 && newest.dim() == 2 && newest.size(1) > 0 && newest.size(0) < block_length_);
  check(first_ >= 0 && first_ < std::numeric_limits<int64_t>::max() / 4);
  observation_ = {.shape = like.sizes().slice(1).vec(), .dtype = like.scalar_type()};
  width_ = newest.size(1);
  frames_ = bytes_of_observation(observation_) / width_;
  check(frames_ > 0 && frames_ * width_ == bytes_of_observation(observation_));
  check_room(static_cast<double>(block_length_) * static_cast<double>(width_), "a block of the replay buffer's frames");
  for (const auto& [number, name, contents] : detail::parts_of(state)) {
    check(number == end_);
    const at::Tensor frames = saved_entry(contents, "frames", at::kByte, {block_length_, width_});
    blocks_.push_back({frames, detail::bytes_of(frames), false, name});
    end_ += block_length_;
  }
  const at::Tensor rest = saved_entry(state, "newest", at::kByte, newest.sizes());
  for (int64_t i = 0; i < rest.size(0); ++i) append(detail::bytes_of(rest) + i * width_);
}

const std::byte* FramePool::frame(int64_t number) const {
  if (!holds(number)) detail::fail<Error>("ReplayBuffer: the state that was loaded is damaged");
  return blocks_[(number - first_) / block_length_].data + (number - first_) % block_length_ * width_;
}

bool FramePool::is_at(int64_t number, const std::byte* given) const {
  return std::memcmp(frame(number), given, width_) == 0;
}

FramePool::Block FramePool::new_block() const {
  const at::Tensor frames = detail::allocate({block_length_, width_}, at::kByte);
  return {frames, detail::bytes_of(frames), true};
}

int64_t FramePool::append(const std::byte* given) {
  const int64_t place = (end_ - first_) % block_length_;
  if (place == 0) {
    // Short episodes, and rows that do not overlap, take more than was foreseen.
    const auto bytes = static_cast<std::size_t>(block_length_ * width_);
    if (!blocks_.empty() && (end_ / block_length_) % (detail::kBytesWorthChecking / bytes + 1) == 0) {
      detail::check_memory(static_cast<double>(detail::kBytesWorthChecking), "the replay buffer's next frames");
    }
    blocks_.push_back(new_block());
  } else if (!blocks_.back().is_own) {
    Block own = new_block();
    std::copy_n(blocks_.back().data, place * width_, detail::bytes_for_writing(own.frames));
    blocks_.back() = std::move(own);
  }
  std::copy_n(given, width_, detail::bytes_for_writing(blocks_.back().frames) + place * width_);
  return end_++;
}

int64_t FramePool::bytes_for(const std::byte* before, const std::byte* after) const {
  return std::memcmp(before + width_, after, (frames_ - 1) * width_) == 0 ? width_ : frames_ * width_;
}

void FramePool::add_before(const std::byte* observation, const int64_t* last, int64_t* numbers) {
  const int64_t first_new = end_;
  for (int64_t i = 0; i < frames_; ++i) {
    const std::byte* const given = observation + i * width_;
    if (last != nullptr && is_at(last[i], given)) {
      numbers[i] = last[i];
    } else {
      // An episode begins with copies of one frame.
      numbers[i] = end_ > first_new && is_at(end_ - 1, given) ? end_ - 1 : append(given);
    }
  }
}

void FramePool::add_after(const std::byte* observation, const int64_t* before, int64_t* numbers) {
  for (int64_t i = 0; i < frames_; ++i) {
    const std::byte* const given = observation + i * width_;
    numbers[i] = i + 1 < frames_ && is_at(before[i + 1], given) ? before[i + 1] : append(given);
  }
}

void FramePool::gather(std::byte* target, const Column& numbers, std::span<const int64_t> slots) const {
  constexpr int64_t kBytesForAThread = 1 << 19;
  at::parallel_for(0, std::ssize(slots) * frames_, kBytesForAThread / width_ + 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      std::memcpy(target + i * width_, frame(numbers.row<int64_t>(slots[i / frames_])[i % frames_]), width_);
    }
  });
}

void FramePool::drop_before(int64_t number) {
  for (; first_ + block_length_ <= number; first_ += block_length_) blocks_.pop_front();
}

void FramePool::truncate(int64_t end) {
  if (end == end_) return;
  end_ = end;
  while (first_ + (std::ssize(blocks_) - 1) * block_length_ >= end_) blocks_.pop_back();
  if ((end_ - first_) % block_length_ == 0) return;
  // A state may share the frames that are to be replaced.
  blocks_.back().is_own = false;
  blocks_.back().name.clear();
}

TensorDict FramePool::state(int64_t oldest) const {
  int64_t number = oldest - (oldest - first_) % block_length_;
  TensorDict state({{"like", detail::allocate(detail::concat(int64_t{0}, observation_.shape), observation_.dtype)},
                    {"block_length", at::scalar_tensor(block_length_, at::kLong)},
                    {"first", at::scalar_tensor(number, at::kLong)}},
                   {});
  for (; number + block_length_ <= end_; number += block_length_) {
    const Block& block = blocks_[(number - first_) / block_length_];
    const TensorDict contents({{"frames", block.frames}}, {});
    if (block.name.empty()) block.name = detail::name_part(number, contents);
    detail::add_part(state, block.name, contents);
  }
  return state.set("newest", blocks_.back().frames.narrow(0, 0, end_ - number));
}

}  // namespace tensordict::rl::internal
