#pragma once

// Builds modules in the order they run, following the shape of every entry.

#include <tensordict/models/config/assemble.h>

#include <list>

namespace tensordict::detail {

constexpr std::size_t kMaxModules = 10'000;

struct RegistryAccess {
  static const auto& modules(const Registry& registry) { return registry.modules_; }
  static const auto& losses(const Registry& registry) { return registry.losses_; }
  static const auto& data(const Registry& registry) { return registry.data_; }
};

/// What a ModuleConfig knows. It is valid while its factory runs.
struct StepState {
  Builder* builder;
  bool is_loss;
  Specs before;  // as they were before any module inside this one was built
  std::optional<Keys> in_keys{};
  std::vector<ModulePtr> inner{};
  std::list<Spec> handed_out{};
};

class Builder {
 public:
  Builder(const Registry& registry, Specs inputs) : registry_(&registry), specs_(std::move(inputs)) {}

  /// The builder that `config` came from.
  static Builder& of(const ModuleConfig& config) { return *config.state_->builder; }

  ModulePtr build(const Config& section, bool is_loss);
  /// The latest finished module whose path ends in the dotted name that `reference` holds.
  ModulePtr find(const Config& reference) const;
  /// Fails at `where` unless something has produced `key`.
  void require(const Key& key, const Config& where) const;

  const Specs& specs() const { return specs_; }
  const std::vector<BuiltStep>& steps() const { return steps_; }

 private:
  ModulePtr build_one(const Config& section, const std::string& name, bool is_loss);
  ModulePtr build_repeated(const Config& section, const std::string& name);
  const Registry::ModuleFactory& factory_for(const Config& section, bool is_loss) const;
  std::size_t begin_step(const Config& section, const std::string& name, bool is_loss);
  void end_step(std::size_t index, const ModulePtr& module, const Specs& before);

  const Registry* registry_;
  Specs specs_;
  std::vector<BuiltStep> steps_;
  std::vector<std::string> path_;
  std::vector<std::pair<std::string, ModulePtr>> finished_;  // by ".path"
};

/// The names in one of a registry's tables.
template <class Factories>
std::vector<std::string> type_names(const Factories& factories) {
  std::vector<std::string> names;
  names.reserve(factories.size());
  for (const auto& entry : factories) names.push_back(entry.first);
  return names;
}

/// Rethrows the current exception as a ConfigError at `where`, unless it names its own place.
[[noreturn]] void rethrow_at(const Config& where, const std::string& prefix = {});

}  // namespace tensordict::detail
