#include <tensordict/core/index/row_kernel.h>
#include <tensordict/models/config/support/raw.h>
#include <tensordict/models/games/search/evaluator.h>
#include <tensordict/nn/accelerate.h>
#include <tensordict/nn/compile.h>

#include <ATen/Parallel.h>

#include <bit>

namespace tensordict::detail {
namespace {

bool reads_legal(const TensorDictModule& network) { return std::ranges::count(network.in_keys(), Key("legal")) > 0; }

/// One of eight sizes between two powers of two, or the number of roots.
int64_t usual_size(int64_t count, int64_t roots) {
  const int64_t step =
      std::max<int64_t>(static_cast<int64_t>(std::bit_floor(static_cast<std::uint64_t>(count))) / 8, 1);
  const int64_t size = (count + step - 1) / step * step;
  return count <= roots ? std::min(size, roots) : size;
}

}  // namespace

Evaluator::Evaluator(TensorDictModule& network, Nodes& nodes, const SearchOptions& options)
    : network_(network),
      nodes_(nodes),
      slots_(nodes.slots()),
      options_(options),
      direct_(connect()),
      is_planned_(dynamic_cast<AcceleratedModule*>(&network) != nullptr &&
                  (!options.device || options.device->is_cpu())) {}

bool Evaluator::is_a_value(int64_t numbers) const {
  return numbers == 1 ? slots_.players() <= 2 : numbers == slots_.players() && nodes_.is_turn_based();
}

std::optional<Evaluator::Direct> Evaluator::connect() const {
  auto* compiled = dynamic_cast<CompiledModule*>(&network_);
  if (compiled == nullptr || nodes_.rules() == nullptr) return std::nullopt;
  const bool has_legal = reads_legal(*compiled);
  if (compiled->in_keys().size() != (has_legal ? 2 : 1)) return std::nullopt;
  try {
    const std::span board = compiled->input<float>("board");
    const std::span legal = has_legal ? compiled->input<bool>("legal") : std::span<bool>();
    const std::span logits = compiled->output<float>(options_.logits_key);
    const std::span values = compiled->output<float>(options_.value_key);
    const int64_t rows = std::ssize(logits) / slots_.actions();
    // `run` takes one thread, which is a loss for many rows.
    constexpr int64_t kFewRows = 16;
    if (rows > kFewRows && at::get_num_threads() > 1) return std::nullopt;
    if (rows > 0 && std::ssize(logits) == rows * slots_.actions() && (!has_legal || legal.size() == logits.size()) &&
        std::ssize(board) == rows * nodes_.rules()->features() && std::ssize(values) % rows == 0 &&
        is_a_value(std::ssize(values) / rows)) {
      return Direct{
          compiled, rows, board.data(), legal.data(), logits.data(), values.data(), std::ssize(values) / rows};
    }
  } catch (const Error&) {
    return std::nullopt;  // Other keys and dtypes go through `forward`, which names what is wrong.
  }
  return std::nullopt;
}

void Evaluator::operator()(std::vector<int32_t>& leaves) {
  // For a `Game`, final states stay in, so that the batch which its step gave need not be gathered again.
  if (nodes_.is_turn_based()) std::erase_if(leaves, [&](int32_t leaf) { return slots_[leaf].is_final(); });
  const int64_t count = std::ssize(leaves);
  if (count == 0) return;
  // A few rows too many cost less than making tensors.
  if (direct_ && count <= direct_->rows && count >= direct_->rows - direct_->rows / 16) {
    run_directly(leaves);
  } else {
    run_forward(leaves);
  }
}

void Evaluator::observe(const std::vector<int32_t>& leaves, float* board, bool* legal) const {
  const PlainRules& rules = *nodes_.rules();
  for (const int32_t leaf : leaves) {
    rules.observe(slots_.state(leaf), std::exchange(board, board + rules.features()));
    for (int64_t a = 0; legal != nullptr && a < slots_.actions(); ++a) *legal++ = slots_.edges(leaf).legal(a);
  }
}

TensorDict Evaluator::inputs(const std::vector<int32_t>& leaves) {
  // A pure network reads only its declared keys, so the rest of a state need not be worked out.
  const auto is_observed = [](const Key& key) { return key == Key("board") || key == Key("legal"); };
  if (nodes_.rules() == nullptr || !network_.pure() || !network_.optional_keys().empty() ||
      !std::ranges::all_of(network_.in_keys(), is_observed)) {
    return nodes_.states(leaves);
  }
  const int64_t count = std::ssize(leaves);
  at::DimVector shape{count};
  shape.append(nodes_.rules()->board_shape().begin(), nodes_.rules()->board_shape().end());
  const at::Tensor board = allocate(shape, at::kFloat);
  TensorDict states({{"board", board}}, {count});
  const at::Tensor legal = reads_legal(network_) ? allocate({count, slots_.actions()}, at::kBool) : at::Tensor();
  observe(leaves, board.data_ptr<float>(), legal.defined() ? legal.data_ptr<bool>() : nullptr);
  return legal.defined() ? states.set("legal", legal) : states;
}

void Evaluator::run_directly(const std::vector<int32_t>& leaves) {
  observe(leaves, direct_->board, direct_->legal);
  direct_->network->run();
  store(leaves, direct_->logits, direct_->values, direct_->values_in_row);
}

void Evaluator::run_forward(const std::vector<int32_t>& leaves) {
  // Each size of batch takes a plan of its own, so a few rows are repeated to keep the sizes few.
  const int64_t count = is_planned_ ? usual_size(std::ssize(leaves), std::ssize(nodes_.roots())) : std::ssize(leaves);
  rows_ = leaves;
  rows_.resize(count, leaves.back());
  const TensorDict states = inputs(rows_);
  const TensorDict outputs = network_.forward(options_.device ? states.to(*options_.device).copy() : states);
  const at::Tensor logits = readable(outputs.get(options_.logits_key), at::kFloat);
  const at::Tensor values = readable(outputs.get(options_.value_key), at::kFloat);
  if (logits.sizes() != at::IntArrayRef{count, slots_.actions()} || values.numel() % count != 0 ||
      !is_a_value(values.numel() / count)) {
    const std::string for_each = c10::str("[", count, ", ", slots_.players(), "]");
    const std::string for_one = c10::str("[", count, "]");
    fail<ShapeError>("Search: the network's ", quote_key(options_.logits_key), " and ", quote_key(options_.value_key),
                     " have shapes ", logits.sizes(), " and ", values.sizes(), ", not [", count, ", ", slots_.actions(),
                     "] and ",
                     !is_a_value(1)  ? for_each + ", a value for each player"
                     : is_a_value(2) ? for_one + " or " + for_each
                                     : for_one);
  }
  store(leaves, logits.const_data_ptr<float>(), values.const_data_ptr<float>(), values.numel() / count);
}

void Evaluator::store(const std::vector<int32_t>& leaves, const float* logits, const float* values,
                      int64_t values_in_row) {
  const int64_t actions = slots_.actions();
  // Gumbel search takes logarithms, and lets a good value outweigh any prior.
  const float least = options_.policy == SearchOptions::Policy::Gumbel ? 1e-30F : 0;
  const auto refuse = [](const Key& key) { fail<Error>("Search: the network's ", quote_key(key), " is not finite"); };
  for (std::size_t i = 0; i < leaves.size(); ++i, logits += actions, values += values_in_row) {
    Slot& slot = slots_[leaves[i]];
    if (slot.is_final()) continue;
    const Edges edges = slots_.edges(leaves[i]);
    float largest = -kInfinity;
    for (int64_t a = 0; a < actions; ++a) largest = std::max(largest, edges.legal(a) ? logits[a] : -kInfinity);
    float sum = 0;
    for (int64_t a = 0; a < actions; ++a) {
      sum += edges.prior[a] = edges.legal(a) ? std::max(std::exp(logits[a] - largest), least) : 0;
    }
    if (!std::isfinite(sum)) refuse(options_.logits_key);
    for (int64_t a = 0; a < slots_.lanes(); ++a) edges.prior[a] /= sum;

    float* worth = slots_.worth(leaves[i]);
    for (int64_t p = 0; p < slots_.players(); ++p) {
      worth[p] = values_in_row > 1 ? values[p] : p == slot.player ? values[0] : -values[0];
      if (!std::isfinite(worth[p])) refuse(options_.value_key);
    }
    slot.value = worth[slot.player];
  }
  for (const int32_t leaf : leaves) {
    if (!slots_[leaf].is_final()) slots_[leaf].status = Slot::Status::Open;
  }
}

}  // namespace tensordict::detail
