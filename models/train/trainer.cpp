#include <tensordict/models/data/sources.h>
#include <tensordict/models/train/loop.h>
#include <tensordict/models/train/options.h>

namespace tensordict {
namespace {

std::shared_ptr<Algorithm> supervised_on(ModulePtr model, ModulePtr loss, const std::shared_ptr<DataSource>& data,
                                         const TrainOptions& options) {
  const std::shared_ptr<Algorithm> learner = make_supervised(std::move(model), std::move(loss), data, options);
  return detail::with_producer(learner, *data, detail::device_for(options, learner->model().get()));
}

}  // namespace

Trainer::Trainer(std::unique_ptr<detail::TrainingLoop> loop) : loop_(std::move(loop)) {}

Trainer::Trainer(std::shared_ptr<Algorithm> algorithm, const TrainOptions& options) {
  if (algorithm == nullptr) throw ConfigError("the algorithm is null");
  detail::check_options(options);
  loop_ = std::make_unique<detail::TrainingLoop>(std::move(algorithm), options, detail::options_yaml(options));
}

Trainer::Trainer(ModulePtr model, ModulePtr loss, const std::shared_ptr<DataSource>& data, const TrainOptions& options)
    : Trainer(supervised_on(std::move(model), std::move(loss), data, options), options) {}

Trainer::Trainer(Trainer&&) noexcept = default;
Trainer& Trainer::operator=(Trainer&&) noexcept = default;
Trainer::~Trainer() = default;

Metrics Trainer::step() { return loop_->step(); }
Metrics Trainer::run(const Callback& callback) { return loop_->run(callback); }
Metrics Trainer::evaluate() { return loop_->evaluate(); }
void Trainer::save() { loop_->save_now(); }

int64_t Trainer::steps_done() const { return loop_->steps_done(); }
int64_t Trainer::last_step() const { return loop_->last_step(); }
bool Trainer::finished() const { return loop_->finished(); }
const Metrics& Trainer::evaluation() const { return loop_->evaluation(); }
Metrics Trainer::summary() const { return loop_->summary(); }
const ModulePtr& Trainer::model() const { return loop_->model(); }

}  // namespace tensordict
