#pragma once

namespace tensordict::detail {

/// `run_cli` with the built-in types. It spares main.cpp the 14 s that LibTorch's headers take to compile.
int run_program(int argc, const char* const* argv);

}  // namespace tensordict::detail
