#include <tensordict/nn/accelerate/script.h>
#include <tensordict/nn/graph/graph.h>
#include <tensordict/nn/support/listening.h>

#include <torch/csrc/autograd/variable.h>

namespace tensordict::detail {
namespace {

bool carries_tangent(const at::Tensor& tensor) {
  const auto* meta = static_cast<torch::autograd::AutogradMeta*>(tensor.unsafeGetTensorImpl()->autograd_meta());
  return meta != nullptr && meta->fw_grad_ && !meta->fw_grad_->empty();
}

bool same_numbers(at::IntArrayRef a, at::IntArrayRef b, const Stretch& stretch = {}) {
  if (a.size() != b.size()) return false;
  for (std::size_t i = 0; i < a.size(); ++i) {
    if (a[i] != stretch(b[i])) return false;
  }
  return true;
}

}  // namespace

TensorLayout::TensorLayout(const at::Tensor& tensor)
    : sizes(tensor.sizes()),
      strides(tensor.strides()),
      dtype(tensor.dtype()),
      keys(tensor.key_set()),
      requires_grad(tensor.requires_grad()),
      offset(tensor.storage_offset()) {}

bool TensorLayout::matches(const at::Tensor& tensor, const Stretch& stretch) const {
  return tensor.key_set() == keys && tensor.dtype() == dtype && same_numbers(tensor.sizes(), sizes, stretch) &&
         same_numbers(tensor.strides(), strides) && tensor.requires_grad() == requires_grad && !carries_tangent(tensor);
}

bool suits_plans(const at::Tensor& tensor) { return has_plain_keys(tensor) && !carries_tangent(tensor); }

torch::jit::Stack Cast::arguments(const ScriptCall& call) {
  using Kind = ScriptCall::Argument::Kind;
  torch::jit::Stack stack;
  stack.reserve(call.arguments.size());
  for (const auto& [kind, literal, refs] : call.arguments) {
    if (kind != Kind::Tensors) {
      stack.push_back(kind == Kind::Literal ? literal
                      : kind == Kind::Sizes ? stretch.literal(literal)
                                            : c10::IValue((*this)[refs[0]]));
      continue;
    }
    c10::impl::GenericList list(literal.toList().elementType());
    for (const Ref ref : refs) list.push_back(ref == kNoRef ? c10::IValue() : (*this)[ref]);
    stack.emplace_back(std::move(list));
  }
  return stack;
}

void Cast::play(std::span<const std::shared_ptr<const ScriptCall>> calls, const Playing& how) {
  const auto for_each_result = [](const ScriptCall& call, const auto& visit) {
    for (const ScriptCall::Argument& argument : call.arguments) {
      for (const Ref ref : argument.refs) ref >= 0 ? visit(ref) : void();
    }
    for (const ScriptCall::Result& result : call.results) result.ref >= 0 ? visit(result.ref) : void();
  };
  std::vector<const ScriptCall*> last_user(results.size());
  for (const auto& call : calls) {
    for_each_result(*call, [&](Ref ref) {
      last_user.resize(std::max<std::size_t>(last_user.size(), ref + 1));
      last_user[ref] = call.get();
    });
  }
  results.resize(last_user.size());
  for (const auto& call : calls) {
    const at::AutoGradMode grad_mode(call->grad_mode);
    torch::jit::Stack stack = arguments(*call);
    how.invoke ? how.invoke(*call, stack) : call_in(*call->where, call->played, stack);
    std::vector<at::Tensor> made = tensors_in(stack);
    stack.clear();
    TORCH_INTERNAL_ASSERT(made.size() == call->results.size());
    for (std::size_t i = 0; i < made.size(); ++i) {
      const Ref ref = call->results[i].ref;
      if (ref < 0 || results[ref].defined()) continue;
      results[ref] = how.adopt ? how.adopt(ref, std::move(made[i])) : std::move(made[i]);
    }
    for_each_result(*call, [&](Ref ref) {
      if (last_user[ref] == call.get() && !how.is_kept(ref)) results[ref].reset();
    });
  }
}

}  // namespace tensordict::detail
