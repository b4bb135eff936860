#pragma once

// The few calls of MPI that training makes. A build without it has stand-ins for one process.

#include <cstddef>
#include <optional>

namespace tensordict::detail::mpi {

struct World {
  int rank;
  int size;
  int local_rank;
  bool started_here;  // and not by the user's program
};

/// Nothing unless a launcher started this process.
std::optional<World> start();
void finish();
void sum(float* values, std::size_t count);
void broadcast(void* bytes, std::size_t count, int from = 0);

}  // namespace tensordict::detail::mpi
