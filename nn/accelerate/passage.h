#pragma once

// What an accelerated module has been seen to do, as a tree. A path from a root is a script, and scripts that begin
// alike share their beginning, so that a call can be followed without knowing yet how it will go on.

#include <tensordict/core/key.h>
#include <tensordict/nn/accelerate/placeholder.h>
#include <tensordict/nn/accelerate/program.h>

namespace tensordict::detail {

/// What is known of a step when it starts, as numbers.
using Signature = c10::SmallVector<int64_t, 64>;

/// The start of a step, which for a pure one holds all of its calls; or one call of any other.
struct Passage {
  struct Made {
    TensorLayout layout;
    Placeholder::Ptr placeholder{};  ///< Used again and again, until it has to become real.
  };
  /// A tensor that a pure step uses besides its inputs.
  struct Captured {
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
    TensorLayout layout;
    at::Tensor constant{};  ///< If the step made it, and nothing else holds it.
  };
  /// One that was an external already.
  struct Shared {
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
    std::size_t place;
  };
  struct Effect {
    Key key;
    Ref ref;
  };

  Passage() = default;
  Passage(const Passage&) = delete;
  Passage& operator=(const Passage&) = delete;
  ~Passage();

  Script calls;
  Ref first_result = 0;
  std::vector<Made> made;
  std::vector<int> written;  ///< The places of the externals that its calls write to.
  std::vector<Ref> gains;    ///< Earlier results that a call in place gave a history.

  // At the start of a step.
  std::vector<int64_t> signature;
  std::vector<Captured> captured;
  std::vector<Shared> shared;
  /// The entries that this step and the pure ones just before it have set.
  std::vector<Effect> effects;
  std::string refusal;            ///< Why the step last ran eagerly.
  bool refuses_the_rest = false;  ///< Whether the steps after it do too.
  bool needs_following = false;   ///< Whether a pure step must be treated as any other.
  bool is_proven = false;         ///< Whether a call has been followed to its end.
  int refusals = 0;               ///< In a row.
  int rests = 0;                  ///< Calls that run eagerly before the next try.

  std::vector<std::unique_ptr<Passage>> next_calls;
  std::unordered_multimap<std::size_t, std::unique_ptr<Passage>> next_steps;  ///< By the signature's hash.
  Passage* usual_step = nullptr;
  std::vector<std::shared_ptr<Program>> programs;
};

}  // namespace tensordict::detail
