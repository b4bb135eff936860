#pragma once

// Builds modules in the order they run, following the shape of every entry.

#include <tensordict/models/config/kept.h>
#include <tensordict/models/config/pipeline/field_inference.h>
#include <tensordict/models/config/pipeline/steps.h>
#include <tensordict/models/registry.h>

#include <list>

namespace tensordict::detail {

constexpr std::size_t kMaxModules = 10'000;

/// Where a sum of losses writes its terms, each under its name.
constexpr const char* kLossTerms = "loss_terms";

/// Which of the registry's types a section may name.
enum class Role : std::uint8_t { Module, Loss };

struct RegistryAccess {
  static std::type_index kind_of(Role role);
  static const auto& entries(const Registry& registry) { return registry.entries_; }
  static const auto* find(const Registry& registry, std::type_index kind, const std::string& type) {
    return registry.find_entry(kind, type);
  }
  /// In alphabetical order.
  static std::vector<std::string> types(const Registry& registry, std::type_index kind);
};

/// What a ModuleConfig knows. It is valid while its factory runs.
struct StepState {
  Builder* builder;
  Role role;
  Specs before;  // as they were before any module inside this one was built
  std::optional<Keys> in_keys{};
  std::vector<ModulePtr> inner{};
  std::list<Spec> handed_out{};
};

class Builder {
 public:
  Builder(const Registry& registry, Specs inputs) : registry_(&registry), inputs_(inputs), specs_(std::move(inputs)) {}

  /// The builder that `config` came from.
  static Builder& of(const ModuleConfig& config) { return *config.state_->builder; }

  /// A section without a `name` takes `place`, or else the end of its path.
  ModulePtr build(const Config& section, Role role, const std::string& place = {});
  /// For a section that may name a type of either role: `preferred`, unless only the other has the type.
  Role role_of(const Config& section, Role preferred) const;
  /// The latest finished module whose path ends in the dotted name that `reference` holds.
  ModulePtr find(const Config& reference) const;
  /// Fails at `where` unless something has produced `key`.
  void require(const Key& key, const Config& where) const;

  /// As they were before the first step.
  const Specs& inputs() const { return inputs_; }
  const Specs& specs() const { return specs_; }
  void set_specs(Specs specs) { specs_ = std::move(specs); }
  const std::vector<BuiltStep>& steps() const { return steps_; }
  FieldInference& inference() { return inference_; }
  KeptFiles& kept_files() { return kept_files_; }

 private:
  ModulePtr build_one(const Config& section, const std::string& name, Role role);
  ModulePtr build_repeated(const Config& section, const std::string& name);
  const Registry::ModuleFactory& factory_for(const Config& section, Role role) const;
  bool knows(Role role, const std::string& type) const;
  std::size_t begin_step(const Config& section, const std::string& name, bool is_loss);
  void end_step(std::size_t index, const ModulePtr& module, const Specs& before);

  const Registry* registry_;
  Specs inputs_;
  Specs specs_;
  FieldInference inference_;
  KeptFiles kept_files_;
  std::vector<BuiltStep> steps_;
  std::vector<std::size_t> open_;      // the steps being built, outermost first
  std::vector<std::size_t> finished_;  // the others, in the order in which they ended
};

/// What the first result of a term or a metric is logged as: the section's `name`, or else the key that `module`
/// writes, or else, if that is a loss's default, its type.
std::string logged_name(const Config& section, const TensorDictModule& module);
/// `name`, followed by a number if it is one of `taken`.
std::string unused_name(const std::string& name, const std::vector<std::string>& taken);

}  // namespace tensordict::detail
