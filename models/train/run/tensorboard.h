#pragma once

// TensorBoard's event files: protocol buffers (its event.proto and summary.proto) in TFRecord frames.

#include <tensordict/models/dataset.h>

namespace tensordict::detail {

constexpr std::string_view kEventFilePrefix = "events.out.tfevents.";

/// Later files sort later, which is the order in which TensorBoard reads them.
std::string event_file_name();
/// Begins a file. It makes TensorBoard drop what earlier files hold from `first_step` on, as a killed run may have
/// left.
std::string opening_events(int64_t first_step);
std::string scalar_event(int64_t step, const Metrics& metrics);

}  // namespace tensordict::detail
