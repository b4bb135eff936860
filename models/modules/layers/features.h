#pragma once

// How a network reads entries as they come from an environment: nested, of integers, or as pictures.

#include <tensordict/models/modules/layers/layers.h>

namespace tensordict::detail {

/// Whether `config` belongs to one that has an environment.
bool has_environment(const Config& config);
/// Whether that is one of Gymnasium or PettingZoo. Their classes are always names, and their pictures may be floats.
bool has_python_spaces(const Config& config);
/// Whether a tensor holds numbers to be measured, not classes, flags or pixels. Only an environment says so of int64.
bool is_amount(const Config& config, const Spec& spec);
/// Whether a convolution reads its input as a `PictureInput` unasked.
bool is_picture(const ModuleConfig& config);

/// The tensors at and below each of `keys`, in the order of their names.
std::vector<std::pair<Key, Spec>> leaves_at(const ModuleConfig& config, const Keys& keys);
bool is_nested(const ModuleConfig& config, const Key& key);

/// Writes all tensors at and below `keys` as one float32 vector. int64 with classes is one-hot, and uint8 is from 0
/// to 1.
ModulePtr make_features(const ModuleConfig& config, const Keys& keys, const Key& out);

/// `network`, after the step that brings its `input` into shape, if there is one.
ModulePtr behind(const ModulePtr& input, const ModulePtr& network);

/// Where a network finds its input as floats in the last dimension.
class VectorInput {
 public:
  /// Of the first in key. Unless that is such an entry already, `make_features` writes one at `scratch`, which the
  /// network is to overwrite. With `whole`, the network must see all of a row at once. `field` may state the width.
  VectorInput(const ModuleConfig& config, const Key& scratch, bool whole = false,
              const std::string& field = "in_features");
  /// Of all of `keys`, through `make_features`.
  VectorInput(const ModuleConfig& config, const Keys& keys, const Key& scratch, const std::string& field);

  const Key& key() const { return key_; }
  int64_t width() const { return width_; }
  /// `network`, which reads `key`, behind what writes that.
  ModulePtr feeding(const ModulePtr& network) const { return behind(features_, network); }

 private:
  Key key_;
  int64_t width_ = 0;
  ModulePtr features_;
};

/// Turns [frames?, height, width, channels?] or [frames?, channels?, height, width] into floats of shape
/// [frames * channels, height, width].
class PictureInput {
 public:
  /// Without `channels_last`, they are last if that dimension is no larger than the one before the other two.
  PictureInput(const ModuleConfig& config, std::optional<bool> channels_last);

  int64_t channels() const { return channels_; }
  at::Tensor operator()(const at::Tensor& given) const;

 private:
  int64_t rank_;
  bool channels_last_ = false;
  int64_t channels_ = 1;
};

}  // namespace tensordict::detail
