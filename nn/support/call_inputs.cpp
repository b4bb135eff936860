#include <tensordict/nn/support/call_inputs.h>

c10::ArrayRef<const c10::IValue> tensordict::detail::call_inputs(const at::RecordFunction& call) {
  return call.inputs();
}
