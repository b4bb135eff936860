#include <tensordict/core/index/row_kernel.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/rl/column.h>
#include <tensordict/models/rl/frame_stack.h>

#include <c10/util/accumulate.h>

#include <algorithm>

namespace tensordict::rl {
namespace {

using internal::Column;

bool is_stacked(const Key& key) { return key[0] != "legal"; }

Specs stacked_specs(Specs specs, int64_t frames) {
  for (auto& [key, spec] : specs) {
    if (is_stacked(key)) spec.shape.insert(spec.shape.begin(), frames);
  }
  return specs;
}

class FrameStack final : public Environment {
 public:
  FrameStack(std::shared_ptr<Environment> inner, int64_t frames)
      : Environment(inner->count(), stacked_specs(inner->specs(), frames), inner->actions(), inner->agents()),
        inner_(std::move(inner)),
        frames_(frames),
        acting_(column_for("active", {.dtype = at::kBool})) {
    for (const auto& [key, spec] : inner_->specs()) {
      if (is_stacked(key)) stacks_.push_back({column_for(key, spec), column_for(key, specs().at(key))});
    }
  }

  TensorDict reset(std::span<const Start> starts) override {
    constexpr std::string_view kOp = "the environment's reset";
    const TensorDict shown = inner_->reset(starts);
    for (const Stack& stack : stacks_) stack.newest.read(kOp, shown, stack.newest.key);
    const at::Tensor active =
        agents() > 0 ? detail::as_raw(acting_.entry_of(kOp, shown, acting_.key, count())) : at::Tensor();
    for (const Start& start : starts) {
      for (int64_t row = start.instance * acting_.width; row < (start.instance + 1) * acting_.width; ++row) {
        push(row, false);
        acting_.all<bool>()[row] = agents() == 0 || active.const_data_ptr<bool>()[row];
      }
    }
    return with_stacks(shown);
  }

  TensorDict step(const TensorDict& td) override {
    constexpr std::string_view kOp = "the environment's step";
    const TensorDict shown = inner_->step(td);
    for (const Stack& stack : stacks_) stack.newest.read(kOp, shown, stack.newest.key);
    for (int64_t row = 0; row < count() * acting_.width; ++row) push(row, acting_.all<bool>()[row]);
    if (agents() > 0) acting_.read(kOp, shown, acting_.key);
    return with_stacks(shown);
  }

  at::Tensor render(int64_t instance) override { return inner_->render(instance); }
  double pictures_per_second() const override { return inner_->pictures_per_second(); }

  TensorDict state() const override {
    const TensorDict inner = inner_->state();
    if (inner.is_empty()) return TensorDict({}, {});
    TensorDict state({{"environment", inner}, {"active", acting_.tensor.clone()}}, {});
    for (const Stack& stack : stacks_) state.set(Key("frames") / stack.all.key, stack.all.tensor.clone());
    return state;
  }

  bool load_state(const TensorDict& state) override {
    if (!state.contains("environment")) return false;
    const TensorDict frames = state.get_tensordict("frames");
    for (const Stack& stack : stacks_) stack.all.entry_of("load_state", frames, stack.all.key, count());
    const at::Tensor active = acting_.entry_of("load_state", state, acting_.key, count());
    if (!inner_->load_state(state.get_tensordict("environment"))) return false;
    for (const Stack& stack : stacks_) stack.all.read("load_state", frames, stack.all.key);
    acting_.read(active);
    return true;
  }

 private:
  struct Stack {
    Column newest;
    Column all;
  };

  Column column_for(const Key& key, Spec spec) const {
    if (agents() > 0) spec.shape.insert(spec.shape.begin(), agents());
    return {key, count(), spec};
  }

  /// Adds the newest frame to the stacks of one instance or agent, or fills them with it.
  void push(int64_t row, bool goes_on) const {
    for (const auto& [newest, all] : stacks_) {
      const int64_t width = newest.width / acting_.width;
      if (width == 0) continue;
      std::byte* const first = all.data + row * frames_ * width;
      if (goes_on) std::copy(first + width, first + frames_ * width, first);
      for (int64_t frame = goes_on ? frames_ - 1 : 0; frame < frames_; ++frame) {
        std::copy_n(newest.data + row * width, width, first + frame * width);
      }
    }
  }

  TensorDict with_stacks(const TensorDict& shown) const {
    TensorDict stacked = shown.copy();
    for (const Stack& stack : stacks_) stacked.set(stack.all.key, stack.all.tensor);
    return stacked;
  }

  std::shared_ptr<Environment> inner_;
  int64_t frames_;
  Column acting_;  // a bool for each instance, or for each of its agents
  std::vector<Stack> stacks_;
};

}  // namespace

std::shared_ptr<Environment> stack_frames(std::shared_ptr<Environment> environment, int64_t frames) {
  if (environment == nullptr) detail::fail<TypeError>("stack_frames: the environment is null");
  if (frames < 1) detail::fail<ConfigError>("stack_frames: frames must be at least 1, got ", frames);
  double bytes = 0;
  for (const auto& [key, spec] : environment->specs()) {
    bytes += static_cast<double>(c10::multiply_integers(spec.shape)) * static_cast<double>(at::elementSize(spec.dtype));
  }
  const int64_t stacks = environment->count() * std::max<int64_t>(environment->agents(), 1);
  internal::check_room(bytes * static_cast<double>(stacks) * static_cast<double>(frames),
                       c10::str("a stack of ", frames, " frames"));
  return std::make_shared<FrameStack>(std::move(environment), frames);
}

}  // namespace tensordict::rl
