#pragma once

#include <tensordict/nn/module.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

namespace tensordict {

/// A module's evaluation, recorded once and planned: one arena, packed weights, and no dispatch. Made by `compile`.
/// It has the original's keys and a snapshot of its weights, and may outlive the caller's handle on the original. It
/// has no parameters, and its results have no gradient. `forward` takes any batch size and sequence length, and throws
/// Error at one for which the original does something else.
/// One serves one thread at a time; `deep_copy` makes another.
class CompiledModule final : public TensorDictModule {
 public:
  ~CompiledModule() override;

  /// What `run` reads for `key`, in row-major order at the example's size. It starts with the example's values, and
  /// stays valid for as long as this module lives. Throws KeyError, or TypeError if `T` is not the entry's type.
  template <class T>
  std::span<T> input(const Key& key) {
    const Memory memory = find(key, c10::CppTypeToScalarType<T>::value, /*is_input=*/true);
    return {static_cast<T*>(memory.data), memory.count};
  }
  /// Computes the outputs from the inputs on the calling thread. Without fallbacks, it allocates and locks nothing.
  void run();
  /// What `run` writes for `key`, as for `input`.
  template <class T>
  std::span<const T> output(const Key& key) const {
    const Memory memory = find(key, c10::CppTypeToScalarType<T>::value, /*is_input=*/false);
    return {static_cast<const T*>(memory.data), memory.count};
  }

  /// Takes a new snapshot of the original's parameters and buffers. Throws Error if the original no longer does
  /// what was recorded.
  void refresh();

  /// The operations that have no kernel and run through ATen, each with its module.
  const std::vector<std::string>& fallbacks() const;

 private:
  friend std::shared_ptr<CompiledModule> compile(TensorDictModule& module, const TensorDict& example);
  struct State;
  struct Memory {
    void* data;
    std::size_t count;
  };

  CompiledModule(Keys in_keys, Keys out_keys, Keys optional_keys, std::unique_ptr<State> state);
  Memory find(const Key& key, at::ScalarType dtype, bool is_input) const;
  void compute(TensorDict& td) override;
  ModulePtr rebuild(Cloner& cloner) const override;

  std::unique_ptr<State> state_;
};

/// Compiles what `module` does in evaluation mode to inputs like `example`, on the CPU. Optional keys are required if
/// the example has them, and refused if not. The module keeps its mode, and the random state does not move.
/// Throws Error, naming the module, for what a recording cannot capture, such as a branch on a tensor's value.
std::shared_ptr<CompiledModule> compile(TensorDictModule& module, const TensorDict& example);

}  // namespace tensordict
