#pragma once

#include <tensordict/nn/module.h>

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace tensordict {

namespace detail {
struct FoldParts;
}

/// How a node's children's messages become one, element by element.
enum class Reduce : std::uint8_t { Sum, Mean, Max };

struct FoldOptions {
  /// For FoldUp: writes messages from a child's entries and outputs and, under `parent`, its parent's entries.
  ModulePtr edge{};
  Reduce reduce = Reduce::Sum;  ///< For FoldUp.
  /// For a cell that requires what it is sent: with `{{"h", {64}}}`, leaves get 64 zeros at `children.h`, and in a
  /// FoldDown roots get them at `parent.h`.
  std::map<Key, std::vector<int64_t>> zeros{};
  Keys out_keys{};  ///< Those of the cell's that the fold writes; by default, all.
  bool accelerate = true;
};

/// Runs a cell on every node of a forest: a tensordict of batch size [nodes] whose int64 `parent` is a row, or -1.
/// The cell is called once for each level, with that level's nodes of all trees as its batch. If it is a sequence, the
/// steps that depend only on a node's own entries run first, once for the whole forest.
///
/// Time and memory are linear in the nodes. A cycle or a parent out of range throws TreeError, which names the row.
class ForestFold : public TensorDictModule {
 public:
  ~ForestFold() override;

  const ModulePtr& cell() const { return cell_; }
  const FoldOptions& options() const { return options_; }
  /// Changes `options().accelerate`.
  void set_accelerated(bool on) { options_.accelerate = on; }
  /// What the cell and the edge have run outside the kernels, as `AcceleratedModule::fallbacks` words it.
  std::vector<std::string> fallbacks() const;

 private:
  friend class FoldUp;
  friend class FoldDown;
  ForestFold(std::unique_ptr<detail::FoldParts> parts, ModulePtr&& cell, FoldOptions&& options);
  FoldOptions cloned_options(Cloner& cloner) const;

  std::unique_ptr<detail::FoldParts> parts_;
  ModulePtr cell_;
  FoldOptions options_;
};

/// From the leaves to the roots. Under `children`, as optional keys that are absent at leaves, the cell reads its
/// children's messages, reduced: their outputs or, with an edge, what that writes.
/// Throws KeyError if no message that the cell reads is written, or if it requires one that has no `zeros`.
class FoldUp final : public ForestFold {
 public:
  explicit FoldUp(ModulePtr cell, FoldOptions options = {});

 private:
  void compute(TensorDict& td) override;
  ModulePtr rebuild(Cloner& cloner) const override;
};

/// From the roots to the leaves. Under `parent`, as optional keys that are absent at roots, the cell reads its parent's
/// outputs. Throws as FoldUp does, and ConfigError if it is given an edge or a way to reduce.
class FoldDown final : public ForestFold {
 public:
  explicit FoldDown(ModulePtr cell, FoldOptions options = {});

 private:
  void compute(TensorDict& td) override;
  ModulePtr rebuild(Cloner& cloner) const override;
};

}  // namespace tensordict
