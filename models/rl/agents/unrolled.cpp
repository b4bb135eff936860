#include <tensordict/core/ops.h>
#include <tensordict/models/modules/flat.h>
#include <tensordict/models/rl/agents/unrolled.h>
#include <tensordict/nn/sequential.h>
#include <tensordict/nn/support/key_set.h>

namespace tensordict::detail {
namespace {

Keys with_is_init(Keys keys) {
  if (std::ranges::count(keys, Key("is_init")) == 0) keys.emplace_back("is_init");
  return keys;
}

class Unrolled final : public TensorDictModule {
 public:
  Unrolled(const ModulePtr& cell, const Keys& outputs, std::map<Key, Key> state, int64_t length)
      : TensorDictModule(with_is_init(cell->in_keys()), outputs, cell->optional_keys()),
        cell_(register_module("cell", cell)),
        state_(std::move(state)),
        length_(length) {}
  bool pure() const override { return cell_->pure(); }

 private:
  void compute(TensorDict& td) override {
    Keys read = keys_read_by(*this);
    std::erase_if(read, [&](const Key& key) { return !td.contains(key); });
    std::vector<TensorDict> results;
    TensorDict carried({}, {td.size(0) / length_});
    for (const TensorDict& moment : td.select(read).reshape({length_, -1}).unbind(0)) {
      const TensorDict now = cell_->forward(moment.copy().update(carried.where(~moment.get("is_init"), 0)));
      for (const auto& [key, written] : state_) carried.set(key, now[written]);
      results.push_back(now.select(out_keys()));
    }
    td.update(cat(results));
  }

  ModulePtr cell_;
  std::map<Key, Key> state_;
  int64_t length_;
};

}  // namespace

// Only the steps from the first to the last that touch the state go one moment at a time.
ModulePtr make_unrolled(const ModulePtr& policy, const Keys& outputs, const std::map<Key, Key>& state, int64_t length) {
  Keys needed = outputs;
  KeySet of_state;
  for (const auto& [key, written] : state) {
    needed.push_back(written);
    of_state.add(key);
    of_state.add(written);
  }
  std::vector<SequentialTensorDict::Step> steps;
  for (const ModulePtr& step : flat_steps(part_that_writes(policy, needed))) steps.emplace_back(step);
  const auto touches_state = [&](const SequentialTensorDict::Step& step) {
    const auto is_state = [&](const Key& key) { return of_state.overlaps(key); };
    return std::ranges::any_of(keys_read_by(*step.module), is_state) ||
           std::ranges::any_of(step.module->out_keys(), is_state);
  };
  const auto first = std::ranges::find_if(steps, touches_state);
  const auto end = std::find_if(steps.rbegin(), steps.rend(), touches_state).base();

  KeySet read_later(outputs);
  for (auto step = end; step != steps.end(); ++step) {
    for (const Key& key : keys_read_by(*step->module)) read_later.add(key);
  }
  const auto cell = std::make_shared<SequentialTensorDict>(std::vector(first, end));
  Keys written = cell->out_keys();
  std::erase_if(written, [&](const Key& key) { return !read_later.overlaps(key); });
  steps.emplace(steps.erase(first, end), std::make_shared<Unrolled>(cell, written, state, length));
  return std::make_shared<SequentialTensorDict>(std::move(steps));
}

}  // namespace tensordict::detail
