// Operations that make one tensordict of several, or a larger one of one.

#include <tensordict/core/index/row_kernel.h>
#include <tensordict/core/ops.h>
#include <tensordict/core/storage/lazy_stack.h>
#include <tensordict/core/storage/uneven.h>

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>

#include <cstring>

namespace tensordict {

using namespace detail;

namespace {

/// How inputs join: along a new dimension (stack) or along one they have (cat).
struct Join {
  Join(std::string_view op, c10::ArrayRef<TensorDict> inputs, int64_t given_dim, bool is_stack) : stacks(is_stack) {
    if (inputs.empty()) fail<ShapeError>(op, ": at least one tensordict is needed");
    const at::IntArrayRef first = inputs[0].batch_size();
    dim = wrap_dim(op, given_dim, first, std::ssize(first) + (stacks ? 1 : 0));
    int64_t length = 0;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const at::IntArrayRef other = inputs[i].batch_size();
      if (!same_apart_from(other, first, free_dim())) {
        fail<ShapeError>(op, ": tensordict 0 has batch size ", first, " but tensordict ", i, " has ", other);
      }
      length += stacks ? 1 : other[dim];
    }
    batch = Shape(first);
    if (stacks) batch.insert(batch.begin() + dim, 0);
    batch[dim] = length;
  }

  int64_t free_dim() const { return stacks ? -1 : dim; }

  /// A stack has the names of its inputs if they agree, and a concatenation those of the first.
  Origins origins(c10::ArrayRef<TensorDict> inputs) const {
    if (!stacks) return spliced_origins(batch.size(), 0, 0, 0);
    const DimNames first = storage_of(inputs[0]).dim_names();
    const bool agree =
        std::ranges::all_of(inputs, [&](const TensorDict& td) { return storage_of(td).dim_names() == first; });
    return agree ? spliced_origins(batch.size() - 1, dim, 0, 1) : Origins(batch.size(), kNewDim);
  }

  bool stacks;
  int64_t dim;
  Shape batch;
};

at::Tensor join_leaves(const Join& join, at::TensorList leaves) {
  // For many small leaves, ATen's checks and views cost far more than the copy.
  constexpr std::size_t kSmall = 1 << 16;
  const bool direct = join.dim == 0 && std::ranges::all_of(leaves, [](const at::Tensor& leaf) {
                        return is_raw(leaf) && leaf.numel() > 0 && leaf.nbytes() <= kSmall;
                      });
  if (!direct) {
    return joined(leaves, [&](at::TensorList parts) {
      return join.stacks ? at::stack(parts, join.dim) : at::cat(parts, join.dim);
    });
  }
  at::Tensor result =
      allocate(replace_prefix(leaves[0].sizes(), join.stacks ? 0 : 1, {join.batch[0]}), leaves[0].scalar_type());
  std::byte* target = bytes_for_writing(result);
  for (const at::Tensor& leaf : leaves) {
    const std::size_t bytes = leaf.nbytes();
    std::memcpy(target, bytes_of(leaf), bytes);
    target += bytes;
  }
  return result;
}

/// Copies each leaf to the start of its row of `padded`. All are raw.
void copy_to_row_starts(const at::Tensor& padded, at::TensorList leaves) {
  std::byte* const target = bytes_for_writing(padded);
  const int64_t width = row_bytes(padded, 1);
  for (int64_t i = 0; i < std::ssize(leaves); ++i) {
    if (leaves[i].numel() > 0) std::memcpy(target + i * width, bytes_of(leaves[i]), leaves[i].nbytes());
  }
}

TensorDict join_all(std::string_view op, c10::ArrayRef<TensorDict> inputs, int64_t dim, bool stacks);

/// Joins member by member, or, along `across`, the dimension in which they differ, copies them into one lazy stack.
TensorDict join_uneven(std::string_view op, c10::ArrayRef<TensorDict> inputs, const Join& join, int64_t across) {
  std::vector<std::vector<TensorDict>> rows;
  for (const TensorDict& input : inputs) rows.push_back(input.unbind(across));
  std::vector<TensorDict> members;
  if (across == join.free_dim()) {
    for (const std::vector<TensorDict>& own : rows) {
      for (const TensorDict& row : own)
        members.push_back(map_parts(row, [](const TensorDict& part) { return part.to_tensordict(); }));
    }
    return restack(members, across);
  }
  for (std::size_t i = 0; i < rows[0].size(); ++i) {
    std::vector<TensorDict> column;
    column.reserve(rows.size());
    for (const std::vector<TensorDict>& own : rows) column.push_back(own[i]);
    members.push_back(join_all(op, column, join.dim > across ? join.dim - 1 : join.dim, join.stacks));
  }
  return restack(members, join.stacks && join.dim <= across ? across + 1 : across);
}

TensorDict join_all(std::string_view op, c10::ArrayRef<TensorDict> inputs, int64_t dim, bool stacks) {
  const Join join(op, inputs, dim, stacks);
  if (const auto across = all_even(inputs) ? std::nullopt : uneven_dim(inputs))
    return with_names(join_uneven(op, inputs, join, *across), inputs[0], join.origins(inputs));
  Context context(op);
  return wrap(zip_leaves(
      context, inputs, join.batch,
      [&](const std::string& name, at::TensorList leaves) {
        check_alike(context, name, leaves, join.free_dim());
        return join_leaves(join, leaves);
      },
      [&] { return join.origins(inputs); }));
}

void join_into(std::string_view op, const TensorDict& out, c10::ArrayRef<TensorDict> inputs, int64_t dim, bool stacks) {
  const Join join(op, inputs, dim, stacks);
  if (out.batch_size() != at::IntArrayRef(join.batch)) {
    fail<ShapeError>(op, ": the result has batch size ", join.batch, " but out has ", out.batch_size());
  }
  std::vector<TensorDict> pieces;
  pieces.reserve(inputs.size());
  for (const TensorDict& input : inputs) pieces.push_back(input.kind() == Kind::Plain ? input : input.copy());
  Transaction tx(op, storage_of(out));
  // An input that lacked a key would leave old values in its rows. Members that differ each take their own keys.
  if (is_even(out))
    zip_leaves(tx, pieces, join.batch, [](const std::string&, at::TensorList leaves) { return leaves[0]; });
  int64_t start = 0;
  for (const TensorDict& piece : pieces) {
    const int64_t length = stacks ? 1 : piece.size(join.dim);
    const auto step = stacks ? BatchIndex::Step::select(start) : BatchIndex::Step::slice(start, length);
    write_rows(tx, storage_of(out), tx.keep(BatchIndex::along(join.batch, join.dim, step)), storage_of(piece), true);
    start += length;
  }
  tx.commit();
}

/// The padding has the keys and shapes of the nearest element.
TensorDict pad_uneven(const TensorDict& td, at::IntArrayRef widths, at::IntArrayRef batch, const at::Scalar& value) {
  std::vector<at::Tensor> positions = coordinates_of(batch);
  at::Tensor inside = at::ones(batch, at::kBool);
  for (int64_t dim = 0; 2 * dim < std::ssize(widths); ++dim) {
    const at::Tensor wanted = positions[dim] - widths[2 * dim];
    positions[dim] = wanted.clamp(0, td.size(dim) - 1);
    inside = inside.logical_and(positions[dim].eq(wanted));
  }
  const std::vector<at::indexing::TensorIndex> nearest(positions.begin(), positions.end());
  const TensorDict filled = td.index(nearest).where(inside, value);
  bool has_texts = false;
  const TensorDict blanked = map_parts(filled, [&](const TensorDict& part) {
    return wrap(map_leaves(storage_of(part), part.batch_size(), [&](const at::Tensor& leaf) {
      has_texts |= is_text(leaf);
      return is_text(leaf) ? empty_texts(leaf.sizes()) : leaf;
    }));
  });
  return has_texts ? filled.where(inside, blanked) : filled;
}

}  // namespace

TensorDict stack(c10::ArrayRef<TensorDict> tensordicts, int64_t dim) {
  return join_all("stack", tensordicts, dim, true);
}

TensorDict cat(c10::ArrayRef<TensorDict> tensordicts, int64_t dim) { return join_all("cat", tensordicts, dim, false); }

TensorDict stack_out(TensorDict out, c10::ArrayRef<TensorDict> tensordicts, int64_t dim) {
  join_into("stack_out", out, tensordicts, dim, true);
  return out;
}

TensorDict cat_out(TensorDict out, c10::ArrayRef<TensorDict> tensordicts, int64_t dim) {
  join_into("cat_out", out, tensordicts, dim, false);
  return out;
}

TensorDict lazy_stack(c10::ArrayRef<TensorDict> members, int64_t dim) {
  const Join join("lazy_stack", members, dim, true);
  std::vector<StoragePtr> storages;
  storages.reserve(members.size());
  for (const TensorDict& member : members) {
    if (member.device() != members[0].device()) {
      fail<TypeError>("lazy_stack: members 0 and ", storages.size(), " have different devices");
    }
    storages.push_back(Access::storage(member));
  }
  return wrap(std::make_shared<LazyStackStorage>(std::move(storages), join.dim));
}

TensorDict pad(const TensorDict& td, at::IntArrayRef widths, const at::Scalar& value) {
  Shape batch(td.batch_size());
  if (widths.size() % 2 != 0 || widths.size() > 2 * batch.size() ||
      std::ranges::any_of(widths, [](int64_t width) { return width < 0; })) {
    fail<ShapeError>("pad: ", widths,
                     " must be pairs of widths of 0 or more, at most one for each dimension of batch size ", batch);
  }
  for (std::size_t i = 0; i < widths.size(); ++i) batch[i / 2] += widths[i];
  const auto same_dims = [&] { return spliced_origins(batch.size(), 0, 0, 0); };
  if (!is_even(td) && td.numel() > 0) return with_names(pad_uneven(td, widths, batch, value), td, same_dims());
  Context context("pad");
  return wrap(zip_leaves(
      context, td, batch,
      [&](const std::string& name, at::TensorList leaves) {
        const at::Tensor& leaf = leaves[0];
        std::vector<int64_t> last_first(2 * leaf.dim(), 0);
        for (std::size_t i = 0; i < widths.size(); ++i)
          last_first[last_first.size() - 2 * (i / 2) - 2 + i % 2] = widths[i];
        if (is_text(leaf)) {
          return join_texts(leaves,
                            [&](at::TensorList positions) { return at::constant_pad_nd(positions[0], last_first); });
        }
        check_holds(context, name, leaf.scalar_type(), value);
        return at::constant_pad_nd(leaf, last_first, value);
      },
      same_dims));
}

Padded pad_sequence(c10::ArrayRef<TensorDict> sequences, const at::Scalar& value) {
  const Join join("pad_sequence", sequences, 0, false);
  std::vector<int64_t> lengths;
  lengths.reserve(sequences.size());
  for (const TensorDict& sequence : sequences) lengths.push_back(sequence.size(0));
  const int64_t longest = std::ranges::max(lengths);
  const Shape front{std::ssize(sequences), longest};
  const at::Tensor mask = at::arange(longest, at::kLong).lt(at::tensor(lengths, at::kLong).unsqueeze(1));
  const at::Device device = sequences[0].device().value_or(at::kCPU);
  if (!all_even(sequences)) {
    std::vector<TensorDict> rows;
    for (const TensorDict& sequence : sequences) rows.push_back(pad(sequence, {0, longest - sequence.size(0)}, value));
    return {with_names(restack(rows, 0), sequences[0], Origins(join.batch.size() + 1, kNewDim)), mask.to(device)};
  }
  std::optional<BatchIndex> real;
  Context context("pad_sequence");
  const TensorDict values = wrap(zip_leaves(
      context, sequences, replace_prefix(join.batch, 1, front), [&](const std::string& name, at::TensorList leaves) {
        check_alike(context, name, leaves, 0);
        const Shape sizes = replace_prefix(leaves[0].sizes(), 1, front);
        if (!is_text(leaves[0])) check_holds(context, name, leaves[0].scalar_type(), value);
        at::Tensor result = is_text(leaves[0]) ? empty_texts(sizes) : leaves[0].new_full(sizes, value);
        if (is_raw(result) && std::ranges::all_of(leaves, is_raw)) {
          copy_to_row_starts(result, leaves);
        } else {
          if (!real) real = BatchIndex::parse("pad_sequence", front, {mask});
          real->write(result, join_leaves(join, leaves));
        }
        return result;
      }));
  return {values, mask.to(device)};
}

}  // namespace tensordict
