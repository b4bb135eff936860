#pragma once

// One small config for each built-in type of data, whose rows can be told apart.

#include <tensordict/core/io.h>
#include <tensordict/core/tree.h>
#include <tensordict/models/recipe.h>

#include <random>

#include "support/files.h"

namespace tensordict::testing {

struct DataKind {
  std::string data;  ///< The section's fields.
  Key input;         ///< Numbers, of which a model may take any.
  Keys targets;      ///< What a loss might be on. Each element tells a row of the data, but padding, which is 0.
};

/// Node n holds n, from 1, and has a random earlier node for its parent, within `reach`.
inline Tree random_tree(int64_t size, int64_t reach, std::mt19937& random) {
  const auto fields = [](int64_t n) { return TensorDict({{"n", at::full({}, n, at::kFloat)}}, {}); };
  Tree tree(fields(1), size);
  std::vector<NodeId> ids{tree.root().id()};
  for (int64_t n = 1; n < size; ++n) {
    const int64_t back = static_cast<int64_t>(random()) % std::min(n, reach);
    ids.push_back(tree.add_child(ids[n - 1 - back], n, fields(n + 1)));
  }
  return tree;
}

/// Writes their files, of sizes that `seed` draws.
inline std::vector<DataKind> data_kinds(const TempDir& dir, unsigned seed) {
  std::mt19937 random(seed);
  const int64_t size = 120 + static_cast<int64_t>(random() % 80);
  std::string table = "n,label,site\n";
  std::string text;
  std::string pairs;
  for (int64_t n = 1; n <= size; ++n) {
    table += c10::str(n, ",", n * 3 / (size + 1), ",s", n % 2, "\n");
    const std::string letter{static_cast<char>(0xC4 + n / 64), static_cast<char>(0x80 + n % 64)};
    text += letter;
    pairs += c10::str(letter, "\t", letter, "\n");
  }
  dir.write("table.csv", table);
  dir.write("text.txt", text);
  dir.write("pairs.tsv", pairs + pairs);
  const at::Tensor numbers = at::arange(1, size + 1, at::kLong);
  save(TensorDict({{"n", numbers}}, {size}), dir / "rows.safetensors");
  save(TensorDict({{"n", numbers}, {"label", numbers > size / 2}}, {size}), dir / "sorted.safetensors");
  save(random_tree(size, size, random), dir / "bush.safetensors");
  save(random_tree(size, 3, random), dir / "vine.safetensors");

  const std::string columns = "type: table, path: table.csv, columns: {n: [n], next: [n]}";
  std::vector<DataKind> kinds{
      {columns, "n", Keys{"n"}},
      {columns + ", group: site", "n", Keys{"n"}},
      {columns + ", group: site, windows: {n: [-2, 0], next: [1, 2]}", "n", {"n", "next"}},
      {"type: tensordict, path: rows.safetensors", "n", Keys{"n"}},
      {"type: tensordict, path: sorted.safetensors", "n", Keys{"n"}},
      {"type: text, path: text.txt, context: 3", "tokens", Keys{"targets"}},
      {"type: pairs, path: pairs.tsv", "source", Keys{"targets"}},
  };
  for (const std::string tree : {"type: tree, path: bush.safetensors", "type: tree, path: vine.safetensors"}) {
    kinds.push_back({tree, "n", Keys{"n"}});
    kinds.push_back({tree + ", sample: paths", "n", {"n", {"path", "n"}}});
    kinds.push_back({tree + ", sample: children", "n", {"n", {"children", "n"}}});
  }
  return kinds;
}

}  // namespace tensordict::testing
