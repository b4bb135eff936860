// Start it on a copy of tests/fixtures/exported. What loads is also run.

#include <tensordict/core/io/json.h>
#include <tensordict/models/model/exported/module.h>

#include <ATen/ops/ones.h>
#include <c10/util/accumulate.h>

#include <random>

#include "models/exported_files.h"
#include "support/files.h"

using namespace tensordict;
using namespace tensordict::detail;

extern "C" std::size_t LLVMFuzzerMutate(char* data, std::size_t size, std::size_t most);

namespace {

const testing::TempDir& scratch() {
  static const testing::TempDir dir;
  return dir;
}

void collect(Json& value, std::vector<Json*>& all) {
  all.push_back(&value);
  if (!value.is_structured()) return;
  for (Json& part : value) collect(part, all);
}

std::string mutated(std::string bytes) {
  const std::size_t size = bytes.size();
  bytes.resize(size + 8);
  bytes.resize(LLVMFuzzerMutate(bytes.data(), size, bytes.size()));
  return bytes;
}

/// Changes one value, mostly to another of its type.
std::string mutated_json(const std::string& text, std::minstd_rand& random) {
  Json root = parse_json_object(text).value;
  std::vector<Json*> all;
  collect(root, all);
  Json& target = *all[random() % all.size()];
  constexpr std::array<int64_t, 8> kEdges{0, 1, -1, 2, 7, 64, INT64_MAX, INT64_MIN};
  if (target.is_number() && random() % 2 == 0) {
    target = kEdges[random() % kEdges.size()];
  } else if (target.is_string() && random() % 2 == 0) {
    target = repair_utf8(mutated(target.get<std::string>()));
  } else if (target.is_array() && !target.empty() && random() % 2 == 0) {
    target.erase(random() % target.size());
  } else {
    const Json* other = all[random() % all.size()];
    for (int tries = 0; tries < 10 && other->type() != target.type(); ++tries) other = all[random() % all.size()];
    target = Json(*other);
  }
  return root.dump();
}

}  // namespace

/// A checksum would catch any change to the archive's own bytes, so most go to one of its members.
extern "C" std::size_t LLVMFuzzerCustomMutator(char* data, std::size_t size, std::size_t most, unsigned seed) try {
  std::minstd_rand random(seed);
  if (random() % 20 == 0) return LLVMFuzzerMutate(data, size, most);
  testing::Members members = testing::read_members(scratch().write("old.pt2", {data, size}));
  std::string& member = members[random() % 4 > 0 ? "models/model.json" : "data/weights/model_weights_config.json"];
  member = random() % 20 == 0 ? mutated(member) : mutated_json(member, random);
  testing::write_members(scratch() / "new.pt2", members);
  const std::string bytes = testing::read_text(scratch() / "new.pt2");
  return bytes.size() <= most ? bytes.copy(data, most) : size;
} catch (const IoError&) {
  return LLVMFuzzerMutate(data, size, most);
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) try {
  const pt2::Loaded loaded = pt2::read_program(scratch().write("fuzz.pt2", {data, size}));
  ExportedModule module(loaded, keys_of(loaded.program->inputs), keys_of(loaded.program->outputs));
  TensorDict td({}, {3});
  for (auto [key, spec] : exported_inputs(loaded)) {
    if (spec.shape.size() > 4 || std::ranges::any_of(spec.shape, [](int64_t length) { return length > 16; })) return 0;
    spec.shape.insert(spec.shape.begin(), 3);
    td.set(key, at::ones(spec.shape, at::kByte).to(spec.dtype));
  }
  for (const bool training : {false, true}) {
    module.train(training);
    module.forward(td.copy());
  }
  return 0;
} catch (const Error&) {
  return 0;
}
