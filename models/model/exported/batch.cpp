#include <tensordict/core/support/dtype.h>
#include <tensordict/core/support/message.h>
#include <tensordict/core/support/shape.h>
#include <tensordict/models/model/exported/batch.h>
#include <tensordict/models/model/exported/numbers.h>
#include <tensordict/nn/support/scopes.h>

#include <ATen/ops/_assert_async.h>
#include <ATen/ops/arange.h>

#include <map>

namespace tensordict::detail::pt2 {
namespace {

/// A mask may be bool or integers, and numbers of one sort may have any width.
at::Tensor with_dtype(const at::Tensor& tensor, at::ScalarType dtype, const Key& key) {
  const at::ScalarType given = tensor.scalar_type();
  if (given == dtype) return tensor;
  const bool widens = at::isIntegralType(given, true) && dtype != at::kBool && at::isIntegralType(dtype, true) &&
                      (given == at::kBool || c10::promoteTypes(given, dtype) == dtype);
  if (!widens && !(at::isFloatingType(dtype) && (given == at::kBool || at::isFloatingType(given)))) {
    fail<TypeError>(quote_key(key), " is ", dtype_name(given), ", and the program was exported for ",
                    dtype_name(dtype));
  }
  return tensor.to(dtype);
}

int64_t least_rows(const Program& program) {
  int64_t least = 0;
  for (const Port& input : program.inputs) {
    if (input.batch_dim >= 0) least = std::max(least, input.sizes[input.batch_dim].least);
  }
  return least;
}

}  // namespace

Rows::Rows(const Program& program, const TensorDict& td, const Keys& keys, at::ScalarType float_dtype)
    : program_(program),
      batch_size_(td.batch_size()),
      count_(td.numel()),
      is_as_in_python_(td.dim() == 0),
      trial_count_(count_) {
  if (LenientDistributions::active() && count_ > 0) {
    trial_count_ = program.fixed_batch > 0 ? program.fixed_batch : std::max(count_, least_rows(program));
  }
  for (std::size_t i = 0; i < keys.size(); ++i) {
    const at::ScalarType dtype = program.inputs[i].dtype;
    inputs_.push_back(with_dtype(td.get(keys[i]), dtype == program.float_dtype ? float_dtype : dtype, keys[i]));
    is_as_in_python_ &= inputs_[i].dim() == std::ssize(program.inputs[i].sizes);
  }
  for (std::size_t i = 0; i < keys.size(); ++i) {
    const at::Tensor input = is_as_in_python_ ? inputs_[i] : as_input(program.inputs[i], keys[i], inputs_[i]);
    inputs_[i] = program.inputs[i].is_written ? input.clone(at::MemoryFormat::Contiguous) : input.contiguous();
  }
  check_sizes(keys);
}

at::Tensor Rows::as_input(const Port& port, const Key& key, const at::Tensor& entry) const {
  const at::IntArrayRef features = entry.sizes().slice(batch_size_.size());
  if (features.size() + (port.batch_dim >= 0 ? 1 : 0) != port.sizes.size()) refuse_shape(port, key, entry.sizes());
  at::Tensor rows = batch_size_.size() == 1 ? entry : entry.reshape(concat({count_}, features));
  if (port.batch_dim < 0) {
    const at::Tensor first = rows.select(0, 0);
    at::_assert_async(rows.eq(first).all(), c10::str(quote_key(key), " must be the same in every row, since ",
                                                     program_.file, " was exported with one for the whole batch"));
    return first;
  }
  if (trial_count_ != count_)
    rows = rows.index_select(0, at::arange(trial_count_, rows.device()).remainder(count_).to(at::kLong));
  return port.batch_dim == 0 ? rows : rows.movedim(0, port.batch_dim);
}

void Rows::refuse_shape(const Port& port, const Key& key, at::IntArrayRef sizes) const {
  std::vector<std::string> expected;
  for (const Size& size : port.sizes) {
    const bool is_bounded = size.most < std::numeric_limits<int64_t>::max();
    expected.push_back(size.formula.empty() ? std::to_string(size.example)
                       : is_bounded         ? c10::str(std::max<int64_t>(size.least, 1), " to ", size.most)
                       : size.least > 0     ? c10::str(size.least, " or more")
                                            : "any");
  }
  fail<ShapeError>(quote_key(key), " has the shape ", sizes, ", and ", program_.file, " was exported for [",
                   c10::Join(", ", expected), "]",
                   sizes.size() == expected.size() ? "; a size varies only if dynamic_shapes names its dimension" : "");
}

void Rows::check_sizes(const Keys& keys) const {
  std::map<std::string_view, std::pair<int64_t, const Key*>> symbols;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    const Port& port = program_.inputs[i];
    for (int dim = 0; dim < std::ssize(port.sizes); ++dim) {
      const Size& size = port.sizes[dim];
      const int64_t given = inputs_[i].size(dim);
      if (size.formula.empty() && given != size.example && dim == port.batch_dim) {
        fail<ShapeError>(program_.file, " was exported at a fixed batch size of ", size.example, ", and is given ",
                         given, "; export it on an example of at least 2 rows, with ", program_.dynamic_shapes);
      }
      if (size.formula.empty() ? given != size.example : given < size.least || given > size.most) {
        refuse_shape(port, keys[i], inputs_[i].sizes());
      }
      if (size.formula.empty()) continue;
      const auto& [other, owner] = symbols.try_emplace(size.formula, given, &keys[i]).first->second;
      if (other == given) continue;
      fail<ShapeError>(quote_key(keys[i]), " has the size ", given, " in dimension ", dim, ", and must agree with the ",
                       other, " of ", quote_key(*owner));
    }
  }
  for (const Guard& guard : program_.guards) {
    if (holds(guard, inputs_)) continue;
    std::vector<std::string> given(keys.size());
    for (std::size_t i = 0; i < keys.size(); ++i) given[i] = c10::str(keys[i].str(), " ", inputs_[i].sizes());
    fail<ShapeError>(program_.file, " holds only where ", guard.text, ", and is given ", list_names(given));
  }
}

at::Tensor Rows::as_entry(const Port& port, at::Tensor output) const {
  if (is_as_in_python_) return output;
  if (port.has_merged_rows) {
    output = output.unflatten(0, {trial_count_, -1});
  } else if (port.batch_dim < 0) {
    return output.expand(concat(batch_size_, output.sizes()));
  } else if (port.batch_dim > 0) {
    // From the end, since PyTorch 2.10 notes one leading dimension too many for a recurrent layer's state.
    output = output.movedim(port.batch_dim - std::ssize(port.sizes), 0);
  }
  if (output.dim() == 0) fail<ShapeError>("the output ", quote_key(port.key), " has lost its batch dimension");
  if (trial_count_ != count_) output = output.narrow(0, 0, 1).expand(concat({count_}, output.sizes().slice(1)));
  return batch_size_.size() == 1 ? output : output.reshape(concat(batch_size_, output.sizes().slice(1)));
}

}  // namespace tensordict::detail::pt2
