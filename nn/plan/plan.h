#pragma once

// A tape as kernels over an arena, and what runs them.

#include <tensordict/nn/accelerate.h>
#include <tensordict/nn/plan/tape.h>

#include <map>
#include <span>

namespace tensordict::detail {

struct Form;

/// Where a kernel finds its operands, in the order of its step's accesses. An absent one is null.
class Addresses {
 public:
  Addresses(const std::uintptr_t* all, const Stretch& stretch) : all_(all), stretch_(&stretch) {}
  template <class T = float>
  T* get(std::size_t place) const {
    return reinterpret_cast<T*>(all_[place]);  // NOLINT(performance-no-int-to-ptr): a base plus an offset
  }
  float* operator[](std::size_t place) const { return get(place); }
  const Stretch& stretch() const { return *stretch_; }

 private:
  const std::uintptr_t* all_;
  const Stretch* stretch_;
};

/// How a step uses an operand. All is in bytes.
struct Use {
  BufferId buffer = kNoBuffer;
  int64_t offset = 0;
  int64_t span = 0;  ///< Of one row, or of all that every row uses.
  int64_t row = 0;   ///< From one row to the next; 0 if they share it.
  bool writes = false;
};

/// A kernel that can take any run of its `rows`, given the addresses of the first. That lets neighbouring steps work
/// tile by tile while the data is in the cache, and lets threads share a step.
struct PlanStep {
  std::string name;
  int64_t rows = 1;
  std::vector<Use> uses{};
  std::function<void(Addresses at, int64_t rows)> run{};
  double flops = 0;
  int64_t least_rows = 1;    ///< A tile of fewer is slow.
  bool is_serial = false;    ///< Whether all rows add to one sum.
  bool is_ordered = false;   ///< Whether it has an effect besides its writes: a check, or a random draw.
  bool is_fallback = false;  ///< Whether it calls ATen, or draws from its generators.
  bool sums_rows = false;    ///< Whether it takes all rows of a batch at once, and asks `Addresses::stretch` how many.
  Where where{};
  std::shared_ptr<const Form> form{};  ///< Only in a step that is to be exported.

  double bytes() const;
};

class Plan {
 public:
  /// Drops the steps that no `is_bound` buffer needs, and gives every other buffer a place in the arena.
  Plan(std::vector<PlanStep> steps, const std::vector<Buffer>& buffers, const std::vector<bool>& is_bound,
       int64_t recorded_rows = 0);

  /// The buffers whose addresses `run` needs.
  struct Bound {
    BufferId buffer;
    bool is_written = false;
  };
  const std::vector<Bound>& bound() const { return bound_; }
  int64_t arena_bytes() const { return arena_bytes_; }
  /// The operations that run through ATen, each with its module.
  const std::vector<std::string>& fallbacks() const { return fallbacks_; }
  /// Those of them that a kernel could take: not the draws from a generator.
  const std::vector<std::string>& missing_kernels() const { return missing_kernels_; }
  /// Of its steps.
  double share_of_fallbacks() const { return share_of_fallbacks_; }

  /// `addresses` has one for each buffer, of which those that are bound are read. The arena is aligned to 64 bytes.
  /// Without fallbacks and threads, it allocates nothing.
  void run(std::span<void* const> addresses, void* arena, bool may_use_threads, const Stretch& stretch = {}) const;
  /// In an arena that this thread keeps. A plan for any number of rows needs the `stretch` to them.
  void run(std::span<void* const> addresses, const Stretch& stretch = {}) const;

  /// For many runs between which only the `changes` buffers are given other contents.
  struct Split;
  Split split(std::vector<bool> changes) const;

 private:
  /// An address is a base, plus `offset`, plus `row` for each row before the tile.
  struct Place {
    enum class Base : std::uint8_t { Zero, Arena, Tile, Bound } base;
    BufferId buffer;
    int64_t offset;
    int64_t row;
    int64_t spread = 0;  ///< It lies so much further for each time that the rows have outgrown the recorded ones.
  };
  struct Placed {
    PlanStep step;
    std::vector<Place> places;
    int64_t rows_per_unit;
  };
  /// Steps that run together, `tile` units at a time.
  struct Pass {
    std::vector<Placed> steps;
    int64_t units;
    int64_t tile;
    int64_t tile_bytes;  ///< For the buffers that never leave a tile.
    bool suits_threads;
    int64_t rows_for_threads = 0;  ///< Fewer do not repay them.
  };
  struct Bases {
    std::span<void* const> bound;
    void* arena;
    void* tile;
    Stretch stretch;
  };

  static void run_tile(const Pass& pass, const Bases& bases, int64_t first, int64_t count);
  static void run_in_threads(const Pass& pass, const Bases& bases);

  std::vector<Pass> passes_;
  std::vector<Bound> bound_;
  std::vector<Buffer> buffers_;
  int64_t arena_bytes_ = 0;
  int64_t growing_bytes_ = 0;  // the arena's last, for the buffers that have rows
  std::vector<std::string> fallbacks_;
  std::vector<std::string> missing_kernels_;
  double share_of_fallbacks_ = 0;
};

struct Plan::Split {
  Plan once;
  Plan again;
  std::vector<std::pair<BufferId, int64_t>> kept;  ///< The bytes of what the first leaves for the second, to be bound.
  std::size_t buffers;
};

/// Frees the arena that this thread keeps.
void release_arena();

constexpr int64_t aligned(int64_t bytes) { return (bytes + 63) / 64 * 64; }

/// Adds `text` unless the list has it.
inline void add_once(std::vector<std::string>& list, const std::string& text) {
  if (std::ranges::find(list, text) == list.end()) list.push_back(text);
}

}  // namespace tensordict::detail

struct tensordict::PlanProfile::State {
  static inline thread_local State* current = nullptr;

  void add(const detail::PlanStep& step, int64_t rows, const detail::Stretch& stretch, bool is_first, double seconds);

  std::vector<Kernel> kernels;
  std::map<std::pair<std::string, std::string>, std::size_t> places;
  std::vector<std::string> fallbacks;
  State* outer = nullptr;
};
