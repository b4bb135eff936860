#include <tensordict/core/ops.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/config/node.h>
#include <tensordict/models/data/all_rows.h>
#include <tensordict/models/registry.h>

namespace tensordict::detail {
namespace {

/// Holds out the training rows of a source, and then those that it holds out itself.
class WhollyHeldOut final : public DataSource {
 public:
  explicit WhollyHeldOut(std::shared_ptr<FiniteSource> inner) : inner_(std::move(inner)) {}

  Specs specs() const override { return inner_->specs(); }
  TensorDict sample(int64_t batch_size, at::Generator& generator) override {
    return inner_->sample(batch_size, generator);
  }
  int64_t validation_size() const override { return inner_->training_size() + inner_->validation_size(); }
  TensorDict validation(int64_t start, int64_t count) override {
    const int64_t trained = inner_->training_size();
    if (start >= trained) return inner_->validation(start - trained, count);
    if (start + count <= trained) return inner_->training(start, count);
    return cat({inner_->training(start, trained - start), inner_->validation(0, start + count - trained)});
  }
  TensorDict state() const override { return inner_->state(); }
  void load_state(const TensorDict& state) override { inner_->load_state(state); }
  std::string fingerprint() const override { return inner_->fingerprint(); }

 private:
  std::shared_ptr<FiniteSource> inner_;
};

Dataset make_dataset(const DataConfig& section, const Registry& registry) {
  Dataset data = *registry.make<Dataset>(section);
  if (data.source == nullptr) {
    section.fail("the factory of " + quote(section.get<std::string>("type")) + " returned no data source");
  }
  if (!data.files.empty()) return data;
  for (const ConfigNode& field : ConfigAccess::node(section).children) {
    if (field.sort == ConfigNode::Sort::Scalar && field.read_as_path) data.files.push_back(path_in(field));
  }
  return data;
}

/// Nothing if the factory refuses the section.
std::optional<Dataset> try_dataset(DataConfig section, const Registry& registry) {
  section.warn = [](const std::string&) {};
  try {
    return make_dataset(section, registry);
  } catch (const Error&) {
    return std::nullopt;
  }
}

DataConfig with_whole_share(DataConfig section) {
  ConfigNode node = ConfigAccess::node(section);
  std::erase_if(node.children, [](const ConfigNode& field) { return field.name == "validation"; });
  node.children.push_back({.sort = ConfigNode::Sort::Scalar, .place = node.place, .text = "1", .name = "validation"});
  static_cast<Config&>(section) = ConfigAccess::adopt(std::move(node));
  return section;
}

}  // namespace

Dataset open_dataset(const DataConfig& section, const Registry& registry) {
  if (!section.all_held_out) return make_dataset(section, registry);
  std::optional<AllRows> asked(std::in_place);
  Dataset data = make_dataset(section, registry);
  if (asked->is_granted() || data.producer) return data;
  asked.reset();
  const auto finite = std::dynamic_pointer_cast<FiniteSource>(data.source);
  if (finite && finite->training_size() == 0) return data;
  if (ConfigAccess::node(section).was_asked("validation")) {
    const std::optional<Dataset> whole = try_dataset(with_whole_share(section), registry);
    if (whole && whole->source->validation_size() > data.source->validation_size()) return *whole;
    if (whole && !finite) return data;
  }
  // Its own scores would be of fewer rows than the loss.
  if (finite)
    return {.source = std::make_shared<WhollyHeldOut>(finite),
            .tokenizer = data.tokenizer,
            .split = data.split,
            .schema = data.schema,
            .files = data.files};
  DataConfig usual = section;
  usual.all_held_out = false;
  const std::optional<Dataset> part = try_dataset(usual, registry);
  if (!part || part->source->validation_size() != data.source->validation_size()) return data;
  section.fail(
      c10::str("only the ", data.source->validation_size(), " rows that this source holds out can be read, and ",
               "not all. Derive it from FiniteSource, give it a field `validation` for the share that is held ",
               "out, or have its factory read DataConfig::all_held_out."));
}

}  // namespace tensordict::detail
