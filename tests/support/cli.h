#pragma once

#include <tensordict/tools/cli.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include <algorithm>
#include <iostream>
#include <sstream>
#include <string>
#include <vector>

namespace tensordict::testing {

struct CliResult {
  int status;
  std::string out;
  std::string err;  // the error message; the log is not captured
};

/// Runs the program's command line in this process.
inline CliResult cli(const std::vector<std::string>& arguments, const Registry& registry = Registry::builtin()) {
  std::vector<const char*> argv{"tensordict"};
  for (const std::string& argument : arguments) argv.push_back(argument.c_str());
  const std::ostringstream out;
  const std::ostringstream err;
  std::streambuf* const old_out = std::cout.rdbuf(out.rdbuf());
  std::streambuf* const old_err = std::cerr.rdbuf(err.rdbuf());
  const int status = run_cli(static_cast<int>(argv.size()), argv.data(), registry);
  std::cout.rdbuf(old_out);
  std::cerr.rdbuf(old_err);
  return {status, out.str(), err.str()};
}

/// Bad input ends with status 2 and one message, which names its cause.
inline void check_refused(const CliResult& result, const std::string& cause) {
  CHECK(result.status == 2);
  CHECK_THAT(result.err, Catch::Matchers::ContainsSubstring(cause));
  CHECK(std::ranges::count(result.err, '\n') == 1);
  CHECK(result.out.empty());
}

}  // namespace tensordict::testing
