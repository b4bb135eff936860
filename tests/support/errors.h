#pragma once

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_exception.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

/// Checks that an expression throws `Type` with `text` in its message.
#define CHECK_ERROR(Type, text, ...) \
  CHECK_THROWS_MATCHES((__VA_ARGS__), Type, Catch::Matchers::MessageMatches(Catch::Matchers::ContainsSubstring(text)))
