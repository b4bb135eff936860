#include <tensordict/core/error.h>
#include <tensordict/models/train/mpi_calls.h>

#ifdef TENSORDICT_HAS_MPI
#include <mpi.h>
#endif
#ifdef TENSORDICT_MPICH_LIBRARY
#include <dlfcn.h>
#endif

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string>
#include <string_view>

namespace tensordict::detail::mpi {
namespace {

bool was_launched() {
  return std::ranges::any_of(std::array{"PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"},
                             [](const char* name) { return std::getenv(name) != nullptr; });
}

}  // namespace

#ifdef TENSORDICT_HAS_MPI

namespace {

#ifdef TENSORDICT_MPICH_LIBRARY
/// Loads MPICH when it is first needed: its UCX takes 0.4 s to start, which every program that links it would pay.
void* mpich_function(const char* name) {
  constexpr int kMode = RTLD_NOW | RTLD_GLOBAL;
  static void* const as_built = dlopen(TENSORDICT_MPICH_LIBRARY, kMode);
  static void* const library = as_built != nullptr ? as_built : dlopen("libmpi.so.12", kMode);
  void* const function = library != nullptr ? dlsym(library, name) : nullptr;
  if (function != nullptr) return function;
  const char* const reason = dlerror();
  throw IoError(std::string("cannot load MPI: ") + (reason != nullptr ? reason : TENSORDICT_MPICH_LIBRARY));
}
#define TENSORDICT_MPI(name) reinterpret_cast<decltype(&(name))>(mpich_function(#name))
#else
#define TENSORDICT_MPI(name) name
#endif

/// MPI counts in int, so a large buffer goes in pieces.
template <class T, class Send>
void in_pieces(T* data, std::size_t count, Send send) {
  constexpr std::size_t kPiece = std::size_t{1} << 24;
  for (std::size_t at = 0; at < count; at += kPiece) send(data + at, static_cast<int>(std::min(kPiece, count - at)));
}

}  // namespace

std::optional<World> start() {
  if (!was_launched()) return std::nullopt;
  int running = 0;
  TENSORDICT_MPI(MPI_Initialized)(&running);
  if (int provided = 0; running == 0) TENSORDICT_MPI(MPI_Init_thread)(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
  World world{0, 1, 0, running == 0};
  TENSORDICT_MPI(MPI_Comm_rank)(MPI_COMM_WORLD, &world.rank);
  TENSORDICT_MPI(MPI_Comm_size)(MPI_COMM_WORLD, &world.size);
  MPI_Comm machine = MPI_COMM_NULL;
  TENSORDICT_MPI(MPI_Comm_split_type)(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, world.rank, MPI_INFO_NULL, &machine);
  TENSORDICT_MPI(MPI_Comm_rank)(machine, &world.local_rank);
  TENSORDICT_MPI(MPI_Comm_free)(&machine);
  return world;
}

void finish() { TENSORDICT_MPI(MPI_Finalize)(); }

void sum(float* values, std::size_t count) {
  in_pieces(values, count, [](float* piece, int size) {
    TENSORDICT_MPI(MPI_Allreduce)(MPI_IN_PLACE, piece, size, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  });
}

void broadcast(void* bytes, std::size_t count, int from) {
  in_pieces(static_cast<std::byte*>(bytes), count, [from](std::byte* piece, int size) {
    TENSORDICT_MPI(MPI_Bcast)(piece, size, MPI_BYTE, from, MPI_COMM_WORLD);
  });
}

#else

std::optional<World> start() {
  // Slurm sets a rank for a single task too.
  const auto is_several = [](const char* name) {
    const char* size = std::getenv(name);
    return size != nullptr && std::string_view(size) != "1";
  };
  if (was_launched() && (is_several("PMI_SIZE") || is_several("OMPI_COMM_WORLD_SIZE"))) {
    throw ConfigError("this program was started by mpiexec, but it was built without MPI");
  }
  return std::nullopt;
}

void finish() {}
void sum(float* /*values*/, std::size_t /*count*/) {}
void broadcast(void* /*bytes*/, std::size_t /*count*/, int /*from*/) {}

#endif

}  // namespace tensordict::detail::mpi
