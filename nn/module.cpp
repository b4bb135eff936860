#include <tensordict/core/storage/uneven.h>
#include <tensordict/core/support/message.h>
#include <tensordict/nn/module.h>
#include <tensordict/nn/sequential.h>
#include <tensordict/nn/support/module_access.h>
#include <tensordict/nn/support/watcher.h>

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <ostream>
#include <sstream>
#include <unordered_set>

namespace tensordict {
namespace {

using detail::fail;
using detail::quote_key;

/// One link in the chain of steps that this thread is running. Read only to name a module.
class Frame {
 public:
  Frame(const TensorDictModule& module, const std::string* name)
      : module_(&module), name_(name), outer_(std::exchange(innermost, this)) {}
  Frame(const Frame&) = delete;
  Frame& operator=(const Frame&) = delete;
  ~Frame() { innermost = outer_; }

  static const TensorDictModule* module() { return innermost != nullptr ? innermost->module_ : nullptr; }
  static std::string path(std::string inner = {}) {
    for (const Frame* frame = innermost; frame != nullptr; frame = frame->outer_) {
      if (frame->name_ != nullptr) inner = c10::str(*frame->name_, inner.empty() ? "" : ".", inner);
    }
    return inner;
  }

 private:
  static inline thread_local const Frame* innermost = nullptr;
  const TensorDictModule* module_;
  const std::string* name_;
  const Frame* outer_;
};

/// The path that the user wrote. The steps of a pipeline that was taken apart have slashes for the dots that no name
/// may hold, and a step that only groups such steps has a name that starts with one.
std::string shown_path(const std::string& path) {
  std::string shown;
  std::istringstream names(path);
  for (std::string name; std::getline(names, name, '.');) {
    if (!name.starts_with('/')) shown += (shown.empty() ? "" : ".") + name;
  }
  std::ranges::replace(shown, '/', '.');
  return shown;
}

/// Marks an error that names its module already, so that the modules around it pass it on.
struct Located {};
template <class E>
struct LocatedError : E, Located {
  using E::E;
};

template <class... E>
[[noreturn]] void throw_as_one_of(const Error& error, const std::string& message) {
  ((dynamic_cast<const E*>(&error) != nullptr ? throw LocatedError<E>(message) : void()), ...);
  throw LocatedError<Error>(message);
}

[[noreturn]] void throw_as(const Error& error, const std::string& message) {
  throw_as_one_of<KeyError, ShapeError, IndexError, TypeError, LockedError, TreeError, IoError, ConfigError>(error,
                                                                                                             message);
}

/// Rethrows the current exception with the module's name in front, if it is this library's or LibTorch's.
[[noreturn]] void rethrow_in(const TensorDictModule& module) {
  const auto message = [&](const std::exception& error) {
    return detail::ModuleAccess::where(module, Frame::path()) + detail::plain_message(error);
  };
  try {
    throw;
  } catch (const Located&) {
    throw;
  } catch (const Error& error) {
    throw_as(error, message(error));
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::IndexError& error) {
    throw LocatedError<IndexError>(message(error));
  } catch (const c10::Error& error) {
    throw LocatedError<Error>(message(error));
  }
}

[[noreturn]] void refuse_missing(const TensorDictModule& module, const Key& key, const TensorDict& td) {
  // Blame the step that reads the key rather than the sequence around it.
  const TensorDictModule* reader = &module;
  std::string path;
  while (const auto* sequence = dynamic_cast<const SequentialTensorDict*>(reader)) {
    const auto step = std::ranges::find_if(sequence->steps(), [&](const SequentialTensorDict::Step& candidate) {
      return std::ranges::count(candidate.module->in_keys(), key) > 0;
    });
    path += (path.empty() ? "" : ".") + step->name;
    reader = step->module.get();
  }
  fail<LocatedError<KeyError>>(detail::ModuleAccess::where(*reader, Frame::path(path)), "input ", quote_key(key),
                               " is missing", detail::suggest(key.str(), detail::dotted_names(td.keys(Scope::Leaves))));
}

void check_inputs(const TensorDictModule& module, const TensorDict& td) {
  for (const Key& key : module.in_keys()) {
    if (!td.contains(key)) refuse_missing(module, key, td);
  }
}

bool is_in_some_members(const TensorDict& td, const Key& key) {
  detail::StoragePtr level = detail::Access::storage(td);
  for (const std::string* name = key.begin(); name != key.end() && level && !detail::is_even(*level); ++name) {
    if (std::ranges::count(detail::partial_names(*level), *name) > 0) return true;
    level = level->child(*name);
  }
  return false;
}

template <class Convert>
void convert_floating(const torch::nn::Module& module, const Convert& convert) {
  for (const auto& tensors : {module.parameters(), module.buffers()}) {
    for (const at::Tensor& tensor : tensors) {
      if (!tensor.is_floating_point()) continue;
      tensor.set_data(convert(tensor.detach()));
      if (tensor.is_leaf() && tensor.grad().defined()) tensor.grad().set_data(convert(tensor.grad()));
    }
  }
}

}  // namespace

TensorDictModule::TensorDictModule(Keys in_keys, Keys out_keys, Keys optional_keys)
    : in_keys_(std::move(in_keys)), out_keys_(std::move(out_keys)), optional_keys_(std::move(optional_keys)) {
  Keys sorted = out_keys_;
  std::sort(sorted.begin(), sorted.end());
  for (std::size_t i = 1; i < sorted.size(); ++i) {
    if (sorted[i] == sorted[i - 1]) fail<KeyError>("out_keys: ", quote_key(sorted[i]), " is repeated");
    if (sorted[i].starts_with(sorted[i - 1])) {
      fail<KeyError>("out_keys: ", quote_key(sorted[i]), " lies inside ", quote_key(sorted[i - 1]));
    }
  }
}

void detail::ModuleAccess::run(TensorDictModule& module, TensorDict& td, const std::string* name) {
  const Frame frame(module, name);
  ModuleWatcher* const watcher = ModuleWatcher::current;
  if (watcher != nullptr) watcher->enter(module, name);
  const auto leave = c10::make_scope_exit([&] {
    if (watcher != nullptr) watcher->leave(module, td);
  });
  try {
    TensorDict handle = td;
    module.compute(handle);
    if (!handle.is_same(td)) fail<TypeError>("compute must set keys in its tensordict, not assign another to it");
    for (const Key& key : module.out_keys_) {
      if (!td.contains(key)) fail<KeyError>("out key ", quote_key(key), " was declared but not written");
    }
  } catch (...) {
    rethrow_in(module);
  }
}

std::string detail::ModuleAccess::where(const TensorDictModule& module, const std::string& path) {
  const std::string label = module.label();
  const std::string shown = shown_path(path);
  return shown.empty() ? c10::str(label, ": ") : c10::str("step ", detail::quote(shown), " (", label, "): ");
}

void detail::ModuleAccess::rethrow_as_named() {
  try {
    throw;
  } catch (const Error& error) {
    throw_as(error, plain_message(error));
  }
}

std::string detail::ModuleAccess::running() {
  return Frame::module() != nullptr ? where(*Frame::module(), Frame::path()) : std::string();
}

TensorDict TensorDictModule::forward(TensorDict td) {
  if (td.kind() != Kind::Plain) return forward(td, td);
  check_inputs(*this, td);
  detail::ModuleAccess::run(*this, td, nullptr);
  return td;
}

TensorDict TensorDictModule::forward(const TensorDict& td, TensorDict out) {
  check_inputs(*this, td);
  Keys present = in_keys_;
  for (const Key& key : optional_keys_) {
    // Selecting a key that only some members of a lazy stack have throws, where passing over it would lose their
    // values.
    if (td.contains(key) || is_in_some_members(td, key)) present.push_back(key);
  }
  TensorDict scratch = td.select(present);
  detail::ModuleAccess::run(*this, scratch, nullptr);
  try {
    out.update(scratch.select(out_keys_));
  } catch (...) {
    rethrow_in(*this);
  }
  return out;
}

std::vector<at::Tensor> TensorDictModule::parameters(bool recurse) const { return named_parameters(recurse).values(); }

torch::OrderedDict<std::string, at::Tensor> TensorDictModule::named_parameters(bool recurse) const {
  torch::OrderedDict<std::string, at::Tensor> unique;
  std::unordered_set<const void*> seen;
  for (const auto& item : Module::named_parameters(recurse)) {
    if (seen.insert(item.value().unsafeGetTensorImpl()).second) unique.insert(item.key(), item.value());
  }
  return unique;
}

void TensorDictModule::to(at::ScalarType dtype, bool non_blocking) {
  if (!at::isFloatingType(dtype)) fail<TypeError>("to: a module needs a floating-point dtype, not ", dtype);
  convert_floating(*this, [&](const at::Tensor& tensor) { return tensor.to(dtype, non_blocking); });
}

void TensorDictModule::to(at::Device device, at::ScalarType dtype, bool non_blocking) {
  to(dtype, non_blocking);
  to(device, non_blocking);
}

std::string TensorDictModule::label() const { return detail::class_name(*this); }

std::string detail::class_name(const torch::nn::Module& module) {
  const std::string& full = module.name();
  const std::size_t scope = full.rfind("::", full.find('<'));
  return scope == std::string::npos ? full : full.substr(scope + 2);
}

void TensorDictModule::pretty_print(std::ostream& stream) const {
  std::vector<std::string> inputs = detail::dotted_names(in_keys_);
  for (const Key& key : optional_keys_) inputs.push_back(key.str() + "?");
  stream << label() << " [" << detail::list_names(inputs) << "] -> ["
         << detail::list_names(detail::dotted_names(out_keys_)) << "]";
}

}  // namespace tensordict
