#pragma once

// What the library's own modules tell `accelerate`.

namespace tensordict::detail {

/// If an accelerated module is recording this thread, the running step and those after it run eagerly, because
/// `reason`. May throw, so it comes before the step has done anything.
void stay_eager(const char* reason);

/// Whether calls on this thread give placeholders.
bool is_sketching();

}  // namespace tensordict::detail
