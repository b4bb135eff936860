#pragma once

// Trains a small model on a table that a test writes.

#include "tools/process.h"
#include "tools/training.h"

namespace tensordict::testing {

inline const std::string kLine = "{type: linear, in_keys: [x], out_keys: [guess], out_features: 1}";
inline const std::string kMse = "{type: mse, in_keys: [guess, y]}";
inline const std::string kCrossEntropy = "{type: cross_entropy, in_keys: [guess, y]}";

inline std::string table_of(const std::string& header, int rows, const std::function<std::string(int)>& row) {
  std::string text = header + "\n";
  for (int i = 0; i < rows; ++i) text += row(i) + "\n";
  return text;
}

inline std::string in_turn(const std::string& a, const std::string& b) {
  return "{type: sequential, modules: [" + a + ", " + b + "]}";
}

inline std::string scores(const std::string& key, int classes) {
  return c10::str("{type: embedding, in_keys: [", key, "], out_keys: [guess], embedding_dim: ", classes, "}");
}

struct Sheet {
  /// Trains into `run`, in place of any earlier one.
  CliResult train(const std::string& table, const std::string& fields, const std::string& model = kLine,
                  const std::string& loss = kMse, const Registry& registry = Registry::builtin()) const {
    dir.write("t.csv", table);
    if (std::filesystem::exists(run)) std::filesystem::rename(run, dir / c10::str("earlier", ++runs));
    const std::filesystem::path config =
        dir.write("c.yaml", c10::str("data: {type: table, path: t.csv, ", fields, "}\nmodel: ", model, "\nloss: ", loss,
                                     "\noptimizer: {lr: 0.2}\ntrain: {steps: 60, threads: 1}\n"));
    return cli({"train", config, "--out", run}, registry);
  }

  CliResult predict(const std::string& table, const Arguments& more = {}) const {
    return cli(Arguments{"run", run, "--input", dir.write("new.csv", table), "--output", dir / "out.csv"} + more);
  }
  std::string output() const { return read_text(dir / "out.csv"); }

  TempDir dir;
  std::string run = dir / "run";
  mutable int runs = 0;
};

}  // namespace tensordict::testing
