#pragma once

#include <tensordict/core/error.h>
#include <tensordict/core/io/zip.h>

#include <catch2/catch_test_macros.hpp>

#include "support/files.h"

namespace tensordict::testing {

/// Skips a test in a build without libzip, and gives it a folder.
struct WithLibzip {
  WithLibzip() {
    try {
      detail::read_zip("", {});
    } catch (const IoError& error) {
      if (std::string_view(error.what()).find("no libzip") != std::string_view::npos) SKIP("built without libzip");
    }
  }
  TempDir dir;
};

}  // namespace tensordict::testing
