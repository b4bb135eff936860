#pragma once

// Compiles an export as strict C99, loads it, and compares it with its module.

#include <tensordict/core/support/dtype.h>
#include <tensordict/nn/module.h>
#include <tensordict/nn/simd/elements.h>

#include <ATen/ops/from_blob.h>

#include <dlfcn.h>

#include <sstream>

#include "tools/process.h"

namespace tensordict::testing {

inline const Arguments kStrictC{"-std=c99", "-pedantic",          "-Wall",  "-Wextra",
                                "-Wshadow", "-Wdouble-promotion", "-Werror"};

/// A build without Highway exports little.
inline bool lacks_kernels() { return detail::element_kernels() == nullptr; }

/// Runs `program`, which the shell expands, and requires it to succeed.
inline void run_tool(const std::string& program, const Arguments& arguments) {
  const TempDir dir;
  const int status =
      Process(Arguments{"/bin/sh", "-c", "exec " + program + R"( "$@")", "sh"} + arguments, dir / "log").end(0);
  INFO(read_text(dir / "log").substr(0, 3000));
  REQUIRE(status == 0);
}

inline void run_c_compiler(const Arguments& arguments) { run_tool("${CC:-cc}", kStrictC + arguments); }

class CProgram {
 public:
  /// The file's stem and the keys must be plain words.
  explicit CProgram(const std::filesystem::path& source, const Arguments& flags = {"-O2"}) {
    run_c_compiler(flags + Arguments{"-shared", "-fPIC", source, "-o", dir_ / "export.so", "-lm"});
    library_.reset(dlopen((dir_ / "export.so").c_str(), RTLD_NOW), dlclose);
    run_ = reinterpret_cast<decltype(run_)>(dlsym(library_.get(), (source.stem().string() + "_run").c_str()));
    REQUIRE(run_ != nullptr);
    std::istringstream header(read_text(std::filesystem::path(source).replace_extension(".h")));
    int structs = 0;
    for (std::string line; std::getline(header, line);) {
      structs += line == "typedef struct {" ? 1 : 0;
      if (line.find("of shape") != std::string::npos) (structs == 1 ? inputs_ : outputs_).add(line);
    }
  }

  /// The outputs, flat, for one row of inputs.
  TensorDict run(const TensorDict& row) {
    const TensorDict in = inputs_.view(), out = outputs_.view();
    for (const Key& key : in.keys(Scope::Leaves)) in.get(key).copy_(row.get(key).detach().flatten());
    std::ranges::fill(outputs_.memory, -7.25);
    run_(inputs_.memory.data(), outputs_.memory.data());
    return out.clone();
  }

  /// Row by row, since a row is all that the export sees.
  void check_agrees(TensorDictModule& module, const TensorDict& rows) {
    const at::NoGradGuard no_grad;
    module.eval();
    for (int64_t row = 0; row < rows.size(0); ++row) {
      const TensorDict given = rows.index({at::indexing::Slice(row, row + 1)});
      const TensorDict found = run(given), wanted = module.forward(given.clone());
      REQUIRE(!found.keys().empty());
      for (const Key& key : found.keys(Scope::Leaves)) {
        const at::Tensor a = found.get(key), b = wanted.get(key).flatten();
        CAPTURE(row, key.str(), a.slice(0, 0, 8), b.slice(0, 0, 8));
        REQUIRE(a.dtype() == b.dtype());
        REQUIRE(a.sizes() == b.sizes());
        const auto scale = b.to(at::kDouble).nan_to_num(0, 0, 0).abs().max().item<double>();
        CHECK((a.is_floating_point() ? a.allclose(b, 1e-4, 2e-5 * scale + 1e-6, /*equal_nan=*/true) : a.equal(b)));
      }
    }
  }

 private:
  /// Laid out as a compiler does, from lines such as `  float obs[3]; /* "obs" of shape [3] */`.
  struct Struct {
    struct Field {
      Key key;
      at::ScalarType dtype;
      int64_t count;
      std::size_t offset;
    };

    void add(const std::string& line) {
      const std::string type = line.substr(2, line.find(' ', 2) - 2);
      const at::ScalarType dtype = *detail::parse_dtype(type == "float"    ? "float32"
                                                        : type == "double" ? "float64"
                                                                           : type.substr(0, type.find('_')));
      const std::size_t size = c10::elementSize(dtype), start = line.find('"') + 1;
      fields.push_back({Key::from_dotted(line.substr(start, line.rfind('"') - start)), dtype,
                        std::stoll(line.substr(line.find('[') + 1)), (bytes + size - 1) / size * size});
      bytes = fields.back().offset + fields.back().count * size;
      memory.resize(bytes / sizeof(double) + 1);
    }

    TensorDict view() {
      TensorDict td({}, {});
      for (const auto& [key, dtype, count, offset] : fields) {
        td.set(key, at::from_blob(reinterpret_cast<char*>(memory.data()) + offset, {count}, dtype));
      }
      return td;
    }

    std::vector<Field> fields;
    std::size_t bytes = 0;
    std::vector<double> memory;
  };

  TempDir dir_;
  std::shared_ptr<void> library_;
  void (*run_)(const void* in, void* out) = nullptr;
  Struct inputs_;
  Struct outputs_;
};

}  // namespace tensordict::testing
