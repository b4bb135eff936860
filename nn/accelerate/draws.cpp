// A draw waits for the plan, but a step that is followed may read, copy or set the generator meanwhile, and no call
// tells of that. So the generator is moved at once to where the draw will leave it, and put back before the plan runs.

#include <tensordict/core/support/message.h>
#include <tensordict/nn/accelerate/sketch.h>
#include <tensordict/nn/graph/graph.h>

#include <ATen/EmptyTensor.h>

#include <ranges>

namespace tensordict::detail {
namespace {

bool has_in_name(const c10::OperatorHandle& op, std::initializer_list<const char*> parts) {
  return std::ranges::any_of(parts,
                             [&](const char* part) { return op.schema().name().find(part) != std::string::npos; });
}

bool at_same_word(const at::mt19937& a, const at::mt19937& b) {
  const at::mt19937_data_pod first = a.data(), second = b.data();
  return first.next_ == second.next_ && first.left_ == second.left_ && first.state_[0] == second.state_[0];
}

/// How many words take `from` to `to`, unless the generator has been set in between.
std::optional<int64_t> words_between(at::mt19937 from, const at::mt19937& to, int64_t most) {
  int64_t words = (to.data().next_ + at::MERSENNE_STATE_N - from.data().next_) % at::MERSENNE_STATE_N;
  for (int64_t step = words; words <= most; step = at::MERSENNE_STATE_N, words += step) {
    for (int64_t i = 0; i < step; ++i) from();
    if (at_same_word(from, to)) return words;
  }
  return std::nullopt;
}

}  // namespace

Sketch::Place::Place(const at::Generator& generator) {
  auto& source = *generator.get<at::CPUGeneratorImpl>();
  const std::scoped_lock lock(source.mutex_);
  engine = source.engine();
  spare_float = source.next_float_normal_sample();
  spare_double = source.next_double_normal_sample();
}

void Sketch::Place::restore(const at::Generator& generator) const {
  auto& source = *generator.get<at::CPUGeneratorImpl>();
  const std::scoped_lock lock(source.mutex_);
  source.set_engine(engine);
  source.set_next_float_normal_sample(spare_float);
  source.set_next_double_normal_sample(spare_double);
}

/// Makes the draw on ones, and says how many elements it was given and gave.
int64_t Sketch::draw_on_ones(const ScriptCall& call) {
  const Pause pause(*this);
  const at::NoGradGuard no_grad;
  Cast cast{externals_, std::vector<at::Tensor>(held_.size()), stretch_};
  for (const ScriptCall::Argument& argument : call.arguments) {
    for (const Ref ref : argument.refs) {
      if (ref == kNoRef || argument.kind == ScriptCall::Argument::Kind::Number) continue;
      const TensorLayout layout =
          ref < 0 ? TensorLayout(cast[ref]) : maker_of(ref).made[ref - maker_of(ref).first_result].layout;
      cast[ref] = at::Tensor(at::detail::empty_strided_cpu(ref < 0 ? layout.sizes : stretch_.sizes(layout.sizes),
                                                           layout.strides, layout.dtype.toScalarType()))
                      .fill_(1);
    }
  }
  torch::jit::Stack stack = cast.arguments(call);
  int64_t elements = 0;
  for (const at::Tensor& tensor : tensors_in(stack)) elements += tensor.defined() ? tensor.numel() : 0;
  call.played.callBoxed(stack);
  for (const at::Tensor& tensor : tensors_in(stack)) elements += tensor.defined() ? tensor.numel() : 0;
  return elements;
}

void Sketch::skip_draw(const ScriptCall& call) {
  if (repertoire_.is_pure) return;
  if (has_in_name(call.op, {"poisson", "gamma", "dirichlet", "binomial", "rrelu"})) {
    fail<Unrecordable>("how far ", call.op.schema().name(), " moves its generator depends on values");
  }
  Place place(call.generator);
  auto drawn = std::ranges::find(drawn_, call.generator, &Drawn::generator);
  if (drawn == drawn_.end()) drawn = drawn_.insert(drawn, {call.generator, place, place});
  if (call.words) {
    for (int64_t i = 0; i < *call.words; ++i) place.engine();
    place.restore(call.generator);
    drawn->after = place;
    return;
  }
  const int64_t elements = draw_on_ones(call);
  drawn->after = Place(call.generator);
  // Normal numbers are made in pairs, so how far their draw goes depends on whether one was left over.
  if (call.played == call.op && !stretch_ && !has_in_name(call.op, {"normal", "randn"})) {
    call.words = words_between(place.engine, drawn->after.engine, 4 * elements + at::MERSENNE_STATE_N);
  }
}

bool Sketch::has_generator_moved() const {
  return std::ranges::any_of(drawn_, [](const Drawn& drawn) {
    const Place now(drawn.generator);
    return !at_same_word(now.engine, drawn.after.engine) || now.spare_float != drawn.after.spare_float ||
           now.spare_double != drawn.after.spare_double;
  });
}

void Sketch::rewind_generators() {
  for (const Drawn& drawn : drawn_) drawn.before.restore(drawn.generator);
  drawn_.clear();
}

}  // namespace tensordict::detail
