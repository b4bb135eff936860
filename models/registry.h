#pragma once

#include <tensordict/models/config/fields.h>
#include <tensordict/models/config/source.h>
#include <tensordict/nn/module.h>

#include <any>
#include <functional>
#include <map>
#include <memory>
#include <typeindex>

namespace tensordict {

namespace detail {
class Builder;
struct RegistryAccess;
struct StepState;
}  // namespace detail

/// A module's section of a config, and what is known of the entries that reach the module.
/// What the module writes is found by running it once on zeros (true for a bool), so a factory declares no output
/// shapes.
class ModuleConfig : public Config {
 public:
  /// The `in_keys` field, each of which something has produced. With `fallback`, the field may be left out.
  Keys in_keys() const;
  Keys in_keys(const Keys& fallback) const;
  /// The `out_keys` field. With `fallback`, it may be left out. A loss's is `loss` unless given.
  Keys out_keys() const;
  Keys out_keys(const Keys& fallback) const;

  /// What reaches the module at its `position`th in_key, which a call to `in_keys` with a fallback may have set.
  const Spec& input(std::size_t position) const;
  const std::vector<int64_t>& input_shape(std::size_t position) const { return input(position).shape; }
  /// The last dimension of that input. If `field` is given too, it must agree.
  int64_t input_width(std::size_t position, const std::string& field) const;
  /// What reaches the module at any key; null if nothing has produced it. For optional inputs.
  const Spec* find_input(const Key& key) const;

  /// Builds a module that is described inside this one's section, of the same sort (module or loss).
  /// Each module that is built sees the outputs of those built before it.
  ModulePtr build(const Config& inner) const;

 private:
  friend class detail::Builder;
  ModuleConfig(Config section, std::shared_ptr<detail::StepState> state)
      : Config(std::move(section)), state_(std::move(state)) {}

  std::shared_ptr<detail::StepState> state_;
};

/// The types that configs can name. Adding a name that is taken replaces it, so a later release's new types never
/// collide with a program's own. `info` is what `tensordict reference` prints of a type.
class Registry {
  template <class Kind>
  struct SectionOf {
    using type = Config;
  };
  template <class Kind>
    requires requires { typename Kind::Section; }
  struct SectionOf<Kind> {
    using type = typename Kind::Section;
  };

 public:
  /// Makes a `Kind` from its section of a config: a `Config`, unless the kind names another type as its `Section`.
  template <class Kind>
  using Factory = std::function<std::shared_ptr<Kind>(const typename SectionOf<Kind>::type&)>;
  using ModuleFactory = std::function<ModulePtr(const ModuleConfig&)>;
  using DataFactory = std::function<std::shared_ptr<DataSource>(const Config&)>;

  /// Every type in docs/reference.md.
  static Registry builtin();

  Registry& add_module(const std::string& type, ModuleFactory factory, const TypeInfo& info = {});
  /// A loss is a module that writes one number for each row of the batch. Training minimises their mean.
  Registry& add_loss(const std::string& type, ModuleFactory factory, const TypeInfo& info = {});
  /// With `add<DataSource>` in its place, the factory is given a `DataConfig`.
  Registry& add_data(const std::string& type, DataFactory factory, const TypeInfo& info = {});

  /// Adds a type of any other kind of thing, such as `Algorithm` or a class of your own.
  template <class Kind>
  Registry& add(const std::string& type, Factory<Kind> factory, const TypeInfo& info = {}) {
    return add_any(typeid(Kind), type, std::move(factory), info);
  }
  /// Null if that kind has no such type.
  template <class Kind>
  const Factory<Kind>* find(const std::string& type) const {
    const Entry* entry = find_entry(typeid(Kind), type);
    return entry != nullptr ? std::any_cast<Factory<Kind>>(&entry->factory) : nullptr;
  }
  /// Makes what the `type` field of `section` names. Throws ConfigError, with its place, for an unknown type, for a
  /// field that the factory does not read, and for whatever the factory throws.
  template <class Kind>
  std::shared_ptr<Kind> make(const typename SectionOf<Kind>::type& section) const {
    return std::static_pointer_cast<Kind>(make_any(typeid(Kind), section, [&](const std::any& factory) {
      return std::any_cast<const Factory<Kind>&>(factory)(section);
    }));
  }

 private:
  friend struct detail::RegistryAccess;

  struct Entry {
    std::type_index kind;
    std::string type;
    std::any factory;
    TypeInfo info;
  };

  Registry& add_any(std::type_index kind, const std::string& type, std::any factory, const TypeInfo& info);
  const Entry* find_entry(std::type_index kind, const std::string& type) const;
  std::shared_ptr<void> make_any(std::type_index kind, const Config& section,
                                 const std::function<std::shared_ptr<void>(const std::any&)>& call) const;

  std::vector<Entry> entries_;  // in the order in which they came
};

/// The `model` of a config file, in training mode, or of a run folder with its trained weights and in evaluation mode.
/// `overrides` read `a.b=value`. Throws ConfigError for every mistake in the config or its wiring.
ModulePtr load_pipeline(const std::filesystem::path& config_or_run, const std::vector<std::string>& overrides = {},
                        const Registry& registry = Registry::builtin());

}  // namespace tensordict
