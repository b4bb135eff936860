#pragma once

// The built-in modules as classes, and any other YAML type through `parse_module`. docs/reference.md has each.

#include <tensordict/models/modules/losses.h>
#include <tensordict/models/modules/mlp.h>
#include <tensordict/models/modules/transformer/blocks.h>
#include <tensordict/models/registry.h>

namespace tensordict {

/// The module or loss that `yaml` describes, such as "{type: gru, in_keys: [x], out_keys: [h], hidden_size: 8}", for
/// `inputs` of these shapes. It is in training mode. Throws ConfigError for a mistake in the text or its wiring.
ModulePtr parse_module(const std::string& yaml, const Specs& inputs, const Registry& registry = Registry::builtin());

}  // namespace tensordict
