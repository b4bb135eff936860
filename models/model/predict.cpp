#include <tensordict/core/storage/walk.h>
#include <tensordict/core/support/device.h>
#include <tensordict/core/support/dtype.h>
#include <tensordict/core/support/shape.h>
#include <tensordict/models/config/pipeline/steps.h>
#include <tensordict/models/config/support/device_name.h>
#include <tensordict/models/config/support/memory_guard.h>
#include <tensordict/models/data/forests/trees.h>
#include <tensordict/models/model/predict.h>
#include <tensordict/nn/compile.h>
#include <tensordict/nn/support/scopes.h>

namespace tensordict {

using namespace detail;

namespace {

bool converts_to(at::ScalarType from, at::ScalarType to) {
  if (at::isFloatingType(from) && at::isFloatingType(to)) return true;
  const bool both_integers = at::isIntegralType(from, false) && at::isIntegralType(to, false);
  return from == to || (both_integers && to == at::kLong && from != at::kUInt64);
}

/// The entries that the model reads. Their batch is whatever precedes the feature shapes, since a file from Python
/// need not record one.
TensorDict model_inputs(const TensorDict& stored, const Model& model, const std::string& source) {
  const Keys leaves = stored.keys(Scope::Tensors);
  std::vector<Item> items;
  Shape batch(stored.batch_size());
  for (const auto& [key, spec] : inputs_of(*model.module, model.inputs)) {
    if (std::ranges::count(leaves, key) == 0) {
      if (std::ranges::none_of(model.module->in_keys(), [&at = key](const Key& in) { return at.starts_with(in); }))
        continue;
      fail<KeyError>(source, " has no ", quote_key(key), ", which the model reads",
                     suggest(key.str(), dotted_names(leaves)));
    }
    const at::Tensor tensor = stored.get(key);
    const at::IntArrayRef sizes = tensor.sizes();
    if (sizes.size() < stored.batch_size().size() + spec.shape.size()) {
      fail<ShapeError>(source, ": ", quote_key(key), " has shape ", sizes, " in a batch of ", stored.batch_size(),
                       ", and each row should be ", describe(spec));
    }
    if (!converts_to(tensor.scalar_type(), spec.dtype)) {
      fail<TypeError>(source, ": ", quote_key(key), " is ", dtype_name(tensor.scalar_type()), ", and the model takes ",
                      dtype_name(spec.dtype));
    }
    const at::IntArrayRef rows = sizes.slice(0, sizes.size() - spec.shape.size());
    if (!items.empty() && rows != at::IntArrayRef(batch)) {
      fail<ShapeError>(source, ": ", quote_key(key), " has shape ", sizes, ", which is not ", quote_key(items[0].key),
                       "'s batch ", at::IntArrayRef(batch), " followed by ", at::IntArrayRef(spec.shape));
    }
    batch = Shape(rows);
    items.push_back({key, tensor});
  }
  return {items, batch};
}

/// `model`, which also takes the optional inputs that `stored` has and its config does not list, such as a state.
Model with_optional_inputs(Model model, const TensorDict& stored, const std::string& source) {
  const int64_t batch_dims = model_inputs(stored, model, source).dim();
  const Keys leaves = stored.keys(Scope::Tensors);
  for (const Key& key : model.module->optional_keys()) {
    if (model.inputs.contains(key) || std::ranges::count(leaves, key) == 0) continue;
    const at::Tensor tensor = stored.get(key);
    model.inputs[key] = {tensor.sizes().slice(std::min(batch_dims, tensor.dim())).vec(),
                         tensor.is_floating_point() ? at::kFloat : tensor.scalar_type()};
  }
  return model;
}

/// Calls `use` with `rows` as the model takes them. If that throws, the error says which have an unexpected shape.
template <class Use>
auto use_batch(const TensorDict& rows, const Model& model, at::Device device, const char* failure, const Use& use) {
  TensorDict batch = rows.empty();
  std::string misfits;
  for (const Key& key : rows.keys(Scope::Leaves)) {
    const Spec& spec = model.inputs.at(key);
    const at::Tensor tensor = rows.get(key);
    batch.set(key, tensor.to(device, spec.dtype));
    // Only the model can tell whether another shape is a mistake or a shorter sequence.
    if (const at::IntArrayRef shape = tensor.sizes().slice(1); shape != at::IntArrayRef(spec.shape)) {
      misfits += c10::str("each row of ", quote_key(key), " is ", shape, " where the config has ",
                          at::IntArrayRef(spec.shape), "; ");
    }
  }
  try {
    return use(batch);
  } catch (const std::exception& error) {
    fail<Error>(failure, misfits, plain_message(error));
  }
}

TensorDict run_batch(const TensorDict& rows, const Model& model, at::Device device) {
  return use_batch(rows, model, device, "the model cannot run on this input: ", [&](const TensorDict& batch) {
    return model.module->forward(batch, batch.empty()).cpu();
  });
}

TensorDict run_trees(const TensorDict& forest, const Model& model, const PredictOptions& options) {
  const Trees trees(options.source, forest.cpu().copy().set("parent", forest.get("parent").to(at::kCPU, at::kLong)));
  TensorDict output({}, forest.batch_size());
  for (int64_t begin = 0, end = 0; begin < trees.size(); begin = end) {
    end = begin + std::min(options.batch_size, trees.size() - begin);
    output.index_put_({trees.rows(begin, end)}, run_batch(trees.take(begin, end), model, options.device));
  }
  return output;
}

}  // namespace

TensorDict detail::with_texts_of(const TensorDict& input, TensorDict output) {
  const Keys written = output.keys(Scope::Leaves);
  for (const Key& key : text_keys(storage_of(input))) {
    const at::Tensor texts = Access::tensor(input[key]);
    const auto clashes = [&](const Key& other) { return key.starts_with(other) || other.starts_with(key); };
    if (!starts_with(texts.sizes(), output.batch_size()) || std::ranges::any_of(written, clashes)) continue;
    output.set(key, clone_leaf(texts));
  }
  return output;
}

Model detail::compiled_if_asked(const Model& given, const TensorDict& stored, const PredictOptions& options) {
  Model model = with_optional_inputs(given, stored, options.source);
  if (!options.compiled || dynamic_cast<const CompiledModule*>(model.module.get()) != nullptr) return model;
  if (takes_forests(model)) fail<ConfigError>("a model of forests follows the shape of each, so it cannot be compiled");
  if (!options.device.is_cpu()) fail<ConfigError>("a compiled model runs on the CPU, not on ", options.device);
  const TensorDict input = model_inputs(stored, model, options.source);
  if (input.numel() == 0) return model;
  model.module->to(options.device);
  const TensorDict first = input.reshape({input.numel()}).index({at::indexing::Slice(0, options.batch_size)});
  const auto module = use_batch(first, model, options.device, "the model cannot be compiled for this input: ",
                                [&](const TensorDict& example) { return compile(*model.module, example); });
  if (options.warn && !module->fallbacks().empty()) {
    options.warn("These operations have no compiled kernel, and fall back to ATen: " +
                 c10::Join("; ", module->fallbacks()));
  }
  model.module = module;
  return model;
}

at::Device find_device(const std::string& name) {
  const at::Device device = parse_device(name);
  check_available(name, device);
  return device;
}

TensorDict predict(const Model& given, const TensorDict& stored, const PredictOptions& options) {
  if (options.batch_size < 1) fail<ConfigError>("the batch size must be at least 1, got ", options.batch_size);
  const Model model = compiled_if_asked(given, stored, options);
  const TensorDict input = model_inputs(stored, model, options.source);
  model.module->to(options.device);
  const Evaluating evaluating(*model.module);
  const int64_t count = input.numel();
  const TensorDict rows = input.reshape({count});
  const MemoryGuard guard(
      c10::str("predicting ", std::min(count, options.batch_size), " rows at a time (--batch-size)"));
  if (takes_forests(model)) return with_texts_of(stored, run_trees(input, model, options));
  const auto finish = [&](const TensorDict& flat) { return with_texts_of(stored, flat.reshape(input.batch_size())); };
  if (count <= options.batch_size) return finish(run_batch(rows, model, options.device));
  TensorDict output({}, {count});
  for (int64_t start = 0; start < count; start += options.batch_size) {
    const at::indexing::Slice part(start, std::min(start + options.batch_size, count));
    output.index_put_({part}, run_batch(rows.index({part}), model, options.device));
  }
  return finish(output);
}

}  // namespace tensordict
