// Exports, compiled as strict C99, against the modules that they were written from.

#include <tensordict/core/io/files.h>
#include <tensordict/nn/export_c.h>
#include <tensordict/nn/make_module.h>
#include <tensordict/nn/sequential.h>

#include <c10/util/ScopeExit.h>

#include <random>

#include "nn/operations.h"
#include "support/c_program.h"

namespace tensordict::export_c_test {
namespace {

using namespace testing;
using Catch::Matchers::ContainsSubstring;

TensorDict rows_of(const Tensor& x) { return {{{"x", x}}, {x.size(0)}}; }

/// Each of `rows` is the whole of a function's input.
Custom::Function on_one_row(const Custom::Function& function) {
  return [function](X x, S s) { return function(x[0], s).unsqueeze(0).expand({x.size(0), -1, -1}); };
}

void check_export(TensorDictModule& module, const Tensor& x, const Arguments& flags = {"-O2"}) {
  const TempDir dir;
  export_c(module, rows_of(x), dir / "net.c");
  CProgram(dir / "net.c", flags).check_agrees(module, rows_of(x));
}

ModulePtr doubling(const Key& in = "x", const Key& out = "y") {
  return std::make_shared<Custom>([](X x, S) { return x * 2; }, std::vector<std::vector<int64_t>>{}, true, in, out);
}

bool is_exportable(const Operation& operation) {
  return operation.has_kernels && operation.name != std::string("dropout");
}

TEST_CASE("each operation that has a kernel gives the same in C, for NaN and infinities too") {
  if (lacks_kernels()) SKIP();
  for (const Operation& operation : operations()) {
    // One writes to a buffer of the module's, which no recording does.
    if (!is_exportable(operation) || operation.name == std::string("without gradients")) continue;
    INFO(operation.name);
    at::manual_seed(0);
    Custom module(on_one_row(operation.function), kShapes);
    const Tensor x = at::randn({5, 19, 6});
    const TempDir dir;
    export_c(module, rows_of(x), dir / "net.c");
    CProgram program(dir / "net.c");
    program.check_agrees(module, rows_of(x));
    for (const float special : {NAN, INFINITY, -INFINITY}) {
      CAPTURE(special);
      x[0][1][2] = special;
      const TensorDict row = rows_of(x.slice(0, 0, 1));
      // ATen's own paths disagree on whether an infinity that meets another gives NaN.
      check_near(program.run(row).get("y").nan_to_num(NAN, NAN, NAN),
                 module.forward(row.clone()).get("y").flatten().nan_to_num(NAN, NAN, NAN));
    }
  }
}

TEST_CASE("layers give the same in C, with attention of any length") {
  if (lacks_kernels()) SKIP();
  for (const Layer& layer : layers()) {
    const std::string name = layer.name;
    // Two take a batch's statistics, which writes to buffers.
    if (name == "lstm" || name == "a residual block" || name == "batch norm of pictures") continue;
    INFO(name);
    at::manual_seed(0);
    std::vector<int64_t> shape = layer.input;
    shape[0] = std::min<int64_t>(shape[0], 4);
    shape.insert(shape.begin(), 2);
    Custom module([&](X x, S s) { return layer.function(x[0], s).flatten().expand({x.size(0), -1}); }, layer.weights);
    check_export(module, at::randn(shape));
  }
}

TEST_CASE("random modules give the same in C, where their buffers share memory") {
  if (lacks_kernels()) SKIP();
  for (std::uint64_t seed = 0; seed < 8; ++seed) {
    std::mt19937_64 random(seed);
    std::vector<std::pair<const Operation*, std::size_t>> picks;
    while (picks.size() < 6) {
      const Operation& operation = operations()[random() % operations().size()];
      if (is_exportable(operation) && operation.name != std::string("without gradients"))
        picks.emplace_back(&operation, random() % (picks.size() + 1));
    }
    CAPTURE(seed);
    at::manual_seed(seed);
    Custom module(on_one_row([&](X x, S s) {
                    std::vector<Tensor> values{x};
                    for (const auto& [operation, from] : picks)
                      values.push_back(operation->function(values[from].contiguous(), s) / 4 + values.back() / 2);
                    return values.back();
                  }),
                  kShapes);
    check_export(module, at::randn({3, 5, 6}), {seed % 2 == 0 ? "-O0" : "-O3"});
  }
}

TEST_CASE("the activations keep float32's precision over its whole range") {
  if (lacks_kernels()) SKIP();
  const auto all = [](X x, S) {
    return at::stack({x.exp(), x.tanh(), x.sigmoid(), at::elu(x), at::softplus(x), at::silu(x)}, 1);
  };
  Custom module(all);
  const Tensor sizes = at::logspace(-30, 3, 2000),
               x = at::cat({sizes, -sizes, at::linspace(-110, 95, 4000)}).unsqueeze(0);
  const TempDir dir;
  export_c(module, rows_of(x), dir / "net.c");
  const Tensor wanted = all(x.to(at::kDouble), module).to(at::kFloat).flatten();
  CHECK(CProgram(dir / "net.c").run(rows_of(x)).get("y").allclose(wanted, 1e-6, 1e-35));
}

TEST_CASE("integers and bools go in and come out as they are") {
  if (lacks_kernels()) SKIP();
  const auto arithmetic = [](X x, S) {
    const Tensor wide = x.to(at::kLong);
    return at::stack({wide * 3037000500 * 3037000500 - wide, wide.abs().clamp(2, 50), at::where(wide > 3, wide, -wide),
                      wide.sum(1, true).expand_as(x), wide.amax(1, true).expand_as(x), (wide * 0.75).to(at::kLong)},
                     1);
  };
  for (const at::ScalarType dtype : {at::kLong, at::kInt, at::kShort, at::kChar, at::kByte, at::kBool, at::kDouble}) {
    CAPTURE(dtype);
    const Tensor x = at::randint(-100, 100, {3, 21}, at::kLong).to(dtype);
    SequentialTensorDict module(
        {{"numbers", std::make_shared<Custom>(arithmetic)},
         {"same", make_module([](X given) { return given; }, {"x"}, {"same"})},
         {"flags", make_module([](X given) { return given.to(at::kDouble).sqrt() > 5; }, {"x"}, {"flags"})}});
    check_export(module, x);
  }
}

TEST_CASE("weights are written bit for bit") {
  const Tensor odd = torch::tensor({INFINITY, -INFINITY, NAN, -0.F, 1e-45F, 1.1754942e-38F, 3.4028235e38F});
  const Tensor floats = at::cat({odd, at::randn({99}) * at::logspace(-30, 30, 99)});
  const Tensor longs = torch::tensor({std::numeric_limits<int64_t>::min(), std::numeric_limits<int64_t>::max()});
  for (const Tensor& weights : {floats, floats.to(at::kDouble) / 3, longs}) {
    Custom module([&](X x, S) { return at::embedding(weights.unsqueeze(0), x); });
    const TensorDict row = rows_of(at::zeros({1}, at::kLong));
    const TempDir dir;
    CHECK(std::cmp_equal(export_c(module, row, dir / "net.c").weight_bytes, weights.nbytes()));
    CHECK(CProgram(dir / "net.c").run(row).get("y").view(at::kByte).equal(weights.view(at::kByte)));
  }
}

TEST_CASE("an index out of range or a failed check gives NaN and -1") {
  if (lacks_kernels()) SKIP();
  for (const Custom::Function& function : std::vector<Custom::Function>{
           [](X x, S s) { return at::embedding(s.w[0], x); }, [](X x, S s) { return s.w[0].index({x}); },
           [](X x, S s) { return s.w[1].expand({x.size(0), 6}).gather(1, x); },
           [](X x, S) { return at::one_hot(x, 6); },
           [](X x, S s) { return s.w[1].expand({x.size(0), 6}).scatter_add(1, x, x.to(at::kFloat)); },
           [](X x, S) {
             at::_assert_async((x.clamp(0, 5) == x).all());
             return x + 1;
           }}) {
    Custom module(function, kShapes);
    const TensorDict good = rows_of(torch::tensor({{0, 5}}));
    const TempDir dir;
    export_c(module, good, dir / "net.c");
    CProgram program(dir / "net.c");
    for (const int64_t bad : {int64_t{6}, int64_t{-7}, int64_t{1} << 32, std::numeric_limits<int64_t>::min()}) {
      const Tensor y = program.run(rows_of(torch::tensor({int64_t{1}, bad}))).get("y");
      CHECK((y.is_floating_point() ? y.isnan() : y == -1).all().item<bool>());
    }
    program.check_agrees(module, good);
  }
}

TEST_CASE("any keys and file names give distinct identifiers, and two exports link into one C++ program") {
  const Keys keys{{"next", "h"}, "next_h", "next h",     "int",   "class", "NAN",
                  "2d",          "größe",  "a*/b/*?\?/", "_Bool", "errno", "line\nbreak\\"};
  const std::vector<std::string> fields{"next_h_2", "next_h",          "next_h_3", "int_",   "class_", "NAN_",
                                        "x_2d",     "grxc3xb6xc3x9fe", "a_b_",     "x_Bool", "errno_", "line_break_"};
  std::vector<SequentialTensorDict::Step> steps;
  TensorDict example({}, {});
  std::string fills, checks;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    steps.emplace_back(c10::str("*/ ", i), doubling(keys[i], keys[i]));
    example.set(keys[i], at::ones({1}));
    fills += c10::str("in.", fields[i], "[0] = ", i, ";\n");
    checks += c10::str("if (out.", fields[i], "[0] != ", 2 * i, ") return 1;\n");
  }
  SequentialTensorDict module(steps);
  const TempDir dir;
  export_c(module, example, dir / "1st policy-v2.1.c");
  export_c(*doubling(), rows_of(at::ones({4, 2})), dir / "a\"é.c");
  std::filesystem::rename(dir / "a\"é.h", dir / "other.h");
  run_c_compiler({"-c", dir / "1st policy-v2.1.c", "-o", dir / "first.o"});
  run_c_compiler({"-c", dir / "a\"é.c", "-o", dir / "second.o"});
  dir.write(
      "main.cpp",
      c10::str(
          "#include <errno.h>\n#include <math.h>\n#include \"1st policy-v2.1.h\"\n#include \"other.h\"\n#include "
          "\"other.h\"\n",
          "int main() {\nx_1st_policy_v2_1_input in;\nx_1st_policy_v2_1_output out;\n", fills,
          "x_1st_policy_v2_1_run(&in, &out);\n", checks,
          "const a_xc3xa9_input x = {{1, 4}};\na_xc3xa9_output y;\na_xc3xa9_run(&x, &y);\nreturn y.y[1] != 8;\n}\n"));
  run_tool("${CXX:-c++}",
           {"-pedantic", "-Wall", "-Werror", dir / "main.cpp", dir / "first.o", dir / "second.o", "-o", dir / "main"});
  run_tool("", {dir / "main"});
}

TEST_CASE("the header's bytes are those of the weights, each once, and of the stack that a compiler reports") {
  if (lacks_kernels()) SKIP();
  Custom module(
      [](X x, S s) {
        Tensor h = x;
        for (int step = 0; step < 200; ++step) h = at::linear(h, s.w[0] / 16).tanh();
        return h;
      },
      {{256, 256}});
  const TensorDict row = rows_of(at::randn({1, 4, 256}));
  const TempDir dir;
  const CFootprint footprint = export_c(module, row, dir / "net.c");
  CHECK(footprint.weight_bytes == 256 * 256 * 4);
  CHECK(footprint.stack_bytes == 2 * 4 * 256 * 4);
  CHECK_THAT(read_text(dir / "net.h"),
             ContainsSubstring("Weights: 262144 bytes") && ContainsSubstring("Stack: 8192 bytes"));
  run_c_compiler({"-O2", "-Wframe-larger-than=8448", "-c", dir / "net.c", "-o", dir / "net.o"});
}

TEST_CASE("what has no kernel is refused by name, and the old files stay") {
  const TempDir dir;
  const TensorDict row = rows_of(at::ones({1, 6}));
  export_c(*doubling(), row, dir / "net.c");
  const std::string source = read_text(dir / "net.c"), header = read_text(dir / "net.h");
  const auto write = [&](const Custom::Function& function, const TensorDict& example) {
    SequentialTensorDict module({{"odd", std::make_shared<Custom>(function)}});
    return export_c(module, example, dir / "net.c");
  };
  CHECK_ERROR(Error, "cumsum cannot be exported as C", write([](X x, S) { return x.cumsum(1); }, row));
  CHECK_ERROR(Error, "odd", write([](X x, S) { return x.cumsum(1); }, row));
  CHECK_ERROR(Error, "it draws random numbers", write([](X x, S) { return x + at::randn_like(x); }, row));
  CHECK_ERROR(Error, "odd", write([](X x, S) { return x * x.sum().item<float>(); }, row));
  CHECK_ERROR(TypeError, "C99 has no float16",
              write([](X x, S) { return x.clone(); }, rows_of(at::ones({1, 6}, at::kHalf))));
  CHECK_ERROR(IoError, "must end in .c", export_c(*doubling(), row, dir / "net.h"));
  {
    int writes = 0;
    const auto restore = c10::make_scope_exit([] { detail::save_fault = {}; });
    detail::save_fault = [&](std::string_view step) { return step == "write" && ++writes == 3 ? ENOSPC : 0; };
    CHECK_ERROR(IoError, "net.c", export_c(*doubling("x", "z"), row, dir / "net.c"));
  }
  CHECK(read_text(dir / "net.c") == source);
  CHECK(read_text(dir / "net.h") == header);

  dir.write("mine.h", "int mine;");
  CHECK_ERROR(IoError, "is no export's header", export_c(*doubling(), row, dir / "mine.c"));
  CHECK(std::distance(std::filesystem::directory_iterator(dir.path()), {}) == 3);

  const auto idle_draw = [](X x, S) {
    at::randn_like(x);
    return x + 1;
  };
  write(idle_draw, row);
  CHECK(CProgram(dir / "net.c").run(row).get("y").equal(at::full({6}, 2.F)));
}

}  // namespace
}  // namespace tensordict::export_c_test
