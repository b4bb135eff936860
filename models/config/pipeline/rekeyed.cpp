#include <tensordict/models/config/pipeline/rekeyed.h>
#include <tensordict/nn/support/discard.h>

namespace tensordict::detail {
namespace {

class Shared : public TensorDictModule {
 public:
  Shared(ModulePtr module, Keys in_keys, Keys targets)
      : TensorDictModule(std::move(in_keys), without_discards(targets), module->optional_keys()),
        module_(register_module("module", std::move(module))),
        sources_(without_discards(module_->out_keys())),
        targets_(std::move(targets)) {}
  bool pure() const override { return module_->pure(); }

 private:
  void compute(TensorDict& td) override {
    TensorDict own = td.empty();
    for (const Key& key : optional_keys()) {
      if (td.contains(key)) own.set(key, td[key]);
    }
    for (std::size_t i = 0; i < in_keys().size(); ++i) own.set(module_->in_keys()[i], td[in_keys()[i]]);
    module_->forward(own);
    for (std::size_t i = 0; i < targets_.size(); ++i) {
      if (!discards(targets_[i])) td.set(targets_[i], own[sources_[i]]);
    }
  }

  ModulePtr module_;
  Keys sources_;
  Keys targets_;
};

}  // namespace

ModulePtr with_keys(const ModulePtr& module, const Keys& in_keys, const Keys& out_keys) {
  if (in_keys == module->in_keys() && out_keys == without_discards(module->out_keys())) return module;
  return make_cloneable<Shared>(module, in_keys, out_keys);
}

}  // namespace tensordict::detail
