#pragma once

// What the library's own modules tell `accelerate`.

namespace tensordict::detail {

/// If an accelerated module is recording this thread, the running step runs eagerly because `reason`, and with
/// `the_rest` so do those after it. May throw, so it comes before the step has done anything.
void stay_eager(const char* reason, bool the_rest = true);

/// Whether calls on this thread give placeholders.
bool is_sketching();

}  // namespace tensordict::detail
