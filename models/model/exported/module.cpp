#include <tensordict/core/io/formats.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/exported.h>
#include <tensordict/models/model/exported/batch.h>
#include <tensordict/models/model/exported/module.h>
#include <tensordict/nn/support/discard.h>

#include <ATen/ops/scalar_tensor.h>

namespace tensordict {
namespace detail {
namespace {

torch::OrderedDict<std::string, at::Tensor> named_weights(const torch::nn::Module& module) {
  auto weights = module.named_parameters();
  weights.update(module.named_buffers());
  return weights;
}

}  // namespace

ExportedModule::ExportedModule(pt2::Loaded loaded, Keys in_keys, Keys targets)
    : TensorDictModule(std::move(in_keys), without_discards(targets)),
      program_(std::move(loaded.program)),
      tensors_(std::move(loaded.tensors)),
      is_registered_(tensors_.size()),
      layers_{this},
      targets_(std::move(targets)) {
  for (const pt2::Layer& layer : std::span(program_->layers).subspan(1)) {
    const auto made = std::make_shared<torch::nn::Module>(layer.type.empty() ? "Module" : layer.type);
    layers_.push_back(layers_[layer.parent]->register_module(layer.name, made).get());
  }
  for (const pt2::Weight& weight : program_->weights) {
    if (weight.sort == pt2::Weight::Sort::Constant) continue;
    const at::Tensor& tensor = tensors_[weight.slot];
    is_registered_[weight.slot] = true;
    if (weight.sort == pt2::Weight::Sort::Parameter) {
      layers_[weight.layer]->register_parameter(weight.name, tensor, tensor.requires_grad());
    } else {
      layers_[weight.layer]->register_buffer(weight.name, tensor);
    }
  }
}

void ExportedModule::to(at::Device device, bool non_blocking) {
  Module::to(device, non_blocking);
  for (std::size_t i = 0; i < tensors_.size(); ++i) {
    if (!is_registered_[i]) tensors_[i] = tensors_[i].to(device, non_blocking);
  }
}

void ExportedModule::compute(TensorDict& td) {
  const pt2::Program& program = *program_;
  const at::ScalarType dtype =
      program.float_slot != pt2::kNoSlot ? tensors_[program.float_slot].scalar_type() : program.float_dtype;
  const pt2::Rows rows(program, td, in_keys(), dtype);
  const std::vector<at::Tensor>& placed = rows.inputs().empty() ? tensors_ : rows.inputs();
  const at::Device device = placed.empty() ? at::Device(at::kCPU) : placed[0].device();

  pt2::Machine machine{std::vector<c10::IValue>(program.slots), {}, device, dtype};
  for (const torch::nn::Module* layer : layers_) machine.training.push_back(layer->is_training());
  for (std::size_t i = 0; i < tensors_.size(); ++i) {
    // Casting a module reaches only what it has registered.
    const bool is_behind = dtype != program.float_dtype && tensors_[i].scalar_type() == program.float_dtype;
    machine.slots[i] = is_behind ? tensors_[i].to(dtype) : tensors_[i];
  }
  for (std::size_t i = 0; i < program.inputs.size(); ++i) {
    const pt2::Operand& value = program.inputs[i].value;
    machine.slots[value.slot] = value.literal.isTensor() ? c10::IValue(rows.inputs()[i]) : rows.inputs()[i].item();
  }
  const std::vector<c10::IValue> outputs = pt2::run_program(program, std::move(machine));
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (discards(targets_[i])) continue;
    const c10::IValue& output = outputs[i];
    const at::ScalarType sort = output.isBool() ? at::kBool : output.isInt() ? at::kLong : dtype;
    const at::Tensor tensor =
        output.isTensor() ? output.toTensor() : at::scalar_tensor(output.toScalar(), at::device(device).dtype(sort));
    td.set(targets_[i], rows.as_entry(program.outputs[i], tensor));
  }
}

ModulePtr ExportedModule::rebuild(Cloner& /*cloner*/) const {
  pt2::Loaded loaded{program_, {}};
  // Cloning goes on to give the registered ones memory of their own.
  for (std::size_t i = 0; i < tensors_.size(); ++i) {
    loaded.tensors.push_back(is_registered_[i] ? tensors_[i].data() : tensors_[i].clone());
  }
  return std::make_shared<ExportedModule>(std::move(loaded), in_keys(), targets_);
}

std::string ExportedModule::label() const {
  const std::string& type = program_->layers[0].type;
  return type.empty() ? program_->file : type;
}

Keys keys_of(const std::vector<pt2::Port>& ports) {
  Keys keys;
  for (const pt2::Port& port : ports) keys.push_back(port.key);
  return keys;
}

Specs exported_inputs(const pt2::Loaded& loaded) {
  Specs specs;
  for (const pt2::Port& input : loaded.program->inputs) {
    Spec& spec = specs[input.key] = {.dtype = input.dtype};
    for (int dim = 0; dim < std::ssize(input.sizes); ++dim) {
      if (dim != input.batch_dim) spec.shape.push_back(input.sizes[dim].example);
    }
    const bool is_weight = input.table != pt2::kNoSlot && input.table < std::ssize(loaded.tensors);
    if (is_weight && loaded.tensors[input.table].dim() == 2) spec.classes = loaded.tensors[input.table].size(0);
  }
  return specs;
}

}  // namespace detail

ModulePtr load_exported(const std::filesystem::path& path) {
  const detail::pt2::Loaded loaded = detail::pt2::read_program(path);
  try {
    return std::make_shared<detail::ExportedModule>(loaded, detail::keys_of(loaded.program->inputs),
                                                    detail::keys_of(loaded.program->outputs));
  } catch (const KeyError& error) {
    detail::fail<IoError>(path.string(), ": ", error.what());
  }
}

const TensorDictModule* whole_exported(const torch::nn::Module& module) {
  if (const auto* exported = dynamic_cast<const detail::ExportedModule*>(&module)) return exported;
  const std::size_t count = detail::named_weights(module).size();
  for (const auto& part : module.children()) {
    if (detail::named_weights(*part).size() == count && count > 0) return whole_exported(*part);
  }
  return nullptr;
}

void save_state_dict(const torch::nn::Module& module, const std::filesystem::path& file) {
  const torch::nn::Module* const exported = whole_exported(module);
  const auto weights = detail::named_weights(exported != nullptr ? *exported : module);
  TensorDict state({}, {});
  for (const auto& weight : weights) state.set(Key::from_dotted(weight.key()), weight->detach());
  detail::write_safetensors(state, file);
}

}  // namespace tensordict
