#include <tensordict/core/support/message.h>
#include <tensordict/models/config/pipeline/builder.h>
#include <tensordict/models/model/exported/module.h>

namespace tensordict::detail {
namespace {

Keys one_for_each(const ModuleConfig& config, const char* field, Keys given, const Keys& own) {
  if (given.size() == own.size()) return given;
  config.fail(field, c10::str("expected one key for each of ", list_names(dotted_names(own)), ", got ", given.size()));
}

ModulePtr build_exported(const ModuleConfig& config) {
  pt2::Loaded loaded = pt2::read_program(keep_file(config.child("path"), Builder::of(config).kept_files()));
  const Keys inputs = keys_of(loaded.program->inputs), outputs = keys_of(loaded.program->outputs);
  Keys in_keys = one_for_each(config, "in_keys", config.in_keys(inputs), inputs);
  Keys out_keys = one_for_each(config, "out_keys", config.get<Keys>("out_keys", outputs), outputs);
  return std::make_shared<ExportedModule>(std::move(loaded), std::move(in_keys), std::move(out_keys));
}

}  // namespace

void register_exported(Registry& registry) {
  registry.add_module(
      "exported", build_exported,
      {"A [model from PyTorch](pytorch.md), with its weights. `in_keys` and `out_keys` rename its arguments and its "
       "results, in order, and an out key of `_` drops that result.",
       {Field("path", "A `.pt2` file of `torch.export.save`. A run keeps a copy.").required()}});
}

}  // namespace tensordict::detail
