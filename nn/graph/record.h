#pragma once

#include <tensordict/nn/graph/graph.h>
#include <tensordict/nn/module.h>

namespace tensordict::detail {

/// Records `module` in evaluation mode on inputs like `example`, at several sizes to find what follows them, and checks
/// the result against the module on other values. The module's mode and the random state stay as they were.
///
/// Only the outermost ATen calls are kept (`linear`, not its `addmm`), and none that hands back its argument. A call in
/// place becomes its plain twin (`copy` for `copy_`), followed by a `scatter` into the flattened base if it wrote to a
/// view. `view` becomes `reshape`, `empty` becomes `zeros`, and `lstm_cell` and `gru_cell` become their arithmetic.
///
/// Throws Error, naming the module, for what cannot be captured.
Graph record(TensorDictModule& module, const TensorDict& example);

/// Throws Error, naming the module, unless it does to the Plain `inputs` what `graph` does at `sizes`.
void check_recording(TensorDictModule& module, const Graph& graph, const TensorDict& inputs,
                     c10::ArrayRef<int64_t> sizes);

}  // namespace tensordict::detail
