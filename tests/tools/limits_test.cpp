// The real program past each limit, with so little memory and processor time that a late refusal would end it first.

#include <tensordict/core/io.h>
#include <tensordict/core/tree.h>

#include <catch2/matchers/catch_matchers_string.hpp>

#include "tools/process.h"

namespace tensordict::testing::limits_test {

using Catch::Matchers::ContainsSubstring;
namespace fs = std::filesystem;

namespace {

struct Capped {
  Capped() {
#ifdef __SANITIZE_ADDRESS__
    SKIP("AddressSanitizer reserves more memory than any cap allows");
#endif
  }

  /// The one message with which the program ends.
  std::string refusal(const Arguments& arguments) const {
    Arguments command{"/bin/sh", "-c", R"(ulimit -d 2000000 && ulimit -t 60 && OMP_NUM_THREADS=1 exec "$@")", "sh",
                      TENSORDICT_PROGRAM};
    command.insert(command.end(), arguments.begin(), arguments.end());
    const int status = Process(command, dir / "log").end(0);
    const std::string log = read_text(dir / "log");
    CAPTURE(log);
    CHECK(status == 2);
    std::string message = log.substr(std::min(log.find("error: "), log.size()));
    CHECK(std::ranges::count(message, '\n') == 1);
    return message;
  }

  std::string check(const std::string& yaml) const { return refusal({"check", dir.write("config.yaml", yaml)}); }

  /// A file that starts with `start`, and takes no room on the disk.
  fs::path huge(const std::string& name, const std::string& start, std::uintmax_t gibibytes) const {
    fs::path path = dir.write(name, start);
    fs::resize_file(path, gibibytes << 30);
    return path;
  }

  TempDir dir;
};

std::string repeated(const std::string& text, int count) {
  std::string all;
  for (int i = 0; i < count; ++i) all += text;
  return all;
}

/// Thirty levels, each of which holds the one before ten times.
std::string tenfold(const std::string& anchor, const std::string& before, const std::string& after) {
  std::string yaml = c10::str("l0: ", anchor.empty() ? "" : anchor + "0", " x\n");
  for (int level = 1; level <= 30; ++level) {
    yaml += c10::str("l", level, ": ", anchor.empty() ? "" : c10::str(anchor, level), " [",
                     repeated(c10::str(before, level - 1, after, ", "), 10), "]\n");
  }
  return yaml;
}

const std::string kInputs = "inputs: {x: {shape: [4]}}\n";
const std::string kLinear = "{type: linear, in_keys: [x], out_keys: [x], ";

}  // namespace

TEST_CASE_METHOD(Capped, "a config past a limit is refused under a cap") {
  CHECK_THAT(refusal({"check", huge("huge.yaml", "model:", 16)}), ContainsSubstring("limit of 1048576 bytes"));
  CHECK_THAT(check("model: " + repeated("[", 200'000)), ContainsSubstring("nests more than 64 levels"));
  CHECK_THAT(check(tenfold("&l", "*l", "")), ContainsSubstring("more than 100000 values"));
  CHECK_THAT(check(tenfold("", "${l", "}")), ContainsSubstring("more than 100000 values"));
  CHECK_THAT(check(kInputs + "model: {type: tanh, in_keys: [x], repeat: 1000000000}"), ContainsSubstring(" to 1000"));
  CHECK_THAT(
      check(kInputs + "model: {type: sequential, repeat: 1000, modules: [{type: tanh, in_keys: [x], repeat: 1000}]}"),
      ContainsSubstring("more than 10000 modules"));
  CHECK_THAT(check("inputs: {" + repeated("x.", 100'000) + "x: {shape: [4]}}"), ContainsSubstring("config.yaml:1"));
  CHECK_THAT(check(kInputs + "model: {type: tanh, in_keys: [x], out_keys: [" + repeated("y.", 100'000) + "y]}"),
             ContainsSubstring("at most 100 names"));
}

TEST_CASE_METHOD(Capped, "a model, a batch or a tree that needs too much memory is refused under a cap") {
  const auto lacks_memory = ContainsSubstring("GB of memory, and may use nine tenths of 2.0 GB");
  CHECK_THAT(check(kInputs + "model: " + kLinear + "out_features: 200000000}"), lacks_memory);
  CHECK_THAT(check("inputs: {x: {shape: [1024]}}\nmodel: " + kLinear + "out_features: 1024, repeat: 1000}"),
             lacks_memory);
  CHECK_THAT(refusal({"train", "transformer", "train.batch_size=1000000", "--out", dir / "run"}),
             lacks_memory && ContainsSubstring("a step of 1000000 rows"));

  save(Tree(TensorDict({{"x", at::zeros({4})}}, {}), 1), dir / "tree.safetensors");
  save(load(dir / "tree.safetensors").set("capacity", at::scalar_tensor(100'000'000, at::kLong)),
       dir / "tree.safetensors");
  CHECK_THAT(check("data: {type: tree, path: tree.safetensors}\nmodel: {type: tanh, in_keys: [x]}"),
             lacks_memory && ContainsSubstring("100000000 nodes"));
}

TEST_CASE_METHOD(Capped, "a stored tensordict past a limit is refused under a cap") {
  const auto too_long = ContainsSubstring("limit of 100000000 bytes");
  const std::string long_header("\0\0\0\x20\0\0\0\0{", 9);
  CHECK_THAT(refusal({"inspect", huge("huge.safetensors", long_header, 1)}), too_long);
  CHECK_THAT(refusal({"inspect", huge("huge/meta.json", "{", 1).parent_path()}), too_long);
  CHECK_THAT(refusal({"inspect", huge("over_the_cap.safetensors", long_header, 16)}), ContainsSubstring("cannot map"));
  CHECK_THAT(refusal({"inspect", dir.write("nested/meta.json", repeated("[", 1'000'000)).parent_path()}),
             ContainsSubstring("more than 400 levels"));

  // Both names of the second find one folder, as the escaped and as the older spelling.
  for (int depth = 0; depth <= 100; ++depth) {
    dir.write("deep" + repeated("/a", depth) + "/meta.json", R"({"a": {"type": ""}, "shape": [], "_type": ""})");
    if (depth > 60) continue;
    dir.write("doubling" + repeated("/a%20", depth) + "/meta.json",
              depth < 60 ? R"({"a ": {"type": ""}, "a%20": {"type": ""}, "shape": [], "_type": ""})"
                         : R"({"shape": [], "_type": ""})");
  }
  CHECK_THAT(refusal({"inspect", dir / "deep"}), ContainsSubstring("more than 100 levels"));
  CHECK_THAT(refusal({"inspect", dir / "doubling"}), ContainsSubstring("two entries lead to this folder"));
}

}  // namespace tensordict::testing::limits_test
