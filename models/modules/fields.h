#pragma once

// Reads the fields that many built-in types share.

#include <tensordict/models/registry.h>

#include <cstddef>
#include <initializer_list>
#include <string>
#include <vector>

namespace tensordict {
struct CrossEntropyOptions;
}

namespace tensordict::detail {

Fields cross_entropy_fields(CrossEntropyOptions& o);

/// Returns `keys` if their number is one of `counts`, and otherwise fails at `field`, showing `form`: "[x, mask]".
Keys expect_keys(const Config& config, const std::string& field, Keys keys, std::initializer_list<std::size_t> counts,
                 const std::string& form);

struct UnaryKeys {
  Keys in;
  Keys out;
};

/// One in key and one out key, which is the in key unless it is given.
UnaryKeys unary_keys(const ModuleConfig& config);

/// Fails unless the input at `position` is floating-point.
void expect_floating(const ModuleConfig& config, std::size_t position);
/// The last dimension of the first input, which is floating-point. `field` may state it too.
int64_t float_width(const ModuleConfig& config, const std::string& field = "in_features");
/// The row of that field.
Field inferred_width(const char* field = "in_features");
/// The row of the field `init`.
Field init_field(std::string& init);
/// Draws the weights of `layers` anew, unless `init` is "uniform". `last_gain` is that of the last layer.
void initialize_layers(const torch::nn::Module& layers, const std::string& init, double last_gain);
/// A field that is one number or a list of them.
std::vector<double> get_numbers(const Config& config, const std::string& field, const std::vector<double>& fallback);

}  // namespace tensordict::detail
