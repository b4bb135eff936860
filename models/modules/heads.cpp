#include <tensordict/models/modules/heads.h>

#include <cmath>

namespace tensordict::detail {

NetInParts::NetInParts(const ModulePtr& net, const Key& output, const Keys& pieces, std::vector<int64_t> widths)
    : TensorDictModule(net->in_keys(), pieces),
      net_(register_module("whole", net)),
      output_(output),
      widths_(std::move(widths)) {}

void NetInParts::compute(TensorDict& td) {
  const std::vector<at::Tensor> pieces = net_->forward(td.select(in_keys())).get(output_).split_with_sizes(widths_, -1);
  for (std::size_t k = 0; k < pieces.size(); ++k) td.set(out_keys()[k], pieces[k]);
}

void LocScale::compute(TensorDict& td) {
  const std::vector<at::Tensor> halves = td.get(in_keys()[0]).chunk(2, -1);
  td.set(out_keys()[0], halves[0]);
  td.set(out_keys()[1], at::softplus(halves[1]) + min_scale_);
}

SharedScale::SharedScale(const Key& loc, const Key& scale, int64_t width, double initial)
    : TensorDictModule(Keys{loc}, Keys{scale}),
      log_scale_(register_parameter("log_scale", at::full({width}, std::log(initial)))) {}

void SharedScale::compute(TensorDict& td) {
  td.set(out_keys()[0], log_scale_.exp().expand(td.get(in_keys()[0]).sizes()));
}

ActionUnits::ActionUnits(const Key& loc, const Key& scale, const at::Tensor& low, const at::Tensor& high)
    : TensorDictModule(Keys{loc, scale}, Keys{loc, scale}),
      centre_(register_buffer("centre", ((high + low) / 2).to(at::kFloat))),
      radius_(register_buffer("radius", ((high - low) / 2).to(at::kFloat))) {}

TensorDict ActionUnits::neutral_buffers() const {
  return TensorDict({{"centre", at::zeros_like(centre_)}, {"radius", at::ones_like(radius_)}}, {});
}

void ActionUnits::compute(TensorDict& td) {
  td.set(out_keys()[0], td.get(in_keys()[0]) * radius_ + centre_);
  td.set(out_keys()[1], td.get(in_keys()[1]) * radius_);
}

void MaskOrAll::compute(TensorDict& td) {
  if (!td.contains(out_keys()[0])) td.set(out_keys()[0], at::ones_like(td.get(in_keys()[0]), at::kBool));
}

ActionBounds::ActionBounds(const Key& action, const std::vector<double>& low, const std::vector<double>& high,
                           bool stretches)
    : TensorDictModule(Keys{action}, Keys{action}),
      low_(low),
      high_(high),
      bounds_(at::stack({at::tensor(low, at::kFloat), at::tensor(high, at::kFloat)})),
      stretches_(stretches) {}

void ActionBounds::compute(TensorDict& td) {
  at::Tensor action = td.get(in_keys()[0]);
  const at::Tensor low = bounds_[0].to(action.options());
  const at::Tensor high = bounds_[1].to(action.options());
  if (stretches_) action = action * ((high - low) / 2) + (high + low) / 2;
  td.set(out_keys()[0], action.maximum(low).minimum(high));
}

}  // namespace tensordict::detail
