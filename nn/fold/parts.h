#pragma once

// What a fold runs and reads, worked out from the keys of its cell and its edge.

#include <tensordict/nn/accelerate.h>
#include <tensordict/nn/fold.h>

namespace tensordict::detail {

/// One module of a fold. It is empty if there is nothing to run.
class FoldPart {
 public:
  FoldPart() = default;
  FoldPart(std::string name, ModulePtr module);

  explicit operator bool() const { return module_ != nullptr; }
  const Keys& out_keys() const;
  void run(TensorDict& rows, bool is_accelerated) const;
  std::vector<std::string> fallbacks() const;

 private:
  std::string name_;
  ModulePtr module_;
  std::shared_ptr<AcceleratedModule> fast_;
};

/// Some entries, by keys that may stand for all below them.
class Wanted {
 public:
  /// Adds what `module` reads under `prefix`, without that.
  void add_under(const Key& prefix, const TensorDictModule& module);
  /// Adds what it reads anywhere else.
  void add_beside(const Key& prefix, const TensorDictModule& module);
  bool covers(const Key& leaf) const;

  Keys keys;
  bool is_all = false;
};

struct FoldParts {
  /// Throws for what does not fit together.
  FoldParts(bool goes_up, const ModulePtr& whole_cell, const FoldOptions& options);

  Key sender;     ///< "children" or "parent"
  FoldPart own;   ///< The steps of the cell that depend only on a node's own entries.
  FoldPart cell;  ///< The others.
  FoldPart edge;

  Wanted entries;       ///< What all of the cell reads of its node,
  Wanted cell_entries;  ///< and what `cell` does.
  Wanted sent;          ///< What it reads under `sender`.
  Wanted of_child;      ///< What the edge reads.
  Wanted of_parent;

  Keys in_keys;
  Keys optional_keys;
  Keys out_keys;
};

/// Whether `leaf` is one of `keys` or lies inside one.
bool is_under(const Key& leaf, const Keys& keys);

}  // namespace tensordict::detail
