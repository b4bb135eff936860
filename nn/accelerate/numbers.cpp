// How a call takes, as a tensor, a number that changes.

#include <tensordict/nn/accelerate/script.h>
#include <tensordict/nn/support/one_call.h>

#include <ATen/ATen.h>
#include <torch/csrc/autograd/autograd.h>

namespace tensordict::detail {
namespace {

// ATen's clamps by tensors have another gradient at the bounds than those by numbers, whose own differs by version.
bool passes_at_bound(at::Tensor (*clamp)(const at::Tensor&)) {
  const c10::InferenceMode ordinary(false);
  const at::Tensor bound = at::zeros({1}).requires_grad_();
  return torch::autograd::grad({clamp(bound)}, {bound}, {at::ones({1})})[0].item<float>() != 0;
}

bool clamp_passes = false;
bool clamp_min_passes = false;

at::Tensor bounded(const at::Tensor& x, const std::optional<at::Tensor>& low, const std::optional<at::Tensor>& high,
                   bool passes) {
  const at::Tensor above = low ? at::where(passes ? x < *low : x <= *low, *low, x) : x;
  return high ? at::where(passes ? above > *high : above >= *high, *high, above) : above;
}

at::Tensor between(const at::Tensor& x, const std::optional<at::Tensor>& low, const std::optional<at::Tensor>& high) {
  return bounded(x, low, high, clamp_passes);
}
at::Tensor at_least(const at::Tensor& x, const at::Tensor& low) { return bounded(x, low, {}, clamp_min_passes); }
at::Tensor at_most(const at::Tensor& x, const at::Tensor& high) { return bounded(x, {}, high, clamp_min_passes); }

std::optional<c10::OperatorHandle> clamp_by_tensors(const std::string& name) {
  [[maybe_unused]] static const bool is_probed = [] {
    clamp_passes = passes_at_bound([](const at::Tensor& x) { return x.clamp(0, 1); });
    clamp_min_passes = passes_at_bound([](const at::Tensor& x) { return x.clamp_min(0); });
    return true;
  }();
  if (name == "aten::clamp" || name == "aten::clip") return as_one_call<between>("between");
  if (name == "aten::clamp_min") return as_one_call<at_least>("at_least");
  if (name == "aten::clamp_max") return as_one_call<at_most>("at_most");
  return std::nullopt;
}

}  // namespace

std::optional<c10::OperatorHandle> tensor_overload(const c10::OperatorHandle& op, std::size_t place) {
  if (op.schema().name().starts_with("aten::clamp") || op.schema().name().starts_with("aten::clip")) {
    const bool takes_numbers = op.schema().overload_name().empty();
    return takes_numbers ? clamp_by_tensors(op.schema().name()) : std::nullopt;
  }
  const auto bare = [](const c10::Argument& argument) {
    const auto optional = argument.type()->cast<c10::OptionalType>();
    return (optional ? optional->getElementType() : argument.type())->kind();
  };
  const auto widens = [&](const c10::Argument& own, const c10::Argument& other) {
    return bare(own) == c10::TypeKind::NumberType && bare(other) == c10::TypeKind::TensorType;
  };
  const auto fits = [&](const c10::Argument& own, const c10::Argument& other) {
    return *own.type() == *other.type() || widens(own, other);
  };
  const std::vector<c10::Argument>& own = op.schema().arguments();
  for (const char* overload : {"Tensor", "Tensor_Tensor", "Tensor_mode", "self"}) {
    const auto other = c10::Dispatcher::singleton().findSchema({op.schema().name(), overload});
    if (other && std::ranges::equal(own, other->schema().arguments(), fits) &&
        widens(own[place], other->schema().arguments()[place])) {
      return other;
    }
  }
  return std::nullopt;
}

}  // namespace tensordict::detail
