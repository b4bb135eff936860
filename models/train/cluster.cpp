#include <tensordict/core/support/message.h>
#include <tensordict/models/train/cluster.h>

#ifdef TENSORDICT_HAS_MPI
#include <mpi.h>
#endif

#include <cstdlib>

namespace tensordict::detail {
namespace {

bool was_launched() {
  return std::ranges::any_of(std::array{"PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"},
                             [](const char* name) { return std::getenv(name) != nullptr; });
}

}  // namespace

#ifdef TENSORDICT_HAS_MPI

namespace {

/// MPI counts in int, so a large buffer goes in pieces.
template <class Send>
void in_pieces(void* data, std::size_t count, std::size_t item_bytes, Send send) {
  constexpr std::size_t kPiece = std::size_t{1} << 24;
  for (std::size_t start = 0; start < count; start += kPiece) {
    send(static_cast<std::byte*>(data) + start * item_bytes, static_cast<int>(std::min(kPiece, count - start)));
  }
}

void broadcast_bytes(void* data, std::size_t size) {
  in_pieces(data, size, 1, [](void* piece, int count) { MPI_Bcast(piece, count, MPI_BYTE, 0, MPI_COMM_WORLD); });
}

}  // namespace

Cluster Cluster::join() {
  Cluster cluster;
  if (!was_launched()) return cluster;
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
  MPI_Comm_rank(MPI_COMM_WORLD, &cluster.rank_);
  MPI_Comm_size(MPI_COMM_WORLD, &cluster.size_);
  return cluster;
}

void Cluster::sum(const at::Tensor& values) const {
  if (size_ == 1) return;
  const MPI_Datatype type = values.scalar_type() == at::kDouble ? MPI_DOUBLE : MPI_FLOAT;
  in_pieces(values.mutable_data_ptr(), values.numel(), values.itemsize(),
            [&](void* piece, int count) { MPI_Allreduce(MPI_IN_PLACE, piece, count, type, MPI_SUM, MPI_COMM_WORLD); });
}

void Cluster::broadcast(std::string& text) const {
  if (size_ == 1) return;
  std::uint64_t length = text.size();
  broadcast_bytes(&length, sizeof length);
  text.resize(length);
  broadcast_bytes(text.data(), length);
}

void Cluster::leave() const {
  if (was_launched()) MPI_Finalize();
}

#else

Cluster Cluster::join() {
  // Slurm sets a rank for a single task too.
  const auto is_several = [](const char* name) {
    const char* size = std::getenv(name);
    return size != nullptr && std::string_view(size) != "1";
  };
  if (was_launched() && (is_several("PMI_SIZE") || is_several("OMPI_COMM_WORLD_SIZE"))) {
    fail<ConfigError>("this program was started by mpiexec, but it was built without MPI");
  }
  return {};
}

void Cluster::sum(const at::Tensor& /*values*/) const {}
void Cluster::broadcast(std::string& /*text*/) const {}
void Cluster::leave() const {}

#endif

}  // namespace tensordict::detail
