#include <tensordict/models/rl/agents/agent.h>
#include <tensordict/models/rl/agents/losses.h>

namespace tensordict::rl {

PpoLoss::PpoLoss(const PpoLossOptions& options)
    : TensorDictModule({"log_prob", "old_log_prob", "entropy", "advantage", "value", "return"},
                       {"loss", "policy_loss", "value_loss", "approx_kl", "clip_fraction"}),
      options_(options) {
  check_fields(detail::kAlgorithmSection, detail::ppo_loss_fields, options);
}

void PpoLoss::compute(TensorDict& td) {
  const at::Tensor log_ratio = td.get("log_prob") - td.get("old_log_prob");
  const at::Tensor ratio = log_ratio.exp();
  const at::Tensor advantage = td.get("advantage");
  const at::Tensor gain = advantage * ratio;
  // The gain at the end of the clipped range that the advantage pulls toward.
  const at::Tensor most = advantage + advantage.abs() * options_.clip;
  const at::Tensor policy_loss = -at::where(gain > most, most, gain);
  const at::Tensor value_loss = (td.get("value").reshape(gain.sizes()) - td.get("return")).square();
  at::Tensor loss = policy_loss + value_loss * options_.value_weight;
  if (options_.entropy_weight > 0) loss = loss - td.get("entropy") * options_.entropy_weight;
  const at::Tensor moved = ratio.detach() - 1;
  td.set("loss", loss).set("policy_loss", policy_loss).set("value_loss", value_loss);
  td.set("approx_kl", moved - log_ratio.detach());
  td.set("clip_fraction", (moved.abs() > options_.clip).to(loss.scalar_type()));
}

void SacCriticLoss::compute(TensorDict& td) {
  td.set("loss", (td.get("q_values") - td.get("q_target").unsqueeze(-1)).square().sum(-1) * 0.5);
}

void SacActorLoss::compute(TensorDict& td) {
  td.set("loss", td.get("temperature") * td.get("log_prob") - td.get("q_value"));
}

void DqnLoss::compute(TensorDict& td) {
  const at::Tensor error = td.get("q_value") - td.get("q_target");
  const at::Tensor slope = error.clamp(-1, 1);
  td.set("loss", slope * (error - slope * 0.5));
}

ModulePtr PpoLoss::rebuild(Cloner& /*cloner*/) const { return std::make_shared<PpoLoss>(options_); }
ModulePtr SacCriticLoss::rebuild(Cloner& /*cloner*/) const { return std::make_shared<SacCriticLoss>(); }
ModulePtr SacActorLoss::rebuild(Cloner& /*cloner*/) const { return std::make_shared<SacActorLoss>(); }
ModulePtr DqnLoss::rebuild(Cloner& /*cloner*/) const { return std::make_shared<DqnLoss>(); }

}  // namespace tensordict::rl
