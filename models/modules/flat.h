#pragma once

// Taking a pipeline apart.

#include <tensordict/nn/sequential.h>

namespace tensordict::detail {

/// What `module` runs, in order, with every sequence taken apart.
std::vector<ModulePtr> flat_steps(const ModulePtr& module);

/// The same, each named by its path, with slashes; or by `name`, if `module` is no sequence.
std::vector<SequentialTensorDict::Step> named_steps(const ModulePtr& module, const std::string& name);

/// `select_subsequence` for any module. Throws KeyError if it does not write one of the `keys`.
ModulePtr part_that_writes(const ModulePtr& module, const Keys& keys);

/// Runs `module` on a copy of the tensordict, and writes only those of its `outputs`.
ModulePtr with_outputs(const ModulePtr& module, const Keys& outputs);

/// The `steps` in a sequence that writes the `outputs` and little else, since `accelerate` must make a tensor of each
/// entry that is written. Pure steps in a row become one, and keep to themselves what nothing later reads.
ModulePtr chain(const std::vector<SequentialTensorDict::Step>& steps, const Keys& outputs);

/// Its in keys, and then its optional ones.
Keys keys_read_by(const TensorDictModule& module);

}  // namespace tensordict::detail
