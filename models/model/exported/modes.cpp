// The exporter writes down one mode. This gives back what the other one does, as far as the calls tell.

#include <tensordict/models/model/exported/numbers.h>
#include <tensordict/models/model/exported/program.h>

#include <algorithm>
#include <map>
#include <set>

namespace tensordict::detail::pt2 {
namespace {

using When = Instruction::When;

Operand by_mode(Operand evaluation, Operand training) {
  return {.kind = Operand::Kind::ByMode, .parts = {std::move(evaluation), std::move(training)}};
}

/// The argument that says whether a call is for training.
Operand* switch_of(Instruction& call) {
  for (const char* name : {"train", "training", "use_input_stats"}) {
    if (Operand* found = call.find(name); found != nullptr && found->literal.isBool()) return found;
  }
  return nullptr;
}

bool has_any(const std::string& text, std::initializer_list<const char*> words) {
  return std::ranges::any_of(words, [&](const char* word) { return text.find(word) != std::string::npos; });
}

/// Attention is tagged as random even with a rate of 0.
bool draws(const Instruction& call) {
  return call.op && call.op->hasTag(at::Tag::nondeterministic_seeded) &&
         !call.op->schema().argumentIndexWithName("dropout_p");
}

void collect_slots(const Operand& operand, std::set<Slot>& slots) {
  if (operand.kind == Operand::Kind::Value && operand.literal.isTensor()) slots.insert(operand.slot);
  for (const Operand& part : operand.parts) collect_slots(part, slots);
}

class ModeFollower {
 public:
  explicit ModeFollower(Program& program) : program_(program) {
    for (const Weight& weight : program.weights) {
      weights_.emplace(weight.slot, &weight);
      if (weight.name == "num_batches_tracked") counters_.emplace(weight.layer, weight.slot);
    }
    survey(program.main);
  }

  void rewrite(Block& block) {
    std::vector<Instruction> old = std::exchange(block.instructions, {});
    for (auto first = old.begin(); first != old.end();) {
      auto end = first + 1;
      if (is_noise(*first)) {
        end = std::find_if(first, old.end(), [&](const Instruction& next) { return !is_same_noise(*first, next); });
      }
      if (!is_noise(*first) || !add_noise({first, end}, block)) {
        for (Instruction& instruction : std::span(first, end)) add(std::move(instruction), block);
      }
      first = end;
    }
  }

 private:
  bool is_by_module(const Instruction& call) const {
    return has_any(program_.layers[call.layer].type, {"Dropout", "BatchNorm", "LSTM", "GRU", "RNN", "RReLU"});
  }

  /// Norms without running statistics use the batch's in both modes, and so tell nothing.
  void survey(Block& block) {
    for (Instruction& call : block.instructions) {
      for (Block& inner : call.blocks) survey(inner);
      if (call.kind == Instruction::Kind::Store) stored_.emplace(call.arguments[1].slot, weight_in(call.arguments[0]));
      const Operand *const flag = switch_of(call), *const mean = call.find("running_mean");
      if (flag == nullptr) {
        saw_.module_on |= draws(call) && is_noise_layer(call);
      } else if (mean == nullptr || mean->slot != kNoSlot) {
        const bool is_on = flag->literal.toBool();
        saw_.any_on |= is_on;
        saw_.dropout_off |= !is_on && mean == nullptr;
        if (is_by_module(call)) (is_on ? saw_.module_on : saw_.module_off) = true;
      }
    }
  }

  /// In such a file, what is switched off has been frozen. Norms alone often are, and so do not tell the mode.
  bool was_for_training() const { return saw_.module_on || (saw_.any_on && !saw_.dropout_off); }
  /// In such a file, what still drops values is meant to do so always.
  bool was_for_evaluation() const { return !saw_.module_on && saw_.module_off && saw_.dropout_off; }

  bool is_noise_layer(const Instruction& call) const {
    return has_any(program_.layers[call.layer].type, {"Dropout", "DropPath", "DropBlock", "StochasticDepth"});
  }
  bool is_noise(const Instruction& call) const {
    return !was_for_evaluation() && (is_noise_layer(call) || has_any(call.source, {"dropout"}));
  }
  bool is_same_noise(const Instruction& first, const Instruction& next) const {
    return next.layer == first.layer && (is_noise_layer(first) || next.source == first.source);
  }

  /// Dropout that is spelled out, as in stochastic depth, takes one tensor to another. In evaluation it passes it on.
  bool add_noise(std::span<Instruction> calls, Block& block) {
    std::set<Slot> read;
    for (Instruction& call : calls) {
      if (switch_of(call) != nullptr || !call.blocks.empty()) return false;
      for (const Operand& argument : call.arguments) collect_slots(argument, read);
    }
    for (const Instruction& call : calls) {
      for (const Slot result : call.results) read.erase(result);
    }
    if (std::ranges::none_of(calls, draws) || read.size() != 1 || calls.back().results.size() != 1) return false;
    Instruction passing = in_evaluation(calls.back(), *read.begin());
    std::set<Slot> skipped;
    for (Instruction& call : calls) {
      // Later calls may use the sizes that are worked out here.
      const auto is_skipped = [&](const Operand& argument) { return skipped.contains(argument.slot); };
      if (call.op || std::ranges::any_of(call.arguments, is_skipped)) {
        call.when = When::Training;
        skipped.insert(call.results.begin(), call.results.end());
      }
      block.instructions.push_back(std::move(call));
    }
    block.instructions.push_back(std::move(passing));
    return true;
  }

  const Weight* weight_in(const Operand& operand) const {
    const auto found = weights_.find(operand.slot);
    return found != weights_.end() ? found->second : nullptr;
  }

  static Instruction in_training(const Instruction& beside, int layer, Instruction made) {
    made.layer = beside.layer;
    made.mode_layer = layer;
    made.when = When::Training;
    return made;
  }

  /// Gives what `source` holds as the call's result.
  static Instruction in_evaluation(const Instruction& call, Slot source) {
    return {.kind = Instruction::Kind::Move,
            .arguments = {Operand::in(source)},
            .results = call.results,
            .layer = call.layer,
            .mode_layer = call.layer,
            .when = When::Evaluation};
  }

  /// The buffer of a spectral norm to which the call gives its next value, if any.
  const Weight* iterated_vector(Instruction& call) const {
    if (!call.calls("aten::div") || call.results.size() != 1) return nullptr;
    const Operand* const out = call.find("out");
    const auto stored = stored_.find(call.results[0]);
    const Weight* const vector = out != nullptr ? weight_in(*out) : stored != stored_.end() ? stored->second : nullptr;
    if (vector == nullptr || vector->sort != Weight::Sort::Buffer) return nullptr;
    return vector->name.ends_with("_u") || vector->name.ends_with("_v") ? vector : nullptr;
  }

  void count_batch(const Instruction& beside, int layer, Block& block) {
    block.instructions.push_back(
        in_training(beside, layer,
                    {.op = c10::Dispatcher::singleton().findSchemaOrThrow("aten::add_", "Scalar"),
                     .arguments = {Operand::in(counters_.at(layer)), Operand::of(1), Operand::of(1)},
                     .results = {program_.slots++}}));
  }

  /// 1 over the count of batches, which is what a momentum of None stands for.
  Operand cumulative_momentum(const Instruction& norm, Block& block) {
    const Slot count = program_.slots++, share = program_.slots++;
    block.instructions.push_back(in_training(norm, norm.mode_layer,
                                             {.op = c10::Dispatcher::singleton().findSchemaOrThrow("aten::item", ""),
                                              .arguments = {Operand::in(counters_.at(norm.mode_layer))},
                                              .results = {count}}));
    block.instructions.push_back(in_training(norm, norm.mode_layer,
                                             {.kind = Instruction::Kind::Number,
                                              .function = find_number_function("truediv"),
                                              .arguments = {Operand::of(1.0), Operand::in(count, 0)},
                                              .results = {share}}));
    return by_mode(Operand::of(0.0), Operand::in(share, 0.0));
  }

  /// Returns whether the norm goes by the mode. A frozen one has buffers for weights, and counts no batches.
  bool prepare_norm(Instruction& norm, Block& block) {
    const Weight* const mean = weight_in(*norm.find("running_mean"));
    if (mean == nullptr || mean->sort != Weight::Sort::Buffer) return false;
    norm.mode_layer = mean->layer;
    if (!counters_.contains(mean->layer)) {
      const Weight* const scale = weight_in(*norm.find("weight"));
      return switch_of(norm)->literal.toBool() || scale == nullptr || scale->sort == Weight::Sort::Parameter;
    }
    if (!norm.calls("aten::batch_norm") || counted_.erase(mean->layer) > 0) return true;
    count_batch(norm, mean->layer, block);
    Operand& momentum = *norm.find("momentum");
    if (momentum.kind == Operand::Kind::Literal && momentum.literal.toDouble() == 0) {
      momentum = cumulative_momentum(norm, block);
    }
    return true;
  }

  void add(Instruction call, Block& block) {
    for (Block& inner : call.blocks) rewrite(inner);
    const bool adds = (call.calls("aten::add") || call.calls("aten::add_")) && call.results.size() == 1;
    const Weight* const counter = adds ? weight_in(call.arguments[0]) : nullptr;
    if (counter != nullptr && counter->name == "num_batches_tracked") {
      count_batch(call, counter->layer, block);
      counted_.insert(counter->layer);
      weights_.emplace(call.results[0], counter);
      call = {.kind = Instruction::Kind::Move, .arguments = {Operand::in(counter->slot)}, .results = call.results};
    } else if (const Weight* const vector = iterated_vector(call)) {
      weights_.emplace(call.results[0], vector);
      block.instructions.push_back(in_evaluation(call, vector->slot));
      call.when = When::Training;
      call.no_grad = true;  // which decompositions forget
    } else if (Operand* const flag = switch_of(call)) {
      const bool is_on = flag->literal.toBool(), is_norm = call.find("running_mean") != nullptr;
      if ((is_on || !was_for_training()) && (is_norm ? prepare_norm(call, block) : !(is_on && was_for_evaluation()))) {
        *flag = by_mode(Operand::of(false), Operand::of(true));
      }
    } else if (Operand* const rate = call.find("dropout_p"); rate != nullptr && !was_for_evaluation()) {
      *rate = by_mode(Operand::of(0.0), *rate);
    }
    block.instructions.push_back(std::move(call));
  }

  Program& program_;
  std::map<Slot, const Weight*> weights_;
  std::map<Slot, const Weight*> stored_;  // the weights that these values are copied to at the end
  std::map<int, Slot> counters_;          // by layer
  std::set<int> counted_;                 // the layers whose next norm the file has counted itself
  struct {
    bool any_on = false;
    bool module_on = false;
    bool module_off = false;
    bool dropout_off = false;
  } saw_;  // of the switches for training
};

}  // namespace

void follow_modes(Program& program) { ModeFollower(program).rewrite(program.main); }

}  // namespace tensordict::detail::pt2
