#include <tensordict/core/support/message.h>
#include <tensordict/models/config/document.h>
#include <tensordict/models/config/node.h>
#include <tensordict/models/config/support/memory_guard.h>
#include <tensordict/models/config/support/paths.h>
#include <tensordict/models/data/checks.h>
#include <tensordict/models/data/fingerprint.h>
#include <tensordict/models/data/sources.h>
#include <tensordict/models/data/table/format.h>
#include <tensordict/models/data/tokenizer/builtin.h>
#include <tensordict/models/exported.h>
#include <tensordict/models/model/weights/origin.h>
#include <tensordict/models/recipe.h>
#include <tensordict/models/recipe/assembler.h>
#include <tensordict/models/recipe/episodes.h>
#include <tensordict/models/train/builtin.h>
#include <tensordict/models/train/groups.h>
#include <tensordict/models/train/logged.h>
#include <tensordict/models/train/loop.h>
#include <tensordict/models/train/options.h>
#include <tensordict/models/train/state.h>
#include <tensordict/models/train/wiring.h>
#include <tensordict/nn/state.h>

namespace tensordict {

using namespace detail;

namespace {

std::shared_ptr<Algorithm> build_supervised(const AlgorithmConfig& config) {
  config.root().child("loss");  // Before the data is opened, which can take a while.
  const std::shared_ptr<DataSource>& data = config.data();
  const ModulePtr model = config.model();
  const ModulePtr loss = config.loss();
  TrainOptions options = config.options();
  options.metrics = config.metrics();
  try {
    return make_supervised(model, loss, data, options);
  } catch (const OptionError& error) {
    error.rethrow_in(config.root().section(error.section));
  } catch (const ConfigError&) {
    rethrow_at(config.root().child("model"));
  }
}

/// Runs `action`, and gives an error about an option its place in the config.
template <class Action>
auto placing_errors(const Config& root, const Action& action) {
  try {
    return action();
  } catch (const OptionError& error) {
    error.rethrow_in(root.section(error.section));
  }
}

bool overrides_field(const std::vector<std::string>& overrides, const std::string& field) {
  return std::ranges::any_of(overrides, [&](const std::string& one) { return one.starts_with(field + "="); });
}

/// Whether an override gives the data another file: as its `path`, or in a field that a program's own source has.
bool overrides_file(const std::vector<std::string>& overrides) {
  return std::ranges::any_of(overrides, [](const std::string& one) {
    if (one.starts_with("data.path=") || one.starts_with("data=")) return true;
    const std::string value = one.substr(one.find('=') + 1);
    std::error_code error;
    return one.starts_with("data.") && !one.starts_with("data.tokenizer=") &&
           value.find_first_of("./") != std::string::npos && std::filesystem::exists(value, error);
  });
}

/// Whether `data` is what the run of `saved` was trained on. If so, it has that run's split from now on.
bool is_data_of(const Checkpoint& saved, DataSource& data, const Config& root) {
  if (saved.fingerprint.empty()) {
    const Config then = parse_config(saved.config, kRunCheckpoint);
    return flatten_config(then.section("data")) == flatten_config(root.section("data"));
  }
  return migrate_split(data, saved.fingerprint) || fingerprint_of(data) == saved.fingerprint;
}

/// `schema` without what it says of the entries that the model does not name, such as the classes of a label.
std::string schema_of_inputs(const std::string& schema, const Config& model) {
  const FlatConfig fields = flatten_config(model);
  return schema_of_entries(schema, [&](const std::string& key) {
    return std::ranges::any_of(fields, [&](const auto& field) { return field.second == key; });
  });
}

/// `overrides`, and if they name another data file, those that unset how the first one was spelled.
std::vector<std::string> unsetting_spelling(const Origin& origin, const Config& root,
                                            std::vector<std::string> overrides) {
  const Config data = root.section("data");
  // `has` would let these pass for known fields of any type.
  const auto has = [&](const char* field) { return ConfigAccess::node(data).find(field) != nullptr; };
  if (!overrides_field(overrides, "data.path") || !(has("encoding") || has("delimiter") || has("decimal")))
    return overrides;
  std::vector<std::string> others = overrides;
  std::erase_if(others, [](const std::string& one) { return one.starts_with("data.path="); });
  const std::filesystem::path file = path_in(*ConfigAccess::node(data).find("path"));
  for (const std::string& field : fields_of_other_file(origin.config(others).section("data"), file)) {
    overrides.push_back("data." + field + "=null");
  }
  return overrides;
}

/// How to build a model that goes on from the first of `paths` that is there, with its vocabulary and its schema.
AssemblerOptions inherit_from(const std::vector<std::filesystem::path>& paths, const Registry& registry,
                              const Ranks& ranks = {}) {
  AssemblerOptions how;
  // The other ranks may be on machines without those files.
  try {
    if (const auto path = std::ranges::find_if(paths, is_there); ranks.is_leader() && path != paths.end()) {
      const Origin trained(*path);
      how.tokenizer = trained.tokenizer(registry);
      if (how.tokenizer && trained.checkpoint() != nullptr) how.trained_config = trained.checkpoint()->config;
      if (trained.checkpoint() != nullptr) how.schema = trained.checkpoint()->schema;
    }
  } catch (const Error&) {
    how = {};  // Loading the weights reports it, with its place in the config.
  }
  if (ranks.size() == 1) return how;
  const std::string vocabulary = ranks.broadcast(how.tokenizer ? how.tokenizer->to_json() : std::string());
  how.trained_config = ranks.broadcast(how.trained_config);
  how.schema = ranks.broadcast(how.schema);
  if (!how.tokenizer && !vocabulary.empty()) how.tokenizer = tokenizer_from_json(vocabulary, registry);
  return how;
}

}  // namespace

void detail::register_supervised(Registry& registry) {
  registry.add<Algorithm>("supervised", build_supervised,
                          {"Minimises the `loss` of the `model` on batches of the `data`."});
}

void watch_memory(bool on) { allow_memory_guards(on); }

const Config& AlgorithmConfig::root() const { return assembler_->root(); }
const Registry& AlgorithmConfig::registry() const { return assembler_->registry(); }
const std::shared_ptr<DataSource>& AlgorithmConfig::data() const { return assembler_->data(); }
ModulePtr AlgorithmConfig::model() const { return on_device(assembler_->model()); }
ModulePtr AlgorithmConfig::loss() const { return on_device(assembler_->loss()); }

ModulePtr AlgorithmConfig::model(const Specs& inputs, const InferredFields& fields) const {
  assembler_->set_inputs(inputs);
  if (!fields.empty()) assembler_->builder().inference() = FieldInference(fields);
  return model();
}

std::vector<ModulePtr> AlgorithmConfig::metrics() const {
  std::vector<ModulePtr> metrics = assembler_->metrics();
  for (const ModulePtr& metric : metrics) on_device(metric);
  return metrics;
}

ModulePtr AlgorithmConfig::build(const Config& section, const Specs& given) const {
  assembler_->model();
  const MemoryGuard guard;
  Builder& builder = assembler_->builder();
  Specs visible = given;
  visible.insert(builder.specs().begin(), builder.specs().end());
  builder.set_specs(std::move(visible));
  return on_device(builder.build(section, builder.role_of(section, Role::Module)));
}

ModulePtr AlgorithmConfig::on_device(ModulePtr module) const {
  module->to(options_->device.value());
  return module;
}

Recipe::Recipe(const std::filesystem::path& path, OpenOptions options, Registry registry)
    : origin_(std::make_shared<Origin>(path)),
      open_(std::move(options)),
      registry_(std::move(registry)),
      root_(origin_->config(open_.overrides)),
      options_(read_train_options(root_)),
      threads_(read_threads(root_)) {
  if (!open_.warn) open_.warn = [](const std::string&) {};
  options_.warn = open_.warn;
  options_.init_edits = open_.edits;
  if (!open_.weights.empty()) options_.init = open_.weights;
}

bool Recipe::is_run() const { return origin_->sort() == Origin::Sort::Run; }

Assembler Recipe::assemble(AssemblerOptions options) const {
  at::manual_seed(static_cast<std::uint64_t>(options_.seed));
  options.warn = open_.warn;
  return {root_, registry_, std::move(options)};
}

std::shared_ptr<Algorithm> Recipe::build_algorithm(Assembler& assembler, TrainOptions& options) {
  options.device = placing_errors(assembler.root(), [&] { return device_for(options); });
  const Config train = assembler.root().section("train");
  const AlgorithmConfig config(train.section("algorithm"), assembler, options);
  // The default needs no entry, so that a registry of only a program's own types can train.
  std::shared_ptr<Algorithm> algorithm =
      train.has("algorithm") ? assembler.registry().make<Algorithm>(config) : build_supervised(config);
  if (algorithm->model() != assembler.model()) config.fail("the algorithm's model must be that of the model section");
  assembler.check_all_used();
  return assembler.has_data() ? with_producer(algorithm, *assembler.data(), *options.device) : algorithm;
}

Trainer Recipe::trainer(const Run& run) const {
  TrainOptions options = options_;
  options.out = run.out;
  options.resume = run.resume;
  options.extend = run.extend;
  options.ranks = run.ranks;
  // Before the data is opened, which can take a while.
  if (!run.out.empty() && run.ranks.is_leader()) RunFolder::check_usable(run.out, run.resume || run.extend > 0);
  std::vector<std::filesystem::path> earlier;
  if (!run.out.empty() && (run.resume || run.extend > 0)) earlier.push_back(run.out / kRunCheckpoint);
  if (!options.init.empty()) earlier.push_back(options.init);
  AssemblerOptions how = inherit_from(earlier, registry_, run.ranks);
  // What a run has begun with, it goes on with.
  const bool begins = run.ranks.any(run.ranks.is_leader() && (run.out.empty() || !is_there(run.out / kRunCheckpoint)));
  if (begins) {
    how.schema = schema_for_new_rows(how.schema);
    check_encoding(root_.section("data"));
  }
  std::optional<Assembler> assembler = assemble(how);
  std::shared_ptr<Algorithm> algorithm;
  try {
    algorithm = build_algorithm(*assembler, options);
  } catch (const Error&) {
    // A head that starts fresh may be for other classes than the earlier model's.
    if (how.schema.empty() || options.init_edits.ignore.empty()) throw;
    how.schema = schema_of_inputs(how.schema, root_.child("model"));
    algorithm = build_algorithm(assembler.emplace(assemble(how)), options);
  }
  if (begins && assembler->has_data()) check_usage(*assembler->data(), assembler->builder().steps());
  const KeptFiles& kept = assembler->builder().kept_files();
  Trainer trainer = placing_errors(root_, [&] {
    return Trainer(std::make_unique<TrainingLoop>(algorithm, options, assembler->resolved_yaml(),
                                                  changeable_paths(root_), kept, files_named_in(root_, kept)));
  });
  if (run.ranks.is_leader()) assembler->warn_of_lost_keys();
  return trainer;
}

Metrics Recipe::evaluate(const Episodes& episodes) const {
  if (const auto overrides = unsetting_spelling(*origin_, root_, open_.overrides); overrides != open_.overrides) {
    Recipe other = *this;
    other.open_.overrides = overrides;
    other.root_ = origin_->config(overrides);
    return other.evaluate(episodes);
  }
  const bool own_weights = open_.weights.empty() && origin_->sort() != Origin::Sort::Config;
  const std::optional<Origin> trained = own_weights              ? *origin_
                                        : !options_.init.empty() ? std::optional(Origin(options_.init))
                                                                 : std::nullopt;
  if (!trained) refuse_edits(open_.edits);
  // A model that has learnt from data is given an environment to act in.
  if (trained && !root_.section("train").has("algorithm") &&
      (overrides_field(open_.overrides, "env") || overrides_field(open_.overrides, "env.type")) && root_.has("env")) {
    const ModulePtr model = assemble({}).model();
    load_state_dict(*model, edit_weights(trained->weights(), open_.edits));
    return evaluate_in_env(model, episodes, root_, registry_);
  }
  const Checkpoint* saved = trained ? trained->checkpoint() : nullptr;
  const Config data = root_.section("data");
  const bool split_given = overrides_field(open_.overrides, "data.validation");
  const bool path_given = overrides_file(open_.overrides);

  AssemblerOptions how = as_trained(trained, registry_);
  how.all_held_out = split_given ? data.get<double>("validation", 0) == 1 : path_given;
  // The training data, which has only moved, keeps its split. A program's own source may know it only when so split.
  const bool may_have_moved = saved != nullptr && path_given && !split_given && root_.has("data");
  if (may_have_moved && Registry::builtin().find<DataSource>(data.get<std::string>("type")) == nullptr) {
    AssemblerOptions usual = how;
    usual.all_held_out = false;
    try {
      how.all_held_out = !is_data_of(*saved, *Assembler(root_, registry_, usual).data(), root_);
    } catch (const Error&) {
      how.all_held_out = true;  // A test file may be too small to split.
    }
  }
  Assembler assembler = assemble(how);
  if (may_have_moved && how.all_held_out && is_data_of(*saved, *assembler.data(), root_)) {
    how.all_held_out = false;
    assembler = assemble(how);
  } else if (const std::string strict = schema_for_new_rows(how.schema);
             path_given && strict != how.schema &&
             !(saved != nullptr && is_data_of(*saved, *assembler.data(), root_))) {
    how.schema = strict;
    assembler = assemble(how);
  }
  if (trained && path_given && how.schema.empty() && !assembler.data()->schema().empty()) {
    // Weights alone do not say how their categories were numbered. The config's own file does.
    try {
      how.schema = Assembler(origin_->config({}), registry_, as_trained(trained, registry_)).data()->schema();
    } catch (const Error& error) {
      if (names_categories(assembler.data()->schema())) {
        fail<ConfigError>("these weights come without the names of their categories, and the config's own data, which ",
                          "would give them, did not open: ", plain_message(error), "; evaluate the run's folder");
      }
    }
    assembler = assemble(how);
  }
  if (saved != nullptr && !how.all_held_out && root_.has("data")) {
    DataSource& opened = *assembler.data();
    if (!is_data_of(*saved, opened, root_) && !split_given && !saved->fingerprint.empty() && !is_produced(opened)) {
      open_.warn("The data is no longer what the model was trained on.");
    }
  }

  TrainOptions options = options_;
  const std::shared_ptr<Algorithm> algorithm = build_algorithm(assembler, options);
  if (!trained && whole_exported(*algorithm->model()) == nullptr) {
    open_.warn("The weights are random; give --weights or a run folder to score trained ones.");
  }
  // Rows that the model made under other settings need not fit, so only its weights are loaded.
  const bool makes_other_data =
      assembler.has_data() && is_produced(*assembler.data()) &&
      std::ranges::any_of(open_.overrides, [](const std::string& one) { return one.starts_with("data."); });
  if (saved != nullptr && saved->lacking.empty() && own_weights && open_.edits.empty() && !makes_other_data) {
    load_whole_state(*algorithm, saved->tensors);
  } else if (trained) {
    load_state_dict(*algorithm->model(), edit_weights(trained->weights(), open_.edits));
  }
  Metrics metrics = evaluate_at(*algorithm, options.seed, saved != nullptr ? saved->step : 0, *options.device,
                                [&](Algorithm& scored) { return evaluate_with(scored, episodes, root_, registry_); });
  if (metrics.empty()) fail<ConfigError>("there is nothing to evaluate: no rows are held out. Add data.path=TEST_FILE");
  if (const int64_t rows = assembler.has_data() ? assembler.data()->validation_size() : 0) {
    metrics.emplace("rows", static_cast<double>(rows));
  }
  return metrics;
}

Recipe::Outline Recipe::check() const {
  // A trained model is of use without the data that it was trained on.
  bool whole = origin_->sort() == Origin::Sort::Config;
  AssemblerOptions how =
      whole && !options_.init.empty() ? inherit_from({options_.init}, registry_) : AssemblerOptions();
  how.schema = schema_for_new_rows(how.schema);
  if (whole) check_encoding(root_.section("data"));
  Assembler assembler = assemble(how);
  if (const std::optional<Specs> inputs = origin_->inputs()) assembler.set_inputs(*inputs);
  try {
    if (whole && root_.has("data")) assembler.data();
  } catch (const BlankFieldError& error) {
    if (!root_.has("inputs")) throw;
    open_.warn(std::string("The data and the loss were not checked: ") + error.what());
    whole = false;
  }
  if (whole && root_.section("train").has("algorithm")) {
    TrainOptions options = options_;
    options.device = at::kCPU;
    const AlgorithmTraits traits = build_algorithm(assembler, options)->traits();
    placing_errors(root_, [&] { planned_steps(options, traits); });
    if (!traits.refusal.empty()) throw ConfigError(traits.refusal);
  } else if (const ModulePtr model = assembler.model(); whole) {
    const ModulePtr loss = root_.has("loss") ? assembler.loss() : nullptr;
    placing_errors(root_, [&] {
      const std::vector<ModulePtr> metrics = assembler.metrics();
      const LoggedKeys logged(loss.get(), metrics, assembler.has_data() ? assembler.data().get() : nullptr);
      assign_groups(weights_of(*model, loss.get()), options_.optimizer.groups);
      const std::string fault = loss ? join_loss(model, loss, metrics, assembler.inputs()) : std::string();
      if (!fault.empty()) throw ConfigError(fault);
    });
  }
  if (whole && assembler.has_data()) check_usage(*assembler.data(), assembler.builder().steps());
  assembler.warn_of_lost_keys();
  return {outline_table(assembler.builder().steps()), outline_dot(assembler.inputs(), assembler.builder().steps())};
}

}  // namespace tensordict
