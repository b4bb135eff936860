#pragma once

#include <tensordict/models/registry.h>

namespace tensordict {

/// Fields that a config may leave out since an algorithm knows them, each with its number or numbers.
/// For an agent they are `actions` and, if those are continuous, `low` and `high`.
/// Dots in a name lead into mappings, as in `actions.move`. A name that ends in `[]` stays a list whatever its numbers.
using InferredFields = std::map<std::string, std::vector<double>>;

/// The section to read `field` from: the module's own, unless that leaves it out and the algorithm knows it.
/// The run's config then gets the field, so that the model opens without the algorithm. Equal numbers become one.
///
///     const int64_t actions = inferring(config, "actions").get_count("actions");
Config inferring(const ModuleConfig& config, const std::string& field);

}  // namespace tensordict
