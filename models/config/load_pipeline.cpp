#include <tensordict/models/config/assemble.h>
#include <tensordict/models/config/document.h>
#include <tensordict/models/train/checkpoint.h>
#include <tensordict/nn/state.h>

namespace tensordict {

ModulePtr load_pipeline(const std::filesystem::path& config_or_run, const std::vector<std::string>& overrides,
                        const Registry& registry) {
  const std::filesystem::path file = detail::config_file(config_or_run);
  ModulePtr model = detail::assemble(detail::load_config(file, overrides), registry, detail::Purpose::Inference).model;
  if (file != config_or_run) {
    load_state_dict(*model, detail::read_weights(config_or_run));
    model->eval();
  }
  return model;
}

}  // namespace tensordict
