#include <tensordict/core/support/message.h>
#include <tensordict/models/config/node.h>
#include <tensordict/models/config/pipeline/builder.h>
#include <tensordict/models/modules/layers/features.h>
#include <tensordict/nn/sequential.h>

#include <c10/util/accumulate.h>

namespace tensordict::detail {
namespace {

at::Tensor as_floats(const at::Tensor& x, at::ScalarType declared) {
  if (declared == at::kByte) return x.to(at::kFloat) / 255;
  return x.is_floating_point() && x.scalar_type() != at::kDouble ? x : x.to(at::kFloat);
}

/// Stored data gives classes to all its integers once a layer needs any, so only those of int64 count.
bool is_one_hot(const Spec& spec) { return spec.classes > 0 && spec.dtype == at::kLong; }

int64_t feature_count(const Spec& spec) {
  return c10::multiply_integers(spec.shape) * (is_one_hot(spec) ? spec.classes : 1);
}

Keys keys_of(const Entries& entries) {
  Keys keys;
  for (const auto& entry : entries) keys.push_back(entry.first);
  return keys;
}

const ConfigNode* environment_of(const Config& config) {
  const ConfigNode* root = &ConfigAccess::node(config);
  while (root->parent != nullptr) root = root->parent;
  return root->find("env");
}

class Features final : public TensorDictModule {
 public:
  Features(Entries leaves, const Key& out) : TensorDictModule(keys_of(leaves), Keys{out}), leaves_(std::move(leaves)) {}
  bool pure() const override { return true; }

 private:
  void compute(TensorDict& td) override {
    std::vector<at::Tensor> parts;
    for (const auto& [key, spec] : leaves_) {
      if (feature_count(spec) == 0 && leaves_.size() > 1) continue;
      at::Tensor x = td.get(key);
      const int64_t leading = batch_rank(x, std::ssize(spec.shape));
      if (x.sizes().slice(leading) != at::IntArrayRef(spec.shape)) {
        fail<ShapeError>(quote_key(key), " has shape ", x.sizes(), ", which must end in ", at::IntArrayRef(spec.shape));
      }
      if (is_one_hot(spec)) x = at::one_hot(x.to(at::kLong), spec.classes);
      x = as_floats(x, is_one_hot(spec) ? at::kBool : spec.dtype);
      parts.push_back(x.dim() == leading ? x.unsqueeze(-1) : x.flatten(leading));
    }
    td.set(out_keys()[0], parts.size() == 1 ? parts[0] : at::cat(parts, -1));
  }

  Entries leaves_;
};

}  // namespace

bool has_environment(const Config& config) { return environment_of(config) != nullptr; }

bool has_python_spaces(const Config& config) {
  const ConfigNode* environment = environment_of(config);
  const ConfigNode* type = environment != nullptr ? environment->find("type") : nullptr;
  return type != nullptr && (type->text == "gymnasium" || type->text == "pettingzoo");
}

bool is_amount(const Config& config, const Spec& spec) {
  if (spec.dtype == at::kLong) return spec.classes == 0 && has_environment(config);
  return spec.dtype != at::kBool && spec.dtype != at::kByte;
}

bool is_picture(const ModuleConfig& config) {
  const Spec& input = config.input(0);
  if (at::isIntegralType(input.dtype, /*includeBool=*/true) && input.dtype != at::kLong) return true;
  if (!has_python_spaces(config)) return false;
  // What has been cast or standardized since has the shape of a space, and what has been convolved has another.
  const bool is_stacked = environment_of(config)->find("frames") != nullptr;
  return std::ranges::any_of(Builder::of(config).inputs(), [&](const auto& entry) {
    const std::vector<int64_t>& shape = entry.second.shape;
    if (shape != input.shape || shape.size() < 2) return false;
    return shape.size() > 2 || (!is_stacked && (shape[0] == shape[1] || !at::isFloatingType(entry.second.dtype)));
  });
}

Entries leaves_at(const ModuleConfig& config, const Keys& keys) {
  return entries_at(Builder::of(config).specs(), keys);
}

bool is_nested(const ModuleConfig& config, const Key& key) { return config.find_input(key) == nullptr; }

ModulePtr make_features(const ModuleConfig& config, const Keys& keys, const Key& out) {
  return make_cloneable<Features>(leaves_at(config, keys), out);
}

VectorInput::VectorInput(const ModuleConfig& config, const Key& scratch, bool whole, const std::string& field)
    : key_(config.in_keys().at(0)) {
  const Spec* spec = config.find_input(key_);
  // Only an environment says which of its integers are amounts, and which are names. Stored data then counts classes.
  for (const auto& [key, leaf] : leaves_at(config, {key_})) {
    if (leaf.dtype != at::kLong || leaf.classes > 0 || has_environment(config)) continue;
    config.fail("in_keys",
                quote_key(key) +
                    " is int64, but must be floating-point or have classes; pass it through an embedding or a cast");
  }
  if (spec != nullptr && at::isFloatingType(spec->dtype) && (whole ? spec->shape.size() == 1 : !spec->shape.empty())) {
    width_ = config.input_width(0, field);
  } else {
    *this = VectorInput(config, Keys{key_}, scratch, field);
  }
}

VectorInput::VectorInput(const ModuleConfig& config, const Keys& keys, const Key& scratch, const std::string& field)
    : key_(scratch), features_(make_features(config, keys, scratch)) {
  constexpr int64_t kManyClasses = 1024;
  for (const auto& [key, spec] : leaves_at(config, keys)) {
    width_ += feature_count(spec);
    if (!is_one_hot(spec) || spec.classes <= kManyClasses || has_environment(config)) continue;
    TORCH_WARN(quote_key(key), " becomes one-hot over ", spec.classes, " classes; if it holds amounts, cast it first");
  }
  if (const auto given = config.get<int64_t>(field, width_); given != width_) {
    config.fail(field, c10::str("is ", given, ", but the input has ", width_,
                                " features; leave the field out and it is inferred"));
  }
}

ModulePtr behind(const ModulePtr& input, const ModulePtr& network) {
  if (input == nullptr) return network;
  return std::make_shared<SequentialTensorDict>(
      std::vector<SequentialTensorDict::Step>{{"input", input}, {"net", network}});
}

PictureInput::PictureInput(const ModuleConfig& config, std::optional<bool> channels_last)
    : rank_(std::ssize(config.input_shape(0))) {
  std::vector<int64_t> shape = config.input_shape(0);
  if (rank_ < 2 || rank_ > 4) {
    config.fail("in_keys", c10::str("a picture has a height and a width, and perhaps channels and frames, but the ",
                                    "input has shape ", at::IntArrayRef(shape)));
  }
  channels_last_ = rank_ > 2 && channels_last.value_or(shape.back() <= shape[rank_ - 3]);
  if (channels_last_) std::swap(shape.back(), shape[rank_ - 3]);
  channels_ = c10::multiply_integers(shape.begin(), shape.end() - 2);
}

at::Tensor PictureInput::operator()(const at::Tensor& given) const {
  const int64_t leading = batch_rank(given, rank_);
  const at::Tensor x = as_floats(given, given.scalar_type());
  if (rank_ == 2) return x.unsqueeze(leading);
  return (channels_last_ ? x.movedim(-1, -3) : x).flatten(leading, -3);
}

}  // namespace tensordict::detail
