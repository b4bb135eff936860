// Programs of torch.export, against what PyTorch computed with them.

#include <tensordict/core/io.h>
#include <tensordict/core/ops.h>
#include <tensordict/models/exported.h>
#include <tensordict/nn/accelerate.h>
#include <tensordict/nn/compile.h>
#include <tensordict/nn/state.h>

#include <ATen/ATen.h>
#include <catch2/generators/catch_generators.hpp>

#include "models/exported_files.h"
#include "support/errors.h"
#include "support/files.h"
#include "support/libzip.h"

namespace tensordict::testing::exported_test {

namespace {

TensorDict expected_of(const std::string& name, const std::string& version = "2.16") {
  return load(exported_file(name, version).parent_path() / "expected.safetensors").get_tensordict(name);
}

/// As Python gives them, so without a batch dimension.
TensorDict inputs_for(const TensorDictModule& module, const TensorDict& expected) {
  TensorDict inputs({}, {});
  for (std::size_t i = 0; i < module.in_keys().size(); ++i) {
    inputs.set(module.in_keys()[i], expected.get({"inputs", std::to_string(i)}));
  }
  return inputs;
}

void check_close(const at::Tensor& ours, const at::Tensor& theirs, double tolerance = 1e-5) {
  REQUIRE(ours.sizes() == theirs.sizes());
  CHECK(ours.allclose(theirs, tolerance, tolerance));
}

/// Loads a fixture in which the first `from` of a member has become `to`.
ModulePtr load_changed(const std::string& from, const std::string& to, const std::string& member = "models/model.json",
                       const std::string& name = "trunk") {
  Members members = read_members(exported_file(name));
  const std::size_t place = members.at(member).find(from);
  REQUIRE(place != std::string::npos);
  members[member].replace(place, from.size(), to);
  const TempDir dir;
  write_members(dir / "net.pt2", members);
  return load_exported(dir / "net.pt2");
}

TensorDict pictures(at::IntArrayRef batch) {
  std::vector<int64_t> sizes = batch.vec();
  sizes.insert(sizes.end(), {1, 4, 4});
  return {{{"x", at::randn(sizes)}}, batch};
}

/// The outputs in both modes, and the weights after a step.
void check_as_in_pytorch(const std::string& name, const std::string& version) {
  const TempDir dir;
  const bool is_accelerated = GENERATE(false, true);
  CAPTURE(version, name, is_accelerated);
  const TensorDict expected = expected_of(name, version);
  const ModulePtr original = load_exported(exported_file(name, version));
  const double tolerance = name == "control" ? 1e-2 : 1e-5;  // It has a product in bfloat16.
  for (const std::string mode : {"evaluation", "training"}) {
    const ModulePtr module = is_accelerated ? accelerate(original->deep_copy()) : original->deep_copy();
    module->train(mode == "training");
    at::manual_seed(1);
    const TensorDict td = module->forward(inputs_for(*module, expected));
    REQUIRE(module->out_keys().size() == expected.get_tensordict(mode).keys().size());
    at::Tensor loss = at::zeros({});
    for (std::size_t i = 0; i < module->out_keys().size(); ++i) {
      check_close(td.get(module->out_keys()[i]), expected.get({mode, std::to_string(i)}), tolerance);
      loss = loss + td.get(module->out_keys()[i]).sin().mean();
    }
    if (mode == "evaluation") continue;
    loss.backward();
    for (const at::Tensor& weight : module->parameters()) weight.detach().sub_(weight.grad(), 0.1);
    save_state_dict(*module, dir / "stepped.safetensors");
    const TensorDict ours = load(dir / "stepped.safetensors"), theirs = expected.get_tensordict("stepped");
    REQUIRE(ours.keys(Scope::Leaves).size() == theirs.keys(Scope::Leaves).size());
    for (const Key& key : theirs.keys(Scope::Leaves)) check_close(ours.get(key), theirs.get(key), tolerance);
  }
}

}  // namespace

TEST_CASE_METHOD(WithLibzip,
                 "an exported program gives PyTorch's outputs in both modes, and its weights after a step") {
  const std::string version = GENERATE("2.10", "2.16");
  const std::string name = GENERATE("trunk", "trunk_training", "trunk_decomposed", "trunk_fixed", "nested", "control",
                                    "memory", "attention", "policy");
  check_as_in_pytorch(name, version);
}

TEST_CASE_METHOD(WithLibzip, "a norm that was frozen stays so, while dropout and spectral norms follow the mode") {
  check_as_in_pytorch(GENERATE("critic", "critic_decomposed"), "2.10");
}

TEST_CASE_METHOD(WithLibzip,
                 "an exported module has Python's names, keeps tied weights tied, and leaves its inputs alone") {
  const ModulePtr module = load_exported(exported_file("nested"));
  CHECK(module->in_keys() == Keys{{"seen", "words"}, "gain"});
  CHECK(module->out_keys() == Keys{"logits", {"more", "pair", "0"}, {"more", "sum"}});
  CHECK(load_exported(exported_file("memory"))->out_keys() == Keys{"output_0", {"output_1", "0"}, {"output_1", "1"}});
  CHECK(state_dict(*module).flatten_keys().keys() == Keys{"words.weight", "centre"});
  const auto weights = module->deep_copy()->Module::named_parameters();
  CHECK(weights["back.weight"].is_same(weights["words.weight"]));

  const at::Tensor gain = at::ones({2, 1});
  const TensorDict td = module->forward({{{{"seen", "words"}, at::ones({2, 2}, at::kInt)}, {"gain", gain}}, {2}});
  CHECK(gain.equal(at::ones({2, 1})));
  check_close(td.get({"more", "sum"}), td.get({"more", "pair", "0"}).sum().expand({2}));
}

TEST_CASE_METHOD(WithLibzip, "an exported module takes any batch dimensions, wherever the program has its own") {
  const ModulePtr trunk = load_exported(exported_file("trunk"));
  trunk->eval();
  const TensorDict grid = pictures({2, 3});
  const at::Tensor rows = trunk->forward(grid.reshape({6})).get("output");
  check_close(trunk->forward(grid.copy()).get("output"), rows.view({2, 3, 3}));
  check_close(trunk->forward(grid.index({0, 1})).get("output"), rows[1]);
  check_close(compile(*trunk, pictures({1}))->forward(grid.reshape({6})).get("output"), rows);
  trunk->to(at::kDouble);
  check_close(trunk->forward(grid.reshape({6})).get("output"), rows.to(at::kDouble));

  const std::string version = GENERATE("2.10", "2.16");
  const TensorDict expected = expected_of("memory", version);
  const auto by_rows = [&](const Key& key) { return expected.get(key).transpose(0, 1); };
  const TensorDict td =
      load_exported(exported_file("memory", version))
          ->forward(
              {{{"x", expected.get({"inputs", "0"})}, {"h", by_rows({"inputs", "1"})}, {"c", by_rows({"inputs", "2"})}},
               {5}});
  check_close(td.get({"output_1", "1"}), by_rows({"training", "2"}));
}

TEST_CASE_METHOD(WithLibzip, "a squeeze in an exported module keeps a batch of one row") {
  const std::string name = GENERATE("critic", "critic_decomposed");
  const TensorDict expected = expected_of(name, "2.10");
  const ModulePtr critic = load_exported(exported_file(name, "2.10"));
  critic->eval();
  const TensorDict row({{"x", expected.get({"inputs", "0"}).slice(0, 0, 1)}}, {1});
  for (const ModulePtr& module : {critic, ModulePtr(compile(*critic, row))}) {
    check_close(module->forward(row.copy()).get("output"), expected.get({"evaluation", "0"}).slice(0, 0, 1));
  }
}

TEST_CASE_METHOD(WithLibzip, "one value in each channel leaves an exported batch norm's statistics alone") {
  const TensorDict expected = expected_of("norm", "2.10");
  const ModulePtr norm = load_exported(exported_file("norm", "2.10"));
  const at::Tensor variance = norm->named_buffers()["running_var"].clone();
  const TensorDict row = norm->forward({{{"input", expected.get({"inputs", "0"}).slice(0, 0, 1)}}, {1}});
  check_close(row.get("output"), expected.get({"evaluation", "0"}).slice(0, 0, 1));
  CHECK(norm->named_buffers()["running_var"].equal(variance));
}

TEST_CASE_METHOD(WithLibzip, "each submodule of an exported module has its own mode") {
  const ModulePtr module = load_exported(exported_file("trunk"));
  module->named_modules()["body.1"]->eval();
  const TensorDict before = state_dict(*module).clone(), batch = pictures({50});
  CHECK(!module->forward(batch.copy()).get("output").equal(module->forward(batch.copy()).get("output")));
  CHECK(equal(state_dict(*module), before));
}

TEST_CASE_METHOD(WithLibzip, "an exported module refuses inputs that its program does not hold for") {
  CHECK_ERROR(ShapeError,
              R"(fixed batch size of 3, and is given 4; export it on an example of at least 2 rows, with )"
              R"(dynamic_shapes={"x": {0: torch.export.Dim.AUTO}})",
              load_exported(exported_file("trunk_fixed"))->forward(pictures({4})));
  const auto run = [](const ModulePtr& module, const at::Tensor& x) { module->forward({{{"x", x}}, {x.size(0)}}); };
  const ModulePtr trunk = load_exported(exported_file("trunk"));
  CHECK_ERROR(ShapeError, "[2, 1, 5, 4], and trunk.pt2 was exported for [any, 1, 4, 4]",
              run(trunk, at::ones({2, 1, 5, 4})));
  CHECK_ERROR(TypeError, "is uint8", run(trunk, at::ones({2, 1, 4, 4}, at::kByte)));
  CHECK_ERROR(ShapeError, "[any, 1 to 10, 2]", run(load_exported(exported_file("attention")), at::ones({2, 11, 2})));

  const ModulePtr guarded =
      load_changed(R"("guards_code": [])", R"-("guards_code": ["(1 + L['x'].size()[0] // 2*3) % 2 != max(0, -1)"])-");
  CHECK_NOTHROW(run(guarded, at::ones({5, 1, 4, 4})));
  CHECK_ERROR(ShapeError, "holds only where (1 + L['x']", run(guarded, at::ones({6, 1, 4, 4})));
}

TEST_CASE_METHOD(WithLibzip, "a hostile program is refused at load, with its cause") {
  const auto calling = [](const std::string& target) { return load_changed("torch.ops.aten.relu_.default", target); };
  CHECK_ERROR(IoError, "aten::from_file, which touches files", calling("torch.ops.aten.from_file.default"));
  CHECK_ERROR(IoError, "aten::rhyme.default, which this LibTorch lacks", calling("torch.ops.aten.rhyme.default"));
  CHECK_ERROR(IoError, "os.system, which is not one of", calling("os.system"));
  CHECK_ERROR(IoError, "c10d.send.default, which is not one of", calling("torch.ops.c10d.send.default"));
  for (const std::string name : {"_reshape_alias.default", "resize_.default", "embedding_dense_backward.default"}) {
    CHECK_ERROR(IoError, name + ", which could reach outside its tensors", calling("torch.ops.aten." + name));
  }
  CHECK_ERROR(IoError, R"("other" is missing)", calling("torch.ops.aten.mul.Tensor"));
  CHECK_ERROR(IoError, R"("p" must be a float)", load_changed(R"({"as_float": 0.25})", R"({"as_string": "a"})"));
  CHECK_ERROR(IoError, "before anything has computed it",
              load_changed(R"({"name": "conv2d"})", R"({"name": "other"})"));
  CHECK_ERROR(IoError, "major version 9", load_changed(R"("major": 8)", R"("major": 9)"));
  CHECK_ERROR(IoError, "levels deep", load_changed("[]", std::string(100'000, '[') + std::string(100'000, ']')));

  const std::string table = "data/weights/model_weights_config.json";
  CHECK_ERROR(IoError, "is a pickle", load_changed(R"("use_pickle": false)", R"("use_pickle": true)", table));
  CHECK_ERROR(IoError, "are missing", load_changed(R"("weight_0")", R"("../../../weight_0")", table));
  for (const std::string field :
       {R"("sizes": [{"as_int": )", R"("strides": [{"as_int": )", R"("storage_offset": {"as_int": )"}) {
    CHECK_ERROR(IoError, "reach beyond its 72 stored bytes", load_changed(field, field + "1000000", table));
  }
  CHECK_ERROR(
      IoError, "out of proportion",
      load_changed(R"("sizes": [{"as_int": 2}], "requires_grad": true, "device": {"type": "cpu", "index": null}, )"
                   R"("strides": [{"as_int": 1}])",
                   R"("sizes": [{"as_int": 9000000000}], "requires_grad": true, "device": {"type": "cpu"}, )"
                   R"("strides": [{"as_int": 0}])",
                   table));
  // LibTorch's own kernel would read past the weights.
  const ModulePtr memory = load_changed(R"("name": "num_layers", "arg": {"as_int": 1})",
                                        R"("name": "num_layers", "arg": {"as_int": 2})", "models/model.json", "memory");
  CHECK_ERROR(ShapeError, "the state has the shape", memory->forward(inputs_for(*memory, expected_of("memory"))));
}

TEST_CASE_METHOD(WithLibzip, "a damaged archive is refused") {
  const std::string whole = read_text(exported_file("policy"));
  const auto load_bytes = [&](const std::string& bytes) { return load_exported(dir.write("net.pt2", bytes)); };
  CHECK_ERROR(IoError, "absent.pt2: No such file", load_exported(dir / "absent.pt2"));
  CHECK_ERROR(IoError, "net.pt2: ", load_bytes(whole.substr(0, whole.size() / 2)));
  std::string changed = whole;
  changed[whole.find(read_members(exported_file("policy")).at("data/weights/weight_0"))] ^= 1;
  CHECK_ERROR(IoError, "CRC error", load_bytes(changed));

  // The unpacked size of the first member, in the directory at the end.
  std::string bomb = read_text(exported_file("trunk"));
  bomb.replace(bomb.find("PK\1\2") + 24, 4, "\xff\xff\xff\x7f");
  CHECK_ERROR(IoError, "out of proportion", load_bytes(bomb));

  write_members(dir / "net.pt2", {{"data.pkl", "\x80\x02"}});
  CHECK_ERROR(IoError, "write it with torch.export.save", load_exported(dir / "net.pt2"));
}

}  // namespace tensordict::testing::exported_test
