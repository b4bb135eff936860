#include <tensordict/core/ops.h>
#include <tensordict/core/support/message.h>
#include <tensordict/core/tree.h>
#include <tensordict/models/config/forests.h>
#include <tensordict/models/config/node.h>
#include <tensordict/models/data/all_rows.h>
#include <tensordict/models/data/sources.h>
#include <tensordict/models/registry.h>

namespace tensordict::detail {
namespace {

/// Holds out the training rows of a source, and then those that it holds out itself. It has no scores, since the
/// source's would be of fewer rows than the loss.
class WhollyHeldOut final : public DataSource {
 public:
  explicit WhollyHeldOut(std::shared_ptr<FiniteSource> inner) : inner_(std::move(inner)) {
    set_files_read(inner_->files_read());
  }

  Specs specs() const override { return inner_->specs(); }
  TensorDict sample(int64_t batch_size, at::Generator& generator) override {
    return inner_->sample(batch_size, generator);
  }
  int64_t validation_size() const override { return inner_->training_size() + inner_->validation_size(); }
  TensorDict validation(int64_t start, int64_t count) override {
    const int64_t trained = inner_->training_size();
    if (start >= trained) return inner_->validation(start - trained, count);
    if (start + count <= trained) return inner_->training(start, count);
    const std::vector both{inner_->training(start, trained - start), inner_->validation(0, start + count - trained)};
    return are_forests(specs()) ? cat_forests(both) : cat(both);
  }
  std::vector<TensorDict> split_batch(const TensorDict& batch) const override { return inner_->split_batch(batch); }
  std::shared_ptr<const Tokenizer> tokenizer() const override { return inner_->tokenizer(); }
  std::string schema() const override { return inner_->schema(); }
  TensorDict state() const override { return inner_->state(); }
  void load_state(const TensorDict& state) override { inner_->load_state(state); }
  std::string fingerprint() const override { return inner_->fingerprint(); }

 private:
  std::shared_ptr<FiniteSource> inner_;
};

std::shared_ptr<DataSource> make_source(const DataConfig& section, const Registry& registry) {
  std::shared_ptr<DataSource> data = registry.make<DataSource>(section);
  std::vector<std::filesystem::path> files;
  for (const ConfigNode& field : ConfigAccess::node(section).children) {
    if (field.sort == ConfigNode::Sort::Scalar && field.read_as_path) files.push_back(path_in(field));
  }
  if (data->files_read().empty()) data->set_files_read(std::move(files));
  return data;
}

/// Null if the factory refuses the section.
std::shared_ptr<DataSource> try_source(DataConfig section, const Registry& registry) {
  section.warn = [](const std::string&) {};
  try {
    return make_source(section, registry);
  } catch (const Error&) {
    return nullptr;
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

std::shared_ptr<DataSource> open_source(const DataConfig& section, const Registry& registry) {
  if (!section.all_held_out) return make_source(section, registry);
  std::optional<AllRows> asked(std::in_place);
  std::shared_ptr<DataSource> data = make_source(section, registry);
  if (asked->is_granted() || is_produced(*data)) return data;
  asked.reset();
  const auto finite = std::dynamic_pointer_cast<FiniteSource>(data);
  if (finite && finite->training_size() == 0) return data;
  if (ConfigAccess::node(section).was_asked("validation")) {
    auto whole = try_source(with_whole_share(section), registry);
    if (whole && whole->validation_size() > data->validation_size()) return whole;
    if (whole && !finite) return data;
  }
  if (finite) return std::make_shared<WhollyHeldOut>(finite);
  DataConfig usual = section;
  usual.all_held_out = false;
  const auto part = try_source(usual, registry);
  if (!part || part->validation_size() != data->validation_size()) return data;
  section.fail(
      c10::str("only the ", data->validation_size(), " rows that this source holds out can be read, and ",
               "not all. Derive it from FiniteSource, give it a field `validation` for the share that is held ",
               "out, or have its factory read DataConfig::all_held_out."));
}

}  // namespace tensordict::detail
