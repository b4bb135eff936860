// How a sketch's calls come to be carried out: by a program, or eagerly.

#include <tensordict/nn/accelerate/sketch.h>
#include <tensordict/nn/support/listening.h>

#include <c10/util/ScopeExit.h>

namespace tensordict::detail {

Script Sketch::script(std::size_t begin, std::size_t end) const {
  Script calls;
  for (std::size_t i = begin; i < end; ++i) {
    std::ranges::copy_if(path_[i]->calls, std::back_inserter(calls),
                         [](const auto& call) { return !call->runs_at_once; });
  }
  return calls;
}

void Sketch::rehearse() {
  if (!rehearsal_) {
    auto made = std::make_unique<Rehearsal>(stretch_.recorded);
    give_externals(*made);
    const auto is_effect = [&](Ref ref) { return std::ranges::count(last().effects, ref, &Passage::Effect::ref) > 0; };
    made->play(script(0, path_.size()), [&](Ref ref) { return is_held(ref) || is_effect(ref); });
    rehearsal_ = std::move(made);
    rehearsed_.clear();
    for (Ref ref = 0; ref < std::ssize(rehearsal_->cast.results); ++ref) {
      if (rehearsal_->cast[ref].defined()) rehearsed_.push_back(ref);
    }
  }
  give_externals(*rehearsal_);
}

Program* Sketch::program_for(std::size_t passages, Ref loss) {
  std::vector<std::shared_ptr<Program>>& known = path_[passages - 1]->programs;
  for (const std::shared_ptr<Program>& program : known) {
    if (program->loss() == loss && program->outputs() == outputs_) return program.get();
  }
  if (!repertoire_.has_room()) return nullptr;
  std::unique_ptr<Rehearsal> rehearsal = std::move(rehearsal_);
  Script calls = script(0, passages);
  if (!rehearsal || passages < path_.size()) {
    rehearsal = std::make_unique<Rehearsal>(stretch_.recorded);
    give_externals(*rehearsal);
    try {
      rehearsal->play(calls, [&](Ref ref) { return ref == loss || std::ranges::count(outputs_, ref) > 0; });
    } catch (const std::exception&) {
      return nullptr;  // The values are to blame, and eager calls will say how.
    }
  }
  give_externals(*rehearsal);
  if (loss != kNoRef && !rehearsal->cast[loss].requires_grad()) return nullptr;
  ++repertoire_.programs;
  known.push_back(std::make_shared<Program>(std::move(calls), outputs_, loss, *rehearsal));
  for (const std::string& fallback : known.back()->fallbacks()) repertoire_.note(fallback);
  return known.back().get();
}

void Sketch::play(std::size_t passages) {
  Cast cast{externals_, {}, stretch_};
  cast.play(script(0, passages), {.is_kept = [&](Ref ref) { return std::ranges::count(outputs_, ref) > 0; },
                                  .adopt = [&](Ref ref, at::Tensor real) { return make_real(ref, std::move(real)); }});
  results_.clear();
  for (const Ref ref : outputs_) results_.push_back(cast[ref]);
}

/// Sets `results_` to the `outputs_` of the first `passages`, and says whether it has added the loss's gradients.
bool Sketch::carry_out(std::size_t passages, Ref loss, double scale) {
  if (loss != kNoRef && !Program::can_add_to_grads(externals_)) loss = kNoRef;
  Program* const program = program_for(passages, loss);
  rehearsal_.reset();
  if (program != nullptr && program->refusal().empty() && program->can_take(externals_)) {
    try {
      program->run(externals_, stretch_, scale, results_);
    } catch (const Error&) {
      // Eager calls fail in the same place, and give values to what came before it.
      if (written_.empty() && !issued_.empty()) play(passages);
      throw;
    }
    if (after_run_) after_run_(*program);
    for (std::size_t i = 0; i < outputs_.size(); ++i) results_[i] = make_real(outputs_[i], std::move(results_[i]));
    return loss != kNoRef;
  }
  if (program != nullptr) {
    repertoire_.note(program->refusal().empty() ? *script(0, passages)[0]->where +
                                                      "runs eagerly, as it writes to memory that two tensors share"
                                                : program->fallbacks()[0]);
  }
  play(passages);
  return false;
}

bool Sketch::settle(TensorDict& td, const std::vector<Passage::Effect>& effects, Ref loss, double scale) {
  seal_written(false);
  rewind_generators();
  list_held(outputs_);
  // A result that a module has kept must keep its history too.
  if (loss != kNoRef && !outputs_.empty()) {
    const std::vector<Value> entries = td.values(Scope::Tensors);
    for (const Ref ref : outputs_) {
      Placeholder& placeholder = *held_[ref].placeholder;
      const auto is_it = [&](const Value& entry) { return entry.tensor().unsafeGetTensorImpl() == &placeholder; };
      if (placeholder.requires_grad() && placeholder.holders() > 1 + 2 * std::ranges::count_if(entries, is_it))
        loss = kNoRef;
    }
  }
  for (const Passage::Effect& effect : effects) {
    if (effect.ref >= 0 && std::ranges::count(outputs_, effect.ref) == 0) outputs_.push_back(effect.ref);
  }
  const bool has_gradients = has_calls() && carry_out(path_.size(), loss, scale);
  for (const auto& [key, ref] : effects) {
    td.set(key, ref >= 0 ? results_[std::ranges::find(outputs_, ref) - outputs_.begin()] : externals_[external(ref)]);
  }
  clear();
  return has_gradients;
}

Rerun Sketch::settle_to_repeat(TensorDict& td, const std::vector<Passage::Effect>& effects) {
  Rerun repetition;
  const Setting after(after_run_, [&](Program& program) {
    repetition = program.repetition(externals_, results_, td.values(Scope::Tensors));
  });
  settle(td, effects);
  return repetition;
}

// The steps before this one run as they would if it had been eager from the start, so the bits do not depend on that.
void Sketch::surface() {
  state_ = State::Idle;
  const Pause pause(*this);
  seal_written(false);
  // A generator that the step has set stays so, after the draws that came before.
  std::vector<std::pair<at::Generator, Place>> moved;
  for (const Drawn& drawn : has_generator_moved() ? drawn_ : std::vector<Drawn>()) {
    moved.emplace_back(drawn.generator, Place(drawn.generator));
  }
  rewind_generators();
  const auto finish = c10::make_scope_exit([&] {
    for (const auto& [generator, place] : moved) place.restore(generator);
    clear();
  });
  Cast cast{externals_, {}, stretch_};
  cast.results.resize(held_.size());
  if (mark_.calls > 0) {
    externals_.resize(mark_.externals);
    outputs_ = mark_.held;
    carry_out(mark_.path, kNoRef, 1);
    for (std::size_t i = 0; i < outputs_.size(); ++i) cast[outputs_[i]] = std::move(results_[i]);
  }
  cast.play(script(mark_.path, path_.size()),
            {.is_kept = [](Ref) { return false; },
             .adopt = [&](Ref ref, at::Tensor real) { return make_real(ref, std::move(real)); }});
}

}  // namespace tensordict::detail
